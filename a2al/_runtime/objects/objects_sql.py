"""Where each of an agent's objects lies, and whom it is shared with: peers by AID, and rooms by id."""

import os
from sqlite3 import Connection

from attrs import frozen

from a2al._db.erasing import erase_traces
from a2al._runtime.rooms import entries_sql
from a2al.core.identity.aid import AID
from a2al.core.objects.refs import Attachment, ObjectRef

_WITHDRAWN = b""  # as an audience, it marks our own copy for deletion, so that a crash does not leave it
_PUT = b"put"  # as an audience, it marks a copy that the user made, which no peer's retraction deletes


@frozen
class Held:
    """One place where an object lies. With no `path` it is our own copy, in the agent's folder.

    `stamp` changes when the file does.
    """

    ref: ObjectRef
    path: str
    stamp: str


def find(db: Connection, agent: bytes, id: str) -> list[Held]:
    """Our own copy first, and then the latest."""
    return _select(db, "AND id = ? ORDER BY path != x'', rowid DESC", agent, id)


def listed(db: Connection, agent: bytes) -> list[Held]:
    return _select(
        db, "AND rowid IN (SELECT min(rowid) FROM objects GROUP BY agent, id) ORDER BY rowid", agent
    )


def save(db: Connection, agent: bytes, held: Held) -> None:
    row = [agent, held.ref.id, held.ref.name, held.ref.size, os.fsencode(held.path), held.stamp]
    db.execute("INSERT OR REPLACE INTO objects VALUES (?, ?, ?, ?, ?, ?)", row)
    if not held.path:
        unshare(db, agent, held.ref.id, _WITHDRAWN)


def restamp(db: Connection, agent: bytes, held: Held, stamp: str) -> None:
    query = "UPDATE objects SET stamp = ? WHERE agent = ? AND id = ? AND path = ? AND stamp = ?"
    db.execute(query, [stamp, agent, held.ref.id, os.fsencode(held.path), held.stamp])


def remove(db: Connection, agent: bytes, id: str) -> None:
    for table in ("objects", "shares"):
        db.execute(f"DELETE FROM {table} WHERE agent = ? AND id = ?", [agent, id])


def share(db: Connection, agent: bytes, id: str, audience: bytes) -> None:
    db.execute("INSERT OR IGNORE INTO shares VALUES (?, ?, ?)", [agent, id, audience])


def mark_put(db: Connection, agent: bytes, id: str) -> None:
    share(db, agent, id, _PUT)


def unshare(db: Connection, agent: bytes, id: str, audience: bytes) -> None:
    db.execute("DELETE FROM shares WHERE agent = ? AND id = ? AND audience = ?", [agent, id, audience])


def withdraw(db: Connection, agent: bytes, id: str, room: bytes, author: bytes) -> None:
    """An entry that referred to the object has been erased.

    If it was ours, only another of ours keeps the object shared with the room, since anyone can name an id.
    """
    if room not in audiences(db, agent, id):
        return
    if author == agent:
        unshare(db, agent, id, _PUT)
    others = {
        aid for where, aid in entries_sql.authors_referring(db, agent, bytes.fromhex(id)) if where == room
    }
    if agent not in others and (author == agent or not others):
        unshare(db, agent, id, room)
    share(db, agent, id, _WITHDRAWN)


def withdrawn(db: Connection, agent: bytes) -> list[str]:
    rows = db.execute("SELECT id FROM checked_shares WHERE agent = ? AND audience = ?", [agent, _WITHDRAWN])
    return [id for (id,) in rows]


def forget_withdrawn(db: Connection, agent: bytes, id: str) -> bool:
    """Forget our own copy, unless anything still shares it or refers to it. Return whether it is to go."""
    is_referred_to = entries_sql.authors_referring(db, agent, bytes.fromhex(id)) or offers(db, agent, id)
    if is_referred_to or audiences(db, agent, id) != [_WITHDRAWN]:
        return False
    db.execute("DELETE FROM objects WHERE agent = ? AND id = ? AND path = x''", [agent, id])
    erase_traces(db, id.encode())  # which its name follows
    return True


def finish_withdrawal(db: Connection, agent: bytes, id: str) -> None:
    unshare(db, agent, id, _WITHDRAWN)
    erase_traces(db)


def audiences(db: Connection, agent: bytes, id: str) -> list[bytes]:
    return [
        one
        for (one,) in db.execute(
            "SELECT audience FROM checked_shares WHERE agent = ? AND id = ?", [agent, id]
        )
    ]


def offers(db: Connection, agent: bytes, id: str) -> list[tuple[AID, Attachment]]:
    """The senders of messages that had the object attached, earliest first."""
    rows = db.execute(
        "SELECT peer, (SELECT attachment FROM checked_messages WHERE rowid = messages.rowid) "
        "FROM messages INDEXED BY messages_files WHERE agent = ? "
        "AND json_extract(attachment, '$.ref') = ? AND attachment IS NOT NULL AND NOT outgoing "
        "GROUP BY peer ORDER BY min(position) LIMIT 64",
        [agent, id],
    )
    return [(AID(peer), attachment) for peer, text in rows if (attachment := Attachment.decode(text))]


def _select(db: Connection, condition: str, *values: object) -> list[Held]:
    rows = db.execute(
        f"SELECT id, name, size, path, stamp FROM checked_objects WHERE agent = ? {condition}", values
    )
    return [Held(ObjectRef(*row[:3]), os.fsdecode(row[3]), row[4]) for row in rows]
