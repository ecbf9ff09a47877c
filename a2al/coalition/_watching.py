"""Waiting for a coalition's state, as hosts and members both do."""

import inspect
from collections.abc import Callable, Sized
from typing import Self, TypeVar

import anyio
import anyio.lowlevel

from a2al._base import arguments
from a2al._base.concurrency import Notifier
from a2al.coalition._errors import Refused
from a2al.coalition._rules.state import State

T = TypeVar("T")

TICK_S = 5  # since a deadline passes with no event


class Watch:
    """An iterator with no generator in it, so that a `break` leaves nothing to close.

    It gives the same state again if the `log` has grown.
    """

    def __init__(self, look: Callable[[], State], changed: Notifier, log: Sized = ()) -> None:
        self._log, self._seen = log, 0
        self._look = look
        self._changed = changed
        self._last: State | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> State:
        await anyio.lowlevel.checkpoint()
        if self._last and is_over(self._last):
            raise StopAsyncIteration
        while (state := self._look()) == self._last and len(self._log) == self._seen:
            with anyio.move_on_after(TICK_S):
                await self._changed.wait()
        self._last, self._seen = state, len(self._log)
        return state

    async def until(self, condition: Callable[[State], T | None], timeout: float | None) -> T:
        arguments.function(condition, "condition", "state")
        if inspect.iscoroutinefunction(condition):  # whose every result would count as true
            raise TypeError("`condition` is a plain function, not an async one.")
        with anyio.fail_after(arguments.timeout(timeout)):
            if found := condition(self._look()):
                return found
            async for state in self:
                if found := condition(state):
                    return found
        raise Refused(
            "The coalition has ended, or this member has left or been removed, so that will not happen.",
            "stage_mismatch",
        )


def is_over(state: State) -> bool:
    return state.phase == "ended" or has_left(state)


def has_left(state: State) -> bool:
    """Whether the viewer has left, or been removed."""
    return any(seat.you and seat.state == "left" for seat in state.seats)
