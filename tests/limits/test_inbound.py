"""What those who dial a node can make it hold, and who gives way when there is no room."""

import gc
import time
import weakref
from collections import Counter
from contextlib import nullcontext

import anyio
import pytest
import wsproto
from wsproto.events import BytesMessage, Request

import a2al
from a2al._net import stream_router
from a2al.core import Closed, Instant, QuicEndpoint, Signer, Transmit, Welcomed
from a2al.core.addresses import Path, parse_address
from a2al.core.dht.messages import Ping, encode_message
from a2al.core.quic import inbound_limits
from a2al.core.quic.events import StreamOpened
from tests.support.agents import echo, local_node, nodes, open_agent, pair, read_all, tcp_service, until
from tests.support.aioquic_peer import Aioquic, credentials_of
from tests.support.daemon import mixed
from tests.support.limits import lower
from tests.support.link import CLIENT, SERVER, Link

pytestmark = pytest.mark.slow

CROWD = "203.0.113.1"
SHED = "too much memory in use"


def is_retry(datagram):
    return datagram[0] & 0xF0 == 0xF0


class HalfOpen:
    """A dialler that is driven by hand, and never finishes."""

    def __init__(self, link):
        self._link, self._endpoint = link, QuicEndpoint(signer := link.signers[CLIENT])
        self._endpoint.dial(signer.aid, link.signers[SERVER].aid, SERVER, link.now)
        self.hear([])

    def hear(self, datagrams):
        self._endpoint.handle_datagrams(datagrams, SERVER, self._link.now)
        self.flight = self._sent_by(self._endpoint)

    def knock(self, source):
        self._link.endpoints[SERVER].handle_datagrams(self.flight, source, self._link.now)
        return self._sent_by(self._link.endpoints[SERVER], source)

    def run_until_saved(self, source):
        """Return whether a handshake began."""
        if (answer := self.knock(source)) and is_retry(answer[0]):
            self.hear(answer)
            answer = self.knock(source)
        return bool(answer)

    def _sent_by(self, endpoint, to=SERVER):
        outputs = endpoint.drain(self._link.now)
        return [
            one for out in outputs if isinstance(out, Transmit) and out.address == to for one in out.datagrams
        ]


def handshakes(link):
    return len(link.endpoints[SERVER]._limits.handshaking)


@pytest.fixture
def always_retry(monkeypatch):
    monkeypatch.setattr(inbound_limits, "UNPROVEN_MAX", 0)


@pytest.mark.limit("Unfinished handshakes", "Replies to an unproven address")
def test_forged_addresses_get_few_handshakes_and_little_traffic():
    link, sizes = Link(), []
    for number in range(200):
        answer = (dialler := HalfOpen(link)).knock((f"203.0.113.{number}", 1))
        sizes.append(sum(map(len, answer)) / sum(map(len, dialler.flight)))
    assert handshakes(link) == 64
    assert max(sizes[:64]) <= 3 and 0 < min(sizes[64:]) <= max(sizes[64:]) < 0.1


@pytest.mark.limit("Unfinished handshakes", "Replies to an unproven address")
def test_a_silent_dialler_gets_at_most_three_times_its_bytes_and_is_forgotten():
    server, dialler = (link := Link()).endpoints[SERVER], HalfOpen(link)
    answer = dialler.knock(CLIENT)
    while server._states:
        link.now = Instant(server.deadline, link.now.wall)
        server.handle_timeout(link.now)
        answer += dialler._sent_by(server, CLIENT)
    assert 0 < sum(map(len, answer)) <= 3 * sum(map(len, dialler.flight))
    assert link.now.mono == pytest.approx(10, abs=0.1)


@pytest.mark.limit("Replies to an unproven address")
def test_callers_can_aim_few_of_our_handshakes_at_one_origin():
    def offered(host):
        return sum(bool(server.offer(*aids, Path((host, port)), link.now)) for port in range(1, 41))

    server, aids = (link := Link()).endpoints[SERVER], [link.signers[end].aid for end in (SERVER, CLIENT)]
    assert (offered(CROWD), offered(CLIENT[0])) == (32, 32)
    link.now = Instant(1.0, link.now.wall)
    assert offered(CROWD) == 2


