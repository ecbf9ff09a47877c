"""An `async with` block that is held open in a task of its own, so that any task may begin and end it."""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar, copy_context
from typing import Any

import anyio
import anyio.lowlevel

from a2al._base.concurrency import wait_shielded

logger = logging.getLogger("a2al.agents")

_inside: ContextVar["DetachedBlock | None"] = ContextVar("a2al_detached_block", default=None)
_asyncio_tasks: set[asyncio.Task[None]] = set()  # the loop itself keeps only weak references


class DetachedBlock:
    """Holds a context manager open from `enter` until `leave`, or until the event loop ends.

    Its task belongs to no task group. What the block raises comes out of the next of those two calls.
    """

    def __init__(self, context: AbstractAsyncContextManager[object]) -> None:
        self._context = context
        self._scope = anyio.CancelScope()
        self._entered = anyio.Event()
        self._leaving = anyio.Event()
        self._ended = anyio.Event()
        self._error: Exception | None = None

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    async def enter(self) -> None:
        _start_detached(self._hold)
        await self._wait_for(self._entered)

    async def leave(self) -> None:
        """End the block. A task that runs inside it only begins that, since the end waits for that task."""
        self._leaving.set()
        if _inside.get() is not self:
            await self._wait_for(self._ended)

    async def _wait_for(self, event: anyio.Event) -> None:
        """A caller that is cancelled cancels the block, and waits for it to end."""
        try:
            await event.wait()
        except BaseException:
            self._scope.cancel()
            await wait_shielded(self._ended)
            raise
        error, self._error = self._error, None
        if error:
            raise error

    async def _hold(self) -> None:
        _inside.set(self)
        try:
            with self._scope:
                async with self._context:
                    self._entered.set()
                    await self._leaving.wait()
        except Exception as error:
            self._error = error
            if self._entered.is_set() and not self._leaving.is_set():  # nobody is waiting to be told
                logger.exception("The node has failed, and is closed")
        finally:
            self._entered.set()
            self._ended.set()


def current_block() -> DetachedBlock | None:
    """The block whose own task this is, or descends from."""
    return _inside.get()


def join_block(block: DetachedBlock | None) -> None:
    """Count the current task as inside a block, because that block's end waits for it."""
    _inside.set(block)


def _start_detached(run: Callable[[], Coroutine[Any, Any, None]]) -> None:
    loop = anyio.lowlevel.current_token().native_token
    if isinstance(loop, asyncio.AbstractEventLoop):
        task = loop.create_task(run())
        _asyncio_tasks.add(task)
        task.add_done_callback(_asyncio_tasks.discard)
    else:
        import trio.lowlevel

        trio.lowlevel.spawn_system_task(_run_on_trio, run, context=copy_context())


async def _run_on_trio(run: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Nothing may come out of a system task, or trio ends with an internal error."""
    try:
        await run()
    except* KeyboardInterrupt:
        signal.raise_signal(signal.SIGINT)  # from here, trio passes it to the main task
    except* SystemExit:
        logger.exception("One of the node's tasks has tried to exit, so the node is closed")
