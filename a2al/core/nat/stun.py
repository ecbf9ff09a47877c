"""Encoding and decoding STUN messages (RFC 8489), which ICE and TURN are made of.

A message is a 20-byte header and a list of attributes. Each attribute is a type, a length and a value that is
padded to a multiple of four bytes.
"""

import hmac
import struct
import zlib
from collections.abc import Mapping
from enum import IntEnum

from attrs import field, frozen

from a2al.core.addresses import Address, pack_host, unpack_host
from a2al.core.errors import Malformed

HEADER_BYTES = 20
TRANSACTION_BYTES = 12
ATTRIBUTES_MAX = 32
_COOKIE = b"\x21\x12\xa4\x42"
_TYPE_AND_LENGTH = struct.Struct(">HH")  # at the start of the header, and of each attribute
_CLASS_BITS = 0x110
_INTEGRITY_BYTES = 24  # of the whole attribute
_FINGERPRINT_BYTES = 8
_FINGERPRINT_MASK = 0x5354554E


class StunMethod(IntEnum):
    """What a message is about. ICE uses `BINDING`, `PUNCH` is our own, and TURN uses the rest."""

    BINDING = 1
    ALLOCATE = 3
    REFRESH = 4
    SEND = 6
    DATA = 7
    CREATE_PERMISSION = 8
    PUNCH = 0x2E0  # method 0x0F0, as the header spreads its bits


class StunKind(IntEnum):
    """The part that a message plays in an exchange, which the RFC calls its class."""

    REQUEST = 0x000
    INDICATION = 0x010
    SUCCESS = 0x100
    ERROR = 0x110


class Attribute(IntEnum):
    """The types of attribute that we read or write. The addresses are all of the XOR-mapped sort."""

    USERNAME = 0x0006
    INTEGRITY = 0x0008
    ERROR_CODE = 0x0009
    LIFETIME = 0x000D
    PEER_ADDRESS = 0x0012
    DATA = 0x0013
    REALM = 0x0014
    NONCE = 0x0015
    RELAYED_ADDRESS = 0x0016
    REQUESTED_TRANSPORT = 0x0019
    MAPPED_ADDRESS = 0x0020
    PRIORITY = 0x0024
    USE_CANDIDATE = 0x0025
    FINGERPRINT = 0x8028
    CONTROLLED = 0x8029
    CONTROLLING = 0x802A
    CALLEE = 0xC0A1  # these two are our own, for `PUNCH`
    CALLER = 0xC0A2


Attributes = Mapping[int, bytes | Address]


@frozen
class StunMessage:
    """A decoded STUN message.

    `attributes` stop at the integrity code, since what follows that is not covered by it. `covered` has the
    bytes that the code was computed over, and is empty if there is no code.
    """

    method: int
    kind: int
    transaction: bytes
    attributes: dict[int, bytes] = field(repr=False)
    covered: bytes = field(default=b"", repr=False)

    @property
    def error_code(self) -> int:
        """The code of an error response, such as 401, or 0 if there is none."""
        value = self.attributes.get(Attribute.ERROR_CODE, b"")
        if len(value) < 4:
            return 0
        return 100 * (value[2] & 7) + value[3]

    def is_signed_by(self, key: bytes) -> bool:
        return hmac.compare_digest(self.attributes.get(Attribute.INTEGRITY, b""), _sign(self.covered, key))

    def address(self, attribute: Attribute) -> Address:
        """Read an attribute as an address, or raise `Malformed`."""
        value = self.attributes.get(attribute, b"")
        if len(value) not in (8, 20):  # for IPv4 and IPv6
            raise Malformed(f"{attribute.name} is missing or is no address")
        port = int.from_bytes(_mask(value[2:4], self.transaction))
        return unpack_host(_mask(value[4:], self.transaction)), port


def is_stun(datagram: bytes) -> bool:
    """Tell STUN from the other protocols that share the node's port."""
    return datagram[4:8] == _COOKIE and datagram[0] < 4


