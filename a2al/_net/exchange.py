"""Streams that carry one request and one answer, each sent whole."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import anyio

from a2al._errors import PeerUnreachable
from a2al._net.channel import Channel
from a2al._net.pool import Pool
from a2al.core import cbor
from a2al.core.addresses import Address
from a2al.core.errors import A2ALError, Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages.letters import frame

T = TypeVar("T")

TIMEOUT_S = 30.0  # for a frame to arrive
ATTEMPTS = 3
FAILURES = (A2ALError, TimeoutError)


async def request(
    pool: Pool,
    local: AID,
    peer: AID,
    magic: bytes,
    fields: dict[int, object],
    bytes_max: int,
    at: Address | None,
) -> cbor.Fields:
    """Send a frame to a node at a known address, and return the map that it answers with."""

    async def send(channel: Channel) -> bytes:
        return await ask(pool, channel, magic + frame(fields), bytes_max, at)

    return cbor.Fields.decode(await on_new_stream(pool, local, peer, send, at))


async def on_new_stream(
    pool: Pool, local: AID, peer: AID, use: Callable[[Channel], Awaitable[T]], at: Address | None = None
) -> T:
    """Use a stream, and another if its connection proves to be dead, as after the peer's restart."""
    for _ in range(ATTEMPTS):
        channel = await pool.open(local, peer, at)
        try:
            with suppress(_Unanswered):
                return await use(channel)
        finally:
            channel.abort()  # unless it was closed
    raise PeerUnreachable(f"{peer} took {ATTEMPTS} streams and answered on none.", peer)


async def ask(
    pool: Pool, channel: Channel, request: bytes, bytes_max: int, at: Address | None = None
) -> bytes:
    """Send the request on a new stream, and return the whole answer. It must be safe to deliver twice."""
    channel.write(request)
    channel.finish()  # in the same frame, or a2ald never gives the stream's credit back
    channel.push()
    await wait_for_answer(pool, channel, at)
    answer = await _receive(channel, bytes_max + 1)
    if len(answer) > bytes_max:
        raise Malformed("the answer is too large")
    channel.close()
    return answer


async def wait_for_answer(pool: Pool, channel: Channel, at: Address | None = None) -> None:
    """Inside `on_new_stream`: wait for the peer's first word, or have it try another stream."""
    if not await pool.answered(channel, at):
        raise _Unanswered


class _Unanswered(Exception):
    """The connection was of no use, and the pool has another or will dial one."""


async def read_frame(channel: Channel, bytes_max: int) -> cbor.Fields:
    if (size := int.from_bytes(await _receive(channel, 4))) > bytes_max:
        raise Malformed("the frame is too large")
    return cbor.Fields.decode(await _receive(channel, size))


def answer(channel: Channel, data: bytes) -> None:
    channel.write(data)
    channel.close()
    channel.push()


async def _receive(channel: Channel, size: int) -> bytes:
    """That many bytes, or fewer if the stream ends."""
    pieces, deadline = [], None
    while size:
        if not channel.stream.readable:
            deadline = deadline or anyio.current_time() + TIMEOUT_S
            with anyio.fail_after(deadline - anyio.current_time()):
                await channel.wait_readable()
        if not (piece := await channel.receive(size)):
            break
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)
