"""The queries on `kept_letters` and `kept_entries`, where letters of entries wait to enter a replica.

Here `room` is a room's id, since the agent may not have joined it. Triggers charge each letter to the
accounts of the inbox.
"""

import json
from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import NamedTuple

from attrs import evolve

from a2al.core.identity.hashes import sha256
from a2al.core.messages.routes import Route
from a2al.core.rooms.letters import EntriesLetter, KeptEntry


class KeptLetter(NamedTuple):
    """A letter that waits, without its content."""

    number: int
    sender: bytes


def has_replica(db: Connection, agent: bytes, room: bytes) -> bool:
    """Whether the agent has the room with its first entry, which one that it is only trying to join lacks."""
    query = "SELECT 1 FROM rooms WHERE agent = ? AND id = ? AND genesis != x''"
    return db.execute(query, [agent, room]).fetchone() is not None


def add(
    db: Connection,
    agent: bytes,
    sender: bytes,
    letter: EntriesLetter,
    entries: Sequence[KeptEntry],
    *,
    size: int,
    route: Route | None,
    wall: float,
) -> None:
    """Keep a letter. With a `route`, it is charged as a stranger's message is."""
    route_json = None if route is None else json.dumps(route)
    row = [agent, letter.room, sender, size, route_json, wall, evolve(letter, wires=()).encode()]
    number = db.execute("INSERT INTO kept_letters VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
    rows = [
        (number, _subject(agent, letter.room, entry.retracts or entry.id), bool(entry.retracts), entry.wire)
        for entry in entries
    ]
    db.executemany("INSERT INTO kept_entries VALUES (NULL, ?, ?, ?, ?)", rows)


def listed(db: Connection, agent: bytes, room: bytes) -> list[KeptLetter]:
    """List the letters for a room, oldest first."""
    query = "SELECT number, peer FROM checked_kept_letters WHERE agent = ? AND room = ? ORDER BY number"
    return [KeptLetter(number, sender) for number, sender in db.execute(query, [agent, room])]


def read(db: Connection, number: int) -> EntriesLetter | None:
    row = db.execute("SELECT head FROM checked_kept_letters WHERE number = ?", [number]).fetchone()
    if row is None:
        return None
    wires = db.execute("SELECT wire FROM checked_kept_entries WHERE letter = ? ORDER BY number", [number])
    return evolve(EntriesLetter.decode(row[0]), wires=tuple(wire for (wire,) in wires))


def remove(db: Connection, numbers: Iterable[int]) -> None:
    db.executemany("DELETE FROM kept_letters WHERE number = ?", [(number,) for number in numbers])


def remove_entry(db: Connection, number: int, wire: bytes) -> None:
    db.execute("DELETE FROM kept_entries WHERE letter = ? AND wire = ?", [number, wire])


def expire(db: Connection, agent: bytes, before: float) -> None:
    db.execute("DELETE FROM kept_letters WHERE agent = ? AND received_at < ?", [agent, before])


def copy_of(db: Connection, agent: bytes, room: bytes, id: bytes) -> bytes | None:
    """Read an entry that is kept with its body."""
    query = "SELECT wire FROM checked_kept_entries WHERE subject = ? AND is_retraction = 0 LIMIT 1"
    row = db.execute(query, [_subject(agent, room, id)]).fetchone()
    return row[0] if row else None


def retractions_of(db: Connection, agent: bytes, room: bytes, id: bytes, count_max: int) -> list[bytes]:
    """Read the latest verified retractions that name an entry."""
    query = (
        "SELECT wire FROM checked_kept_entries WHERE subject = ? AND is_retraction = 1 "
        "ORDER BY number DESC LIMIT ?"
    )
    return [wire for (wire,) in db.execute(query, [_subject(agent, room, id), count_max])]


def erase(db: Connection, agent: bytes, room: bytes, id: bytes, tombstone: bytes) -> None:
    """Put a tombstone in place of every kept copy of an entry."""
    query = "UPDATE kept_entries SET subject = NULL, wire = ? WHERE subject = ? AND is_retraction = 0"
    db.execute(query, [tombstone, _subject(agent, room, id)])


def _subject(agent: bytes, room: bytes, id: bytes) -> bytes | None:
    return sha256(agent + room + id)[:16] if id else None
