"""Certificates, which only carry a key and a claim. Names, dates and the self-signature mean nothing."""

from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding

from a2al.core import cbor
from a2al.core.errors import InvalidIdentity
from a2al.core.identity.aid import AID, native_aid
from a2al.core.identity.keys import Signer

_DELEGATION = x509.ObjectIdentifier("1.3.6.1.4.1.999999.1")
_NAME = x509.Name([x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "a2al")])
_VALIDITY = datetime(2020, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
_UNREADABLE = (
    ValueError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


def make_certificate(signer: Signer) -> bytes:
    key = Ed25519PrivateKey.from_private_bytes(signer.key.seed)
    builder = x509.CertificateBuilder(_NAME, _NAME, key.public_key(), 1, *_VALIDITY)
    if signer.proof:
        value = _octet_string(cbor.encode({1: bytes(signer.aid), 2: signer.proof}))
        builder = builder.add_extension(x509.UnrecognizedExtension(_DELEGATION, value), critical=False)
    return builder.sign(key, None).public_bytes(Encoding.DER)


def read_certificate(der: bytes) -> tuple[AID, bytes, bytes]:
    """The AID that a certificate claims, its public key, and its proof if any. None of it is verified."""
    try:
        certificate = x509.load_der_x509_certificate(der)
        if not isinstance(public_key := certificate.public_key(), Ed25519PublicKey):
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
