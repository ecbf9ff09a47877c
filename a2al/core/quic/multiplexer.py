"""The multiplexer shares one connection's window between its streams, and pushes back on a fast sender.

The engine can withhold credit only from the whole connection. So two of our nodes grant each other credit
for each stream, on a one-way stream of their own, and a slow reader holds up nobody else. Any other peer
meets the fallback: the connection stalls until the reader catches up, and an unread stream is stopped only
if it keeps another reader waiting.
"""

import struct
from collections.abc import Callable

from a2al.core.quic.control import StreamErrorCode
from a2al.core.quic.engine.engine import DATAGRAM_BYTES, Engine
from a2al.core.quic.engine.events import Finished, Received, Reset, Stopped, StreamEvent
from a2al.core.quic.stream import (
    BACKLOG_BYTES,
    CREDIT_MAX_BYTES,
    FIRST_CREDIT_BYTES,
    UNLIMITED,
    Stream,
    StreamFault,
)
from a2al.core.quic.withdrawal import SeenStreams

# For the connection: how much may be unread, or under stream credit how much its windows may grow in all.
UNREAD_BYTES_MAX = 32 * 2**20
BLOCKING_MAX_S = 5.0
FIN_DELAY_MAX_S = 0.25
REPLY_WAIT_S = 0.01  # for which what we owe after a short message waits for something to go with
SHORT_BYTES_MAX = 1000
UNCLOSED_MAX = 256  # a peer's streams that the application has not closed, which resets do not free
STREAM_WEIGHT_BYTES = 16 * 1024  # a handler's task and its parser
BURST_BYTES = 256 * 1024  # sent in one step, so that other connections get their turn
_GRANT = struct.Struct(">QQ")  # a stream's id, and how many bytes may be sent on it in all
_BUSY_BYTES = 512 * 1024


