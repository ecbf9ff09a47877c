"""Waiting for a coalition's state, as hosts and members both do."""

import inspect
from collections.abc import Callable, Sized
from typing import Self, TypeVar

import anyio
import anyio.lowlevel

from a2al._base import arguments
from a2al._base.concurrency import Notifier
from a2al.coalition._errors import Refused
from a2al.coalition._rules.view import State

T = TypeVar("T")

TICK_S = 5  # since a deadline passes with no event


class StateWatch:
    """An async iterator over a coalition's states, which ends when the coalition does or its viewer is out.

    It has no generator in it, so that a `break` leaves nothing to close. It gives the same state again if
    `log` has grown.
    """

    def __init__(self, snapshot: Callable[[], State], changed: Notifier, log: Sized = ()) -> None:
        self._log = log
        self._seen = 0  # how long the log was when the last state was given
        self._snapshot = snapshot
        self._changed = changed
        self._last: State | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> State:
        await anyio.lowlevel.checkpoint()
        if self._last and is_over(self._last):
            raise StopAsyncIteration
        state = self._snapshot()
        while state == self._last and len(self._log) == self._seen:
            with anyio.move_on_after(TICK_S):
                await self._changed.wait()
            state = self._snapshot()
        self._last = state
        self._seen = len(self._log)
        return state

    async def until(self, condition: Callable[[State], T | None], timeout: float | None) -> T:
        """Return what the condition gives, once that is true. Raise `Refused` if the states end first."""
        arguments.function(condition, "condition", "state")
        if inspect.iscoroutinefunction(condition):  # whose every result would count as true
            raise TypeError("`condition` is a plain function, not an async one.")
        with anyio.fail_after(arguments.timeout(timeout)):
            if found := condition(self._snapshot()):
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
