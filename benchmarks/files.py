"""One object, from asking for it until the fetcher has it verified. As a module, it is an end of ours."""

import json
import sys
import tempfile
import time
from pathlib import Path
from random import Random

import anyio

import a2al
from a2al.transports import UDPTransport
from benchmarks.theirs import joined
from benchmarks.workload import BULK_BYTES
from tests.support.reference import Reference


def make_file(folder):
    (path := Path(folder, "bulk")).write_bytes(Random(0).randbytes(2**20) * (BULK_BYTES // 2**20))
    return path


def rate(path, start, put_s):
    if Path(path).stat().st_size != BULK_BYTES:
        raise RuntimeError("the fetcher has no whole copy")
    seconds = time.monotonic() - start
    return BULK_BYTES / 1e6 / seconds, BULK_BYTES / 1e6 / (seconds + put_s)


def their_round():
    with Reference() as near, joined(near.address) as far, tempfile.TemporaryDirectory() as folder:
        alice, bob, source = near.agent(), far.agent(), make_file(folder)
        near.tool("chat_request", aid=alice, peer=bob)
        far.tool("chat_accept", aid=bob, peer=alice)
        start = time.monotonic()
        id = near.tool("group_object_put", aid=alice, path=str(source))["object_id"]
        put_s = time.monotonic() - start
        near.tool("chat_send", aid=alice, peer=bob, object_id=id)
        start = time.monotonic()
        path = far.tool("group_object_get", aid=bob, object_id=id, hint_aid=alice)["path"]
        alone, with_put = rate(path, start, put_s)
        return {"mb_per_s": alone, "with_put_mb_per_s": with_put, "large_mb_per_s": alone}


async def hold(folder):
    async with a2al.Node(folder, listen="127.0.0.1:0") as node:
        me, source, start = await node.agent("holder"), make_file(folder), time.monotonic()
        ref = await me.objects.put(source)
        print(node.address, me.aid, time.monotonic() - start, flush=True)
        async for asked in me.inbox:
            await asked.reply(file=ref)


async def fetch(folder, seed, holder, put_s):
    async def once(*, large):
        options = {"listen": "127.0.0.1:0", "transport": UDPTransport(large_datagrams=large)}
        async with a2al.Node(Path(folder, str(large)), bootstrap=seed, **options) as node:
            await (me := await node.agent("fetcher")).notes.send(holder, "the file, please")
            ref, start = (await me.inbox.receive()).file, time.monotonic()
            return rate(await me.objects.get(ref), start, float(put_s))

    (alone, with_put), (large, _) = await once(large=False), await once(large=True)
    print(json.dumps({"mb_per_s": alone, "with_put_mb_per_s": with_put, "large_mb_per_s": large}))


if __name__ == "__main__":
    backend, role, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        anyio.run({"serve": hold, "call": fetch}[role], folder, *arguments, backend=backend)
