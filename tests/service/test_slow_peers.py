"""Slow is not dead: narrow links, blocked event loops, and the limit on a peer that drips."""

from contextlib import asynccontextmanager
from random import Random

import anyio
import httpx2
import pytest

import a2al
from a2al.core import is_quic
from a2al.core.messages import letters
from tests.support.agents import elsewhere, mirror, nodes, open_agent, pair, read_all, sink
from tests.support.blocked_loop import block_the_loop

BYTES_PER_S = 8000  # at 64 kbit/s
DATA = Random(0).randbytes(1_500_000)


@asynccontextmanager
async def narrow_pair(network, **options):
    """Alice is behind a link of 64 kbit/s each way, and Bob is not."""
    network.delay_s = 0.15
    async with network.node() as wide, network.node(**options) as narrow:
        alice, bob = await open_agent(narrow, "alice", sink), await open_agent(wide, "bob", sink)
        network.shape(narrow, up_kbit_s=64, down_kbit_s=64)
        yield alice, bob


@asynccontextmanager
async def at_the_links_pace(size):
    """The block must move that many bytes without sending much of them twice, or pausing for long."""
    with anyio.fail_after(15 + 1.5 * size / BYTES_PER_S):
        async with anyio.create_task_group() as group:
            yield group


async def post(caller, callee, size):
    assert (await caller.fetch(callee.aid, "/", content=DATA[:size], timeout=None)).text == str(size)


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("calls", [1, 12, 80])
async def test_calls_share_a_narrow_link(network, direction, calls):
    async with narrow_pair(network) as agents, at_the_links_pace(480_000) as group:
        for _ in range(calls):
            group.start_soon(post, *(agents if direction == "up" else agents[::-1]), 480_000 // calls)


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["up", "down"])
async def test_a_batch_of_notes_may_take_longer_to_send_than_any_timeout(network, direction):
    async with narrow_pair(network) as agents:
        sender, recipient = agents if direction == "up" else agents[::-1]
        deliveries = [await sender.notes.send(recipient.aid, DATA[:60_000]) for _ in range(8)]
        await deliveries[-1].wait(timeout=200)
        assert len(await recipient.inbox.list()) == 8


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.usefixtures("files_are_fetched")
async def test_objects_cross_a_narrow_link(network, direction, count):
    async def get(ref, data):
        assert (await taker.objects.get(ref)).read_bytes() == data

    async with narrow_pair(network) as agents:
        giver, taker = agents if direction == "up" else agents[::-1]
        files = [DATA[number::count] for number in range(count)]
        for data in files:
            await giver.notes.send(taker.aid, "here", file=data)
        refs = [(await taker.inbox.receive(timeout=60)).file for _ in files]
        async with at_the_links_pace(len(DATA)) as group:
            for ref, data in zip(refs, files, strict=True):
                group.start_soon(get, ref, data)


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_room_syncs_over_a_narrow_link(network, direction, when):
    async def write():
        for number in range(300):
            await room.append(DATA[number : number + 2000])

    async with narrow_pair(network) as agents:
        writer, reader = agents if direction == "up" else agents[::-1]
        room = await writer.rooms.create("Slow")
        await room.invite(reader.aid)
        async with at_the_links_pace(2 * 300 * 2200):  # if both dial at once, each stream carries it all
            if when == "before":
                await write()
            replica = await reader.rooms.join(room.link)
            if when == "after":
                await write()
            async for entry in replica.follow(after=0, kind="msg"):
                if entry.body == DATA[299:2299]:
                    break


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.slow
async def test_new_connections_are_made_while_the_link_is_full(network, direction):
    async with narrow_pair(network) as agents, network.node() as third, anyio.create_task_group() as group:
        others = [await open_agent(third, f"other{number}", sink) for number in range(6)]
        group.start_soon(post, *(agents if direction == "up" else agents[::-1]), len(DATA))
        await anyio.sleep(10)
        for other in others[:3]:
            await post(agents[0], other, 10)
        for other in others[3:]:
            await post(other, agents[0], 10)
        group.cancel_scope.cancel()


