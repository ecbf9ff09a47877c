"""The life of one connection between two AIDs: handshake, stream 0, keeping alive, and the end.

No stream but the first is reported or opened until both certificates are verified and stream 0 is done.
"""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import partial
from typing import final

from a2al.core.addresses import Address, Path
from a2al.core.dht.records import Record
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation
from a2al.core.machine import Instant
from a2al.core.quic import control
from a2al.core.quic.engine.engine import DATAGRAM_BYTES, Engine
from a2al.core.quic.events import (
    Closed,
    Greeted,
    Output,
    Overdue,
    PunchReceived,
    StreamOpened,
    StreamReady,
    StreamsAvailable,
    Transmit,
    Welcomed,
)
from a2al.core.quic.liveness import Liveness
from a2al.core.quic.multiplexer import Multiplexer
from a2al.core.quic.patience import LATE_S, Progress, resending_s
from a2al.core.quic.slow_reader import SlowReaderDetector
from a2al.core.quic.stream import Stream
from a2al.core.quic.tls_identities import TlsIdentities

ESTABLISH_TIMEOUT_S = 10.0  # of silence
ESTABLISH_MAX_S = 60.0
UNUSED_MAX_S = 300.0
EARLY_BYTES_MAX = 128 * 1024


class Phase(Enum):
    HANDSHAKE = auto()
    GREETING = auto()
    GREETED = auto()  # waiting for our own `welcome`
    OPEN = auto()
    CLOSED = auto()


