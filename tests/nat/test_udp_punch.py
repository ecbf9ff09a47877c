"""The punch that is asked for over UDP: its round trips, what happens when it fails, and its guards."""

from contextlib import asynccontextmanager

import anyio
import pytest

import a2al
from a2al._net.nat.traversal import TraversalManager
from a2al.core.addresses import parse_address
from a2al.core.nat import stun
from a2al.core.nat.stun import Attribute, StunKind, StunMethod
from a2al.testing._topology import Topology
from tests.support.agents import nodes, open_agent, sink
from tests.support.signalling import calling, guest

pytestmark = pytest.mark.slow

KEY = "the key of this test's private network"
# The round trips that a first call takes beyond those of a call to a public peer.
BY_UDP = 1.5
BY_SESSION = 4.5


async def round_trips(network, nat, round_trip_s=0.1, **options):
    """Count those of a first POST from behind NAT to a peer behind `nat`, and of 200 KB sent after it."""
    network.delay_s = round_trip_s / 2
    async with network.node(nat=nat, **options) as there:
        bob = await open_agent(there, app=sink)
        await anyio.sleep(30)
        async with network.node(nat="port-restricted", **options) as here:
            alice = await here.agent("alice")
            counts = []
            for size in (1, 200_000):
                await anyio.sleep(1)
                start = anyio.current_time()
                await alice.fetch(bob.aid, "/", content=bytes(size))
                counts.append((anyio.current_time() - start) / round_trip_s)
            return counts


async def extra_round_trips(network, round_trip_s=0.1, **options):
    """Count how many more those two calls take through two NATs than to a public peer."""
    async with network.node(**options), network.node(**options), network.node(**options):
        behind_nat = await round_trips(network, "port-restricted", round_trip_s, **options)
        public = await round_trips(network, "none", round_trip_s, **options)
    return [round(slower - quicker, 1) for slower, quicker in zip(behind_nat, public, strict=True)]


def lose(monkeypatch, kind):
    """Have the network drop each STUN message of a punch that is of this kind."""
    send = Topology.send
    header = (StunMethod.PUNCH | kind).to_bytes(2)

    def send_the_rest(topology, datagrams, *route):
        send(topology, [one for one in datagrams if not one.startswith(header)], *route)

    monkeypatch.setattr(Topology, "send", send_the_rest)


@pytest.mark.parametrize("round_trip_s", [0.02, 0.1, 0.25, 0.6])
async def test_two_nats_add_one_and_a_half_round_trips_and_do_not_slow_an_upload(network, round_trip_s):
    assert await extra_round_trips(network, round_trip_s) == [BY_UDP, 0]


async def test_a_private_network_is_as_quick(network):
    assert await extra_round_trips(network, network_key=KEY) == [BY_UDP, 0]


@pytest.mark.usefixtures("sessions_only")
@pytest.mark.parametrize("round_trip_s", [0.02, 0.1, 0.25, 0.6])
async def test_an_older_hub_connects_by_a_session_and_does_not_slow_an_upload(network, round_trip_s):
    assert await extra_round_trips(network, round_trip_s) == [BY_SESSION, 0]


async def test_an_older_callee_is_reached_by_a_session(network, monkeypatch):
    monkeypatch.setattr(TraversalManager, "handle_punch_request", lambda *_: None)
    assert await extra_round_trips(network) == [BY_SESSION, 0]


@pytest.mark.parametrize("kind", [StunKind.REQUEST, StunKind.SUCCESS], ids=["request", "response"])
async def test_a_lost_datagram_makes_a_call_no_slower_than_a_session(network, monkeypatch, kind):
    lose(monkeypatch, kind)
    first_call, _ = await extra_round_trips(network)
    assert BY_UDP < first_call <= BY_SESSION


async def test_a_callee_behind_a_symmetric_nat_is_dialled_where_its_response_came_from(network, monkeypatch):
    async with (
        nodes(network, 2),
        network.node(nat="symmetric") as there,
        network.node(nat="restricted") as here,
    ):
        alice, bob = await here.agent("alice"), await open_agent(there)
        with monkeypatch.context() as patch:
            patch.setattr(network._topology, "tcp_ports", {})  # so that no session can be opened
            assert (await alice.fetch(bob.aid, "/")).status_code == 200


class RawCaller:
    """A UDP port that asks a hub for punches, and collects what comes back."""

    def __init__(self, transport, hub):
        self.aid = a2al.Identity.generate().aid
        self.transport = transport
        self._hub = parse_address(hub.address)

    def ask(self, callee, caller=None):
        names = {Attribute.CALLEE: str(callee).encode(), Attribute.CALLER: str(caller or self.aid).encode()}
        request = stun.encode(StunMethod.PUNCH, StunKind.REQUEST, b"twelve bytes", names)
        self.transport.send([request], self._hub)
        return request

    async def received(self):
        """Every datagram that comes within a second, with its source."""
        received = []
        with anyio.move_on_after(1):
            while True:
                for datagrams, source in await self.transport.receive():
                    received += [(datagram, source) for datagram in datagrams]
        return received


@asynccontextmanager
async def raw_caller(network, hub):
    transport = network.transport()
    async with transport.open(("", 4121)):
        yield RawCaller(transport, hub)


@pytest.mark.limit("Punches over UDP")
async def test_a_request_draws_one_smaller_datagram_from_the_callee_and_none_from_the_hub(network):
    async with network.node() as hub, network.node(nat="port-restricted") as node:
        bob = await node.agent("bob")
        async with raw_caller(network, hub) as caller:
            request = caller.ask(bob.aid)
            [(response, source)] = await caller.received()
        assert source == parse_address(node.address)
    assert response == bytes.fromhex("03e000002112a442") + b"twelve bytes"
    assert len(response) < len(request)


@pytest.mark.parametrize("case", ["denied", "unknown callee", "removed callee", "no AID", "private network"])
async def test_a_request_that_may_not_be_answered_draws_nothing(network, case):
    key = KEY if case == "private network" else None
    async with (
        network.node(network_key=key) as hub,
        network.node(nat="port-restricted", network_key=key) as node,
    ):
        callee = (await node.agent("bob")).aid
        await node.agent("carol")  # who keeps the link to the hub open
        async with raw_caller(network, hub) as caller:
            if case == "denied":
                await (await node.agent("bob")).access.deny(caller.aid)
            elif case == "unknown callee":
                callee = a2al.Identity.generate().aid
            elif case == "removed callee":
                await node.remove_agent("bob")
            caller.ask(callee, "nobody" if case == "no AID" else None)
            assert await caller.received() == []


@pytest.mark.limit("Punches over UDP")
async def test_too_many_requests_are_dropped_and_leave_calls_by_a_session_their_share(network):
    async with network.node() as hub, network.node(nat="port-restricted") as node:
        bob = await node.agent("bob")
        async with raw_caller(network, hub) as caller:
            for _ in range(100):
                caller.ask(bob.aid)
            async with guest(hub, calling(caller.aid, bob.aid), caller.transport) as session:
                assert (await session.hear())["t"] == "cred"
            assert len(await caller.received()) == 16
