"""Opening and closing a node, and its data folder."""

import asyncio
import gc
import os
import stat
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest
import trio

import a2al
import a2al.testing
from tests.support.agents import local_node, open_agent, pair, served_process, until


def resources(backend):
    if backend == "asyncio":
        tasks = len(asyncio.all_tasks())
    else:
        tasks = trio.lowlevel.current_statistics().tasks_living
    return tasks, set(threading.enumerate()), len(os.listdir("/dev/fd"))


async def open_and_close(backend, folder, times):
    async with local_node() as seed:
        bob, remains = await open_agent(seed), []
        before = resources(backend)
        for _ in range(times):
            async with local_node(folder, bootstrap=seed.address) as node:
                alice = await open_agent(node, "alice")
                await alice.fetch(bob.aid, "/")
                async with alice.tunnel(bob.aid):
                    remains.append(weakref.ref(node._services.quic))
        del node, alice
        await bob.stop_serving()
        tasks, threads, descriptors = resources(backend)
    gc.collect()
    assert (tasks, descriptors) == (before[0], before[2])
    assert threads <= before[1]
    return sum(remain() is not None for remain in remains)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("thread", ["main", "worker"])
def test_twenty_openings_leak_nothing(backend, thread, tmp_path):
    run = partial(anyio.run, open_and_close, backend, tmp_path, 20, backend=backend)
    with ThreadPoolExecutor(1) as worker:
        assert (run() if thread == "main" else worker.submit(run).result()) == 0


@pytest.mark.anyio
@pytest.mark.parametrize("error", [KeyError("mine"), SystemExit(3)], ids=repr)
async def test_the_bodys_exception_comes_out_as_itself(error, tmp_path):
    with pytest.raises(type(error)) as caught:
        async with local_node(tmp_path), pair():
            raise error
    assert caught.value is error


def test_asyncios_own_cancellation_closes_the_node(tmp_path):
    async def live():
        async with local_node(tmp_path) as node:
            await open_agent(node)
            await asyncio.Event().wait()

    async def main():
        threads = threading.active_count()
        for step in range(40):  # from before the node has opened until after
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(live(), step * 0.0007)
            assert (len(asyncio.all_tasks()), threading.active_count()) == (1, threads)
        async with local_node(tmp_path) as node:
            return await node.agent("bob")

    assert asyncio.run(main()).name == "bob"


async def test_calls_that_outlast_their_node_end_with_an_error(network):
    async def wait_shielded(call, *arguments):
        with pytest.raises(a2al.A2ALError) as caught:
            await call(*arguments)
        errors.append(type(caught.value))

    errors, node = [], network.node()
    with pytest.raises(a2al.NodeClosed):
        await node.agent("early")
    async with network.node() as far, anyio.create_task_group() as group, node:
        alice, bob = await node.agent("alice"), await open_agent(far)
        stream = await alice.connect(bob.aid)
        network.loss = 1
        group.start_soon(wait_shielded, alice.fetch, a2al.Identity.generate().aid, "/")
        group.start_soon(wait_shielded, alice.discover, "x.y")
        group.start_soon(wait_shielded, alice.wait_for, bob.aid)
        group.start_soon(wait_shielded, stream.receive)
        await anyio.sleep(0.1)
    assert sorted(errors, key=str) == [a2al.ConnectionLost] + [a2al.NodeClosed] * 3
    for call in (
        alice.advertise("x.y"),
        alice.access.allow(bob.aid),
        alice.serve_streams(print),
        node.status(),
    ):
        with pytest.raises(a2al.NodeClosed):
            await call


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bootstrap": "seed.example"}, "not host:port"),
        ({"bootstrap": ["::1:4121"]}, r"\[2001:db8::7\]:4121"),
        ({"bootstrap": "0.0.0.0:4121"}, "real host and port"),
        ({"listen": "4121"}, "not host:port"),
        ({"listen": ":70000"}, "not host:port"),
        ({"announce": "192.0.2.1:0"}, "real host and port"),
        ({"announce": [f"192.0.2.1:{port}" for port in range(1, 10)]}, "may have 8"),
        ({"data_dir": ""}, "empty"),
        ({"data_dir": "127.0.0.1:4121"}, "an address"),
    ],
)
@pytest.mark.limit("`announce`")
def test_bad_options_are_refused_at_once(options, cause):
    with pytest.raises(ValueError, match=cause):
        a2al.Node(**options)


