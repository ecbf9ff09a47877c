"""A room's entries. What is hashed and signed is the core; what is sent and stored has other keys."""

from typing import NamedTuple, Self

from attrs import field, frozen

from a2al.core import cbor
from a2al.core.errors import InvalidAID, Malformed
from a2al.core.identity.aid import AID, AID_BYTES
from a2al.core.identity.hashes import sha256
from a2al.core.identity.keys import SigningKey

ID_BYTES = 32
BODY_BYTES_MAX = 2048
KIND_BYTES_MAX = 256
PARENTS_MAX = 1024
MENTIONS_MAX = 1024
TITLE_BYTES_MAX = 200

MESSAGE, FILE, RETRACT, GENESIS, KEYS = "msg", "file", "retract", "meta", "x.key"
INVITE, PROPOSE, REVOKE = "invite", "propose_invite", "revoke"
GRANT_ADMIN, REVOKE_ADMIN = "grant_admin", "revoke_admin"
MEMBERSHIP = (INVITE, PROPOSE, REVOKE, GRANT_ADMIN, REVOKE_ADMIN)
RESERVED = (*MEMBERSHIP, GENESIS, KEYS, RETRACT)  # the room writes these itself, and never erases one


@frozen
class Content:
    """AIDs are bytes here, as on the wire. No parents and an empty list of them hash differently."""

    author: bytes
    parents: tuple[bytes, ...] | None
    ts: int
    kind: str
    reply_to: bytes = b""
    to: tuple[bytes, ...] = ()
    body: bytes = field(default=b"", repr=False)
    ref: bytes = b""

    @property
    def target(self) -> bytes:
        """Whom a membership entry is about. It is empty for any other, and for one that is malformed."""
        try:
            return bytes(AID(cbor.Fields.decode(self.body).get(1, bytes))) if self.kind in MEMBERSHIP else b""
        except (Malformed, InvalidAID):
            return b""

    def sign(self, key: SigningKey) -> "SignedEntry":
        core = self.core()
        return SignedEntry(sha256(core), key.sign(core), self, core)

    def core(self) -> bytes:
        optional = cbor.sparse({5: self.reply_to, 6: self.to, 7: self.body, 8: self.ref})
        return cbor.encode_in_order({1: self.author, 2: self.parents, 3: self.ts, 4: self.kind} | optional)

    def wire_fields(self) -> dict[int, object]:
        optional = cbor.sparse({7: self.reply_to, 8: self.to, 9: self.body, 10: self.ref})
        return {2: self.author, 4: self.parents, 5: self.ts, 6: self.kind} | optional

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        """The inverse of `wire_fields`."""
        content = cls(
            fields.sized(2, AID_BYTES),
            None if fields.raw.get(4) is None else _sized_items(fields, 4, ID_BYTES, PARENTS_MAX),
            fields.get(5, int),
            fields.get(6, str, ""),
            _optional_id(fields, 7),
            _sized_items(fields, 8, AID_BYTES, MENTIONS_MAX),
            fields.get(9, bytes, b""),
            _optional_id(fields, 10),
        )
        if len(content.body) > BODY_BYTES_MAX or len(content.kind.encode()) > KIND_BYTES_MAX:
            raise Malformed("the entry's body or kind is too long")
        if content.author[0] >> 4 != 0xA or not -(2**63) <= content.ts < 2**63:
            raise Malformed("the entry's author or time is out of range")
        return content


@frozen
class SignedEntry:
    """The id is known to be the core's hash. The signature, which the id does not cover, is unchecked."""

    id: bytes
    signature: bytes = field(repr=False)
    content: Content
    core: bytes = field(repr=False)

    def encode(self) -> bytes:
        first = {1: self.id, 2: self.content.author, 3: self.signature}
        return cbor.encode_in_order(first | self.content.wire_fields())

    @classmethod
    def decode(cls, data: bytes) -> Self:
        fields = cbor.Fields.decode(data)
        content = Content.read(fields)
        if sha256(core := content.core()) != (id := fields.get(1, bytes)):
            raise Malformed("the entry's id is not its hash")
        return cls(id, fields.sized(3, 64), content, core)


class EntryHeader(NamedTuple):
    """What is kept in memory of an entry. `number` counts a replica's entries as they are stored.

    `kind` is empty unless the room's rules know it. `detail` is a membership entry's target, or the title.
    Only a tombstone has a `witness`, and only a retraction names the entry that it `retracts`.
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
    def of(cls, entry: SignedEntry, number: int, room: bytes) -> Self:
        one = entry.content
        kind, detail = one.kind if one.kind in MEMBERSHIP or one.kind == KEYS else "", one.target
        # Our rooms are named by their genesis, which has random bytes in `reply_to` and is of no other room.
        if one.kind == GENESIS and not one.parents and (entry.id == room or not one.reply_to):
            kind, detail = GENESIS, one.body[:TITLE_BYTES_MAX]
        retracts = one.reply_to if one.kind == RETRACT else b""
        return cls(number, entry.id, one.parents or (), one.ts, one.author, kind, detail, b"", retracts)

    def agrees_with(self, other: "EntryHeader") -> bool:
        """Whether the two are the same to the graph and to membership."""
        return self._replace(number=other.number, witness=other.witness) == other


def target_body(target: AID) -> bytes:
    return cbor.encode({1: bytes(target)})


def _optional_id(fields: cbor.Fields, key: int) -> bytes:
    id = fields.sized(key, ID_BYTES) if fields.raw.get(key) else b""
    return id if any(id) else b""


def _sized_items(fields: cbor.Fields, key: int, size: int, count_max: int) -> tuple[bytes, ...]:
    if key not in fields:
        return ()
    if len(items := fields.items(key, bytes)) > count_max or any(len(item) != size for item in items):
        raise Malformed(f"field {key} has too many items, or one of the wrong length")
    return tuple(items)
