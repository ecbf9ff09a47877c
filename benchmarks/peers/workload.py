"""What every system is asked to do on one stream, and how it is timed. Standard library only.

The caller names the size of the bulk, has messages echoed, and then sends the bulk. A stream is two
functions: `send(data)` writes all of it, and `receive(limit)` gives from one to `limit` bytes.
"""

import json
import time
from statistics import median

MESSAGE_BYTES = 64
LOOP_S = 2.0
READ_BYTES = 2**20
BULK_FOLLOWS = b"B" * MESSAGE_BYTES


async def some(receive, limit):
    if not (data := await receive(limit)):
        raise EOFError("the stream ended early")
    return data


async def message(receive):
    data = b""
    while len(data) < MESSAGE_BYTES:
        data += await some(receive, MESSAGE_BYTES - len(data))
    return data


def number(value):
    return value.to_bytes(MESSAGE_BYTES, "big")


async def answer(send, receive):
    """The serving side."""
    bulk_bytes, total = int.from_bytes(await message(receive), "big"), 0
    while True:
        await send(data := await message(receive))
        if data == BULK_FOLLOWS:
            break
    while total < bulk_bytes:
        total += len(await some(receive, READ_BYTES))
    await send(number(total))


async def measure(send, receive, *, bulk_mib, write_bytes):
    """The calling side, which prints one round's figures."""

    async def echo(data):
        await send(data)
        if await message(receive) != data:
            raise RuntimeError("the echo is wrong")

    bulk_bytes, block, samples = bulk_mib * 2**20, b"S" * write_bytes, []
    await send(number(bulk_bytes))
    await echo(number(0))
    start = time.perf_counter()
    while (began := time.perf_counter()) - start < LOOP_S:
        await echo(number(len(samples) + 1))
        samples.append(time.perf_counter() - began)

    await echo(BULK_FOLLOWS)
    start = time.perf_counter()
    for sent in range(0, bulk_bytes, write_bytes):
        await send(block[: bulk_bytes - sent])
    if await message(receive) != number(bulk_bytes):
        raise RuntimeError("the receiver did not get every byte")
    mb_per_s = bulk_bytes / 1e6 / (time.perf_counter() - start)
    print(json.dumps({"echo_ms": median(samples) * 1e3, "mb_per_s": mb_per_s, "bulk_mib": bulk_mib}))
