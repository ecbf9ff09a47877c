"""STUN messages (RFC 8489), which ICE and TURN are made of."""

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
_PAIR = struct.Struct(">HH")
_CLASS_BITS = 0x110
_FINGERPRINT_MASK = 0x5354554E


class Method(IntEnum):
    BINDING = 1
    ALLOCATE = 3
    REFRESH = 4
    SEND = 6
    DATA = 7
    CREATE_PERMISSION = 8


class Kind(IntEnum):
    REQUEST = 0x000
    INDICATION = 0x010
    SUCCESS = 0x100
    ERROR = 0x110


class Attribute(IntEnum):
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


Attributes = Mapping[int, bytes | Address]


@frozen
class Message:
    """`attributes` stop at the integrity code, since what follows that is not covered by it."""

    method: int
    kind: int
    transaction: bytes
    attributes: dict[int, bytes] = field(repr=False)
    covered: bytes = field(default=b"", repr=False)

    @property
    def error_code(self) -> int:
        value = self.attributes.get(Attribute.ERROR_CODE, b"")
        return 100 * (value[2] & 7) + value[3] if len(value) >= 4 else 0

    def is_signed_by(self, key: bytes) -> bool:
        return hmac.compare_digest(self.attributes.get(Attribute.INTEGRITY, b""), _sign(self.covered, key))

    def address(self, attribute: Attribute) -> Address:
        if len(value := self.attributes.get(attribute, b"")) not in (8, 20):
            raise Malformed(f"{attribute.name} is missing or is no address")
        port = int.from_bytes(_mask(value[2:4], self.transaction))
        return unpack_host(_mask(value[4:], self.transaction)), port


def is_stun(datagram: bytes) -> bool:
    return datagram[4:8] == _COOKIE and datagram[0] < 4


def error(code: int, reason: str) -> dict[int, bytes]:
    return {Attribute.ERROR_CODE: bytes([0, 0, *divmod(code, 100)]) + reason.encode()}


def encode(
    method: int, kind: Kind, transaction: bytes, attributes: Attributes, key: bytes | None = None
) -> bytes:
    """With a `key`, the message ends in an integrity code and a fingerprint."""
    data = _PAIR.pack(method | kind, 0) + _COOKIE + transaction
    for attribute, value in attributes.items():
        data += _attribute(attribute, _masked(value, transaction) if isinstance(value, tuple) else value)
    if key is not None:
        data += _attribute(Attribute.INTEGRITY, _sign(data, key))
        data += _attribute(Attribute.FINGERPRINT, _fingerprint(data))
    return _sized(data, 0)


def decode(data: bytes) -> Message:
    if len(data) < HEADER_BYTES or not is_stun(data) or len(data) != _size(data, 0):
        raise Malformed("not a whole STUN message")
    attributes: dict[int, bytes] = {}
    start, covered = HEADER_BYTES, b""
    for _ in range(ATTRIBUTES_MAX):
        if start + 4 > len(data):
            break
        attribute, size = _PAIR.unpack_from(data, start)
        value = data[start + 4 : start + 4 + size]
        if attribute == Attribute.FINGERPRINT and value != _fingerprint(data[:start]):
            raise Malformed("the STUN fingerprint is wrong")
        if not covered:
            attributes.setdefault(attribute, value)
            covered = data[:start] if attribute == Attribute.INTEGRITY else b""
        start += 4 + size + -size % 4
    if start != len(data):
        raise Malformed("the STUN attributes are too many, or overrun the message")
    code = int.from_bytes(data[:2])
    return Message(code & ~_CLASS_BITS, code & _CLASS_BITS, data[8:HEADER_BYTES], attributes, covered)


def split(data: bytes) -> tuple[list[bytes], bytes]:
    """The whole messages at the start of a stream's bytes, and the rest."""
    messages, start = [], 0
    while len(data) >= (end := start + _size(data, start)):
        messages.append(data[start:end])
        start = end
    return messages, data[start:]


def _size(data: bytes, start: int) -> int:
    return HEADER_BYTES + int.from_bytes(data[start + 2 : start + 4])


def _attribute(attribute: int, value: bytes) -> bytes:
    return _PAIR.pack(attribute, len(value)) + value + bytes(-len(value) % 4)


def _sized(data: bytes, to_come: int) -> bytes:
    return data[:2] + (len(data) - HEADER_BYTES + to_come).to_bytes(2) + data[4:]


def _sign(data: bytes, key: bytes) -> bytes:
    return hmac.digest(key, _sized(data, 24), "sha1")


def _fingerprint(data: bytes) -> bytes:
    return (zlib.crc32(_sized(data, 8)) ^ _FINGERPRINT_MASK).to_bytes(4)


def _mask(value: bytes, transaction: bytes) -> bytes:
    mask = (_COOKIE + transaction)[: len(value)]
    return (int.from_bytes(value) ^ int.from_bytes(mask)).to_bytes(len(value))


def _masked(address: Address, transaction: bytes) -> bytes:
    host, family = pack_host(address[0]), b"\0\x02" if ":" in address[0] else b"\0\x01"
    return family + _mask(address[1].to_bytes(2), transaction) + _mask(host, transaction)
