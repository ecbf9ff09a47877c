"""One QUIC connection on qh3's native core, behind the gate that makes that core safe under loss.

The gate works around a defect. A frame can wait for congestion window while its stream finishes, and taking
the "finished" event deletes the stream from under it, which breaks the connection. If the window was not full
when the core last sent all that it could, nothing is waiting. So events are taken only then, and the caller
keeps its backlog to itself and hands over no more than `free_window`, so that the window does open.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from qh3 import tls
from qh3._hazmat import Buffer, QuicConnectionCore
from qh3.quic.configuration import QuicConfiguration
from qh3.quic.connection import QuicConnection, QuicConnectionError
from qh3.quic.packet import (
    QuicProtocolVersion,
    pull_quic_transport_parameters,
    push_quic_transport_parameters,
)
from qh3.quic.tls_bridge import QuicTlsBridge, QuicTlsBridgeError, QuicTlsTrafficSecret

from a2al.core.addresses import Address
from a2al.core.quic.engine.early_datagrams import EarlyDatagrams
from a2al.core.quic.engine.events import ConnectionIdChanged, Finished, Received, Reset, Stopped, StreamEvent
from a2al.core.quic.engine.handshake import MutualTls, Trust
from a2al.core.quic.engine.key_usage import AEAD_LIMIT_REACHED, KeyUsage
from a2al.core.quic.engine.packet_numbers import PacketNumberReader
from a2al.core.quic.engine.reorder_buffer import ReorderBuffer

DATAGRAM_BYTES = 1280
LARGE_DATAGRAM_BYTES = 32_000  # at most; a dozen fit in Linux's default socket buffer
CONNECTION_ID_BYTES = 8
IDLE_TIMEOUT_S = 300.0  # beyond all that `Liveness` allows. The lesser of the two ends' offers holds
STREAM_WINDOW_BYTES = 4 * 2**20
CONNECTION_WINDOW_BYTES = 6 * 2**20
_TIMER_SLACK_S = 1e-6  # the core counts in whole nanoseconds, and must find its timer due when we do
_ACK_SLACK_S = 0.01  # a lone acknowledgement waits for data to go with; peers are told that it may wait 25 ms
_CORE_ACK_DELAY_S = 0.001 + _TIMER_SLACK_S  # after which the core acknowledges a lone packet
_FRAMING_BYTES = 80  # of a datagram: its header, its tag, an acknowledgement and a frame's head
_TLS_ALERTS = range(0x100, 0x200)  # as QUIC's error codes
_BREAKDOWNS = (0x01, 0x0A)  # INTERNAL_ERROR and PROTOCOL_VIOLATION
_FAULTS = (QuicConnectionError, RuntimeError, ValueError)


class _Facade(QuicConnection):
    """qh3's Python layer, which we need for the handshake alone."""

    def __init__(
        self,
        engine: "Engine",
        trust: Trust,
        server_name: str | None,
        first_id: bytes | None,
        before_retry: bytes | None,
        offered_bytes: int,
    ) -> None:
        credentials = trust.present(None)
        configuration = QuicConfiguration(
            is_client=first_id is None,
            certificate=credentials.certificate,
            private_key=credentials.key,
            connection_id_length=CONNECTION_ID_BYTES,
            active_connection_id_limit=2,
            idle_timeout=IDLE_TIMEOUT_S,
            max_data=CONNECTION_WINDOW_BYTES,
            max_stream_data=STREAM_WINDOW_BYTES,
            max_datagram_size=offered_bytes,
            probe_datagram_size=False,
            supported_versions=[QuicProtocolVersion.VERSION_1],
        )
        super().__init__(
            configuration=configuration,
            original_destination_connection_id=before_retry or first_id,
            retry_source_connection_id=before_retry and first_id,
        )
        self._engine = engine
        self._trust = trust
        self._server_name = server_name
        self._offered_bytes = offered_bytes

    def _create_tls(self, remote_source_cid: bytes | None) -> QuicTlsBridge:
        bridge = super()._create_tls(remote_source_cid)
        bridge.tls = MutualTls(bridge.tls, self._trust, self._server_name, is_client=self._is_client)
        if self._offered_bytes > DATAGRAM_BYTES:
            [(kind, encoded)] = bridge.tls.handshake_extensions
            ours, out = pull_quic_transport_parameters(Buffer(data=encoded)), Buffer(capacity=DATAGRAM_BYTES)
            ours.max_udp_payload_size = self._offered_bytes
            push_quic_transport_parameters(out, ours)
            bridge.tls.handshake_extensions = [(kind, out.data)]
        return bridge

    def _drain_tls(self) -> None:
        theirs = self._tls and self._tls.remote_transport_parameters
        if theirs and theirs.max_udp_payload_size != self._offered_bytes:
            theirs.max_udp_payload_size = min(theirs.max_udp_payload_size or DATAGRAM_BYTES, DATAGRAM_BYTES)
        for secret in self._tls._traffic_secrets if self._tls else ():
            if secret.direction == tls.Direction.DECRYPT:
                self._engine._handle_receive_key(secret)
        super()._drain_tls()

    def _drain_core(self) -> None:
        while not self._handshake_complete and (event := self._require_core().next_event()):
            self._engine._translate(event)  # no stream can have events yet

    def handle_crypto(self, epoch: int, offset: int, data: bytes) -> None:
        assert self._tls is not None
        self._tls.receive_crypto(tls.Epoch(epoch), data, offset)
        self._drain_tls()
        self._events.clear()