@pytest.mark.limit("Unfinished handshakes", "Accepted")
@pytest.mark.parametrize(("origins", "begun"), [(1, 256), (150, 300)])
def test_unfinished_handshakes_are_capped_and_do_not_keep_out_an_honest_peer(origins, begun):
    link = Link()
    assert (
        sum(HalfOpen(link).run_until_saved((f"203.0.113.{n % origins}", 1000 + n)) for n in range(300))
        == begun
    )
    assert handshakes(link) == 256
    assert link.connect().is_free


@pytest.mark.usefixtures("always_retry")
@pytest.mark.parametrize("fault", [None, "another port", "another host", "late", "another node"])
def test_a_token_is_good_for_one_address_at_one_node_for_a_moment(fault):
    dialler = HalfOpen(link := Link())
    dialler.hear(dialler.knock(CLIENT))
    link.now = Instant(0.0, link.now.wall + (11 if fault == "late" else 9))
    if fault == "another node":
        link.endpoints[SERVER] = QuicEndpoint(link.signers[CLIENT])
    source = {"another port": (CLIENT[0], 9), "another host": (CROWD, CLIENT[1])}.get(fault, CLIENT)
    assert is_retry(dialler.knock(source)[0]) == (handshakes(link) == 0) == bool(fault)


@pytest.mark.anyio
@pytest.mark.usefixtures("always_retry")
async def test_aioquic_answers_our_retry():
    async with local_node() as node:
        bob = await open_agent(node)
        with Aioquic(*credentials_of(a2al.Identity.generate())) as peer:
            await peer.greet(node.address, bob.aid)
        assert (peer.closed, peer.quic._retry_count) == (None, 1)


@pytest.mark.anyio
@pytest.mark.a2ald
@pytest.mark.usefixtures("always_retry")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a2ald_answers_our_retry(anyio_backend):
    async with mixed() as (node, daemon), tcp_service(echo) as port:
        ours, theirs = await open_agent(node), await daemon.agent(port)
        assert (await daemon.fetch(ours.aid, "/", local_aid=theirs))[0] == 200


@pytest.mark.usefixtures("always_retry")
@pytest.mark.parametrize("nat", ["none", "restricted"])
async def test_a_call_through_a_punch_answers_a_retry(network, nat):
    async with network.node(), network.node(nat=nat) as far, network.node(nat="restricted") as near:
        bob, alice = await open_agent(far), await near.agent("alice")
        assert (await alice.fetch(bob.aid, "/")).is_success


@pytest.mark.limit("Waiting to be read")
def test_diallers_are_taken_a_few_at_a_time_and_by_origin_in_turn():
    server = (link := Link()).endpoints[SERVER]
    for source in [*((CROWD, port) for port in range(1, 40)), CLIENT]:
        server.handle_datagrams(HalfOpen(link).flight, source, link.now)
    assert [output.address[0] for output in server.drain(link.now)] == [CROWD, CLIENT[0], CROWD, CROWD]
    assert server.has_work


@pytest.mark.limit("Waiting to be read")
async def test_one_origin_cannot_crowd_another_out_of_the_dht(network):
    async def answered(transport):
        with anyio.move_on_after(0.1):
            return await transport.receive()

    signer, flooder, asker = Signer.from_seed(bytes(32)), network.transport(), network.transport()
    ping = encode_message(signer.key, bytes(20), Ping(signer.aid))
    async with network.node() as node, flooder.open(("", 0)), asker.open(("", 0)):
        address = parse_address(node.address)
        flooder.send([b"\xa0"] * 3000 + [ping], address)
        asker.send([ping], address)
        assert await answered(asker) and not await answered(flooder)


async def test_a_node_of_many_agents_does_not_bury_its_first_peer(network):
    async with network.node() as crowded:
        for number in range(80):
            await crowded.agent(f"agent {number}")
        network.delay_s, network.trace = 0.05, []
        async with network.node():
            await anyio.sleep(5)
    searches = [
        line.split()[0] for line in network.trace if "FindValue" in line and "subscribe=False" in line
    ]
    assert len(searches) >= 80 and max(Counter(searches).values()) <= 20


