"""Mutual TLS 1.3 on qh3, which can neither ask for a client's certificate nor choose its own by name.

Only X25519 is offered or accepted: qh3's hybrid key exchange panics on a malformed share. A peer's
certificate never reaches qh3's parser, and no session is resumed, since that would skip the certificates.
"""

import ssl
from collections.abc import Callable
from typing import Self

from attrs import field, frozen
from qh3 import tls
from qh3._hazmat import Buffer, Certificate, Ed25519PrivateKey, X25519KeyExchange
from qh3.quic.tls_bridge import QuicTlsBridgeError

from a2al.core.errors import InvalidIdentity
from a2al.core.identity.keys import SigningKey, is_signed

ALPN = "a2al-quic-1"
MESSAGE_BYTES_MAX = 16_384
TICKET_EXTENSION = 0xFFA2  # in the range that TLS keeps for private use
_ED25519 = tls.SignatureAlgorithm.ED25519
_SUITES = [
    tls.CipherSuite.AES_128_GCM_SHA256,
    tls.CipherSuite.AES_256_GCM_SHA384,
    tls.CipherSuite.CHACHA20_POLY1305_SHA256,
]
_CERTIFICATE_REQUEST = bytes.fromhex("0d00000b000008000d000400020807")  # for an Ed25519 signature
_PKCS8_ED25519 = bytes.fromhex("302e020100300506032b657004220420")
_SERVER_CONTEXT = b"TLS 1.3, server CertificateVerify"
_CLIENT_CONTEXT = b"TLS 1.3, client CertificateVerify"


class _AlertCertificateRequired(tls.Alert):
    """The TLS alert for a peer that presents no certificate."""

    description = tls.AlertDescription.certificate_required


class _AlertNoApplicationProtocol(tls.Alert):
    """The TLS alert for a client that does not offer our `ALPN`."""

    description = tls.AlertDescription.no_application_protocol


@frozen
class Credentials:
    """A certificate of ours and its key, in the engine's own types."""

    certificate: Certificate
    key: Ed25519PrivateKey = field(repr=False)

    @classmethod
    def load(cls, certificate: bytes, key: SigningKey) -> Self:
        return cls(Certificate(certificate), Ed25519PrivateKey(_PKCS8_ED25519 + key.seed))


@frozen
class Trust:
    """What a handshake leaves to its connection.

    `present` gives our credentials for a server name. `verify` gives the public key of a peer's
    certificate, or raises `InvalidIdentity`; the handshake then makes the peer prove that it has that key.

    A client offers its `ticket`, unless that is empty, and a server answers an offer with its own.
    `take_ticket` is given the peer's, if it is as long as ours.
    """

    present: Callable[[str | None], Credentials]
    verify: Callable[[bytes], bytes]
    ticket: bytes = field(default=b"", repr=False)
    take_ticket: Callable[[bytes], None] = lambda ticket: None


