"""Streams that carry one request and one answer, each sent whole."""

import anyio

from a2al._errors import PeerUnreachable
from a2al._net.channel import Channel
from a2al._net.pool import Pool
from a2al.core import cbor
from a2al.core.addresses import Address
from a2al.core.errors import Malformed

TIMEOUT_S = 30.0  # for a frame to arrive


async def ask(pool: Pool, channel: Channel, request: bytes, bytes_max: int, at: Address | None = None) -> bytes:
    """Send the request on a new stream, and return the whole answer. It must be safe to deliver twice."""
    try:
        channel.write(request)
        channel.finish()  # in the same frame, or a2ald never gives the stream's credit back
        channel.push()
        if not await pool.answered(channel, at):
            raise Unanswered(f"{channel.peer} did not answer.", channel.peer)
        answer = await _receive(channel, bytes_max + 1)
        if len(answer) > bytes_max:
            raise Malformed("the answer is too large")
        channel.close()
        return answer
    finally:
        channel.abort()  # unless it was closed


class Unanswered(PeerUnreachable):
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