def error(code: int, reason: str) -> dict[int, bytes]:
    """Make the attributes of an error response."""
    hundreds, rest = divmod(code, 100)
    return {Attribute.ERROR_CODE: bytes([0, 0, hundreds, rest]) + reason.encode()}


def encode(
    method: int, kind: StunKind, transaction: bytes, attributes: Attributes, key: bytes | None = None
) -> bytes:
    """Encode a message. With a `key`, it ends in an integrity code and a fingerprint."""
    data = _TYPE_AND_LENGTH.pack(method | kind, 0) + _COOKIE + transaction
    for attribute, value in attributes.items():
        if isinstance(value, tuple):
            value = _encode_address(value, transaction)
        data += _attribute(attribute, value)
    if key is not None:
        data += _attribute(Attribute.INTEGRITY, _sign(data, key))
        data += _attribute(Attribute.FINGERPRINT, _fingerprint(data))
    return _sized(data, 0)


def decode(data: bytes) -> StunMessage:
    """Decode exactly one message, or raise `Malformed`. Its integrity code is not checked here."""
    if len(data) < HEADER_BYTES or not is_stun(data) or len(data) != _size(data, 0):
        raise Malformed("not a whole STUN message")
    attributes: dict[int, bytes] = {}
    start = HEADER_BYTES
    covered = b""
    for _ in range(ATTRIBUTES_MAX):
        if start + 4 > len(data):
            break
        attribute, size = _TYPE_AND_LENGTH.unpack_from(data, start)
        value = data[start + 4 : start + 4 + size]
        if attribute == Attribute.FINGERPRINT and value != _fingerprint(data[:start]):
            raise Malformed("the STUN fingerprint is wrong")
        if not covered:
            attributes.setdefault(attribute, value)
            if attribute == Attribute.INTEGRITY:
                covered = data[:start]
        start += 4 + size + -size % 4  # the last term is the padding
    if start != len(data):
        raise Malformed("the STUN attributes are too many, or overrun the message")
    code = int.from_bytes(data[:2])
    return StunMessage(code & ~_CLASS_BITS, code & _CLASS_BITS, data[8:HEADER_BYTES], attributes, covered)


def split(data: bytes) -> tuple[list[bytes], bytes]:
    """Split a stream's bytes into the whole messages at their start, and the rest."""
    messages = []
    start = 0
    while len(data) >= (end := start + _size(data, start)):
        messages.append(data[start:end])
        start = end
    return messages, data[start:]


def _size(data: bytes, start: int) -> int:
    """The size of the message that begins at `start`, according to its header."""
    return HEADER_BYTES + int.from_bytes(data[start + 2 : start + 4])


def _attribute(attribute: int, value: bytes) -> bytes:
    return _TYPE_AND_LENGTH.pack(attribute, len(value)) + value + bytes(-len(value) % 4)


def _sized(data: bytes, to_come: int) -> bytes:
    """Set the length in the header, counting `to_come` bytes that are yet to be added.

    The integrity code and the fingerprint are each computed over a header that already counts them.
    """
    return data[:2] + (len(data) - HEADER_BYTES + to_come).to_bytes(2) + data[4:]


def _sign(data: bytes, key: bytes) -> bytes:
    return hmac.digest(key, _sized(data, _INTEGRITY_BYTES), "sha1")


def _fingerprint(data: bytes) -> bytes:
    return (zlib.crc32(_sized(data, _FINGERPRINT_BYTES)) ^ _FINGERPRINT_MASK).to_bytes(4)


def _mask(value: bytes, transaction: bytes) -> bytes:
    """XOR a port or an IP, both ways. It hides them from NATs that rewrite addresses in payloads."""
    mask = (_COOKIE + transaction)[: len(value)]
    return (int.from_bytes(value) ^ int.from_bytes(mask)).to_bytes(len(value))


def _encode_address(address: Address, transaction: bytes) -> bytes:
    host, port = address
    family = b"\0\x02" if ":" in host else b"\0\x01"
    return family + _mask(port.to_bytes(2), transaction) + _mask(pack_host(host), transaction)
