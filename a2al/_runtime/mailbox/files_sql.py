"""The `held_files` that this node's mailbox keeps for others, and the `file_releases` of their readers.

Triggers charge a file to the same accounts as parcels, for its whole size from the start.

Releases are kept so that a sender does not upload what its readers have got already. Forgetting one loses
nothing but that.
"""

from sqlite3 import Connection

from attrs import frozen

from a2al.core.identity.aid import AID
from a2al.core.messages import mailbox_files
from a2al.core.messages.mailbox_files import PutFile, join_aids, split_aids

RELEASES_MAX = 16_384


@frozen
class HeldFile:
    """A file of which the first `held` bytes are on disk. Its `number` is never used for another."""

    number: int
    size: int
    held: int
    readers: tuple[AID, ...]


def find(db: Connection, sender: AID, handle: bytes) -> HeldFile | None:
    query = "SELECT number, size, held, readers FROM checked_held_files WHERE sender = ? AND handle = ?"
    row = db.execute(query, [bytes(sender), handle]).fetchone()
    if row is None:
        return None
    number, size, held, readers = row
    return HeldFile(number, size, held, split_aids(readers))


def numbers(db: Connection, *, only_whole: bool = False) -> set[int]:
    query = "SELECT number FROM held_files WHERE held = size OR NOT ?"
    return {number for (number,) in db.execute(query, [only_whole])}


def unwritten_bytes(db: Connection) -> int:
    """The space that uploads have been promised, and have yet to fill."""
    return int(db.execute("SELECT total(size - held) FROM held_files WHERE held < size").fetchone()[0])


def add(db: Connection, sender: AID, request: PutFile, origin: str, wall: float, *, is_guest: bool) -> None:
    db.execute(
        "INSERT INTO held_files (sender, handle, origin, is_guest, size, bytes, held, readers, written_at) "
        "VALUES (?, ?, ?, ?, ?, ?, 0, ?, ?)",
        [
            bytes(sender),
            request.handle,
            origin,
            is_guest,
            request.size,
            mailbox_files.charge(request.size),
            join_aids(request.readers),
            wall,
        ],
    )


def set_held(db: Connection, number: int, held: int, wall: float) -> None:
    db.execute("UPDATE held_files SET held = ?, written_at = ? WHERE number = ?", [held, wall, number])


def set_readers(db: Connection, number: int, readers: tuple[AID, ...]) -> None:
    query = "UPDATE held_files SET readers = ?1 WHERE number = ?2 AND readers != ?1"
    db.execute(query, [join_aids(readers), number])


def remove(db: Connection, number: int) -> None:
    db.execute("DELETE FROM held_files WHERE number = ?", [number])


def add_release(db: Connection, sender: AID, handle: bytes, reader: AID, wall: float) -> None:
    """Keep a reader's release, and forget the oldest that are beyond the limit."""
    db.execute(
        "INSERT OR IGNORE INTO file_releases (sender, handle, reader, released_at) VALUES (?, ?, ?, ?)",
        [bytes(sender), handle, bytes(reader), wall],
    )
    db.execute(
        "DELETE FROM file_releases WHERE number <= (SELECT max(number) FROM file_releases) - ?",
        [RELEASES_MAX],
    )


def released_by(db: Connection, sender: AID, handle: bytes) -> set[AID]:
    query = "SELECT reader FROM checked_file_releases WHERE sender = ? AND handle = ?"
    return {AID(reader) for (reader,) in db.execute(query, [bytes(sender), handle])}


def expire(db: Connection, before: float, unfinished_before: float) -> list[int]:
    """Drop what was last written before these times, and return the numbers of the files among it."""
    query = "SELECT number FROM held_files WHERE written_at < iif(held = size, ?, ?)"
    expired = [number for (number,) in db.execute(query, [before, unfinished_before])]
    for number in expired:
        remove(db, number)
    db.execute("DELETE FROM file_releases WHERE released_at < ?", [before])
    return expired
