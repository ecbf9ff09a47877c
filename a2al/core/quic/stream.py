"""One stream's buffers, which hold its bytes in both directions between the application and the engine."""

from collections import deque
from typing import TYPE_CHECKING, final

from attrs import frozen

from a2al.core import arguments
from a2al.core.quic.control import StreamErrorCode

if TYPE_CHECKING:
    from a2al.core.quic.multiplexer import Multiplexer

BACKLOG_BYTES = 256 * 1024  # a writer should wait while it has more than this unsent
FIRST_CREDIT_BYTES = 128 * 1024
CREDIT_MAX_BYTES = 4 * 2**20
UNLIMITED = 2**63


@final
@frozen
class StreamFault:
    """Why one direction of a stream ended early.

    Attributes:
        reason: The cause, in words.
        code: The peer's code, usually a `StreamErrorCode`. It is None unless the peer ended the stream.
    """

    reason: str
    code: int | None = None


@final
class Stream:
    """A stream of bytes in both directions, from `Connection.open_stream` or `StreamOpened`.

    No method waits. Where a call finds nothing to do, `StreamReady` says when to try again. Drain the
    endpoint after calling any method, and end every stream with `close` or `abort`. Attributes are read-only.

    The peer may send only a window ahead of `read`, which is 128 KiB at first. So read bytes as they come,
    and do not wait for `ended`.

    Attributes:
        id: QUIC's number for the stream.
        is_ours: Whether this end opened it.
        received: How many bytes have arrived in all.
        unread: How many of those have not been read.
        ended: Whether the peer has finished sending. Bytes may still be unread.
        read_fault: Why no more will arrive, if the peer did not finish or the stream is closed.
        sent: How many bytes have been handed to QUIC in all.
        unsent: How many have been written and wait for their turn.
        finishing: Whether `finish` or `close` has been called.
        write_fault: Why no more can be sent, if that direction was cut.
        closed: Whether `close` or `abort` has been called.
    """

    def __init__(self, multiplexer: "Multiplexer", id: int, credit: int) -> None:
        self.id = id
        self.is_ours = multiplexer.is_ours(id)
        self._multiplexer = multiplexer
        self._incoming: deque[bytes] = deque()
        self.unread = 0
        self.received = 0
        self._handled = 0  # how many of the bytes received the application has finished with
        self.ended = False
        self.read_fault: StreamFault | None = None
        self._awaited = False
        self.closed = False
        self._window = credit  # how far ahead of the reader the peer may be
        self._granted = credit  # how far the peer may send, in all
        self._outgoing: deque[bytes | memoryview] = deque()
        self.unsent = 0
        self.finishing = False
        self.write_fault: StreamFault | None = None
        self._credit = credit  # how far we may send, in all
        self.sent = 0

    def __repr__(self) -> str:
        return f"<stream {self.id}>"

    @property
    def readable(self) -> bool:
        """Whether there are bytes to read, or there never will be."""
        return bool(self._incoming or self.ended or self.read_fault)

    @property
    def is_over(self) -> bool:
        """Whether both directions have ended, and the peer has acknowledged the end of ours."""
        return not self._multiplexer.is_live(self)

    def read(self, max_bytes: int = UNLIMITED) -> bytes:
        """Take bytes that have arrived. Those that came before a fault are still given.

        Args:
            max_bytes: The most to take. By default, all of them are taken.

        Returns:
            The bytes, which are empty if none is there. `ended` and `read_fault` say whether more can come.
        """
        incoming = self._incoming
        if not incoming:
            return b""
        if self.unread <= max_bytes:
            data = b"".join(incoming)
            incoming.clear()
        else:
            data = incoming.popleft()
            if len(data) > max_bytes:
                incoming.appendleft(data[max_bytes:])
                data = data[:max_bytes]
        self.unread -= len(data)
        self._multiplexer.handle_read(len(data))
        consumed = self.received - self.unread
        # Under stream credit, grant more once half the window is used. The window grows with each grant.
        if self._granted - consumed < self._window // 2 and self._window < UNLIMITED and not self.ended:
            self._window += self._multiplexer.lend(
                self, min(3 * self._window, CREDIT_MAX_BYTES - self._window)
            )
            self._granted = consumed + self._window
            self._multiplexer.grant(self.id, self._granted)
        return data

    def put_back(self, data: bytes) -> None:
        """Return bytes to the stream, so that the next `read` gives them again.

        Args:
            data: The last of what was read.
        """
        if data:
            self._incoming.appendleft(data)
            self.unread += len(data)
            self._multiplexer.handle_read(-len(data))

    def mark_handled(self, keeping: int = 0) -> None:
        """Say that the bytes read so far no longer take up memory.

        Until then they count against the limit that untrusted diallers share, so call this while reading a
        long stream from one. See `Connection.set_trusted`.

        Args:
            keeping: How many of them are still kept.
        """
        self._handled = self.received - self.unread - keeping

    def set_awaited(self, is_awaited: bool) -> None:
        """Say whether the application is waiting to read this stream.

        With a peer that has no flow control for each stream, one unread stream can stall the connection.
        That one is aborted if it keeps an awaited stream waiting for 5 s.

        Args:
            is_awaited: True at the start of a wait, and False at its end.
        """
        self._awaited = is_awaited

    def write(self, data: bytes) -> None:
        """Queue bytes to be sent.

        The queue has no limit, so stop writing while `unsent` is large.

        Args:
            data: The bytes, which are not copied. After a `write_fault` they are dropped.

        Raises:
            RuntimeError: `finish` or `close` has been called.
        """
        if type(data) is not bytes:  # the usual case is spared the call
            arguments.instance(data, "data", bytes, bytearray, memoryview)
        if data and not self.write_fault:
            if self.finishing:
                raise RuntimeError("A stream cannot be written to after `finish` or `close`.")
            self._outgoing.append(data)
            self.unsent += len(data)
            self._multiplexer.schedule(self)

    def finish(self) -> None:
        """End our direction after what was written. With no drain in between, the end shares its frame."""
        if not self.finishing and not self.write_fault:
            self._multiplexer.schedule(self)
        self.finishing = True

    def close(self) -> None:
        """Finish sending, and read no more. What was written is still delivered."""
        if self.closed:
            return
        if self.is_ours and self.ended and not (self.finishing or self.write_fault):
            self.finishing = True
            self._multiplexer.schedule_last_fin(self)
        self.finish()
        # A caller's FIN is usually on its way, so it is told to stop only if it sends more.
        if not self.ended and (self.unread or self.is_ours):
            self._multiplexer.engine.stop(self.id, StreamErrorCode.DONE)
            self._multiplexer.wake()
        self._release("the stream was closed")

    def abort(self, code: int = StreamErrorCode.CANCELLED, reason: str = "the stream was aborted") -> None:
        """End both directions now, so that the peer cannot take what it got for the whole.

        Args:
            code: What the peer is told, usually a `StreamErrorCode`.
            reason: What this stream's own faults will say.
        """
        self._fail_writing(StreamFault(reason))
        self._multiplexer.engine.reset(self.id, code)
        if not self.ended:
            self._multiplexer.engine.stop(self.id, code)
        self._release(reason)
        self._multiplexer.wake()

    # The rest is for the multiplexer.

    def _limit(self, credit: int) -> None:
        """Put a stream that arrived before the greeting under the credit that the greeting agreed."""
        self._window = self._granted = self._credit = credit

    def _handle_data(self, data: bytes, fin: bool) -> None:
        if self.closed:
            if data and not fin:
                self._multiplexer.engine.stop(self.id, StreamErrorCode.DONE)
            return
        if data:
            self._incoming.append(data)
            self.unread += len(data)
            self.received += len(data)
        self.ended = self.ended or fin

    def _fail_reading(self, fault: StreamFault) -> None:
        if not self.ended:
            self.read_fault = self.read_fault or fault

    def _fail_writing(self, fault: StreamFault) -> None:
        self.write_fault = self.write_fault or fault
        self._outgoing.clear()
        self.unsent = 0

    def _feed(self, budget: int) -> tuple[int, bool]:
        """Give the engine up to `budget` bytes. Return how many, and whether to stay in the queue."""
        engine = self._multiplexer.engine
        outgoing = self._outgoing
        allowed = left = max(0, min(budget - engine.unsent(self.id), self._credit - self.sent))
        taken = not self.write_fault
        while outgoing and left and taken:
            data = outgoing.popleft()
            if len(data) > left:
                outgoing.appendleft(memoryview(data)[left:])
                data = memoryview(data)[:left]
            taken = engine.send(self.id, data, False)
            left -= len(data)
        self.sent += allowed - left
        self.unsent -= allowed - left
        if taken and self.finishing and not outgoing:
            self._multiplexer.send_fin(self)
        return allowed - left, taken and bool(outgoing) and self.sent < self._credit

    def _release(self, reason: str) -> None:
        self._multiplexer.handle_closed(self)
        self.closed = True
        self.ended = False  # unread bytes are dropped, so a reader must not see a clean end
        self.read_fault = StreamFault(reason)
        self._incoming.clear()
        self.unread = 0
