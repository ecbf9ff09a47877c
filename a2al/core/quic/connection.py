"""The life of one connection between two AIDs: the handshake, stream 0, keeping alive, and the close.

On stream 0 the dialler sends a `Greeting` and the acceptor answers with a `Welcome`. No other stream is
reported until both certificates are verified and that exchange is done.

Two whole nodes agree in the handshake that their connection is *two-way*. Either may then open streams, and
the dialler may send its first ones with its greeting.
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
from a2al.core.quic.certificates import TlsIdentities
from a2al.core.quic.engine.engine import DATAGRAM_BYTES, Engine
from a2al.core.quic.events import (
    Closed,
    Greeted,
    Output,
    PeerOverdue,
    PunchReceived,
    StreamOpened,
    StreamReady,
    StreamsAvailable,
    Transmit,
    Welcomed,
)
from a2al.core.quic.multiplexer import Multiplexer
from a2al.core.quic.stream import Stream
from a2al.core.quic.timeouts import LATE_S, Liveness, SlowReaderDetector, StreamProgress, resend_allowance_s

ESTABLISH_TIMEOUT_S = 10.0  # of silence
ESTABLISH_MAX_S = 60.0
UNUSED_MAX_S = 300.0
EARLY_BYTES_MAX = 128 * 1024  # on other streams, before stream 0 is done
# The code with which a two-way connection is closed is this, plus the id of the first stream that is unseen.
_UNSEEN_CODE = 0x1000


class ConnectionPhase(Enum):
    """How far a connection has come."""

    HANDSHAKE = auto()
    GREETING = auto()  # waiting for the peer's half of stream 0
    GREETED = auto()  # waiting for our own `welcome`
    OPEN = auto()
    CLOSED = auto()


@final
class Connection:
    """One QUIC connection between an AID of ours and a peer. A `QuicEndpoint` makes and owns it.

    Only the end that dialled opens streams, as with a2ald. That end is the caller, and is not always QUIC's
    client: see `QuicEndpoint.offer`. Drain the endpoint after calling any method. Attributes are read-only.

    Attributes:
        dialled: Whether we are the caller.
        is_two_way: Whether the other end may open streams too. That is so only between two whole nodes.
        takes_admission: Whether the peer that we dialled expects an `AdmissionRequest` on a service stream.
            If it does not, the service's own bytes start the stream.
        takes_letters: Whether the peer that we dialled takes this library's own format of messages.
        takes_all_letters: Whether it also takes the kinds of letter that release 0.1.0 does not.
        is_trusted: What `set_trusted` last said.
        used_at: About when one of its streams was last in use, on the monotonic clock.
    """

    def __init__(
        self,
        number: int,
        engine: Engine,
        identities: TlsIdentities,
        wake: Callable[["Connection"], None],
        lend: Callable[["Connection", int], int],
        now: float,
        *,
        dialled: bool,
        relayed: bool,
    ) -> None:
        self.dialled = dialled
        self.is_two_way = False
        self.takes_admission = True
        self.takes_letters = False
        self.takes_all_letters = False
        self.is_trusted = False
        self.used_at = now
        self._number = number
        self._engine = engine
        self._identities = identities
        self._phase = ConnectionPhase.HANDSHAKE
        self._relayed = relayed
        self._peer_relayed = False
        self._has_heard = False  # any datagram that was really from the peer
        self._peer_may_be_busy = False
        self._establish_by = now + ESTABLISH_TIMEOUT_S
        self._wake: Callable[[], None] = partial(wake, self)
        self._streams = Multiplexer(engine, self._wake, partial(lend, self), is_client=identities.is_client)
        self._liveness = Liveness(now, dialled=dialled)
        self._slow_reader = SlowReaderDetector(now)
        self._is_overdue_unreported = False
        self._first_stream: Stream | None = None
        self._first_bytes = b""
        self._greeting: control.Greeting | None = None
        self._was_free = False
        self._is_calling = dialled
        self._large_at: Address | None = None  # the one address that is known to carry large datagrams

    def __repr__(self) -> str:
        return f"<connection {self._number}>"

    @property
    def local(self) -> AID:
        """The AID at our end."""
        return self._identities.local

    @property
    def is_verified(self) -> bool:
        """Whether the handshake is complete, so that `peer` is known."""
        return self._engine.secured

    @property
    def peer(self) -> Delegation:
        """The peer's AID and key, as its certificate proved. Read it only once `is_verified` is true."""
        if self._identities.peer is None:
            raise RuntimeError("The peer is not known until the handshake is complete. See `is_verified`.")
        return self._identities.peer

    @property
    def address(self) -> Address:
        """Where the peer is now."""
        return self._engine.peer_address

    @property
    def path(self) -> Path:
        """The peer's address, and whether we reach it through our relay."""
        return Path(self.address, self._relayed)

    @property
    def is_direct(self) -> bool:
        """Whether neither end is known to use a relay."""
        return not (self._relayed or self._peer_relayed)

    @property
    def is_greeted(self) -> bool:
        """Whether `Greeted` has been reported for it."""
        return self._greeting is not None

    @property
    def is_free(self) -> bool:
        """Whether `open_stream` may be called, and the stream would move. See `StreamsAvailable`."""
        if not self._may_open or self._engine.failure or self._liveness.is_silent:
            return False
        return self._engine.has_stream_credit and self._streams.is_clear

    @property
    def is_calling(self) -> bool:
        """Whether we have dialled the peer, or have opened a stream to it."""
        return self._is_calling

    @property
    def has_had_streams(self) -> bool:
        """Whether either end has opened any stream but stream 0."""
        return self._streams.added_count > 1

    @property
    def is_flushing(self) -> bool:
        """Whether a finished stream still has bytes on their way to a peer that is answering."""
        return self._phase is ConnectionPhase.OPEN and not self._is_silent and self._streams.is_flushing

    @property
    def failure(self) -> str | None:
        """Why the connection has ended, or None while it lasts."""
        return self._engine.failure

    @property
    def was_lost_in_move(self) -> bool:
        """Whether it died under `probe_path` while the peer was calling us on it.

        The peer cannot know that. Dialling the peer makes it give up its end.
        """
        is_called = self._streams.is_serving if self._is_calling else self._in_use
        return self._liveness.is_dead and self._liveness.is_probing and is_called

    @property
    def round_trip_s(self) -> float:
        """The smoothed round-trip time."""
        return self._engine.round_trip_s

    @property
    def moved_bytes(self) -> int:
        """About how many bytes of content have arrived or have been acknowledged, in all."""
        return self._engine.moved_bytes

    def open_stream(self) -> Stream:
        """Open a stream on a connection that we dialled. The peer hears of it when something is written.

        Check `is_free` first. If the peer allows no more streams, the connection fails. On a connection that
        has ended, the stream has both its faults from the start.

        Raises:
            RuntimeError: `Welcomed` has not come yet.
        """
        if not self._may_open and not self._engine.failure:
            raise RuntimeError("The connection is not open yet. Wait for `Welcomed`.")
        self._is_calling = True
        stream = self._streams.open()
        if self._engine.failure:
            self._streams.fail(self._engine.failure)
        if self._was_free:
            self._was_free = self.is_free
        return stream

    def welcome(self, listings: Iterable[Record] = (), *, takes_letters: bool = False) -> None:
        """Accept the peer, in answer to `Greeted`. At any other time it does nothing.

        Args:
            listings: The local agent's listings. Those that the peer lacks are sent to it.
            takes_letters: Whether to say that the local agent takes this library's own format of messages.
        """
        if self._phase is not ConnectionPhase.GREETED:
            return
        greeting = self._greeting
        assert self._first_stream is not None and greeting is not None
        welcome = control.Welcome(
            seen_as=self.address,
            listings=tuple(record.encode() for record in listings if record.seq > greeting.held_seq),
            takes_admission=True,
            stream_credit=greeting.stream_credit,
            takes_letters=takes_letters,
            relayed=self._relayed,
            takes_all_letters=takes_letters,
        )
        self._first_stream.write(welcome._encode())
        self._open(stream_credit=greeting.stream_credit)

    def set_trusted(self, is_trusted: bool) -> None:
        """Say whether the peer that dialled us is one that we know.

        Untrusted connections share a limit on memory, and the heaviest are closed when it is passed.

        Args:
            is_trusted: True exempts this connection from that limit.
        """
        self.is_trusted = is_trusted

    def allow_busy_peer(self) -> None:
        """Say that the connection carries calls, so the peer's own code may block its event loop.

        While streams are open, the peer may then be silent for 150 s instead of 30 s.
        """
        self._peer_may_be_busy = True

    def handle_peer_relayed(self) -> None:
        """Record that the peer's address is a relay's. a2ald does not say so on stream 0."""
        self._peer_relayed = True

    def probe_path(self, now: Instant) -> None:
        """Ping the peer, and close within a few seconds if it is silent. Call it when either end has moved.

        Args:
            now: The current time.
        """
        if self._phase is ConnectionPhase.OPEN:
            self._liveness.start_probing(now.mono)
            self._engine.ping()
            self._wake()

    def close(self, reason: str) -> None:
        """End the connection and all its streams at once. `Closed` follows.

        Args:
            reason: What the peer is told.
        """
        code = 0
        if self.is_two_way:
            self._streams.accepts = False
            code = _UNSEEN_CODE + self._streams.seen.next_id
        self._engine.close(reason, code)
        self._wake()

    # The rest is for the endpoint and the other modules of this package.

    @property
    def _is_called(self) -> bool:
        """Whether the peer has dialled us, or has opened a stream on the connection that we dialled."""
        return not self.dialled or self._streams.seen.next_id > 1

    @property
    def _may_open(self) -> bool:
        is_early = self.is_two_way and self.dialled and self._phase is ConnectionPhase.GREETING
        return self._phase is ConnectionPhase.OPEN or is_early

    @property
    def _is_silent(self) -> bool:
        """Whether the peer is late with an acknowledgement, as one that has restarted is."""
        return self._liveness.is_silent

    @property
    def _in_use(self) -> bool:
        return self._streams.in_use

    @property
    def _weight(self) -> int:
        """About how many bytes of memory the peer has made us use, beyond an idle connection's."""
        backlog = self._streams.unsent if self._slow_reader.is_lagging else 0
        if self.dialled:  # what waits in the engine is mostly what we have asked for
            return self._streams.weight + backlog
        return self._streams.weight + backlog + self._engine.undelivered + len(self._first_bytes)

    @property
    def _deadline(self) -> float:
        deadline = self._liveness.deadline if self._phase is ConnectionPhase.OPEN else self._establish_by
        for other in (self._engine.deadline, self._streams.deadline, self._streams.send_by):
            if other is not None and other < deadline:
                deadline = other
        return deadline

    def _progress(self, stream: Stream) -> StreamProgress:
        engine = self._engine
        is_sending = bool(stream.unsent) or engine.awaits_ack
        stream_bytes = stream.sent + stream.received
        return StreamProgress(stream_bytes, engine.moved_bytes, engine.round_trip_s, is_sending)

    def _shed_streams(self) -> bool:
        """Reset the peer's streams, if it has any and closing would cut ours too. Return whether it had."""
        streams = self._streams
        if self._phase is not ConnectionPhase.OPEN or not streams.own_count:
            return False
        return streams.abort_theirs(control.StreamErrorCode.OVERLOADED, "the node has too much memory in use")

    def _was_never_seen(self, stream: Stream) -> bool:
        """Whether the peer has said, in closing the connection, that it had not seen a stream of ours."""
        code = self._engine.peer_close_code or 0
        return self._engine.was_refused or _UNSEEN_CODE <= code <= _UNSEEN_CODE + stream.id

    def _alive_at(self) -> Instant:
        """The latest moment at which the peer is known to have been there."""
        heard = self._identities.now
        lag_s = heard.mono - self._liveness.alive_at
        return Instant(heard.mono - lag_s, heard.wall - lag_s)

    def _wake_streams(self) -> None:
        """Report every stream as ready, so that whoever waits on one looks again."""
        self._streams.wake_all()
        self._wake()

    def _handle_peer_reached(self, now: Instant) -> None:
        """The peer has answered on another connection. If it is overdue on this one, it is not just busy."""
        if self._liveness.is_overdue:
            self._peer_may_be_busy = False
            if self._engine.free_window >= self._engine.datagram_bytes:  # or no ping could leave
                self.probe_path(now)

    def _handle_datagrams(self, datagrams: list[bytes], source: Address, now: Instant) -> bool:
        """Return whether any of the datagrams was really from the peer."""
        self._identities.now = now
        if not self._engine.receive(datagrams, source, now.mono):
            return False
        self._handle_heard(now.mono)
        return True

    def _handle_heard(self, now: float) -> None:
        self._has_heard = True
        if self._phase is not ConnectionPhase.OPEN:
            self._extend_handshake(now)
        if self._liveness.is_silent:
            self._streams.wake_all()
        self._liveness.handle_heard(now)

    def _handle_timeout(self, now: float, late_s: float) -> None:
        if self._engine.handle_timeout(now):
            self._handle_heard(now)
        if self._phase is not ConnectionPhase.OPEN:
            if late_s > LATE_S:  # our own event loop was blocked, which is not the peer's fault
                self.used_at += late_s
                self._extend_handshake(now)
            if now >= self._establish_by:
                self.close(f"there was no answer in {ESTABLISH_TIMEOUT_S:.0f} s")
        elif now >= self._liveness.deadline:
            self._check_health(now)

    def _step(self, now: float, outputs: list[Output]) -> None:
        """Do all that can be done now, and add what comes of it to `outputs`."""
        engine = self._engine
        is_newly_secured = (
            self._phase is ConnectionPhase.HANDSHAKE and engine.secured and not engine.is_ending
        )
        if is_newly_secured:
            self._begin_greeting()
        if self._large_at and self.address != self._large_at:
            self.close("the peer has moved, and large datagrams may not follow it")
        self._streams.step(now)
        if self._slow_reader.is_due(now):
            self._slow_reader.check(self._streams.sent, self._streams.unsent, now)
        if self._phase is ConnectionPhase.GREETING:
            self._continue_greeting(outputs)
            if is_newly_secured and self._first_stream is None and not self._identities.is_client:
                outputs.append(PunchReceived(self))
        if engine.failure:
            engine.packetize(now)
            self._streams.fail(engine.failure)
        for datagrams, address in engine.take_datagrams():
            outputs.append(Transmit(datagrams, address, self._relayed))
        if self._phase is ConnectionPhase.OPEN:
            if not self._liveness.awaits_ack and engine.awaits_ack:
                self._liveness.handle_sent(now, engine.round_trip_s)
            if self._streams.opened:
                self._report_opened(outputs)
        if self._may_open:
            self._report_streams(now, outputs)
        if engine.failure:
            self._release()
            outputs.append(Closed(self, engine.failure))

    def _release(self) -> None:
        """Break every cycle, so that the engine's buffers go at once and not when the collector next runs."""
        self._streams.release(was_open=self._may_open)
        self._phase = ConnectionPhase.CLOSED
        self._wake = lambda: None

    def _extend_handshake(self, now: float) -> None:
        silence_s = ESTABLISH_TIMEOUT_S + resend_allowance_s(self._engine.measured_round_trip_s or 0)
        self._establish_by = min(now + silence_s, self.used_at + ESTABLISH_MAX_S)

    def _check_health(self, now: float) -> None:
        liveness = self._liveness
        was_silent = liveness.is_silent
        has_calls = self._peer_may_be_busy and self._in_use
        if liveness.handle_timeout(now, may_be_busy=has_calls):
            self._engine.ping()
        is_overdue = liveness.is_overdue and not liveness.is_probing
        self._is_overdue_unreported = has_calls and self._is_calling and is_overdue
        if liveness.is_dead:
            self.close("the peer has stopped answering")
        elif liveness.is_silent and not was_silent:
            self._streams.wake_all()
        elif self._in_use:
            self.used_at = now
        elif self.dialled and (now - self.used_at >= UNUSED_MAX_S or self._is_out_of_streams(now)):
            self.close("the connection is unused")

    def _is_out_of_streams(self, now: float) -> bool:
        # a2ald never returns the credit of some streams, so a connection to it can run out for good.
        return not self._engine.has_stream_credit and now - self.used_at >= ESTABLISH_TIMEOUT_S

    def _begin_greeting(self) -> None:
        self._phase = ConnectionPhase.GREETING
        self._large_at = self.address if self._engine.datagram_bytes > DATAGRAM_BYTES else None
        if self._identities.peer_ticket:
            self.is_two_way = True
            self.takes_letters = True
            self.takes_all_letters = True
            self._streams.use_stream_credit()
        if not self.dialled:
            return
        if not self._engine.has_stream_credit:
            self.close("the peer allows no streams")
            return
        greeting = control.Greeting(self.peer.aid, stream_credit=True, relayed=self._relayed)
        self._first_stream = self._streams.open()
        self._first_stream.write(greeting._encode())
        self._first_stream.finish()

    def _continue_greeting(self, outputs: list[Output]) -> None:
        if self._streams.unread > EARLY_BYTES_MAX and not self.is_two_way:  # where credit is the limit
            self.close("too much was sent before stream 0 was done")
        # The caller's first stream has the id 1 if the caller is QUIC's server.
        stream = self._first_stream or next((one for one in self._streams.opened if one.id < 2), None)
        if stream is None or self._engine.failure:
            return
        self._first_stream = stream
        self._first_bytes += stream.read()
        try:
            if stream.read_fault or len(self._first_bytes) > control.GREETING_BYTES_MAX:
                raise Malformed("stream 0 was reset or is too long")
            if not self.dialled:
                self._take_greeting(control.read_greeting(self._first_bytes, stream.ended), outputs)
            elif stream.ended:
                self._take_welcome(control.read_welcome(self._first_bytes), outputs)
        except Malformed as error:
            self.close(str(error))

    def _take_greeting(self, greeting: control.Greeting | None, outputs: list[Output]) -> None:
        if greeting is None:
            return
        if greeting.target != self.local:
            raise Malformed("the route names another AID than the certificate that was served")
        self._phase = ConnectionPhase.GREETED
        self._greeting = greeting
        self._peer_relayed |= greeting.relayed
        outputs.append(Greeted(self, greeting))

    def _take_welcome(self, welcome: control.Welcome, outputs: list[Output]) -> None:
        self.takes_admission = welcome.takes_admission
        self.takes_letters = welcome.takes_letters
        self.takes_all_letters = welcome.takes_all_letters
        self._peer_relayed |= welcome.relayed
        self._open(stream_credit=welcome.stream_credit)
        outputs.append(Welcomed(self, welcome))

    def _open(self, *, stream_credit: bool) -> None:
        assert self._first_stream is not None
        self._first_stream.close()
        self._phase = ConnectionPhase.OPEN
        self._first_bytes = b""
        if stream_credit and not self.is_two_way:
            self._streams.use_stream_credit()

    def _report_opened(self, outputs: list[Output]) -> None:
        streams = self._streams
        for stream in streams.opened:
            if self.dialled and not self.is_two_way:
                stream.abort()  # only the caller may open streams
            elif stream is not self._first_stream:
                outputs.append(StreamOpened(self, stream))
                streams.ready.pop(stream, None)
        streams.opened = []

    def _report_streams(self, now: float, outputs: list[Output]) -> None:
        streams = self._streams
        if streams.ready:
            self.used_at = now
            outputs += [StreamReady(stream, stream.received) for stream in streams.ready]
            streams.ready = {}
        if self.dialled or self.is_two_way:
            is_free = self.is_free
            if is_free and not self._was_free:
                outputs.append(StreamsAvailable(self))
            self._was_free = is_free
            if self._is_overdue_unreported:
                self._is_overdue_unreported = False
                outputs.append(PeerOverdue(self))
