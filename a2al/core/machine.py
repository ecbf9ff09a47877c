"""The shape that every state machine in the core has, and the time as machines are told it."""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

OutputT = TypeVar("OutputT")


class Instant(NamedTuple):
    """One moment on both clocks, in seconds: `mono` for deadlines, `wall` (Unix time) for what is signed."""

    mono: float
    wall: float


class Machine(ABC, Generic[OutputT]):
    """A state machine that does no I/O. The code that feeds it and does its I/O is its driver.

    A driver tells it what has happened through its `handle_*` methods, and what is wanted through its other
    methods. After any such call, the driver carries out what `drain` returns. When `deadline` comes, it calls
    `handle_timeout` and drains again.
    """

    @property
    @abstractmethod
    def deadline(self) -> float | None:
        """When to call `handle_timeout`, on the monotonic clock, or None if no timer is set.

        Read it after `drain`, which may change it.
        """

    def handle_timeout(self, now: Instant) -> None:
        """Act on the timers that are due. Calling it early does no harm.

        A machine whose `drain` works out what is due has nothing to add here.
        """

    @abstractmethod
    def drain(self, now: Instant) -> list[OutputT]:
        """Take the outputs that are waiting: things for the driver to do, and things that have happened."""


def earliest(*deadlines: float | None) -> float | None:
    """The first of these deadlines, or None if none is set."""
    return min((deadline for deadline in deadlines if deadline is not None), default=None)
