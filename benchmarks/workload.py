"""What both systems are asked to do, and how it is timed."""

import time
from statistics import median

import anyio

BODY = b"x" * 64
BULK_BYTES = 256 * 2**20
BLOCK = b"S" * 2**20
CALLERS = 32
LOOP_S = 2.0


async def repeat(steps):
    """Run each step in a loop of its own, all at once. Return the median in ms, and the steps a second."""
    samples, start = [], time.perf_counter()

    async def loop(step):
        while (began := time.perf_counter()) - start < LOOP_S:
            await step()
            samples.append(time.perf_counter() - began)

    async with anyio.create_task_group() as group:
        for step in steps:
            group.start_soon(loop, step)
    return median(samples) * 1e3, len(samples) / (time.perf_counter() - start)


async def measure(new_fetcher, push):
    """One round. `new_fetcher` gives a step that fetches once, and `push` sends the bulk to a sink."""
    await (fetch := await new_fetcher())()
    latency_ms, _ = await repeat([fetch])
    _, rate = await repeat([await new_fetcher() for _ in range(CALLERS)])
    start = time.perf_counter()
    await push()
    return {
        "fetch_ms": latency_ms,
        "fetches_per_s": rate,
        "mb_per_s": BULK_BYTES / 1e6 / (time.perf_counter() - start),
    }
