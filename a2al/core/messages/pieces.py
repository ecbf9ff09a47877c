"""The format of a piece, which is a letter that has part of a small file.

A file's pieces go just ahead of the letter that refers to it, which is their *carrier*. A piece has its
carrier's number and salt. So its recipient can work out the carrier's id, and no sender can name another's.
"""

from typing import Self

from attrs import frozen

from a2al.core import cbor
from a2al.core.errors import Malformed
from a2al.core.identity.hashes import sha256
from a2al.core.objects.refs import SMALL_BYTES_MAX

FILE_BYTES_MAX = SMALL_BYTES_MAX
PIECE_BYTES = 65_536  # all but a file's last; a parcel holds no more


@frozen
class PiecePlace:
    """Which piece of which file a letter has. `size` is the whole file's.

    A file that an entry refers to has the id of its `room`. One that `is_optional` has been left with no
    holder, so its sender loses nothing if the message is taken without it, and can still be asked for it.
    """

    carrier_id: str
    object_id: str
    size: int
    index: int
    room: bytes = b""
    is_optional: bool = False

    @property
    def letter_id(self) -> str:
        return piece_id(self.carrier_id, self.index)

    @property
    def span(self) -> range:
        """The bytes of the file that the piece has."""
        start = self.index * PIECE_BYTES
        return range(start, min(start + PIECE_BYTES, self.size))

    def fields(self) -> dict[int, object]:
        required = {1: bytes.fromhex(self.object_id), 2: self.size, 3: self.index}
        return required | cbor.sparse({4: self.room, 5: self.is_optional})

    @classmethod
    def read(cls, fields: cbor.Fields, carrier_id: str, body: bytes) -> Self:
        size = fields.uint(2, FILE_BYTES_MAX)
        index = fields.uint(3, piece_count(size) - 1)
        room = fields.sized(4, 32) if 4 in fields else b""
        place = cls(carrier_id, fields.sized(1, 32).hex(), size, index, room, fields.get(5, bool, False))
        if len(body) != len(place.span):
            raise Malformed("the piece has the wrong length")
        return place


def piece_count(size: int) -> int:
    """How many pieces a file has. An empty one has an empty piece."""
    return max(1, -(-size // PIECE_BYTES))


def piece_id(carrier_id: str, index: int) -> str:
    return sha256(b"a2al-piece\0" + bytes.fromhex(carrier_id) + bytes([index]))[:16].hex()
