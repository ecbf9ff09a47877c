"""When a node wants hubs, and what a change of address undoes."""

import pytest
from attrs import evolve

from a2al.core.machine import Instant
from a2al.core.nat.reachability import (
    NodeSituation,
    OfferRelay,
    ProbeConnections,
    PublishReachability,
    Reachability,
    Reconnect,
    RediscoverAddress,
    RemapPort,
    RouteChanged,
    TrustUdp,
    UseHubs,
    UseHubsOfNodes,
    WarnIfNoHub,
)
from a2al.core.nat.signaling import Hub
from a2al.core.nat.udp_probe import InboundEvidence

SEED, PEER, LAN_PEER = ("203.0.113.1", 4121), ("203.0.113.2", 4121), ("192.168.1.9", 4121)
INSIDE, OUTSIDE, RELAY = ("192.168.1.2", 4121), ("198.51.100.7", 4121), ("203.0.113.9", 50_000)
BEHIND_NAT = NodeSituation(
    has_agents=True,
    is_behind_nat=True,
    needs_hubs=True,
    may_need_hubs=True,
    seeds=[SEED],
    registered_seeds=[],
    contacts=[LAN_PEER, PEER, SEED],
    local_addresses=[INSIDE],
    published_addresses=[OUTSIDE],
    last_active_at=None,
)
UNPROVEN = evolve(BEHIND_NAT, is_behind_nat=False, needs_hubs=False)
ALONE = evolve(UNPROVEN, contacts=[])
START = Instant(0, 0)


@pytest.fixture
def evidence():
    return InboundEvidence(0)


@pytest.fixture
def machine(evidence):
    return Reachability([], evidence, START)


def decide(machine, situation, seconds):
    now = Instant(seconds, 0)
    machine.handle_situation(situation, now)
    return machine.drain(now)


def test_a_node_behind_nat_wants_public_hubs_at_once_and_its_seeds_first(machine):
    assert decide(machine, BEHIND_NAT, 0) == [
        UseHubsOfNodes([SEED, PEER]),
        WarnIfNoHub(),
        PublishReachability(seems_blocked=False, check_address=False),
    ]


def test_a_node_with_no_agents_wants_no_hub(machine):
    assert UseHubs([]) in decide(machine, evolve(BEHIND_NAT, has_agents=False), 0)


def test_the_users_hubs_are_used_even_by_a_public_node(evidence):
    hubs = [Hub.parse("wss://hub.example")]
    public = evolve(UNPROVEN, may_need_hubs=False)
    assert UseHubs(hubs) in decide(Reachability(hubs, evidence, START), public, 0)


def test_a_public_node_takes_hubs_after_twenty_seconds_until_a_stranger_gets_in(machine):
    assert UseHubs([]) in decide(machine, UNPROVEN, 0)
    assert machine.deadline == 20
    machine.handle_timeout(Instant(20, 0))
    assert UseHubsOfNodes([SEED, PEER]) in machine.drain(Instant(20, 0))
    assert UseHubs([]) in decide(machine, evolve(UNPROVEN, may_need_hubs=False), 21)


def test_udp_seems_blocked_when_a_silent_seed_answers_at_its_hub(machine, evidence):
    evidence.add_request(SEED[0], 0)
    assert decide(machine, ALONE, 0) == [UseHubs([]), PublishReachability(False, False)]
    assert decide(machine, ALONE, machine.deadline) == [
        UseHubsOfNodes([SEED]),
        PublishReachability(False, False),
    ]
    assert decide(machine, evolve(ALONE, registered_seeds=[SEED]), 1.1)[-1].seems_blocked


def test_the_address_is_checked_every_two_seconds_for_a_minute_after_use(machine):
    active = evolve(BEHIND_NAT, last_active_at=30)
    checks = [decide(machine, active, seconds)[-1].check_address for seconds in (30, 31, 32, 88, 90)]
    assert (checks, machine.deadline) == ([True, False, True, True, False], None)


def test_a_node_behind_our_own_router_is_no_stranger(machine, evidence):
    decide(machine, BEHIND_NAT, 0)
    evidence.add_received(OUTSIDE[0], 1)
    assert evidence.reached == {}


def test_a_change_of_network_undoes_everything(machine, evidence):
    evidence.add_received(PEER[0], 0)
    machine.handle_network_change()
    machine.handle_interfaces([INSIDE], [("10.0.0.2", 4121)])
    assert machine.drain(START) == [
        TrustUdp(),
        RemapPort(),
        RediscoverAddress(),
        Reconnect(),
        ProbeConnections(),
    ]
    assert evidence.reached == {}


def test_one_interface_more_leaves_connections_alone(machine):
    machine.handle_interfaces([INSIDE], [INSIDE, ("172.17.0.1", 4121)])
    assert machine.drain(START) == []


def test_a_new_outside_address_is_acted_on_once(machine, evidence):
    evidence.add_received(PEER[0], 0)
    for moves in (0, 1, 1):
        machine.handle_moves(moves)
    assert (machine.drain(START), evidence.reached) == ([Reconnect(), ProbeConnections()], {})


def test_moving_to_the_relay_keeps_the_links_to_hubs(machine):
    machine.handle_route(RELAY, is_udp_blocked=False)
    assert machine.drain(START) == [OfferRelay()]
    machine.handle_route(RELAY, is_udp_blocked=True)
    assert machine.drain(START) == [RouteChanged(is_relayed=True), RediscoverAddress(), ProbeConnections()]
