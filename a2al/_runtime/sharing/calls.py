"""A process's calls to the owner, from when they are made until some owner has answered them."""

import math
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import anyio
from attrs import Factory, define

from a2al._base import telemetry
from a2al._base.arguments import WHOLE_MAX
from a2al._base.concurrency import Notifier
from a2al._net.stream import AsyncStream
from a2al._runtime.sharing import link as frames
from a2al._runtime.sharing import methods
from a2al._runtime.sharing.link import Link
from a2al._runtime.sharing.references import SESSION, Arguments, Function, Reference
from a2al.core.identity.aid import AID

FORGET_AFTER_CALLS = 1000
OVERDUE_S = 1.0  # beyond a call's timeout, after which we ask whether the owner is still there
PING_TIMEOUT_S = 4.0


class OwnerLost(Exception):
    """The owner has ended during a call that must not be made twice."""

    def __str__(self) -> str:
        return "The process that owned the shared node has ended."


class _TimeLeft(float):
    """What is left of a timeout. In an error's message it shows as the whole."""

    whole: float

    def __format__(self, spec: str) -> str:
        return format(self.whole, spec)


@define(eq=False)
class PendingCall:
    """A call that has been made. `outcome` is its answer, the stream that it has opened, or its failure."""

    number: int
    target: Reference
    function: Function
    arguments: Arguments
    directory: str
    trace: dict[str, str]
    made_at: float
    may_have_run: bool = False
    outcome: frames.Answer | AsyncStream | Exception | None = None
    callbacks: deque[frames.Callback] = Factory(deque)
    changed: Notifier = Factory(Notifier)
    timeout_s: float = math.inf

    def __attrs_post_init__(self) -> None:
        given: Any = self.arguments.named.get("timeout")
        if type(given) in (int, float) and given < WHOLE_MAX:
            self.timeout_s = max(given, 0)

    def frame(self, *, is_delayed: bool) -> frames.Call:
        """Make the frame that sends it, now. The time that it has waited counts against its `timeout`."""
        if is_delayed and self.timeout_s < math.inf:
            left = _TimeLeft(max(self.made_at + self.timeout_s - anyio.current_time(), 0))
            left.whole = self.timeout_s
            self.arguments.named["timeout"] = left
        is_repeat = self.may_have_run
        self.may_have_run = True
        payload = self.arguments.dump(self.function)
        return frames.Call(self.number, self.target, payload, self.directory, self.trace, is_repeat)


class Calls:
    """The calls of one process that have no answer yet. They wait while there is no owner."""

    def __init__(self) -> None:
        self._link: Link | None = None
        self._numbers = count(1)
        self._pending: dict[int, PendingCall] = {}
        self._cancelled: set[int] = set()  # those that the owner has not yet undone

    def begin(self, target: Reference, function: Function, arguments: Arguments) -> PendingCall:
        """Send a call. The owner begins a process's calls in the order in which they were sent."""
        call = PendingCall(
            number=next(self._numbers),
            target=target,
            function=function,
            arguments=arguments,
            directory=_working_directory(),
            trace=telemetry.current_context(),
            made_at=anyio.current_time(),
        )
        if self._link:
            if call.number % FORGET_AFTER_CALLS == 0:
                self._link.send(frames.Forget(call.number, list(self._pending)))
            self._link.send_now(call.frame(is_delayed=False))
        self._pending[call.number] = call
        return call

    async def wait(self, call: PendingCall) -> frames.Answer | AsyncStream:
        """Wait for a call's outcome, and run its callbacks meanwhile. If this fails, the call is undone."""
        try:
            while call.callbacks or call.outcome is None:
                if call.callbacks:
                    callback = call.callbacks.popleft()
                    call.arguments.callbacks[callback.position](*callback.arguments)
                elif call.timeout_s == math.inf:
                    await call.changed.wait()
                else:
                    await self._wait_while_owner_answers(call)
        except BaseException:
            self._cancel(call)
            raise
        if isinstance(call.outcome, Exception):
            raise call.outcome
        return call.outcome

    def handle_outcome(self, number: int, outcome: frames.Answer | AsyncStream | Exception) -> bool:
        """Take a call's outcome, and return whether its caller still wants it."""
        call = self._pending.pop(number, None)
        if call:
            call.outcome = outcome
            call.changed.notify()
        return call is not None

    def handle_callback(self, frame: frames.Callback) -> None:
        if call := self._pending.get(frame.number):
            call.callbacks.append(frame)
            call.changed.notify()

    def handle_cancelled(self, number: int) -> None:
        self._cancelled.discard(number)

    def handle_linked(self, link: Link, process: str, serving: list[AID]) -> None:
        """Greet a new owner, and send it all the calls that have no answer."""
        self._link = link
        unanswered = [call.number for call in self._pending.values() if call.may_have_run]
        calls = [call.frame(is_delayed=True) for call in self._pending.values()]
        link.send(frames.Hello(process, serving, unanswered, calls))
        for number in self._cancelled:
            link.send(frames.Cancel(number))

    def handle_unlinked(self, goodbye: frames.Goodbye | None) -> None:
        self._link = None
        for call in list(self._pending.values()):
            may_have_begun = goodbye is None or call.number in goodbye.begun
            method = (call.target.kind, call.function)
            if may_have_begun and not methods.may_repeat(method, call.arguments.named):
                self.handle_outcome(call.number, OwnerLost())

    def fail_all(self, make_error: Callable[[], Exception]) -> None:
        for call in list(self._pending.values()):
            self.handle_outcome(call.number, make_error())
            if call.may_have_run:
                self._cancelled.add(call.number)

    async def _wait_while_owner_answers(self, call: PendingCall) -> None:
        """Wait for a change. The owner keeps a call's timeout, so we do only if it has fallen silent."""
        with anyio.CancelScope(deadline=max(call.made_at + call.timeout_s, anyio.current_time()) + OVERDUE_S):
            await call.changed.wait()
            return
        with anyio.move_on_after(PING_TIMEOUT_S):
            await self.wait(self.begin(SESSION, "ping", Arguments((), {})))
            return
        if call.outcome is None:
            raise TimeoutError(
                f"The time of {call.timeout_s} s has run out, and the process that owns the shared node is "
                "not answering. Its event loop may be blocked."
            )

    def _cancel(self, call: PendingCall) -> None:
        self._pending.pop(call.number, None)
        if isinstance(call.outcome, AsyncStream):
            call.outcome.abort()
        elif call.may_have_run:
            self._cancelled.add(call.number)
            if self._link:
                self._link.send_now(frames.Cancel(call.number))


def _working_directory() -> str:
    with suppress(OSError):  # it has been deleted, which matters only to a relative path
        return os.getcwd()
    return os.devnull
