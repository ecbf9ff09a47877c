"""Tests of `a2al.testing` itself: virtual time, and the controls of the in-memory network."""

import threading
import time

import anyio
import pytest

import a2al
import a2al.testing
from tests.support.agents import nodes, open_agent, pair, sink


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_one_seed_gives_one_trace(backend):
    async def story(network):
        network.trace = []
        network.loss = 0.05
        network.jitter_s = 0.01
        async with pair(network) as (alice, bob):
            await bob.advertise("demo.x")
            await alice.discover("demo.x")
            async with anyio.create_task_group() as group:
                for size in range(1, 9):
                    group.start_soon(lambda size=size: alice.fetch(bob.aid, "/", content="x" * 4**size))
            await anyio.sleep(400)
        return network.trace

    first, again, other = (a2al.testing.run(story, seed=seed, backend=backend) for seed in (1, 1, 2))
    assert first == again != other
    for decoded in ("FindValue(", "Stored(stored=True", "Greeted(", "StreamOpened(", "Closed("):
        assert any(decoded in line for line in first)


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_virtual_time_includes_the_wall_and_uses_no_socket_or_thread(backend, tmp_path, monkeypatch):
    async def story(network):
        monkeypatch.setattr("socket.socket", None)
        monkeypatch.setattr(threading.Thread, "start", None)
        try:
            async with network.node(tmp_path) as node:
                first = (await node.agent("first")).identity.issued_at
                await anyio.sleep(3 * 3600)
                return (await node.agent("second")).identity.issued_at - first
        finally:
            monkeypatch.undo()

    assert a2al.testing.run(story, backend=backend) == 3 * 3600
    assert a2al.Identity.generate().issued_at == pytest.approx(time.time(), abs=60)


async def test_delay_and_partitions(network):
    async with nodes(network, 3) as (one, two, three):
        alice, bob, carol = [await open_agent(node) for node in (one, two, three)]
        await alice.fetch(bob.aid, "/")
        network.delay_s = 0.05
        start = anyio.current_time()
        await alice.fetch(bob.aid, "/")
        assert anyio.current_time() - start == pytest.approx(0.1, abs=0.001)
        network.partition([one, three])
        with pytest.raises(a2al.PeerUnreachable):
            await alice.fetch(bob.aid, "/")
        await alice.fetch(carol.aid, "/")
        network.heal()
        assert (await alice.fetch(bob.aid, "/")).status_code == 200


@pytest.mark.anyio
async def test_the_network_also_works_in_real_time():
    async with pair(a2al.testing.Network()) as (alice, bob):
        assert (await alice.fetch(bob.aid, "/")).json()["caller"] == str(alice.aid)


async def test_a_computers_clock_starts_wrong_and_is_stepped(network):
    async with network.node() as right, network.node(clock_offset_s=-100) as wrong:
        true_time, wrong_time = (node._settings.environment.wall for node in (right, wrong))
        assert wrong_time() - true_time() == pytest.approx(-100)
        network.set_clock(wrong, 200)
        assert wrong_time() - true_time() == pytest.approx(200)


async def test_other_options_go_to_the_node(network):
    async with network.node(), network.node(bootstrap=(), announce="198.18.9.9:7") as node:
        await node.agent("alone")
        assert (node.address, (await node.status()).peers) == ("198.18.9.9:7", 0)


@pytest.mark.parametrize("direction", ["up_kbit_s", "down_kbit_s"])
async def test_a_narrow_link_takes_its_time_in_one_direction(network, direction):
    narrow = network.node()
    network.shape(narrow, **{direction: 256})
    async with network.node() as wide, narrow:
        agents = [await open_agent(node, app=sink) for node in (narrow, wide)]
        sender, receiver = agents if direction == "up_kbit_s" else agents[::-1]

        async def seconds_to_post(one, other):
            start = anyio.current_time()
            await one.fetch(other.aid, "/", content=bytes(160_000))
            return anyio.current_time() - start

        assert 5 < await seconds_to_post(sender, receiver) < 8
        assert await seconds_to_post(receiver, sender) < 2
        network.shape(narrow)
        assert await seconds_to_post(sender, receiver) < 2


@pytest.mark.parametrize(("queue", "queued"), [({}, 16), ({"queue_s": 4}, 32)])
async def test_a_narrow_link_drops_what_overflows_its_queue_or_its_mtu(network, queue, queued):
    sender = network.node()
    receiver = network.transport()
    network.shape(sender, up_kbit_s=64, mtu=1024, **queue)
    transport = network._transports[sender]
    arrived = []
    async with transport.open(("", 1)), receiver.open(("", 1)):
        transport.send([bytes(997)] + [bytes(996)] * 100, (receiver.local_hosts()[0], 1))
        with anyio.move_on_after(60):
            while True:
                arrived += [len(one) for datagrams, _ in await receiver.receive() for one in datagrams]
    assert arrived == [996] * queued


async def test_a_killed_node_says_nothing_and_can_come_back(network, tmp_path):
    async with network.node() as first:
        alice = await open_agent(first)
        async with network.node(tmp_path) as second:
            bob = await open_agent(second, "bob")
            await alice.fetch(bob.aid, "/")
            network.kill(second)
        await anyio.sleep(1)
        assert bob.aid in [connection.peer for connection in (await first.status()).connections]
        with pytest.raises(a2al.PeerUnreachable):
            await alice.fetch(bob.aid, "/")
        async with network.node(tmp_path) as second:
            await open_agent(second, "bob")
            assert (await alice.fetch(bob.aid, "/")).status_code == 200


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda network, node: network.node(clock_offset_s="1h"), TypeError, "clock_offset_s"),
        (lambda network, node: network.node(listen=":1"), TypeError, "port="),
        (lambda network, node: network.node(colour="red"), TypeError, "colour"),
        (lambda network, node: network.set_clock(node, float("nan")), ValueError, "finite"),
        (lambda network, node: network.set_clock(node, -1e12), ValueError, "1970"),
        (lambda network, node: network.set_clock("bob", 0), ValueError, "not a node"),
        (lambda network, node: network.shape(node, up_kbit_s=0), ValueError, "up_kbit_s"),
        (lambda network, node: network.shape(node, down_kbit_s="64"), TypeError, "down_kbit_s"),
        (lambda network, node: network.shape(node, mtu=1), ValueError, "at least 68"),
        (lambda network, node: network.shape(node, mtu=1.5), TypeError, "whole number"),
        (lambda network, node: network.kill(node), ValueError, "not open"),
    ],
)
def test_a_control_refuses_a_bad_argument(misuse, error, words):
    network = a2al.testing.Network()
    with pytest.raises(error, match=words):
        misuse(network, network.node())
