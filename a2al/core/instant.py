"""The time, as machines are told it."""

from typing import NamedTuple


class Instant(NamedTuple):
    """One moment on both clocks, in seconds: `mono` for deadlines, `wall` (Unix time) for what is signed."""

    mono: float
    wall: float


def earliest(*deadlines: float | None) -> float | None:
    return min((deadline for deadline in deadlines if deadline is not None), default=None)
