"""A node's event loop on a thread of its own, and the calls that other threads make on it.

Ctrl-C can strike a caller between any two bytecodes, so callers share with the loop only what is written in
C: a lock and a queue. anyio's `BlockingPortal` waits on a `Future`, whose lock an interrupt can leave held,
which stops the loop for good. It also drops a result that arrives as its call is cancelled.
"""

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

import anyio

from a2al import ConnectionLost, NodeClosed
from a2al._base.forks import OwningProcess

T = TypeVar("T")
Errands = SimpleQueue[Callable[[], object]]  # what a caller's thread is to do while it waits

THREAD_NAME = "a2al-loop"
WAKE_S = 0.1  # not every interrupt ends a wait on a lock: none on Windows, nor `interrupt_main`
CANCEL_PATIENCE_S = 1.0
CLOSED = "The node is not open. Use it inside its `with` block, or between `open()` and `close()`."


def check_may_block() -> None:
    if threading.current_thread().name == THREAD_NAME:
        raise RuntimeError(
            "A blocking call cannot be made on a node's event loop, which it would stop. In an ASGI app, "
            "make it from a plain `def` route, or through `anyio.to_thread.run_sync`."
        )


class Loop:
    """It takes calls between `start` and `stop`. `check_node` raises `NodeClosed` if that is so."""

    def __init__(self, check_node: Callable[[], object]) -> None:
        self.check_node = check_node
        self.calls: set[Call[Any]] = set()
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._posting = threading.RLock()  # a signal's handler may make a call in the middle of another
        self._stopping = asyncio.Event()
        self._is_open = False
        self.origin = OwningProcess()

    def start(self) -> None:
        self._asyncio = asyncio.new_event_loop()
        self._is_open = True
        self._thread.start()

    def stop(self, patience_s: float = math.inf) -> bool:
        """Wait for the thread to end, and say whether it has. Calls that were waiting raise `NodeClosed`."""
        with self._posting:
            self.post(self._stopping.set)
            self._is_open = False
        deadline = time.monotonic() + patience_s
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(WAKE_S)
        return not self._thread.is_alive()

    def post(self, callback: Callable[[], object]) -> bool:
        """Have the loop run it, and say whether it will. A forked child has no loop."""
        if self.origin.is_another:  # not `is_alive`, which an interrupt can make false for good
            return False
        with self._posting:
            if self._is_open:  # the caller's context would say which async library the caller is in
                self._asyncio.call_soon_threadsafe(callback, context=Context())
            return self._is_open

    def call(
        self,
        work: Callable[[], Awaitable[T]],
        give_back: Callable[[T], Awaitable[object]] | None = None,
        task_scope: Errands | None = None,
    ) -> T:
        """An interrupt cancels the work. If that is too late, the result goes to `give_back`.

        Python looks for interrupts as a function begins and after most calls, but not on a plain return. So
        the result is safe for as long as each caller does nothing but return it.
        """
        call = Call(self, work, task_scope)
        try:
            call.start()
            call.wait()
            return call.result()
        except BaseException:
            call.abandon(give_back)
            raise

    def _run(self) -> None:
        """asyncio lets a task's `sys.exit` stop the loop. It must run on, or callers would wait for good."""
        with asyncio.Runner(loop_factory=lambda: self._asyncio) as runner:
            serving = runner.get_loop().create_task(self._serve(), context=Context())
            while not serving.done():
                with suppress(SystemExit, KeyboardInterrupt):  # the task's owner gets it too
                    self._asyncio.run_until_complete(serving)

    async def _serve(self) -> None:
        await self._stopping.wait()
        for call in self.calls:
            call.cancel()
        while self.calls:
            await next(iter(self.calls)).ended()


class Call(Generic[T]):
    """One task on the loop, and a thread's wait for it. `cancel` and `ended` are for the loop's thread."""

    def __init__(
        self, loop: Loop, work: Callable[[], Awaitable[T]], task_scope: Errands | None = None
    ) -> None:
        self._loop = loop
        self._work = work
        self._task_scope = task_scope or Errands()
        self._task: asyncio.Task[T] | None = None
        self._scope: anyio.CancelScope | None = None
        self._is_cancelled = self._is_done = False
        self._error: BaseException | None = None

    def start(self) -> None:
        self._loop.origin.check()
        check_may_block()
        if not self._loop.post(self._begin):
            raise NodeClosed(CLOSED)

    def wait(self, until: Callable[[], object] = lambda: False, patience_s: float = math.inf) -> None:
        deadline = time.monotonic() + patience_s
        while (
            not (self._is_done and self._task_scope.empty()) and not until() and time.monotonic() < deadline
        ):
            try:
                errand = self._task_scope.get(timeout=WAKE_S)
            except Empty:
                continue
            errand()

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value

    def wake(self) -> None:
        self._task_scope.put(lambda: None)

    def abandon(self, give_back: Callable[[T], Awaitable[object]] | None = None) -> None:
        """Cancel, and wait a moment for that, so that the caller's next call finds this one gone."""

        async def withdraw() -> None:
            self.cancel()
            await self.ended()
            if give_back and self._is_done and self._error is None:
                with suppress(NodeClosed):
                    await give_back(self.result())

        if self._error is None and threading.current_thread().name != THREAD_NAME:
            withdrawal = Call(self._loop, withdraw)
            if self._loop.post(withdrawal._begin):
                withdrawal.wait(patience_s=CANCEL_PATIENCE_S)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._scope:
            self._scope.cancel()

    async def ended(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    def _begin(self) -> None:
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(self._finish)
        self._loop.calls.add(self)

    def _finish(self, task: asyncio.Task[T]) -> None:
        """Let go of the task here: freeing it runs weakref callbacks, which would swallow an interrupt."""
        if (error := task.exception()) is None:
            self._value = task.result()
        self._error, self._task, self._is_done = error, None, True
        self._loop.calls.remove(self)
        self.wake()

    async def _run(self) -> T:
        with anyio.CancelScope() as self._scope:  # unlike `Task.cancel`, it respects the library's shields
            if not self._is_cancelled:
                try:
                    return await self._work()
                except ConnectionLost:
                    self._loop.check_node()
                    raise
        raise NodeClosed(CLOSED)
