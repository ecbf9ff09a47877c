"""The async form of a QUIC stream, which every feature reads and writes."""

from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import anyio

from a2al._base.errors import ConnectionLost
from a2al._net.quic import QuicDriver
from a2al.core.identity.aid import AID
from a2al.core.quic.connection import Connection
from a2al.core.quic.control import StreamErrorCode
from a2al.core.quic.stream import BACKLOG_BYTES, UNLIMITED, Stream, StreamFault
from a2al.core.quic.timeouts import SHARING_S, ProgressTimeout

T = TypeVar("T")

_RESET_REASONS: dict[int | None, str] = {
    StreamErrorCode.SERVICE_DOWN: "its TCP service is down",
    StreamErrorCode.UNREAD: "the peer left it unread while other streams waited",
    StreamErrorCode.OVERLOADED: "the peer has too many streams of ours open",
    StreamErrorCode.HANDLER_FAILED: "the peer's handler raised an exception",
    StreamErrorCode.DENIED: "the peer has withdrawn our access",
    StreamErrorCode.NOT_SERVING: "the peer has stopped serving",
    StreamErrorCode.ACCESS_WITHDRAWN: "the peer has withdrawn our access",
    StreamErrorCode.STOPPED_SERVING: "the peer has stopped serving",
    StreamErrorCode.RESTARTING: "the peer is restarting, and has not acted on it",
}
_PARSED_BYTES = 4096  # read at a time by `parse`
_JOINED_BYTES_MAX = 16_384  # pieces that add up to less are quicker to copy than to queue one by one


