"""The raw stream that `Agent.connect` returns, and that a handler of `Agent.serve_streams` is given."""

from types import TracebackType
from typing import final

import anyio
import anyio.lowlevel
from anyio.abc import ByteStream

from a2al._base.arguments import as_bytes, whole
from a2al._base.errors import ConnectionLost
from a2al._base.forks import OwningProcess
from a2al._net.stream import AsyncStream
from a2al.core.identity.aid import AID


@final
class PeerStream(ByteStream):
    """An anyio byte stream to a verified peer.

    `EndOfStream` means that the peer finished and every byte has come; a cut stream raises `ConnectionLost`.
    Leaving `async with` by an exception cuts the stream, so the peer cannot take a part for the whole.
    """

    def __init__(self, stream: AsyncStream) -> None:
        self._stream = stream
        stream.flush()  # the admission, which tells a caller to wait even if the handler blocks
        self._closed = False
        self._process = OwningProcess()
        self._receiving = anyio.ResourceGuard("reading from")
        self._sending = anyio.ResourceGuard("writing to")

    @property
    def peer(self) -> AID:
        """Who is at the other end, as its certificate proved."""
        return self._stream.peer

    async def receive(self, max_bytes: int = 65536) -> bytes:
        """Wait for bytes, and return them as soon as there are any.

        Args:
            max_bytes: The most to return. It is at least 1.

        Raises:
            anyio.EndOfStream: The peer has finished, and every byte has been read.
            ConnectionLost: The stream was cut.
            anyio.ClosedResourceError: We have closed the stream.
            anyio.BusyResourceError: Another task is reading from it.
            ValueError: `max_bytes` is less than 1.
        """
        whole(max_bytes, "max_bytes", least=1)
        self._process.check()
        with self._receiving:
            if self._stream.raw.readable:
                await anyio.lowlevel.checkpoint()
            await self._stream.wait_readable()
            self._check_open()
            if data := await self._stream.receive(max_bytes):
                self._stream.raw.mark_handled()
                return data
        raise anyio.EndOfStream

    async def send(self, item: bytes) -> None:
        """Send bytes, and wait while the peer is behind. If cancelled in that wait, they are still sent.

        Args:
            item: The bytes.

        Raises:
            ConnectionLost: The stream was cut, or the peer has stopped reading.
            anyio.ClosedResourceError: We have closed the stream, or have called `send_eof`.
            anyio.BusyResourceError: Another task is writing to it.
        """
        item = as_bytes(item, "item")
        self._process.check()
        with self._sending:
            await anyio.lowlevel.checkpoint()
            self._check_open()
            if self._stream.raw.finishing:
                raise anyio.ClosedResourceError("Nothing can be sent after `send_eof`.")
            if fault := self._stream.raw.read_fault:
                raise self._stream.lost(fault)
            self._stream.write(item)
            try:
                await self._stream.drain()
            except ConnectionLost:
                self._check_open()
                raise

    async def send_eof(self) -> None:
        """Say that no more will be sent. The other direction stays open.

        Raises:
            anyio.ClosedResourceError: We have closed the stream.
            anyio.BusyResourceError: Another task is writing to it.
        """
        self._process.check()
        with self._sending:
            await anyio.lowlevel.checkpoint()
            self._check_open()
            self._stream.finish()

    async def aclose(self) -> None:
        """Close the stream. What was sent is still delivered, while the node stays open."""
        self._closed = True
        self._stream.close()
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
            self._stream.abort()

    def __repr__(self) -> str:
        return f"<PeerStream with {self.peer}>"

    def _check_open(self) -> None:
        if self._closed:
            raise anyio.ClosedResourceError("The stream is closed.")
