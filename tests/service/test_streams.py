"""Raw streams, tunnels and TCP services."""

import hashlib
import random
import socket
from contextlib import AsyncExitStack

import anyio
import pytest

import a2al
from tests.support.agents import echo, open_agent, pair, read_all, tcp_service, until
from tests.support.other_user import other_user
from tests.support.reference import free_port


async def count_to_the_end(stream):
    await stream.send(b"ready")
    await stream.send(hashlib.sha256(await read_all(stream)).digest())


async def test_a_stream_is_a_byte_stream_with_a_verified_peer(network):
    async def greet(stream):
        await stream.send(str(stream.peer).encode())
        await echo(stream)

    async with pair(network, None) as (alice, bob):
        await bob.serve_streams(greet)
        async with await alice.connect(bob.aid) as stream:
            assert isinstance(stream, anyio.abc.ByteStream)
            assert stream.peer == bob.aid
            assert await stream.receive(2) + await stream.receive() == str(alice.aid).encode()
            await anyio.sleep(1000)
            await stream.send(buffer := bytearray(b"abc"))
            buffer[:] = b"xyz"
            await stream.send_eof()
            with pytest.raises(anyio.ClosedResourceError):
                await stream.send(b"more")
            assert await read_all(stream) == b"abc"
        with pytest.raises(anyio.ClosedResourceError):
            await stream.receive()


@pytest.mark.limit("A peer that stops answering")
async def test_a_cut_stream_never_looks_whole(network, caplog):
    async def handler(stream):
        if await stream.receive(4) == b"fail":
            await stream.send(b"part")
            raise KeyError("mine")
        try:
            await read_all(stream)
        except anyio.BrokenResourceError as error:
            cuts.append(error)

    cuts = []
    async with pair(network, None) as (alice, bob):
        await bob.serve_streams(handler)
        async with await alice.connect(bob.aid) as stream:
            await stream.send(b"fail")
            with pytest.raises(a2al.ConnectionLost):
                await read_all(stream)
        with pytest.raises(KeyError):
            async with await alice.connect(bob.aid) as stream:
                await stream.send(b"the first half")
                await anyio.sleep(1)
                raise KeyError
        assert [type(error) for error in await until(lambda: cuts)] == [a2al.ConnectionLost]
        async with await alice.connect(bob.aid) as stream:
            await stream.send(b"wait")
            await anyio.sleep(1)
            network.loss = 1
            with anyio.fail_after(166), pytest.raises(a2al.ConnectionLost, match="stopped answering"):
                await stream.receive()
    assert [record.exc_info[0] for record in caplog.records if record.name == "a2al.serving"] == [KeyError]


async def test_what_was_sent_just_before_the_node_closed_arrives(network):
    async def keep(stream):
        kept.append(await read_all(stream))

    kept, network.delay_s = [], 0.02
    async with network.node() as far:
        bob = await open_agent(far, app=None)
        await bob.serve_streams(keep)
        async with network.node() as near, await (await near.agent("alice")).connect(bob.aid) as stream:
            await stream.send(bytes(200_000))
        assert await until(lambda: kept) == [bytes(200_000)]


async def test_a_writer_learns_that_nobody_is_reading(network):
    async def hang_up(stream):
        await stream.send(b"bye")

    async with pair(network, None) as (alice, bob):
        await bob.serve_streams(hang_up)
        async with await alice.connect(bob.aid) as stream:
            with pytest.raises(a2al.ConnectionLost, match="stopped reading"):
                while True:
                    await stream.send(bytes(10_000))
            assert await read_all(stream) == b"bye"


