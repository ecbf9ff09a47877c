"""Listening to an agent's events. Each listener reads from disk at its own pace, and holds up nothing."""

from collections import deque
from typing import Self

import anyio.lowlevel

from a2al._errors import NodeClosed
from a2al._features import arguments
from a2al._features.messages.journal import Journal
from a2al._forks import Origin
from a2al._store import events
from a2al.core.events import Event, EventsTruncated

PAGE = 256


class Listener:
    def __init__(self, journal: Journal, after: int | None) -> None:
        journal.check_open()
        self._journal = journal
        self._origin = Origin()
        self._after = journal.last_seq if after is None else arguments.whole(after, "after")
        self._ready: deque[Event] = deque()
        if self._after > journal.last_seq:  # a number from a folder that was lost, or restored from a backup
            self._after = journal.last_seq
            self._ready.append(EventsTruncated(journal.last_seq, 0))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        self._origin.check()
        await anyio.lowlevel.checkpoint()
        try:
            while not self._ready:
                self._journal.check_open()
                if self._after < self._journal.last_seq:
                    await self._read_page(self._after)
                else:
                    await self._journal.changed.wait()
        except NodeClosed:
            raise StopAsyncIteration from None
        return self._ready.popleft()

    async def _read_page(self, after: int) -> None:
        page = await self._journal.run(
            lambda change: events.page(change.db, change.agent, after, PAGE), brief=True
        )
        if after != self._after:
            return  # another task that shares the listener has read it
        if missed := page[0].seq - 1 - after:
            self._ready.append(EventsTruncated(page[0].seq - 1, missed))
        self._ready += page
        self._after = page[-1].seq
