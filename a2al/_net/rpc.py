"""Streams that carry one request and one answer, each sent whole."""

from a2al._net.pool import Pool
from a2al._net.stream import AsyncStream
from a2al.core import cbor
from a2al.core.addresses import Address
from a2al.core.errors import A2ALError, Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages.letters import frame

TIMEOUT_S = 30.0  # without progress, while a frame is awaited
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
    with await pool.ask(local, peer, lambda channel: ask(channel, magic + frame(fields)), at) as channel:
        return cbor.Fields.decode(await read_answer(channel, bytes_max))


def ask(channel: AsyncStream, request: bytes) -> None:
    channel.write(request)
    channel.finish()  # in the same frame, or a2ald never gives the stream's credit back


async def read_answer(channel: AsyncStream, bytes_max: int) -> bytes:
    if len(data := await channel.receive_all(bytes_max + 1, TIMEOUT_S)) > bytes_max:
        raise Malformed("the answer is too large")
    channel.close()
    return data


async def read_frame(channel: AsyncStream, bytes_max: int) -> cbor.Fields:
    if (size := int.from_bytes(await channel.receive_all(4, TIMEOUT_S))) > bytes_max:
        raise Malformed("the frame is too large")
    return cbor.Fields.decode(await channel.receive_all(size, TIMEOUT_S))


def answer(channel: AsyncStream, data: bytes) -> None:
    channel.write(data)
    channel.close()
    channel.push()
