"""A node's event loop on a thread of its own, and the ways in which other threads use it.

`Portal.call` runs one coroutine there. `SyncContext`, `SyncIterator` and `SyncUpload` are built on it.

Ctrl-C can strike a caller between any two bytecodes, so callers share with the loop only what is written in
C: a lock and a queue. anyio's `BlockingPortal` waits on a `Future`, whose lock an interrupt can leave held,
which stops the loop for good. It also drops a result that arrives as its call is cancelled.
"""

import asyncio
import io
import math
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

import anyio

from a2al import ConnectionLost, NodeClosed
from a2al._base import telemetry
from a2al._base.arguments import as_bytes
from a2al._base.forks import OwningProcess

T = TypeVar("T")
CallerQueue = SimpleQueue[Callable[[], object]]  # what a caller's thread is to do while it waits

THREAD_NAME = "a2al-loop"
WAKE_S = 0.1  # not every interrupt ends a wait on a lock: none on Windows, nor `interrupt_main`
CANCEL_TIMEOUT_S = 1.0
CLOSED = "The node is not open. Use it inside its `with` block, or between `open()` and `close()`."


FILE_PIECE_BYTES = 2**18


def check_may_block() -> None:
    """Raise on a node's own event loop, where waiting for that loop would never end."""
    if threading.current_thread().name == THREAD_NAME:
        raise RuntimeError(
            "A blocking call cannot be made on a node's event loop, which it would stop. In an ASGI app, "
            "make it from a plain `def` route, or through `anyio.to_thread.run_sync`."
        )


class Portal:
    """An event loop on its own thread, which other threads can call into between `start` and `stop`.

    `check_node` raises `NodeClosed` once the node has closed, which explains a connection that was cut.
    """

    def __init__(self, check_node: Callable[[], object]) -> None:
        self.check_node = check_node
        self.calls: set[PortalCall[Any]] = set()
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._posting = threading.RLock()  # a signal's handler may make a call in the middle of another
        self._stopping = asyncio.Event()
        self._is_open = False
        self.process = OwningProcess()

    def start(self) -> None:
        self._asyncio = asyncio.new_event_loop()
        self._is_open = True
        self._thread.start()

    def stop(self, timeout_s: float = math.inf) -> bool:
        """Wait for the thread to end, and say whether it has. Calls that were waiting raise `NodeClosed`."""
        with self._posting:
            self.post(self._stopping.set)
            self._is_open = False
        deadline = time.monotonic() + timeout_s
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(WAKE_S)
        return not self._thread.is_alive()

    def post(self, callback: Callable[[], object]) -> bool:
        """Have the loop run it, and say whether it will. A forked child has no loop."""
        if self.process.is_another:  # not `is_alive`, which an interrupt can make false for good
            return False
        with self._posting:
            if self._is_open:  # the caller's context would say which async library the caller is in
                self._asyncio.call_soon_threadsafe(callback, context=Context())
            return self._is_open

    def call(
        self,
        work: Callable[[], Awaitable[T]],
        undo: Callable[[T], Awaitable[object]] | None = None,
        caller_queue: CallerQueue | None = None,
    ) -> T:
        """Run the work on the loop, and wait for its result.

        An interrupt cancels the work. If that is too late, the result goes to `undo`. While it waits, this
        thread runs what is put in `caller_queue`.

        Python looks for interrupts as a function begins and after most calls, but not on a plain return. So
        the result is safe for as long as each caller does nothing but return it.
        """
        call = PortalCall(self, work, caller_queue)
        try:
            call.start()
            call.wait()
            return call.result()
        except BaseException:
            call.abandon(undo)
            raise

    def _run(self) -> None:
        """Run the loop, even after a task's `sys.exit` has stopped it, or callers would wait for good."""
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


