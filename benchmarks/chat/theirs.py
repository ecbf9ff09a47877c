"""a2ald's side: chat is sent by one daemon's REST API, and counts as received at the other's event."""

import asyncio
import json
import time
from contextlib import ExitStack

from benchmarks.chat import GAP_S, LOOP_S, MESSAGES, SENDERS, TEXT_BYTES, percentiles
from benchmarks.theirs import joined
from tests.support.reference import Reference


async def measure(near, far, senders, peer, cleanup):
    async def connect(daemon):
        reader, writer = await asyncio.open_connection("127.0.0.1", daemon.api_port)
        cleanup.callback(writer.close)
        return reader, writer

    async def new_sender(aid):
        async def send():
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            size = (await reader.readuntil(b"\r\n\r\n")).split(b"Content-Length:")[1].split(b"\r\n")[0]
            return json.loads(await reader.readexactly(int(size)))["status"] == "sent"

        reader, writer = await connect(near)
        head = (
            f"POST /agents/{aid}/chat/send HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        )
        body = json.dumps({"peer": peer, "text": "x" * TEXT_BYTES})
        return send

    async def received():
        await events.readuntil(b"event: chat.received")
        return time.monotonic()

    async def keep_sending(send):
        count = 0
        while time.monotonic() - start < LOOP_S:
            count += await send()
        return count

    events, asker = await connect(far)
    asker.write(f"GET /agents/{peer}/events?types=chat.received HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
    await events.readuntil(b"retry:")
    send, delays = await new_sender(senders[0]), []
    for _ in range(MESSAGES):
        start = time.monotonic()
        end, _ = await asyncio.gather(received(), send())
        delays.append(end - start)
        await asyncio.sleep(GAP_S)
    asker.close()
    sends, start = [await new_sender(aid) for aid in senders], time.monotonic()
    count = sum(await asyncio.gather(*map(keep_sending, sends)))
    return {**percentiles(delays), "per_s": count / (time.monotonic() - start)}


async def _measure_and_close(*arguments):
    with ExitStack() as cleanup:
        return await measure(*arguments, cleanup)


def one_round():
    with Reference() as near, joined(near.address) as far:
        peer, senders = far.agent(), [near.agent() for _ in range(SENDERS)]
        for aid in senders:
            near.rest("POST", f"/agents/{aid}/chat/request", peer=peer)
            far.rest("POST", f"/agents/{peer}/chat/accept", peer=aid)
        return asyncio.run(_measure_and_close(near, far, senders, peer))
