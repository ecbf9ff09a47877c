"""Memory, while readers stall and while calls pile up. Linux only, since it reads /proc."""

import gc
import hashlib

import anyio
import pytest

from tests.support.agents import local_node, pair, served_process
from tests.support.process import release_free_memory, resident_mb
from tests.support.procs.server import pieces

GROWTH_MAX_MB = 32


def digest_of(size):
    digest = hashlib.sha256()
    for piece in pieces(size):
        digest.update(piece)
    return digest.hexdigest()


async def keep_calling(alice, peer, seconds, pids):
    """Make other calls for this long, and at least 300. Return each process's largest size meanwhile."""
    deadline, calls, peaks = anyio.current_time() + seconds, 0, [0] * len(pids)
    while calls < 300 or anyio.current_time() < deadline:
        assert (await alice.fetch(peer, "/", timeout=10)).content == b"ok"
        calls, peaks = calls + 1, [max(peak, resident_mb(pid)) for peak, pid in zip(peaks, pids, strict=True)]
    return peaks


@pytest.mark.anyio
@pytest.mark.scaled
@pytest.mark.sealed
@pytest.mark.parametrize("stalled", ["download", "upload"])
@pytest.mark.limit("Unread bytes")
@pytest.mark.slow
async def test_a_stalled_reader_holds_memory_and_nothing_else(stalled, anyio_backend, scale, tmp_path):
    async def download():
        async with client.stream("GET", f"a2al://{bob}/bytes/{size}") as response:
            await resume.wait()
            digest = hashlib.sha256()
            async for piece in response.aiter_raw():
                digest.update(piece)
        digests.append(digest.hexdigest())

    async def upload():
        async def body():
            for piece in pieces(size):
                yield piece

        digests.append((await client.post(f"a2al://{bob}/hold", content=body())).text)

    size, digests, resume = scale(100, 500) * 10**6, [], anyio.Event()
    async with (
        served_process(anyio_backend, tmp_path) as (process, address, bob),
        local_node(bootstrap=address) as node,
    ):
        alice, pids = await node.agent("alice"), ["self", process.pid]
        release_free_memory()
        idle = await keep_calling(alice, bob, 0, pids)
        async with alice.http_client(timeout=None) as client, anyio.create_task_group() as group:
            group.start_soon({"download": download, "upload": upload}[stalled])
            peaks = await keep_calling(alice, bob, scale(1, 60), pids)
            assert digests == []
            resume.set()
            await alice.fetch(bob, "/release")
        growth = [peaks[0] - idle[0], resident_mb(process.pid, "VmHWM") - idle[1]]
    print(f"caller and server grew by {growth[0]:.1f} and {growth[1]:.1f} MB")
    assert max(growth) < GROWTH_MAX_MB
    assert digests == [digest_of(size)]


@pytest.mark.anyio
@pytest.mark.scaled
@pytest.mark.sealed
@pytest.mark.slow
async def test_calls_on_one_connection_leave_memory_flat(anyio_backend, scale, tmp_path):
    async def call(count):
        for _ in range(count):
            await alice.fetch(bob, "/")

    async def weigh_after(count):
        async with anyio.create_task_group() as group:
            for _ in range(10):
                group.start_soon(call, count // 10)
        release_free_memory()
        return resident_mb(), resident_mb(process.pid), len(gc.get_objects())

    async with (
        served_process(anyio_backend, tmp_path) as (process, address, bob),
        local_node(bootstrap=address) as node,
    ):
        alice = await node.agent("alice")
        before, after = await weigh_after(2000), await weigh_after(scale(5000, 50_000))
        assert len((await node.status()).connections) == 1
    caller_mb, server_mb, objects = (new - old for old, new in zip(before, after, strict=True))
    print(f"caller and server grew by {caller_mb:.1f} and {server_mb:.1f} MB")
    assert max(caller_mb, server_mb) < 3
    assert objects < 3500  # under one a call; trio keeps up to 1,000 old deadlines, of two objects each


@pytest.mark.slow
async def test_between_our_nodes_unread_streams_never_hold_up_another(network):
    async def pour(stream):
        for piece in pieces(size):
            await stream.send(piece)

    async def read(stream, most):
        while most > 0:
            digests[stream].update(piece := await stream.receive(most))
            most -= len(piece)

    size, digests = 7_000_000, {}
    async with pair(network, None) as (alice, bob):
        await bob.serve_streams(pour)
        for _ in range(16):  # each is read until its window is wide, and then left with that much unread
            digests[stream := await alice.connect(bob.aid)] = hashlib.sha256()
            with anyio.fail_after(1):
                await read(stream, 2_000_000)
        for stream in reversed(digests):
            await anyio.sleep(60)
            await read(stream, size - 2_000_000)
            await stream.aclose()
    assert {digest.hexdigest() for digest in digests.values()} == {digest_of(size)}


@pytest.mark.limit("A connection whose streams have used up that growth")
@pytest.mark.slow
async def test_idle_streams_with_wide_windows_do_not_slow_a_new_one(network):
    async def pour(stream):
        while await stream.receive():
            await stream.send(bytes(8_000_000))

    async def seconds_to_download():
        idle.append(stream := await alice.connect(bob.aid))
        start, left = anyio.current_time(), 8_000_000
        await stream.send(b"go")
        while left:
            left -= len(await stream.receive(left))
        return anyio.current_time() - start

    idle, network.delay_s = [], 0.025
    async with pair(network, None) as (alice, bob):
        await bob.serve_streams(pour)
        times = [await seconds_to_download() for _ in range(20)]
    assert max(times) < 1.5 * times[0]
