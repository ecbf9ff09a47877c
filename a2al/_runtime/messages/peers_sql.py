"""The `correspondents` table, which has what an agent knows of each peer, and the `invites` it has made."""

import json
from collections.abc import Sequence
from functools import lru_cache
from sqlite3 import Connection
from typing import Any, NamedTuple

from attrs import Factory, frozen

from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation
from a2al.core.messages.contacts import ContactState, Introduction
from a2al.core.messages.letters import LetterSupport
from a2al.core.messages.routes import Route
from a2al.core.nat.signaling import read_hubs

_COLUMNS = (
    "peer, state, name, note, origin, changed_at, awaits, addresses, key, issued_at, expires_at, "
    "takes_letters, last_seq, read_position, unread, hubs"
)


@frozen
class PeerRow:
    """What an agent knows of one peer that it has exchanged letters with. The defaults are a stranger's.

    Attributes:
        peer: The peer's AID.
        state: Its state as a contact.
        name: The agent's name for it.
        note: The note of its request, while that waits.
        request_route: The route by which its request came, as text.
        changed_at: When `state` last changed, in Unix time.
        pending_accept: The id of our acceptance, if chat is parked until that has left the outbox.
        introduction: Where to look for it, if the two met by an invite.
        delegation: Its latest key that we have seen.
        support: Which letters it takes.
        last_seq: The number of our last chat message to it.
        read_position: The position up to which its chat is marked read.
        unread: How many of its chat messages are beyond that.
    """

    peer: AID
    state: ContactState = ContactState.NONE
    name: str = ""
    note: str = ""
    request_route: str = ""
    changed_at: float = 0.0
    pending_accept: str = ""
    introduction: Introduction = Factory(Introduction)
    delegation: Delegation | None = None
    support: LetterSupport = LetterSupport.NONE
    last_seq: int = 0
    read_position: int = 0
    unread: int = 0

    @property
    def parks_chat(self) -> bool:
        """Whether the peer might still deny our chat, which must therefore wait."""
        return self.state is ContactState.OUT_PENDING or bool(self.pending_accept)


class InviteRow(NamedTuple):
    """An invite that the agent has made. `name` is what it will call whoever redeems it."""

    name: str
    expires_at: int
    is_used: bool


def load(db: Connection, agent: bytes, peer: AID) -> PeerRow:
    rows = _select(db, "agent = ? AND peer = ?", [agent, bytes(peer)])
    return rows[0] if rows else PeerRow(peer)


def contacts(db: Connection, agent: bytes) -> list[PeerRow]:
    """Every peer that is not a stranger, the latest changed last."""
    return _select(db, "agent = ? AND state != 'none' ORDER BY changed_at", [agent])


def waiting(db: Connection, agent: bytes) -> dict[AID, Route]:
    """The route of each request that waits, by its sender, oldest first."""
    rows = db.execute(
        "SELECT peer, origin FROM correspondents INDEXED BY correspondents_waiting "
        "WHERE agent = ? AND state = 'in_pending' ORDER BY changed_at",
        [agent],
    )
    return {AID(peer): tuple(route.split()) for peer, route in rows}


def introductions(db: Connection, agent: bytes) -> dict[AID, Introduction]:
    rows = _select(db, "agent = ? AND (addresses != '[]' OR hubs != '')", [agent])
    return {row.peer: row.introduction for row in rows}


def names(db: Connection, agent: bytes, besides: AID) -> set[str]:
    query = "SELECT name FROM checked_correspondents WHERE agent = ? AND state != 'none' AND peer != ?"
    return {name for (name,) in db.execute(query, [agent, bytes(besides)])}


def count_requests(db: Connection) -> dict[AID, int]:
    """How many requests wait for each agent of the node that has any."""
    query = "SELECT agent, count(*) FROM correspondents WHERE state = 'in_pending' GROUP BY 1"
    return {AID(agent): count for agent, count in db.execute(query)}


def count_unread_chat(db: Connection) -> dict[AID, int]:
    """How many chat messages from contacts are unread, for each agent of the node that has any."""
    query = "SELECT agent, sum(unread) FROM correspondents WHERE state = 'mutual' AND unread GROUP BY 1"
    return {AID(agent): count for agent, count in db.execute(query)}


