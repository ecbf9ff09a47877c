"""The signed things in a room: entries, the keys of their authors, and the tombstones of erased entries.

An entry has two encodings. Its *core* is what is hashed for its id, and signed. Its *wire* form is what is
sent and stored, and has the same fields under other keys, with the id and the signature.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

from attrs import evolve, field, frozen

from a2al.core import cbor
from a2al.core.errors import InvalidAID, InvalidIdentity, Malformed
from a2al.core.identity.aid import AID, AID_BYTES, native_aid
from a2al.core.identity.delegation import verify_proof
from a2al.core.identity.hashes import sha256
from a2al.core.identity.keys import Signer, SigningKey, is_signed

ID_BYTES = 32
BODY_BYTES_MAX = 2048
KIND_BYTES_MAX = 256
PARENTS_MAX = 1024
MENTIONS_MAX = 1024
TITLE_BYTES_MAX = 200
PAIRS_MAX = 1024  # keys in one payload

# The kinds of entry that have a meaning here. Users may make up others.
MESSAGE = "msg"
FILE = "file"
RETRACT = "retract"
GENESIS = "meta"  # a room's first entry, whose body is the title
KEYS = "x.key"  # carries authors' keys
INVITE = "invite"
PROPOSE = "propose_invite"
REVOKE = "revoke"
GRANT_ADMIN = "grant_admin"
REVOKE_ADMIN = "revoke_admin"
MEMBERSHIP = (INVITE, PROPOSE, REVOKE, GRANT_ADMIN, REVOKE_ADMIN)
RESERVED = (*MEMBERSHIP, GENESIS, KEYS, RETRACT)  # the room writes these itself, and never erases one

_TOMBSTONE_START = b"\xa1\x18\x40"  # a map with the one key 64, which no entry is
_DIGEST_PREFIX = b"tombstone:"
_TOMBSTONE_PURPOSE = b"a2al tombstone\0"

KeyAndProof = tuple[bytes, bytes]  # a public key and its delegation proof, unchecked


@frozen
class EntryContent:
    """The fields of an entry that its author signs.

    AIDs are bytes here, as on the wire, and `ts` is Unix time in milliseconds. `to` has the mentioned agents,
    and `ref` is an object's id. No `parents` and an empty list of them hash differently, so both are kept.
    """

    author: bytes
    parents: tuple[bytes, ...] | None
    ts: int
    kind: str
    reply_to: bytes = b""
    to: tuple[bytes, ...] = ()
    body: bytes = field(default=b"", repr=False)
    ref: bytes = b""

    @classmethod
    def draft(cls, kind: str, body: bytes, *, reply_to: bytes = b"", to: tuple[bytes, ...] = ()) -> Self:
        """Make content whose author, parents and time are left for `ReplicaState.write` to fill in."""
        return cls(author=b"", parents=None, ts=0, kind=kind, reply_to=reply_to, to=to, body=body)

    @property
    def target(self) -> bytes:
        """Whom a membership entry is about. It is empty for any other, and for one that is malformed."""
        if self.kind not in MEMBERSHIP:
            return b""
        try:
            return bytes(AID(cbor.Fields.decode(self.body).get(1, bytes)))
        except (Malformed, InvalidAID):
            return b""

    def sign(self, key: SigningKey) -> "SignedEntry":
        core = self.core()
        return SignedEntry(sha256(core), key.sign(core), self, core)

    def core(self) -> bytes:
        """Encode the bytes that are hashed and signed."""
        optional = cbor.sparse({5: self.reply_to, 6: self.to, 7: self.body, 8: self.ref})
        return cbor.encode_in_order({1: self.author, 2: self.parents, 3: self.ts, 4: self.kind} | optional)

    def wire_fields(self) -> dict[int, object]:
        optional = cbor.sparse({7: self.reply_to, 8: self.to, 9: self.body, 10: self.ref})
        return {2: self.author, 4: self.parents, 5: self.ts, 6: self.kind} | optional

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        """Read what `wire_fields` gives, and check it against the limits."""
        content = cls(
            author=fields.sized(2, AID_BYTES),
            parents=None if fields.raw.get(4) is None else _sized_items(fields, 4, ID_BYTES, PARENTS_MAX),
            ts=fields.get(5, int),
            kind=fields.get(6, str, ""),
            reply_to=_optional_id(fields, 7),
            to=_sized_items(fields, 8, AID_BYTES, MENTIONS_MAX),
            body=fields.get(9, bytes, b""),
            ref=_optional_id(fields, 10),
        )
        if len(content.body) > BODY_BYTES_MAX or len(content.kind.encode()) > KIND_BYTES_MAX:
            raise Malformed("the entry's body or kind is too long")
        if not is_aid(content.author) or not -(2**63) <= content.ts < 2**63:
            raise Malformed("the entry's author or time is out of range")
        return content


@frozen
class SignedEntry:
    """A whole entry, with its id and its signature.

    The id is known to be the core's hash. The signature, which the id does not cover, is unchecked.
    """

    id: bytes
    signature: bytes = field(repr=False)
    content: EntryContent
    core: bytes = field(repr=False)

    def encode(self) -> bytes:
        first = {1: self.id, 2: self.content.author, 3: self.signature}
        return cbor.encode_in_order(first | self.content.wire_fields())

    @classmethod
    def decode(cls, data: bytes) -> Self:
        fields = cbor.Fields.decode(data)
        content = EntryContent.read(fields)
        core = content.core()
        id = fields.get(1, bytes)
        if sha256(core) != id:
            raise Malformed("the entry's id is not its hash")
        return cls(id, fields.sized(3, 64), content, core)


class EntryHeader(NamedTuple):
    """The part of an entry that a replica keeps in memory: enough to place it and to work out membership.

    `number` counts a replica's entries as they are stored. `kind` is empty unless the room's rules know it.
    `detail` is a membership entry's target, or the title. Only a tombstone has a `witness`, and only a
    retraction names the entry that it `retracts`.
    """

    number: int
    id: bytes
    parents: tuple[bytes, ...]
    ts: int
    author: bytes
    kind: str
    detail: bytes
    witness: bytes = b""
    retracts: bytes = b""

    @classmethod
    def of(cls, entry: "SignedEntry | Tombstone", number: int, room: bytes) -> Self:
        content = entry.content
        parents = content.parents or ()
        if isinstance(entry, Tombstone):
            return cls(number, entry.id, parents, content.ts, content.author, "", b"", entry.witness.author)
        kind = content.kind if content.kind in MEMBERSHIP or content.kind == KEYS else ""
        detail = content.target
        # Our rooms are named by their genesis, which has random bytes in `reply_to` and is of no other room.
        if content.kind == GENESIS and not parents and (entry.id == room or not content.reply_to):
            kind = GENESIS
            detail = content.body[:TITLE_BYTES_MAX]
        retracts = content.reply_to if content.kind == RETRACT else b""
        return cls(number, entry.id, parents, content.ts, content.author, kind, detail, b"", retracts)

    @property
    def affects_membership(self) -> bool:
        """Whether it is a genesis or a membership entry."""
        return self.kind not in ("", KEYS)

    def agrees_with(self, other: "EntryHeader") -> bool:
        """Whether the two are the same to the graph and to membership."""
        return self._replace(number=other.number, witness=other.witness) == other


def is_aid(data: bytes) -> bool:
    """Whether bytes of an AID's length begin as an AID does."""
    return data[0] >> 4 == 0xA


