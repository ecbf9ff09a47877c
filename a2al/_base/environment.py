"""What the node takes from the computer that it runs on: clocks, randomness, and threads for blocking work.

The monotonic clock is the event loop's. `a2al.testing` replaces the rest through a context variable, so
the code that runs in a simulation is the code that ships.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from random import Random, SystemRandom
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
from attrs import frozen

from a2al._base.concurrency import wait_shielded
from a2al._base.forks import OwningProcess
from a2al.core.machine import Instant

T = TypeVar("T")

FORK_TIMEOUT_S = 2.0  # how long a fork waits for the work in hand


class Worker:
    """A way to run blocking work. This one runs it at once, on the event loop, which suits data in memory."""

    async def run(self, work: Callable[[], T]) -> T:
        return work()

    async def write(self, work: Callable[[], T]) -> T:
        """Run work that changes the disk. It is here that a simulated disk is slow, fails or stops."""
        return await self.run(work)

    def close(self) -> None:
        pass


class ThreadWorker(Worker):
    """A worker with a thread of its own, which works in order and, unlike the loop's pool, ends with `close`.

    A fork waits for the work in hand, so that the child finds no lock of SQLite's held for good. The child
    has no such thread, so all work fails there.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="a2al-store")
        self._process = OwningProcess()
        self._loop_thread = threading.get_ident()
        self._working = threading.RLock()
        self._waits: set[anyio.Event] = set()
        _workers.add(self)

    async def run(self, work: Callable[[], T]) -> T:
        """Run it on the thread. Work that has begun is waited for, even by a caller that is cancelled."""

        def do() -> T:
            with self._working:
                return work()

        def tell_loop() -> None:
            """Wake the loop without waiting: after Ctrl-C it may never run, and Python joins this thread."""
            with self._working, suppress(RuntimeError):  # the loop has ended
                call_soon(done.set)

        self._process.check()
        loop: Any = anyio.lowlevel.current_token().native_token
        call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        done = anyio.Event()
        self._waits.add(done)
        try:
            result = self._executor.submit(do)
            self._executor.submit(tell_loop)
            await wait_shielded(done)
        finally:
            self._waits.remove(done)
        self._process.check()
        return result.result()

    def close(self) -> None:
        _workers.discard(self)
        if not self._process.is_another:
            self._executor.shutdown()


_workers: set[ThreadWorker] = set()
_paused: dict[int, list[ThreadWorker]] = {}  # by the thread that is forking


def _pause_workers() -> None:
    deadline = time.monotonic() + FORK_TIMEOUT_S
    paused: list[ThreadWorker] = []
    _paused[threading.get_ident()] = paused
    for worker in list(_workers):
        if worker._working.acquire(timeout=max(deadline - time.monotonic(), 0)):
            paused.append(worker)


def _resume_workers() -> None:
    for worker in _paused.pop(threading.get_ident()):
        worker._working.release()


def _end_waits_in_child() -> None:
    for worker in _workers:
        if worker._loop_thread == threading.get_ident():  # any other loop has gone with its thread
            for done in worker._waits:
                done.set()
    _workers.clear()
    _paused.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_workers, after_in_parent=_resume_workers, after_in_child=_end_waits_in_child
    )


@frozen
class Environment:
    """The wall clock, the randomness and the workers that one node uses.

    `trace`, if set, is shown every output of the core's machines.
    """

    wall: Callable[[], float]
    random: Random
    worker: Callable[[], Worker]
    trace: Callable[[object], None] | None = None

    def now(self) -> Instant:
        return Instant(anyio.current_time(), self.wall())


REAL = Environment(time.time, SystemRandom(), ThreadWorker)
current_environment: ContextVar[Environment] = ContextVar("a2al_environment", default=REAL)
