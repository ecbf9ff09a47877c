"""The limits of connections, streams and HTTP, in virtual time or with no event loop."""

import socket

import anyio
import pytest
from wsproto import ConnectionType, WSConnection, events

import a2al
from a2al._runtime.service import asgi_websocket
from a2al.core import Malformed, access
from a2al.core.addresses import Scope
from a2al.core.dht.payloads import Location
from a2al.core.machine import Instant
from a2al.core.nat.kinds import LocalCandidates, NatKind
from a2al.core.quic import control, multiplexer, pool_policy
from a2al.core.quic.connection import ConnectionPhase
from a2al.core.quic.dial import Dial, DialGaveUp, StartHandshake
from a2al.core.quic.events import StreamOpened
from a2al.transports._tcp import TcpSocket
from tests.support.agents import echo, open_agent, pair, read_all
from tests.support.link import Link

limit = pytest.mark.limit
KIB, MIB = 2**10, 2**20


async def hold(stream):
    await anyio.sleep_forever()


async def dialled(node):
    return [connection.peer for connection in (await node.status()).connections if connection.dialled]


def run_for(link, seconds):
    ends_at, seen = link.now.mono + seconds, []
    while link.now.mono < ends_at:
        seen += link.step()
    return seen


def accept(link, connection):
    """Both ends of a new stream."""
    (stream := connection.open_stream()).write(b"x")
    while not (opened := [event for event in link.step() if isinstance(event, StreamOpened)]):
        pass
    return stream, opened[0].stream


@limit("Dial")
@pytest.mark.parametrize(("answered_at", "ends_at"), [(None, 8), (1, 8), (5, 5 + 6)])
def test_a_dial_tries_eight_endpoints_in_turn_and_gives_up(answered_at, ends_at):
    endpoints = [f"quic://192.0.2.{number}:1" for number in range(1, 12)]
    location = Location(a2al.Identity.generate().aid, endpoints, 1, [], 0)
    dial, now, attempts = Dial([], Instant(0, 0)), 0, []
    dial.handle_record(location, 1, Scope.PUBLIC, LocalCandidates(NatKind.NONE), Instant(0, 0))
    if answered_at:
        dial.handle_hub_answered(Instant(answered_at, 0))
    while DialGaveUp not in map(type, outputs := dial.drain(Instant(now, 0))):
        attempts += [now for output in outputs if isinstance(output, StartHandshake)]
        now = dial.deadline
    assert (attempts, now) == ([number / 4 for number in range(8)], ends_at)


@limit("Dialled")
async def test_an_agent_dials_a_peer_only_so_often_and_further_streams_wait(network, monkeypatch):
    assert pool_policy.PER_PAIR_MAX == 16
    monkeypatch.setattr(pool_policy, "PER_PAIR_MAX", 1)
    async with network.node() as far, network.node() as near:
        alice, bob, streams = await near.agent("alice"), await open_agent(far, app=None), []
        await bob.serve_streams(echo)
        with anyio.move_on_after(3):
            while len(streams) < 110:
                streams.append(await alice.connect(bob.aid))
        assert (len(streams), await dialled(near)) == (100, [bob.aid])
        await streams[0].aclose()
        with anyio.fail_after(1):
            await alice.connect(bob.aid)


async def test_busy_connections_to_a_superseded_key_leave_room_for_a_new_one(network, monkeypatch):
    monkeypatch.setattr(pool_policy, "PER_PAIR_MAX", 1)
    async with network.node() as far, network.node() as near:
        identity = a2al.Identity.generate()
        alice, bob = await near.agent("alice"), await open_agent(far, app=None, identity=identity)
        await bob.serve_streams(echo)
        streams = [await alice.connect(bob.aid) for _ in range(100)]
        await bob.rotate(identity.master_key)
        await anyio.sleep(5)
        await alice.resolve(bob.aid)
        with anyio.fail_after(10):
            streams.append(await alice.connect(bob.aid))
        assert await dialled(near) == [bob.aid] * 2


@limit("Dialled")
async def test_unused_connections_are_few_and_closed_after_five_minutes(network, monkeypatch):
    assert pool_policy.IDLE_MAX == 256
    monkeypatch.setattr(pool_policy, "IDLE_MAX", 1)
    async with network.node() as far, network.node() as near:
        alice, peers = await near.agent("alice"), [(await open_agent(far, name)).aid for name in "abc"]
        for peer in peers:
            await alice.fetch(peer, "/")
            await anyio.sleep(1)
        await anyio.sleep(295)
        assert await dialled(near) == peers[1:]  # the newest was in use when the others were counted
        await anyio.sleep(35)
        assert await dialled(near) == []