def target_body(target: AID) -> bytes:
    """Encode the body of a membership entry."""
    return cbor.encode({1: bytes(target)})


def _optional_id(fields: cbor.Fields, key: int) -> bytes:
    """Read an id, of which all zeros means none."""
    id = fields.sized(key, ID_BYTES) if fields.raw.get(key) else b""
    return id if any(id) else b""


def _sized_items(fields: cbor.Fields, key: int, size: int, count_max: int) -> tuple[bytes, ...]:
    if key not in fields:
        return ()
    items = fields.items(key, bytes)
    if len(items) > count_max or any(len(item) != size for item in items):
        raise Malformed(f"field {key} has too many items, or one of the wrong length")
    return tuple(items)


@frozen(cache_hash=True)
class AuthorKey:
    """A public key that is known to act for an author.

    Its `proof` is empty if it needs none, or none was kept. It never expires here: expiry and rotation govern
    connections, not history.
    """

    author: bytes
    public: bytes
    proof: bytes = field(repr=False)

    @classmethod
    def of(cls, signer: Signer) -> Self:
        return cls(bytes(signer.aid), signer.key.public, signer.proof)

    @classmethod
    def proven(cls, public: bytes, proof: bytes) -> Self:
        """Work out whom a key acts for, or raise `Malformed` if its proof is bad."""
        if not proof:
            return cls(bytes(native_aid(public)), public, b"")
        try:
            delegation = verify_proof(proof)
        except (InvalidIdentity, InvalidAID) as error:
            raise Malformed(str(error)) from error
        if delegation.key != public:
            raise Malformed("the proof names another key")
        return cls(bytes(delegation.aid), public, proof)

    @property
    def proves_itself(self) -> bool:
        """Whether another member could check it, so that it is worth passing on."""
        return bool(self.proof) or bytes(native_aid(self.public)) == self.author


