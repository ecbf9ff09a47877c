"""An agent's replicas of rooms, apart from their entries: what each is, its keys, and its peers."""

from collections.abc import Iterable
from sqlite3 import Connection

from attrs import frozen

from a2al.core.identity.aid import AID, AID_BYTES
from a2al.core.rooms.authors import AuthorKey
from a2al.core.rooms.entries import ID_BYTES
from a2al.core.rooms.links import HINTS_MAX, Invitation, Link

INVITATIONS_MAX = 1024


@frozen
class Row:
    """`number` is the replica's on this node. `version` counts its changes."""

    number: int
    link: Link
    hints: tuple[bytes, ...]
    genesis: bytes
    version: int
    left_at: float | None


def add(db: Connection, agent: bytes, link: Link) -> Row:
    """Make the replica if it is new, and give it the hints of the latest invitations."""
    query = "SELECT hints FROM checked_invitations WHERE agent = ? AND link = ? ORDER BY rowid DESC LIMIT 4"
    hints = b"".join(hints for (hints,) in db.execute(query, [agent, str(link)]))
    db.execute(
        "INSERT INTO rooms (agent, id, creator, hints) VALUES (?1, ?2, ?3, ?4) "
        "ON CONFLICT (agent, id) DO UPDATE SET hints = ?4 WHERE creator = ?3",
        [agent, link.room, bytes(link.creator), hints],
    )
    return listed(db, agent, link.room)[0]


def listed(db: Connection, agent: bytes, id: bytes | None = None) -> list[Row]:
    rows = db.execute(
        "SELECT number, creator, id, hints, genesis, version, left_at FROM checked_rooms "
        "WHERE agent = ?1 AND id = coalesce(?2, id) ORDER BY number",
        [agent, id],
    )
    return [
        Row(number, Link(AID(creator), id), _split(hints), *rest)
        for number, creator, id, hints, *rest in rows
    ]


def remove(db: Connection, number: int) -> None:
    db.execute(
        "DELETE FROM shares WHERE (agent, audience) = (SELECT agent, id FROM rooms WHERE number = ?)",
        [number],
    )
    db.execute("DELETE FROM rooms WHERE number = ?", [number])


def advance(db: Connection, number: int, version: int, genesis: bytes) -> bool:
    """Count a change. False if the one before it was not committed."""
    query = "UPDATE rooms SET version = ?2, genesis = ?3 WHERE number = ?1 AND version = ?2 - 1"
    return db.execute(query, [number, version, genesis]).rowcount == 1


def set_left(db: Connection, number: int, wall: float | None) -> None:
    db.execute("UPDATE rooms SET left_at = ? WHERE number = ?", [wall, number])


def keys(db: Connection, number: int) -> dict[AuthorKey, bool]:
    """Each with whether the room's entries carry it."""
    rows = db.execute("SELECT author, public, proof, logged FROM checked_room_keys WHERE room = ?", [number])
    return {AuthorKey(author, public, proof): bool(logged) for author, public, proof, logged in rows}


def add_keys(db: Connection, number: int, keys: Iterable[tuple[AuthorKey, bool]]) -> None:
    rows = [(number, key.author, key.public, key.proof, logged) for key, logged in keys]
    db.executemany("INSERT OR REPLACE INTO room_keys VALUES (?, ?, ?, ?, ?)", rows)


def keys_elsewhere(db: Connection, author: bytes) -> list[AuthorKey]:
    """Those that any room of this node has, or that any of its agents has had a message under."""
    rows = db.execute(
        "SELECT public, proof FROM checked_room_keys WHERE author = ?1 UNION "
        "SELECT key, x'' FROM checked_correspondents "
        "WHERE agent IN (SELECT aid FROM agents) AND peer = ?1 AND key != x''",
        [author],
    )
    return [AuthorKey(author, public, proof) for public, proof in rows]


def positions(db: Connection, number: int) -> dict[bytes, int]:
    return dict(
        db.execute("SELECT peer, entries FROM checked_room_peers WHERE room = ?", [number]).fetchall()
    )


def set_position(db: Connection, number: int, peer: bytes, entries: int) -> None:
    query = "INSERT OR REPLACE INTO room_peers SELECT number, ?, ? FROM rooms WHERE number = ?"
    db.execute(query, [peer, entries, number])


def add_invitation(db: Connection, agent: bytes, sender: AID, invitation: Invitation) -> None:
    hints = b"".join(map(bytes, [sender, *invitation.hints][:HINTS_MAX]))
    row = [agent, str(invitation.link), bytes(sender), hints]
    db.execute("INSERT OR REPLACE INTO invitations VALUES (?, ?, ?, ?)", row)
    old = "SELECT rowid FROM invitations WHERE agent = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?"
    db.execute(f"DELETE FROM invitations WHERE rowid IN ({old})", [agent, INVITATIONS_MAX])


def _split(aids: bytes) -> tuple[bytes, ...]:
    return tuple(aids[start : start + AID_BYTES] for start in range(0, len(aids), AID_BYTES))


def corrections(db: Connection, room: int) -> list[bytes]:
    [ids] = db.execute("SELECT corrections FROM rooms WHERE number = ?", [room]).fetchone() or [b""]
    return [ids[start : start + ID_BYTES] for start in range(0, len(ids), ID_BYTES)]


def save_corrections(db: Connection, room: int, ids: list[bytes]) -> None:
    db.execute("UPDATE rooms SET corrections = ? WHERE number = ?", [b"".join(ids), room])