@limit("A peer that stops answering")
def test_a_peer_that_goes_just_after_it_was_heard_is_given_up_in_46_seconds():
    link = Link()
    stream, _ = accept(link, link.connect())
    run_for(link, 1)
    link.loss, start = 1, link.now.mono
    while not stream.read_fault and link.now.mono < start + 60:
        link.step()
    assert 30 < link.now.mono - start <= 46 and "stopped answering" in stream.read_fault.reason


@limit("Streams")
def test_a_connection_has_a_hundred_streams_open():
    link = Link()
    connection, streams = link.connect(), []
    run_for(link, 1)
    while connection.is_free and len(streams) < 110:
        streams.append(accept(link, connection))
    assert len(streams) == 100


@limit("Stream 0; control messages")
def test_control_messages_are_few_and_small():
    def skipped(size):
        return b"\x70" + size.to_bytes(2) + bytes(size)

    assert control.read_welcome(skipped(4096)) == control.read_welcome(skipped(0) * 64)
    for data, cause in [(skipped(4097), "too large"), (skipped(0) * 65, "too many")]:
        with pytest.raises(Malformed, match=cause):
            control.read_welcome(data)


@limit("Stream 0; control messages")
@pytest.mark.parametrize("size", [64 * KIB, 64 * KIB + 1])
def test_a_longer_stream_zero_closes_the_connection(size, monkeypatch):
    encode, padding = control.Greeting._encode, (b"\x70\x10\x00" + bytes(4096)) * 16
    monkeypatch.setattr(control.Greeting, "_encode", lambda greeting: (encode(greeting) + padding)[:size])
    link = Link()
    connection = link.dial()
    while connection._phase not in (ConnectionPhase.OPEN, ConnectionPhase.CLOSED):
        link.step()
    assert ("too long" in (connection.failure or "")) == (size > 64 * KIB)


@limit("A stream's first bytes; its admission")
@pytest.mark.parametrize(("rest", "seconds"), [(b"", 5), (b"2s1", 4 + 5)], ids=["magic", "admission"])
async def test_a_stream_that_is_slow_to_open_is_cut(network, rest, seconds):
    async with pair(network) as (alice, bob):
        await alice.wait_for(bob.aid)
        await anyio.sleep(1)  # or the end of stream 0 would count as progress
        channel = await alice._services.client._pool.ask(alice.aid, bob.aid, lambda stream: None)
        channel.write(b"a")
        start = anyio.current_time()
        await anyio.sleep(4)
        channel.write(rest)
        with anyio.fail_after(20), pytest.raises(a2al.ConnectionLost):
            await channel.receive()
        assert anyio.current_time() - start == pytest.approx(seconds, abs=0.1)


def fill(link, ends, read_bytes):
    """Read so much of an endless stream, and return how much more then arrives."""
    ours, theirs = ends
    ours.write(bytes(read_bytes + 5 * MIB))
    while theirs.received - theirs.unread < read_bytes:
        link.step()
        theirs.read()
    run_for(link, 2)
    return theirs.unread


@limit("Unread bytes")
def test_a_streams_unread_bytes_grow_only_as_it_is_read():
    link = Link()
    connection = link.connect()
    assert fill(link, accept(link, connection), 0) == 128 * KIB
    assert 2 * MIB <= fill(link, ends := accept(link, connection), 5 * MIB) <= ends[1]._window == 4 * MIB


@limit("Unread bytes", "A connection whose streams have used up that growth")
def test_a_connections_streams_share_its_growth(monkeypatch):
    assert multiplexer.UNREAD_BYTES_MAX == 32 * MIB
    monkeypatch.setattr(multiplexer, "UNREAD_BYTES_MAX", 256 * KIB)
    link = Link()
    connection = link.connect()
    unread = [fill(link, accept(link, connection), 400 * KIB) for _ in range(4)]
    assert unread[0] > 128 * KIB and sum(unread) <= (4 * 128 + 256) * KIB and unread[-1] < 130 * KIB


@limit("Unsent bytes")
async def test_a_writer_waits_once_its_backlog_is_full(network):
    async with pair(network, None) as (alice, bob):
        await bob.serve_streams(hold)
        stream, sent = await alice.connect(bob.aid), 0
        with anyio.move_on_after(5):
            while sent < MIB:
                await stream.send(bytes(10 * KIB))
                sent += 10 * KIB
    assert sent == (128 + 256) // 10 * 10 * KIB  # what the peer holds unread, and what we hold unsent


