"""One attempt at an object, as a machine that shares its ranges among connections and sources.

It begins with one request for all that is missing. Most downloads need nothing more. If `ConcurrencyLimit`
allows more connections, that request is cut short, and each connection asks for one range after another.
"""

import heapq
import math
from collections import deque

from attrs import define, frozen

from a2al.core.backoff import Backoff
from a2al.core.machine import Instant, Machine, earliest
from a2al.core.objects.concurrency import ConcurrencyLimit, ParallelPermit, RoundTrips, Sample
from a2al.core.objects.ranges import Range, RangeAssembler
from a2al.core.objects.refs import ObjectSource
from a2al.core.objects.transfer import AskSource
from a2al.core.objects.wire import ObjectResponse

# What has come in order is written at whichever of these is reached first.
WRITE_BYTES = 2**20
WRITE_INTERVAL_S = 0.1

RANGE_BYTES = 512 * 1024
SPLIT_MIN_BYTES = 64 * 1024
REORDER_BYTES_MAX = 8 * 2**20  # beyond what is written, within which a range must begin
MISSING_MIN_BYTES = 2**20  # for a new connection to be worth its handshake
ROUND_TRIP_MIN_S = 0.005  # over a shorter one, a single connection recovers from loss fast enough

SAMPLE_MIN_S = 0.1
SAMPLE_ROUND_TRIPS = 2
STALL_SAMPLES = 8  # for which a connection may keep another idle
RECONNECT_BACKOFF = Backoff(first_s=5, max_s=300)

SOURCES_AT_ONCE_MAX = 4


@define(eq=False)
class _SourceState:
    """What a download knows of a source that it uses, with `round_trips` if the source serves ranges."""

    round_trips: RoundTrips | None = None
    failures: int = 0
    connect_at: float = -math.inf  # no connection to it is added before this


@define(eq=False)
class Channel:
    """One connection of a download, and the range that it is fetching. A source's first is the pool's."""

    source: ObjectSource
    is_pooled: bool
    opened_at: float
    is_ready: bool = False
    range: Range | None = None
    received: int = 0


@frozen
class OpenChannel:
    """Dial the channel's connection, unless it is the pool's, and call `handle_ready` or `handle_failed`."""

    channel: Channel


@frozen
class CloseChannel:
    """End the channel's stream, and its connection unless that is the pool's."""

    channel: Channel


@frozen
class RequestRange:
    """Ask for the channel's range, and read until it has nothing missing. Then call `handle_ready`.

    `end` is None in the first request, which any source understands.
    """

    channel: Channel
    range: Range
    end: int | None


@frozen
class ProbeRoundTrip:
    """Send a probe on the channel's connection, and give any answer to `handle_round_trip`."""

    channel: Channel


@frozen
class CheckSource:
    """Ask a source for the object's head, and give the response, or None, to `handle_checked`."""

    source: ObjectSource


@frozen
class WritePieces:
    """Add these to the file, and call `handle_written`."""

    pieces: list[bytes]


DownloadOutput = OpenChannel | CloseChannel | RequestRange | ProbeRoundTrip | CheckSource | WritePieces


