"""Rooms: a process that makes them, and one that joins them and prints one round's figures."""

import json
import sys
import tempfile
import time

import anyio

import a2al
from benchmarks.chat import GAP_S, MESSAGES, percentiles
from benchmarks.chat.stored import median_ms

SIZES = (1_000, 10_000, 100_000)
TEXT = "x" * 100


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
            figures[f"Join a room of {size:,}, s"] = time.monotonic() - start
            if (last_seq := (await room.status()).last_seq) < size:
                raise RuntimeError("the room is not whole")
            figures[f"Append in a room of {size:,}, p50, ms"] = await median_ms(lambda: room.append(TEXT))  # noqa: B023
            figures[f"Read the last 20 of {size:,}, p50, ms"] = await median_ms(tail)
            if size == SIZES[0]:
                follower, delays = room.follow(kind="stamp"), []
                await me.notes.send(maker, "write")
                for _ in range(MESSAGES):
                    delays.append(-float((await anext(follower)).text) + time.monotonic())
                figures["Append to readable at another member, p50, ms"] = percentiles(delays)["p50_ms"]
    print(json.dumps(dict(sorted(figures.items(), key=lambda item: item[0][:9]))))


if __name__ == "__main__":
    backend, role, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        anyio.run({"serve": make, "call": join}[role], folder, *arguments, backend=backend)
