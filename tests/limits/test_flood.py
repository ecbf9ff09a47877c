"""A node in a process with a cap on its memory, flooded on loopback while honest peers call it."""

import json
import resource
import sys
from statistics import median

import anyio
import pytest

from tests.support.agents import local_node, served_process
from tests.support.process import resident_mb
from tests.support.procs.flood import PER_S

CAP_MB = 200
CASES = [(kind, "asyncio") for kind in PER_S] + [("all", "asyncio"), ("all", "trio")]


@pytest.mark.anyio
@pytest.mark.scaled
@pytest.mark.sealed
@pytest.mark.parametrize(("kind", "anyio_backend"), CASES)
async def test_a_flooded_node_stays_small_and_serves_its_peers(kind, anyio_backend, scale, tmp_path):
    async def flood():
        command = [
            sys.executable,
            "-m",
            "tests.support.procs.flood",
            address.split(":")[1],
            bob,
            str(seconds),
            *kinds,
        ]
        sent.update(json.loads((await anyio.run_process(command, stderr=None)).stdout))

    async def call(agent, times):
        began = anyio.current_time()
        assert (await agent.fetch(bob, "/")).content == b"ok"
        times.append(anyio.current_time() - began)

    kinds, seconds = (list(PER_S), scale(4, 60)) if kind == "all" else ([kind], scale(1, 60))
    sent, warm, first = {}, [], []
    async with (
        served_process(anyio_backend, tmp_path) as (process, address, bob),
        local_node(bootstrap=address) as node,
        anyio.create_task_group() as group,
    ):
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (CAP_MB * 10**6,) * 2)
        await call(alice := await node.agent("alice"), [])
        group.start_soon(flood)
        while not sent:
            await call(await node.agent(f"newcomer {len(first)}"), first)
            for _ in range(20):
                await call(alice, warm)
                await anyio.sleep(0.02)
        peak_mb = resident_mb(process.pid, "VmHWM")
    print(f"sent {sent}; peak {peak_mb:.0f} MB")
    for name, times in (("warm", warm), ("first", first)):
        print(f"{len(times)} {name} calls: p50 {median(times) * 1000:.0f} ms, most {max(times) * 1000:.0f}")
    assert peak_mb < CAP_MB
    assert all(sent[kind] for kind in kinds)
