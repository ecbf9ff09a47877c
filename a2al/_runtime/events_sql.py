"""Each agent's latest events. A row holds the name of its class, and its fields after `seq` and `peer`."""

import json
from collections.abc import Sequence
from sqlite3 import Connection
from typing import get_args

from attrs import astuple

from a2al.core.events import PeerEvent
from a2al.core.identity.aid import AID

KEPT = 10_000  # at least; the surplus goes a thousand at a time
_CLASSES = {kind.__name__: kind for kind in get_args(PeerEvent)}


def last_seq(db: Connection, agent: bytes) -> int:
    return db.execute("SELECT max(seq) FROM events WHERE agent = ?", [agent]).fetchone()[0] or 0


def add(db: Connection, agent: bytes, events: Sequence[PeerEvent], wall: float) -> int:
    """Number the events, whatever their `seq`, and return the last number."""
    before = last_seq(db, agent)
    rows = [
        (agent, seq, type(event).__name__, bytes(event.peer), json.dumps(astuple(event, recurse=False)[2:]))
        for seq, event in enumerate(events, before + 1)
    ]
    db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", [(*row, wall) for row in rows])
    if (last := before + len(events)) // 1000 > before // 1000:
        db.execute("DELETE FROM events WHERE agent = ? AND seq <= ?", [agent, last - KEPT])
    return last


def page(db: Connection, agent: bytes, after: int, count: int) -> list[PeerEvent]:
    query = (
        "SELECT seq, kind, peer, fields FROM checked_events WHERE agent = ? AND seq > ? ORDER BY seq LIMIT ?"
    )
    rows = db.execute(query, [agent, after, count])
    return [_CLASSES[kind](seq, AID(peer), *json.loads(fields)) for seq, kind, peer, fields in rows]
