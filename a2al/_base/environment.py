"""What the node takes from the computer that it runs on: clocks, randomness, and threads for blocking work.

The monotonic clock is the event loop's. `a2al.testing` replaces the rest through a context variable, so
the code that runs in a simulation is the code that ships.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from queue import SimpleQueue
from random import Random, SystemRandom
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel
from attrs import frozen

from a2al._base.concurrency import wait_shielded
from a2al._base.forks import OwningProcess
from a2al.core.machine import Instant

T = TypeVar("T")

FORK_TIMEOUT_S = 2.0  # how long a fork waits for the work in hand
BEGIN_TIMEOUT_S = 0.001  # how long the event loop waits for an idle thread to wake


class Worker:
    """A way to run blocking work. This one runs it at once, on the event loop, which suits data in memory."""

    async def run(self, work: Callable[[], T]) -> T:
        return work()

    async def write(self, work: Callable[[], T]) -> T:
        """Run work that changes the disk. It is here that a simulated disk is slow, fails or stops."""
        return await self.run(work)

    def close(self) -> None:
        pass


class _ThreadJob(Generic[T]):
    """One piece of work for a `ThreadWorker`, and its outcome."""

    result: T

    def __init__(self, work: Callable[[], T]) -> None:
        self.work = work
        self.error: BaseException | None = None
        self.done = anyio.Event()
        self.unbegun = threading.Lock()  # held until the thread takes the job up
        self.unbegun.acquire()


class ThreadWorker(Worker):
    """A worker with a thread of its own, which works in order and, unlike the loop's pool, ends with `close`.

    A fork waits for the work in hand, so that the child finds no lock of SQLite's held for good. The child
    has no such thread, so all work fails there.
    """

    def __init__(self) -> None:
        loop: Any = anyio.lowlevel.current_token().native_token
        self._call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        self._process = OwningProcess()
        self._loop_thread = threading.get_ident()
        self._queue: SimpleQueue[_ThreadJob[Any] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self._working = threading.RLock()
        self._waits: set[anyio.Event] = set()
        _workers.add(self)

    async def run(self, work: Callable[[], T]) -> T:
        """Run it on the thread. Work that has begun is waited for, even by a caller that is cancelled."""
        self._process.check()
        if self._is_closed:
            raise RuntimeError("The worker has closed.")
        if self._thread is None:
            # A daemon, since Python joins other threads before `_close_workers` could end this one.
            thread = threading.Thread(target=self._serve, name="a2al-store", daemon=True)
            thread.start()
            self._thread = thread
        job = _ThreadJob(work)
        self._waits.add(job.done)
        try:
            self._queue.put(job)
            if len(self._waits) == 1:
                # The thread needs the interpreter's lock to begin, and would not get it from a busy loop.
                job.unbegun.acquire(timeout=BEGIN_TIMEOUT_S)
            await wait_shielded(job.done)
        finally:
            self._waits.remove(job.done)
        self._process.check()
        if job.error:
            try:
                raise job.error
            finally:
                job.error = None  # or the error and its traceback would keep each other alive
        return job.result

    def close(self) -> None:
        """End the thread, once it has done the work that it was given."""
        _workers.discard(self)
        self._is_closed = True
        if self._thread and not self._process.is_another:
            self._queue.put(None)
            self._thread.join()

    def _serve(self) -> None:
        while job := self._queue.get():
            with self._working:
                job.unbegun.release()
                try:
                    job.result = job.work()
                except BaseException as error:  # noqa: BLE001, because it is raised again to the caller
                    job.error = error
                # This does not wait for the loop, which after Ctrl-C may never run, or may have ended.
                with suppress(RuntimeError):
                    self._call_soon(job.done.set)
            del job  # so that an idle thread keeps no result alive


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


def _close_workers() -> None:
    """Finish the work in hand before Python exits. Ctrl-C can leave a worker open."""
    for worker in list(_workers):
        worker.close()


atexit.register(_close_workers)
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


class SharedWorker:
    """A worker for many short jobs, which spares each a thread. It lasts while anyone is `using` it."""

    def __init__(self, environment: Environment) -> None:
        self.users = 0
        self._environment = environment
        self._worker: Worker | None = None

    @contextmanager
    def using(self) -> Iterator[Worker]:
        worker = self._worker = self._worker or self._environment.worker()
        self.users += 1
        try:
            yield worker
        finally:
            self.users -= 1
            if not self.users:
                self._worker = None
                worker.close()


REAL = Environment(time.time, SystemRandom(), ThreadWorker)
current_environment: ContextVar[Environment] = ContextVar("a2al_environment", default=REAL)
