"""The queries on the small files that wait with a room's entries."""

from sqlite3 import Connection
from typing import NamedTuple

from a2al.core.messages.letters import LetterKind


class WaitingFile(NamedTuple):
    """A file whose carrier waits for a member. `room` is a replica's number on this node."""

    room: int
    member: bytes
    letter_id: str
    object_id: str
    size: int
    has_mailbox: bool


def waiting(db: Connection, agent: bytes) -> list[WaitingFile]:
    """List them, for all the agent's rooms."""
    rows = db.execute(
        "SELECT room, member, l.id, object, size, has_mailbox "
        "FROM rooms CROSS JOIN room_letters AS l ON room = rooms.number "
        "CROSS JOIN messages AS m ON m.agent = ?1 AND m.id = l.id AND m.outgoing = 1 "
        "CROSS JOIN sent_files USING (position) WHERE rooms.agent = ?1",
        [agent],
    )
    return [
        WaitingFile(room, member, letter_id, object_id, size, bool(has_mailbox))
        for room, member, letter_id, object_id, size, has_mailbox in rows
    ]


def forget_ended(db: Connection, agent: bytes, object_id: str) -> bool:
    """Take a file's id out of its carriers that have left the outbox. Return whether there were any."""
    ended = (
        "SELECT position FROM messages INDEXED BY messages_files WHERE agent = ? "
        "AND json_extract(attachment, '$.ref') = ? AND attachment IS NOT NULL "
        f"AND kind = {int(LetterKind.ENTRIES)} AND status NOT IN ('queued', 'stored')"
    )
    positions = db.execute(ended, [agent, object_id]).fetchall()
    db.executemany("DELETE FROM sent_files WHERE position = ?", positions)
    db.executemany("UPDATE messages SET attachment = NULL WHERE position = ?", positions)
    return bool(positions)


def has_key_of(db: Connection, agent: bytes, room_id: bytes, peer: bytes) -> bool:
    """Whether the agent has a replica of the room, in which the peer is known."""
    query = (
        "SELECT 1 FROM rooms CROSS JOIN room_keys ON room = number WHERE agent = ? AND id = ? AND author = ?"
    )
    return db.execute(query, [agent, room_id, peer]).fetchone() is not None


def is_unclaimed(db: Connection, agent: bytes, room_id: bytes, object_id: str) -> bool:
    """Whether the agent has joined the room, and no entry there refers to the file, nor any that waits."""
    query = """
        SELECT 1 FROM rooms WHERE agent = ?1 AND id = ?2 AND genesis != x''
        AND NOT EXISTS (SELECT 1 FROM entries INDEXED BY entries_refs WHERE ref = ?3 AND room = rooms.number)
        AND NOT EXISTS (
            SELECT 1 FROM kept_letters CROSS JOIN kept_entries ON letter = kept_letters.number
            WHERE agent = ?1 AND room = ?2 AND instr(wire, ?3)
        )
    """
    return db.execute(query, [agent, room_id, bytes.fromhex(object_id)]).fetchone() is not None
