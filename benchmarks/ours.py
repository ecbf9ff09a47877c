"""Our side: a serving process, and a calling process that prints one round's figures."""

import json
import sys
import tempfile
import time
from functools import partial

import anyio

import a2al
from a2al.transports import UDPTransport
from benchmarks.workload import (
    BODY,
    CALLERS,
    POSTED,
    app,
    blocks,
    check,
    large_response,
    mb_per_s,
    measure,
    measure_afar,
    measure_calls,
)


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
        await post(drain, web.aid)  # so that it is as warm as a daemon that has been running
        large_response()  # so that making it is not timed
        print(node.address, web.aid, drain.aid, flush=True)
        await anyio.sleep_forever()


async def get(me, web):
    check((await me.fetch(web, "/")).content, BODY)


async def post(me, web):
    check((await me.fetch(web, "/", method="POST", content=POSTED)).content, POSTED)


async def push(me, drain, size):
    async with await me.connect(drain) as stream:
        for block in blocks(size):
            await stream.send(block)
        if await stream.receive() != b"!":
            raise RuntimeError("the sink did not get every byte")


async def call(folder, seed, web, drain):
    small = UDPTransport(large_datagrams=False)
    async with a2al.Node(folder, listen="127.0.0.1:0", bootstrap=seed, transport=small) as node:
        me = await node.agent("caller")
        figures = await measure([partial(get, me, a2al.AID(web))] * CALLERS, partial(push, me, drain))
    async with a2al.Node(folder, listen="127.0.0.1:0", bootstrap=seed) as node:
        figures["large_mb_per_s"] = await mb_per_s(partial(push, await node.agent("caller"), drain))
    print(json.dumps(figures))


async def call_with_posts(folder, seed, web):
    async with a2al.Node(folder, listen="127.0.0.1:0", bootstrap=seed) as node:
        me = await node.agent("caller")
        print(json.dumps(await measure_calls([partial(post, me, a2al.AID(web))] * CALLERS)))


async def call_with_posts_by_client(folder, seed, web):
    async def post_by_client():
        check((await client.post(url, content=POSTED)).content, POSTED)

    url = f"a2al://{web}/"
    async with a2al.Node(folder, listen="127.0.0.1:0", bootstrap=seed) as node:
        async with (await node.agent("caller")).http_client() as client:
            print(json.dumps(await measure_calls([post_by_client] * CALLERS)))


async def get_large_afar(folder, host, seed, web):
    async with a2al.Node(folder, listen=f"{host}:0", bootstrap=seed) as node:
        me = await node.agent("caller")
        await post(me, web)
        start = time.perf_counter()
        response = await me.fetch(web, "/large", max_bytes=None, timeout=None)
        seconds = time.perf_counter() - start
        check(response.content, large_response())
        print(json.dumps({"seconds": seconds}))


async def call_afar(folder, host, size, seed, web, drain):
    async with a2al.Node(folder, listen=f"{host}:0", bootstrap=seed) as node:
        me, neighbour = await node.agent("caller"), await node.agent("neighbour")
        await neighbour.serve(app, lifespan=False)
        await neighbour.access.allow(me.aid)
        await post(me, neighbour.aid)  # what a process pays once is measured apart
        steps = partial(post, me, a2al.AID(web)), partial(push, me, drain)
        print(json.dumps(await measure_afar(*steps, int(size))))


if __name__ == "__main__":
    roles = {
        "serve": serve,
        "call": call,
        "post": call_with_posts,
        "post-by-client": call_with_posts_by_client,
        "afar": call_afar,
        "large-afar": get_large_afar,
    }
    backend, role, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(roles[role], folder, *arguments, backend=backend)
