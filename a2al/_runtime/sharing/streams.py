"""A stream as a process of a shared node has it, with its bytes going by way of the owner.

It is an `AsyncStream`, so HTTP, ASGI apps and tunnels run on it as they do on a node that is not shared. The
owner's end of it is in `forwarder`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import anyio

from a2al._base.concurrency import Notifier
from a2al._net.stream import AsyncStream
from a2al._runtime.sharing import link as frames
from a2al._runtime.sharing.link import Link
from a2al.core.quic.control import StreamErrorCode
from a2al.core.quic.stream import UNLIMITED, Stream, StreamFault

REPORT_BYTES = 64 * 1024  # each end tells the other of its progress in steps of this size
OWNER_ENDED = StreamFault("the process that had the node's port has ended")


class _Buffers(Stream):  # type: ignore[misc]  # it is final for users
    """A `Stream` that keeps what has arrived as any does, and sends by frames in place of QUIC.

    What is written goes to the owner at once. It counts as `unsent` until the owner has room for more.
    """

    def __init__(self, link: Link, opened: frames.Opened, on_closed: Callable[[], object]) -> None:
        self._link = link
        self._on_closed = on_closed
        self._written = opened.unsent
        self._confirmed = 0
        self._reported = frames.Consumed(opened.stream, 0, 0)
        super().__init__(cast(Any, _Multiplexer(self)), opened.stream, UNLIMITED)
        self._count_unsent()

    def write(self, data: bytes) -> None:
        if data and not self.write_fault:
            if self.finishing:
                raise RuntimeError("A stream cannot be written to after `finish` or `close`.")
            self._link.send(frames.Write(self.id, bytes(data)))
            self._written += len(data)
            self._count_unsent()

    def finish(self) -> None:
        if not self.finishing:
            self._link.send(frames.Finish(self.id, closes=False))
        self.finishing = True

    def close(self) -> None:
        if not self.closed:
            self._link.send(frames.Finish(self.id, closes=True))
            self.finishing = True
            self.unsent = 0  # the owner has it all, and sees to the rest
            self._release("the stream was closed")

    def abort(self, code: int = StreamErrorCode.CANCELLED, reason: str = "the stream was aborted") -> None:
        self._link.send(frames.Abort(self.id, code))
        self._fail_writing(StreamFault(reason))
        self._release(reason)

    def mark_handled(self, keeping: int = 0) -> None:
        super().mark_handled(keeping)
        self.report_progress()

    def report_progress(self) -> None:
        read = self.received - self.unread
        if max(read - self._reported.read, self._handled - self._reported.handled) >= REPORT_BYTES:
            self._reported = frames.Consumed(self.id, read, self._handled)
            self._link.send(self._reported)

    def handle_news(self, frame: frames.StreamNews) -> None:
        match frame:
            case frames.Received():
                self._handle_data(frame.data, frame.ended)
            case frames.Sent():
                self._confirmed = frame.total
                self._count_unsent()
            case frames.Failed():
                if frame.read_fault:
                    self._fail_reading(frame.read_fault)
                if frame.write_fault:
                    self._fail_writing(frame.write_fault)

    def _count_unsent(self) -> None:
        if not self.write_fault:
            self.sent = min(self._written, self._confirmed + REPORT_BYTES)  # less than that is not reported
            self.unsent = self._written - self.sent


class _Multiplexer(NamedTuple):
    """What the methods that `_Buffers` inherits call, in place of a connection's `Multiplexer`."""

    buffers: _Buffers

    def is_ours(self, number: int) -> bool:
        return number > 0

    def handle_read(self, size: int) -> None:
        self.buffers.report_progress()

    def handle_closed(self, stream: Stream) -> None:
        self.buffers._on_closed()


class ForwardedStream(AsyncStream):
    """A stream whose QUIC connection is in the owner. `on_closed` is called when it is closed or aborted."""

    raw: _Buffers

    def __init__(self, link: Link, opened: frames.Opened, on_closed: Callable[[], object]) -> None:
        super().__init__(
            cast(Any, _NoDriver), cast(Any, opened.connection), _Buffers(link, opened, on_closed)
        )
        self._link = link
        self._changed = Notifier()
        self.has_request = None if self.raw.is_ours else True  # as the owner has it

    def handle_news(self, frame: frames.StreamNews) -> None:
        self.raw.handle_news(frame)
        self.notify()

    def handle_owner_ended(self) -> None:
        self.handle_news(frames.Failed(self.raw.id, OWNER_ENDED, OWNER_ENDED))

    def set_has_request(self, has_request: bool | None) -> None:
        if has_request is not self.has_request:
            self.has_request = has_request
            self._link.send(frames.HasRequest(self.raw.id, has_request))

    async def changed(self, deadline: float | None = None) -> None:
        with anyio.CancelScope(deadline=math.inf if deadline is None else deadline):
            await self._changed.wait()

    def notify(self) -> None:
        self._changed.notify()

    def push(self) -> None:
        self._link.send_now(frames.Push(self.raw.id))

    async def pushed(self) -> None:
        self._link.flush()

    def flush(self) -> None:
        self._link.flush()


class _NoDriver:
    """What the methods that `ForwardedStream` inherits call, in place of a `QuicDriver`."""

    @staticmethod
    def flush_soon() -> None:
        """The link sends its frames in the next turn of the loop without being asked."""