@limit("A TCP program that has stopped reading")
@pytest.mark.parametrize(("abandoned_s", "ends_s"), [(0, 300), (400, 600)])
async def test_a_program_that_stops_reading_is_given_up_once_the_peer_has_too(network, abandoned_s, ends_s):
    (ours, program), start = socket.socketpair(), anyio.current_time()
    with ours, program, anyio.fail_after(1000), pytest.raises(TimeoutError, match="stopped reading"):
        await TcpSocket(ours).send(
            bytes(16 * MIB), abandoned=lambda: anyio.current_time() - start > abandoned_s
        )
    assert anyio.current_time() - start == pytest.approx(ends_s)


@limit("Wrong tokens at one agent")
@pytest.mark.parametrize(
    ("callers", "allowed"), [(["one"] * 80, [8, 0, 1]), (range(80), [64, 9, 1])], ids=["caller", "origin"]
)
def test_wrong_tokens_are_rationed(callers, allowed):
    def guess(caller, now):
        if is_heard := guesses.allows(caller, "192.0.2.1", now):
            guesses.handle_wrong(caller, "192.0.2.1", now)
        return is_heard

    guesses = access.TokenGuessLimiter()
    assert [sum(guess(caller, now) for caller in callers) for now in (0, 9, 10)] == allowed


@limit("Enrolment")
async def test_a_token_still_admits_but_enrols_nobody_once_the_list_is_full(network, monkeypatch):
    assert access.ENROLLED_MAX == 10_000
    monkeypatch.setattr(access, "ENROLLED_MAX", 1)
    async with network.node() as node:
        bob, first, second = await open_agent(node), await node.agent("first"), await node.agent("second")
        await bob.access.forget(a2al.ANYONE)
        await bob.access.set_token("secret", enrol=True)
        for caller in (first, second):
            assert (await caller.fetch(bob.aid, "/", token="secret")).status_code == 200
        assert (await bob.access.rules()).allowed == [first.aid]


@limit("Wait for a request's head, and between requests")
async def test_a_head_that_trickles_in_has_half_a_minute_in_all(network):
    async with pair(network) as (alice, bob), await alice.connect(bob.aid) as stream:
        start = anyio.current_time()
        for piece in (b"GET / HTTP/1.1\r\n", b"Host: a\r\n", b"a: b\r\n"):
            await stream.send(piece)
            await anyio.sleep(9)
        with anyio.fail_after(60):
            assert await read_all(stream) == b""
        assert anyio.current_time() - start == pytest.approx(30, abs=0.3)


@limit("Interim responses")
async def test_the_thirty_third_interim_response_is_one_too_many(network):
    async def dawdle(stream):
        interim = int((await stream.receive()).split()[1][1:])
        await stream.send(b"HTTP/1.1 103 \r\n\r\n" * interim + b"HTTP/1.1 204 \r\n\r\n")

    async with pair(network, None) as (alice, bob):
        await bob.serve_streams(dawdle)
        assert (await alice.fetch(bob.aid, "/32")).status_code == 204
        with pytest.raises(a2al.BadResponse, match="no final"):
            await alice.fetch(bob.aid, "/33")


@limit("WebSocket message")
async def test_a_larger_websocket_message_closes_the_socket_though_it_comes_in_parts(network, monkeypatch):
    async def measure(scope, receive, send):
        if scope["type"] == "websocket":
            await receive()
            await send({"type": "websocket.accept"})
            while data := (await receive()).get("bytes"):
                await send({"type": "websocket.send", "text": str(len(data))})

    async def exchange(*outgoing):
        await stream.send(b"".join(map(client.send, outgoing)))
        client.receive_data(await stream.receive())
        return next(client.events())

    assert asgi_websocket.MESSAGE_SIZE_MAX == 16 * MIB
    monkeypatch.setattr(asgi_websocket, "MESSAGE_SIZE_MAX", 1000)
    client, half = (
        WSConnection(ConnectionType.CLIENT),
        events.BytesMessage(bytes(500), message_finished=False),
    )
    async with pair(network, measure) as (alice, bob), await alice.connect(bob.aid) as stream:
        await exchange(events.Request("bob", "/"))
        assert (await exchange(half, events.BytesMessage(bytes(500)))).data == "1000"
        assert (await exchange(half, events.BytesMessage(bytes(501)))).code == 1009