def save(db: Connection, agent: bytes, row: PeerRow) -> None:
    delegation = row.delegation or Delegation(row.peer, b"", 0)
    values = [
        agent,
        bytes(row.peer),
        str(row.state),
        row.name,
        row.note,
        row.request_route,
        row.changed_at,
        row.pending_accept,
        json.dumps(row.introduction.addresses),
        delegation.key,
        delegation.issued_at,
        str(delegation.expires_at),
        int(row.support),
        row.last_seq,
        row.read_position,
        row.unread,
        " ".join(hub.url for hub in row.introduction.hubs),
    ]
    placeholders = ", ".join("?" for _ in values)
    db.execute(f"INSERT OR REPLACE INTO correspondents (agent, {_COLUMNS}) VALUES ({placeholders})", values)


def save_chat_counters(db: Connection, agent: bytes, row: PeerRow) -> None:
    """Write only `last_seq` and `unread`, of a row that exists."""
    query = "UPDATE correspondents SET last_seq = ?, unread = ? WHERE agent = ? AND peer = ?"
    db.execute(query, [row.last_seq, row.unread, agent, bytes(row.peer)])


def forget_strangers(db: Connection, agent: bytes) -> None:
    """Delete the strangers that no message, receipt or room refers to any more."""
    db.execute(
        "DELETE FROM correspondents WHERE agent = ?1 AND state = 'none' AND peer NOT IN "
        "(SELECT peer FROM messages WHERE agent = ?1 UNION SELECT peer FROM receipts WHERE agent = ?1 "
        "UNION SELECT member FROM rooms CROSS JOIN room_marks ON room = number WHERE agent = ?1)",
        [agent],
    )


def add_invite(db: Connection, agent: bytes, token_hash: bytes, name: str, expires_at: int) -> None:
    db.execute("INSERT INTO invites VALUES (?, ?, ?, ?, 0)", [agent, token_hash, name, expires_at])


def find_invite(db: Connection, agent: bytes, token_hash: bytes) -> InviteRow | None:
    query = "SELECT name, expires_at, used FROM checked_invites WHERE agent = ? AND token_hash = ?"
    row = db.execute(query, [agent, token_hash]).fetchone()
    if row is None:
        return None
    name, expires_at, used = row
    return InviteRow(name, expires_at, bool(used))


def use_invite(db: Connection, agent: bytes, token_hash: bytes) -> None:
    db.execute("UPDATE invites SET used = 1 WHERE agent = ? AND token_hash = ?", [agent, token_hash])


def forget_invites(db: Connection, agent: bytes, expired_before: float) -> None:
    db.execute("DELETE FROM invites WHERE agent = ? AND expires_at < ?", [agent, expired_before])


def _select(db: Connection, condition: str, values: list[object]) -> list[PeerRow]:
    rows = db.execute(f"SELECT {_COLUMNS} FROM checked_correspondents WHERE {condition}", values)
    return [_read(row) for row in rows]


def _read(columns: Sequence[Any]) -> PeerRow:
    (
        peer,
        state,
        name,
        note,
        request_route,
        changed_at,
        pending_accept,
        addresses_json,
        key,
        issued_at,
        expires_at,
        support,
        last_seq,
        read_position,
        unread,
        hubs,
    ) = columns
    aid = AID(peer)
    return PeerRow(
        peer=aid,
        state=ContactState(state),
        name=name,
        note=note,
        request_route=request_route,
        changed_at=changed_at,
        pending_accept=pending_accept,
        introduction=_read_introduction(addresses_json, hubs),
        delegation=Delegation(aid, key, issued_at, int(expires_at)) if key else None,
        support=LetterSupport(support),
        last_seq=last_seq,
        read_position=read_position,
        unread=unread,
    )


@lru_cache(256)  # a peer's row is read for every message, and these columns seldom change
def _read_introduction(addresses_json: str, hubs: str) -> Introduction:
    addresses = tuple((host, port) for host, port in json.loads(addresses_json))
    return Introduction(addresses, read_hubs(hubs.split()))
