"""Two of our nodes share one connection, on which either may call. Every check and limit still holds."""

from contextlib import AsyncExitStack

import anyio
import pytest

import a2al
from a2al.core.quic import inbound_limits, pool_policy
from tests.support import limits
from tests.support.agents import echo, mirror, nodes, open_agent, sink, until

pytestmark = pytest.mark.slow


async def connections(node, peer):
    return [one for one in (await node.status()).connections if one.peer == peer.aid]


async def connect(caller, peer):
    await caller.wait_for(peer.aid)
    await anyio.sleep(1)  # for the peer to search for a newer key of the caller's


async def test_a_peer_that_we_have_called_is_not_thereby_let_in(network):
    async with network.node() as far, network.node() as near:
        bob, alice = await open_agent(far), await near.agent("alice")
        await alice.serve(mirror)
        await connect(alice, bob)
        with pytest.raises(a2al.AccessDenied):
            await bob.fetch(alice.aid, "/", json={})
        await alice.access.allow(bob.aid)
        assert (await bob.fetch(alice.aid, "/", json={})).json()["caller"] == str(bob.aid)
        assert [one.dialled for one in await connections(far, alice)] == [False]


async def never_read(stream):
    await anyio.sleep_forever()


async def fill_memory(stack, caller, peer):
    for _ in range(8):
        stream = await stack.enter_async_context(await caller.connect(peer.aid))
        await stream.send(bytes(100_000))
        await anyio.sleep(1)
        await stream.send(b"still there?")


async def test_a_peer_that_we_have_called_is_held_to_the_limit_on_strangers_memory(network, monkeypatch):
    limits.lower(monkeypatch, inbound_limits, "WEIGHT_BYTES_MAX", 48 * 2**20, 2**19)

    async with network.node() as far, network.node() as near, AsyncExitStack() as stack:
        bob, alice = await open_agent(far), await open_agent(near, "alice", app=None)
        await alice.serve_streams(never_read)
        await connect(alice, bob)
        with pytest.raises(a2al.ConnectionLost, match="too much memory"):
            await fill_memory(stack, bob, alice)


async def test_our_own_call_outlasts_the_shedding_of_its_peers_streams(network, monkeypatch):
    limits.lower(monkeypatch, inbound_limits, "WEIGHT_BYTES_MAX", 48 * 2**20, 2**19)
    async with network.node() as far, network.node() as near, AsyncExitStack() as stack:
        bob, alice = await open_agent(far, app=None), await open_agent(near, "alice", app=None)
        await alice.serve_streams(never_read)
        await bob.serve_streams(echo)
        ours = await stack.enter_async_context(await alice.connect(bob.aid))
        await anyio.sleep(1)
        with pytest.raises(a2al.ConnectionLost, match="too many streams"):
            await fill_memory(stack, bob, alice)
        await ours.send(b"still there")
        assert await ours.receive() == b"still there"


async def test_what_we_download_from_a_stranger_that_dialled_us_is_not_held_against_it(network, monkeypatch):
    limits.lower(monkeypatch, inbound_limits, "WEIGHT_BYTES_MAX", 48 * 2**20, 2**19)

    async def send_much(stream):
        await stream.send(bytes(100_000))
        await stream.receive()

    async with network.node() as far, network.node() as near, AsyncExitStack() as stack:
        bob, alice = await open_agent(far), await open_agent(near, "alice", app=None)
        await alice.serve_streams(send_much)
        await connect(alice, bob)
        streams = []
        for _ in range(8):
            streams.append(await stack.enter_async_context(await bob.connect(alice.aid)))
            await anyio.sleep(1)
        for stream in streams:
            await stream.send(b"still there")
        assert [one.dialled for one in await connections(far, alice)] == [False]


@pytest.mark.limit("A shared connection")
async def test_notes_get_through_when_calls_have_taken_all_their_connections(network, monkeypatch):
    limits.lower(monkeypatch, pool_policy, "PER_PAIR_MAX", 16, 1)
    async with network.node() as far, network.node() as near, AsyncExitStack() as stack:
        bob, alice = await open_agent(far, app=None), await near.agent("alice")
        await bob.serve_streams(echo)
        await (await alice.notes.send(bob.aid, "first")).wait()
        for count in range(1, 100):
            await stack.enter_async_context(await alice.connect(bob.aid))
            assert len(await connections(near, bob)) == (1 if count <= 50 else 2)
        with anyio.move_on_after(5):
            while True:
                await stack.enter_async_context(await alice.connect(bob.aid))
        await (await alice.notes.send(bob.aid, "second")).wait(timeout=1)


async def test_two_nodes_that_dial_each_other_at_once_both_get_through(network):
    network.delay_s = 0.05
    async with network.node() as far, network.node() as near:
        bob, alice = await open_agent(far), await open_agent(near, "alice")
        answers = []

        async def call(caller, service):
            for _ in range(3):
                answers.append((await caller.fetch(service.aid, "/", json=1)).status_code)

        async with anyio.create_task_group() as group:
            group.start_soon(call, alice, bob)
            group.start_soon(call, bob, alice)
        assert answers == [200] * 6


async def test_a_call_back_keeps_the_connection_open_at_the_end_that_dialled(network):
    async with network.node() as far, network.node() as near:
        bob, alice = await open_agent(far), await open_agent(near, "alice", app=None)
        await alice.serve_streams(echo)
        await connect(alice, bob)
        async with await bob.connect(alice.aid) as stream:
            await anyio.sleep(900)
            await alice.wait_for(bob.aid)  # which closes the connections that are unused
            await stream.send(b"still there")
            assert await stream.receive() == b"still there"

        async def all_closed():
            return not await connections(near, bob)

        await until(all_closed, timeout=330)


@pytest.mark.parametrize("dials", ["before the rotation", "after it"])
async def test_the_thief_of_a_rotated_key_cannot_draw_our_calls_by_dialling_us(network, dials):
    network.delay_s = 0.05
    async with nodes(network, 24), network.node() as home, network.node(nat="port-restricted") as hideout:
        bob = await open_agent(home)
        thief = await open_agent(hideout, app=sink, identity=bob.identity)
        async with network.node(nat="full-cone") as near:
            alice = await open_agent(near, "alice")
            hideout._services.verifier.check_current = lambda delegation, wall: None
            if dials == "before the rotation":
                await connect(thief, alice)
                await bob.rotate()
                await anyio.sleep(pool_policy.KEY_CHECK_LASTS_S)
            else:
                # Strangers can use up the searches that a node makes for its callers' keys.
                near._services.dht.machine._rotation_checks_in_all.try_acquire = lambda key, now: False
                await bob.rotate()
                await thief.fetch(alice.aid, "/")
            assert (await alice.fetch(bob.aid, "/")).json()["caller"] == str(alice.aid)
