"""Listening to an agent's events. Each listener reads from disk at its own pace, and holds up nothing."""

from collections import deque
from typing import Self

import anyio.lowlevel

from a2al._base import arguments
from a2al._base.errors import NodeClosed
from a2al._base.forks import Origin
from a2al._runtime import events_sql
from a2al._runtime.agent_store import AgentStore
from a2al.core.events import Event, EventsTruncated

PAGE = 256


class Listener:
    def __init__(self, agent_store: AgentStore, after: int | None) -> None:
        agent_store.check_open()
        self._agent_store = agent_store
        self._origin = Origin()
        self._after = agent_store.last_seq if after is None else arguments.whole(after, "after")
        self._ready: deque[Event] = deque()
        if (
            self._after > agent_store.last_seq
        ):  # a number from a folder that was lost, or restored from a backup
            self._after = agent_store.last_seq
            self._ready.append(EventsTruncated(agent_store.last_seq, 0))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        self._origin.check()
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
        page = await self._agent_store.run(
            lambda change: events_sql.page(change.db, change.agent, after, PAGE), on_loop=True
        )
        if after != self._after:
            return  # another task that shares the listener has read it
        if missed := page[0].seq - 1 - after:
            self._ready.append(EventsTruncated(page[0].seq - 1, missed))
        self._ready += page
        self._after = page[-1].seq
