"""What a send and a take cost as the store fills, and what one commit costs on this disk."""

import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import anyio

import a2al
from benchmarks.chat import GAP_S, TEXT_BYTES

SIZES = (1_000, 100_000)
SAMPLES = 300
TEXT = "x" * TEXT_BYTES


async def median_ms(step):
    samples = []
    for _ in range(SAMPLES):
        start = time.perf_counter()
        await step()
        samples.append(time.perf_counter() - start)
        await anyio.sleep(GAP_S)
    return median(samples) * 1e3


async def costs(size):
    """With that many messages unread in one agent's inbox, and as many waiting in another's outbox."""

    async def fill(count):
        for _ in range(count):
            await alice.notes.send(absent, TEXT)
            last = await alice.chat(bob.aid).send(TEXT)
        await last.wait()

    async def take():
        await (await bob.inbox.receive()).done()

    with tempfile.TemporaryDirectory() as folder:
        async with a2al.Node(folder, listen="127.0.0.1:0") as node:
            alice, bob = await node.agent("alice"), await node.agent("bob")
            absent = a2al.Identity.generate().aid
            await bob.contacts.add(await alice.contacts.invite())
            async with anyio.create_task_group() as group:
                for _ in range(100):
                    group.start_soon(fill, size // 100)
            figures = {
                "Send to the absent peer": await median_ms(lambda: alice.notes.send(absent, TEXT)),
                "Send to the full inbox": await median_ms(lambda: alice.chat(bob.aid).send(TEXT)),
                "Take and finish": await median_ms(take),
            }
            await node.remove_agent("alice")
    return figures


async def commit_ms():
    async def commit():
        db.execute("INSERT INTO rows VALUES (?)", [TEXT])

    with (
        tempfile.TemporaryDirectory() as folder,
        closing(sqlite3.connect(Path(folder, "probe.db"), isolation_level=None)) as db,
    ):
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE rows (text)")
        return await median_ms(commit)
