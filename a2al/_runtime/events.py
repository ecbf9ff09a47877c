"""An agent's events on disk: adding them, and reading them a page at a time.

A row holds the name of the event's class, and its fields after `seq` and `peer` as JSON. `a2al.core.events`
has the classes, and says how to add one.
"""

import json
from collections.abc import Sequence
from sqlite3 import Connection
from typing import get_args

from attrs import astuple

from a2al.core.events import PeerEvent
from a2al.core.identity.aid import AID

KEPT = 10_000  # for each agent, at least
_PRUNED_AT_ONCE = 1000
_CLASSES = {kind.__name__: kind for kind in get_args(PeerEvent)}


def add(db: Connection, agent: bytes, events: Sequence[PeerEvent], wall: float) -> int:
    """Store the events under the next numbers, whatever their `seq`, and return the last number."""
    before = last_seq(db, agent)
    rows = []
    for seq, event in enumerate(events, before + 1):
        _seq, _peer, *fields = astuple(event, recurse=False)
        rows.append((agent, seq, type(event).__name__, bytes(event.peer), json.dumps(fields), wall))
    db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", rows)
    last = before + len(events)
    if last // _PRUNED_AT_ONCE > before // _PRUNED_AT_ONCE:
        db.execute("DELETE FROM events WHERE agent = ? AND seq <= ?", [agent, last - KEPT])
    return last


def page(db: Connection, agent: bytes, after: int, count: int) -> list[PeerEvent]:
    """The first events that are numbered above `after`."""
    rows = db.execute(
        "SELECT seq, kind, peer, fields FROM checked_events WHERE agent = ? AND seq > ? ORDER BY seq LIMIT ?",
        [agent, after, count],
    )
    return [_CLASSES[kind](seq, AID(peer), *json.loads(fields)) for seq, kind, peer, fields in rows]


def page_times(db: Connection, agent: bytes, after: int, count: int) -> list[float]:
    """The Unix time of each event that `page` gives."""
    query = "SELECT at FROM events WHERE agent = ? AND seq > ? ORDER BY seq LIMIT ?"
    return [at for (at,) in db.execute(query, [agent, after, count])]


def oldest_seq(db: Connection, agent: bytes) -> int:
    return db.execute("SELECT min(seq) FROM events WHERE agent = ?", [agent]).fetchone()[0] or 0


def last_seq(db: Connection, agent: bytes) -> int:
    return db.execute("SELECT max(seq) FROM events WHERE agent = ?", [agent]).fetchone()[0] or 0
