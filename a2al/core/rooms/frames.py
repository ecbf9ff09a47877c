"""The wire format of a sync stream.

The dialler opens it with `MAGIC` and the room's id. After that, each side sends frames: a byte for the type,
four for the length, and a payload of CBOR.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple, Self

from attrs import frozen

from a2al.core import cbor
from a2al.core.errors import Malformed
from a2al.core.rooms.entries import ID_BYTES

MAGIC = b"a2gp"
HEADER_BYTES = 5
PAYLOAD_BYTES_MAX = 4 * 2**20
IDS_MAX = 1024  # read from a Have or a Want, and written to one
_EXTENSION_KEY = 64  # in a Have; a2ald does not send it


class FrameType(IntEnum):
    """The first byte of a frame."""

    HAVE = 1
    WANT = 2
    GIVE = 3
    DONE = 4
    KEYS = 0x10  # only our nodes know this one and those after it
    ENTRIES = 0x11
    CAUGHT_UP = 0x12
    STORED = 0x13
    COVERAGE = 0x14  # only for a peer that takes letters


class SyncFrame(NamedTuple):
    """One frame as it was received. Its `type` may be none that we know."""

    type: int
    payload: bytes


@frozen
class Have:
    """The first frame from each side, which says what its replica holds: the `heads`, and the `count`.

    The other fields come only from our nodes. `landmarks` are from `EntryGraph.landmarks`, and are None from
    an a2ald. A node that `listens` wants the peer to send it new entries as they come. Our first release does
    not set `takes_tombstones`. A node that `takes_letters` leaves entries for members that are away, and
    takes those that are left for it. One that `forgets` will not have its replica in its next run.
    """

    heads: tuple[bytes, ...]
    count: int
    landmarks: tuple[bytes, ...] | None = None
    listens: bool = False
    takes_tombstones: bool = True
    takes_letters: bool = False
    forgets: bool = False

    def encode(self) -> bytes:
        fields: dict[int, object] = {1: self.heads[-IDS_MAX:], 2: self.count}
        if self.landmarks is not None:
            extension = {1: 1, 2: self.landmarks, 3: self.listens, 4: self.takes_tombstones}
            fields[_EXTENSION_KEY] = extension | cbor.sparse({5: self.takes_letters, 6: self.forgets})
        return frame(FrameType.HAVE, cbor.encode(fields))

    @classmethod
    def from_first_frame(cls, first: SyncFrame) -> Self:
        if first.type != FrameType.HAVE:
            raise Malformed("the stream does not begin with a Have")
        return cls.read(first.payload)

    @classmethod
    def read(cls, payload: bytes) -> Self:
        fields = cbor.Fields.decode(payload)
        heads = _read_ids(fields, 1)
        count = fields.uint(2, 2**62, 0)
        extension = fields.raw.get(_EXTENSION_KEY)
        if type(extension) is not dict or extension.get(1) != 1:
            return cls(heads, count)
        return cls(
            heads,
            count,
            landmarks=_read_ids(fields.map(_EXTENSION_KEY), 2),
            listens=extension.get(3) is not False,
            takes_tombstones=extension.get(4) is True,
            takes_letters=extension.get(5) is True,
            forgets=extension.get(6) is True,
        )


class SyncFrameReader:
    """A buffer that cuts the bytes of a sync stream into frames."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def is_empty(self) -> bool:
        return not self._buffer

    def missing_bytes(self) -> int:
        """How many more bytes complete the next header or frame. Raise `Malformed` if it is too large."""
        return max(0, self._frame_bytes() - len(self._buffer))

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def pop(self) -> SyncFrame | None:
        """Take the next frame, if all of it has come. Raise `Malformed` if it is too large."""
        end = self._frame_bytes()
        if len(self._buffer) < end:
            return None
        whole = SyncFrame(self._buffer[0], bytes(self._buffer[HEADER_BYTES:end]))
        del self._buffer[:end]
        return whole

    def _frame_bytes(self) -> int:
        if len(self._buffer) < HEADER_BYTES:
            return HEADER_BYTES
        _, size = read_header(self._buffer)
        return HEADER_BYTES + size


def read_room_id(data: bytes, ended: bool) -> tuple[bytes, int] | None:
    """Read the id that follows `MAGIC`. Return it and its length, or None if more bytes are needed."""
    if len(data) >= ID_BYTES:
        return data[:ID_BYTES], ID_BYTES
    if ended:
        raise Malformed("the room's id is cut short")
    return None


def frame(type: FrameType, payload: bytes = b"") -> bytes:
    return bytes([type]) + len(payload).to_bytes(4) + payload


def read_header(data: bytes | bytearray) -> tuple[int, int]:
    """Read a frame's type, and the length of its payload."""
    size = int.from_bytes(data[1:HEADER_BYTES])
    if size > PAYLOAD_BYTES_MAX:
        raise Malformed("the frame is too large")
    return data[0], size


def write_want(ids: Iterable[bytes]) -> bytes:
    return frame(FrameType.WANT, cbor.encode({1: list(ids)[:IDS_MAX]}))


def read_want(payload: bytes) -> tuple[bytes, ...]:
    return _read_ids(cbor.Fields.decode(payload), 1)


def write_entries(type: FrameType, wires: list[bytes]) -> bytes:
    """Write a Give or an Entries frame. An entry that the disk has lost is empty, and is left out."""
    return frame(type, cbor.encode({2: [wire for wire in wires if wire] or None}))


def read_entries(payload: bytes) -> list[bytes]:
    return cbor.Fields.decode(payload).items(2, bytes)


def write_count(type: FrameType, count: int) -> bytes:
    """Write a Caught up or a Stored frame, which says how many entries its sender has."""
    return frame(type, cbor.encode({1: count}))


def read_count(payload: bytes) -> int:
    return cbor.Fields.decode(payload).uint(1, 2**62)


def _read_ids(fields: cbor.Fields, key: int) -> tuple[bytes, ...]:
    return tuple(id for id in fields.items(key, bytes)[:IDS_MAX] if len(id) == ID_BYTES)
