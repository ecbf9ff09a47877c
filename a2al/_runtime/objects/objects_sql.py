"""The queries on an agent's objects: where each lies, and whom it is shared with.

An *audience* is one that an object is shared with: a peer by its AID, or a room by its id.
"""

import os
from collections.abc import Collection
from sqlite3 import Connection

from attrs import frozen

from a2al._db.vacuum import erase_traces
from a2al.core.objects.refs import ObjectRef

_WITHDRAWN = b""  # as an audience, it marks our own copy for deletion, so that a crash does not leave it
_PUT = b"put"  # as an audience, it marks a copy that the user made, which no peer's retraction deletes


@frozen
class StoredObject:
    """One place where an object lies. With no `path` it is our own copy, in the agent's folder.

    `stamp` changes when the file does.
    """

    ref: ObjectRef
    path: str
    stamp: str


def find(db: Connection, agent: bytes, id: str) -> list[StoredObject]:
    """Find where an object lies: our own copy first, and then the latest."""
    return _select(db, "AND id = ? ORDER BY path != x'', rowid DESC", agent, id)


def listed(db: Connection, agent: bytes) -> list[StoredObject]:
    """List each object once, oldest first."""
    return _select(
        db, "AND rowid IN (SELECT min(rowid) FROM objects GROUP BY agent, id) ORDER BY rowid", agent
    )


def save(db: Connection, agent: bytes, stored: StoredObject) -> None:
    row = [agent, stored.ref.id, stored.ref.name, stored.ref.size, os.fsencode(stored.path), stored.stamp]
    db.execute("INSERT OR REPLACE INTO objects VALUES (?, ?, ?, ?, ?, ?)", row)
    if not stored.path:
        unshare(db, agent, stored.ref.id, _WITHDRAWN)


def restamp(db: Connection, agent: bytes, stored: StoredObject, stamp: str) -> None:
    query = "UPDATE objects SET stamp = ? WHERE agent = ? AND id = ? AND path = ? AND stamp = ?"
    db.execute(query, [stamp, agent, stored.ref.id, os.fsencode(stored.path), stored.stamp])


def remove(db: Connection, agent: bytes, id: str) -> None:
    for table in ("objects", "shares"):
        db.execute(f"DELETE FROM {table} WHERE agent = ? AND id = ?", [agent, id])


def share(db: Connection, agent: bytes, id: str, audience: bytes) -> None:
    db.execute("INSERT OR IGNORE INTO shares VALUES (?, ?, ?)", [agent, id, audience])


def mark_put(db: Connection, agent: bytes, id: str) -> None:
    """Record that the user has put the object for its own sake."""
    share(db, agent, id, _PUT)


def unshare(db: Connection, agent: bytes, id: str, audience: bytes) -> None:
    db.execute("DELETE FROM shares WHERE agent = ? AND id = ? AND audience = ?", [agent, id, audience])


def unshare_all(db: Connection, agent: bytes, audience: bytes) -> None:
    db.execute("DELETE FROM shares WHERE agent = ? AND audience = ?", [agent, audience])


def withdraw(
    db: Connection, agent: bytes, id: str, room: bytes, author: bytes, posters: Collection[bytes]
) -> None:
    """Mark an object for deletion, since an entry by `author` that referred to it has been erased.

    `posters` are the authors of the room's entries that still refer to it. If the erased entry was ours, only
    another of ours keeps the object shared with the room, since anyone can name an id.
    """
    if room not in audiences(db, agent, id):
        return
    if author == agent:
        unshare(db, agent, id, _PUT)
    if agent not in posters and (author == agent or not posters):
        unshare(db, agent, id, room)
    share(db, agent, id, _WITHDRAWN)


def withdrawn(db: Connection, agent: bytes) -> list[str]:
    """List the ids that are marked for deletion."""
    rows = db.execute("SELECT id FROM checked_shares WHERE agent = ? AND audience = ?", [agent, _WITHDRAWN])
    return [id for (id,) in rows]


def forget_withdrawn(db: Connection, agent: bytes, id: str) -> bool:
    """Forget our own copy, unless it is still shared with anyone. Return whether its file is to go."""
    if audiences(db, agent, id) != [_WITHDRAWN]:
        return False
    db.execute("DELETE FROM objects WHERE agent = ? AND id = ? AND path = x''", [agent, id])
    erase_traces(db, id.encode())  # which its name follows
    return True


def finish_withdrawal(db: Connection, agent: bytes, id: str) -> None:
    unshare(db, agent, id, _WITHDRAWN)
    erase_traces(db)


def audiences(db: Connection, agent: bytes, id: str) -> list[bytes]:
    rows = db.execute("SELECT audience FROM checked_shares WHERE agent = ? AND id = ?", [agent, id])
    return [audience for (audience,) in rows]


def _select(db: Connection, condition: str, *values: object) -> list[StoredObject]:
    rows = db.execute(
        f"SELECT id, name, size, path, stamp FROM checked_objects WHERE agent = ? {condition}", values
    )
    return [
        StoredObject(ObjectRef(id, name, size), os.fsdecode(path), stamp)
        for id, name, size, path, stamp in rows
    ]
