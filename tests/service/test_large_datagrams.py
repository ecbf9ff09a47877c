"""Two of our nodes on one machine use large datagrams, and nobody else is sent one."""

from contextlib import asynccontextmanager
from random import Random

import anyio
import pytest

from a2al import core
from a2al.transports import Transport, UDPTransport
from tests.support.agents import echo, local_node, open_agent, read_all

pytestmark = [pytest.mark.anyio, pytest.mark.sealed]
BULK = Random(0).randbytes(2**20)


class Watched(Transport):
    """UDP that notes its largest datagram, and loses the ones that `loses` picks."""

    def __init__(self, *, large, loses=lambda datagram: False):
        self.udp, self.loses, self.largest = UDPTransport(large_datagrams=large), loses, 0

    def open(self, address):
        return self.udp.open(address)

    async def receive(self):
        return await self.udp.receive()

    def send(self, datagrams, address):
        self.largest = max(self.largest, *map(len, datagrams))
        self.udp.send([datagram for datagram in datagrams if not self.loses(datagram)], address)

    def carries_large(self, address):
        return self.udp.carries_large(address)


@asynccontextmanager
async def echoing(near, far):
    async with (
        local_node(transport=far) as server,
        local_node(bootstrap=server.address, transport=near) as node,
    ):
        bob = await open_agent(server, app=None)
        await bob.serve_streams(echo)
        yield await node.agent("alice"), bob


async def there_and_back(alice, bob):
    async def send():
        await stream.send(BULK)
        await stream.send_eof()

    with anyio.fail_after(60):
        async with await alice.connect(bob.aid) as stream, anyio.create_task_group() as group:
            group.start_soon(send)
            assert await read_all(stream) == BULK


@pytest.mark.parametrize(("caller", "callee"), [(True, True), (True, False), (False, True)])
async def test_they_are_used_only_if_both_ends_offer_them(caller, callee):
    near, far = Watched(large=caller), Watched(large=callee)
    async with echoing(near, far) as agents:
        await there_and_back(*agents)
    for end in (near, far):
        assert 30_000 < end.largest <= 32_000 if caller and callee else end.largest <= 1280


async def test_a_stream_of_them_survives_loss():
    random = Random(1)
    ends = [Watched(large=True, loses=lambda one: len(one) > 1280 and random.random() < 0.1) for _ in "ab"]
    async with echoing(*ends) as agents:
        await there_and_back(*agents)


async def test_a_dialler_whose_first_datagram_is_lost_still_sends():
    """The engine then falls back to the least size, and its window shrinks to match."""
    lost = []

    def loses(datagram):
        if is_lost := datagram[0] & 0xF0 == 0xC0 and not lost:
            lost.append(datagram)
        return is_lost

    async with echoing(near := Watched(large=True, loses=loses), Watched(large=True)) as agents:
        await there_and_back(*agents)
    assert lost and near.largest <= 1280


class Wire:
    """Two endpoints by hand. The callee sees its caller at `seen_at`, and notes what it sends where."""

    CALLER, CALLEE = ("127.0.0.1", 5000), ("127.0.0.1", 6000)

    def __init__(self, seen_at):
        self.seen_at, self.time, self.largest, self.streams, self.closed = seen_at, 0.0, {}, {}, []
        one, other = (core.Signer.from_seed(bytes([number]) * 32) for number in (1, 2))
        self.caller, self.callee = (
            core.QuicEndpoint(signer, carries_large=lambda to: to[0] == "127.0.0.1", port=at[1])
            for signer, at in ((one, self.CALLER), (other, self.CALLEE))
        )
        self.caller.dial(one.aid, other.aid, self.CALLEE, core.Instant(0, 1.8e9))
        self.run()

    def run(self):
        for _ in range(200):
            self.time += 0.001
            for end in (self.caller, self.callee):
                end.handle_timeout(now := core.Instant(self.time, 1.8e9))
                for output in end.drain(now):
                    self._carry_out(end, output, now)

    def _carry_out(self, end, output, now):
        match output:
            case core.Transmit(datagrams) if end is self.caller:
                self.callee.handle_datagrams(datagrams, self.seen_at, now)
            case core.Transmit(datagrams, to):
                self.largest[to] = max(self.largest.get(to, 0), *map(len, datagrams))
                self.caller.handle_datagrams(datagrams, self.CALLEE, now)
            case core.Greeted(connection):
                connection.welcome()
            case core.Welcomed(connection):
                self.streams[end] = connection.open_stream()
                self.streams[end].write(b"?")
            case core.StreamOpened(_, stream):
                self.streams[end] = stream
                stream.write(BULK[:100_000])
            case core.Closed(_, reason):
                self.closed.append(reason)


def test_they_are_not_sent_through_a_proxy():
    wire = Wire(seen_at=(proxy := ("127.0.0.1", 7000)))
    assert wire.streams[wire.caller].read() == BULK[:100_000] and wire.largest[proxy] <= 1280


def test_they_do_not_follow_a_peer_that_moves():
    wire = Wire(seen_at=Wire.CALLER)
    assert wire.largest[Wire.CALLER] > 30_000 and not wire.closed
    wire.seen_at = away = "198.51.100.7", 5000
    wire.streams[wire.caller].write(b"?")
    wire.run()
    assert wire.largest[away] <= 1280 and "the peer has moved" in wire.closed[0]


async def test_only_this_machines_addresses_carry_them():
    async with (udp := UDPTransport()).open(("", 0)):
        hosts = "127.0.0.1", "::1", "192.168.1.9", "198.51.100.7"
        assert [udp.carries_large((host, 4121)) for host in hosts] == [True, True, False, False]
