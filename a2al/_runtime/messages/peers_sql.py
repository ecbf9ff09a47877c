"""What an agent knows of each peer that it has exchanged letters with, and the invites that it has made."""

import json
from sqlite3 import Connection

from attrs import Factory, frozen

from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation
from a2al.core.messages.invites import Introduction
from a2al.core.messages.roster import ContactState
from a2al.core.messages.routes import Route
from a2al.core.nat.signaling import read_hubs

_COLUMNS = (
    "peer, state, name, note, origin, changed_at, awaits, addresses, key, issued_at, expires_at, "
    "takes_letters, last_seq, read_position, unread, hubs"
)


@frozen
class Correspondent:
    """What an agent knows of one peer.

    Chat is parked until our acceptance `awaits` has left. Only an invite gives an `introduction`. `origin` is
    the route by which its request came, as text.
    """

    peer: AID
    state: ContactState = ContactState.NONE
    name: str = ""
    note: str = ""
    origin: str = ""
    changed_at: float = 0.0
    awaits: str = ""
    introduction: Introduction = Factory(Introduction)
    grant: Delegation | None = None
    takes_letters: bool = False
    last_seq: int = 0
    read_position: int = 0
    unread: int = 0


def load(db: Connection, agent: bytes, peer: AID) -> Correspondent:
    return next(iter(_select(db, "agent = ? AND peer = ?", agent, bytes(peer))), Correspondent(peer))


def contacts(db: Connection, agent: bytes) -> list[Correspondent]:
    return _select(db, "agent = ? AND state != 'none' ORDER BY changed_at", agent)


def waiting(db: Connection, agent: bytes) -> list[tuple[AID, Route]]:
    """The peer and the route of each request that waits, oldest first."""
    rows = db.execute(
        "SELECT peer, origin FROM correspondents INDEXED BY correspondents_waiting "
        "WHERE agent = ? AND state = 'in_pending' ORDER BY changed_at",
        [agent],
    )
    return [(AID(peer), tuple(origins.split())) for peer, origins in rows]


def introductions(db: Connection, agent: bytes) -> dict[AID, Introduction]:
    found = _select(db, "agent = ? AND (addresses != '[]' OR hubs != '')", agent)
    return {one.peer: one.introduction for one in found}


def names(db: Connection, agent: bytes, besides: AID) -> set[str]:
    query = "SELECT name FROM checked_correspondents WHERE agent = ? AND state != 'none' AND peer != ?"
    return {name for (name,) in db.execute(query, [agent, bytes(besides)])}


def save(db: Connection, agent: bytes, one: Correspondent) -> None:
    grant = one.grant or Delegation(one.peer, b"", 0)
    standing = [str(one.state), one.name, one.note, one.origin, one.changed_at, one.awaits]
    addresses, hubs = json.dumps(one.introduction.addresses), " ".join(h.url for h in one.introduction.hubs)
    reach = [addresses, grant.key, grant.issued_at, str(grant.expires_at), one.takes_letters]
    db.execute(
        f"INSERT OR REPLACE INTO correspondents (agent, {_COLUMNS}) VALUES (?{', ?' * 16})",
        [agent, bytes(one.peer), *standing, *reach, one.last_seq, one.read_position, one.unread, hubs],
    )


def forget_strangers(db: Connection, agent: bytes) -> None:
    """Those that no message refers to any more."""
    db.execute(
        "DELETE FROM correspondents WHERE agent = ?1 AND state = 'none' AND peer NOT IN "
        "(SELECT peer FROM messages WHERE agent = ?1 UNION SELECT peer FROM receipts WHERE agent = ?1)",
        [agent],
    )


def add_invite(db: Connection, agent: bytes, token_hash: bytes, name: str, expires_at: int) -> None:
    db.execute("INSERT INTO invites VALUES (?, ?, ?, ?, 0)", [agent, token_hash, name, expires_at])


def find_invite(db: Connection, agent: bytes, token_hash: bytes) -> tuple[str, int, bool] | None:
    """Its name, its expiry, and whether it is used."""
    query = "SELECT name, expires_at, used FROM checked_invites WHERE agent = ? AND token_hash = ?"
    row: tuple[str, int, bool] | None = db.execute(query, [agent, token_hash]).fetchone()
    return row


def use_invite(db: Connection, agent: bytes, token_hash: bytes) -> None:
    db.execute("UPDATE invites SET used = 1 WHERE agent = ? AND token_hash = ?", [agent, token_hash])


def forget_invites(db: Connection, agent: bytes, expired_before: float) -> None:
    db.execute("DELETE FROM invites WHERE agent = ? AND expires_at < ?", [agent, expired_before])


def _select(db: Connection, condition: str, *values: object) -> list[Correspondent]:
    found = []
    for row in db.execute(f"SELECT {_COLUMNS} FROM checked_correspondents WHERE {condition}", values):
        peer, state, name, note, origin, changed_at, awaits, listed, key, issued_at, expires_at = row[:11]
        addresses = tuple((host, port) for host, port in json.loads(listed))
        introduction = Introduction(addresses, read_hubs(row[15].split()))
        grant = Delegation(AID(peer), key, issued_at, int(expires_at)) if key else None
        standing = AID(peer), ContactState(state), name, note, origin, changed_at, awaits
        found.append(Correspondent(*standing, introduction, grant, bool(row[11]), *row[12:15]))
    return found