def busy(link, source):
    (connection := link.connect(source)).open_stream().write(b"in use")
    link.run_for(0.1)
    return connection


@pytest.mark.limit("Accepted")
def test_when_connections_are_full_the_longest_unused_one_goes(monkeypatch):
    assert inbound_limits.ACCEPTED_MAX == 1024
    monkeypatch.setattr(inbound_limits, "ACCEPTED_MAX", 3)
    connections = [busy(link := Link(), CLIENT), *(link.connect() for _ in range(3))]
    assert [connection.is_free for connection in connections] == [True, False, True, True]


@pytest.mark.limit("Accepted")
def test_when_all_are_in_use_the_origin_with_the_most_gives_way(monkeypatch):
    monkeypatch.setattr(inbound_limits, "ACCEPTED_MAX", 4)
    connections = [busy(link := Link(), CLIENT), *(busy(link, (CROWD, port)) for port in (1, 2, 3))]
    connections += [link.dial((CROWD, 4))]
    link.run_for(1)
    connections += [busy(link, ("198.51.100.1", 1))]
    assert [connection.is_free for connection in connections] == [True, False, True, True, False, True]


def hoard(link, source, streams, size):
    connection = link.connect(source)
    for _ in range(streams):
        connection.open_stream().write(bytes(size))
    return connection


@pytest.mark.limit("Memory for untrusted callers")
@pytest.mark.parametrize("size", [1, 100_000])
def test_the_heaviest_origin_loses_its_heaviest_connection(size, monkeypatch):
    assert inbound_limits.WEIGHT_BYTES_MAX == 48 * 2**20
    monkeypatch.setattr(inbound_limits, "WEIGHT_BYTES_MAX", 40 * (16384 + size))
    link, connections = Link(), []
    for source, streams in [(CLIENT, 16), ((CROWD, 1), 8), ((CROWD, 2), 12), ((CROWD, 3), 8)]:
        connections.append(hoard(link, source, streams, size))
        link.run_for(2)
    assert [SHED in (one.failure or "") for one in connections] == [False, False, True, False]


@pytest.mark.limit("Memory for untrusted callers")
def test_bytes_that_wait_behind_a_gap_are_weighed_too(monkeypatch):
    def drop_the_first_bytes(transmit, source):
        # A packet that repeats them comes first in its flight.
        carry(Transmit(transmit.datagrams[source == CLIENT :], transmit.address, False), source)

    monkeypatch.setattr(inbound_limits, "WEIGHT_BYTES_MAX", 60_000)
    connection, carry = hoard(link := Link(), CLIENT, 1, 120_000), link._carry
    link._carry = drop_the_first_bytes
    events = link.run_for(30)
    assert not any(isinstance(event, StreamOpened) for event in events)
    assert any(isinstance(event, Closed) and SHED in event.reason for event in events), connection.failure


def test_a_closed_connection_is_freed_without_the_collector():
    connection = hoard(link := Link(), CLIENT, 1, 1000)
    [theirs] = [event for event in link.run_for(1) if isinstance(event, StreamOpened)]
    gc.disable()
    try:
        theirs.connection.close("enough")
        link.run_for(1)
        theirs.stream.abort()
        remains = [weakref.ref(part) for part in (theirs.connection, theirs.connection._engine._facade)]
        del theirs
        assert [part() for part in remains] == [None, None]
    finally:
        gc.enable()
    assert "enough" in connection.failure


@pytest.mark.limit("Memory for untrusted callers")
@pytest.mark.parametrize("is_allowed_by_name", [False, True])
async def test_only_strangers_are_weighed(network, is_allowed_by_name, monkeypatch):
    async def hold(stream):
        await stream.send(b"held")
        await anyio.sleep_forever()

    monkeypatch.setattr(inbound_limits, "WEIGHT_BYTES_MAX", 10 * 16384)
    async with pair(network, None) as (alice, bob):
        await bob.serve_streams(hold)
        if is_allowed_by_name:
            await bob.access.allow(alice.aid)
        streams = []
        try:
            for _ in range(20):
                streams.append(await alice.connect(bob.aid))
                await streams[-1].receive()
            await streams[0].send(b"still here")
        except a2al.ConnectionLost as error:
            assert SHED in str(error) and not is_allowed_by_name
        else:
            assert is_allowed_by_name


