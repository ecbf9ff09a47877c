"""Who is at each end of a connection: the certificate that we present, and the one that we accept.

A certificate only carries a key, and perhaps the claim that this key acts for an AID. Its names, its dates
and its self-signature mean nothing.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding

from a2al.core import cbor
from a2al.core.errors import InvalidAID, InvalidIdentity
from a2al.core.identity.aid import AID, native_aid
from a2al.core.identity.delegation import Delegation, DelegationVerifier
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant
from a2al.core.quic.engine.handshake import Credentials, Trust

MayCheck = Callable[[AID, bytes, float], bool]
"""Says whether there is time to check this proof now."""

_DELEGATION = x509.ObjectIdentifier("1.3.6.1.4.1.999999.1")
_NAME = x509.Name([x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "a2al")])
_NOT_BEFORE = datetime(2020, 1, 1, tzinfo=UTC)
_NOT_AFTER = datetime(9999, 12, 31, tzinfo=UTC)
_UNREADABLE = (
    ValueError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


def make_certificate(signer: Signer) -> bytes:
    """Make a self-signed certificate, in DER, with the signer's proof in an extension if it has one."""
    key = Ed25519PrivateKey.from_private_bytes(signer.key.seed)
    builder = x509.CertificateBuilder(_NAME, _NAME, key.public_key(), 1, _NOT_BEFORE, _NOT_AFTER)
    if signer.proof:
        value = _octet_string(cbor.encode({1: bytes(signer.aid), 2: signer.proof}))
        builder = builder.add_extension(x509.UnrecognizedExtension(_DELEGATION, value), critical=False)
    return builder.sign(key, None).public_bytes(Encoding.DER)


def read_certificate(der: bytes) -> tuple[AID, bytes, bytes]:
    """Return the AID that a certificate claims, its public key, and any proof. None of it is verified."""
    try:
        certificate = x509.load_der_x509_certificate(der)
        public_key = certificate.public_key()
        if not isinstance(public_key, Ed25519PublicKey):
            raise ValueError("its key is not Ed25519")
        key = public_key.public_bytes_raw()
        for extension in certificate.extensions:
            if extension.oid == _DELEGATION:
                claim = cbor.Fields.decode(_octet_string_content(extension.value.value))
                return AID(claim.get(1, bytes)), key, claim.get(2, bytes)
    except (*_UNREADABLE, Warning) as error:  # a negative serial number warns, and warnings may be errors
        raise InvalidIdentity(f"The certificate cannot be read: {error}") from error
    return native_aid(key), key, b""


def _octet_string(content: bytes) -> bytes:
    """The extension's value is a second DER OCTET STRING, inside the one that X.509 always adds."""
    if len(content) < 0x80:
        return bytes([4, len(content)]) + content
    width = (len(content).bit_length() + 7) // 8
    return bytes([4, 0x80 + width]) + len(content).to_bytes(width) + content


def _octet_string_content(value: bytes) -> bytes:
    for header_bytes in (2, 3, 4):
        if _octet_string(value[header_bytes:]) == value:
            return value[header_bytes:]
    raise ValueError("its extension is not an OCTET STRING")


class LocalIdentity:
    """An AID that this endpoint answers for. Its certificate is made when first needed."""

    def __init__(self, signer: Signer) -> None:
        self.signer = signer

    @cached_property
    def credentials(self) -> Credentials:
        return Credentials.load(make_certificate(self.signer), self.signer.key)


class TlsIdentities:
    """The identities at the two ends of one connection, which the TLS handshake settles.

    A client names both ends. A server starts as the node, and then the server name that the client asks
    for picks one of the `registered` identities.

    The two ends may also trade tickets, which makes the connection two-way. `ticket` is ours, or is empty.
    """

    def __init__(
        self,
        verifier: DelegationVerifier,
        ours: LocalIdentity,
        registered: dict[AID, LocalIdentity],
        target: AID | None,
        may_check: MayCheck | None,
        ticket: bytes = b"",
    ) -> None:
        self.ticket = ticket
        self.peer_ticket = b""
        self.is_client = target is not None
        self.peer: Delegation | None = None
        self.now = Instant(0.0, 0.0)  # when the datagram that is being handled arrived
        self._verifier = verifier
        self._ours = ours
        self._registered = registered
        self._target = target
        self._may_check = may_check

    @property
    def local(self) -> AID:
        return self._ours.signer.aid

    def trust(self) -> Trust:
        return Trust(self._present, self._verify, self.ticket, self._take_ticket)

    def _take_ticket(self, ticket: bytes) -> None:
        self.peer_ticket = ticket

    def _present(self, server_name: str | None) -> Credentials:
        if server_name:
            with suppress(InvalidAID):
                self._ours = self._registered.get(AID(server_name), self._ours)
        return self._ours.credentials

    def _verify(self, certificate: bytes) -> bytes:
        aid, key, proof = read_certificate(certificate)
        if self._target not in (None, aid):
            raise InvalidIdentity(f"{aid} answered in its place")
        if self._may_check and not self._may_check(aid, proof, self.now.mono):
            raise InvalidIdentity("the node is busy checking wallets' proofs; try again")
        delegation = self._verifier.verify(aid, key, proof, self.now.wall)
        self._verifier.check_current(delegation, self.now.wall)
        self.peer = delegation
        return key
