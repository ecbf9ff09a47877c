"""One call of `Inbox.consume`: its workers, each of which takes a message, runs the handler and records how.

It runs in the caller's process, and acts only through methods of the inbox that a shared node forwards.
"""

import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import anyio
import anyio.lowlevel

from a2al._base import detached
from a2al._base.concurrency import Notifier, contain_cancellation, open_tasks
from a2al._base.errors import NodeClosed, StorageFailed
from a2al._runtime.messages.attempts import (
    Attempt,
    AttemptChange,
    Condemned,
    Failed,
    Interrupted,
    Outlasted,
    Returned,
    Started,
)
from a2al._runtime.messages.consumers import Consumers
from a2al.core.backoff import Backoff

if TYPE_CHECKING:  # it imports this module
    from a2al._runtime.messages.inbox import Inbox, Message

T = TypeVar("T")

CONCURRENCY_MAX = 10_000
DEFER_BACKOFF = Backoff(first_s=1.0, max_s=3600.0)
STORE_BACKOFF = Backoff(first_s=1.0, max_s=30.0)
LAST_RECORD_S = 2.0  # for the commit that ends an attempt, once the call has been cancelled

logger = logging.getLogger("a2al.consuming")


class WrongHandler(TypeError):
    """A handler is plain where it must be async, or the reverse. No message is to blame for that."""


class _Overrun(TimeoutError):
    """A handler has been cancelled at the call's `timeout`."""


