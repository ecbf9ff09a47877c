"""One object, from asking for it until the fetcher has it verified. As a module, it is an end of ours."""

import filecmp
import json
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from random import Random

import anyio

import a2al
from a2al.transports import UDPTransport
from benchmarks.theirs import joined
from benchmarks.workload import BULK_BYTES, check
from tests.support.reference import Reference

UNASKED_BYTES_MAX = 32 * 2**20  # a2ald fetches such an object as soon as a message refers to it
UNASKED_TIMEOUT_S = 180


def make_file(folder, size):
    (path := Path(folder, "bulk")).write_bytes(Random(0).randbytes(2**20) * (size // 2**20))
    return path


def rates(copy, source, start, put_s):
    """Check a copy that has just arrived. Return its MB/s, without and with the source's hashing."""
    seconds = time.monotonic() - start
    check(filecmp.cmp(copy, source, shallow=False), True)
    megabytes = Path(source).stat().st_size / 1e6
    return {"mb_per_s": megabytes / seconds, "with_put_mb_per_s": megabytes / (seconds + put_s)}


def wait_for_unasked_copy(daemon, id):
    """Asking for the object meanwhile would start a second download beside the first, and halve the rate."""
    deadline = time.monotonic() + UNASKED_TIMEOUT_S
    while not any(daemon.data_dir.rglob(f"*{id}.bin")):
        if time.monotonic() > deadline:
            raise RuntimeError("a2ald did not fetch the object")
        time.sleep(0.05)


def their_transfer(holder, fetcher, size, at_holder=nullcontext, at_fetcher=nullcontext):
    """Move an object between two daemons. The last two arguments enter their network namespaces."""
    with tempfile.TemporaryDirectory() as folder:
        source = make_file(folder, size)
        with at_fetcher():
            bob = fetcher.agent()
        with at_holder():
            alice = holder.agent()
            holder.tool("chat_request", aid=alice, peer=bob)
        with at_fetcher():
            fetcher.tool("chat_accept", aid=bob, peer=alice)
        with at_holder():
            start = time.monotonic()
            id = holder.tool("group_object_put", aid=alice, path=str(source))["object_id"]
            put_s = time.monotonic() - start
            holder.tool("chat_send", aid=alice, peer=bob, object_id=id)
        with at_fetcher():
            start = time.monotonic()
            if size <= UNASKED_BYTES_MAX:
                wait_for_unasked_copy(fetcher, id)
            copy = fetcher.tool("group_object_get", aid=bob, object_id=id, hint_aid=alice)["path"]
        return rates(copy, source, start, put_s)


def their_round():
    with Reference() as near, joined(near.address) as far:
        figures = their_transfer(near, far, BULK_BYTES)
    return {**figures, "large_mb_per_s": figures["mb_per_s"]}


async def hold(folder, host="127.0.0.1", size=BULK_BYTES):
    async with a2al.Node(folder, listen=f"{host}:0") as node:
        me, source, start = await node.agent("holder"), make_file(folder, int(size)), time.monotonic()
        ref = await me.objects.put(source)
        print(node.address, me.aid, source, time.monotonic() - start, flush=True)
        async for asked in me.inbox:
            await asked.reply(file=ref)


async def fetch(folder, host, seed, holder, source, put_s, *, large=False):
    options = {"listen": f"{host}:0", "transport": UDPTransport(large_datagrams=large)}
    async with a2al.Node(Path(folder, str(large)), bootstrap=seed, **options) as node:
        await (me := await node.agent("fetcher")).notes.send(holder, "the file, please")
        ref, start = (await me.inbox.receive()).file, time.monotonic()
        return rates(await me.objects.get(ref), source, start, float(put_s))


async def fetch_both_ways(folder, *words):
    figures = await fetch(folder, "127.0.0.1", *words)
    large = await fetch(folder, "127.0.0.1", *words, large=True)
    return {**figures, "large_mb_per_s": large["mb_per_s"]}


if __name__ == "__main__":
    roles = {"serve": hold, "call": fetch_both_ways, "afar": fetch}
    backend, role, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(anyio.run(roles[role], folder, *arguments, backend=backend)))