class AsyncStream:
    """A QUIC stream that tasks can wait on. `raw` is the core's stream, for looking at its state.

    A call that need not wait does not yield either, and a cancelled call has taken nothing. Leaving its
    `with` block aborts it, unless it was closed. A `silence_s` is how long the stream may go without
    progress, as `ProgressTimeout` counts it, before `TimeoutError`.

    `has_request` says whether a request is in progress on it, and is None if its protocol is not known.
    """

    def __init__(self, driver: QuicDriver, connection: Connection, raw: Stream) -> None:
        self.connection = connection
        self.raw = raw
        self.is_withdrawable = False  # see `Pool.ask`
        self.has_request: bool | None = None
        self._driver = driver
        self._received_at_last_write = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    @property
    def peer(self) -> AID:
        return self.connection.peer.aid

    @property
    def is_broken(self) -> bool:
        return bool(self.raw.write_fault or self.raw.read_fault)

    @property
    def is_behind(self) -> bool:
        """Whether so much is unsent that a writer should `drain`."""
        return self.raw.unsent > BACKLOG_BYTES

    @property
    def awaits_answer(self) -> bool:
        """Whether the last bytes were those of the end that opened the stream."""
        has_peer_spoken = self.raw.received > self._received_at_last_write
        return has_peer_spoken != self.raw.is_ours

    def set_has_request(self, has_request: bool | None) -> None:
        self.has_request = has_request

    async def changed(self, deadline: float | None = None) -> None:
        """Wait until the stream may have changed, until `notify`, or until the deadline."""
        await self._driver.waiters.event_for(self.raw, deadline).wait()

    def progress_timeout(self, silence_s: float) -> ProgressTimeout:
        """Start a timeout that several waits on this stream can share."""
        return ProgressTimeout(silence_s, self.connection, self.raw, anyio.current_time())

    async def changed_within(self, timeout: ProgressTimeout, *, sharing_s: float = SHARING_S) -> bool:
        """Wait until it is worth looking at the stream again. Return False if the timeout has run out."""
        if not timeout.check(anyio.current_time(), sharing_s=sharing_s):
            return False
        await self.changed(timeout.deadline)
        return True

    def notify(self) -> None:
        """Wake the tasks that wait in `changed`."""
        self._driver.waiters.wake(self.raw)

    async def wait_readable(self, or_until: Callable[[], bool] = lambda: False) -> None:
        stream = self.raw
        stream.set_awaited(True)
        try:
            while not (stream.readable or or_until()):
                await self.changed()
        finally:
            stream.set_awaited(False)

    async def wait_readable_within(self, timeout: ProgressTimeout) -> None:
        stream = self.raw
        stream.set_awaited(True)
        try:
            while not stream.readable:
                if not await self.changed_within(timeout):
                    raise TimeoutError
        finally:
            stream.set_awaited(False)

    async def receive(self, max_bytes: int = UNLIMITED) -> bytes:
        """Wait for some bytes, or for none at a clean end. A cut stream raises `ConnectionLost`."""
        if not self.raw.readable:
            await self.wait_readable()
        return self.read(max_bytes)

    def read(self, max_bytes: int = UNLIMITED) -> bytes:
        """Do what `receive` does, on a stream that is known to be readable."""
        data = self.raw.read(max_bytes)
        if not data and self.raw.read_fault:
            raise self.lost(self.raw.read_fault)
        self._driver.flush_soon()
        return data

    def skip(self, expected: bytes) -> bool:
        """If these are the next bytes and are there already, take them. Return whether they were."""
        data = self.raw.read(len(expected))
        if data != expected:
            self.raw.put_back(data)
        return data == expected

    async def receive_all(self, size: int, silence_s: float) -> bytes:
        """Wait for that many bytes. Return fewer if the stream ends."""
        pieces = []
        timeout = None  # started only if there is a wait
        while size:
            if not self.raw.readable:
                timeout = timeout or self.progress_timeout(silence_s)
                await self.wait_readable_within(timeout)
            piece = self.read(size)
            if not piece:
                break
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    async def parse(self, read: Callable[[bytes, bool], tuple[T, int] | None], silence_s: float) -> T:
        """Read one value and leave what follows it. `read` bounds its size, by raising `Malformed`."""
        data = b""
        timeout = None
        while True:
            if not self.raw.readable:
                timeout = timeout or self.progress_timeout(silence_s)
                await self.wait_readable_within(timeout)
            piece = self.read(_PARSED_BYTES)
            data += piece
            if parsed := read(data, not piece):
                value, size = parsed
                self.raw.put_back(data[size:])
                return value

    def write(self, data: bytes) -> None:
        self.raw.write(data)
        self._received_at_last_write = self.raw.received
        self._driver.flush_soon()

    def write_all(self, pieces: Sequence[bytes]) -> None:
        if len(pieces) > 1 and sum(map(len, pieces)) <= _JOINED_BYTES_MAX:
            pieces = [b"".join(pieces)]
        for piece in pieces:
            self.raw.write(piece)
        self._received_at_last_write = self.raw.received
        self._driver.flush_soon()

    def push(self) -> None:
        """Say that what has been written is a whole message, which the peer is waiting for."""
        if self.raw.unsent:
            self._driver.push()

    async def pushed(self) -> None:
        """Send what has been written before running code that may block the event loop."""
        if self.raw.unsent:
            await self._driver.pushed()

    def flush(self) -> None:
        """Send now what can be sent, without waiting for the turn of the loop."""
        if self.raw.unsent:
            self._driver.flush()

    async def drain(self, silence_s: float | None = None) -> None:
        """Wait until little is left unsent. Raise `ConnectionLost` if the peer will not get it."""
        timeout = None if silence_s is None else self.progress_timeout(silence_s)
        while self.is_behind:
            if timeout is None:
                await self.changed()
            elif not await self.changed_within(timeout):
                raise TimeoutError
        if self.raw.write_fault:
            raise self.lost(self.raw.write_fault)

    def finish(self) -> None:
        self.raw.finish()
        self._driver.flush_soon()

    def close(self) -> None:
        self.raw.close()
        self._driver.flush_soon()
        self.notify()

    def abort(self, code: int = StreamErrorCode.CANCELLED) -> None:
        """End both directions now, unless the stream is closed already."""
        if not self.raw.closed:
            self.cut(code)

    def cut(self, code: int) -> None:
        """End both directions now, even if the stream is closed and still sending."""
        # a2ald drops the whole connection if a reset overtakes the answer to its admission.
        if not self.raw.is_ours:
            self.flush()
        self.raw.abort(code)
        self._driver.flush_soon()
        self.notify()

    def lost(self, fault: StreamFault) -> ConnectionLost:
        """Make the error to raise for one of this stream's faults."""
        reason = _RESET_REASONS.get(fault.code, fault.reason)
        return ConnectionLost(f"The stream with {self.peer} was cut: {reason}.", self.peer)