class PortalCall(Generic[T]):
    """One task on the loop, and a thread's wait for it. `cancel` and `ended` are for the loop's thread."""

    def __init__(
        self, portal: Portal, work: Callable[[], Awaitable[T]], caller_queue: CallerQueue | None = None
    ) -> None:
        self._portal = portal
        self._work = telemetry.carried_async(work)
        self._caller_queue = caller_queue or CallerQueue()
        self._task: asyncio.Task[T] | None = None
        self._scope: anyio.CancelScope | None = None
        self._is_cancelled = False
        self._is_done = False
        self._error: BaseException | None = None

    def start(self) -> None:
        self._portal.process.check()
        check_may_block()
        if not self._portal.post(self._begin):
            raise NodeClosed(CLOSED)

    def wait(self, until: Callable[[], object] = lambda: False, timeout_s: float = math.inf) -> None:
        deadline = time.monotonic() + timeout_s
        while (
            not (self._is_done and self._caller_queue.empty()) and not until() and time.monotonic() < deadline
        ):
            try:
                callback = self._caller_queue.get(timeout=WAKE_S)
            except Empty:
                continue
            callback()

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value

    def wake(self) -> None:
        self._caller_queue.put(lambda: None)

    def abandon(self, undo: Callable[[T], Awaitable[object]] | None = None) -> None:
        """Cancel, and wait a moment for that, so that the caller's next call finds this one gone."""

        async def withdraw() -> None:
            self.cancel()
            await self.ended()
            if undo and self._is_done and self._error is None:
                with suppress(NodeClosed):
                    await undo(self.result())

        if self._error is None and threading.current_thread().name != THREAD_NAME:
            withdrawal = PortalCall(self._portal, withdraw)
            if self._portal.post(withdrawal._begin):
                withdrawal.wait(timeout_s=CANCEL_TIMEOUT_S)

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
        self._portal.calls.add(self)

    def _finish(self, task: asyncio.Task[T]) -> None:
        """Keep the outcome, and drop the task here, on the loop's thread.

        Freeing it runs weakref callbacks, which on the caller's thread would swallow an interrupt.
        """
        error = task.exception()
        if error is None:
            self._value = task.result()
        self._error = error
        self._task = None
        self._is_done = True
        self._portal.calls.remove(self)
        self.wake()

    async def _run(self) -> T:
        with anyio.CancelScope() as self._scope:  # unlike `Task.cancel`, it respects the library's shields
            if not self._is_cancelled:
                try:
                    return await self._work()
                except ConnectionLost:
                    self._portal.check_node()
                    raise
        raise NodeClosed(CLOSED)


class SyncContext(Generic[T]):
    """An async context manager as a plain one. It stays open in a task, so that any thread may end it.

    Leaving by an exception cancels the async block. So does an interrupt while it opens or closes.
    """

    def __init__(self, portal: Portal, context: AbstractAsyncContextManager[T]) -> None:
        self._portal = portal
        self._context = context
        self._call = PortalCall(portal, self._hold)
        self._entered: list[T] = []
        self._leaving = asyncio.Event()

    def __enter__(self) -> T:
        if self._entered:
            raise RuntimeError("This block can be entered only once. Ask for a new one.")
        try:
            self._call.start()
            self._call.wait(until=lambda: self._entered)
            if not self._entered:
                self._call.result()
            return self._entered[0]
        except BaseException:
            self._call.abandon()
            raise

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._portal.process.is_another:
            return
        check_may_block()
        try:
            if self._portal.post(self._call.cancel if error_type else self._leaving.set):
                self._call.wait()
                with suppress(NodeClosed):
                    self._call.result()
        except BaseException:
            self._call.abandon()
            raise

    async def _hold(self) -> None:
        async with self._context as value:
            self._entered.append(value)
            self._call.wake()
            await self._leaving.wait()


class SyncIterator(Iterator[T]):
    """An async iterator as a plain one, which ends when the node closes.

    Threads may share it, and an interrupted `next` skips nothing.
    """

    def __init__(self, portal: Portal, begin: Callable[[], AsyncIterator[T]]) -> None:
        async def begin_on_loop() -> AsyncIterator[T]:
            return begin()

        self._portal = portal
        self._source = portal.call(begin_on_loop)
        self._unread: deque[T] = deque()

    def __next__(self) -> T:
        self._portal.process.check()
        try:
            return self._portal.call(self._take, self._undo)
        except (StopAsyncIteration, NodeClosed):
            raise StopIteration from None

    async def _take(self) -> T:
        return self._unread.popleft() if self._unread else await anext(self._source)

    async def _undo(self, item: T) -> None:
        self._unread.appendleft(item)


class SyncUpload(AsyncIterator[bytes]):
    """A request's body from a plain iterable, which is read on the thread that waits for the response.

    The call that sends it must wait with the same `caller_queue`. A piece is read only when it is wanted.
    """

    def __init__(self, portal: Portal, content: Iterable[bytes], caller_queue: CallerQueue) -> None:
        if isinstance(content, io.TextIOBase):
            raise TypeError("`content` is a file that gives text. Open it with 'rb'.")
        if not isinstance(content, Iterable) or isinstance(content, Mapping | bytearray | memoryview):
            raise TypeError(
                f"`content` is text, bytes or an iterable of bytes, not {type(content).__name__}."
            )
        if isinstance(content, list | tuple):
            content = [as_bytes(piece, "content") for piece in content]
        if isinstance(content, io.BufferedIOBase | io.RawIOBase):  # its own iterator would look for lines
            content = iter(partial(content.read, FILE_PIECE_BYTES), b"")
        self._portal = portal
        self._pieces = iter(content)
        self._caller_queue = caller_queue

    async def __anext__(self) -> bytes:
        def read() -> None:
            for piece in self._pieces:
                found.append(piece)
                break
            self._portal.post(answered.set)

        found: list[bytes] = []
        answered = anyio.Event()
        self._caller_queue.put(read)
        await answered.wait()
        if not found:
            raise StopAsyncIteration
        return found[0]