class Download(Machine[DownloadOutput]):
    """The machine that gets an object's bytes from `start` on, and gives them out in order.

    Drive it until it `is_whole` or `has_failed`, and then call `close`. It does not check the hash. `size` is
    what the first response said, if anything.
    """

    def __init__(self, attempt: AskSource, start: int, permit: ParallelPermit, now: Instant) -> None:
        self.size: int | None = None
        self.has_used_others = False
        self._buffer = RangeAssembler(start)
        self._taken_to = start
        self._written_to = start
        self._write_at = -math.inf
        self._first = attempt.source
        self._sources = {attempt.source: _SourceState()}
        self._takes_ranges = False
        self._unchecked = deque(attempt.others)
        self._checks = 0
        self._concurrency = ConcurrencyLimit(permit)
        self._channels: list[Channel] = []
        self._outputs: list[DownloadOutput] = []
        self._sampled_at: float | None = None  # None if more connections are out of the question
        self._received = 0  # since then
        self._awaits_probe = False
        self._stalled_samples = 0
        self._open(self._first, now)

    @property
    def is_whole(self) -> bool:
        return not self._buffer.missing and self._written_to == self._buffer.in_order_to

    @property
    def has_failed(self) -> bool:
        """Whether the attempt's own source has no channel left. Others only help it."""
        return not self._has_own_channel and self._written_to == self._buffer.in_order_to

    @property
    def is_backed_up(self) -> bool:
        """Whether the streams are to be left unread until more has been written."""
        return self._buffer.in_order_to - self._written_to >= WRITE_BYTES

    @property
    def deadline(self) -> float | None:
        write_at = self._write_at if self._buffer.in_order_to > self._taken_to else None
        sample_at = None if self._sampled_at is None else self._sampled_at + self._sample_s()
        return earliest(write_at, sample_at)

    def handle_ready(self, channel: Channel) -> None:
        """The channel can take a request."""
        channel.is_ready = True
        channel.range = None

    def handle_response(
        self, channel: Channel, response: ObjectResponse, pieces: list[bytes], now: Instant
    ) -> None:
        """The response to a `RequestRange` has a head. `pieces` are the new bytes of its body."""
        if channel.range is None:  # the channel has been closed
            return
        if not self._takes_ranges:
            self._learn_from_first(response, now)
        for piece in pieces:
            channel.range.add(piece)
            channel.received += len(piece)
            self._received += len(piece)
            self.has_used_others |= channel.source != self._first
        if response.is_whole and not self._takes_ranges:  # only now is the object's end certain
            channel.range.end = channel.range.position

    def handle_failed(self, channel: Channel, now: Instant) -> None:
        """The channel could not be opened, or its request was refused or cut. Others take over its range."""
        if channel in self._channels:
            state = self._sources[channel.source]
            if state.connect_at <= now.mono:  # channels that fail together count once
                state.failures += 1
                state.connect_at = now.mono + RECONNECT_BACKOFF.delay_s(state.failures)
            self._close(channel)

    def handle_round_trip(self, channel: Channel, round_trip_s: float) -> None:
        self._awaits_probe = False
        if round_trips := self._sources[channel.source].round_trips:
            round_trips.add(round_trip_s)

    def handle_checked(self, source: ObjectSource, response: ObjectResponse | None) -> None:
        self._checks -= 1
        if response and response.takes_ranges and response.round_trip_s is not None:
            self._sources[source] = _SourceState(RoundTrips(response.round_trip_s))

    def handle_written(self, now: Instant) -> None:
        self._written_to = self._taken_to
        self._write_at = now.mono + WRITE_INTERVAL_S

    def close(self) -> None:
        """Let another of the node's downloads use several connections."""
        self._concurrency.close()

    def drain(self, now: Instant) -> list[DownloadOutput]:
        if self._sampled_at is not None and now.mono >= self._sampled_at + self._sample_s():
            self._take_sample(now.mono - self._sampled_at, now)
            self._sampled_at = now.mono
            self._received = 0
        for channel in self._idle_channels():
            self._assign(channel)
        is_last = not (self._buffer.missing and self._has_own_channel)
        is_write_due = is_last or self.is_backed_up or now.mono >= self._write_at
        if is_write_due and self._buffer.in_order_to > self._taken_to:
            self._taken_to = self._buffer.in_order_to
            self._outputs.append(WritePieces(self._buffer.take()))
        outputs, self._outputs = self._outputs, []
        return outputs

    @property
    def _has_own_channel(self) -> bool:
        return any(one.source == self._first for one in self._channels)

    def _learn_from_first(self, response: ObjectResponse, now: Instant) -> None:
        """Learn the object's size from the first response, and whether more connections could help."""
        self.size = response.size
        if response.takes_ranges and response.size is not None and response.round_trip_s is not None:
            self._takes_ranges = True
            self._buffer.ranges[-1].end = response.size
            self._sources[self._first].round_trips = RoundTrips(response.round_trip_s)
            if response.round_trip_s >= ROUND_TRIP_MIN_S:
                self._sampled_at = now.mono

    # Which range a channel fetches.

    def _idle_channels(self) -> list[Channel]:
        return [one for one in self._channels if one.is_ready and one.range is None]

    def _assign(self, channel: Channel) -> None:
        """Give a channel the first range that nobody is fetching, or else a part of the longest."""
        busy = [one.range for one in self._channels if one.range]
        chosen = next((one for one in self._buffer.ranges if one.missing and one not in busy), None)
        if chosen is None or chosen.position >= self._written_to + REORDER_BYTES_MAX:
            longest = max(busy, key=lambda one: one.missing, default=None)
            if longest is None or longest.missing < SPLIT_MIN_BYTES:
                return
            chosen = self._buffer.split(longest, min(longest.missing // 2, RANGE_BYTES))
        if len(self._channels) > 1 and chosen.missing > RANGE_BYTES:
            self._buffer.split(chosen, RANGE_BYTES)
        channel.range = chosen
        self._outputs.append(RequestRange(channel, chosen, chosen.end if self._takes_ranges else None))

    # Which channels there are.

    def _round_trips(self) -> list[RoundTrips]:
        """Those of each channel's source."""
        states = [self._sources[one.source] for one in self._channels]
        return [state.round_trips for state in states if state.round_trips]

    def _sample_s(self) -> float:
        round_trip_s = min((one.latest_s for one in self._round_trips()), default=0)
        return max(SAMPLE_MIN_S, SAMPLE_ROUND_TRIPS * round_trip_s)

    def _take_sample(self, duration_s: float, now: Instant) -> None:
        self._close_stalled(now)
        if not (self._received and self._channels):
            return
        round_trips = self._round_trips()
        # A queue counts if three connections meet it, or all do. Two may fill their source's own link.
        queueing = min(heapq.nlargest(3, (one.queueing for one in round_trips)))
        least_s = min(one.least_s for one in round_trips)
        sample = Sample(duration_s, self._received, self._buffer.missing, least_s, queueing)
        may_grow = sample.missing >= MISSING_MIN_BYTES
        if self._concurrency.limit == 1 and not may_grow:
            return
        has_second_source = len(self._sources) + len(self._unchecked) > 1
        if self._concurrency.limit > 1 or not self._awaits_probe:  # which a queue may be holding up
            self._concurrency.handle_sample(sample, has_second_source=has_second_source)
        while len(self._channels) > self._concurrency.limit:
            self._close(min(self._channels, key=lambda one: self._worth(one, now)))
        if may_grow and self._concurrency.limit > 1:
            self._check_sources()
            self._add_channels(now)
        if sample.is_slow or self._concurrency.limit > 1:
            by_source = {one.source: one for one in self._channels if one.range and one.received}
            self._outputs += map(ProbeRoundTrip, by_source.values())
            self._awaits_probe = True

    def _close_stalled(self, now: Instant) -> None:
        """Close the channel that others have long waited for, and all its source's if none is among those."""
        idle = self._idle_channels()
        positions = {one: one.range.position for one in self._channels if one.range}
        is_stalled = idle and positions and not self.is_backed_up
        self._stalled_samples = self._stalled_samples + 1 if is_stalled else 0
        if self._stalled_samples > STALL_SAMPLES:
            self._stalled_samples = 0
            last = min(positions, key=positions.__getitem__)
            is_source_slow = all(one.source != last.source for one in idle)
            for channel in positions:
                if channel is last or (is_source_slow and channel.source == last.source):
                    self.handle_failed(channel, now)

    def _check_sources(self) -> None:
        while self._unchecked and len(self._sources) + self._checks < SOURCES_AT_ONCE_MAX:
            self._checks += 1
            self._outputs.append(CheckSource(self._unchecked.popleft()))

    def _add_channels(self, now: Instant) -> None:
        """Open channels up to the limit, each to the source that has the fewest."""
        while len(self._channels) < self._concurrency.limit:
            counts = {
                source: sum(one.source == source for one in self._channels)
                for source, state in self._sources.items()
                if state.connect_at <= now.mono
            }
            source = min(counts, key=counts.__getitem__, default=None)
            if source is None or (counts[source] and self._concurrency.is_one_per_source):
                return
            self._open(source, now)

    def _open(self, source: ObjectSource, now: Instant) -> None:
        is_pooled = not any(one.is_pooled and one.source == source for one in self._channels)
        channel = Channel(source, is_pooled, now.mono)
        self._channels.append(channel)
        self._outputs.append(OpenChannel(channel))

    def _close(self, channel: Channel) -> None:
        channel.range = None
        self._channels.remove(channel)
        self._outputs.append(CloseChannel(channel))

    def _worth(self, channel: Channel, now: Instant) -> tuple[bool, bool, float]:
        """Rank a channel for keeping: the own source's best, then the pool's, and then the fastest."""

        def rank(one: Channel) -> tuple[bool, float]:
            return one.is_pooled, one.received / (now.mono - one.opened_at)

        best_own = max((one for one in self._channels if one.source == self._first), key=rank, default=None)
        return channel is best_own, *rank(channel)
