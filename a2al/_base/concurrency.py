"""Tools for tasks on asyncio and trio: owning background tasks, shielding work, and waking waiters."""

import asyncio
import inspect
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial, wraps
from typing import Any, Protocol, TypeVar, TypeVarTuple

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from a2al._base.errors import NodeClosed
from a2al._base.forks import OwningProcess

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class BackgroundTasks:
    """A task group whose tasks are cancelled when the block that opened it ends. See `open_tasks`."""

    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self.closing = False  # set by an owner that has begun to wind its tasks down
        self.closed = False
        self.process = OwningProcess()
        self._thread = threading.get_ident()
        self._asyncio_loop = asyncio._get_running_loop()

    def check_open(self) -> None:
        """Raise unless the block is open, and this is its process and its thread."""
        self.process.check()
        if self.closed:
            raise NodeClosed("The node has closed. Use it and its agents inside its `async with` block.")
        loop = asyncio._get_running_loop()
        if loop is not None and loop is self._asyncio_loop:
            return
        if threading.get_ident() != self._thread:
            raise RuntimeError(
                "A node can be used only on the event loop that opened it. From another thread, go through "
                "`anyio.from_thread.run` or `asyncio.run_coroutine_threadsafe`."
            )
        if loop is not None and self._asyncio_loop is not None:
            raise RuntimeError(
                "A node can be used only on the event loop that opened it, and this is another. With "
                "pytest-asyncio, give the fixture and its tests the same `loop_scope`."
            )

    def start(self, run: Callable[[*Arguments], Coroutine[Any, Any, object]], *arguments: *Arguments) -> None:
        """Start a task. An exception that it lets out ends the whole block."""
        self.check_open()
        name = f"{getattr(run, '__module__', '')}.{getattr(run, '__qualname__', '')}"
        self._group.start_soon(self._run, partial(run, *arguments), name=name)

    async def _run(self, run: Callable[[], Awaitable[object]]) -> None:
        try:
            try:
                await run()
            except* NodeClosed:
                # A task that was woken just before the block ended takes a step before it is cancelled.
                if not self.closed:
                    raise
        except Exception:
            # A forked child's copy of a task fails for want of its sockets and its disk, which is no error.
            if not self.process.is_another:
                raise


