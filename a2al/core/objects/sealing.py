"""The encryption of a large file for a mailbox, piece by piece.

The key and the handle are derived from the grant in the message or entry that refers to the file. A grant is
random, and is made anew for each of those. So a mailbox cannot open the file, or tell which object it is.

Each piece has a random nonce. One that was derived from its index would be used twice, for other bytes, if a
user's file changed unnoticed between two attempts.
"""

import re
from collections.abc import Iterator
from random import Random
from typing import Self

from attrs import field, frozen
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages.mailbox_files import FILE_BYTES_MAX, HANDLE_BYTES, SEALED_PIECE_BYTES
from a2al.core.objects.refs import Attachment

_KEY_BYTES = 32
_NONCE_BYTES = 12
_OVERHEAD_BYTES = _NONCE_BYTES + 16
PIECE_BYTES = SEALED_PIECE_BYTES - _OVERHEAD_BYTES


@frozen
class SealedFile:
    """An object of `size` bytes as one message or entry of `sender` leaves it at a mailbox."""

    sender: AID
    size: int
    handle: bytes
    _key: bytes = field(repr=False)

    @classmethod
    def of(cls, sender: AID, attachment: Attachment) -> Self | None:
        """Return None if no mailbox can have the file: it is small, or the grant is not one of our making."""
        size = attachment.ref.size
        if size is None or not attachment.is_large or not re.fullmatch("[0-9a-f]{64}", attachment.grant):
            return None
        context = bytes(sender) + bytes.fromhex(attachment.ref.id) + size.to_bytes(8)
        kdf = HKDF(SHA256(), HANDLE_BYTES + _KEY_BYTES, b"a2al-file\0", context)
        derived = kdf.derive(bytes.fromhex(attachment.grant))
        file = cls(sender, size, derived[:HANDLE_BYTES], derived[HANDLE_BYTES:])
        return file if file.sealed_size <= FILE_BYTES_MAX else None

    @property
    def sealed_size(self) -> int:
        pieces = -(-self.size // PIECE_BYTES)
        return self.size + pieces * _OVERHEAD_BYTES

    def sealed_offset(self, offset: int) -> int:
        """Where the sealed piece begins that has the object's byte at this offset."""
        return offset // PIECE_BYTES * SEALED_PIECE_BYTES

    def plain_offset(self, sealed_offset: int) -> int:
        """How many of the object's bytes are in the whole pieces before this offset."""
        if sealed_offset >= self.sealed_size:
            return self.size
        return sealed_offset // SEALED_PIECE_BYTES * PIECE_BYTES

    def seal(self, offset: int, data: bytes, random: Random) -> bytes:
        """Encrypt whole pieces of the object, the first of which begins at this offset."""
        cipher = AESGCM(self._key)
        sealed = []
        for index, piece in enumerate(_split(data, PIECE_BYTES), offset // PIECE_BYTES):
            nonce = random.randbytes(_NONCE_BYTES)
            sealed += [nonce, cipher.encrypt(nonce, piece, index.to_bytes(8))]
        return b"".join(sealed)

    def open(self, sealed_offset: int, data: bytes) -> bytes:
        """Decrypt whole sealed pieces. Raise `Malformed` unless they are those that begin at this offset."""
        cipher = AESGCM(self._key)
        opened = []
        first = sealed_offset // SEALED_PIECE_BYTES
        for index, piece in enumerate(_split(data, SEALED_PIECE_BYTES), first):
            if len(piece) != min(SEALED_PIECE_BYTES, self.sealed_size - index * SEALED_PIECE_BYTES):
                raise Malformed("a piece has the wrong length")
            try:
                opened.append(cipher.decrypt(piece[:_NONCE_BYTES], piece[_NONCE_BYTES:], index.to_bytes(8)))
            except InvalidTag:
                raise Malformed("its copy is damaged") from None
        return b"".join(opened)


def _split(data: bytes, size: int) -> Iterator[bytes]:
    return (data[start : start + size] for start in range(0, len(data), size))