@pytest.mark.anyio
async def test_the_last_port_is_taken_again_if_it_is_free(tmp_path):
    async with local_node(tmp_path) as node:
        address = node.address
    async with local_node(tmp_path) as node:
        assert node.address == address
    async with local_node(listen=address), local_node(tmp_path) as node:
        assert node.address != address
        with pytest.raises(OSError, match=f"Cannot listen on {address}"):
            async with local_node(listen=address):
                pass


@pytest.mark.anyio
async def test_a_folder_has_one_node_and_is_private(anyio_backend, tmp_path):
    async def refused():
        with pytest.raises(a2al.DataDirInUse):
            async with local_node(folder):
                pass

    folder = tmp_path / "new" / "data"
    async with served_process(anyio_backend, folder):
        await refused()
    async with local_node(folder) as node:
        await refused()
        await node.agent("still works")
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]}
        assert len(await node.agents()) == 2
    assert modes.pop("data") == modes.pop("master-keys") == 0o700
    assert set(modes.values()) == {0o600}
    assert "node.db-wal" in modes


async def test_status_and_the_log_say_why_a_peer_is_not_reached(network, caplog):
    async def unreached():
        return {one.peer: one.reason for one in (await near.status()).unreached}

    caplog.set_level("INFO", "a2al")
    async with network.node(), network.node() as far, network.node() as near:
        bob, alice, nobody = await far.agent("bob"), await near.agent("alice"), a2al.Identity.generate().aid
        network.cut(near, far)
        delivery = await alice.notes.send(bob.aid, "no call raises for this")
        await until(unreached)
        with pytest.raises(a2al.PeerNotFound):
            await alice.fetch(nobody, "/")
        reasons = await unreached()
        assert f"at {far.address}, no answer" in reasons[bob.aid] and "No record" in reasons[nobody]
        assert set(reasons.values()) <= set(caplog.messages)
        network.heal()
        await alice.wait_for(bob.aid)
        await delivery.wait()
        assert list(await unreached()) == [nobody]


async def test_a_node_that_is_cut_off_says_so(network, caplog):
    await anyio.sleep(100)  # as a real clock does not start at nought
    async with network.node() as far, network.node() as near:
        bob, alice = await far.agent("bob"), await near.agent("alice")
        assert not caplog.text
        network.partition(near)
        await anyio.sleep(600)
        assert caplog.text.count("No seed of") == 1
        with pytest.raises(a2al.PeerUnreachable, match="This node has no peers"):
            await alice.fetch(bob.aid, "/")


async def test_a_full_disk_is_an_error_and_nothing_is_acknowledged(network, tmp_path):
    async with network.node(tmp_path) as node, network.node() as other:
        bob, store = await node.agent("bob"), node._services.store
        alice = await other.agent("alice")
        await store.run(lambda db: db.execute("PRAGMA query_only = ON"))
        with pytest.raises(a2al.StorageFailed):
            await bob.access.allow(a2al.ANYONE)
        assert not (await bob.access.rules()).anyone
        network.trace = []
        await alice.advertise("demo.unsaved")
        assert [line for line in network.trace if "Published" in line][-1].endswith("holders=0)")
        await store.run(lambda db: db.execute("PRAGMA query_only = OFF"))
    async with network.node(tmp_path) as node:
        assert len(await (await node.agent("bob")).discover("demo.unsaved")) == 1


@pytest.mark.anyio
async def test_a_call_from_another_event_loop_is_refused_at_once():
    async with pair() as (alice, bob):
        with pytest.raises(RuntimeError, match="event loop that opened it"):
            await anyio.to_thread.run_sync(anyio.run, alice.fetch, bob.aid, "/")


def test_ctrl_c_in_a_handler_on_trio_comes_out_as_itself():
    async def interrupted(stream):
        raise KeyboardInterrupt

    async def story(network):
        async with pair(network, None) as (alice, bob):
            await bob.serve_streams(interrupted)
            await alice.connect(bob.aid)
            await anyio.sleep(1)

    with pytest.raises(KeyboardInterrupt):
        a2al.testing.run(story)
