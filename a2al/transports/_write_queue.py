"""Writing to a byte stream without waiting."""

from contextlib import suppress

import anyio
from anyio.abc import ByteSendStream

from a2al._base.concurrency import Notifier

BROKEN = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream)
"""What a byte stream raises when it is over."""


class WriteQueue:
    """A queue in front of a byte stream, so that code which cannot wait can write to it.

    A task must `run` it. It has no limit of its own: `backlog` counts the bytes that the stream has not
    taken, and each user decides what to do when that is too many.
    """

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
        """Have `run` return once everything has been written."""
        self._is_finishing = True
        self._changed.notify()

    async def emptied(self) -> None:
        """Wait until the stream has taken everything."""
        while self.backlog:
            await self._changed.wait()

    async def run(self) -> None:
        """Write what is put, until the stream breaks or all is written after `finish`."""
        with suppress(*BROKEN):
            while self._pieces or not self._is_finishing:
                if self._pieces:
                    data = b"".join(self._pieces)
                    self._pieces = []
                    await self._stream.send(data)
                    self.backlog -= len(data)
                    self._changed.notify()
                else:
                    await self._changed.wait()
