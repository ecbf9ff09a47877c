"""Checking our wall clock, against the monotonic one and against what peers say the time is.

What peers say can only hold an action back, or cause a warning. It never makes a record or a proof valid.
"""

from enum import Enum, auto
from statistics import median

from attrs import frozen

from a2al.core.bounded import LruCache
from a2al.core.dht.outputs import ClockStepped
from a2al.core.machine import Instant

TOLERANCE_S = 300.0  # as for records and proofs
CONFIRMED_WITHIN_S = 3600.0  # a peer that does not say the time takes records from a clock that slow
STEP_MIN_S = 60.0
LONG_STEP_S = 3 * 24 * 3600
REPORTS_MAX = 8
REPORTS_WANTED = 5
SETTLING_S = 2.0  # after the first report, which may be from a node that shares our clock


class ClockVerdict(Enum):
    UNKNOWN = auto()
    CONFIRMED = auto()
    WRONG = auto()


@frozen
class _Report:
    """`offset_s` is what the peer would add to our clock. It is None if the peer did not say the time."""

    agrees: bool
    offset_s: float | None


class ClockCheck:
    """A vote on our wall clock among the latest peers to report, one for each origin.

    A step of the clock voids the votes. `steady_since` is the moment of the last step, or of the start.
    Call `handle_time` at `deadline`, before which the clock is not confirmed.
    """

    def __init__(self, now: Instant) -> None:
        self.verdict = ClockVerdict.UNKNOWN
        self.steady_since = now
        self.deadline: float | None = None
        self._has_stepped = False
        self._last = now
        self._reports: LruCache[str, _Report] = LruCache(REPORTS_MAX)

    @property
    def offset_s(self) -> float | None:
        """What the peers that are in the majority would add to our clock, if they have said."""
        return median(offsets) if (offsets := self.offsets_s) else None

    @property
    def offsets_s(self) -> list[float]:
        """What each of those has said."""
        is_wrong = self.verdict is ClockVerdict.WRONG
        return [
            report.offset_s
            for _, report in self._reports.items()
            if report.offset_s is not None and report.agrees != is_wrong
        ]

    def wants_report_from(self, origin: str) -> bool:
        origins = [known for known, _ in self._reports.items()]
        return len(origins) < REPORTS_WANTED and origin not in origins

    def has_passed(self, unix_time: float, wall: float) -> bool:
        """Whether a time is past: peers confirm that, or a clock that never stepped has run past it."""
        if self.verdict is ClockVerdict.UNKNOWN:
            return not self._has_stepped and self.steady_since.wall <= unix_time < wall
        return self.verdict is ClockVerdict.CONFIRMED and unix_time < wall

    def has_stepped(self, now: Instant) -> bool:
        """Whether the two clocks have parted. A machine that sleeps looks the same as one that is set."""
        return abs(self._step_s(now)) >= STEP_MIN_S

    def handle_time(self, now: Instant) -> ClockStepped | None:
        stepped = None
        if self.has_stepped(now):
            unchecked_since = self._last.wall + self._step_s(now)
            if self._step_s(now) >= LONG_STEP_S:
                # The peers that agreed with the old time may be on this machine, and have been set with it.
                unchecked_since = self.steady_since.wall
            stepped = ClockStepped(unchecked_since)
            self.verdict = ClockVerdict.UNKNOWN
            self.steady_since, self.deadline, self._has_stepped = now, None, True
            self._reports = LruCache(REPORTS_MAX)
        elif self.deadline is not None and now.mono >= self.deadline:
            self.deadline = None
            self._decide()
        self._last = now
        return stepped

    def handle_peer_time(self, origin: str, wall: float, now: Instant) -> None:
        offset_s = wall - now.wall
        self._count(origin, _Report(abs(offset_s) <= TOLERANCE_S, offset_s), now)

    def handle_record_judged(self, origin: str, now: Instant, *, accepted: bool) -> None:
        """A peer that does not say the time has judged our node's record, by its date alone."""
        self._count(origin, _Report(accepted, None), now)

    def _step_s(self, now: Instant) -> float:
        return (now.wall - self._last.wall) - (now.mono - self._last.mono)

    def _count(self, origin: str, report: _Report, now: Instant) -> None:
        if not self._reports.items():
            self.deadline = now.mono + SETTLING_S
        self._reports.put(origin, report)
        self._decide()

    def _decide(self) -> None:
        lead = sum(1 if report.agrees else -1 for _, report in self._reports.items())
        if lead > 0 and self.deadline is None:
            self.verdict = ClockVerdict.CONFIRMED
        elif lead < 0:
            self.verdict = ClockVerdict.WRONG
        else:
            self.verdict = ClockVerdict.UNKNOWN
