"""The time by which a host dates events and lets deadlines pass."""

import anyio

from a2al._base.environment import Environment
from a2al._runtime.clock import Clock
from a2al.coalition._rules.chain import Chain
from a2al.core.dht.clock_check import TOLERANCE_S

STEADY_S = 600  # how long the clock must have run without a step, before a member's word confirms it


class HostTime:
    """The time of a coalition's log.

    No event may be dated before the one before it, so a date from a fast clock could never be taken back,
    and nor could what expired by it. This time therefore runs on from the last event by the monotonic
    clock, and follows the wall clock only as far as the node's peers, or else a member, bear that out.
    """

    def __init__(self, chain: Chain, clock: Clock, environment: Environment) -> None:
        self._chain = chain
        self._clock = clock
        self._environment = environment
        self._opened_at = anyio.current_time()
        self._set(chain.clock)

    def now(self) -> float:
        wall, board = self._environment.wall(), self._chain.board
        if self._clock.is_confirmed and wall >= self._chain.clock:
            self._set(wall)
        elif self._clock.is_wrong and self._clock.offset_s is not None:
            self._advance(self.earliest())
        for deadline in [board.charter.deadline, *board.undecided.values()]:
            if self._clock.has_passed(deadline) and not self._has_stepped():
                self._advance(wall)
        time = self._running()
        if self.earliest() <= board.charter.deadline:  # a log that is dated ahead waits for the true end
            time = min(time, board.charter.deadline)
        return max(time, self._chain.clock)

    def earliest(self) -> float:
        """The wall time, or the peers' if that is earlier. It will do to refuse by, but not to expire by."""
        return min(self._environment.wall(), self._clock.best_guess())

    def latest(self) -> float:
        """The latest that it may be, from which a new deadline is counted so that it is never too short."""
        return max(self.now(), self._clock.best_guess())

    def is_past(self, deadline: float) -> bool:
        return min(self.now(), self.earliest()) > deadline

    def handle_member_time(self, wall: float) -> None:
        """A member has dated a message. It is the only second opinion of a host that has no peers."""
        reading = self._clock.read()
        agrees = abs(wall - reading.wall) <= TOLERANCE_S
        if agrees and reading.steady_s >= STEADY_S and not self._clock.is_wrong:
            self._advance(reading.wall)

    def _has_stepped(self) -> bool:
        """Whether the wall clock has, since the opening. It may have landed just before a deadline."""
        open_s = anyio.current_time() - self._opened_at
        return self._clock.read().steady_s < open_s

    def _running(self) -> float:
        return self._time + anyio.current_time() - self._set_at

    def _set(self, time: float) -> None:
        self._time, self._set_at = time, anyio.current_time()

    def _advance(self, time: float) -> None:
        self._set(max(time, self._running()))
