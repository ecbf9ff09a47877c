"""A stream that tasks can wait on."""

from collections.abc import Callable
from typing import Self, TypeVar

import anyio

from a2al._base.concurrency import Notifier
from a2al._base.errors import ConnectionLost
from a2al._net.quic import QuicDriver
from a2al.core.identity.aid import AID
from a2al.core.quic.connection import Connection
from a2al.core.quic.control import Code
from a2al.core.quic.patience import SHARING_S, Patience
from a2al.core.quic.stream import BACKLOG_BYTES, UNLIMITED, Fault, Stream

T = TypeVar("T")

_REASONS: dict[int | None, str] = {
    Code.SERVICE_DOWN: "its TCP service is down",
    Code.UNREAD: "the peer left it unread while other streams waited",
    Code.OVERLOADED: "the peer has too many streams of ours in hand",
    Code.HANDLER_FAILED: "the peer's handler raised an exception",
    Code.DENIED: "the peer has withdrawn our access",
    Code.NOT_SERVING: "the peer has stopped serving",
}
_PARSED_BYTES = 4096  # taken at a time


class AsyncStream:
    """A call that need not wait does not yield either, and a cancelled call has taken nothing.

    Leaving its `with` block cuts it, unless it was closed. A `silence_s` is how long the stream may go
    without progress, as `Patience` counts it, before `TimeoutError`.
    """

    def __init__(self, driver: QuicDriver, connection: Connection, stream: Stream) -> None:
        self.connection = connection
        self.stream = stream
        self._driver = driver

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    @property
    def peer(self) -> AID:
        return self.connection.peer.aid

    @property
    def is_broken(self) -> bool:
        return bool(self.stream.write_fault or self.stream.read_fault)

    async def changed(self) -> None:
        await self._driver.waiters.setdefault(self.stream, Notifier()).wait()

    def patience(self, silence_s: float) -> Patience:
        return Patience(silence_s, self.connection.progress(self.stream), anyio.current_time())

    async def changed_within(self, patience: Patience, *, sharing_s: float = SHARING_S) -> bool:
        """Wait until it is worth looking at the stream again. False if the patience has run out."""
        if not patience.look(
            self.connection.progress(self.stream), anyio.current_time(), sharing_s=sharing_s
        ):
            return False
        with anyio.CancelScope(deadline=patience.deadline):
            await self.changed()
        return True

    def notify(self) -> None:
        if waiter := self._driver.waiters.pop(self.stream, None):
            waiter.notify()

    async def wait_readable(self, or_until: Callable[[], bool] = lambda: False) -> None:
        stream = self.stream
        stream.awaited = True
        try:
            while not (stream.readable or or_until()):
                await self.changed()
        finally:
            stream.awaited = False

    async def wait_readable_within(self, patience: Patience) -> None:
        stream = self.stream
        stream.awaited = True
        try:
            while not stream.readable:
                if not await self.changed_within(patience):
                    raise TimeoutError
        finally:
            stream.awaited = False

    async def receive(self, max_bytes: int = UNLIMITED) -> bytes:
        """Some bytes, or none at the stream's clean end. A cut stream raises `ConnectionLost`."""
        if not self.stream.readable:
            await self.wait_readable()
        data = self.stream.read(max_bytes)
        if not data and self.stream.read_fault:
            raise self.lost(self.stream.read_fault)
        self._driver.flush_soon()
        return data

    async def receive_all(self, size: int, silence_s: float) -> bytes:
        """That many bytes, or fewer if the stream ends."""
        pieces, patience = [], None
        while size:
            if not self.stream.readable:
                patience = patience or self.patience(silence_s)
                await self.wait_readable_within(patience)
            if not (piece := await self.receive(size)):
                break
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    async def parse(self, read: Callable[[bytes, bool], tuple[T, int] | None], silence_s: float) -> T:
        """Read one value and leave what follows it. `read` bounds its size, by raising `Malformed`."""
        data, patience = b"", None
        while True:
            if not self.stream.readable:
                patience = patience or self.patience(silence_s)
                await self.wait_readable_within(patience)
            piece = await self.receive(_PARSED_BYTES)
            if parsed := read(data := data + piece, not piece):
                self.stream.put_back(data[parsed[1] :])
                return parsed[0]

    def write(self, data: bytes) -> None:
        self.stream.write(data)
        self._driver.flush_soon()

    def push(self) -> None:
        """Say that what has been written is a whole message, which the peer is waiting for."""
        if self.stream.unsent:
            self._driver.push()

    async def pushed(self) -> None:
        """Send what has been written before running code that may block the event loop."""
        if self.stream.unsent:
            await self._driver.pushed()

    def flush(self) -> None:
        """Send now what can be sent, without waiting for the turn of the loop."""
        if self.stream.unsent:
            self._driver.flush()

    async def drain(self, silence_s: float | None = None) -> None:
        """Wait until little is left unsent. Raise `ConnectionLost` if the peer will not get it."""
        patience = None if silence_s is None else self.patience(silence_s)
        while self.stream.unsent > BACKLOG_BYTES:
            if patience is None:
                await self.changed()
            elif not await self.changed_within(patience):
                raise TimeoutError
        if self.stream.write_fault:
            raise self.lost(self.stream.write_fault)

    def finish(self) -> None:
        self.stream.finish()
        self._driver.flush_soon()

    def close(self) -> None:
        self.stream.close()
        self._driver.flush_soon()
        self.notify()

    def abort(self, code: int = Code.CANCELLED) -> None:
        """Cut the stream, unless it is closed already."""
        if not self.stream.closed:
            self.cut(code)

    def cut(self, code: int) -> None:
        """Cut the stream, even one that is closed and still sending."""
        # a2ald drops the whole connection if a reset overtakes the answer to its admission.
        if not self.connection.dialled:
            self.flush()
        self.stream.abort(code)
        self._driver.flush_soon()
        self.notify()

    def lost(self, fault: Fault) -> ConnectionLost:
        reason = _REASONS.get(fault.code, fault.reason)
        return ConnectionLost(f"The stream with {self.peer} was cut: {reason}.", self.peer)
