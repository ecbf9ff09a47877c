"""The seams to the machine: clocks, randomness, and how blocking work is run.

The monotonic clock is the event loop's. `a2al.testing` replaces the rest through a context variable, so
the code that runs in a simulation is the code that ships.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from random import Random, SystemRandom
from typing import TypeVar

import anyio
import anyio.from_thread
import anyio.lowlevel
from attrs import frozen

from a2al.core.instant import Instant

T = TypeVar("T")


class Worker:
    """Runs blocking work at once, on the event loop."""

    async def run(self, work: Callable[[], T]) -> T:
        return work()

    async def write(self, work: Callable[[], T]) -> T:
        """Run work that changes the disk. It is here that a simulated disk is slow, fails or stops."""
        return await self.run(work)

    def close(self) -> None:
        pass


class ThreadWorker(Worker):
    """Runs blocking work in order on its own thread, which, unlike the loop's pool, ends with `close`."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="a2al-store")

    async def run(self, work: Callable[[], T]) -> T:
        """Work that has begun is waited for, even if cancelled."""
        done, token = anyio.Event(), anyio.lowlevel.current_token()
        result = self._executor.submit(work)
        self._executor.submit(lambda: anyio.from_thread.run_sync(done.set, token=token))
        await outlast(done)
        return result.result()

    def close(self) -> None:
        self._executor.shutdown()


async def outlast(done: anyio.Event) -> None:
    """Raise a cancellation only once the event is set. asyncio's own pass any shield, and may be many."""
    cancelled: BaseException | None = None
    try:
        await done.wait()
    finally:
        while not done.is_set():
            try:
                with anyio.CancelScope(shield=True):
                    await done.wait()
            except anyio.get_cancelled_exc_class() as error:
                cancelled = error
        if cancelled:
            raise cancelled


@frozen
class System:
    """`trace`, if set, is shown every output of the core's machines."""

    wall: Callable[[], float]
    random: Random
    worker: Callable[[], Worker]
    trace: Callable[[object], None] | None = None

    def now(self) -> Instant:
        return Instant(anyio.current_time(), self.wall())


REAL = System(time.time, SystemRandom(), ThreadWorker)
current_system: ContextVar[System] = ContextVar("a2al_system", default=REAL)
