"""What each system is asked to do, and how it is timed."""

import time
from functools import cache
from random import Random
from statistics import median

import anyio

BODY = b"x" * 64  # the answer to a GET
POSTED = b"p" * 64
LARGE_RESPONSE_BYTES = 10_000_000
BULK_BYTES = 256 * 2**20
BLOCK = b"S" * 2**20
CALLERS = 32
LOOP_S = 2.0
WARM_UP_S = 0.2


async def app(scope, receive, send):
    """The ASGI app of our node and of uvicorn. It echoes a POST, and answers a GET with a fixed body."""
    if scope["method"] == "POST":
        message = await receive()
        body = message["body"]
        while message.get("more_body"):
            message = await receive()
            body += message["body"]
    else:
        body = large_response() if scope["path"] == "/large" else BODY
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


@cache
def large_response():
    return Random(0).randbytes(LARGE_RESPONSE_BYTES)


def check(answer, expected):
    if answer != expected:
        raise RuntimeError("the answer is wrong")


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


async def measure_calls(calls):
    """Time the first call alone, and then all at once. Each has been made before, so nothing is dialled."""
    await calls[0]()
    await repeat(calls[:1], WARM_UP_S)
    p50_ms, _ = await repeat(calls[:1])
    await repeat(calls, WARM_UP_S)
    _, per_s = await repeat(calls)
    return {"p50_ms": p50_ms, "per_s": per_s}


async def measure(gets, push):
    """One round. Each of `gets` makes one GET, and `push` sends so many bytes to a sink."""
    return {**await measure_calls(gets), "mb_per_s": await mb_per_s(push)}


async def measure_afar(post, push, size):
    """One round on a slow link, from a node that has joined and has made no call."""
    await anyio.sleep(1)
    start = time.perf_counter()
    await post()
    first_ms = (time.perf_counter() - start) * 1e3
    warm_ms, _ = await repeat([post])
    return {"first_ms": first_ms, "warm_ms": warm_ms, "mb_per_s": await mb_per_s(push, size)}
