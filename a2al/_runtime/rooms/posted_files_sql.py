"""The queries on `posted_files`: the small files of the agent's own recent entries, and who has each.

A member that gets an entry by sync does not get its file. So a closing node asks here which files it must
still leave, and for whom. `room` is a replica's number on this node.
"""

from collections.abc import Sequence
from sqlite3 import Connection

from a2al.core.identity.aid import AID_BYTES
from a2al.core.messages.letters import LetterKind, LetterVerdict


def add(db: Connection, room: int, object_id: str, wall: float) -> None:
    query = (
        "INSERT INTO posted_files VALUES (?1, ?2, ?3, x'') "
        "ON CONFLICT (room, object) DO UPDATE SET posted_at = ?3"
    )
    db.execute(query, [room, object_id, wall])


def add_fetcher(db: Connection, agent: bytes, object_id: str, peer: bytes) -> None:
    query = (
        "SELECT room, fetched_by FROM rooms CROSS JOIN posted_files ON room = number "
        "WHERE agent = ? AND object = ?"
    )
    for room, fetched_by in db.execute(query, [agent, object_id]).fetchall():
        if peer not in _aids(fetched_by):
            update = "UPDATE posted_files SET fetched_by = ? WHERE room = ? AND object = ?"
            db.execute(update, [fetched_by + peer, room, object_id])


def remove(db: Connection, room: int, object_id: str) -> bool:
    """Forget a file, and return whether it was known."""
    query = "DELETE FROM posted_files WHERE room = ? AND object = ?"
    return db.execute(query, [room, object_id]).rowcount > 0


def expire(db: Connection, agent: bytes, before: float) -> None:
    query = (
        "DELETE FROM posted_files WHERE room IN (SELECT number FROM rooms WHERE agent = ?) AND posted_at < ?"
    )
    db.execute(query, [agent, before])


def needed(db: Connection, agent: bytes, room: int, members: Sequence[bytes]) -> dict[bytes, list[str]]:
    """Find, for each member, the files that neither it nor its holders have, the oldest first."""
    files = db.execute(
        "SELECT object, fetched_by FROM rooms CROSS JOIN checked_posted_files ON room = number "
        "WHERE number = ? AND EXISTS (SELECT 1 FROM shares AS s "
        "WHERE s.agent = rooms.agent AND s.id = object AND audience = rooms.id) ORDER BY posted_at",
        [room],
    ).fetchall()
    if not files:
        return {}
    fetchers = {id: _aids(fetched_by) for id, fetched_by in files}
    found = {}
    for member in members:
        carried = _carried(db, agent, member)
        if ids := [id for id in fetchers if id not in carried and member not in fetchers[id]]:
            found[member] = ids
    return found


def _carried(db: Connection, agent: bytes, member: bytes) -> set[str]:
    """The files that letters of entries have brought to a member, or to its holders."""
    query = (
        "SELECT object FROM sent_files AS f CROSS JOIN messages USING (position) "
        "WHERE f.agent = ? AND f.peer = ? AND kind = ? "
        "AND (status = 'delivered' OR verdict = ? OR (status = 'stored' AND with_holders))"
    )
    return {id for (id,) in db.execute(query, [agent, member, LetterKind.ENTRIES, LetterVerdict.NOT_KEPT])}


def _aids(joined: bytes) -> set[bytes]:
    return {joined[start : start + AID_BYTES] for start in range(0, len(joined), AID_BYTES)}
