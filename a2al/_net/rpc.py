"""Helpers for streams that carry one request and one answer, each sent whole.

A frame is a CBOR map with its length in front, in four bytes.
"""

from a2al._net.pool import Pool
from a2al._net.stream import AsyncStream
from a2al.core import cbor
from a2al.core.addresses import Address
from a2al.core.errors import A2ALError, Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages.letters import frame

TIMEOUT_S = 30.0  # without progress, while a frame is awaited
FAILURES = (A2ALError, TimeoutError)  # what a request raises if the peer or the network fails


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
    with await pool.ask(local, peer, lambda stream: ask(stream, magic + frame(fields)), at) as stream:
        return cbor.Fields.decode(await read_answer(stream, bytes_max))


def ask(stream: AsyncStream, request: bytes) -> None:
    """Write a whole request, and end our direction of the stream."""
    stream.write(request)
    stream.finish()  # in the same frame, or a2ald never gives the stream's credit back


async def read_answer(stream: AsyncStream, bytes_max: int) -> bytes:
    """Read to the end of the stream, and close it."""
    data = await stream.receive_all(bytes_max + 1, TIMEOUT_S)
    if len(data) > bytes_max:
        raise Malformed("the answer is too large")
    stream.close()
    return data


async def read_frame(stream: AsyncStream, bytes_max: int) -> cbor.Fields:
    size = int.from_bytes(await stream.receive_all(4, TIMEOUT_S))
    if size > bytes_max:
        raise Malformed("the frame is too large")
    return cbor.Fields.decode(await stream.receive_all(size, TIMEOUT_S))


def answer(stream: AsyncStream, data: bytes) -> None:
    """Send a whole answer at once, and close the stream."""
    stream.write(data)
    stream.close()
    stream.push()
