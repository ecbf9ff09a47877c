"""Rooms. As a module, it is our process that makes them, or one that joins them and prints its figures."""

import base64
import json
import sys
import tempfile
import time

import anyio

import a2al
from a2al.core.identity.keys import SigningKey, is_signed
from benchmarks.chat import GAP_S, MESSAGES, percentiles
from benchmarks.chat.stored import median_ms
from benchmarks.rounds import BACKENDS, medians, our_round
from benchmarks.theirs import joined
from tests.support.reference import Reference

SIZES = (1_000, 10_000, 100_000)
TEXT = "x" * 100
LATENCY = "Append to readable at another member, p50, ms"
THEIR_APPENDS = 7
SIGNED_BYTES = 180  # of an entry with that text and one parent


def verifying_s(count):
    """How long that many entries' signatures take to check, and nothing else."""
    key, message = SigningKey.from_seed(bytes(32)), bytes(SIGNED_BYTES)
    signature, start = key.sign(message), time.perf_counter()
    if not all(is_signed(key.public, message, signature) for _ in range(10_000)):
        raise RuntimeError("a signature is wrong")
    return (time.perf_counter() - start) * count / 10_000


def their_latency_ms():
    """The other daemon is asked every 5 ms."""

    def wait_for(count):
        while far.tool("group_head", aid=bob, group_id=room["group_id"])["entry_count"] < count:
            time.sleep(0.005)

    with Reference() as near, joined(near.address) as far:
        alice, bob, delays = near.agent(), far.agent(), []
        room = near.tool("group_create", aid=alice, title="Bench")
        mine = {"aid": alice, "group_id": room["group_id"]}
        near.tool("group_invite", **mine, target_aid=bob)
        far.tool("group_join", aid=bob, link=room["link"])
        wait_for(count := near.tool("group_head", **mine)["entry_count"])
        for number in range(1, THEIR_APPENDS + 1):
            start = time.monotonic()
            near.tool("group_append", **mine, body=base64.b64encode(TEXT.encode()).decode())
            wait_for(count + number)
            delays.append(time.monotonic() - start)
        return percentiles(delays)["p50_ms"]


def report(count):
    theirs = their_latency_ms()
    columns = [medians([our_round(__name__, name) for _ in range(min(count, 3))]) for name in BACKENDS]
    print("| | asyncio | trio |\n|---|--:|--:|")
    for title in columns[0]:
        print(f"| {title} | {columns[0][title]:.2f} | {columns[1][title]:.2f} |")
    ratios = " | ".join(f"{column[LATENCY] / theirs:.4f}" for column in columns)
    print(f"| Append to readable, over a2ald's {theirs:,.0f} ms | {ratios} |")


async def make(folder):
    """Answer each note with an invitation to a room of the size that it gives."""

    async def fill(count):
        for _ in range(count):
            await room.append(TEXT)

    async with a2al.Node(folder, listen="127.0.0.1:0") as node:
        me = await node.agent("maker")
        print(node.address, me.aid, flush=True)
        room = None
        async for asked in me.inbox:
            if asked.text == "write":
                for _ in range(MESSAGES):
                    await room.append(str(time.monotonic()), kind="stamp")
                    await anyio.sleep(5 * GAP_S)
                continue
            room = await me.rooms.create()
            async with anyio.create_task_group() as group:
                for _ in range(50):
                    group.start_soon(fill, int(asked.text) // 50)
            await room.invite(asked.sender)


async def join(folder, seed, maker):
    async def tail():
        if len(await room.read(after=last_seq - 20, limit=20)) != 20:
            raise RuntimeError("the tail is short")

    figures = {}
    async with a2al.Node(folder, listen="127.0.0.1:0", bootstrap=seed) as node:
        me = await node.agent("joiner")
        for size in SIZES:
            await me.notes.send(maker, str(size))
            link, start = (await me.inbox.receive()).room_link, time.monotonic()
            room = await me.rooms.join(link)
            figures[f"Join a room of {size:,}, s"] = seconds = time.monotonic() - start
            figures[f"Join a room of {size:,}, over checking its signatures"] = seconds / verifying_s(size)
            if (last_seq := (await room.status()).last_seq) < size:
                raise RuntimeError("the room is not whole")
            figures[f"Append in a room of {size:,}, p50, ms"] = await median_ms(lambda: room.append(TEXT))  # noqa: B023
            figures[f"Read the last 20 of {size:,}, p50, ms"] = await median_ms(tail)
            if size == SIZES[0]:
                follower, delays = room.follow(kind="stamp"), []
                await me.notes.send(maker, "write")
                for _ in range(MESSAGES):
                    delays.append(-float((await anext(follower)).text) + time.monotonic())
                figures[LATENCY] = percentiles(delays)["p50_ms"]
    print(json.dumps(dict(sorted(figures.items(), key=lambda item: item[0][:9]))))


if __name__ == "__main__":
    backend, role, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        anyio.run({"serve": make, "call": join}[role], folder, *arguments, backend=backend)
