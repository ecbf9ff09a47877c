"""The streams of one connection: sharing the window between them, and pushing back on a fast sender.

The engine can withhold credit only from the whole connection. So two of our nodes grant each other credit
for each stream, on a one-way stream of their own, and a slow reader holds up nobody else. Any other peer
meets the fallback: the connection stalls until the reader catches up, and an unread stream is stopped only
if it keeps another reader waiting.
"""

import struct
from collections.abc import Callable

from a2al.core.quic.control import Code
from a2al.core.quic.engine.engine import DATAGRAM_BYTES, Engine
from a2al.core.quic.engine.events import Finished, Received, Reset, Stopped, StreamEvent
from a2al.core.quic.stream import (
    BACKLOG_BYTES,
    CREDIT_MAX_BYTES,
    FIRST_CREDIT_BYTES,
    UNLIMITED,
    Fault,
    Stream,
)

# For the connection: how much may be unread, or under stream credit how much its windows may grow in all.
UNREAD_BYTES_MAX = 32 * 2**20
BLOCKING_MAX_S = 5.0
FIN_PATIENCE_S = 0.25
ACCEPTED_MAX = 256  # streams in the application's hands, which a peer's resets do not free
STREAM_WEIGHT_BYTES = 16 * 1024  # a handler's task and its parser
BURST_BYTES = 256 * 1024  # sent in one step, so that other connections get their turn
_GRANT = struct.Struct(">QQ")  # a stream's id, and how many bytes may be sent on it in all
_BUSY_BYTES = 512 * 1024