async def test_strangers_whose_bytes_are_read_may_send_far_more_than_the_limit(network, monkeypatch):
    async def count(stream):
        await stream.send(b"%d" % sum([len(data) async for data in stream]))

    async def upload(node):
        async with await (await node.agent("alice")).connect(bob.aid) as stream:
            await stream.send(bytes(size))
            await stream.send_eof()
            counts.append(int(await read_all(stream)))

    monkeypatch.setattr(inbound_limits, "WEIGHT_BYTES_MAX", 2**20)
    size, counts = 3 * 2**20, []
    async with nodes(network, 4) as (far, *others), anyio.create_task_group() as group:
        bob = await open_agent(far, app=None)
        await bob.serve_streams(count)
        for node in others:
            group.start_soon(upload, node)
        await until(lambda: len(counts) == 3)
    assert counts == [size] * 3


@pytest.mark.limit("Handlers for strangers")
async def test_one_origin_takes_only_half_the_handlers_and_none_from_a_friend(network, monkeypatch):
    async def streams_admitted(agent):
        for count in range(5):
            try:
                await agent.connect(bob.aid)
            except a2al.ConnectionLost as error:
                assert "too many streams" in str(error)
                return count
        return "all"

    lower(monkeypatch, stream_router, "UNTRUSTED_HANDLERS_MAX", 5000, 4)
    async with nodes(network, 6) as (far, *others):
        bob, callers = await open_agent(far, app=None), [await node.agent("caller") for node in others]
        await bob.serve_streams(echo)
        await bob.access.allow(callers[-1].aid)
        assert [await streams_admitted(caller) for caller in callers] == [2, 1, 1, 0, "all"]


@pytest.mark.limit("Memory for untrusted callers")
@pytest.mark.parametrize("does_read", [True, False])
async def test_what_waits_to_be_sent_counts_only_against_one_who_lags(network, does_read, monkeypatch):
    async def pour(stream):
        await stream.send(bytes(size))

    monkeypatch.setattr(inbound_limits, "WEIGHT_BYTES_MAX", 2**20)
    size, received = 2 * 2**20, 0
    async with pair(network, None) as (alice, bob):
        await bob.serve_streams(pour)
        stream = await alice.connect(bob.aid)
        await anyio.sleep(0 if does_read else 60)
        with nullcontext() if does_read else pytest.raises(a2al.ConnectionLost, match=SHED):
            async for data in stream:
                received += len(data)
                await anyio.sleep(len(data) / 100_000)
    assert (received == size) == does_read


async def test_a_strangers_websocket_is_not_charged_for_what_the_app_has_read(network, monkeypatch):
    async def count(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] == "websocket.receive":
            sizes.append(len(message["bytes"]))

    monkeypatch.setattr(inbound_limits, "WEIGHT_BYTES_MAX", 2**20)
    sizes, socket = [], wsproto.WSConnection(wsproto.ConnectionType.CLIENT)
    async with pair(network, None) as (alice, bob):
        await bob.serve(count, lifespan=False)
        await (stream := await alice.connect(bob.aid)).send(socket.send(Request(host="x", target="/")))
        socket.receive_data(await stream.receive())
        await stream.send(socket.send(BytesMessage(bytes(300_000))) * 8)
        await until(lambda: sizes == [300_000] * 8)


@pytest.mark.limit("Wallet proofs not seen before")
def test_one_origin_brings_only_so_many_new_wallets_to_handshakes():
    link = Link()
    link.now = Instant(0.0, time.time())
    link.endpoints[SERVER]._wallet_checks._for_each._burst = 2
    signers = [a2al.MasterKey.generate(kind="ethereum").delegate()._signer for _ in range(4)]
    sources = [(CROWD, 1), (CROWD, 2), (CROWD, 3), ("198.51.100.1", 1)]
    connections = [link.dial(source, signer) for source, signer in zip(sources, signers, strict=True)]
    welcomed = {event.connection for event in link.run_for(1) if isinstance(event, Welcomed)}
    assert [connection in welcomed for connection in connections] == [True, True, False, True]
    assert "busy checking" in connections[2].failure