class MutualTls(tls.Context):
    """Takes the place of the context that qh3 made, with that one's callbacks and transport parameters."""

    def __init__(
        self, original: tls.Context, trust: Trust, server_name: str | None, *, is_client: bool
    ) -> None:
        super().__init__(
            is_client,
            alpn_protocols=[ALPN],
            cipher_suites=_SUITES,
            server_name=server_name,
            signature_algorithms=[_ED25519],
            verify_mode=ssl.CERT_NONE,
        )
        self.alpn_cb = original.alpn_cb
        self.update_traffic_key_cb = original.update_traffic_key_cb
        self.handshake_extensions = original.handshake_extensions
        self._supported_groups = [tls.Group.X25519]
        self._compress_certificate_algorithms = None
        self._trust = trust
        self._is_client = is_client
        self._unread = b""
        self._peer_key: bytes | None = None
        self._peer_proven = False
        if is_client:
            credentials = trust.present(None)
            self.certificate, self.certificate_private_key = credentials.certificate, credentials.key

    @property
    def _schedule(self) -> tls.KeySchedule:
        assert self.key_schedule is not None
        return self.key_schedule

    def handle_message(self, input_data: bytes, output_buf: dict[tls.Epoch, Buffer], epoch: int = -1) -> None:
        if self.state == tls.State.CLIENT_HANDSHAKE_START:
            if self._trust.ticket:
                self.handshake_extensions.append((TICKET_EXTENSION, self._trust.ticket))
            super().handle_message(input_data, output_buf, epoch)
            return
        self._unread += input_data
        while len(self._unread) >= 4:
            size = 4 + int.from_bytes(self._unread[1:4])
            if size > MESSAGE_BYTES_MAX:
                raise tls.AlertDecodeError("a handshake message is too large")
            if len(self._unread) < size:
                return
            message, self._unread = self._unread[:size], self._unread[size:]
            try:
                self._handle_whole(message, output_buf, epoch)
            except InvalidIdentity as error:
                raise tls.AlertBadCertificate(str(error)) from error
            except (tls.Alert, QuicTlsBridgeError):
                raise
            except Exception as error:
                # The boundary of a peer's handshake: qh3 meets a short or odd message with any exception.
                raise tls.AlertDecodeError("a handshake message cannot be read") from error

    def _handle_whole(self, message: bytes, output: dict[tls.Epoch, Buffer], epoch: int) -> None:
        if self._is_client:
            expected = self.state == tls.State.CLIENT_EXPECT_CERTIFICATE_REQUEST_OR_CERTIFICATE
            authenticating = expected and message[0] != tls.HandshakeType.CERTIFICATE_REQUEST
        else:
            authenticating = self.state == tls.State.SERVER_EXPECT_FINISHED and not self._peer_proven
        if not authenticating:
            super().handle_message(message, output, epoch)
            return
        if epoch != tls.Epoch.HANDSHAKE:
            raise tls.AlertUnexpectedMessage
        if self._peer_key is None:
            self._read_certificate(message)
        else:
            self._read_certificate_verify(message, self._peer_key)

    def _take_ticket(self) -> bool:
        """Pass on the peer's ticket, and return whether there is one."""
        ticket = dict(self.received_extensions or ()).get(TICKET_EXTENSION)
        if not ticket or len(ticket) != len(self._trust.ticket):
            return False
        self._trust.take_ticket(ticket)
        return True

    def _client_handle_encrypted_extensions(self, input_buf: Buffer) -> None:
        super()._client_handle_encrypted_extensions(input_buf)
        self._take_ticket()

    def _read_certificate(self, message: bytes) -> None:
        if not (chain := tls.pull_certificate(Buffer(data=message)).certificates):
            raise _AlertCertificateRequired("no certificate was presented")
        self._peer_key = self._trust.verify(chain[0][0])
        self._schedule.update_hash(message)

    def _read_certificate_verify(self, message: bytes, peer_key: bytes) -> None:
        verify = tls.pull_certificate_verify(Buffer(data=message))
        signed = self._schedule.certificate_verify_data(
            _SERVER_CONTEXT if self._is_client else _CLIENT_CONTEXT
        )
        if verify.algorithm != _ED25519 or not is_signed(peer_key, signed, verify.signature):
            raise tls.AlertDecryptError("the certificate was presented without its key")
        self._schedule.update_hash(message)
        self._peer_proven = True
        if self._is_client:
            self._set_state(tls.State.CLIENT_EXPECT_FINISHED)
        else:
            assert self._dec_key is not None
            self._expected_verify_data = self._schedule.finished_verify_data(self._dec_key)

    def _server_handle_hello(
        self, input_buf: Buffer, initial_buf: Buffer, handshake_buf: Buffer, onertt_buf: Buffer
    ) -> None:
        hello = tls.pull_client_hello(input_buf)
        mismatch = tls.AlertHandshakeFailure("TLS 1.3 with X25519 and Ed25519 is required")
        suite = tls.negotiate(_SUITES, hello.cipher_suites, mismatch)
        tls.negotiate([tls.TLS_VERSION_1_3], hello.supported_versions, mismatch)
        tls.negotiate([_ED25519], hello.signature_algorithms, mismatch)
        if (share := dict(hello.key_share or []).get(tls.Group.X25519)) is None:
            raise mismatch
        self.alpn_negotiated = tls.negotiate([ALPN], hello.alpn_protocols, _AlertNoApplicationProtocol(ALPN))
        self.received_extensions = hello.other_extensions
        assert self.alpn_cb is not None
        self.alpn_cb(ALPN)  # reads the transport parameters
        if self._take_ticket():
            self.handshake_extensions.append((TICKET_EXTENSION, self._trust.ticket))

        self.key_schedule = schedule = tls.KeySchedule(suite)
        schedule.extract(None)
        schedule.update_hash(input_buf.data)
        exchange = X25519KeyExchange()
        answer = tls.ServerHello(
            random=X25519KeyExchange().public_key(),  # fresh bytes from the engine's own generator
            legacy_session_id=hello.legacy_session_id,
            cipher_suite=suite,
            compression_method=tls.CompressionMethod.NULL,
            key_share=(tls.Group.X25519, exchange.public_key()),
            supported_version=tls.TLS_VERSION_1_3,
        )
        with tls.push_message(schedule, initial_buf):
            tls.push_server_hello(initial_buf, answer)
        schedule.extract(exchange.exchange(share))
        self._setup_traffic_protection(tls.Direction.ENCRYPT, tls.Epoch.HANDSHAKE, b"s hs traffic")
        self._setup_traffic_protection(tls.Direction.DECRYPT, tls.Epoch.HANDSHAKE, b"c hs traffic")

        self._write_server_flight(self._trust.present(hello.server_name), handshake_buf)
        schedule.extract(None)
        self._setup_traffic_protection(tls.Direction.ENCRYPT, tls.Epoch.ONE_RTT, b"s ap traffic")
        self._next_dec_key = schedule.derive_secret(b"c ap traffic")
        self._set_state(tls.State.SERVER_EXPECT_FINISHED)

    def _write_server_flight(self, credentials: Credentials, out: Buffer) -> None:
        schedule = self._schedule
        with tls.push_message(schedule, out):
            extensions = tls.EncryptedExtensions(
                alpn_protocol=ALPN, other_extensions=self.handshake_extensions
            )
            tls.push_encrypted_extensions(out, extensions)
            out.push_bytes(_CERTIFICATE_REQUEST)
            tls.push_certificate(out, tls.Certificate(b"", [(credentials.certificate.public_bytes(), b"")]))
        signature = credentials.key.sign(schedule.certificate_verify_data(_SERVER_CONTEXT))
        with tls.push_message(schedule, out):
            tls.push_certificate_verify(out, tls.CertificateVerify(_ED25519, signature))
        assert self._enc_key is not None
        with tls.push_message(schedule, out):
            tls.push_finished(out, tls.Finished(schedule.finished_verify_data(self._enc_key)))
