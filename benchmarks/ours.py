"""Our side: a serving process, and a calling process that prints one round's figures."""

import json
import sys
import tempfile
from functools import partial

import anyio

import a2al
from a2al.transports import UDPTransport
from benchmarks.workload import BODY, blocks, mb_per_s, measure, measure_afar


async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"64")]})
    await send({"type": "http.response.body", "body": BODY})


async def sink(stream):
    first = await stream.receive()
    left = int(first[1:16]) - len(first)
    while left > 0:
        left -= len(await stream.receive(2**20))
    await stream.send(b"?" if left else b"!")


async def serve(folder, host="127.0.0.1"):
    async with a2al.Node(folder, listen=f"{host}:0") as node:
        web, drain = await node.agent("web"), await node.agent("sink")
        await web.serve(app, lifespan=False)
        await drain.serve_streams(sink)
        for agent in (web, drain):
            await agent.access.allow(a2al.ANYONE)
        await fetch(drain, web.aid)  # so that it is as warm as a daemon that has been running
        print(node.address, web.aid, drain.aid, flush=True)
        await anyio.sleep_forever()


async def fetch(me, web):
    if (await me.fetch(web, "/")).content != BODY:
        raise RuntimeError("the answer is wrong")


async def push(me, drain, size):
    async with await me.connect(drain) as stream:
        for block in blocks(size):
            await stream.send(block)
        if await stream.receive() != b"!":
            raise RuntimeError("the sink did not get every byte")


async def call(folder, seed, web, drain):
    async def new_fetcher():
        return partial(fetch, me, a2al.AID(web))

    small = UDPTransport(large_datagrams=False)
    async with a2al.Node(folder, listen="127.0.0.1:0", bootstrap=seed, transport=small) as node:
        me = await node.agent("caller")
        figures = await measure(new_fetcher, partial(push, me, drain))
    async with a2al.Node(folder, listen="127.0.0.1:0", bootstrap=seed) as node:
        figures["large_mb_per_s"] = await mb_per_s(partial(push, await node.agent("caller"), drain))
    print(json.dumps(figures))


async def call_afar(folder, host, size, seed, web, drain):
    async with a2al.Node(folder, listen=f"{host}:0", bootstrap=seed) as node:
        me, neighbour = await node.agent("caller"), await node.agent("neighbour")
        await neighbour.serve(app, lifespan=False)
        await neighbour.access.allow(me.aid)
        await fetch(me, neighbour.aid)  # what a process pays once is measured apart
        steps = partial(fetch, me, a2al.AID(web)), partial(push, me, drain)
        print(json.dumps(await measure_afar(*steps, int(size))))


if __name__ == "__main__":
    backend, role, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(
            {"serve": serve, "call": call, "afar": call_afar}[role], folder, *arguments, backend=backend
        )
