"""The life of one connection between two AIDs: handshake, stream 0, keeping alive, and the end.

No stream but the first is reported or opened until both certificates are verified and stream 0 is done.
"""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import partial
from typing import final

from a2al.core.addresses import Address
from a2al.core.dht.records import Record
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.proof import Grant
from a2al.core.instant import Instant
from a2al.core.quic import control
from a2al.core.quic.engine.engine import Engine
from a2al.core.quic.events import (
    Closed,
    Freed,
    Greeted,
    Output,
    StreamOpened,
    StreamReady,
    Transmit,
    Welcomed,
)
from a2al.core.quic.liveness import Liveness
from a2al.core.quic.multiplexer import Multiplexer
from a2al.core.quic.parties import Parties
from a2al.core.quic.stream import Stream

ESTABLISH_TIMEOUT_S = 10.0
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
    """Only the dialler opens streams, as with a2ald."""

    def __init__(
        self, number: int, engine: Engine, parties: Parties, wake: Callable[["Connection"], None], now: float
    ) -> None:
        self.number = number
        self.engine = engine
        self.phase = Phase.HANDSHAKE
        self.used_at = now
        self.takes_admission = True
        self.takes_letters = False
        self._parties = parties
        self._wake = partial(wake, self)
        self._streams = Multiplexer(engine, self._wake, is_client=parties.dialled)
        self._liveness = Liveness(now, dialled=parties.dialled)
        self._first_stream: Stream | None = None
        self._first_bytes = b""
        self._greeting: control.Greeting | None = None
        self._was_free = False

    def __repr__(self) -> str:
        return f"<connection {self.number}>"

    @property
    def dialled(self) -> bool:
        return self._parties.dialled

    @property
    def local(self) -> AID:
        return self._parties.local

    @property
    def is_verified(self) -> bool:
        return self.engine.secured

    @property
    def peer(self) -> Grant:
        """The verified peer's AID and key. It is known once `is_verified`."""
        assert self._parties.peer is not None
        return self._parties.peer

    @property
    def address(self) -> Address:
        return self.engine.peer_address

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
    def deadline(self) -> float:
        deadline = self._liveness.deadline if self.phase is Phase.OPEN else self.used_at + ESTABLISH_TIMEOUT_S
        for other in (self.engine.deadline, self._streams.deadline):
            if other is not None and other < deadline:
                deadline = other
        return deadline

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
            welcome = control.Welcome(self.address, newer, True, greeting.stream_credit, takes_letters)
            self._first_stream.write(welcome.encode())
        self._open(stream_credit=greeting.stream_credit)

    def wake_streams(self) -> None:
        """Report every stream as ready, so that whoever waits on one looks again."""
        self._streams.wake_all()
        self._wake()

    def close(self, reason: str) -> None:
        """End the connection. The peer is told the reason."""
        self.engine.close(reason)
        self._wake()

    def handle_datagrams(self, datagrams: list[bytes], source: Address, now: Instant) -> bool:
        self._parties.wall = now.wall
        if heard := self.engine.receive(datagrams, source, now.mono):
            if self._liveness.is_silent:
                self._streams.wake_all()
            self._liveness.handle_heard(now.mono)
        return heard

    def handle_timeout(self, now: float) -> None:
        self.engine.handle_timeout(now)
        if self.phase is not Phase.OPEN:
            if now >= self.used_at + ESTABLISH_TIMEOUT_S:
                self.close(f"there was no answer in {ESTABLISH_TIMEOUT_S:.0f} s")
        elif now >= self._liveness.deadline:
            self._check_health(now)

    def step(self, now: float, outputs: list[Output]) -> None:
        """Do all that can be done now, and add what comes of it to `outputs`."""
        if self.phase is Phase.HANDSHAKE and self.engine.secured and not self.engine.is_ending:
            self._begin_greeting()
        self._streams.step(now)
        if self.phase is Phase.GREETING:
            self._continue_greeting(outputs)
        if self.engine.failure:
            self.engine.packetize(now)
            self._streams.fail(self.engine.failure)
        outputs += [Transmit(*batch) for batch in self.engine.take_datagrams()]
        if self.phase is Phase.OPEN:
            self._liveness.handle_sent(now, self.engine.awaits_ack, self.engine.round_trip_s)
            self._report_streams(now, outputs)
        if self.engine.failure:
            self.phase = Phase.CLOSED
            outputs.append(Closed(self, self.engine.failure))

    def _check_health(self, now: float) -> None:
        was_silent = self._liveness.is_silent
        if self._liveness.handle_timeout(now):
            self.engine.ping()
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
        if self.dialled:
            if not self.engine.has_stream_credit:
                self.close("the peer allows no streams")
                return
            self._first_stream = self._streams.open()
            self._first_stream.write(control.Greeting(self.peer.aid, stream_credit=True).encode())
            self._first_stream.finish()

    def _continue_greeting(self, outputs: list[Output]) -> None:
        if self._streams.unread > EARLY_BYTES_MAX:
            self.close("too much was sent before stream 0 was done")
        stream = self._first_stream or next((s for s in self._streams.opened if s.id == 0), None)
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
                outputs.append(Freed(self))
