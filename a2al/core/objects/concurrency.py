"""How many connections a download may use.

QUIC takes every loss for congestion, so one connection leaves most of a lossy link idle. Several get more of
it. On a link that is full they would get more only by crowding others out. Two things tell these apart:

- A full link has a queue, which lengthens the round trip.
- On a full link, a connection gets faster when the others stop. Finding that out costs time, so it is kept
  for a queue too short to tell from jitter, and for long downloads.
"""

from collections import deque
from enum import Enum, IntEnum, auto

from attrs import frozen

CONNECTIONS_MAX = 8
CONNECTIONS_FIRST = 4  # after one
SLOW_WINDOW_BYTES = 80_000  # a connection that moves more in a round trip is hardly held back by loss

# How far a round trip must be from the least, as a share of that and in seconds.
POSSIBLE_QUEUE_SHARE = 0.02
POSSIBLE_QUEUE_MIN_S = 0.0005
CLEAR_QUEUE_SHARE = 0.15
CLEAR_QUEUE_MIN_S = 0.004
LASTING_SHARE = 0.8  # of the latest samples

STEP_SAMPLES = 3  # before more connections are added
SHORT_SAMPLES = 10
LONG_SAMPLES = 20
FIRST_CHECK_SAMPLES = 40  # before a check of whether the link is full, though no queue shows
RECHECK_SAMPLES = 300  # and before each later one
SETTLE_SAMPLES = 100  # for the shares of a full link to even out, after we have gone back to one connection
WAIT_SAMPLES_MAX = 1200  # before another try at more connections

GAIN_MIN = 1.25  # in the rate, for more connections to be of use
CHECK_GAIN_MAX = 1.5  # in a connection's rate when the others stop, unless the link is full
SECOND_SOURCE_GAIN_MIN = 1.6  # crowding out one competitor gains a third, and two a half


class ParallelPermit:
    """The right to use more than one connection, which one of a node's downloads has at a time."""

    def __init__(self) -> None:
        self._owner: object = None

    def try_acquire(self, owner: object) -> bool:
        if self._owner is None:
            self._owner = owner
        return self._owner is owner

    def release(self, owner: object) -> None:
        if self._owner is owner:
            self._owner = None


class Queueing(IntEnum):
    """How strongly round trips point to a queue. One that is only `POSSIBLE` may be jitter."""

    NONE = auto()
    POSSIBLE = auto()
    CLEAR = auto()


class RoundTrips:
    """The round trips that one source has reported.

    The source's are used because it has an acknowledgement to time for every few packets. A fetcher sends
    almost nothing that is acknowledged.
    """

    def __init__(self, first_s: float) -> None:
        self.least_s = first_s
        self._recent = deque([first_s], maxlen=STEP_SAMPLES)

    @property
    def latest_s(self) -> float:
        return self._recent[-1]

    @property
    def queueing(self) -> Queueing:
        # A fall to a new least shows a queue too: one that others had filled before we began.
        longest_s = max(self._recent) if self.latest_s == self.least_s else self.latest_s
        delay_s = longest_s - self.least_s
        if delay_s > max(CLEAR_QUEUE_MIN_S, CLEAR_QUEUE_SHARE * self.least_s):
            return Queueing.CLEAR
        if delay_s > max(POSSIBLE_QUEUE_MIN_S, POSSIBLE_QUEUE_SHARE * self.least_s):
            return Queueing.POSSIBLE
        return Queueing.NONE

    def add(self, round_trip_s: float) -> None:
        self.least_s = min(self.least_s, round_trip_s)
        self._recent.append(round_trip_s)


@frozen
class Sample:
    """What a download's connections did together in a few round trips, and how many bytes are `missing`."""

    duration_s: float
    received: int
    missing: int
    least_round_trip_s: float
    queueing: Queueing

    @property
    def is_slow(self) -> bool:
        """Whether so little came that, from a single connection, it would be worth adding others."""
        return self.received / self.duration_s * self.least_round_trip_s < SLOW_WINDOW_BYTES


class _Phase(Enum):
    """What a download is doing with its connections."""

    SINGLE = auto()
    PARALLEL = auto()  # several, because the link is lossy
    CHECKING = auto()  # two, to see whether they are faster without the others
    TWO_SOURCES = auto()  # one to each, because the link that is full may be a source's own


