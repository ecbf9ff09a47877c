"""Memory and idle CPU of a node with many agents, or many peers: `python -m benchmarks.crowd [SECONDS]`.

Each node that is measured has a process and a network of its own. By default they idle for half an hour,
in which every record is renewed once.
"""

import os
import resource
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

import a2al
from tests.support import netns
from tests.support.agents import echo, local_node
from tests.support.process import resident_mb

CASES = [(1, 10), (250, 10), (500, 10), (1000, 10), (1, 125), (1, 250), (1, 500)]  # agents, and peers
NODES = 10  # besides the one that is measured
SETTLING_S = 120


async def serve(agents):
    with tempfile.TemporaryDirectory() as folder:
        async with local_node(folder) as node:
            for number in range(agents):
                agent = await node.agent(f"agent {number}")
                await agent.access.allow(a2al.ANYONE)
                await agent.serve_streams(echo)
            print(node.address, agent.aid, flush=True)
            await anyio.to_thread.run_sync(sys.stdin.read)


def cpu_s(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def measure(agents, peers, seconds, rows, turn):
    """Each peer is an agent on one of the other nodes, with a connection and an open stream of its own."""
    async with AsyncExitStack() as stack:
        async with turn:
            command = [sys.executable, "-m", "benchmarks.crowd", "serve", str(agents)]
            process = await stack.enter_async_context(await anyio.open_process(command, stderr=None))
            stack.push_async_callback(process.stdin.aclose)
            line = await BufferedByteReceiveStream(process.stdout).receive_until(b"\n", 200)
            (address, aid), streams = line.decode().split(), []
            nodes = [await stack.enter_async_context(local_node(bootstrap=address)) for _ in range(NODES)]
            for number in range(peers):
                await (peer := await nodes[number % NODES].agent(f"peer {number}")).wait_for(aid, timeout=60)
                streams.append(await peer.connect(aid))
        await anyio.sleep(SETTLING_S)
        before = cpu_s(process.pid)
        await anyio.sleep(seconds)
        rows[agents, peers] = resident_mb(process.pid), 100 * (cpu_s(process.pid) - before) / seconds
        for stream in streams:
            await stream.send(b"?")
            assert await stream.receive() == b"?"


async def main(seconds):
    rows, turn = {}, anyio.Lock()
    async with anyio.create_task_group() as group:
        for case in CASES:
            group.start_soon(measure, *case, seconds, rows, turn)
    print("| Agents | Connected peers | Memory, MB | Idle CPU, % of a core |\n|--:|--:|--:|--:|")
    for agents, peers in CASES:
        print("| {:,} | {} | {:.0f} | {:.2f} |".format(agents, peers, *rows[agents, peers]))


if sys.argv[1:2] == ["serve"]:
    anyio.run(serve, int(sys.argv[2]))
else:
    netns.seal()
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    anyio.run(main, float(sys.argv[1]) if sys.argv[1:] else 1800)
