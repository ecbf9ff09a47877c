"""Datagrams that come late are not taken for lost, and waiting for them delays nothing else."""

from itertools import count

import pytest
from qh3.tls import CipherSuite

from a2al.core.quic.engine import early_datagrams, handshake, reorder_buffer
from a2al.core.quic.engine.packet_numbers import PacketNumberReader
from a2al.core.quic.engine.reorder_buffer import HOLD_MAX_S, ReorderBuffer
from tests.support import limits
from tests.support.link import CLIENT, SERVER, Link, exchange

SMALL, LARGE = bytes(100), bytes(3_000_000)


def late_link(seed, round_trip_s, late, late_s):
    link = Link(seed, delay_s=round_trip_s / 2)
    link.late, link.late_s = late, late_s
    return link


def losses(link):
    connections = [one for endpoint in link.endpoints.values() for one in endpoint.connections]
    return sum(connection._engine._core.loss_total for connection in connections)


def drop_next(link, source):
    sent = count()
    link.drops = lambda datagram, sender: sender == source and next(sent) == 0


@pytest.mark.parametrize(
    "bodies", [(SMALL, LARGE), (LARGE, SMALL), (LARGE, LARGE)], ids=["down", "up", "both"]
)
@pytest.mark.parametrize(
    ("round_trip_s", "late", "late_s"),
    [(0.04, 0.01, 0.002), (0.02, 0.05, 0.01), (0.02, 0.001, 0.01), (0.2, 0.05, 0.001), (0.2, 0.01, 0.01)],
)
def test_late_datagrams_at_most_double_a_transfers_time(round_trip_s, late, late_s, bodies):
    punctual = Link(delay_s=round_trip_s / 2)
    allowed_s = 2 * exchange(punctual, punctual.connect(), *bodies)
    for seed in range(4):
        link = late_link(seed, round_trip_s, late, late_s)
        assert exchange(link, link.connect(), *bodies) <= allowed_s


@pytest.mark.parametrize("suite", handshake._SUITES, ids=lambda suite: CipherSuite(suite).name)
def test_packets_are_put_in_order_under_every_cipher_suite(suite, monkeypatch):
    monkeypatch.setattr(handshake, "_SUITES", [suite])
    link = late_link(0, 0.04, 0.05, 0.002)
    exchange(link, link.connect(), SMALL, LARGE)
    assert losses(link) == 0


@pytest.mark.parametrize("late_one", range(2, 6))
def test_the_first_late_packet_of_a_steady_flow_is_not_taken_for_lost(late_one):
    link = Link(delay_s=0.02)
    connection = link.connect()
    link.run_for(1)
    stream = connection.open_stream()
    for number in range(10):  # more would be paced
        link.late, link.late_s = number == late_one, 0.01
        stream.write(bytes(100))
        link.run_for(0.0004)
    link.run_for(1)
    assert losses(link) == 0


def test_a_handshake_in_any_order_needs_nothing_sent_again():
    for seed in range(30):
        link = late_link(seed, 0.04, 0.5, 0.002)
        link.connect()
        assert link.now.mono < 0.1
        link.run_for(1)
        assert losses(link) == 0


@pytest.mark.parametrize("size", [100, 1220, 8000])
@pytest.mark.parametrize("source", [CLIENT, SERVER], ids=["request", "response"])
def test_on_an_in_order_path_no_message_waits_for_a_lost_packet(source, size):
    link = Link(delay_s=0.02)
    connection = link.connect()
    link.run_for(1)
    drop_next(link, source)
    link.endpoints[source].connections[0].probe_path(link.now)
    link.run_for(0.001)
    assert exchange(link, connection, bytes(size), bytes(size)) == pytest.approx(0.04, abs=0.001)


def test_real_loss_is_recovered_from_as_fast_as_with_no_buffer(monkeypatch):
    def seconds():
        links = [Link(seed, delay_s=0.02) for seed in range(8)]
        return sum(exchange_under_loss(link) for link in links)

    def exchange_under_loss(link):
        connection = link.connect()
        link.drops = lambda datagram, source: len(datagram) > 1000 and link.random.random() < 0.01
        return exchange(link, connection, SMALL, LARGE)

    with_buffer_s = seconds()
    monkeypatch.setattr(ReorderBuffer, "accept_in_order", lambda *_: True)
    assert with_buffer_s <= 1.03 * seconds()


def test_a_peer_whose_only_answer_was_held_is_not_taken_for_silent():
    link = late_link(0, 0.04, 0.05, 0.002)
    connection = link.connect()
    exchange(link, connection, SMALL, LARGE)
    link.late = 0
    link.run_for(1)
    theirs = link.endpoints[SERVER].connections[0]
    drop_next(link, SERVER)
    theirs.probe_path(link.now)
    link.run_for(0.001)
    connection.probe_path(link.now)
    link.run_for(0.055)  # the answer has come, behind the gap
    link.drops = lambda datagram, source: True
    assert connection._engine._reorder_buffer.deadline is not None
    link.run_for(1)
    assert connection.is_free


