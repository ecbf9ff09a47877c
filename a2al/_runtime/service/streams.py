"""Raw streams as users see them."""

from types import TracebackType
from typing import final

import anyio
import anyio.lowlevel
from anyio.abc import ByteStream

from a2al._base.arguments import as_bytes, whole
from a2al._base.errors import ConnectionLost
from a2al._base.forks import Origin
from a2al._net.stream import AsyncStream
from a2al.core.identity.aid import AID


@final
class PeerStream(ByteStream):
    """An anyio byte stream to a verified peer.

    `EndOfStream` means that the peer finished and every byte has come; a cut stream raises `ConnectionLost`.
    Leaving `async with` by an exception cuts the stream, so the peer cannot take a part for the whole.
    """

    def __init__(self, channel: AsyncStream) -> None:
        self._channel = channel
        channel.flush()  # the admission, which tells a caller to wait even if the handler blocks
        self._closed = False
        self._origin = Origin()
        self._receiving = anyio.ResourceGuard("reading from")
        self._sending = anyio.ResourceGuard("writing to")

    @property
    def peer(self) -> AID:
        """Who is at the other end, as its certificate proved."""
        return self._channel.peer

    async def receive(self, max_bytes: int = 65536) -> bytes:
        """Some bytes, as soon as there are any. Raise `anyio.EndOfStream` once the peer has sent its last."""
        whole(max_bytes, "max_bytes", least=1)
        self._origin.check()
        with self._receiving:
            if self._channel.stream.readable:
                await anyio.lowlevel.checkpoint()
            await self._channel.wait_readable()
            self._check_open()
            if data := await self._channel.receive(max_bytes):
                self._channel.stream.settle()
                return data
        raise anyio.EndOfStream

    async def send(self, item: bytes) -> None:
        """Wait while the peer is behind. If cancelled in that wait, the bytes are still sent."""
        item = as_bytes(item, "item")
        self._origin.check()
        with self._sending:
            await anyio.lowlevel.checkpoint()
            self._check_open()
            if self._channel.stream.finishing:
                raise anyio.ClosedResourceError("Nothing can be sent after `send_eof`.")
            if fault := self._channel.stream.read_fault:
                raise self._channel.lost(fault)
            self._channel.write(item)
            try:
                await self._channel.drain()
            except ConnectionLost:
                self._check_open()
                raise

    async def send_eof(self) -> None:
        """Say that no more will be sent. The other direction stays open."""
        self._origin.check()
        with self._sending:
            await anyio.lowlevel.checkpoint()
            self._check_open()
            self._channel.finish()

    async def aclose(self) -> None:
        """What was sent is still delivered, while the node stays open."""
        self._closed = True
        self._channel.close()
        await anyio.lowlevel.checkpoint()

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or isinstance(error, anyio.EndOfStream):
            await self.aclose()
        else:
            self._closed = True
            self._channel.abort()

    def __repr__(self) -> str:
        return f"<PeerStream with {self.peer}>"

    def _check_open(self) -> None:
        if self._closed:
            raise anyio.ClosedResourceError("The stream is closed.")
