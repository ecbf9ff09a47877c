"""Where each of an agent's objects lies, and whom it is shared with: peers by AID, and rooms by id."""

import os
from sqlite3 import Connection

from attrs import frozen

from a2al.core.identity.aid import AID
from a2al.core.objects.refs import Attachment, ObjectRef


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


def restamp(db: Connection, agent: bytes, held: Held, stamp: str) -> None:
    query = "UPDATE objects SET stamp = ? WHERE agent = ? AND id = ? AND path = ? AND stamp = ?"
    db.execute(query, [stamp, agent, held.ref.id, os.fsencode(held.path), held.stamp])


def remove(db: Connection, agent: bytes, id: str) -> None:
    for table in ("objects", "shares"):
        db.execute(f"DELETE FROM {table} WHERE agent = ? AND id = ?", [agent, id])


def share(db: Connection, agent: bytes, id: str, audience: bytes) -> None:
    db.execute("INSERT OR IGNORE INTO shares VALUES (?, ?, ?)", [agent, id, audience])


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