class ConsumeCall:
    """Runs a handler on an inbox's messages, from `run` until it is cancelled or the node closes."""

    def __init__(
        self,
        inbox: "Inbox",
        consumers: Consumers,
        handler: Callable[["Message"], Awaitable[object]],
        *,
        timeout_s: float | None,
        max_attempts: int,
    ) -> None:
        self._inbox = inbox
        self._consumers = consumers
        self._handler = handler
        self._timeout_s = timeout_s
        self._max_attempts = max_attempts
        self._scope = anyio.CancelScope()
        self._waits: dict[anyio.CancelScope, None] = {}  # those that a close cuts short
        self._endings: dict[Attempt, AttemptChange] = {}  # how each open attempt would end, if it ended now
        self._start_by: dict[Attempt, float] = {}  # when the `ttl` of each open attempt's message runs out
        self._workers = 0
        self._worker_ended = Notifier()
        self._error: BaseException | None = None

    async def run(self, concurrency: int) -> None:
        with self._consumers.registered(self), self._scope:
            with self._until_closing(), suppress(NodeClosed):
                await self._retrying(self._inbox._wait_for_first_check)
            async with open_tasks() as tasks:
                self._workers = concurrency
                for _ in range(concurrency):
                    tasks.start(self._work)
                while self._workers:
                    await self._worker_ended.wait()
        if self._error:
            raise self._error

    def stop_taking(self) -> None:
        for scope in self._waits:
            scope.cancel()

    def cancel(self) -> None:
        self._scope.cancel()

    async def abandon(self) -> None:
        """End the attempts whose handlers are still running, so that the close is not taken for a crash."""
        with anyio.move_on_after(LAST_RECORD_S), suppress(NodeClosed, StorageFailed):
            for attempt, ending in list(self._endings.items()):
                await self._inbox._record(attempt, ending)

    async def _work(self) -> None:
        detached.join_block(self._consumers.block)  # so that a handler may close the node
        try:
            while not self._consumers.is_closing:
                taken = None
                with self._until_closing():
                    await self._consumers.wait_for_suspects()
                    taken = await self._retrying(self._inbox._take_for_handler)
                if taken:
                    await self._attempt(*taken)
        except NodeClosed:
            self.cancel()
        finally:
            self._workers -= 1
            self._worker_ended.notify()

    async def _attempt(self, message: "Message", attempt: Attempt) -> None:
        """Deal with a message that has been taken. However this ends, the store is told.

        A suspect's turn lasts until then, or the next handler's crash could count against it.
        """
        self._endings[attempt] = Interrupted(has_run=False)
        self._start_by[attempt] = anyio.current_time() + attempt.time_left_s
        with ExitStack() as stack:
            stack.callback(self._endings.pop, attempt)
            stack.callback(self._start_by.pop, attempt)
            try:
                if attempt.suspicion and attempt.failures >= self._max_attempts:
                    self._endings[attempt] = Condemned()
                elif attempt.suspicion:
                    await self._try_suspect(message, attempt, stack.enter_context(self._consumers.turn()))
                else:
                    await self._try_with_others(message, attempt)
                await self._record(attempt, self._endings[attempt])
            except BaseException:
                with anyio.move_on_after(LAST_RECORD_S, shield=True), suppress(NodeClosed, StorageFailed):
                    await self._inbox._record(attempt, self._endings[attempt])
                raise

    async def _try_with_others(self, message: "Message", attempt: Attempt) -> None:
        """Run the handler, unless a suspect has come while this worker was waiting for its message."""
        if self._consumers.has_suspect:
            return
        is_in_time = not attempt.is_restored or await self._start(attempt, is_alone=False)
        if is_in_time and not self._consumers.has_suspect:
            await self._run_handler(message, attempt)

    async def _try_suspect(self, message: "Message", attempt: Attempt, turn: object) -> None:
        """Run the handler with no other beside it, as far as the others' patience allows."""

        async def end_turn_when_due() -> None:
            await anyio.sleep(Backoff(consumers.patience_s, math.inf).delay_s(attempt.suspicion - 1))
            with suppress(NodeClosed):
                await self._record(attempt, Outlasted())
            consumers.end_turn(turn)

        consumers = self._consumers
        with self._until_closing():
            is_alone = await consumers.wait_for_turn(turn)
        if consumers.is_closing or not await self._start(attempt, is_alone=is_alone):
            return
        async with open_tasks() as tasks:
            if is_alone:
                tasks.start(end_turn_when_due)
            else:
                consumers.end_turn(turn)
            await self._run_handler(message, attempt)

    async def _start(self, attempt: Attempt, *, is_alone: bool) -> bool:
        """Record a start that has had to wait, and return whether the message's `ttl` still allows it."""
        await self._record(attempt, Started(is_alone))
        return await self._retrying(partial(self._inbox._is_in_time, attempt))

    async def _run_handler(self, message: "Message", attempt: Attempt) -> None:
        """Give the handler a task of its own, so that no context variable passes to the next message."""
        with self._consumers.running():
            async with anyio.create_task_group() as group:
                group.start_soon(self._judge_handler, message, attempt)

    async def _judge_handler(self, message: "Message", attempt: Attempt) -> None:
        """Run the handler, and note in `_endings` how it has ended."""
        is_late = anyio.current_time() >= self._start_by[attempt]  # another handler has blocked the loop
        if is_late or self._consumers.is_closing or _is_cancelled():
            return
        self._endings[attempt] = Interrupted(has_run=True)
        try:
            with contain_cancellation(), message.trace():
                await self._call_handler(message)
        except WrongHandler as error:
            self._end_with(TypeError(*error.args))
        except SystemExit as error:  # it counts, or a supervisor would restart the program for good
            self._endings[attempt] = self._failure(attempt, "its handler exited")
            self._end_with(error)
        except _Overrun:
            logger.error(
                "The handler overran %s s on %s from %s.", self._timeout_s, message.id, message.sender
            )
            self._endings[attempt] = self._failure(attempt, "its handler timed out")
        except Exception as error:  # a handler's failure ends its attempt and nothing else
            # When `asyncio.run` ends it cancels every task, and this one may hear before the call does.
            await anyio.lowlevel.cancel_shielded_checkpoint()
            if _is_cancelled() and isinstance(error.__cause__, anyio.get_cancelled_exc_class()):
                return
            logger.exception("The handler failed on %s from %s", message.id, message.sender)
            if not self._consumers.is_closing and not _is_cancelled():  # either may be the cause
                self._endings[attempt] = self._failure(attempt, f"its handler raised {type(error).__name__}")
        else:
            self._endings[attempt] = Returned()

    async def _call_handler(self, message: "Message") -> None:
        with anyio.move_on_after(self._timeout_s) as limit:
            result = self._handler(message)
            if not inspect.isawaitable(result):
                raise WrongHandler(
                    f"`handler` must be an async function, and this one returned {type(result).__name__}. "
                    "`a2al.blocking` takes plain functions."
                )
            await result
        if limit.cancelled_caught:
            raise _Overrun

    def _failure(self, attempt: Attempt, reason: str) -> Failed:
        is_last = attempt.failures + 1 >= self._max_attempts
        return Failed(reason, delay_s=None if is_last else DEFER_BACKOFF.delay_s(attempt.failures))

    def _end_with(self, error: BaseException) -> None:
        self._error = self._error or error
        self.cancel()

    async def _record(self, attempt: Attempt, change: AttemptChange) -> None:
        await self._retrying(partial(self._inbox._record, attempt, change))

    async def _retrying(self, call: Callable[[], Awaitable[T]]) -> T:
        """Outlast a disk that is full for a while. To give up would leave messages taken."""
        delays_s = STORE_BACKOFF.delays_s()
        while True:
            try:
                return await call()
            except StorageFailed as error:
                logger.error("`consume` is waiting for the store. %s", error)
            await anyio.sleep(next(delays_s))

    @contextmanager
    def _until_closing(self) -> Iterator[None]:
        """Cancel a block when the node begins to close."""
        with anyio.CancelScope() as scope:
            if self._consumers.is_closing:
                scope.cancel()
            self._waits[scope] = None
            try:
                yield
            finally:
                del self._waits[scope]


def _is_cancelled() -> bool:
    return anyio.current_effective_deadline() == -math.inf
