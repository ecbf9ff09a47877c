"""Checking our wall clock, against the monotonic one and against what peers say the time is.

What peers say can only hold an action back, or cause a warning. It never makes a record or a proof valid,
or a few liars could revive an expired key.
"""

import math
from enum import Enum, auto
from statistics import median, median_high, median_low

from attrs import frozen

from a2al.core.addresses import origin
from a2al.core.bounded import LruCache
from a2al.core.dht.messages import INVALID_RECORD, Features, Pong, Store, Stored
from a2al.core.dht.outputs import ClockStepped
from a2al.core.dht.requests import DhtRequest
from a2al.core.identity.aid import AID
from a2al.core.machine import Instant

TOLERANCE_S = 300.0  # as for records and proofs
CONFIRMED_WITHIN_S = 3600.0  # a peer that does not say the time takes records from a clock that slow
STEP_MIN_S = 60.0
LONG_STEP_S = 3 * 24 * 3600
REPORTS_MAX = 8
REPORTS_WANTED = 5
NOISE_S = 2.0  # peers give the time in whole seconds, and it takes a while to come
SETTLING_S = 2.0  # after the first report, which may be from a node that shares our clock


class ClockVerdict(Enum):
    """What most of the peers that have reported say of our wall clock."""

    UNKNOWN = auto()
    CONFIRMED = auto()
    WRONG = auto()


@frozen
class _Report:
    """One peer's vote on our clock."""

    agrees: bool
    offset_s: float | None  # what it would add to our clock, if it said the time


class ClockCheck:
    """A vote on our wall clock among the latest peers to report, one for each origin.

    A step of the clock, which is a jump against the monotonic one, discards the votes.
    """

    def __init__(self, own_aid: AID, now: Instant) -> None:
        self.verdict = ClockVerdict.UNKNOWN
        self.steady_since = now  # the last step, or the start
        self.deadline: float | None = None  # the clock is not confirmed until `handle_time` has reached it
        self.correction_s: float | None = (
            None  # what to add to our clock, if peers have said; 0 if it is right
        )
        self._own_aid = own_aid
        self._has_ever_stepped = False
        self._last_seen = now
        self._reports: LruCache[str, _Report] = LruCache(REPORTS_MAX)

    @property
    def offset_s(self) -> float | None:
        """What the peers that are in the majority would add to our clock, if they have said."""
        offsets = self.offsets_s
        return median(offsets) if offsets else None

    @property
    def offsets_s(self) -> list[float]:
        """What each peer in the majority would add to our clock."""
        majority_agrees = self.verdict is not ClockVerdict.WRONG
        return [
            report.offset_s
            for _, report in self._reports.items()
            if report.offset_s is not None and report.agrees == majority_agrees
        ]

    @property
    def passed_from(self) -> float:
        """The earliest Unix time that is surely past, if our clock says so. With none, it is infinite."""
        if self.verdict is ClockVerdict.UNKNOWN and not self._has_ever_stepped:
            return self.steady_since.wall
        return -math.inf if self.verdict is ClockVerdict.CONFIRMED else math.inf

    def has_passed(self, unix_time: float, wall: float) -> bool:
        """Whether a time is past: peers confirm that, or a clock that never stepped has run past it."""
        return self.passed_from <= unix_time < wall

    def has_stepped(self, now: Instant) -> bool:
        """Whether the clock has stepped since `handle_time`. A sleep looks the same as setting it."""
        return abs(self._step_s(now)) >= STEP_MIN_S

    def handle_time(self, now: Instant) -> ClockStepped | None:
        """Take the present time, and say if the clock has stepped since the last call."""
        stepped = None
        if self.has_stepped(now):
            stepped = self._restart(now)
        elif self.deadline is not None and now.mono >= self.deadline:
            self.deadline = None
            self._decide()
        self._last_seen = now
        return stepped

    def handle_reply(self, request: DhtRequest, now: Instant) -> bool:
        """Count what a reply says about our clock. Return whether to ping its sender, to ask the time."""
        reply = request.reply_body
        if reply is None or request.sent_at < self.steady_since.mono:
            return False
        peer_origin = origin(request.send.address)
        if isinstance(reply, Pong) and reply.wall:
            self.handle_peer_time(peer_origin, reply.wall, now)
        elif request.features & Features.TIME:
            return not isinstance(reply, Pong) and self._wants_report_from(peer_origin)
        elif isinstance(request.send.body, Store) and request.send.body.record.aid == self._own_aid:
            # This peer does not say the time. But our node's record can be invalid only by its date.
            assert isinstance(reply, Stored)
            if reply.stored or reply.reason == INVALID_RECORD:
                self._count(peer_origin, _Report(agrees=reply.stored, offset_s=None), now)
        return False

    def handle_peer_time(self, peer_origin: str, wall: float, now: Instant) -> None:
        offset_s = wall - now.wall
        self._count(peer_origin, _Report(agrees=abs(offset_s) <= TOLERANCE_S, offset_s=offset_s), now)

    def _wants_report_from(self, peer_origin: str) -> bool:
        origins = [known for known, _ in self._reports.items()]
        return len(origins) < REPORTS_WANTED and peer_origin not in origins

    def _step_s(self, now: Instant) -> float:
        return (now.wall - self._last_seen.wall) - (now.mono - self._last_seen.mono)

    def _restart(self, now: Instant) -> ClockStepped:
        step_s = self._step_s(now)
        # The peers that agreed with the old time may be on this machine, and have been set with it. So a
        # long step casts doubt on every time since the last one.
        unchecked_since = self.steady_since.wall if step_s >= LONG_STEP_S else self._last_seen.wall + step_s
        self.verdict = ClockVerdict.UNKNOWN
        self.steady_since = now
        self.deadline = None
        self.correction_s = None
        self._has_ever_stepped = True
        self._reports = LruCache(REPORTS_MAX)
        return ClockStepped(unchecked_since)

    def _count(self, peer_origin: str, report: _Report, now: Instant) -> None:
        if not self._reports.items():
            self.deadline = now.mono + SETTLING_S
        self._reports.put(peer_origin, report)
        self._decide()

    def _decide(self) -> None:
        lead = sum(1 if report.agrees else -1 for _, report in self._reports.items())
        if lead > 0 and self.deadline is None:
            self.verdict = ClockVerdict.CONFIRMED
        elif lead < 0:
            self.verdict = ClockVerdict.WRONG
        else:
            self.verdict = ClockVerdict.UNKNOWN
        if offsets_s := self.offsets_s:
            offset_s = min(median_low(offsets_s), median_high(offsets_s), key=abs)  # our clock breaks a tie
            self.correction_s = offset_s if abs(offset_s) > NOISE_S else 0.0
        else:
            self.correction_s = 0.0 if self.verdict is ClockVerdict.CONFIRMED else None