def test_forged_datagrams_among_late_ones_do_no_harm():
    link = late_link(0, 0.04, 0.01, 0.002)
    connection = link.connect()

    def forge(datagram, source):
        if source == SERVER and link.random.random() < 0.05:
            forged = datagram[:9] + link.random.randbytes(link.random.choice([0, 19, 20, 1240]))
            link.endpoints[CLIENT].handle_datagrams([forged], link.random.choice([SERVER, CLIENT]), link.now)
        return False

    link.drops = forge
    exchange(link, connection, SMALL, LARGE)
    assert connection.address == SERVER


@pytest.mark.parametrize("distance", [-(2**23) + 1, -1, 0, 1, 2**23 - 1])
def test_a_truncated_packet_number_is_read_as_the_nearest_to_the_one_expected(distance):
    """The packet is the example in RFC 9001, appendix A.5. It has three bytes of its number."""
    key = bytes.fromhex("25a282b9e82f06f21f488917a4fc8f1b73573685608597d0efcb076b0ab7a7a4")
    packet = bytes.fromhex("4cfe4189655e5cd55c41f69080575d7999c25a5bfb")
    reader = PacketNumberReader(key, 0, is_chacha20=True)
    assert reader.read(packet, 654_360_564 + distance) == 654_360_564
    assert reader.read(packet[:-1], 654_360_564) is None


class PlainNumbers:
    """Stands in for a `PacketNumberReader`, for datagrams that `numbered` has made."""

    def read(self, datagram, expected):
        return int(datagram)


def numbered(*numbers):
    return [b"%1250d" % number for number in numbers]


def buffer_that_has_seen_reordering():
    """Return one that expects packet 0."""
    buffer = ReorderBuffer(PlainNumbers())
    buffer._has_seen_reordering = True
    return buffer


def test_only_the_acknowledgement_waits_until_a_gap_has_been_filled():
    buffer = ReorderBuffer(PlainNumbers())
    assert buffer.reorder(numbered(0, 0, 2, 4), SERVER, 0, 1) == numbered(0, 0, 2, 4)
    assert buffer.reorder(numbered(1, 5), SERVER, 0.001, 1) == numbered(1)
    assert buffer.ack_not_before == HOLD_MAX_S
    assert buffer.reorder(numbered(3, 7), SERVER, 0.002, 1) == numbered(3, 5)
    assert buffer.ack_not_before is None


def test_overlapping_gaps_are_each_waited_for_from_their_own_start():
    buffer = buffer_that_has_seen_reordering()
    assert buffer.reorder(numbered(0, 2, 2), SERVER, 0, 1) == numbered(0)
    assert buffer.reorder(numbered(4, 6), SERVER, 0.01, 1) == []
    assert buffer.expire(HOLD_MAX_S - 0.001) == []
    assert buffer.expire(HOLD_MAX_S) == numbered(2)
    assert buffer.reorder(numbered(3, 1), SERVER, 0.02, 1) == numbered(3, 4, 1)
    assert buffer.deadline == 0.01 + HOLD_MAX_S
    assert buffer.expire(buffer.deadline) == numbered(6)
    assert (buffer.deadline, buffer.held_bytes, buffer.accept_in_order(numbered(7, 8))) == (None, 0, True)


def test_waiting_stops_while_gaps_are_never_filled_and_resumes_when_one_is():
    buffer = buffer_that_has_seen_reordering()
    for number in (1, 3, 5, 7):
        assert buffer.reorder(numbered(number), SERVER, number, 1) == []
        assert buffer.expire(number + 1) == numbered(number)
    assert buffer.reorder(numbered(9), SERVER, 9, 1) == numbered(9)
    assert buffer.reorder(numbered(8, 11), SERVER, 9, 1) == numbered(8)


@pytest.mark.limit("Datagrams that come out of order")
def test_only_so_much_is_held_behind_a_gap(monkeypatch):
    limits.lower(monkeypatch, reorder_buffer, "HELD_BYTES_MAX", 6 * 2**20, 3 * 1250)
    buffer = buffer_that_has_seen_reordering()
    assert buffer.reorder(numbered(3, 2, 1), SERVER, 0, 1) == []
    assert buffer.reorder(numbered(4), SERVER, 0, 1) == numbered(1, 2, 3, 4)


@pytest.mark.limit("Datagrams that come out of order")
def test_only_a_few_datagrams_wait_for_their_keys():
    early = early_datagrams.EarlyDatagrams()
    assert not early.keep(b"\x40" * 1501)
    assert [early.keep(b"\x40" * 1500) for _ in range(5)] == [True, True, True, True, False]