def write_pairs(keys: Iterable[AuthorKey]) -> bytes:
    """Encode keys with their proofs, as the payload of a Keys frame or the body of a `KEYS` entry."""
    return cbor.encode({1: [[key.public, key.proof or None] for key in keys]})


def read_pairs(payload: bytes) -> list[KeyAndProof]:
    pairs = []
    for item in cbor.Fields.decode(payload).items(1, list)[:PAIRS_MAX]:
        fields = cbor.Fields(dict(enumerate(item[:2])))
        pairs.append((fields.sized(0, 32), fields.get(1, bytes, b"")))
    return pairs


@frozen
class Tombstone:
    """What takes the place of a retracted entry, on disk and between our nodes.

    An entry's id is a hash over its body, so once that is erased nothing proves who wrote the entry or where
    it stood. A tombstone therefore has two signatures: the author's, on the retraction, and that of a
    *witness*, a member that checked the whole entry before erasing it. `History` decides which to trust.

    `content` is the entry's, less its body and file. The witness's signature is known to be good. The
    retraction is known to fit the content, and its own signature is unchecked.
    """

    content: EntryContent
    retraction: SignedEntry
    witness: AuthorKey
    signature: bytes = field(repr=False)

    @property
    def id(self) -> bytes:
        """The id of the entry that it replaces."""
        return self.retraction.content.reply_to

    @classmethod
    def sign(cls, content: EntryContent, retraction: SignedEntry, signer: Signer) -> Self:
        content = _without_body(content)
        signature = signer.key.sign(_witness_statement(content, retraction))
        return cls(content, retraction, AuthorKey.of(signer), signature)

    def encode(self) -> bytes:
        witness = {3: self.witness.public, 4: self.witness.proof or None, 5: self.signature}
        return cbor.encode({64: {1: self.content.wire_fields(), 2: self.retraction.encode(), **witness}})

    @classmethod
    def decode(cls, data: bytes, prove: Callable[[KeyAndProof], AuthorKey]) -> Self:
        """Read and check a tombstone. `prove` does as `AuthorKey.proven`, and may have a cache."""
        fields = cbor.Fields.decode(data).map(64)
        content = EntryContent.read(fields.map(1))
        retraction = SignedEntry.decode(fields.get(2, bytes))
        if content != _without_body(content) or not can_erase(retraction, content):
            raise Malformed("the tombstone does not fit its retraction")
        public = fields.sized(3, 32)
        signature = fields.sized(5, 64)
        if not is_signed(public, _witness_statement(content, retraction), signature):
            raise Malformed("the tombstone's witness has not signed it")
        return cls(content, retraction, prove((public, fields.get(4, bytes, b""))), signature)


def is_tombstone(wire: bytes) -> bool:
    return wire.startswith(_TOMBSTONE_START)


def read_stored(wire: bytes) -> tuple[bytes, EntryContent]:
    """Read the id and content of an entry or a tombstone that was checked before it was stored."""
    if not is_tombstone(wire):
        entry = SignedEntry.decode(wire)
        return entry.id, entry.content
    fields = cbor.Fields.decode(wire).map(64)
    retraction = SignedEntry.decode(fields.get(2, bytes))
    return retraction.content.reply_to, EntryContent.read(fields.map(1))


def retraction_body(content: EntryContent) -> bytes:
    """Make a digest of all that the tombstone will keep, so that the author's signature covers it."""
    return _DIGEST_PREFIX + sha256(_without_body(content).core()).hex().encode()


def can_erase(retraction: SignedEntry, content: EntryContent) -> bool:
    """Whether a retraction fits an entry's content. Those by a2ald and our first release have no digest."""
    claim = retraction.content
    if claim.kind != RETRACT or not claim.reply_to:
        return False
    if claim.author != content.author or content.kind in RESERVED:
        return False
    return not claim.body.startswith(_DIGEST_PREFIX) or claim.body == retraction_body(content)


def _without_body(content: EntryContent) -> EntryContent:
    return evolve(content, parents=content.parents or (), body=b"", ref=b"")


def _witness_statement(content: EntryContent, retraction: SignedEntry) -> bytes:
    return _TOMBSTONE_PURPOSE + retraction.id + content.core()