@pytest.mark.limit("A stream's first bytes; its admission")
@pytest.mark.parametrize(
    ("bytes_per_s", "has_neighbour", "cut_after_s"),
    [(0, False, 30), (50, False, 60), (0, True, 150), (110, False, None)],
)
async def test_a_frame_must_keep_coming_at_a_hundred_bytes_a_second(
    network, bytes_per_s, has_neighbour, cut_after_s
):
    async def drip(channel, size):
        channel.write(letters.MAGIC + (60_000).to_bytes(4))
        while not channel.is_broken:
            await anyio.sleep(1)
            channel.write(bytes(size))

    async with pair(network) as (alice, bob), anyio.create_task_group() as group:
        pool, start = alice._services.client._pool, anyio.current_time()
        if has_neighbour:
            group.start_soon(drip, await pool.ask(alice.aid, bob.aid, lambda stream: None), 300)
        with anyio.move_on_after(300) as waiting:
            await drip(await pool.ask(alice.aid, bob.aid, lambda stream: None), bytes_per_s)
        if cut_after_s is None:
            assert waiting.cancelled_caught
        else:
            assert anyio.current_time() - start == pytest.approx(cut_after_s, abs=2)
        group.cancel_scope.cancel()


@pytest.mark.limit("A peer that stops answering")
@pytest.mark.parametrize("way", ["GET", "POST", "stream"])
async def test_a_caller_waits_for_a_peer_that_is_silent_for_two_minutes_once_it_has_the_call(network, way):
    async def fall_silent():
        runs.append(way)
        network.partition(far)
        await anyio.sleep(120)
        network.heal()

    async def app(scope, receive, send):
        await fall_silent()
        await mirror(scope, receive, send)

    async def handler(stream):
        await fall_silent()
        await stream.send(b"answer")

    runs = []
    async with network.node() as near, network.node() as far:
        alice, bob = await near.agent("alice"), await open_agent(far, app=None)
        with anyio.fail_after(126):
            if way == "stream":
                await bob.serve_streams(handler)
                assert await read_all(await alice.connect(bob.aid)) == b"answer"
            else:
                await bob.serve(app, lifespan=False)
                assert (await alice.fetch(bob.aid, "/", method=way, timeout=None)).json()["method"] == way
    assert runs == [way]


@pytest.mark.parametrize("after_s", [0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65])
async def test_a_node_does_not_blame_its_peers_for_its_own_blocked_loop(network, after_s):
    async def block():
        await anyio.sleep(after_s)
        block_the_loop(120)

    async with pair(network) as (alice, bob), anyio.create_task_group() as group:
        network.delay_s = 0.1
        group.start_soon(block)
        async with alice.http_client(timeout=httpx2.Timeout(60, connect=None)) as client:
            assert (await client.post(f"a2al://{bob.aid}/", content="x")).json()["body"] == "x"


@pytest.mark.parametrize("port", [4121, 5000])
async def test_a_waiting_caller_learns_when_its_killed_peer_is_back(network, tmp_path, port):
    async def hang(scope, receive, send):
        if scope["type"] == "http":
            await anyio.sleep_forever()

    async def restart():
        await anyio.sleep(1)
        network.kill(far)
        await close()
        await anyio.sleep(40)
        async with network.node(tmp_path, port=port):
            back_at.append(anyio.current_time())
            await anyio.sleep(30)

    back_at = []
    async with (
        network.node() as near,
        elsewhere(network, tmp_path) as (far, close),
        anyio.create_task_group() as group,
    ):
        alice, bob = await near.agent("alice"), await open_agent(far, app=hang)
        group.start_soon(restart)
        with pytest.raises(a2al.ConnectionLost):
            await alice.fetch(bob.aid, "/", method="POST", timeout=None)
        assert anyio.current_time() - back_at[0] < 8


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["up", "down"])
async def test_strangers_are_found_while_the_link_is_full(network, direction):
    async with nodes(network, 14) as homes:
        strangers = [await node.agent("stranger") for node in homes[3:]]
        async with narrow_pair(network) as agents, anyio.create_task_group() as group:
            group.start_soon(post, *(agents if direction == "up" else agents[::-1]), len(DATA))
            await anyio.sleep(20)
            for stranger in strangers:
                assert (await agents[0].resolve(stranger.aid)).aid == stranger.aid
            group.cancel_scope.cancel()


@pytest.mark.parametrize("lost_count", [1, 2, 3, 4])
async def test_a_call_gets_through_whichever_of_its_first_datagrams_are_lost(network, lost_count):
    """qh3 breaks off a connection whose first packet to arrive is a probe, with no part of the hello."""

    def lose_the_first(datagrams, address):
        for datagram in datagrams:
            if is_quic(datagram) and len(lost) < lost_count:
                lost.append(datagram)
            else:
                send([datagram], address)

    async with network.node() as far, network.node() as near:
        bob, alice = await open_agent(far), await near.agent("alice")
        transport, lost = near._settings.transport, []
        send, transport.send = transport.send, lose_the_first
        assert (await alice.fetch(bob.aid, "/", content="x")).json()["body"] == "x"
    assert len(lost) == lost_count