@final
class Connection:
    """Only the end that `dialled` opens streams, as with a2ald. That is the caller: in a punch, the one who
    is called may be QUIC's client.
    """

    def __init__(
        self,
        number: int,
        engine: Engine,
        parties: TlsIdentities,
        wake: Callable[["Connection"], None],
        lend: Callable[["Connection", int], int],
        now: float,
        *,
        dialled: bool,
        relayed: bool,
    ) -> None:
        self.number = number
        self.dialled = dialled
        self.relayed = relayed
        self.peer_relayed = False
        self.has_heard = False
        self.carries_calls = False  # the application sets this where a peer's own code may keep us waiting
        self.is_vouched = False  # the application sets this for a caller that it knows
        self.engine = engine
        self.phase = Phase.HANDSHAKE
        self.used_at = now
        self.takes_admission = True
        self.takes_letters = False
        self._parties = parties
        self._wake: Callable[[], None] = partial(wake, self)
        self._streams = Multiplexer(engine, self._wake, partial(lend, self), is_client=parties.is_client)
        self._liveness = Liveness(now, dialled=dialled)
        self._pace = SlowReaderDetector(now)
        self.establish_by = now + ESTABLISH_TIMEOUT_S
        self._is_overdue_unreported = False
        self._first_stream: Stream | None = None
        self._first_bytes = b""
        self._greeting: control.Greeting | None = None
        self._was_free = False
        self._large_at: Address | None = None  # the one address that is known to carry large datagrams

    def __repr__(self) -> str:
        return f"<connection {self.number}>"

    @property
    def local(self) -> AID:
        return self._parties.local

    @property
    def is_verified(self) -> bool:
        return self.engine.secured

    @property
    def peer(self) -> Delegation:
        """The verified peer's AID and key. It is known once `is_verified`."""
        assert self._parties.peer is not None
        return self._parties.peer

    @property
    def address(self) -> Address:
        return self.engine.peer_address

    @property
    def path(self) -> Path:
        return Path(self.address, self.relayed)

    @property
    def was_left_behind(self) -> bool:
        """Whether it died of a move while the peer was using it, which the peer cannot know."""
        return self._liveness.is_dead and self._liveness.is_doubted and not self.dialled and self.in_use

    @property
    def is_greeted(self) -> bool:
        return self._greeting is not None

    @property
    def is_direct(self) -> bool:
        return not (self.relayed or self.peer_relayed)

    @property
    def is_silent(self) -> bool:
        """Whether the peer is overdue with an acknowledgement, as one that has restarted is."""
        return self._liveness.is_silent

    @property
    def is_free(self) -> bool:
        """Whether `open_stream` may be called, and the stream would move."""
        usable = self.phase is Phase.OPEN and not self.engine.failure and not self._liveness.is_silent
        return usable and self.engine.has_stream_credit and self._streams.is_clear

    @property
    def is_roomy(self) -> bool:
        return self._streams.is_roomy

    @property
    def in_use(self) -> bool:
        return self._streams.in_use

    @property
    def is_flushing(self) -> bool:
        return self.phase is Phase.OPEN and not self.is_silent and self._streams.is_flushing

    @property
    def weight(self) -> int:
        """About how many bytes of memory the peer has made us hold, beyond an idle connection's."""
        backlog = self._streams.unsent if self._pace.is_lagging else 0
        return self._streams.weight + backlog + self.engine.undelivered + len(self._first_bytes)

    @property
    def deadline(self) -> float:
        deadline = self._liveness.deadline if self.phase is Phase.OPEN else self.establish_by
        for other in (self.engine.deadline, self._streams.deadline):
            if other is not None and other < deadline:
                deadline = other
        return deadline

    def progress(self, stream: Stream) -> Progress:
        engine = self.engine
        is_sending = bool(stream.unsent) or engine.awaits_ack
        return Progress(stream.sent + stream.received, engine.moved_bytes, engine.round_trip_s, is_sending)

    def open_stream(self) -> Stream:
        stream = self._streams.open()
        self._was_free = self._was_free and self.is_free
        return stream

    def welcome(self, listings: Iterable[Record] = (), *, takes_letters: bool = False) -> None:
        """Answer `Greeted`, with those of the local agent's listings that the peer does not have."""
        if self.phase is not Phase.GREETED:
            return
        greeting = self._greeting
        assert self._first_stream is not None and greeting is not None
        if not greeting.old_form:
            newer = tuple(record.encode() for record in listings if record.seq > greeting.held_seq)
            marks = greeting.stream_credit, takes_letters, self.relayed
            welcome = control.Welcome(self.address, newer, True, *marks)
            self._first_stream.write(welcome.encode())
        self._open(stream_credit=greeting.stream_credit)

    def wake_streams(self) -> None:
        """Report every stream as ready, so that whoever waits on one looks again."""
        self._streams.wake_all()
        self._wake()

    def doubt(self, now: float) -> None:
        """One end has moved. Test the path, and give it up soon if it is silent."""
        if self.phase is Phase.OPEN:
            self._liveness.handle_doubt(now)
            self.engine.ping()
            self._wake()

    def handle_peer_reached(self, now: float) -> None:
        """The peer has answered on another connection. If it is overdue on this one, it is not just busy."""
        if self._liveness.is_overdue:
            self.carries_calls = False
            if self.engine.room >= self.engine.datagram_bytes:  # or no ping could leave
                self.doubt(now)

    def close(self, reason: str) -> None:
        """End the connection. The peer is told the reason."""
        self.engine.close(reason)
        self._wake()

    def handle_datagrams(self, datagrams: list[bytes], source: Address, now: Instant) -> bool:
        self._parties.now = now
        if heard := self.engine.receive(datagrams, source, now.mono):
            self.has_heard = True
            if self.phase is not Phase.OPEN:
                self._extend_handshake(now.mono)
            if self._liveness.is_silent:
                self._streams.wake_all()
            self._liveness.handle_heard(now.mono)
        return heard

    def handle_timeout(self, now: float, late_s: float) -> None:
        self.engine.handle_timeout(now)
        if self.phase is not Phase.OPEN:
            if late_s > LATE_S:
                self.used_at += late_s
                self._extend_handshake(now)
            if now >= self.establish_by:
                self.close(f"there was no answer in {ESTABLISH_TIMEOUT_S:.0f} s")
        elif now >= self._liveness.deadline:
            self._check_health(now)

    def step(self, now: float, outputs: list[Output]) -> None:
        """Do all that can be done now, and add what comes of it to `outputs`."""
        if is_new := self.phase is Phase.HANDSHAKE and self.engine.secured and not self.engine.is_ending:
            self._begin_greeting()
        if self._large_at and self.address != self._large_at:
            self.close("the peer has moved, and large datagrams may not follow it")
        self._streams.step(now)
        if self._pace.is_due(now):
            self._pace.look(self._streams.sent, self._streams.unsent, now)
        if self.phase is Phase.GREETING:
            self._continue_greeting(outputs)
            if is_new and self._first_stream is None and not self._parties.is_client:
                outputs.append(PunchReceived(self))
        if self.engine.failure:
            self.engine.packetize(now)
            self._streams.fail(self.engine.failure)
        outputs += [Transmit(*batch, self.relayed) for batch in self.engine.take_datagrams()]
        if self.phase is Phase.OPEN:
            self._liveness.handle_sent(now, self.engine.awaits_ack, self.engine.round_trip_s)
            self._report_streams(now, outputs)
        if self.engine.failure:
            self.release()
            outputs.append(Closed(self, self.engine.failure))

    def release(self) -> None:
        """Leave no cycle, so that the engine's buffers go at once and not when the collector next runs."""
        self._streams.release(was_open=self.phase is Phase.OPEN)
        self.phase, self._wake = Phase.CLOSED, lambda: None

    def _extend_handshake(self, now: float) -> None:
        silence_s = ESTABLISH_TIMEOUT_S + resending_s(self.engine.measured_round_trip_s or 0)
        self.establish_by = min(now + silence_s, self.used_at + ESTABLISH_MAX_S)

    def _check_health(self, now: float) -> None:
        was_silent = self._liveness.is_silent
        has_calls = self.carries_calls and self.in_use
        if self._liveness.handle_timeout(now, may_be_busy=has_calls):
            self.engine.ping()
        self._is_overdue_unreported = (
            has_calls and self._liveness.is_overdue and not self._liveness.is_doubted
        )
        if self._liveness.is_dead:
            self.close("the peer has stopped answering")
        elif self._liveness.is_silent and not was_silent:
            self._streams.wake_all()
        elif self.in_use:
            self.used_at = now
        elif self.dialled and (now - self.used_at >= UNUSED_MAX_S or self._is_spent(now)):
            self.close("the connection is unused")

    def _is_spent(self, now: float) -> bool:
        # a2ald never returns the credit of some streams, so a connection to it can run out for good.
        return not self.engine.has_stream_credit and now - self.used_at >= ESTABLISH_TIMEOUT_S

    def _begin_greeting(self) -> None:
        self.phase = Phase.GREETING
        self._large_at = self.address if self.engine.datagram_bytes > DATAGRAM_BYTES else None
        if self.dialled:
            if not self.engine.has_stream_credit:
                self.close("the peer allows no streams")
                return
            self._first_stream = self._streams.open()
            self._first_stream.write(control.Greeting(self.peer.aid, 0, True, relayed=self.relayed).encode())
            self._first_stream.finish()

    def _continue_greeting(self, outputs: list[Output]) -> None:
        if self._streams.unread > EARLY_BYTES_MAX:
            self.close("too much was sent before stream 0 was done")
        stream = self._first_stream or next((s for s in self._streams.opened if s.id < 2), None)
        if stream is None or self.engine.failure:
            return
        self._first_stream = stream
        self._first_bytes += stream.read()
        try:
            if stream.read_fault or len(self._first_bytes) > control.GREETING_BYTES_MAX:
                raise Malformed("stream 0 was reset or is too long")
            if not self.dialled:
                self._take_greeting(control.read_greeting(self._first_bytes, stream.ended), outputs)
            elif stream.ended:
                welcome = control.read_welcome(self._first_bytes)
                self.takes_admission, self.takes_letters = welcome.takes_admission, welcome.takes_letters
                self.peer_relayed |= welcome.relayed
                self._open(stream_credit=welcome.stream_credit)
                outputs.append(Welcomed(self, welcome))
        except Malformed as error:
            self.close(str(error))

    def _take_greeting(self, greeting: control.Greeting | None, outputs: list[Output]) -> None:
        if greeting is None:
            return
        if greeting.target != self.local:
            raise Malformed("the route names another AID than the certificate that was served")
        self.phase, self._greeting = Phase.GREETED, greeting
        self.peer_relayed |= greeting.relayed
        outputs.append(Greeted(self, greeting))

    def _open(self, *, stream_credit: bool) -> None:
        assert self._first_stream is not None
        self._first_stream.close()
        self.phase, self._first_bytes = Phase.OPEN, b""
        if stream_credit:
            self._streams.use_stream_credit()

    def _report_streams(self, now: float, outputs: list[Output]) -> None:
        streams = self._streams
        for stream in streams.opened:
            if self.dialled:
                stream.abort()
            elif stream is not self._first_stream:
                outputs.append(StreamOpened(self, stream))
                del streams.ready[stream]
        if streams.ready:
            self.used_at = now
            outputs += [StreamReady(stream, stream.received) for stream in streams.ready]
        streams.opened, streams.ready = [], {}
        if self.dialled:
            was_free, self._was_free = self._was_free, self.is_free
            if self._was_free and not was_free:
                outputs.append(StreamsAvailable(self))
            if self._is_overdue_unreported:
                self._is_overdue_unreported = False
                outputs.append(Overdue(self))
