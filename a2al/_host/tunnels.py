"""Tunnels that outlast the call which opened them, until they are closed or go unused."""

import secrets
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import anyio
from anyio.abc import TaskGroup, TaskStatus
from attrs import Factory, define

from a2al import AID, Tunnel
from a2al._host.errors import Refusal
from a2al._runtime.service.service_admin import TrafficMeter

TUNNELS_MAX = 256
LOOK_S = 1.0


@define
class Kept:
    """One that is for `one_session` is not listed, and ends with that session."""

    local: AID
    peer: AID
    idle_max_s: float
    one_session: bool
    id: str = Factory(lambda: secrets.token_hex(8))
    port: int = 0
    meter: TrafficMeter = Factory(TrafficMeter)
    scope: anyio.CancelScope = Factory(anyio.CancelScope)
    closed: anyio.Event = Factory(anyio.Event)

    @property
    def active_at(self) -> float:
        return self.meter.moved_at or self.meter.began_at

    @property
    def is_spent(self) -> bool:
        is_idle = anyio.current_time() - self.active_at > self.idle_max_s
        return self.meter.begun == self.meter.ended and (
            is_idle or (self.one_session and self.meter.ended > 0)
        )


class Tunnels:
    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._open: dict[str, Kept] = {}

    def listed(self) -> list[Kept]:
        return [kept for kept in self._open.values() if kept.port and not kept.one_session]

    def get(self, id: str) -> Kept:
        if id not in self._open:
            raise Refusal(404, "tunnel not found", "It has been closed, or went unused for too long.")
        return self._open[id]

    async def open(
        self, kept: Kept, make: Callable[[TrafficMeter], AbstractAsyncContextManager[Tunnel]]
    ) -> None:
        async def keep(task_status: TaskStatus[None]) -> None:
            try:
                with kept.scope:
                    async with make(kept.meter) as tunnel:
                        kept.port = tunnel.port
                        task_status.started()
                        while not kept.is_spent:  # noqa: ASYNC110, because idleness gives no signal
                            await anyio.sleep(LOOK_S)
            finally:
                del self._open[kept.id]
                kept.closed.set()

        if len(self._open) >= TUNNELS_MAX:
            raise Refusal(409, "too many tunnels", f"{TUNNELS_MAX} are open. Close some.", limit=TUNNELS_MAX)
        self._open[kept.id] = kept
        await self._tasks.start(keep)

    def cancel_those_of(self, local: AID) -> None:
        for kept in self._open.values():
            if kept.local == local and kept.port:
                kept.scope.cancel()

    async def close(self, id: str) -> None:
        (kept := self.get(id)).scope.cancel()
        await kept.closed.wait()
