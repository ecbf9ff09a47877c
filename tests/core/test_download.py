"""The machines that download an object: how many connections they use, and what they keep in memory."""

import pytest

from a2al.core.identity.aid import AID
from a2al.core.machine import Instant
from a2al.core.objects import wire
from a2al.core.objects.concurrency import ConcurrencyLimit, ParallelPermit, Queueing, RoundTrips, Sample
from a2al.core.objects.download import (
    CheckSource,
    Download,
    OpenChannel,
    ProbeRoundTrip,
    RequestRange,
    WritePieces,
)
from a2al.core.objects.refs import ObjectSource
from a2al.core.objects.transfer import AskSource, Transfer

MIB = 2**20
ID = "0" * 64


def aids(count):
    return [AID(b"\xa0" + number.to_bytes(20)) for number in range(count)]


def limits_on(rate_of, queueing, *, has_second_source=False):
    """The limit after each sample, where so many connections get `rate_of(count)` bytes a second."""
    concurrency = ConcurrencyLimit(ParallelPermit())
    limits = []
    for _ in range(1000):
        sample = Sample(0.1, int(rate_of(concurrency.limit) / 10), 2**40, 0.04, queueing)
        concurrency.handle_sample(sample, has_second_source=has_second_source)
        limits.append(concurrency.limit)
    return limits


@pytest.mark.parametrize("queueing", [Queueing.NONE, Queueing.POSSIBLE])
def test_a_lossy_link_gets_all_the_connections_even_with_jitter(queueing):
    assert limits_on(lambda count: 500_000 * count, queueing).count(8) > 900


@pytest.mark.parametrize("competitors", [0, 1, 4])
@pytest.mark.parametrize("queueing", list(Queueing))
def test_a_full_link_is_found_out_even_if_no_queue_shows(queueing, competitors):
    limits = limits_on(lambda count: 1_500_000 * count / (count + competitors), queueing)
    assert sum(limits) / len(limits) < 2


@pytest.mark.parametrize(("rate_of_two", "is_kept"), [(1_000_000, True), (750_000, False)])
def test_on_a_full_link_a_second_source_is_kept_only_if_it_nearly_doubles_the_rate(rate_of_two, is_kept):
    limits = limits_on({1: 500_000, 2: rate_of_two}.get, Queueing.CLEAR, has_second_source=True)
    assert (limits.count(2) > 900, limits.count(1) > 900) == (is_kept, not is_kept)
    assert 1 in limits[100:]


def test_a_connection_that_is_fast_stays_alone():
    assert set(limits_on(lambda count: 3_000_000 * count, Queueing.NONE)) == {1}


@pytest.mark.parametrize(
    ("reports_ms", "queueing"),
    [
        ([40, 40.5], Queueing.NONE),
        ([40, 43], Queueing.POSSIBLE),
        ([40, 50], Queueing.CLEAR),
        ([140, 100], Queueing.CLEAR),
        ([50, 40, 40, 40], Queueing.NONE),
    ],
)
def test_a_round_trip_that_rises_or_falls_shows_a_queue(reports_ms, queueing):
    round_trips = RoundTrips(reports_ms[0] / 1000)
    for report_ms in reports_ms[1:]:
        round_trips.add(report_ms / 1000)
    assert round_trips.queueing is queueing


def head_of(size):
    response = wire.ObjectResponse(0, size, size)
    response.feed(wire.write_head(wire.ObjectRequest(ID), size, 0.04)[0])
    return response


@pytest.mark.limit("Connections for one object")
def test_ranges_wait_in_a_bounded_buffer_for_one_that_is_stuck_and_then_it_is_taken_over():
    first, *others = map(ObjectSource, aids(9))
    machine = Download(AskSource(first, others=tuple(others)), 0, ParallelPermit(), Instant(0, 0))
    head, reading, asked, stuck = head_of(64 * MIB), {}, set(), None
    received = written = most_kept = 0
    for step in range(1000):
        now = Instant(step / 100, 0)
        for output in machine.drain(now):
            match output:
                case OpenChannel(channel):
                    machine.handle_ready(channel)
                case CheckSource(source):
                    asked.add(source)
                    machine.handle_checked(source, head)
                case RequestRange(channel, wanted):
                    reading[channel] = wanted
                    stuck = stuck or (None if channel.source == first else channel)
                case ProbeRoundTrip(channel):
                    machine.handle_round_trip(channel, 0.04)
                case WritePieces(pieces):
                    written += sum(map(len, pieces))
                    machine.handle_written(now)
        for channel, wanted in list(reading.items()):
            if channel is not stuck and channel.range is wanted:
                size = min(wanted.missing, 100_000 if stuck else 5000)
                received += size
                machine.handle_response(channel, head, [bytes(size)], now)
                if not wanted.missing:
                    machine.handle_ready(channel)
        most_kept = max(most_kept, received - written)
    assert machine.is_whole and written == 64 * MIB
    assert 7 * MIB < most_kept < 10 * MIB
    assert len(asked) == 3


def test_sources_are_mixed_only_within_a_room_and_not_after_a_wrong_hash():
    first, same_room, elsewhere = (
        ObjectSource(aid, "", room) for aid, room in zip(aids(3), [b"a", b"a", b"b"], strict=True)
    )
    transfer = Transfer([first, same_room, elsewhere])
    assert transfer.drain(Instant(0, 0))[0].others == (same_room,)
    transfer.handle_wrong_hash(first, gave_all=False)
    assert transfer.drain(Instant(0, 0)) == [AskSource(first, timeout_s=2)]
    transfer.handle_wrong_hash(first, gave_all=True)
    assert transfer.drain(Instant(0, 0)) == [AskSource(same_room, timeout_s=2)]


@pytest.mark.parametrize(
    ("start", "end", "status", "span"),
    [
        (2, 5, b"206", range(2, 5)),
        (0, 5, b"206", range(5)),
        (2, 99, b"206", range(2, 8)),
        (2, None, b"206", range(2, 8)),
        (5, 3, b"200", range(8)),
        (8, 9, b"200", range(8)),
    ],
)
def test_a_range_is_cut_to_the_object_and_an_empty_one_gets_all_of_it(start, end, status, span):
    _, http = wire.write_request(ID, "", start, end).split(b"GET")
    request, _ = wire.read_request(b"GET" + http, True)
    head, given = wire.write_head(request, 8, 0.04)
    assert (head.split()[1], given) == (status, span)


@pytest.mark.parametrize("end", [4, 6])
def test_a_range_of_another_length_is_refused(end):
    head, _ = wire.write_head(wire.ObjectRequest(ID, 2, end), 8, 0.04)
    with pytest.raises(wire.ObjectRefused):
        wire.ObjectResponse(2, 8, 8, asked_to=5).feed(head)
