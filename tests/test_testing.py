"""`a2al.testing` itself."""

import threading
import time

import anyio
import pytest

import a2al
import a2al.testing
from tests.lab.agents import nodes, open_agent, pair


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_one_seed_gives_one_trace(backend):
    async def story(network):
        network.trace, network.loss, network.jitter_s = [], 0.05, 0.01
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
        network.delay_s, start = 0.05, anyio.current_time()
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
