"""Reaching a peer again."""

import anyio
import pytest

import a2al
from tests.support.agents import elsewhere, local_node, mirror, nodes, open_agent, served_process
from tests.support.reference import free_port


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("port", [4121, 5000])
@pytest.mark.parametrize("others", [0, 12])
@pytest.mark.slow
async def test_a_peer_that_died_and_came_back_is_reached_within_two_seconds(
    network, tmp_path, method, port, others
):
    network.delay_s = 0.02
    async with nodes(network, 1 + others) as (near, *_):
        alice = await near.agent("alice")
        async with network.node(tmp_path) as far:
            bob = await open_agent(far)
            await alice.fetch(bob.aid, "/")
            network.partition(far)  # so that its goodbye is lost, as a killed node has none
        network.heal()
        async with network.node(tmp_path, port=port) as far:
            await open_agent(far)
            assert (await alice.fetch(bob.aid, "/", method=method, timeout=2)).json()["method"] == method


@pytest.mark.anyio
@pytest.mark.parametrize("same_port", [True, False])
@pytest.mark.slow
async def test_a_killed_process_is_reached_again(anyio_backend, tmp_path, same_port):
    async with local_node() as node:
        alice, addresses = await node.agent("alice"), []
        for port in (0, 0 if same_port else free_port()):
            async with served_process(anyio_backend, tmp_path, port, node.address) as (_, address, bob):
                assert (await alice.fetch(bob, "/", method="POST")).content == b"ok"
                addresses.append(address)
    assert (addresses[0] == addresses[1]) == same_port


async def test_a_peer_that_is_only_slow_keeps_its_streams_and_runs_a_call_once(network):
    async def count(scope, receive, send):
        runs.append(scope.get("path"))
        await mirror(scope, receive, send)

    async def restore():
        await anyio.sleep(3)
        network.delay_s = 0.001

    runs = []
    async with nodes(network, 2) as (near, far), anyio.create_task_group() as group:
        alice, bob = await near.agent("alice"), await open_agent(far, app=count)
        async with await alice.connect(bob.aid) as held:
            network.delay_s = 1.5
            group.start_soon(restore)
            await alice.fetch(bob.aid, "/once")
            await held.send(b"GET /held HTTP/1.0\r\n\r\n")
            assert (await held.receive()).startswith(b"HTTP/1.1 200")
    assert runs == [None, "/once", "/held"]


async def test_a_call_cut_by_a_crash_is_not_made_again(network, tmp_path):
    async def crash(scope, receive, send):
        if scope["type"] == "http":
            runs.append(scope["path"])
            await anyio.sleep_forever()

    async def restart():
        await anyio.sleep(1)
        await close()
        async with network.node(tmp_path) as again:
            await open_agent(again, app=crash)
            await anyio.sleep(100)

    runs = []
    async with (
        network.node() as near,
        elsewhere(network, tmp_path) as (far, close),
        anyio.create_task_group() as group,
    ):
        alice, bob = await near.agent("alice"), await open_agent(far, app=crash)
        group.start_soon(restart)
        with pytest.raises(a2al.ConnectionLost):
            await alice.fetch(bob.aid, "/pay", method="POST")
    assert runs == ["/pay"]


async def test_wait_for_is_not_fooled_by_a_dead_connection(network, tmp_path):
    async def come_back():
        await anyio.sleep(100)
        async with network.node(tmp_path):
            await anyio.sleep(20)

    async with network.node() as near, anyio.create_task_group() as group:
        alice = await near.agent("alice")
        async with network.node(tmp_path) as far:
            bob = await far.agent("bob")
            await alice.wait_for(bob.aid)
            network.partition(far)
        network.heal()
        start = anyio.current_time()
        group.start_soon(come_back)
        with pytest.raises(TimeoutError):
            await alice.wait_for(bob.aid, timeout=5)
        await alice.wait_for(bob.aid)
        assert 100 < anyio.current_time() - start < 106


@pytest.mark.anyio
async def test_endpoints_are_raced():
    port, dead = free_port(), [f"127.0.0.1:{free_port()}" for _ in range(3)]
    async with (
        local_node() as near,
        local_node(bootstrap=near.address) as impostor,
        local_node(
            listen=f"127.0.0.1:{port}",
            bootstrap=near.address,
            announce=[*dead, impostor.address, f"localhost:{port}"],
        ) as far,
    ):
        alice, bob = await near.agent("alice"), await open_agent(far)
        assert (await alice.resolve(bob.aid)).endpoints[-1] == f"quic://localhost:{port}"
        assert (await alice.fetch(bob.aid, "/")).status_code == 200
        assert [connection.address for connection in (await near.status()).connections] == [
            f"127.0.0.1:{port}"
        ]
