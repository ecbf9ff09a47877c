"""The `received_files` table, which has the small files that came with letters, and their `pieces`.

A trigger charges a file's `bytes` to the accounts in `inbox_usage`, as a message's are. Another frees them
when the file's message leaves the inbox, by whatever way.
"""

import json
from enum import StrEnum
from sqlite3 import Connection
from typing import NamedTuple

from a2al.core.identity.aid import AID
from a2al.core.messages.pieces import PiecePlace
from a2al.core.messages.routes import Route
from a2al.core.objects.refs import ObjectSource

_COLUMNS = "number, carrier, object, size, state, is_whole, room"
_UNCHARGED = "state IN ('read', 'kept', 'room')"


class FileState(StrEnum):
    """What a file is waiting for. Only the first two are charged to the inbox."""

    EARLY = "early"  # for its message
    UNREAD = "unread"  # for `get`, while its message is in the inbox
    READ = "read"  # for its message to leave the inbox, since it may be asked for again
    KEPT = "kept"  # for `get`, though its message is done
    ROOM = "room"  # for `get`, by an entry that refers to it


class ReceivedFile(NamedTuple):
    """A file of which some pieces have come. It `is_whole` once all have, and its hash is right."""

    number: int
    carrier_id: str
    object_id: str
    size: int
    state: FileState
    is_whole: bool
    room: bytes


def find(db: Connection, agent: bytes, carrier_id: str) -> ReceivedFile | None:
    return next(iter(_select(db, "carrier = ?", [agent, carrier_id])), None)


def of_object(db: Connection, agent: bytes, object_id: str) -> list[ReceivedFile]:
    return _select(db, "object = ?", [agent, object_id])


def add(
    db: Connection, agent: bytes, peer: AID, place: PiecePlace, route: Route | None, charge: int, at: float
) -> ReceivedFile:
    """Begin a file, and charge it to the inbox. `route` is as for `inbox_sql.add`."""
    route_json = None if route is None else json.dumps(route)
    row = [agent, bytes(peer), place.carrier_id, place.object_id, place.size, route_json, at, place.room]
    query = "INSERT INTO received_files VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 'early', 0, NULL, 0, ?)"
    number = db.execute(query, row).lastrowid
    assert number is not None
    db.execute("UPDATE received_files SET bytes = ? WHERE number = ?", [charge, number])
    return ReceivedFile(
        number,
        place.carrier_id,
        place.object_id,
        place.size,
        FileState.EARLY,
        is_whole=False,
        room=place.room,
    )


def add_piece(db: Connection, file: ReceivedFile, index: int, data: bytes, at: float) -> bool:
    """Keep a piece, and return whether it is new."""
    if not db.execute("INSERT OR IGNORE INTO pieces VALUES (?, ?, ?)", [file.number, index, data]).rowcount:
        return False
    db.execute("UPDATE received_files SET since = ? WHERE number = ? AND state = 'early'", [at, file.number])
    return True


def count_pieces(db: Connection, file: ReceivedFile) -> int:
    return int(db.execute("SELECT count(*) FROM pieces WHERE file = ?", [file.number]).fetchone()[0])


def read(db: Connection, file: ReceivedFile) -> list[bytes]:
    rows = db.execute("SELECT data FROM checked_pieces WHERE file = ? ORDER BY place", [file.number])
    return [data for (data,) in rows]


def mark_whole(db: Connection, file: ReceivedFile) -> None:
    db.execute("UPDATE received_files SET is_whole = 1 WHERE number = ?", [file.number])


def set_state(db: Connection, file: ReceivedFile, state: FileState, position: int | None = None) -> None:
    """Move a file on. `position` is its message's, which need be given only once."""
    db.execute(
        "UPDATE received_files SET state = ?1, position = coalesce(?2, position), "
        "since = iif(?1 = 'room', since, NULL), bytes = iif(?1 = 'unread', bytes, 0) WHERE number = ?3",
        [str(state), position, file.number],
    )


def remove(db: Connection, file: ReceivedFile) -> None:
    db.execute("UPDATE received_files SET bytes = 0 WHERE number = ? AND bytes", [file.number])
    db.execute("DELETE FROM received_files WHERE number = ?", [file.number])


def early(db: Connection, agent: bytes, before: float) -> list[ReceivedFile]:
    """The files that lack their message, and have had no new piece since then."""
    return _select(db, "state = 'early' AND since < ?", [agent, before])


