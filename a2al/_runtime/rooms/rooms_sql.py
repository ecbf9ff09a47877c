"""The queries on an agent's rooms, apart from their entries: each room, its keys, peers and invitations."""

from collections.abc import Iterable
from sqlite3 import Connection

from attrs import frozen

from a2al._runtime.objects import objects_sql
from a2al.core.identity.aid import AID, AID_BYTES
from a2al.core.rooms.entries import ID_BYTES, AuthorKey
from a2al.core.rooms.values import HINTS_MAX, Invitation, RoomLink

INVITATIONS_MAX = 1024


@frozen
class RoomRow:
    """One stored replica, less its entries.

    `number` is the replica's on this node, by which the other tables name it. `hints` are agents that are
    said to be members. `version` counts its commits.
    """

    number: int
    link: RoomLink
    hints: tuple[bytes, ...]
    genesis: bytes
    version: int
    left_at: float | None


def add(db: Connection, agent: bytes, link: RoomLink) -> RoomRow:
    """Make the replica if it is new, and give it the hints of the latest invitations."""
    hints = b"".join(invitation_hints(db, agent, link))
    db.execute(
        "INSERT INTO rooms (agent, id, creator, hints) VALUES (?1, ?2, ?3, ?4) "
        "ON CONFLICT (agent, id) DO UPDATE SET hints = ?4 WHERE creator = ?3",
        [agent, link.room, bytes(link.creator), hints],
    )
    return listed(db, agent, link.room)[0]


def invitation_hints(db: Connection, agent: bytes, link: RoomLink) -> list[bytes]:
    """List the agents that the latest invitations to a room have named as its members."""
    query = "SELECT hints FROM checked_invitations WHERE agent = ? AND link = ? ORDER BY rowid DESC LIMIT 4"
    return [aid for (hints,) in db.execute(query, [agent, str(link)]) for aid in _split(hints, AID_BYTES)]


def listed(db: Connection, agent: bytes, id: bytes | None = None) -> list[RoomRow]:
    """Read all the agent's rooms, oldest first, or the one with this id."""
    rows = db.execute(
        "SELECT number, creator, id, hints, genesis, version, left_at FROM checked_rooms "
        "WHERE agent = ?1 AND id = coalesce(?2, id) ORDER BY number",
        [agent, id],
    )
    return [
        RoomRow(
            number, RoomLink(AID(creator), room), tuple(_split(hints, AID_BYTES)), genesis, version, left_at
        )
        for number, creator, room, hints, genesis, version, left_at in rows
    ]


def remove(db: Connection, number: int) -> None:
    """Delete a replica, and stop sharing objects with its room."""
    for agent, id in db.execute("SELECT agent, id FROM rooms WHERE number = ?", [number]).fetchall():
        objects_sql.unshare_all(db, agent, id)
    db.execute("DELETE FROM rooms WHERE number = ?", [number])


def advance(db: Connection, number: int, version: int, genesis: bytes) -> bool:
    """Count a commit. Return False if the one before it was lost."""
    query = "UPDATE rooms SET version = ?2, genesis = ?3 WHERE number = ?1 AND version = ?2 - 1"
    return db.execute(query, [number, version, genesis]).rowcount == 1


def set_left(db: Connection, number: int, wall: float | None) -> None:
    db.execute("UPDATE rooms SET left_at = ? WHERE number = ?", [wall, number])


def keys(db: Connection, number: int) -> dict[AuthorKey, bool]:
    """Read the authors' keys, each with whether the room's entries carry it."""
    rows = db.execute("SELECT author, public, proof, logged FROM checked_room_keys WHERE room = ?", [number])
    return {AuthorKey(author, public, proof): bool(logged) for author, public, proof, logged in rows}


def add_keys(db: Connection, number: int, keys: Iterable[tuple[AuthorKey, bool]]) -> None:
    rows = [(number, key.author, key.public, key.proof, logged) for key, logged in keys]
    db.executemany("INSERT OR REPLACE INTO room_keys VALUES (?, ?, ?, ?, ?)", rows)


def keys_elsewhere(db: Connection, authors: Iterable[bytes]) -> list[AuthorKey]:
    """Find the authors' keys that any room of this node has, or that any agent has had a message under."""
    query = (
        "SELECT public, proof FROM checked_room_keys WHERE author = ?1 UNION "
        "SELECT key, x'' FROM checked_correspondents "
        "WHERE agent IN (SELECT aid FROM agents) AND peer = ?1 AND key != x''"
    )
    found = []
    for author in authors:
        found += [AuthorKey(author, public, proof) for public, proof in db.execute(query, [author])]
    return found


def peer_counts(db: Connection, number: int) -> dict[bytes, int]:
    """Read how many entries each peer's replica had when it last said."""
    rows = db.execute("SELECT peer, entries FROM checked_room_peers WHERE room = ?", [number])
    return dict(rows.fetchall())


def set_peer_count(db: Connection, number: int, peer: bytes, entries: int) -> None:
    query = "INSERT OR REPLACE INTO room_peers SELECT number, ?, ? FROM rooms WHERE number = ?"
    db.execute(query, [peer, entries, number])


def add_invitation(db: Connection, agent: bytes, sender: AID, invitation: Invitation) -> None:
    """Remember whom an invitation says to ask for its room, and forget the oldest beyond the limit."""
    hints = b"".join(map(bytes, [sender, *invitation.hints][:HINTS_MAX]))
    row = [agent, str(invitation.link), bytes(sender), hints]
    db.execute("INSERT OR REPLACE INTO invitations VALUES (?, ?, ?, ?)", row)
    old = "SELECT rowid FROM invitations WHERE agent = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?"
    db.execute(f"DELETE FROM invitations WHERE rowid IN ({old})", [agent, INVITATIONS_MAX])


def corrections(db: Connection, number: int) -> list[bytes]:
    """Read the ids of the latest entries whose tombstones proved false."""
    [ids] = db.execute("SELECT corrections FROM rooms WHERE number = ?", [number]).fetchone() or [b""]
    return _split(ids, ID_BYTES)


def save_corrections(db: Connection, number: int, ids: list[bytes]) -> None:
    db.execute("UPDATE rooms SET corrections = ? WHERE number = ?", [b"".join(ids), number])


def _split(joined: bytes, size: int) -> list[bytes]:
    return [joined[start : start + size] for start in range(0, len(joined), size)]
