"""What a process costs before and between calls: its start, its memory and its CPU."""

import compileall
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import a2al
from benchmarks import theirs
from benchmarks.rounds import BACKENDS, serving
from tests.support.process import resident_mb

IDLE_S = 120
# It is run as text, so that it imports no more than a user's program would.
PROGRAM = """
import sys, {backend}, a2al

async def main():
    async with a2al.Node({folder!r}, listen="127.0.0.1:0", bootstrap={seed!r}) as node:
        print((await (await node.agent("caller")).fetch({peer!r}, "/")).status_code, flush=True)
        await {backend}.sleep({idle_s})

{backend}.run(main{call})
"""


def start(stack, backend, seed, peer, idle_s):
    """A new process with a new data folder, once it has its first answer."""
    folder, call = stack.enter_context(tempfile.TemporaryDirectory()), "()" * (backend == "asyncio")
    program = PROGRAM.format(backend=backend, folder=folder, seed=seed, peer=peer, idle_s=idle_s, call=call)
    process = stack.enter_context(subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE))
    stack.callback(process.kill)
    if process.stdout.readline() != b"200\n":
        raise RuntimeError("the first fetch failed")
    return process


def start_s(backend):
    with serving("benchmarks.ours", backend, "serve") as (_, [seed, peer, _]), ExitStack() as stack:
        began = time.perf_counter()
        start(stack, backend, seed, peer, 0)
        return time.perf_counter() - began


def cpu_s(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def report(count):
    compileall.compile_dir(Path(a2al.__file__).parent, quiet=1)  # as installing does
    starts = [median(start_s(backend) for _ in range(count)) for backend in BACKENDS]
    with ExitStack() as stack:
        near, _, caller = stack.enter_context(theirs.pair())
        near.fetch(caller.bob, local_aid=caller.alice)
        pids = [near.process.pid]
        for backend in BACKENDS:
            _, [seed, peer, _] = stack.enter_context(serving("benchmarks.ours", backend, "serve"))
            pids.append(start(stack, backend, seed, peer, 2 * IDLE_S).pid)
        before = [cpu_s(pid) for pid in pids]
        time.sleep(IDLE_S)
        shares = [100 * (cpu_s(pid) - spent) / IDLE_S for pid, spent in zip(pids, before, strict=True)]
        print("| | a2ald | asyncio | trio |\n|---|--:|--:|--:|")
        print("| Import, start and first fetch, s | | {:.2f} | {:.2f} |".format(*starts))
        print("| Idle memory, MB | {:.0f} | {:.0f} | {:.0f} |".format(*map(resident_mb, pids)))
        print("| Idle CPU, % of a core | {:.2f} | {:.2f} | {:.2f} |".format(*shares))
