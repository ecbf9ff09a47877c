"""The transport interface: our own transports, the check, and nodes that meet over byte streams."""

import heapq
import resource
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest
from anyio.abc import SocketAttribute

import a2al
from a2al.testing import check_transport
from a2al.transports import StreamTransport, Transport, UDPTransport
from tests.support.agents import open_agent
from tests.support.messages import befriend, texts
from tests.support.rooms import hears, team


async def stream_pair():
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        near = await anyio.connect_tcp(*listener.extra(SocketAttribute.local_address))
        return near, await listener.listeners[0].accept()


@pytest.mark.anyio
@pytest.mark.parametrize("offload", [True, False])
async def test_udp_passes_the_check(offload):
    assert (
        await check_transport(lambda: (UDPTransport(offload=offload), UDPTransport(offload=offload))) is None
    )


@pytest.mark.anyio
async def test_the_stream_transport_passes_the_check():
    async def make_pair():
        return tuple(map(StreamTransport, await stream_pair()))

    assert await check_transport(make_pair) is None


async def test_the_in_memory_transport_passes_the_check_despite_loss(network):
    network.loss, network.jitter_s = 0.1, 0.01
    assert await check_transport(lambda: (network.transport(), network.transport())) is None


class Wrapped(Transport):
    def __init__(self, inner):
        self.inner = inner

    @asynccontextmanager
    async def open(self, address):
        async with self.inner.open(address) as (_, port), anyio.create_task_group():
            yield self.inner.local_hosts()[0], port

    async def receive(self):
        return await self.inner.receive()

    def send(self, datagrams, address):
        self.inner.send(datagrams, address)


class Joins(Wrapped):
    def send(self, datagrams, address):
        super().send([b"".join(datagrams)], address)


class Small(Wrapped):
    def send(self, datagrams, address):
        super().send([datagram for datagram in datagrams if len(datagram) <= 1400], address)


class Misnames(Wrapped):
    async def receive(self):
        return [(datagrams, (host, port + 1)) for datagrams, (host, port) in await super().receive()]


class Spins(Wrapped):
    async def receive(self):
        return []


class Async(Wrapped):
    async def send(self, datagrams, address):
        super().send(datagrams, address)


class Overflows(Wrapped):
    def send(self, datagrams, address):
        if len(datagrams) > 20:
            raise anyio.WouldBlock
        super().send(datagrams, address)


class Greedy(Wrapped):
    async def receive(self):
        if not (waiting := self.inner._arrivals._heap) or waiting[0][0] > anyio.current_time():
            return await super().receive()
        arrival = heapq.heappop(waiting)[2]
        return [([arrival.datagram], arrival.source)]


class Restless(Wrapped):
    async def changed(self):
        pass


class Once(Wrapped):
    def open(self, address):
        self.open = None
        return super().open(address)


class Named(Wrapped):
    @asynccontextmanager
    async def open(self, address):
        yield "localhost", 1


@pytest.mark.parametrize(
    ("faulty", "words"),
    [
        (Joins, "altered"),
        (Small, "1,500 bytes"),
        (Misnames, "was said to be from"),
        (Spins, "must wait"),
        (Async, "plain method"),
        (Overflows, "flood.*WouldBlock"),
        (Greedy, "let other tasks run"),
        (Restless, "wait for a change"),
        (Once, "open again"),
        (Named, "canonical IP"),
    ],
)
async def test_the_check_names_the_rule_that_a_transport_breaks(network, faulty, words):
    with pytest.raises(AssertionError, match=words):
        await check_transport(lambda: (faulty(network.transport()), faulty(network.transport())))


@pytest.mark.anyio
# On asyncio, anyio logs an error if a Unix socket's read is cancelled just as bytes come.
@pytest.mark.parametrize(("kind", "anyio_backend"), [("tcp", "asyncio"), ("unix", "trio")])
async def test_nodes_that_share_a_listener_call_chat_and_keep_a_room(kind, anyio_backend, tmp_path):
    async def connect():
        if kind == "unix":
            return await anyio.connect_unix(tmp_path / "s")
        return await anyio.connect_tcp(*listener.extra(SocketAttribute.local_address))

    listening = (
        anyio.create_unix_listener(tmp_path / "s")
        if kind == "unix"
        else anyio.create_tcp_listener(local_host="127.0.0.1")
    )
    async with await listening as listener, anyio.create_task_group() as group, AsyncExitStack() as stack:
        stack.callback(group.cancel_scope.cancel)
        await stack.enter_async_context(a2al.Node(transport=(centre := StreamTransport())))
        group.start_soon(listener.serve, centre.carry)
        async with await connect() as stranger:
            await stranger.send(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        homes = [
            await stack.enter_async_context(a2al.Node(transport=StreamTransport(await connect())))
            for _ in range(2)
        ]
        alice, bob = await homes[0].agent("alice"), await open_agent(homes[1])
        assert (await alice.fetch(bob.aid, "/", content=b"x" * 3_000_000)).json()["caller"] == str(alice.aid)
        await befriend(alice, bob)
        await alice.chat(bob.aid).send("hello")
        assert await texts(bob, 1) == ["hello"]
        rooms = await team([alice, bob])
        await rooms[1].append("here")
        assert (await hears(rooms[0], "here")).author == bob.aid


@pytest.mark.anyio
async def test_messages_wait_for_the_next_stream_when_one_breaks():
    transports = StreamTransport(), StreamTransport()
    async with (
        a2al.Node(transport=transports[0]) as here,
        a2al.Node(transport=transports[1]) as there,
    ):
        alice, bob = await here.agent("alice"), await there.agent("bob")
        for text in ("before any stream", "between two"):
            await alice.notes.send(bob.aid, text)
            async with anyio.create_task_group() as group:
                for transport, stream in zip(transports, await stream_pair(), strict=True):
                    group.start_soon(transport.carry, stream)
                assert await texts(bob, 1) == [text]
                group.cancel_scope.cancel()


@pytest.mark.anyio
async def test_carry_ends_with_the_node_or_at_an_oversized_frame():
    (ours, theirs), (second, other), transport = await stream_pair(), await stream_pair(), StreamTransport()
    with anyio.fail_after(30):
        async with theirs, other, anyio.create_task_group() as group:
            async with a2al.Node(transport=transport):
                group.start_soon(transport.carry, second)
                await theirs.send(b"a2al-datagrams-1" + b"\xfd" * 16 + b"\xff\xff" + bytes(32))
                await transport.carry(ours)
            assert len(b"".join([data async for data in other])) == 32  # its hello, and then the end


@pytest.mark.parametrize(
    "options", [{"transport": UDPTransport}, {"serve_hub": "ws://hub.example"}, {"port_mapping": "no"}]
)
def test_an_option_of_the_wrong_kind_is_refused_at_once(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        a2al.Node(**options)


@pytest.mark.anyio
async def test_udp_remembers_its_hosts_while_the_process_has_no_descriptors():
    before, limits = (transport := UDPTransport()).local_hosts(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        during = transport.local_hosts()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert during == before != []