class Engine:
    """One QUIC connection as qh3 runs it: datagrams go in and out, and stream events come out.

    Any fault inside qh3 ends this connection, as `failure`, and nothing else.
    """

    _core: QuicConnectionCore
    _reorder_buffer: ReorderBuffer  # once it is `secured`

    def __init__(
        self,
        trust: Trust,
        *,
        server_name: str | None = None,
        first_id: bytes | None = None,
        before_retry: bytes | None = None,
        offered_bytes: int = DATAGRAM_BYTES,
    ) -> None:
        """Make a client, given the `server_name`; or a server, given the id that the first datagram bore.

        Datagrams are larger than usual only if the peer offers exactly the same size.
        """
        self._facade = _Facade(self, trust, server_name, first_id, before_retry, offered_bytes)
        self.datagram_bytes = DATAGRAM_BYTES
        self._outgoing: list[tuple[list[bytes], Address]] = []
        self._next_stream = 0
        self._gate_open = False
        self._early_datagrams = EarlyDatagrams()
        self._key_usage = KeyUsage()
        self.routes = [ConnectionIdChanged(self._facade.host_cid, True)]
        self.failure: str | None = None
        self.peer_close_code: int | None = None  # the application's, if the peer closed the connection
        self.was_refused = False  # by a TLS alert from the peer
        self.has_broken_down = False  # it was ended by a fault in QUIC, at either end, and not by choice
        self.secured = False
        self.moved_bytes = 0  # about how much content has arrived, or has been acknowledged
        self._undelivered = 0

    @property
    def free_window(self) -> int:
        """How many more bytes the congestion window can take."""
        return self._core.congestion_window - self._core.bytes_in_flight

    @property
    def is_ending(self) -> bool:
        return self._core.state != "connected"

    @property
    def awaits_ack(self) -> bool:
        return self._core.bytes_in_flight > 0

    @property
    def undelivered(self) -> int:
        """A guess at what waits inside the core, out of order or untaken. The core does not say."""
        held_bytes = self._reorder_buffer.held_bytes if self.secured else 0
        return max(self._undelivered, 0) + held_bytes

    @property
    def measured_round_trip_s(self) -> float | None:
        return self._core.latest_rtt or None

    @property
    def round_trip_s(self) -> float:
        return self._core.smoothed_rtt or 0.1

    @property
    def has_stream_credit(self) -> bool:
        return self._next_stream // 4 < self._core.stream_limits[0]

    @property
    def peer_address(self) -> Address:
        return self._core.active_path[2][:2]

    @property
    def deadline(self) -> float | None:
        if (timer := self._core.get_timer()) is None:
            return None
        deadline = timer[1] + (_ACK_SLACK_S if timer[0] == "ack_application" else _TIMER_SLACK_S)
        if self.secured and self._reorder_buffer.deadline is not None:
            return min(deadline, self._reorder_buffer.deadline)
        return deadline

    def connect(self, address: Address, now: float) -> None:
        self._facade.connect(address, now)
        self._core = self._facade._require_core()

    def receive(self, datagrams: list[bytes], source: Address, now: float) -> bool:
        """Take datagrams. Return whether any was really from the peer. That is not known of a held one."""
        if not self.secured:
            return self._receive_in_handshake(datagrams, source, now)
        buffer = self._reorder_buffer
        if buffer.accept_in_order(datagrams):
            return self._feed(datagrams, source, now)
        has_heard = source != buffer.source and self._feed(buffer.flush(), buffer.source, now)
        ready = buffer.reorder(datagrams, source, now, self.round_trip_s)
        if (ack_at := buffer.ack_not_before) is not None:
            # The core times an acknowledgement from a packet's arrival, so we give it a later arrival. One
            # that it owes already would show the gap, so that is written first.
            self._handle_core_timers(now + _CORE_ACK_DELAY_S)
            now = max(now, ack_at)
        return self._feed(ready, source, now) or has_heard

    def handle_timeout(self, now: float) -> bool:
        """Act on the timers. Return whether a held datagram has turned out to be really from the peer."""
        has_heard = False
        if self.secured:
            has_heard = self._feed(self._reorder_buffer.expire(now), self._reorder_buffer.source, now)
        self._handle_core_timers(now)
        return has_heard

    def events(self, now: float, *, wanted: bool = True) -> Iterator[StreamEvent]:
        """Yield what has happened, if the gate is open. Taking data is what grants the peer credit for more.

        Events that are not `wanted` are still given when the connection is ending.
        """
        if not self._core.has_events:
            return
        if not self._gate_open:
            self.packetize(now)
        if not self.is_ending and not (wanted and self._gate_open):
            return
        try:
            for native in iter(self._core.next_event, None):
                if event := self._translate(native):
                    yield event
        except _FAULTS as error:
            self._fail(error)

    def packetize(self, now: float) -> None:
        """Turn all that may be sent now into datagrams, for `take_datagrams`."""
        if self._key_usage.is_exhausted:
            self.close("the connection's keys have reached their limit", AEAD_LIMIT_REACHED, 0)
        poll, outgoing = self._core.poll_transmit, self._outgoing
        run, address = outgoing[-1] if outgoing else ([], None)
        try:
            while (transmit := poll(now)) is not None:
                if transmit[1] != address:  # there are two while the peer is moving
                    outgoing.append((run := [], address := transmit[1]))
                run.append(transmit[0])  # keeping the tuples would set off the garbage collector
            self._gate_open = self.free_window >= self.datagram_bytes
        except _FAULTS as error:
            self._fail(error)

    def take_datagrams(self) -> list[tuple[list[bytes], Address]]:
        outgoing, self._outgoing = self._outgoing, []
        taken = []
        for run, address in outgoing:
            self._key_usage.handle_sent(len(run), self._core.send_key_phase)
            taken.append((run, address[:2]))
        return taken

    def open_stream(self, *, one_way: bool = False) -> int:
        """Return a new stream's id. If the peer allows none the connection fails, and the stream with it."""
        stream = self._next_stream
        try:
            stream = self._core.open_stream(one_way)
        except _FAULTS as error:
            self._fail(error)
        if not one_way:
            self._next_stream = stream + 4
        return stream

    def could_lose_fin(self, stream: int) -> bool:
        """Whether a FIN that is sent now could meet another defect of the core.

        A FIN in a frame of its own is not sent again if it is found to be lost while earlier bytes of its
        stream are unacknowledged. That takes a path on which packets get lost.
        """
        return self._core.loss_total > 0 and self.awaits_ack and not self.unsent(stream)

    def unsent(self, stream: int) -> int:
        return self._core.get_send_buffer_size(stream)

    def send(self, stream: int, data: bytes | memoryview, fin: bool) -> bool:
        """Queue bytes. Return False if the stream takes no more, because the peer has stopped it."""
        try:
            self._core.send_stream(stream, data, fin)
        except _FAULTS:
            return False
        return True

    def reset(self, stream: int, code: int) -> None:
        with suppress(*_FAULTS):  # that direction is already over
            self._core.reset_stream(stream, code)

    def stop(self, stream: int, code: int) -> None:
        with suppress(*_FAULTS):
            self._core.stop_sending(stream, code)

    def ping(self) -> None:
        with suppress(*_FAULTS):
            self._core.send_ping(0)

    def close(self, reason: str, code: int = 0, frame_type: int | None = None) -> None:
        if self.failure is None:
            self.failure = reason
            with suppress(*_FAULTS):
                self._facade._require_core().close(code, frame_type, reason.encode("ascii", "replace")[:200])

    def release(self) -> None:
        """Once it has ended, undo qh3's cycles of references."""
        if bridge := self._facade._tls:
            vars(bridge).clear()
        vars(self._facade).update(_tls=None, _engine=None)

    def _receive_in_handshake(self, datagrams: list[bytes], source: Address, now: float) -> bool:
        waiting = deque(datagrams)
        try:
            while waiting and not self._facade._handshake_complete:
                datagram = waiting.popleft()
                if not self._early_datagrams.keep(datagram):
                    self._undelivered += len(datagram)
                    self._facade.receive_datagram(datagram, source, now)
                    waiting.extendleft(reversed(self._early_datagrams.take_readable()))
        except _FAULTS as error:
            self._fail(error)
        if self._facade._core is None:
            return False
        self._core = self._facade._core  # a Retry replaces it
        self.secured = self._facade._handshake_complete
        if self.secured:
            self.datagram_bytes = self._core.active_path[5]
            if not self._facade._is_client:
                self._key_usage.handle_handshake_confirmed()
            if waiting:
                self.receive(list(waiting), source, now)
        return self._core.received_authenticated_packet

    def _handle_receive_key(self, secret: QuicTlsTrafficSecret) -> None:
        self._early_datagrams.handle_key(secret.epoch)
        if secret.epoch == tls.Epoch.ONE_RTT:
            is_chacha20 = secret.cipher_suite == tls.CipherSuite.CHACHA20_POLY1305_SHA256
            reader = PacketNumberReader(secret.hp, CONNECTION_ID_BYTES, is_chacha20=is_chacha20)
            self._reorder_buffer = ReorderBuffer(reader)

    def _handle_core_timers(self, now: float) -> None:
        try:
            self._core.handle_timer(now)
        except _FAULTS as error:
            self._fail(error)

    def _feed(self, datagrams: list[bytes], source: Address, now: float) -> bool:
        """Give datagrams to the core. Return whether any was really from the peer."""
        if not datagrams:
            return False
        core = self._core
        in_flight = core.bytes_in_flight
        try:
            count, size, packets, _, dropped, _ = core.receive_many_datagrams(datagrams, source, now)
            if packets and self._key_usage.is_update_due and not self.is_ending:
                self._key_usage.update(core)
        except _FAULTS as error:
            self._fail(error)
            return True
        if dropped:
            self._key_usage.handle_unreadable(dropped)
        self.moved_bytes += max(0, in_flight - core.bytes_in_flight - _FRAMING_BYTES)
        if (content := size - count * _FRAMING_BYTES) > 0:
            fresh = content * min(count, packets) // count
            self.moved_bytes += fresh
            self._undelivered = min(max(self._undelivered, 0) + fresh, CONNECTION_WINDOW_BYTES)
        return packets > 0

    def _fail(self, error: Exception) -> None:
        self.has_broken_down = True
        if self._facade._core is not None:
            self.close(f"the QUIC engine failed: {error}", 1, 0)

    def _translate(self, native: tuple[Any, ...]) -> StreamEvent | None:
        match native:
            case ("stream_data", stream, data, fin):
                self._undelivered -= len(data)
                return Received(stream, data, fin)
            case ("stream_finished", stream):
                return Finished(stream)
            case ("stream_reset", stream, code, _):
                return Reset(stream, code)
            case ("stop_sending", stream, code):
                return Stopped(stream, code)
            case ("crypto_data", epoch, offset, data) if self.failure is None:
                try:
                    self._facade.handle_crypto(epoch, offset, data)
                except QuicTlsBridgeError as error:
                    self.close(
                        error.reason_phrase or "the handshake failed", error.error_code, error.frame_type
                    )
            case ("path_validated", *_):
                # The peer has moved. The core stops timing what it sent to the old address, and would find
                # that lost only when a later packet is acknowledged.
                self.ping()
            case ("handshake_done", *_):
                self._core.handshake_confirmed()
                self._key_usage.handle_handshake_confirmed()
            case ("connection_id_issued" | "connection_id_retired" as change, connection_id, *_):
                self.routes.append(ConnectionIdChanged(connection_id, change == "connection_id_issued"))
            case ("peer_closed", is_application, code, _, reason):
                self.peer_close_code = code if is_application else None
                self.was_refused = not is_application and code in _TLS_ALERTS
                self.has_broken_down |= not is_application and code in _BREAKDOWNS
                text = reason[:200].decode(errors="replace")
                self.failure = self.failure or f"the peer closed the connection: {text or hex(code)!r}"
            case ("protocol_error", _, _, reason):
                self.has_broken_down = True
                self.failure = self.failure or f"the peer broke the QUIC protocol: {reason}"
            case ("connection_terminated", *_):
                self.failure = self.failure or "the connection timed out"
        return None
