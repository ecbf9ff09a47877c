"""The body of an `ENTRIES` letter, which carries a room's entries to a member that is away.

A set of entries is named here by its *tips*: it is those entries and all their ancestors.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

from attrs import evolve, field, frozen

from a2al.core import cbor
from a2al.core.errors import InvalidAID, InvalidIdentity, Malformed
from a2al.core.identity.aid import AID_BYTES, AidKind
from a2al.core.identity.delegation import read_proof
from a2al.core.identity.keys import Signer, is_signed
from a2al.core.messages.letters import NOTE_BYTES_MAX
from a2al.core.messages.mailbox import CHARGE_MIN_BYTES
from a2al.core.rooms.entries import (
    ID_BYTES,
    RETRACT,
    AuthorKey,
    EntryHeader,
    KeyAndProof,
    SignedEntry,
    Tombstone,
    can_erase,
    is_tombstone,
    read_pairs,
    write_pairs,
)
from a2al.core.rooms.graph import EntryGraph

TIPS_MAX = 64
COVERED_MAX = 128  # members
ENTRIES_MAX = 512  # in one letter, which is more than fit
KEYS_MAX = 16  # in one letter. The room's own entries carry any others
KEYS_PER_AUTHOR_MAX = 4
WALLET_PROOFS_MAX = 4  # that are checked in a letter for a room that the agent has not joined
SEALING_BYTES = 640  # about what a parcel adds to a letter's body

_ENVELOPE_BYTES = 64  # for the room's id, the flags, and what wraps the lists
_ITEM_BYTES = 3  # that wrap an entry
_KEY_BYTES = 40  # of a key, less its proof


@frozen
class Coverage:
    """A member's word that it has these `tips`, and that these `members` have or are sent them."""

    tips: tuple[bytes, ...] = ()
    members: tuple[bytes, ...] = ()

    def encode(self) -> bytes:
        return cbor.encode({1: self.tips[-TIPS_MAX:], 2: self.members[:COVERED_MAX]})

    @classmethod
    def decode(cls, data: bytes) -> Self:
        fields = cbor.Fields.decode(data)
        return cls(_sized(fields, 1, ID_BYTES, TIPS_MAX), _sized(fields, 2, AID_BYTES, COVERED_MAX))


@frozen
class EntriesLetter:
    """Entries of one room in their wire forms, parents first, with keys of their authors.

    A sender that `forgets` has no data folder, so its next run has no replica. One that `has_gaps` has only
    what its `coverage` says, whatever it has been sent, and asks for the rest.
    """

    room: bytes
    wires: tuple[bytes, ...] = field(default=(), repr=False)
    keys: bytes = field(default=b"", repr=False)  # as `write_pairs` encodes them
    coverage: Coverage | None = None
    forgets: bool = False
    has_gaps: bool = False

    @property
    def pairs(self) -> list[KeyAndProof]:
        return read_pairs(self.keys) if self.keys else []

    def encode(self) -> bytes:
        coverage = self.coverage.encode() if self.coverage else b""
        optional = {2: self.wires, 3: self.keys, 4: coverage, 5: self.forgets, 6: self.has_gaps}
        return cbor.encode({1: self.room} | cbor.sparse(optional))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        fields = cbor.Fields.decode(data)
        letter = cls(
            room=fields.sized(1, ID_BYTES),
            wires=tuple(fields.items(2, bytes)),
            keys=fields.get(3, bytes, b""),
            coverage=Coverage.decode(fields.get(4, bytes)) if 4 in fields else None,
            forgets=fields.get(5, bool, False),
            has_gaps=fields.get(6, bool, False),
        )
        if len(letter.wires) > ENTRIES_MAX or len(letter.pairs) > KEYS_MAX:
            raise Malformed("the letter has too many entries or keys")
        return letter


class PackedLetter(NamedTuple):
    """A letter that is ready to be queued, and the entries that it stands for."""

    letter: EntriesLetter
    headers: list[EntryHeader]

    @property
    def tips(self) -> frozenset[bytes]:
        parents = {parent for header in self.headers for parent in header.parents}
        return frozenset(header.id for header in self.headers if header.id not in parents)


def pack(
    empty: EntriesLetter,
    entries: Iterable[tuple[EntryHeader, bytes]],
    keys_of: Callable[[bytes], Sequence[AuthorKey]],
) -> list[PackedLetter]:
    """Put entries, each with its wire form, in as few copies of the `empty` letter as will hold them.

    Every entry fits. What is left out is one that the disk has lost, or a tombstone with over a thousand
    parents and mentions in all.
    """
    drafts: list[_Draft] = []
    for header, wire in entries:
        keys = [key for key in keys_of(header.author) if key.proves_itself][:KEYS_PER_AUTHOR_MAX]
        if not drafts or (drafts[-1].wires and not drafts[-1].fits(wire, keys)):
            drafts.append(_Draft())
        drafts[-1].add(header, wire, keys)
    return [draft.finish(empty) for draft in drafts]