class TaskScope:
    """A subset of a node's background tasks, such as one agent's, which can be ended before the rest."""

    def __init__(self, tasks: BackgroundTasks) -> None:
        self._tasks = tasks
        self._scopes: dict[anyio.CancelScope, None] = {}  # a set that keeps its order
        self._cleanup = ExitStack()
        self._closed = False

    def start(self, run: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """Start a task, unless the scope or the node has closed."""
        if not self._closed and not self._tasks.closed:
            self._tasks.start(self._run, run)

    def enter(self, context: AbstractContextManager[None]) -> None:
        """Enter a context manager, and leave it at `close`."""
        self._cleanup.enter_context(context)

    def close(self) -> None:
        self._closed = True
        for scope in self._scopes:
            scope.cancel()
        self._cleanup.close()

    async def _run(self, run: Callable[[], Coroutine[Any, Any, object]]) -> None:
        # On asyncio, a task that starts under a scope cancelled earlier hears of that only once some scope
        # is left. Until then `checkpoint_if_cancelled` would spin.
        with anyio.CancelScope():  # noqa: ASYNC100
            pass
        with anyio.CancelScope() as scope:
            self._scopes[scope] = None
            try:
                if not self._closed:
                    await run()
            except* NodeClosed:  # a task with children of its own raises it in a group
                pass
            finally:
                del self._scopes[scope]


@asynccontextmanager
async def open_tasks() -> AsyncIterator[BackgroundTasks]:
    """Open a group of background tasks, and cancel them when the block ends.

    The block's exception comes out as itself, and not in an exception group.
    """
    failure: BaseException | None = None
    try:
        async with anyio.create_task_group() as group:
            tasks = BackgroundTasks(group)
            try:
                yield tasks
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:  # noqa: BLE001, because it is raised again below
                failure = error
            finally:
                tasks.closed = True
                group.cancel_scope.cancel()
    except BaseExceptionGroup as errors:
        # On trio, Ctrl-C is raised in whichever task is running, though it is meant for the block.
        _, other_errors = errors.split(KeyboardInterrupt)
        if other_errors is not None:
            raise
        failure = KeyboardInterrupt()
    if failure is not None:
        raise failure


async def run_shielded(steps: Callable[[], Awaitable[T]]) -> T:
    """Take all the steps, and only then raise a cancellation. They must end without the node's other tasks.

    They have a task of their own, because asyncio's `Task.cancel` passes any shield. The store's writer
    may be waited for, since it outlasts a cancellation too.
    """

    async def run() -> None:
        try:
            with anyio.CancelScope(shield=True):
                results.append(await steps())
        except Exception as error:  # noqa: BLE001, because it is raised again below
            errors.append(error)
        finally:
            done.set()

    results: list[T] = []
    errors: list[Exception] = []
    done = anyio.Event()
    async with open_tasks() as tasks:
        tasks.start(run)
        await done.wait()
    if errors:
        raise errors.pop()
    return results[0]


async def wait_shielded(done: anyio.Event) -> None:
    """Wait for the event, and only then raise a cancellation.

    asyncio's own cancellations pass any shield, and there may be many, so each is caught and kept.
    """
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


@contextmanager
def uncancellable() -> Iterator[None]:
    """A shield that also holds against asyncio's `Task.cancel`. Nothing inside it can have a timeout.

    It is for a task that others wait for as they clean up. `asyncio.run` cancels all tasks at once when its
    main task ends, or when Ctrl-C is pressed twice.
    """
    task: Any = None
    with suppress(RuntimeError):  # on trio, where a shield is enough
        task = asyncio.current_task()
    if task:
        task.cancel = lambda msg=None: False
    try:
        with anyio.CancelScope(shield=True):
            yield
    finally:
        if task:
            del task.cancel


class _HasProcess(Protocol):
    """An object that knows which process made it."""

    _process: OwningProcess


Public = TypeVar("Public", bound=_HasProcess)


def with_checkpoints(kind: type[Public]) -> type[Public]:
    """Begin each public async method of a class with a checkpoint, and with a check of its `_process`.

    It is for a class that can answer or refuse from memory. A loop that polls it would otherwise never let
    the node run, and could not be cancelled.

    `__call__` is left alone. uvicorn takes an app that can be called with no arguments for a factory.
    """

    def checked(method: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[object]]:
        @wraps(method)
        async def call(self: Public, /, *arguments: object, **options: object) -> object:
            self._process.check()  # first, since a child forked from asyncio has no loop to yield to
            await anyio.lowlevel.checkpoint()
            return await method(self, *arguments, **options)

        return call

    for name, member in list(vars(kind).items()):
        if inspect.iscoroutinefunction(member) and not name.startswith("_"):
            setattr(kind, name, checked(member))
    return kind


class contain_cancellation:
    """A context manager that makes a cancellation which is not ours an ordinary error.

    On asyncio, `task.cancel(); await task` raises one. Let out of a task, it would end the whole node.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        is_cancellation = error is not None and isinstance(error, anyio.get_cancelled_exc_class())
        if is_cancellation and anyio.current_effective_deadline() != -math.inf:
            raise RuntimeError("A cancellation escaped, probably from awaiting a cancelled task.") from error


def is_cancelled_by_asyncio() -> bool:
    """Whether `Task.cancel` has been called on this task, as it is on all when `asyncio.run` ends."""
    with suppress(RuntimeError):  # on trio
        task = asyncio.current_task()
        return task is not None and task.cancelling() > 0
    return False


class Notifier:
    """A lockless condition variable. `notify` wakes each waiting task, which then checks its condition."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()


class WakeTimer:
    """What one task sleeps on, until it is woken or until a deadline that others may bring forward.

    A `wake` that comes while the task is busy is remembered, so none is missed.
    """

    def __init__(self) -> None:
        self._notifier = Notifier()
        self._is_woken = False
        self._deadline = math.inf
        self._waiting: anyio.CancelScope | None = None

    def wake(self) -> None:
        self._is_woken = True
        self._notifier.notify()

    def wake_by(self, deadline: float | None) -> None:
        """End the present wait, or the next, no later than this. None asks for nothing."""
        if deadline is not None and deadline < self._deadline:
            self._deadline = deadline
            if self._waiting is not None:
                self._waiting.deadline = deadline

    async def wait(self) -> None:
        if self._is_woken:
            await anyio.lowlevel.checkpoint()
        else:
            with anyio.CancelScope(deadline=self._deadline) as self._waiting:
                await self._notifier.wait()
        self._is_woken = False
        self._deadline = math.inf
        self._waiting = None
