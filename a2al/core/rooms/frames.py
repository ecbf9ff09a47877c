"""The frames of a sync stream: a type, a length, and CBOR."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Self

from attrs import frozen

from a2al.core import cbor
from a2al.core.errors import Malformed
from a2al.core.rooms.entries import ID_BYTES

MAGIC = b"a2gp"
HEADER_BYTES = 5
PAYLOAD_BYTES_MAX = 4 * 2**20
IDS_MAX = 1024  # read from a Have or a Want, and written to one
_OURS = 64


class Type(IntEnum):
    HAVE = 1
    WANT = 2
    GIVE = 3
    DONE = 4
    KEYS = 0x10  # ours from here on
    ENTRIES = 0x11
    CAUGHT_UP = 0x12
    STORED = 0x13


@frozen
class Have:
    """Only a node of ours gives `landmarks`, and says whether it `listens` to the peer for news.

    Our first release knows no tombstones.
    """

    heads: tuple[bytes, ...]
    count: int
    landmarks: tuple[bytes, ...] | None = None
    listens: bool = False
    takes_tombstones: bool = True

    def encode(self) -> bytes:
        extension = {1: 1, 2: self.landmarks, 3: self.listens, 4: self.takes_tombstones}
        ours = {} if self.landmarks is None else {_OURS: extension}
        return frame(Type.HAVE, cbor.encode({1: self.heads[-IDS_MAX:], 2: self.count} | ours))

    @classmethod
    def read(cls, payload: bytes) -> Self:
        fields = cbor.Fields.decode(payload)
        plain = _ids(fields, 1), fields.uint(2, 2**62, 0)
        if type(ours := fields.raw.get(_OURS)) is not dict or ours.get(1) != 1:
            return cls(*plain)
        return cls(*plain, _ids(fields.map(_OURS), 2), ours.get(3) is not False, ours.get(4) is True)


def frame(type: Type, payload: bytes = b"") -> bytes:
    return bytes([type]) + len(payload).to_bytes(4) + payload


def read_header(data: bytes | bytearray) -> tuple[int, int]:
    """The type, and the length of the payload."""
    if (size := int.from_bytes(data[1:HEADER_BYTES])) > PAYLOAD_BYTES_MAX:
        raise Malformed("the frame is too large")
    return data[0], size


def write_want(ids: Iterable[bytes]) -> bytes:
    return frame(Type.WANT, cbor.encode({1: list(ids)[:IDS_MAX]}))


def read_want(payload: bytes) -> tuple[bytes, ...]:
    return _ids(cbor.Fields.decode(payload), 1)


def write_entries(type: Type, wires: list[bytes]) -> bytes:
    """An entry that the disk has lost is empty, and is left out."""
    return frame(type, cbor.encode({2: [wire for wire in wires if wire] or None}))


def read_entries(payload: bytes) -> list[bytes]:
    return cbor.Fields.decode(payload).items(2, bytes)


def write_count(type: Type, count: int) -> bytes:
    """Caught up and Stored say how many entries their sender has."""
    return frame(type, cbor.encode({1: count}))


def read_count(payload: bytes) -> int:
    return cbor.Fields.decode(payload).uint(1, 2**62)


def _ids(fields: cbor.Fields, key: int) -> tuple[bytes, ...]:
    return tuple(id for id in fields.items(key, bytes)[:IDS_MAX] if len(id) == ID_BYTES)
