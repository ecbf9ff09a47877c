"""One stream's bytes in both directions, between the application and the engine."""

from collections import deque
from typing import TYPE_CHECKING, final

from attrs import frozen

from a2al.core.quic.control import Code

if TYPE_CHECKING:
    from a2al.core.quic.multiplexer import Multiplexer

BACKLOG_BYTES = 256 * 1024  # a writer should wait while it has more than this unsent
FIRST_CREDIT_BYTES = 128 * 1024
CREDIT_MAX_BYTES = 4 * 2**20
UNLIMITED = 2**63


@frozen
class Fault:
    """Why one direction ended early. `code` is the peer's, and None when it did not end the stream itself."""

    reason: str
    code: int | None = None


@final
class Stream:
    """Nothing here waits. Where a call finds nothing to do, `StreamReady` says when to try again."""

    def __init__(self, owner: "Multiplexer", id: int, credit: int) -> None:
        self.id = id
        self._owner = owner
        self._incoming: deque[bytes] = deque()
        self.unread = 0
        self.received = 0
        self.settled = 0
        self.ended = False  # the peer's FIN has come, though bytes before it may be unread
        self.read_fault: Fault | None = None
        self.awaited = False  # the application is waiting to read; it sets this
        self.closed = False
        self.window = self.granted = credit
        self._outgoing: deque[bytes | memoryview] = deque()
        self.unsent = 0
        self.finishing = False
        self.write_fault: Fault | None = None
        self.credit = credit  # how far we may send, in all
        self.sent = 0

    def __repr__(self) -> str:
        return f"<stream {self.id}>"

    @property
    def readable(self) -> bool:
        """Whether there are bytes to read, or there never will be."""
        return bool(self._incoming or self.ended or self.read_fault)

    def read(self, max_bytes: int = UNLIMITED) -> bytes:
        """What has arrived, which may be nothing. Bytes that came before a fault are still given."""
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
        self._owner.handle_read(len(data))
        consumed = self.received - self.unread
        if self.granted - consumed < self.window // 2 and self.window < UNLIMITED and not self.ended:
            self.window += self._owner.lend(min(3 * self.window, CREDIT_MAX_BYTES - self.window))
            self.granted = consumed + self.window
            self._owner.grant(self.id, self.granted)
        return data

    def put_back(self, data: bytes) -> None:
        """Undo the reading of the last of what was read."""
        if data:
            self._incoming.appendleft(data)
            self.unread += len(data)
            self._owner.handle_read(-len(data))

    def settle(self, keeping: int = 0) -> None:
        """Say that what was read is dealt with, but for some. Until then it counts against a stranger."""
        self.settled = self.received - self.unread - keeping

    def write(self, data: bytes) -> None:
        """Queue bytes, without copying them. After a `write_fault` they are dropped."""
        if data and not self.write_fault:
            assert not self.finishing
            self._outgoing.append(data)
            self.unsent += len(data)
            self._owner.schedule(self)

    def finish(self) -> None:
        """Send FIN after what was written. With no drain in between, it shares the last frame."""
        if not self.finishing and not self.write_fault:
            self._owner.schedule(self)
        self.finishing = True

    def close(self) -> None:
        """Finish sending, and read no more."""
        if self.closed:
            return
        self.finish()
        # A caller's FIN is usually on its way, so it is told to stop only if it sends more.
        if not self.ended and (self.unread or self._owner.is_ours(self.id)):
            self._owner.engine.stop(self.id, Code.DONE)
        self._let_go("the stream was closed")

    def abort(self, code: int = Code.CANCELLED, reason: str = "the stream was aborted") -> None:
        """End both directions now, so that the peer cannot take what it got for the whole."""
        self.fail_writing(Fault(reason))
        self._owner.engine.reset(self.id, code)
        if not self.ended:
            self._owner.engine.stop(self.id, code)
        self._let_go(reason)

    def limit(self, credit: int) -> None:
        """Put a stream that arrived before the greeting under the credit that the greeting agreed."""
        self.window = self.granted = self.credit = credit

    def handle_data(self, data: bytes, fin: bool) -> None:
        if self.closed:
            if data and not fin:
                self._owner.engine.stop(self.id, Code.DONE)
            return
        if data:
            self._incoming.append(data)
            self.unread += len(data)
            self.received += len(data)
        self.ended = self.ended or fin

    def fail_reading(self, fault: Fault) -> None:
        if not self.ended:
            self.read_fault = self.read_fault or fault

    def fail_writing(self, fault: Fault) -> None:
        self.write_fault = self.write_fault or fault
        self._outgoing.clear()
        self.unsent = 0

    def feed(self, budget: int) -> tuple[int, bool]:
        """Give the engine up to `budget` bytes. Return how many, and whether to stay in the queue."""
        engine, outgoing = self._owner.engine, self._outgoing
        allowed = left = max(0, min(budget - engine.unsent(self.id), self.credit - self.sent))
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
            self._owner.send_fin(self)
        return allowed - left, taken and bool(outgoing) and self.sent < self.credit

    def _let_go(self, reason: str) -> None:
        self._owner.handle_closed(self)
        self.closed, self.ended, self.read_fault = True, False, Fault(reason)
        self._incoming.clear()
        self.unread = 0