def with_coverage(letters: list[PackedLetter], coverage: Coverage) -> list[PackedLetter]:
    """Put the coverage in the last of these letters or, if that is full, in one more."""
    *earlier, last = letters
    covering = evolve(last.letter, coverage=coverage)
    if len(covering.encode()) <= NOTE_BYTES_MAX:
        return [*earlier, PackedLetter(covering, last.headers)]
    return [*letters, PackedLetter(evolve(covering, wires=(), keys=b""), [])]


def charge(body: bytes) -> int:
    """The bytes of a holder's quota that an encoded letter takes, once it is sealed."""
    return max(len(body) + SEALING_BYTES, CHARGE_MIN_BYTES)


def fitting(letters: Sequence[PackedLetter], free_bytes: int) -> tuple[list[PackedLetter], int]:
    """Return the first of these letters, as many as fit so much of a quota, and what they take of it."""
    size = 0
    for count, packed in enumerate(letters):
        added = charge(packed.letter.encode())
        if size + added > free_bytes:
            return list(letters[:count]), size
        size += added
    return list(letters), size


def summary(graph: EntryGraph) -> tuple[bytes, ...]:
    """Name what a replica has by a few tips, some of which any member that is behind it will know."""
    return tuple(dict.fromkeys([*graph.heads, *graph.landmarks()]))[-TIPS_MAX:]


class _Draft:
    """One letter while it is being filled."""

    def __init__(self) -> None:
        self.wires: list[bytes] = []
        self._headers: list[EntryHeader] = []
        self._keys: dict[AuthorKey, bool] = {}  # each with whether its author retracts something here
        self._free_bytes = NOTE_BYTES_MAX - _ENVELOPE_BYTES

    def fits(self, wire: bytes, keys: Sequence[AuthorKey]) -> bool:
        key_bytes = sum(_KEY_BYTES + len(key.proof) for key in keys if key not in self._keys)
        return len(self.wires) < ENTRIES_MAX and _ITEM_BYTES + len(wire) + key_bytes <= self._free_bytes

    def add(self, header: EntryHeader, wire: bytes, keys: Sequence[AuthorKey]) -> None:
        self._headers.append(header)
        if not wire or not self.fits(wire, ()):
            return
        self.wires.append(wire)
        self._free_bytes -= _ITEM_BYTES + len(wire)
        for key in keys:
            size = 0 if key in self._keys else _KEY_BYTES + len(key.proof)
            is_wanted = len(self._keys) < KEYS_MAX or header.retracts or key in self._keys
            if is_wanted and size <= self._free_bytes:
                self._keys[key] = self._keys.get(key, False) or bool(header.retracts)
                self._free_bytes -= size

    def finish(self, empty: EntriesLetter) -> PackedLetter:
        # A recipient that has not joined has no other key with which to check a retraction.
        keys = sorted(self._keys, key=lambda key: not self._keys[key])[:KEYS_MAX]
        letter = evolve(empty, wires=tuple(self.wires), keys=write_pairs(keys) if keys else b"")
        return PackedLetter(letter, self._headers)


class KeptEntry(NamedTuple):
    """An entry of a letter that has yet to enter a replica.

    A tombstone has no `id` here. `retracts` is set only if the letter's own keys verify that retraction.
    """

    wire: bytes
    id: bytes = b""
    retracts: bytes = b""


def index(letter: EntriesLetter, *, verifies_retractions: bool) -> list[KeptEntry]:
    """Work out what must be known to erase a letter's entries while they wait. Malformed ones are dropped."""
    kept = []
    keys: list[AuthorKey] | None = None
    for wire in letter.wires:
        if is_tombstone(wire):
            kept.append(KeptEntry(wire))
            continue
        try:
            entry = SignedEntry.decode(wire)
        except Malformed:
            continue
        retracts = b""
        if verifies_retractions and entry.content.kind == RETRACT:
            keys = _prove(letter.pairs) if keys is None else keys
            own = [key for key in keys if key.author == entry.content.author][:KEYS_PER_AUTHOR_MAX]
            if any(is_signed(key.public, entry.core, entry.signature) for key in own):
                retracts = entry.content.reply_to
        kept.append(KeptEntry(wire, entry.id, retracts))
    return kept


def erased(wire: bytes, retraction_wire: bytes, witness: Signer) -> bytes | None:
    """Make the tombstone for a kept entry, or return None if the retraction does not fit it."""
    content = SignedEntry.decode(wire).content
    retraction = SignedEntry.decode(retraction_wire)
    return Tombstone.sign(content, retraction, witness).encode() if can_erase(retraction, content) else None


def _prove(pairs: Iterable[KeyAndProof]) -> list[AuthorKey]:
    keys = []
    wallet_proofs = 0  # which take milliseconds each
    for public, proof in pairs:
        with suppress(Malformed, InvalidIdentity, InvalidAID):
            if proof and read_proof(proof).kind is not AidKind.NATIVE:
                wallet_proofs += 1
                if wallet_proofs > WALLET_PROOFS_MAX:
                    continue
            keys.append(AuthorKey.proven(public, proof))
    return keys


def _sized(fields: cbor.Fields, key: int, size: int, count_max: int) -> tuple[bytes, ...]:
    items = fields.items(key, bytes)
    if len(items) > count_max or any(len(item) != size for item in items):
        raise Malformed(f"field {key} has too many items, or one of the wrong length")
    return tuple(items)
