"""A member's copy of the mirror: keeping it whole, and checking it."""

import anyio

from a2al import Agent
from a2al._base.concurrency import Notifier, open_tasks
from a2al.coalition._errors import Refused
from a2al.coalition._mirror import follow_mirror, read_mirror
from a2al.coalition._replay import replay
from a2al.coalition._rules.state import State
from a2al.coalition._source import Source


class Auditor:
    def __init__(self, agent: Agent, source: Source, participant: str) -> None:
        self._agent, self._source, self._participant = agent, source, participant
        self._held = 0
        self._progressed = Notifier()

    async def keep_copy(self) -> None:
        """A host whose node has lost the room names another."""
        while True:
            link, self._held = self._source.mirror, 0
            async with open_tasks() as tasks:
                if link and self._source.host:
                    tasks.start(follow_mirror, self._agent, self._source.host, link, self._handle_count)
                while self._source.mirror == link:
                    await self._source.changed.wait()

    async def catch_up(self, timeout: float | None) -> None:
        with anyio.move_on_after(timeout):
            while self._is_behind():
                await self._progressed.wait()

    async def audit(self, timeout: float | None) -> State:
        if not self._source.mirror or not self._source.host:
            raise Refused("This host has no mirror.", "no_log")
        await self.catch_up(timeout)
        receipts = dict(self._source.receipts)
        copied = await read_mirror(self._agent, self._source.mirror)
        log = copied + self._source.records[len(copied) :]  # which follows on, unless the mirror is a fork
        due = [one for (seq, _), one in receipts.items() if seq <= len(log)]
        state = replay(log, host=self._source.host, receipts=due, viewer=self._participant)
        if len(copied) < (last := max(seq for seq, _ in receipts)) and not self._source.has_left():
            raise TimeoutError(f"The mirror has {len(copied)} of the {last} events that the host signed for.")
        return state

    def _is_behind(self) -> bool:
        """With more to come. One that has left gets no more."""
        signed_for = max((seq for seq, _ in self._source.receipts), default=0)
        return bool(self._source.mirror) and self._held < signed_for and not self._source.has_left()

    def _handle_count(self, count: int) -> None:
        self._held = max(self._held, count)
        self._progressed.notify()
