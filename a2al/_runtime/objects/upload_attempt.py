"""Sealing an object block by block, and writing it to the stream on which a mailbox takes it."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial

from a2al._net.stream import AsyncStream
from a2al._runtime.objects.mailbox_client import read_status
from a2al._runtime.objects.store import BlobStore
from a2al.core.messages.mailbox_files import FileStatus
from a2al.core.objects.sealing import SealedFile

SILENCE_S = 5.0


class Unreadable(Exception):
    """The object's file has changed or has gone."""


async def send_pieces(
    stream: AsyncStream,
    blob_store: BlobStore,
    id: str,
    file: SealedFile,
    held: int,
    after_block: Callable[[int], Awaitable[None]],
) -> FileStatus:
    """Send all but the `held` bytes, and return the mailbox's last status. Raise one of `rpc.FAILURES`.

    The pieces follow each other with no wait for an answer. `after_block` is told how far they have got.
    """
    random = blob_store.agent_store.environment.random
    offset = file.plain_offset(held)
    async with AsyncExitStack() as stack:
        try:
            reader = await stack.enter_async_context(blob_store.reading(await blob_store.find(id)))
        except OSError as error:
            raise Unreadable(str(error)) from error
        while offset < file.size and not stream.raw.readable:  # an early status says why it takes no more
            try:
                sealed = await reader.read_as(offset, partial(file.seal, offset, random=random))
            except OSError as error:
                raise Unreadable(str(error)) from error
            if not sealed:
                raise Unreadable("It has become shorter.")
            await stream.drain(SILENCE_S)
            stream.write(sealed)
            held += len(sealed)
            offset = file.plain_offset(held)
            await after_block(held)
    stream.finish()
    return await read_status(stream, file.sealed_size)
