"""Our side: a serving process, and a calling process that prints one round's figures."""

import json
import os
import sys
import tempfile

import anyio

import a2al
from benchmarks.workload import BLOCK, BODY, BULK_BYTES, measure
from tests.lab.process import resident_mb


async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"64")]})
    await send({"type": "http.response.body", "body": BODY})


async def sink(stream):
    total = 0
    while total < BULK_BYTES:
        total += len(await stream.receive(2**20))
    await stream.send(b"!" if total == BULK_BYTES else b"?")


async def serve(folder):
    async with a2al.Node(folder, listen="127.0.0.1:0") as node:
        web, drain = await node.agent("web"), await node.agent("sink")
        await web.serve(app, lifespan=False)
        await drain.serve_streams(sink)
        for agent in (web, drain):
            await agent.access.allow(a2al.ANYONE)
        print(node.address, web.aid, drain.aid, os.getpid(), flush=True)
        await anyio.sleep_forever()


async def call(folder, seed, web, drain, server_pid):
    async with a2al.Node(folder, listen="127.0.0.1:0", bootstrap=seed) as node:
        me, web = await node.agent("caller"), a2al.AID(web)

        async def fetch():
            if (await me.fetch(web, "/")).content != BODY:
                raise RuntimeError("the answer is wrong")

        async def new_fetcher():
            return fetch

        async def push():
            async with await me.connect(drain) as stream:
                for _ in range(BULK_BYTES // len(BLOCK)):
                    await stream.send(BLOCK)
                if await stream.receive() != b"!":
                    raise RuntimeError("the sink did not get every byte")

        await fetch()
        idle_mb = max(resident_mb(), resident_mb(server_pid))
        print(json.dumps({**await measure(new_fetcher, push), "idle_mb": idle_mb}))


if __name__ == "__main__":
    backend, role, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        anyio.run({"serve": serve, "call": call}[role], folder, *arguments, backend=backend)
