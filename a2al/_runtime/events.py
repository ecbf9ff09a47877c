"""An agent's events on disk: adding them, and reading them at each reader's own pace.

A row holds the name of the event's class, and its fields after `seq` and `peer` as JSON. `a2al.core.events`
has the classes, and says how to add one.
"""

import json
from collections import deque
from collections.abc import Sequence
from sqlite3 import Connection
from typing import TYPE_CHECKING, Self, get_args

import anyio.lowlevel
from attrs import astuple

from a2al._base import arguments
from a2al._base.errors import NodeClosed
from a2al._base.forks import OwningProcess
from a2al.core.events import Event, EventsTruncated, PeerEvent
from a2al.core.identity.aid import AID

if TYPE_CHECKING:  # it imports this module, to add the events of each transaction
    from a2al._runtime.agent_store import AgentStore

KEPT = 10_000  # for each agent, at least
PAGE = 256  # events that an iterator reads at once
_PRUNED_AT_ONCE = 1000
_CLASSES = {kind.__name__: kind for kind in get_args(PeerEvent)}


class EventIterator:
    """What `agent.events()` returns. It reads from disk, so a slow reader holds up nothing."""

    def __init__(self, agent_store: "AgentStore", after: int | None) -> None:
        agent_store.check_open()
        self._agent_store = agent_store
        self._process = OwningProcess()
        self._after = agent_store.last_seq if after is None else arguments.whole(after, "after")
        self._ready: deque[Event] = deque()
        if self._after > agent_store.last_seq:
            # The number is from a folder that has been lost, or restored from a backup.
            self._after = agent_store.last_seq
            self._ready.append(EventsTruncated(agent_store.last_seq, missed=0))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        self._process.check()
        await anyio.lowlevel.checkpoint()
        try:
            while not self._ready:
                self._agent_store.check_open()
                if self._after < self._agent_store.last_seq:
                    await self._read_page(self._after)
                else:
                    await self._agent_store.changed.wait()
        except NodeClosed:
            raise StopAsyncIteration from None
        return self._ready.popleft()

    async def _read_page(self, after: int) -> None:
        events = await self._agent_store.run(lambda tx: page(tx.db, tx.agent, after, PAGE), on_loop=True)
        if after != self._after:
            return  # another task that shares the iterator has read it
        last_missed = events[0].seq - 1
        if last_missed > after:
            self._ready.append(EventsTruncated(last_missed, missed=last_missed - after))
        self._ready += events
        self._after = events[-1].seq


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
