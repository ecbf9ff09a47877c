"""All the calls of `Inbox.consume` that one process is making on one node, whichever agents they are for.

A crash ends them all together, so it is here that a suspect is kept apart from every other handler.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import anyio

from a2al._base import detached
from a2al._base.concurrency import Notifier

if TYPE_CHECKING:  # it imports this module
    from a2al._runtime.messages.consuming import ConsumeCall

# A suspect waits this long for other handlers to end, and then keeps them waiting as long again. Without a
# limit, a handler that waits for another would wait for good. That is likeliest between two calls.
PATIENCE_S = 600.0
PATIENCE_AMONG_CALLS_S = 60.0
STOP_GRACE_S = 2.0  # for handlers to end once they are cancelled


class Consumers:
    """Knows which handlers are running, gives suspects their turns, and ends every call at the close.

    Attributes:
        is_closing: Whether the node has begun to close, so that no more messages are to be taken.
        threads: Those of the blocking API that are in a handler. One may outlast its attempt.
        block: What holds the node open, if `Node.open` does.
    """

    def __init__(self) -> None:
        self.is_closing = False
        self.threads: set[threading.Thread] = set()
        self.block = detached.current_block()
        self._calls: list[ConsumeCall] = []
        self._running = 0
        self._turns: list[object] = []  # of the suspects that wait. The first may be running
        self._changed = Notifier()

    @property
    def patience_s(self) -> float:
        return PATIENCE_AMONG_CALLS_S if len(self._calls) > 1 else PATIENCE_S

    @property
    def has_suspect(self) -> bool:
        """Whether a suspect is running alone or is waiting to, so that no other handler may start."""
        return bool(self._turns)

    async def wait_for_suspects(self) -> None:
        while self._turns:
            await self._changed.wait()

    @contextmanager
    def registered(self, call: "ConsumeCall") -> Iterator[None]:
        self._calls.append(call)
        try:
            yield
        finally:
            self._calls.remove(call)
            self._changed.notify()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Count a handler as running for the length of a block."""
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            self._changed.notify()

    @contextmanager
    def turn(self) -> Iterator[object]:
        """Queue a suspect. No other handler starts until the block ends, or until `end_turn`."""
        turn = object()
        self._turns.append(turn)
        try:
            yield turn
        finally:
            self.end_turn(turn)

    async def wait_for_turn(self, turn: object) -> bool:
        """Wait until a suspect may start, and return whether it will be alone."""
        while self._turns[0] is not turn:
            await self._changed.wait()
        with anyio.move_on_after(self.patience_s):
            while self._running:
                await self._changed.wait()
        return not self._running and not self.threads

    def end_turn(self, turn: object) -> None:
        if turn in self._turns:
            self._turns.remove(turn)
            self._changed.notify()

    # These three are how `stop_all` stops it, together with the node's services.

    def withdraw(self) -> None:
        """Take no more messages."""
        self.is_closing = True
        for call in self._calls:
            call.stop_taking()

    async def wait_until_idle(self) -> None:
        while self._calls:
            await self._changed.wait()

    async def stop(self, *, grace_s: float) -> None:
        """Cancel the handlers that outlast the grace. Their messages are unread even if they do not end."""
        self.withdraw()
        if not self._calls:
            return
        with anyio.move_on_after(grace_s):
            await self.wait_until_idle()
        for call in self._calls:
            call.cancel()
        with anyio.move_on_after(STOP_GRACE_S):
            await self.wait_until_idle()
        for call in list(self._calls):
            await call.abandon()
