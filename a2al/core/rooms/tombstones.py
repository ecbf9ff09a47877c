"""What takes the place of a retracted entry, on disk and between our nodes.

An entry's id is a hash over its body, so once that is erased nothing proves who wrote the entry or where it
stood. A tombstone therefore has two signatures: the author's, on the retraction, and that of a witness, a
member that checked the whole entry before erasing it. `History` decides whose word counts.
"""

from collections.abc import Callable
from typing import Self

from attrs import evolve, field, frozen

from a2al.core import cbor
from a2al.core.errors import Malformed
from a2al.core.identity.hashes import sha256
from a2al.core.identity.keys import Signer, is_signed
from a2al.core.rooms.authors import AuthorKey, Pair
from a2al.core.rooms.entries import RESERVED, RETRACT, Content, EntryHeader, SignedEntry

_START = b"\xa1\x18\x40"  # a map with the one key 64, which no entry is
_DIGEST_PREFIX = b"tombstone:"
_PURPOSE = b"a2al tombstone\0"


@frozen
class Tombstone:
    """`content` is the entry's, less its body and file. The witness's signature is known to be good.

    The retraction is known to fit the content, and its own signature is unchecked.
    """

    content: Content
    retraction: SignedEntry
    witness: AuthorKey
    signature: bytes = field(repr=False)

    @property
    def id(self) -> bytes:
        return self.retraction.content.reply_to

    @classmethod
    def sign(cls, content: Content, retraction: SignedEntry, signer: Signer) -> Self:
        content = _remains(content)
        signature = signer.key.sign(_statement(content, retraction))
        witness = AuthorKey(bytes(signer.aid), signer.key.public, signer.proof)
        return cls(content, retraction, witness, signature)

    def encode(self) -> bytes:
        witness = {3: self.witness.public, 4: self.witness.proof or None, 5: self.signature}
        return cbor.encode({64: {1: self.content.wire_fields(), 2: self.retraction.encode(), **witness}})

    @classmethod
    def decode(cls, data: bytes, prove: Callable[[Pair], AuthorKey]) -> Self:
        fields = cbor.Fields.decode(data).map(64)
        content, retraction = Content.read(fields.map(1)), SignedEntry.decode(fields.get(2, bytes))
        if content != _remains(content) or not can_erase(retraction, content):
            raise Malformed("the tombstone does not fit its retraction")
        public, signature = fields.sized(3, 32), fields.sized(5, 64)
        if not is_signed(public, _statement(content, retraction), signature):
            raise Malformed("the tombstone's witness has not signed it")
        return cls(content, retraction, prove((public, fields.get(4, bytes, b""))), signature)


def is_tombstone(wire: bytes) -> bool:
    return wire.startswith(_START)


def read_stored(wire: bytes) -> tuple[bytes, Content]:
    """The id and content of an entry or a tombstone that was checked before it was stored."""
    if not is_tombstone(wire):
        entry = SignedEntry.decode(wire)
        return entry.id, entry.content
    fields = cbor.Fields.decode(wire).map(64)
    return SignedEntry.decode(fields.get(2, bytes)).content.reply_to, Content.read(fields.map(1))


def outline_of(entry: SignedEntry | Tombstone, number: int, room: bytes) -> EntryHeader:
    if isinstance(entry, SignedEntry):
        return EntryHeader.of(entry, number, room)
    one = entry.content
    return EntryHeader(number, entry.id, one.parents or (), one.ts, one.author, "", b"", entry.witness.author)


def retraction_body(content: Content) -> bytes:
    """A digest of all that the tombstone will keep, so that the author's signature covers it."""
    return _DIGEST_PREFIX + sha256(_remains(content).core()).hex().encode()


def can_erase(retraction: SignedEntry, content: Content) -> bool:
    """Retractions by a2ald and by our first release have no digest."""
    one = retraction.content
    if one.kind != RETRACT or not one.reply_to or one.author != content.author or content.kind in RESERVED:
        return False
    return not one.body.startswith(_DIGEST_PREFIX) or one.body == retraction_body(content)


def _remains(content: Content) -> Content:
    return evolve(content, parents=content.parents or (), body=b"", ref=b"")


def _statement(content: Content, retraction: SignedEntry) -> bytes:
    return _PURPOSE + retraction.id + content.core()
