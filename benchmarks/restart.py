"""How long a caller takes to reach one of our nodes again, after it is killed and comes back."""

import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import anyio

import a2al
from benchmarks.theirs import joined
from tests.support.reference import Reference, Refused, free_port


@contextmanager
def running(folder, port, seed):
    """Yield the AID of a node's agent once it is serving, and then kill the node."""
    command = [sys.executable, "-m", "tests.support.procs.server", "asyncio", folder, str(port), seed]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1]
        finally:
            process.send_signal(signal.SIGKILL)


async def seconds_to_reach_again(fetch, seed, *, same_port):
    with tempfile.TemporaryDirectory() as folder:
        with running(folder, port := free_port(), seed) as aid:
            await fetch(aid)
        with running(folder, port if same_port else free_port(), seed):
            start = time.perf_counter()
            await fetch(aid)
            return time.perf_counter() - start


async def ours(seed, same_port):
    async with a2al.Node(listen="127.0.0.1:0", bootstrap=seed) as node:
        me = await node.agent("caller")
        return await seconds_to_reach_again(lambda aid: me.fetch(aid, "/"), seed, same_port=same_port)


async def theirs(seed, same_port):
    async def fetch(aid):
        for _ in range(10):
            with suppress(Refused):
                return daemon.fetch(aid)
        raise RuntimeError("a2ald did not reach the node again")

    with joined(seed) as daemon:
        return await seconds_to_reach_again(fetch, seed, same_port=same_port)


def one_round(caller, same_port):
    with Reference() as seed:
        return anyio.run(caller, seed.address, same_port)
