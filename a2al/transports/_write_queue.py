"""Writing to a byte stream without waiting."""

from contextlib import suppress

import anyio
from anyio.abc import ByteSendStream

from a2al._base.concurrency import Notifier

BROKEN = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream)
"""What a byte stream raises when it is over."""


class WriteQueue:
    """A queue in front of a stream. `backlog` counts the bytes that the stream has not taken."""

    def __init__(self, stream: ByteSendStream) -> None:
        self.backlog = 0
        self._stream = stream
        self._pieces: list[bytes] = []
        self._changed = Notifier()
        self._is_finishing = False

    def put(self, data: bytes) -> None:
        self._pieces.append(data)
        self.backlog += len(data)
        self._changed.notify()

    def finish(self) -> None:
        self._is_finishing = True
        self._changed.notify()

    async def emptied(self) -> None:
        while self.backlog:
            await self._changed.wait()

    async def pour(self) -> None:
        """Return when the stream breaks, or when all is written after `finish`."""
        with suppress(*BROKEN):
            while self._pieces or not self._is_finishing:
                if self._pieces:
                    data, self._pieces = b"".join(self._pieces), []
                    await self._stream.send(data)
                    self.backlog -= len(data)
                    self._changed.notify()
                else:
                    await self._changed.wait()