class Multiplexer:
    """`wake` asks for `step` to be called, and `borrow` for the node's leave to widen a window.

    `opened` and `ready` collect news for the connection.
    """

    def __init__(
        self, engine: Engine, wake: Callable[[], None], borrow: Callable[[int], int], *, is_client: bool
    ) -> None:
        self.engine = engine
        self.opened: list[Stream] = []
        self.ready: dict[Stream, None] = {}
        self.deadline: float | None = None
        self._wake = wake
        self._borrow = borrow
        self._parity = 0 if is_client else 1
        self._live: dict[int, Stream] = {}  # those that the engine knows
        self._next_theirs = 1 - self._parity
        self._overtaken: set[int] = set()  # by later ones; each uses up credit, so they are few
        self._held: dict[Stream, None] = {}  # those that the application has not closed
        self._sending: dict[Stream, None] = {}
        self._fins: dict[int, float | None] = {}  # held back, each since when
        self.unread = 0
        self.sent = 0
        self._lent = 0
        self._stalled = False
        self._first_credit = UNLIMITED
        self._grants_out: Stream | None = None
        self._grants_in = b""
        self._is_released = False

    @property
    def in_use(self) -> bool:
        return bool(self._held) or self.is_flushing

    @property
    def is_flushing(self) -> bool:
        """Whether a stream that the application has finished with still has bytes on their way."""
        return any(
            stream.unsent or self.engine.unsent(stream.id) or self.engine.awaits_ack
            for stream in self._live.values()
            if stream.finishing and not stream.write_fault
        )

    @property
    def is_clear(self) -> bool:
        """Whether a new stream would move freely, and would be in nobody's way."""
        if self._first_credit < UNLIMITED:
            return True
        return self.unread + sum(stream.unsent for stream in self._sending) < _BUSY_BYTES

    @property
    def is_roomy(self) -> bool:
        """Whether a new stream's window could grow to its full size."""
        return UNREAD_BYTES_MAX - self._lent >= 2 * CREDIT_MAX_BYTES

    @property
    def weight(self) -> int:
        """A stream counts what has come and is not settled, or its window's growth."""
        weight, first_credit = STREAM_WEIGHT_BYTES * len(self._held), self._first_credit
        for stream in self._held:
            weight += max(stream.received - stream.settled, stream.window - first_credit)
        return weight + (self._grants_out.unsent if self._grants_out else 0)

    @property
    def unsent(self) -> int:
        return sum(stream.unsent for stream in self._live.values())

    def is_ours(self, stream_id: int) -> bool:
        return stream_id & 1 == self._parity

    def use_stream_credit(self) -> None:
        self._first_credit = FIRST_CREDIT_BYTES
        for stream in self._held:
            stream.limit(FIRST_CREDIT_BYTES)

    def open(self) -> Stream:
        return self._add(self.engine.open_stream())

    def schedule(self, stream: Stream) -> None:
        self._sending[stream] = None
        self._wake()

    def send_fin(self, stream: Stream) -> None:
        if stream.sent and self.engine.could_lose_fin(stream.id):
            self._fins.setdefault(stream.id, None)
        else:
            self.engine.send(stream.id, b"", True)

    def lend(self, wanted: int) -> int:
        """How much a stream's window may grow. None takes more than half of what is left."""
        self._lent += (share := self._borrow(min(wanted, (UNREAD_BYTES_MAX - self._lent) // 2)))
        return share

    def grant(self, stream_id: int, limit: int) -> None:
        if self.engine.failure:
            return
        if self._grants_out is None:
            self._grants_out = Stream(self, self.engine.open_stream(one_way=True), UNLIMITED)
        self._grants_out.write(_GRANT.pack(stream_id, limit))

    def handle_read(self, size: int) -> None:
        self.unread -= size
        if self._stalled or (self._first_credit == UNLIMITED and self.unread + size >= _BUSY_BYTES):
            self._wake()

    def handle_closed(self, stream: Stream) -> None:
        if stream in self._held:
            del self._held[stream]
            self.unread -= stream.unread
            self._lent -= stream.window - self._first_credit
        self._wake()
        if not self._is_released:
            self.ready[stream] = None

    def wake_all(self) -> None:
        self.ready |= self._held

    def fail(self, reason: str) -> None:
        self._sending.clear()
        for stream in [*self._held, *self._live.values()]:
            self.ready[stream] = None
            stream.fail_reading(Fault(reason))
            stream.fail_writing(Fault(reason))

    def release(self, *, was_open: bool) -> None:
        """After the end, keep only the streams that the application has yet to close."""
        self._is_released, self._wake, self._borrow = True, lambda: None, lambda wanted: 0
        self.opened, self.ready, self._live, self._grants_out = [], {}, {}, None
        if not was_open:
            self._held = {}
        self.engine.release()

    def step(self, now: float) -> None:
        """Take the engine's events, and then give it what there is to send."""
        if self._stalled:
            self._relieve(now)
        news = False
        for event in self.engine.events(now, wanted=not self._stalled):
            self._handle(event)
            news = True
            if self._stalled and not self.engine.is_ending:
                self.deadline = now + BLOCKING_MAX_S
                break
        if news and self.ready and not self._sending:
            self._wake()  # the credit that we now owe can ride with the application's answer
            return
        if self._fins:
            self._release_fins(now)
        budget, datagram_bytes = BURST_BYTES, self.engine.datagram_bytes
        while self._sending and budget > 0 and (room := min(self.engine.room, BURST_BYTES)) >= datagram_bytes:
            fed = self._feed(room)
            self.engine.packetize(now)
            if not fed:
                return
            budget -= fed
        self.engine.packetize(now)
        if self._sending and budget <= 0:
            self._wake()

    def _release_fins(self, now: float) -> None:
        """Once all before them is acknowledged, or has had time to be on a connection that is never still."""
        self.engine.packetize(now)
        patience_s = max(FIN_PATIENCE_S, 8 * self.engine.round_trip_s)
        for stream_id, since in list(self._fins.items()):
            self._fins[stream_id] = since = now if since is None else since
            if not self.engine.awaits_ack or now >= since + patience_s:
                del self._fins[stream_id]
                self.engine.send(stream_id, b"", True)

    def _feed(self, room: int) -> int:
        share, total = max(DATAGRAM_BYTES - 64, room // len(self._sending)), 0
        for stream in list(self._sending):
            if total >= room:
                break
            del self._sending[stream]
            backed_up = stream.unsent > BACKLOG_BYTES
            fed, more = stream.feed(share)
            total += fed
            self.sent += fed
            if more:
                self._sending[stream] = None  # at the back
            if backed_up and stream.unsent <= BACKLOG_BYTES:
                self.ready[stream] = None
        return total

    def _add(self, stream_id: int) -> Stream:
        self._live[stream_id] = stream = Stream(self, stream_id, self._first_credit)
        self._held[stream] = None
        return stream

    def _handle(self, event: StreamEvent) -> None:
        if event.stream & 2:
            if isinstance(event, Received):
                self._handle_grants(event)
            return
        if isinstance(event, Finished):
            self._live.pop(event.stream, None)
            return
        if (stream := self._live.get(event.stream)) is None:
            if self.is_ours(event.stream) or not self._is_new(event.stream):
                return
            stream = self._accept(event.stream)
        match event:
            case Received(_, data, fin):
                before = stream.unread
                stream.handle_data(data, fin)
                self.unread += stream.unread - before
                if stream.received > stream.granted:
                    self.engine.close("a stream was sent more than its credit")
                elif self._first_credit == UNLIMITED:
                    self._stalled = stream.unread > CREDIT_MAX_BYTES or self.unread > UNREAD_BYTES_MAX
            case Reset(_, code):
                stream.fail_reading(Fault("the peer reset the stream", code))
            case Stopped(_, code):
                stream.fail_writing(Fault("the peer has stopped reading", code))
        self.ready[stream] = None

    def _is_new(self, stream_id: int) -> bool:
        """The engine reports a repeated STOP_SENDING even for a stream that it has finished with."""
        if stream_id >= self._next_theirs:
            self._overtaken.update(range(self._next_theirs, stream_id + 4, 4))
            self._next_theirs = stream_id + 4
        is_new = stream_id in self._overtaken
        self._overtaken.discard(stream_id)
        return is_new

    def _accept(self, stream_id: int) -> Stream:
        stream = self._add(stream_id)
        if len(self._held) > ACCEPTED_MAX:
            stream.abort(Code.OVERLOADED)
        else:
            self.opened.append(stream)
        return stream

    def _handle_grants(self, event: Received) -> None:
        if self._first_credit == UNLIMITED or event.stream > 3:
            self.engine.stop(event.stream, Code.DONE)
            return
        data = self._grants_in + event.data
        whole = len(data) - len(data) % _GRANT.size
        self._grants_in = data[whole:]
        for stream_id, limit in _GRANT.iter_unpack(data[:whole]):
            if (stream := self._live.get(stream_id)) and limit > stream.credit:
                stream.credit = limit
                if stream.unsent:
                    self._sending[stream] = None

    def _relieve(self, now: float) -> None:
        """End the stall if the reader has caught up, or has kept another waiting too long."""
        fullest = max(self._held, key=lambda stream: stream.unread, default=None)
        if fullest and self.deadline is not None and now >= self.deadline:
            self.deadline = now + BLOCKING_MAX_S
            if any(stream.awaited for stream in self._held if stream is not fullest):
                fullest.abort(Code.UNREAD, "it was left unread while other streams waited behind it")
                fullest = max(self._held, key=lambda stream: stream.unread)
        if not fullest or (fullest.unread <= CREDIT_MAX_BYTES and self.unread <= UNREAD_BYTES_MAX):
            self._stalled, self.deadline = False, None
