"""What both systems are asked to do, and how it is timed."""

import time
from statistics import median

import anyio

BODY = b"x" * 64
BULK_BYTES = 256 * 2**20
BLOCK = b"S" * 2**20
CALLERS = 32
LOOP_S = 2.0


def blocks(size):
    """The bulk, whose first 16 bytes give its size."""
    return [b"S%15d" % size + BLOCK[16:], *[BLOCK] * (size // len(BLOCK) - 1)]


async def repeat(steps, seconds=LOOP_S):
    """Run each step in a loop of its own, all at once. Return the median in ms, and the steps a second."""
    samples, start = [], time.perf_counter()

    async def loop(step):
        while (began := time.perf_counter()) - start < seconds:
            await step()
            samples.append(time.perf_counter() - began)

    async with anyio.create_task_group() as group:
        for step in steps:
            group.start_soon(loop, step)
    return median(samples) * 1e3, len(samples) / (time.perf_counter() - start)


async def mb_per_s(push, size=BULK_BYTES):
    start = time.perf_counter()
    await push(size)
    return size / 1e6 / (time.perf_counter() - start)


async def measure(new_fetcher, push):
    """One round. `new_fetcher` gives a step that fetches once, and `push` sends so many bytes to a sink."""
    await (fetch := await new_fetcher())()
    latency_ms, _ = await repeat([fetch])
    _, rate = await repeat([await new_fetcher() for _ in range(CALLERS)])
    return {"fetch_ms": latency_ms, "fetches_per_s": rate, "mb_per_s": await mb_per_s(push)}


async def measure_afar(fetch, push, size):
    """One round on a slow link, from a node that has joined and has made no call."""
    await anyio.sleep(1)
    start = time.perf_counter()
    await fetch()
    first_ms = (time.perf_counter() - start) * 1e3
    warm_ms, _ = await repeat([fetch])
    return {"first_ms": first_ms, "warm_ms": warm_ms, "mb_per_s": await mb_per_s(push, size)}