class Multiplexer:
    """All the streams of one connection, and the flow control between them.

    It calls `wake` when `step` has work to do, and `borrow` to ask how far the node lets a window grow.
    `opened` and `ready` collect the streams that the connection has yet to report.
    """

    def __init__(
        self, engine: Engine, wake: Callable[[], None], borrow: Callable[[int], int], *, is_client: bool
    ) -> None:
        self.engine = engine
        self.opened: list[Stream] = []
        self.ready: dict[Stream, None] = {}
        self.deadline: float | None = None  # of a stall
        self.send_by: float | None = None  # while sending is put off
        self.wake = wake
        self._borrow = borrow
        self._parity = 0 if is_client else 1
        self._live: dict[int, Stream] = {}  # those that the engine knows
        self.seen = SeenStreams(first_id=1 - self._parity)
        self.accepts = True  # new streams from the peer
        self._unclosed: dict[Stream, None] = {}  # by the application
        self._theirs: dict[Stream, None] = {}  # those of them that the peer opened
        self._sending: dict[Stream, None] = {}
        self._fins: dict[int, float | None] = {}  # held back, each since when
        self.unread = 0
        self.sent = 0
        self.added_count = 0
        self._unacknowledged = 0  # bytes that have come since sending was put off
        self._lent = 0
        self._stalled = False
        self._first_credit = UNLIMITED  # until both ends agree on stream credit
        self._grants_out: Stream | None = None
        self._grants_in = b""
        self._is_released = False

    @property
    def in_use(self) -> bool:
        return bool(self._unclosed) or self.is_flushing

    @property
    def is_serving(self) -> bool:
        """Whether the application has a stream that the peer opened."""
        return bool(self._theirs)

    @property
    def own_count(self) -> int:
        """How many streams we have opened and not closed."""
        return len(self._unclosed) - len(self._theirs)

    @property
    def has_stream_credit(self) -> bool:
        """Whether each stream has a window of its own."""
        return self._first_credit < UNLIMITED

    @property
    def is_flushing(self) -> bool:
        """Whether a stream that the application has finished with still has bytes on their way."""
        return any(
            stream in self._sending
            or stream.unsent
            or self.engine.unsent(stream.id)
            or self.engine.awaits_ack
            for stream in self._live.values()
            if stream.finishing and not stream.write_fault
        )

    def is_live(self, stream: Stream) -> bool:
        """Whether the engine has yet to finish with a stream."""
        return stream.id in self._live

    @property
    def is_clear(self) -> bool:
        """Whether a new stream would move freely, and would be in nobody's way."""
        if self._first_credit < UNLIMITED:
            return True
        return self.unread + sum(stream.unsent for stream in self._sending) < _BUSY_BYTES

    @property
    def has_spare_window(self) -> bool:
        """Whether a new stream's window could grow to its full size."""
        return UNREAD_BYTES_MAX - self._lent >= 2 * CREDIT_MAX_BYTES

    @property
    def weight(self) -> int:
        """About how much memory the peer's streams use: each one's unhandled bytes, or window's growth."""
        weight = STREAM_WEIGHT_BYTES * len(self._theirs)
        first_credit = self._first_credit
        for stream in self._theirs:
            weight += max(stream.received - stream._handled, stream._window - first_credit)
        return weight + (self._grants_out.unsent if self._grants_out else 0)

    @property
    def unsent(self) -> int:
        """How many bytes wait to be sent on the peer's streams."""
        return sum(stream.unsent for stream in self._live.values() if not stream.is_ours)

    def is_ours(self, stream_id: int) -> bool:
        return stream_id & 1 == self._parity

    def use_stream_credit(self) -> None:
        """Give each stream its own window, as both ends have agreed."""
        self._first_credit = FIRST_CREDIT_BYTES
        for stream in self._unclosed:
            stream._limit(FIRST_CREDIT_BYTES)

    def open(self) -> Stream:
        return self._add(self.engine.open_stream())

    def schedule(self, stream: Stream) -> None:
        self._sending[stream] = None
        self.wake()

    def schedule_last_fin(self, stream: Stream) -> None:
        """Have a FIN sent that only ends an exchange, together with whatever has been put off."""
        self._sending[stream] = None
        if self.send_by is None:
            self.wake()

    def send_fin(self, stream: Stream) -> None:
        """End a stream whose bytes have all been fed, or put that off if the engine could lose the FIN."""
        if stream.sent and self.engine.could_lose_fin(stream.id):
            self._fins.setdefault(stream.id, None)
        else:
            self.engine.send(stream.id, b"", True)

    def lend(self, stream: Stream, wanted: int) -> int:
        """Return how much a stream's window may grow. No stream takes more than half of what is left."""
        share = min(wanted, (UNREAD_BYTES_MAX - self._lent) // 2)
        if not stream.is_ours:
            share = self._borrow(share)
        self._lent += share
        return share

    def grant(self, stream_id: int, limit: int) -> None:
        """Tell the peer how many bytes it may send on a stream, in all."""
        if self.engine.failure:
            return
        if self._grants_out is None:
            self._grants_out = Stream(self, self.engine.open_stream(one_way=True), UNLIMITED)
        self._grants_out.write(_GRANT.pack(stream_id, limit))

    def refuse_unanswered(self) -> bool:
        """Take no more streams, and have the peer repeat any that have no answer. Say if there were any."""
        self.accepts = False
        unanswered = [stream for stream in self._theirs if not (stream.sent or stream.unsent)]
        for stream in unanswered:
            stream.abort(StreamErrorCode.RESTARTING)
        return bool(unanswered)

    def handle_read(self, size: int) -> None:
        self.unread -= size
        if self._stalled or (self._first_credit == UNLIMITED and self.unread + size >= _BUSY_BYTES):
            self.wake()

    def handle_closed(self, stream: Stream) -> None:
        if stream in self._unclosed:
            del self._unclosed[stream]
            self._theirs.pop(stream, None)
            self.unread -= stream.unread
            self._lent -= stream._window - self._first_credit
        if self.send_by is None:
            self.wake()
        if not self._is_released:
            self.ready[stream] = None

    def abort_theirs(self, code: int, reason: str) -> bool:
        """Abort those of the peer's streams that take up memory. Return whether there were any."""
        sending = [stream for stream in self._live.values() if stream.unsent and not stream.is_ours]
        streams = dict.fromkeys([*self._theirs, *sending])
        for stream in streams:
            stream.abort(code, reason)
        return bool(streams)

    def wake_all(self) -> None:
        self.ready |= self._unclosed

    def fail(self, reason: str) -> None:
        self._sending.clear()
        for stream in [*self._unclosed, *self._live.values()]:
            self.ready[stream] = None
            stream._fail_reading(StreamFault(reason))
            stream._fail_writing(StreamFault(reason))

    def release(self, *, was_open: bool) -> None:
        """After the end, keep only the streams that the application has yet to close."""
        self._is_released = True
        self.wake = lambda: None
        self._borrow = lambda wanted: 0
        self.opened = []
        self.ready = {}
        self._live = {}
        self._grants_out = None
        if not was_open:
            self._unclosed = {}
            self._theirs = {}
        self.engine.release()

    def step(self, now: float) -> None:
        """Take the engine's events, and then give it what there is to send."""
        if self._stalled:
            self._check_stall(now)
        has_events = False
        unread_before = self.unread
        for event in self.engine.events(now, wanted=not self._stalled):
            self._handle(event)
            has_events = True
            if self._stalled and not self.engine.is_ending:
                self.deadline = now + BLOCKING_MAX_S
                break
        if has_events and self.ready and not self._sending:
            # What we now owe can go with the application's answer. A short message may well be all that the
            # peer has to say, so it is not worth another step to acknowledge it at once.
            self._unacknowledged += self.unread - unread_before
            if self.send_by is None:
                self.send_by = now + REPLY_WAIT_S
            if self._unacknowledged > SHORT_BYTES_MAX or self._fins or now >= self.send_by:
                self.wake()
            return
        self.send_by = None
        self._unacknowledged = 0
        if self._fins:
            self._release_fins(now)
        budget = BURST_BYTES
        datagram_bytes = self.engine.datagram_bytes
        while self._sending and budget > 0:
            capacity = min(self.engine.free_window, BURST_BYTES)
            if capacity < datagram_bytes:
                break
            fed = self._feed(capacity)
            self.engine.packetize(now)
            if not fed:
                return
            budget -= fed
        self.engine.packetize(now)
        if self._sending and budget <= 0:
            self.wake()

    def _release_fins(self, now: float) -> None:
        """Send the FINs that were put off, once all before them is acknowledged.

        A busy connection always has something unacknowledged, so they also go after a time.
        """
        self.engine.packetize(now)
        delay_max_s = max(FIN_DELAY_MAX_S, 8 * self.engine.round_trip_s)
        for stream_id, since in list(self._fins.items()):
            if since is None:
                since = self._fins[stream_id] = now
            if not self.engine.awaits_ack or now >= since + delay_max_s:
                del self._fins[stream_id]
                self.engine.send(stream_id, b"", True)

    def _feed(self, capacity: int) -> int:
        """Give the engine about `capacity` bytes, in equal shares from each stream. Return how many."""
        share = max(DATAGRAM_BYTES - 64, capacity // len(self._sending))
        total = 0
        for stream in list(self._sending):
            if total >= capacity:
                break
            del self._sending[stream]
            backed_up = stream.unsent > BACKLOG_BYTES
            fed, more = stream._feed(share)
            total += fed
            self.sent += fed
            if more:
                self._sending[stream] = None  # at the back
            if backed_up and stream.unsent <= BACKLOG_BYTES:
                self.ready[stream] = None
        return total

    def _add(self, stream_id: int) -> Stream:
        self._live[stream_id] = stream = Stream(self, stream_id, self._first_credit)
        self._unclosed[stream] = None
        self.added_count += 1
        return stream

    def _handle(self, event: StreamEvent) -> None:
        if event.stream & 2:  # a one-way stream, which can only carry grants
            if isinstance(event, Received):
                self._handle_grants(event)
            return
        if isinstance(event, Finished):
            self._live.pop(event.stream, None)
            return
        stream = self._live.get(event.stream)
        if stream is None:
            # An unknown id need not be new: the engine reports a repeated STOP_SENDING for a finished stream.
            if self.is_ours(event.stream) or not self.accepts or not self.seen.add(event.stream):
                return
            stream = self._accept(event.stream)
        match event:
            case Received(_, data, fin):
                before = stream.unread
                stream._handle_data(data, fin)
                self.unread += stream.unread - before
                if stream.received > stream._granted:
                    self.engine.close("a stream was sent more than its credit")
                elif self._first_credit == UNLIMITED:
                    self._stalled = stream.unread > CREDIT_MAX_BYTES or self.unread > UNREAD_BYTES_MAX
            case Reset(_, code):
                stream._fail_reading(StreamFault("the peer reset the stream", code))
            case Stopped(_, code):
                stream._fail_writing(StreamFault("the peer has stopped reading", code))
        self.ready[stream] = None

    def _accept(self, stream_id: int) -> Stream:
        stream = self._add(stream_id)
        self._theirs[stream] = None
        if stream_id in self.seen.withdrawn:
            self.seen.withdrawn.remove(stream_id)
            stream.abort()
        elif len(self._theirs) > UNCLOSED_MAX:
            stream.abort(StreamErrorCode.OVERLOADED)
        else:
            self.opened.append(stream)
        return stream

    def _handle_grants(self, event: Received) -> None:
        if self._first_credit == UNLIMITED or event.stream > 3:
            self.engine.stop(event.stream, StreamErrorCode.DONE)
            return
        data = self._grants_in + event.data
        whole = len(data) - len(data) % _GRANT.size
        self._grants_in = data[whole:]
        for stream_id, limit in _GRANT.iter_unpack(data[:whole]):
            stream = self._live.get(stream_id)
            if stream and limit > stream._credit:
                stream._credit = limit
                if stream.unsent:
                    self._sending[stream] = None

    def _check_stall(self, now: float) -> None:
        """End the stall if the reader has caught up, or has kept another waiting too long."""
        fullest = max(self._unclosed, key=lambda stream: stream.unread, default=None)
        if fullest and self.deadline is not None and now >= self.deadline:
            self.deadline = now + BLOCKING_MAX_S
            if any(stream._awaited for stream in self._unclosed if stream is not fullest):
                fullest.abort(
                    StreamErrorCode.UNREAD, "it was left unread while other streams waited behind it"
                )
                fullest = max(self._unclosed, key=lambda stream: stream.unread)
        if not fullest or (fullest.unread <= CREDIT_MAX_BYTES and self.unread <= UNREAD_BYTES_MAX):
            self._stalled = False
            self.deadline = None
