"""Raw streams."""

from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Self, final

import anyio

import a2al
from a2al import AID, NodeClosed
from a2al._base import arguments
from a2al.blocking._loop import Loop
from a2al.blocking._twin import Twin, mirror


@final
class PeerStream(Twin[a2al.PeerStream]):
    peer: AID

    send = mirror(a2al.PeerStream.send)
    send_eof = mirror(a2al.PeerStream.send_eof)

    def __init__(self, loop: Loop, inner: a2al.PeerStream) -> None:
        super().__init__(loop, inner)
        self._unread = b""  # what an interrupted `receive` had taken

    def receive(self, max_bytes: int = 65536) -> bytes:
        arguments.whole(max_bytes, "max_bytes", least=1)
        return self._loop.call(partial(self._receive, max_bytes), self._put_back)

    def close(self) -> None:
        """What was sent is still delivered, while the node stays open."""
        self.__exit__(None, None, None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        try:
            return self.receive()
        except anyio.EndOfStream:
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._unread = b""
        with suppress(NodeClosed):
            self._loop.call(lambda: self._inner.__aexit__(error_type, error, traceback))

    async def _receive(self, max_bytes: int) -> bytes:
        if not self._unread:
            return await self._inner.receive(max_bytes)
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        return data

    async def _put_back(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def _give_back(self) -> None:
        await self._inner.__aexit__(KeyboardInterrupt, KeyboardInterrupt(), None)