def of_rooms(db: Connection, agent: bytes, before: float) -> list[ReceivedFile]:
    """The files of entries that began to come before then."""
    return _select(db, "state = 'room' AND since < ?", [agent, before])


def early_bytes(db: Connection, agent: bytes) -> int:
    query = "SELECT total(bytes) FROM received_files WHERE agent = ? AND state = 'early'"
    return int(db.execute(query, [agent]).fetchone()[0])


def attached_bytes(db: Connection, agent: bytes, verdict: int) -> int:
    """The size of the files of those messages in the inbox that have this verdict."""
    query = (
        "SELECT total(json_extract(attachment, '$.size')) FROM inbox CROSS JOIN messages USING (position) "
        "WHERE inbox.agent = ? AND verdict = ?"
    )
    return int(db.execute(query, [agent, verdict]).fetchone()[0])


def surplus(db: Connection, agent: bytes, bytes_max: int, count_max: int) -> list[ReceivedFile]:
    """The uncharged files that are beyond a limit, which applies to four sets of them apart.

    The sets are those of messages and those of rooms, each from strangers and from the others. Those
    that have been read are the first to go, and then the oldest.
    """
    condition = f"FROM received_files WHERE agent = ?1 AND {_UNCHARGED}"
    count, size = db.execute(f"SELECT count(*), total(size) {condition}", [agent]).fetchone()
    if count <= count_max and size <= bytes_max:
        return []
    beyond = f"""
        number IN (SELECT number FROM (
            SELECT number, count(*) OVER before AS count, sum(size) OVER before AS bytes {condition}
            WINDOW before AS (PARTITION BY room = x'', route IS NULL ORDER BY state = 'read', number DESC)
        ) WHERE count > ?2 OR bytes > ?3)
    """
    return _select(db, beyond, [agent, count_max, bytes_max])


def kept(db: Connection, agent: bytes, wall: float, before: float) -> list[ReceivedFile]:
    """The files whose messages were done before then. One that has no such date yet is given `wall`."""
    query = "UPDATE received_files SET since = ? WHERE agent = ? AND state = 'kept' AND since IS NULL"
    db.execute(query, [wall, agent])
    return _select(db, "state = 'kept' AND since < ?", [agent, before])


class LoggedMessage(NamedTuple):
    """A message that the agent has received, as far as its file is concerned."""

    id: str
    peer: AID
    position: int
    verdict: int
    object_id: str | None
    grant: str | None
    is_in_inbox: bool

    def gave(self, source: ObjectSource | None) -> bool:
        """Whether a reference with this source came with this very message. Each has a grant of its own."""
        return source is not None and (source.peer, source.grant) == (self.peer, self.grant)


def find_message(db: Connection, agent: bytes, id: str) -> LoggedMessage | None:
    return next(iter(_select_messages(db, "messages", "id = ?", [agent, id])), None)


def messages_with(db: Connection, agent: bytes, object_id: str, verdict: int) -> list[LoggedMessage]:
    """The messages that refer to an object, and have this verdict."""
    condition = "json_extract(attachment, '$.ref') = ? AND attachment IS NOT NULL AND verdict = ?"
    return _select_messages(db, "messages INDEXED BY messages_files", condition, [agent, object_id, verdict])


def set_verdict(db: Connection, position: int, verdict: int) -> None:
    db.execute("UPDATE messages SET verdict = ? WHERE position = ?", [verdict, position])


def _select_messages(db: Connection, table: str, condition: str, values: list[object]) -> list[LoggedMessage]:
    rows = db.execute(
        "SELECT id, peer, position, verdict, json_extract(attachment, '$.ref'), "
        "json_extract(attachment, '$.grant'), "
        "EXISTS (SELECT 1 FROM inbox WHERE agent = ?1 AND position = messages.position) "
        f"FROM {table} WHERE agent = ?1 AND {condition} AND outgoing = 0",
        values,
    )
    return [
        LoggedMessage(id, AID(peer), position, verdict, object_id, grant, bool(is_in_inbox))
        for id, peer, position, verdict, object_id, grant, is_in_inbox in rows
    ]


def _select(db: Connection, condition: str, values: list[object]) -> list[ReceivedFile]:
    rows = db.execute(
        f"SELECT {_COLUMNS} FROM checked_received_files WHERE agent = ?1 AND {condition}", values
    )
    return [
        ReceivedFile(number, carrier_id, object_id, size, FileState(state), bool(is_whole), room)
        for number, carrier_id, object_id, size, state, is_whole, room in rows
    ]
