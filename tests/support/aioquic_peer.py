"""aioquic as an independent peer, which presents whatever certificate and key it is given."""

import socket
import ssl
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime

import anyio
import cbor2
from aioquic.buffer import Buffer
from aioquic.quic import events
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection
from aioquic.quic.packet import pull_quic_header
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from a2al.core.addresses import parse_address
from tests.support.agents import local_node


def certificate(key, aid=None, proof=None, *, extension=None):
    if proof:
        claim = cbor2.dumps({1: bytes(aid), 2: proof})
        extension = (
            (b"\x04\x81" if len(claim) < 256 else b"\x04\x82")
            + len(claim).to_bytes(1 + len(claim) // 256)
            + claim
        )
    name, day = x509.Name([]), datetime(2020, 1, 1, tzinfo=UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, day, day)
    if extension:
        oid = x509.ObjectIdentifier("1.3.6.1.4.1.999999.1")
        builder = builder.add_extension(x509.UnrecognizedExtension(oid, extension), critical=False)
    return builder.sign(key, None)


def key_of(identity):
    return Ed25519PrivateKey.from_private_bytes(identity._signer.key.seed)


def credentials_of(identity):
    return certificate(key_of(identity), identity.aid, identity._signer.proof), key_of(identity)


class _AskingServer(QuicConnection):
    def _initialize(self, peer_cid):
        super()._initialize(peer_cid)
        self.tls._request_client_certificate = True


class Aioquic:
    """One connection on a socket of its own. It moves only while a test is in `until`."""

    def __init__(self, certificate, key, *, alpn="a2al-quic-1", cipher_suites=None):
        self._options = {
            "alpn_protocols": [alpn],
            "verify_mode": ssl.CERT_NONE,
            "cipher_suites": cipher_suites,
        }
        self._options |= {"certificate": certificate, "private_key": key}
        self.quic = self.closed = None
        self.secured = False
        self.other_datagrams = []
        self.received, self.ended, self.resets, self.stops = defaultdict(bytes), set(), {}, {}

    def __enter__(self):
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self._socket.setblocking(False)
        self.address = f"127.0.0.1:{self._socket.getsockname()[1]}"
        return self

    def __exit__(self, *_):
        self._socket.close()

    def dial(self, address, server_name, *, one_way_streams=10):
        self.quic = QuicConnection(configuration=QuicConfiguration(server_name=server_name, **self._options))
        self.quic._local_max_streams_uni.value = self.quic._local_max_streams_uni.sent = one_way_streams
        self.quic.connect(parse_address(address), anyio.current_time())

    @asynccontextmanager
    async def published_as(self, identity):
        """Give the identity a record that leads here, and yield an agent of ours that can find it."""
        async with (
            local_node() as near,
            local_node(bootstrap=near.address, announce=self.address) as publisher,
        ):
            await publisher.agent("stand-in", identity=identity)
            yield await near.agent("alice")

    async def greet(self, address, target):
        """Dial, and do stream 0 as a2ald does, unless the connection is closed first."""
        self.dial(address, str(target))
        self.send(b"a2r2" + bytes(target), fin=True)
        await self.until(lambda: 0 in self.ended or self.closed)

    def send(self, data, *, fin=False, stream=None):
        stream = self.quic.get_next_available_stream_id() if stream is None else stream
        self.quic.send_stream_data(stream, data, fin)
        return stream

    async def until(self, condition):
        with anyio.fail_after(20):
            while True:
                self._transmit()
                if condition():
                    return
                timer = self.quic and self.quic.get_timer()
                with anyio.CancelScope(deadline=min(timer or float("inf"), anyio.current_time() + 0.05)):
                    await anyio.wait_readable(self._socket)
                self._receive()

    def _transmit(self):
        for datagram, address in self.quic.datagrams_to_send(anyio.current_time()) if self.quic else ():
            self._socket.sendto(datagram, address)

    def _receive(self):
        now = anyio.current_time()
        with suppress(BlockingIOError):
            while True:
                datagram, source = self._socket.recvfrom(65535)
                if not datagram[0] & 0x40:
                    self.other_datagrams.append(datagram)
                    continue
                if self.quic is None:
                    first_id = pull_quic_header(Buffer(data=datagram), 8).destination_cid
                    configuration = QuicConfiguration(is_client=False, **self._options)
                    self.quic = _AskingServer(
                        configuration=configuration, original_destination_connection_id=first_id
                    )
                self.quic.receive_datagram(datagram, source, now)
        if self.quic and (timer := self.quic.get_timer()) and timer <= now:
            self.quic.handle_timer(now)
        while self.quic and (event := self.quic.next_event()):
            match event:
                case events.HandshakeCompleted():
                    self.secured = True
                case events.StreamDataReceived():
                    self.received[event.stream_id] += event.data
                    self.ended |= {event.stream_id} if event.end_stream else set()
                case events.StreamReset():
                    self.resets[event.stream_id] = event.error_code
                case events.StopSendingReceived():
                    self.stops[event.stream_id] = event.error_code
                case events.ConnectionTerminated():
                    self.closed = event
