"""Reading a sealed file from a stream in blocks of whole pieces, as a mailbox and its readers both do."""

import anyio

from a2al._base.errors import ConnectionLost
from a2al._net.stream import AsyncStream
from a2al.core.messages.mailbox_files import SEALED_PIECE_BYTES, whole_pieces

BLOCK_BYTES = 8 * SEALED_PIECE_BYTES
GATHER_S = 0.1  # after which whole pieces are given without waiting for a full block


class PieceReader:
    """Reads the last `count` bytes of a file, which begin with a piece."""

    def __init__(self, stream: AsyncStream, count: int, silence_s: float) -> None:
        self._stream = stream
        self._count = count
        self._silence_s = silence_s
        self._buffer = bytearray()

    async def read(self) -> bytes:
        """Return the next pieces, or none at the stream's end or the file's.

        A cut stream raises `ConnectionLost`, and a silent one `TimeoutError`, once no whole piece is left.
        """
        try:
            await self._gather()
        except (ConnectionLost, TimeoutError):
            if not self._whole_bytes:
                raise
        size = self._whole_bytes
        block = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        self._count -= size
        self._stream.raw.mark_handled(keeping=len(self._buffer))
        return block

    @property
    def _whole_bytes(self) -> int:
        return whole_pieces(len(self._buffer), self._count)

    async def _gather(self) -> None:
        stream = self._stream
        wanted = min(BLOCK_BYTES, self._count)
        timeout = stream.progress_timeout(self._silence_s)
        enough_at = anyio.current_time() + GATHER_S
        while len(self._buffer) < wanted and not (self._whole_bytes and anyio.current_time() >= enough_at):
            await stream.wait_readable_within(timeout)
            data = stream.read(wanted - len(self._buffer))
            if not data:
                return
            self._buffer += data
