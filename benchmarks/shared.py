"""What a call and a note cost in each process of a shared node, and how long a takeover takes.

The peer is a plain node in a process of its own. So is the owner, where the measured process is not it.
"""

import json
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from statistics import median

import anyio

import a2al
from benchmarks.rounds import BACKENDS, figures_of, medians, serving

MODULE = "benchmarks.shared"
ROLES = {"alone": "Not shared", "owner": "The owner", "other": "Another process"}
ROWS = {
    "call_ms": ("Warm POST, p50, ms", 2),
    "calls_per_s": ("POSTs a second, 32 callers", 0),
    "served_ms": ("Warm POST that it serves, p50, ms", 2),
    "mb_per_s": ("One response, MB/s", 0),
    "note_ms": ("Note, send to delivered, p50, ms", 2),
    "notes_per_s": ("Notes a second, 32 senders", 0),
}
CALLERS = 32
PIECE = bytes(2**18)
PIECES = 400


async def app(scope, receive, send):
    """Answer at once, or with many bytes, or with how long it takes to call the caller."""
    body = b"{}"
    await receive()
    await send({"type": "http.response.start", "status": 200})
    if scope["path"] == "/large":
        for _ in range(PIECES):
            await send({"type": "http.response.body", "body": PIECE, "more_body": True})
    elif scope["path"] == "/call-back":
        body = b"%f" % await p50_ms(partial(post, scope["state"]["me"], a2al.caller(scope)), 1000)
    await send({"type": "http.response.body", "body": body})


async def post(me, peer):
    await me.fetch(peer, "/", json={"question": "?"})


async def note(me, peer):
    await (await me.notes.send(peer, "hello")).wait()


async def p50_ms(act, count):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        await act()
        times.append(time.perf_counter() - start)
    return 1000 * median(times[count // 5 :])


async def per_s(act, count):
    start = time.perf_counter()
    async with anyio.create_task_group() as group:
        for _ in range(CALLERS):
            group.start_soon(p50_ms, act, count // CALLERS)
    return count / (time.perf_counter() - start)


async def mb_per_s(me, peer):
    start = time.perf_counter()
    async with me.http_client() as client, client.stream("GET", f"a2al://{peer}/large") as response:
        size = sum([len(piece) async for piece in response.aiter_raw()])
    return size / 1e6 / (time.perf_counter() - start)


async def open_agent(node):
    me = await node.agent("me")
    await me.access.allow(a2al.ANYONE)
    await me.serve(app, lifespan=False, state={"me": me})
    return me


async def be_peer(folder):
    async with a2al.Node(folder, listen="127.0.0.1:0") as node:
        print(node.address, (await open_agent(node)).aid, flush=True)
        await anyio.sleep_forever()


async def be_owner(folder, seed):
    async with a2al.Node(folder, listen="127.0.0.1:0", bootstrap=seed, shared=True):
        print("ready", flush=True)
        await anyio.sleep_forever()


async def measure(folder, seed, peer, role):
    async with a2al.Node(folder, listen="127.0.0.1:0", bootstrap=seed, shared=role != "alone") as node:
        me = await open_agent(node)
        figures = {
            "call_ms": await p50_ms(partial(post, me, peer), 1000),
            "calls_per_s": await per_s(partial(post, me, peer), 3200),
            "served_ms": float((await me.fetch(peer, "/call-back")).text),
            "mb_per_s": await mb_per_s(me, peer),
            "note_ms": await p50_ms(partial(note, me, peer), 300),
            "notes_per_s": await per_s(partial(note, me, peer), 1280),
        }
    print(json.dumps(figures))


def one_round(backend, role):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        _, (seed, peer) = stack.enter_context(serving(MODULE, backend, "be_peer", f"{folder}/peer"))
        if role == "other":
            stack.enter_context(serving(MODULE, backend, "be_owner", f"{folder}/node", seed))
        return figures_of(MODULE, backend, "measure", f"{folder}/node", seed, peer, role)


async def takeover_s():
    """Kill the owner. Time this process's next `send`, and the next call that a connected peer makes."""
    with tempfile.TemporaryDirectory() as folder:
        async with a2al.Node(listen="127.0.0.1:0") as far:
            caller = await far.agent("caller")
            with serving(MODULE, "asyncio", "be_owner", folder, far.address) as (owner, _):
                async with a2al.Node(folder, shared=True) as node:
                    me = await open_agent(node)
                    await caller.fetch(me.aid, "/")
                    start = time.perf_counter()
                    owner.kill()
                    await me.notes.send(me.aid)
                    sent_s = time.perf_counter() - start
                    await caller.fetch(me.aid, "/")
                    return {"sent": sent_s, "called": time.perf_counter() - start}


def report(count):
    for backend in BACKENDS:
        rounds = [[one_round(backend, role) for role in ROLES] for _ in range(count)]
        columns = [medians(column) for column in zip(*rounds, strict=True)]
        print(f"| On {backend} | {' | '.join(ROLES.values())} |\n|---|--:|--:|--:|")
        for key, (title, digits) in ROWS.items():
            print(f"| {title} | {' | '.join(f'{column[key]:,.{digits}f}' for column in columns)} |")
        print(flush=True)
    takeovers = [anyio.run(takeover_s) for _ in range(3 * count)]
    for key, title in {"sent": "a send returns", "called": "a peer's call is answered"}.items():
        times = [one[key] for one in takeovers]
        print(f"After the owner is killed, {title} in {median(times):.2f} s, and at most {max(times):.2f} s.")


if __name__ == "__main__":
    backend, function, *arguments = sys.argv[1:]
    functions = {"be_peer": be_peer, "be_owner": be_owner, "measure": measure}
    anyio.run(functions[function], *arguments, backend=backend)
