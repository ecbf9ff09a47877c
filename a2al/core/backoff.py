"""Exponential back-off, by which everything that retries chooses its delays."""

from collections.abc import Iterator
from itertools import count

from attrs import frozen

_DOUBLINGS_MAX = 64  # far past any `max_s`, and short of overflowing a float


@frozen
class Backoff:
    """A retry policy: the first delay is `first_s`, and each later one is twice as long, up to `max_s`.

    It has no state, so each user declares its policy as a constant and counts its own failures.
    """

    first_s: float
    max_s: float

    def delay_s(self, earlier_delays: int) -> float:
        """The delay that follows this many earlier ones. After none, it is `first_s`."""
        return min(self.first_s * 2.0 ** min(earlier_delays, _DOUBLINGS_MAX), self.max_s)

    def delays_s(self) -> Iterator[float]:
        """Every delay in turn, without end, for a loop that sleeps between its tries."""
        return map(self.delay_s, count())
