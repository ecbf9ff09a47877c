"""Nodes, apps and waits that many tests begin with."""

import inspect
import json
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import anyio

import a2al


def local_node(data_dir=None, *, listen="127.0.0.1:0", **options):
    return a2al.Node(data_dir, listen=listen, **options)


async def until(condition, timeout=30):
    """Wait for something that gives no signal, and return its value."""
    with anyio.fail_after(timeout):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await anyio.sleep(0.02)


async def mirror(scope, receive, send):
    """An ASGI app that answers with the request, and who made it."""
    if scope["type"] != "http":
        return
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    answer = {
        "caller": str(a2al.caller(scope)),
        "method": scope["method"],
        "path": scope["path"],
        "query": scope["query_string"].decode(),
        "headers": {name.decode(): value.decode() for name, value in scope["headers"]},
        "body": body.decode(),
    }
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": json.dumps(answer).encode()})


async def sink(scope, receive, send):
    """An ASGI app that answers with the size of the request's body."""
    if scope["type"] != "http":
        return
    size, more = 0, True
    while more:
        message = await receive()
        size, more = size + len(message.get("body", b"")), message.get("more_body")
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": str(size).encode()})


async def echo(stream):
    async for data in stream:
        await stream.send(data)


async def read_all(stream):
    return b"".join([data async for data in stream])


async def echoed_by(port, data):
    """What comes back from a local TCP port that is sent `data`."""

    async def send():
        await tcp.send(data)
        await tcp.send_eof()

    async with await anyio.connect_tcp("127.0.0.1", port) as tcp, anyio.create_task_group() as group:
        group.start_soon(send)
        with anyio.fail_after(60):
            return await read_all(tcp)


async def open_agent(node, name="bob", app=mirror, **options):
    agent = await node.agent(name, **options)
    await agent.access.allow(a2al.ANYONE)
    if app:
        await agent.serve(app)
    return agent


@asynccontextmanager
async def pair(network=None, app=mirror):
    """A caller and an open agent on two nodes: on the in-memory network if given, and else on UDP."""
    async with (
        network.node() if network else local_node() as far,
        network.node() if network else local_node(bootstrap=far.address) as near,
    ):
        bob = await open_agent(far, app=app)
        yield await near.agent("alice"), bob


@asynccontextmanager
async def nodes(network, count):
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(network.node()) for _ in range(count)]


@asynccontextmanager
async def elsewhere(network, data_dir=None, **options):
    """A node in a task of its own, so that it can end before nodes that were opened after it.

    Yields the node and an async function that closes it.
    """
    closing, closed = anyio.Event(), anyio.Event()

    async def live(task_status):
        async with network.node(data_dir, **options) as node:
            task_status.started(node)
            await closing.wait()
        closed.set()

    async def close():
        closing.set()
        await closed.wait()

    async with anyio.create_task_group() as group:
        yield await group.start(live), close
        closing.set()


@asynccontextmanager
async def served_process(backend, data_dir, port=0, *seeds):
    """Run `tests.support.procs.server`, yield the process, its address and its AID, and then kill it."""
    command = [sys.executable, "-m", "tests.support.procs.server", backend, str(data_dir), str(port), *seeds]
    async with await anyio.open_process(command, stderr=None) as process:
        try:
            line = b""
            while not line.endswith(b"\n"):
                line += await process.stdout.receive()
            yield process, *line.decode().split()
        finally:
            process.kill()


@asynccontextmanager
async def tcp_service(handler):
    """Yield the port of a TCP server on loopback."""

    async def handle(stream):
        async with stream:
            try:
                await handler(stream)
            except (anyio.BrokenResourceError, anyio.EndOfStream):
                return

    async with (
        await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
        anyio.create_task_group() as group,
    ):
        group.start_soon(listener.serve, handle)
        yield listener.extra(anyio.abc.SocketAttribute.local_port)
        group.cancel_scope.cancel()