class ConcurrencyLimit:
    """The number of connections that one download may use, which is `limit`, worked out from its samples."""

    def __init__(self, permit: ParallelPermit) -> None:
        self.limit = 1
        self._permit = permit
        self._phase = _Phase.SINGLE
        self._samples: deque[Sample] = deque(maxlen=LONG_SAMPLES)  # since the limit last changed
        self._count = 0  # of all the samples since then
        self._calm = 0  # of the latest, which were slow though they had no queue
        self._calm_needed = STEP_SAMPLES
        self._second_source_wait = LONG_SAMPLES
        self._rate_each = 0.0  # of a connection, before the phase began
        self._check_after = FIRST_CHECK_SAMPLES
        self._has_jitter = False  # whether a check has found that a possible queue was none

    @property
    def is_one_per_source(self) -> bool:
        return self._phase is _Phase.TWO_SOURCES

    def handle_sample(self, sample: Sample, *, has_second_source: bool) -> None:
        self._samples.append(sample)
        self._count += 1
        match self._phase:
            case _Phase.SINGLE:
                self._judge_single(sample, has_second_source=has_second_source)
            case _Phase.PARALLEL:
                self._judge_parallel(sample)
            case _Phase.CHECKING if self._count >= LONG_SAMPLES:
                self._judge_check()
            case _Phase.TWO_SOURCES if self._has_gained_less(SECOND_SOURCE_GAIN_MIN):
                self._second_source_wait = min(8 * self._second_source_wait, WAIT_SAMPLES_MAX)
                self._enter(_Phase.SINGLE, 1)
            case _Phase.TWO_SOURCES if self._count >= RECHECK_SAMPLES:  # to measure one source afresh
                self._second_source_wait = LONG_SAMPLES
                self._enter(_Phase.SINGLE, 1)

    def close(self) -> None:
        self._permit.release(self)

    def _judge_single(self, sample: Sample, *, has_second_source: bool) -> None:
        is_calm = sample.is_slow and sample.queueing < Queueing.CLEAR
        self._calm = self._calm + 1 if is_calm else self._calm // 4  # one outlier does not undo a long wait
        if self._calm >= self._calm_needed:
            self._enter(_Phase.PARALLEL, CONNECTIONS_FIRST)
        elif has_second_source and sample.is_slow and not is_calm and self._count >= self._second_source_wait:
            self._enter(_Phase.TWO_SOURCES, 2)

    def _judge_parallel(self, sample: Sample) -> None:
        # New connections overshoot as they start, so a queue counts only if it lasts.
        span = LONG_SAMPLES if self._has_jitter else SHORT_SAMPLES
        has_queue = self._share_with(Queueing.CLEAR, span) >= LASTING_SHARE
        may_have_queue = (
            self._count >= LONG_SAMPLES and self._share_with(Queueing.POSSIBLE, LONG_SAMPLES) > 0.5
        )
        is_check_due = (may_have_queue and not self._has_jitter) or self._count >= self._check_after
        is_nearly_done = sample.missing < sum(one.received for one in self._latest(SHORT_SAMPLES))
        if has_queue or self._has_gained_less(GAIN_MIN):
            self._back_off(LONG_SAMPLES)
        elif is_check_due and not is_nearly_done:
            self._has_jitter = may_have_queue  # unless the check fails
            self._enter(_Phase.CHECKING, 2)
        elif self.limit < CONNECTIONS_MAX and self._count >= STEP_SAMPLES:
            has_gained = self._rate(STEP_SAMPLES) >= GAIN_MIN * self._rate_each
            if has_gained and sample.queueing < Queueing.CLEAR:
                self.limit = CONNECTIONS_MAX

    def _judge_check(self) -> None:
        if self._rate(SHORT_SAMPLES) / self.limit > CHECK_GAIN_MAX * self._rate_each:
            self._back_off(RECHECK_SAMPLES)
        else:
            self._check_after = RECHECK_SAMPLES
            self._enter(_Phase.PARALLEL, CONNECTIONS_MAX)

    def _back_off(self, samples_min: int) -> None:
        self._calm_needed = min(max(samples_min, 2 * self._calm_needed), WAIT_SAMPLES_MAX)
        self._second_source_wait = max(self._second_source_wait, SETTLE_SAMPLES)
        self._check_after = FIRST_CHECK_SAMPLES
        self._has_jitter = False
        self._enter(_Phase.SINGLE, 1)

    def _enter(self, phase: _Phase, limit: int) -> None:
        """Begin a phase, unless it needs the permit and another download has that."""
        if phase is _Phase.SINGLE:
            self._permit.release(self)
        elif not self._permit.try_acquire(self):
            return
        self._rate_each = self._rate(LONG_SAMPLES) / self.limit
        self._phase = phase
        self.limit = limit
        self._samples.clear()
        self._count = 0
        self._calm = 0

    def _share_with(self, queueing: Queueing, count: int) -> float:
        return sum(one.queueing >= queueing for one in self._latest(count)) / count

    def _has_gained_less(self, gain: float) -> bool:
        return self._count >= LONG_SAMPLES and self._rate(LONG_SAMPLES) < gain * self._rate_each

    def _rate(self, count: int) -> float:
        samples = self._latest(count)
        return sum(one.received for one in samples) / sum(one.duration_s for one in samples)

    def _latest(self, count: int) -> list[Sample]:
        return list(self._samples)[-count:]