@pytest.mark.anyio
async def test_a_tunnel_to_a_tcp_service_carries_half_closes_and_bulk():
    async def use(port, data):
        async with await anyio.connect_tcp("127.0.0.1", port) as tcp:
            assert await tcp.receive(5) == b"ready"
            await tcp.send(data)
            await tcp.send_eof()
            digests.append(await read_all(tcp) == hashlib.sha256(data).digest())

    digests = []
    async with pair(app=None) as (alice, bob), tcp_service(count_to_the_end) as port:
        await bob.serve_tcp("127.0.0.1", port)
        async with alice.tunnel(bob.aid) as tunnel, anyio.create_task_group() as group:
            for size in (0, 1, 100_000, 20_000_000):
                group.start_soon(use, tunnel.port, random.randbytes(size))
        assert digests == [True] * 4
        with pytest.raises(OSError):
            await anyio.connect_tcp("127.0.0.1", tunnel.port)


@pytest.mark.anyio
async def test_a_tunnel_carries_nothing_for_another_user_of_the_machine(caplog):
    async def answer(stream):
        streams.append(stream)
        await stream.send(await stream.receive())

    as_other_user, streams = other_user(), []
    async with pair(app=None) as (alice, bob):
        await bob.serve_streams(answer)
        async with alice.tunnel(bob.aid) as tunnel:
            assert (
                await anyio.to_thread.run_sync(as_other_user, tunnel.port, *["theirs"] * 12) == ["reset"] * 12
            )
            async with await anyio.connect_tcp("127.0.0.1", tunnel.port) as tcp:
                await tcp.send(b"ours")
                assert await tcp.receive() == b"ours"
    assert len(streams) == 2  # the empty one that tries the way, and ours
    assert caplog.text.count("another user's") == 10


@pytest.mark.anyio
async def test_a_cut_reaches_a_tunnels_client_as_a_reset():
    async def half(stream):
        await stream.receive()
        await stream.send(b"half")
        raise KeyError

    async with pair(app=None) as (alice, bob):
        await bob.serve_streams(half)
        async with alice.tunnel(bob.aid) as tunnel, await anyio.connect_tcp("127.0.0.1", tunnel.port) as tcp:
            await tcp.send(b"go")
            with pytest.raises(anyio.BrokenResourceError):
                await read_all(tcp)


@pytest.mark.anyio
async def test_a_tunnel_raises_a_refusal_and_its_bodys_error_as_themselves():
    async with pair() as (alice, bob):
        await bob.access.forget(a2al.ANYONE)
        await bob.access.set_token("key")
        with pytest.raises(a2al.AccessDenied):
            async with alice.tunnel(bob.aid):
                pass
        with pytest.raises(KeyError):
            async with alice.tunnel(bob.aid, port=(port := free_port()), token="key") as tunnel:
                assert tunnel.port == port
                raise KeyError


@pytest.mark.anyio
async def test_a_tcp_service_that_is_down_is_not_serving():
    async with pair(app=None) as (alice, bob):
        await bob.serve_tcp("127.0.0.1", free_port())
        for method in ("GET", "POST"):
            with pytest.raises(a2al.NotServing, match="TCP service"):
                await alice.fetch(bob.aid, "/", method=method)


@pytest.mark.anyio
async def test_a_cut_frees_a_bridge_whose_tcp_service_is_not_reading():
    async with pair(app=None) as (alice, bob), AsyncExitStack() as stack:
        await bob.serve_tcp(*stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname())
        admitted = bob._services.server._admitted
        with pytest.raises(TimeoutError):
            async with await alice.connect(bob.aid) as stream:
                while True:
                    with anyio.fail_after(0.5):  # until every buffer on the way is full
                        await stream.send(bytes(2**20))
        await until(lambda: not admitted)


@pytest.mark.anyio
async def test_a_caller_that_never_listens_does_not_jam_a_tcp_service_that_answers_as_it_reads():
    async with pair(app=None) as (alice, bob), tcp_service(echo) as port:
        await bob.serve_tcp("127.0.0.1", port)
        async with await alice.connect(bob.aid) as stream:
            assert bob._services.server._admitted
            with anyio.move_on_after(0.5):  # what is not taken by then is still sent after the close
                await stream.send(bytes(15_000_000))
        await until(lambda: not bob._services.server._admitted)
