"""Proving that UDP is blocked, and finding that it works again."""

import pytest

from a2al.core.addresses import Path
from a2al.core.machine import Instant
from a2al.core.nat.udp_probe import EvidenceChanged, InboundEvidence, ProbeRelay, SendCopy, UdpProbe

RELAY, PEER, LAN_PEER = ("203.0.113.1", 50_000), ("198.51.100.7", 4121), ("192.168.1.9", 4121)


def at(seconds):
    return Instant(seconds, 0)


@pytest.fixture
def probe():
    probe = UdpProbe(InboundEvidence(0))
    probe.handle_relay(RELAY)
    return probe


def request(probe, seconds):
    """Send a request, and return the paths that copies of it take."""
    probe.handle_request_sent(b"ping", PEER, at(seconds))
    return [output.path for output in probe.drain(at(seconds)) if isinstance(output, SendCopy)]


def wait_out_silence(probe):
    now = at(probe.deadline)
    probe.drain(now)
    probe.handle_timeout(now)
    return probe.drain(now)


def block(probe):
    request(probe, 0)
    wait_out_silence(probe)
    probe.handle_relayed_answer(PEER[0])
    assert probe.is_blocked


def test_silence_sends_requests_through_the_relay_too_but_proves_nothing(probe):
    assert request(probe, 0) == []
    assert probe.deadline == 0.5
    assert wait_out_silence(probe) == [ProbeRelay(), SendCopy(b"ping", Path(PEER, relayed=True))]
    assert request(probe, 60) == [Path(PEER, relayed=True)]
    assert (probe.is_blocked, probe.deadline) == (False, None)


def test_without_a_relay_silence_changes_nothing(probe):
    probe.handle_relay(None)
    request(probe, 0)
    probe.handle_timeout(at(60))
    assert (probe.drain(at(60)), probe.deadline) == ([], None)


def test_one_relayed_answer_proves_a_block_where_udp_never_worked(probe):
    block(probe)
    assert probe.needs_relay(PEER)
    assert not probe.needs_relay(LAN_PEER)


def test_udp_that_has_worked_gets_longer_and_takes_three_proofs(probe):
    probe.handle_direct_datagram(PEER[0], at(0))
    request(probe, 10)
    assert probe.deadline == 11.5
    wait_out_silence(probe)
    verdicts = []
    for _ in range(3):
        probe.handle_relayed_answer(PEER[0])
        verdicts.append(probe.is_blocked)
    assert verdicts == [False, False, True]


def test_a_relayed_datagram_proves_nothing_while_udp_is_trusted(probe):
    probe.handle_relayed_answer(PEER[0])
    assert not probe.is_blocked


def test_blocked_udp_is_tried_once_a_second(probe):
    block(probe)
    assert [request(probe, seconds) for seconds in (1, 1.9, 2)] == [[Path(PEER)], [], [Path(PEER)]]


def test_one_direct_datagram_ends_the_block(probe):
    block(probe)
    request(probe, 1)
    probe.handle_direct_datagram(PEER[0], at(2))
    assert probe.drain(at(2)) == [EvidenceChanged()]
    assert probe.deadline <= 2
    probe.handle_timeout(at(2))
    assert (probe.is_blocked, probe.deadline) == (False, None)


def test_a_new_network_is_trusted(probe):
    block(probe)
    probe.handle_network_change()
    assert not probe.needs_relay(PEER)


def test_a_stranger_is_conclusive_only_once_old_holes_have_closed():
    evidence = InboundEvidence(0)
    evidence.add_contacted(PEER[0])
    evidence.add_received(PEER[0], 1)
    assert evidence.reached == {}
    evidence.add_received("198.51.100.8", 2)
    assert evidence.reached == {False: False}
    evidence.add_received("198.51.100.9", 300)
    assert evidence.reached == {False: True}


def test_a_host_is_no_stranger_until_two_periods_after_we_wrote_to_it():
    evidence = InboundEvidence(0)
    evidence.add_request(LAN_PEER[0], 300)
    for host in ("198.51.100.8", "198.51.100.9"):
        evidence.add_contacted(host)
    evidence.add_request(LAN_PEER[0], 600)
    evidence.add_received("198.51.100.8", 601)
    assert evidence.reached == {}
    evidence.add_request(LAN_PEER[0], 900)
    evidence.add_received("198.51.100.9", 901)
    assert evidence.reached == {False: True}
