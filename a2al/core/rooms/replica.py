"""What enters a replica: verifying the entries that peers send, and signing our own.

Nothing here stores an entry's body. Each change is made in memory and returned as a `ReplicaUpdate`, which
the owner of the replica must store before it makes the next. A node stores it in SQLite, and `MemoryReplica`
in a dictionary.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from attrs import Factory, evolve, frozen

from a2al.core.errors import Malformed, TooLarge
from a2al.core.identity.keys import Signer, is_signed
from a2al.core.rooms import history as limits
from a2al.core.rooms.entries import (
    BODY_BYTES_MAX,
    GENESIS,
    KEYS,
    REVOKE,
    AuthorKey,
    EntryContent,
    EntryHeader,
    KeyAndProof,
    SignedEntry,
    Tombstone,
    can_erase,
    is_tombstone,
    read_pairs,
    write_pairs,
)
from a2al.core.rooms.history import History, Moves
from a2al.core.rooms.membership import Role
from a2al.core.rooms.values import RoomLink

KEYS_PER_AUTHOR_MAX = 256
STRANGERS_KEYS_MAX = 4096  # anyone can make up keys, and must not crowd out those of members
KEYS_PER_ENTRY_MAX = 16


class Authors:
    """The keys that a room's authors are known to sign with.

    `logged` has the keys that the room's own entries carry, and `used` those that have verified an entry.
    """

    def __init__(self, keys: Iterable[AuthorKey] = (), logged: Iterable[AuthorKey] = ()) -> None:
        self.logged = set(logged)
        self.used: dict[AuthorKey, None] = {}
        self._keys: dict[bytes, list[AuthorKey]] = {}  # the last that was of use first
        self._by_pair: dict[KeyAndProof, AuthorKey] = {}
        for key in keys:
            self.add(key, is_listed=True)

    def of(self, author: bytes) -> list[AuthorKey]:
        return self._keys.get(author, [])

    def has(self, key: AuthorKey) -> bool:
        return key in self.of(key.author)

    def prove(self, pair: KeyAndProof) -> AuthorKey:
        """Do as `AuthorKey.proven`, at no cost for a key that is known."""
        public, proof = pair
        return self._by_pair.get(pair) or AuthorKey.proven(public, proof)

    def add(self, key: AuthorKey, *, is_listed: bool) -> bool:
        """Keep a key if it is new and fits, and return whether so. `is_listed` if its author has a role."""
        known = self.of(key.author)
        if any(other.public == key.public and (other.proof or not key.proof) for other in known):
            return False
        if len(known) >= KEYS_PER_AUTHOR_MAX or (not is_listed and len(self._by_pair) >= STRANGERS_KEYS_MAX):
            return False
        self._keys[key.author] = [key, *known]
        if key.proves_itself:
            self._by_pair[key.public, key.proof] = key
        return True

    def verifies(self, entry: SignedEntry) -> bool:
        """Whether any key of its author has signed the entry."""
        keys = self.of(entry.content.author)
        for index, key in enumerate(keys):
            if is_signed(key.public, entry.core, entry.signature):
                keys.insert(0, keys.pop(index))
                self.used[key] = None
                return True
        return False

    def unlogged(self) -> list[AuthorKey]:
        """List the keys that other members may need, and cannot find in the room's entries."""
        return [key for key in self.used if key not in self.logged and key.proves_itself]


class EntryCopy(NamedTuple):
    """An entry, or its tombstone, as it is to be stored."""

    header: EntryHeader
    entry: SignedEntry | Tombstone
    wire: bytes
    is_verified: bool


class _Checked(NamedTuple):
    """An entry or a tombstone, and whether its author is known to have signed it."""

    entry: SignedEntry | Tombstone
    is_verified: bool


@frozen
class ReplicaUpdate:
    """One change to a replica, which has been made in memory and is yet to be stored.

    `added` are new entries by their ids, and `replaced` are better copies of held ones. Of those, `corrected`
    have shown a tombstone to be false. `keys` are new, or newly logged.
    """

    moves: Moves = Factory(list)
    added: dict[bytes, EntryCopy] = Factory(dict)
    replaced: Sequence[EntryCopy] = ()
    corrected: Collection[bytes] = ()
    keys: Sequence[AuthorKey] = ()

    def final_moves(self) -> Moves:
        """List the moves, with only the last for an entry that has moved twice."""
        return list({header.id: (header, state) for header, state in self.moves}.values())

    def changed(self) -> list[EntryHeader]:
        """List the entries that it touches, some of which may have come to be due for erasure."""
        moved = {header.id: header for header, _ in self.moves}
        copies = [*self.replaced, *self.added.values()]
        return [*moved.values(), *(copy.header for copy in copies)]


class ReplicaState:
    """All that one agent's replica of a room keeps in memory: its history, its authors' keys, and its size.

    Methods that sign take the `signer`, since an agent's key may be rotated, and `wall`, the Unix time.
    """

    def __init__(
        self, link: RoomLink, me: bytes, history: History, authors: Authors, size_bytes: int = 0
    ) -> None:
        self.link = link
        self.me = me
        self.history = history
        self.authors = authors
        self.size_bytes = size_bytes

    @property
    def role(self) -> Role:
        return self.history.membership.role(self.me)

    def learn(self, keys: Sequence[AuthorKey], *, logged: bool = False) -> tuple[ReplicaUpdate, set[bytes]]:
        """Keep keys, which are `logged` if they came in an entry.

        Also return the authors that have a new key, whose unverified entries are worth taking again.
        """
        authors = self.authors
        roles = self.history.membership.roles
        new = [key for key in keys if authors.add(key, is_listed=key.author in roles)]
        newly_logged = []
        if logged:
            newly_logged = [key for key in keys if key not in authors.logged and authors.has(key)]
            authors.logged.update(newly_logged)
        return ReplicaUpdate(keys=new + newly_logged), {key.author for key in new}

    def unverified_by(self, authors: Iterable[bytes]) -> list[bytes]:
        return [id for author in authors for id in self.history.unverified.get(author, ())]

    def write(self, draft: EntryContent, signer: Signer, wall: float) -> tuple[SignedEntry, ReplicaUpdate]:
        """Fill in a draft's author, parents and time, sign it and add it. Call `log_own_key` first."""
        parents = self.history.parents_for(self.me, draft.kind, draft.reply_to)
        if draft.kind == REVOKE and self._is_half_full():  # so another replica may be full
            parents = self.history.with_latest_changes(parents)
        entry = evolve(draft, author=self.me, parents=parents, ts=int(wall * 1000)).sign(signer.key)
        return entry, self.add_own(entry, signer)

    def log_own_key(self, signer: Signer, wall: float, next_kind: str) -> ReplicaUpdate | None:
        """Put our key in an entry if none has it yet, so that members can verify the one that comes next."""
        if AuthorKey.of(signer) in self.authors.logged:
            return None
        try:
            return self.log_keys([], signer, wall)
        except TooLarge:
            if next_kind == REVOKE:  # which a full room takes
                return None
            raise

    def log_keys(self, keys: Sequence[AuthorKey], signer: Signer, wall: float) -> ReplicaUpdate:
        """Write an entry with our own key, unless that is logged, and as many of the others as fit.

        Frames do not cross an a2ald, and entries do.
        """
        own = AuthorKey.of(signer)
        if own not in self.authors.logged:
            keys = [own, *keys]
        counts = range(1, min(len(keys), KEYS_PER_ENTRY_MAX) + 1)
        count = max(n for n in counts if len(write_pairs(keys[:n])) <= BODY_BYTES_MAX)
        _, update = self.write(EntryContent.draft(KEYS, write_pairs(keys[:count])), signer, wall)
        return update

    def add_own(self, entry: SignedEntry, signer: Signer) -> ReplicaUpdate:
        """Add an entry that we have signed."""
        own = AuthorKey.of(signer)
        new_keys = [own] if self.authors.add(own, is_listed=True) else []
        carried = [self.authors.prove(pair) for pair in _carried_pairs(entry)]
        self.authors.logged.update(carried)
        checked = _Checked(entry, is_verified=True)
        return self.add([checked], new_keys + carried, even_if_full=entry.content.kind == REVOKE)

    def add(
        self, entries: Sequence[_Checked], keys: Sequence[AuthorKey] = (), *, even_if_full: bool = False
    ) -> ReplicaUpdate:
        """Add the entries that are new, or better than our copies. If they do not fit, raise `TooLarge`."""
        history = self.history
        graph = history.graph
        added: dict[bytes, EntryCopy] = {}
        replaced: dict[bytes, EntryCopy] = {}
        for entry, is_verified in sorted(entries, key=_best_copy_first):
            if entry.id in added or entry.id in replaced:
                continue
            number = graph[entry.id].number if entry.id in graph else len(graph) + len(added)
            header = EntryHeader.of(entry, number, self.link.room)
            copy = EntryCopy(header, entry, entry.encode(), is_verified)
            if entry.id not in graph:
                added[entry.id] = copy
            elif history.is_improved_by(header, is_verified=is_verified):
                replaced[entry.id] = copy
        # What replaces hearsay may be far larger than it, and name other parents.
        counted = [*added.values(), *(copy for id, copy in replaced.items() if history.is_hearsay(id))]
        size_bytes = self.size_bytes + sum(len(copy.wire) for copy in counted)
        if counted and not even_if_full:
            self._check_fits(size_bytes, limits.BYTES_MAX)
            self._check_fits(graph.extent_with(copy.header for copy in counted), limits.ENTRIES_MAX)
        self.size_bytes = size_bytes
        corrected = [id for id, copy in replaced.items() if history.is_corrected_by(copy.header)]
        unverified = {id for id, copy in (added | replaced).items() if not copy.is_verified}
        moves = history.replace([copy.header for copy in replaced.values()], unverified)
        moves += history.add([copy.header for copy in added.values()], unverified)
        return ReplicaUpdate(moves, added, list(replaced.values()), corrected, keys)

    def abandon_missing(self) -> ReplicaUpdate:
        return ReplicaUpdate(self.history.abandon_missing())

    def handle_erased(self, erasures: Sequence["Erasure"]) -> ReplicaUpdate:
        """Follow the storage, which alone has the content that shows whether a retraction fits its entry."""
        self.size_bytes += sum(erasure.growth_bytes for erasure in erasures)
        return ReplicaUpdate(self.history.replace([erasure.tombstone.header for erasure in erasures]))

    def _is_half_full(self) -> bool:
        extent = self.history.graph.extent_with(())
        return 2 * self.size_bytes > limits.BYTES_MAX or 2 * extent > limits.ENTRIES_MAX

    def _check_fits(self, size: int, limit: int) -> None:
        if size > limit:
            fact = f"{self.link} is full: a room holds {limits.ENTRIES_MAX:,} entries or 1 GiB."
            raise TooLarge(f"{fact} Make another.", size, limit)


class IncomingEntries:
    """One batch of entries from a peer, on its way into a replica.

    For each entry call `decode`, learn its `keys_in`, and call `verify`. Then store all that `add` gives, and
    call `check_all_kept`. These are separate steps so that a node can let other tasks run between them.

    `overflow` is the error for the room being full, if an earlier batch on the same stream met it.
    """

    def __init__(self, replica: ReplicaState, overflow: TooLarge | None = None) -> None:
        self.ids: list[bytes] = []  # of all that are well formed, new or not
        self.overflow = overflow
        self._replica = replica
        self._history = replica.history
        self._prove = cache(replica.authors.prove)
        self._checked: list[_Checked] = []
        self._key_counts: list[int] = []  # how many keys the author of each had when it was checked

    @property
    def has_new(self) -> bool:
        return bool(self._checked)

    def decode(self, wire: bytes) -> SignedEntry | Tombstone | None:
        """Read an entry or a tombstone, or raise `Malformed`. Return None if ours cannot be bettered."""
        entry = Tombstone.decode(wire, self._prove) if is_tombstone(wire) else SignedEntry.decode(wire)
        self.ids.append(entry.id)
        if self._is_held(entry.id) and self._history.is_verified(self._history.graph[entry.id]):
            return None
        return entry

    def keys_in(self, entry: SignedEntry | Tombstone) -> list[KeyAndProof]:
        """List the keys that a new entry carries. One of them may be needed to verify that very entry."""
        if entry.content.kind != KEYS or self._is_held(entry.id):
            return []
        return _carried_pairs(entry)

    def verify(self, entry: SignedEntry | Tombstone) -> None:
        self._checked.append(_Checked(entry, self._is_signed(entry)))
        self._key_counts.append(len(self._replica.authors.of(entry.content.author)))

    def needs_rejudging(self) -> bool:
        """Whether adding the batch would have the whole room judged again, which is slow."""
        history = self._history
        return any(
            history.needs_rejudging_for(EntryHeader.of(entry, 0, history.room), is_verified=is_verified)
            for entry, is_verified in self._checked
            if entry.id in history.graph or entry.id in history.graph.abandoned
        )

    def add(self) -> Iterator[ReplicaUpdate]:
        """Add the batch to the replica. If it does not fit, set `overflow` and add only its removals."""
        self._try_new_keys()
        if not self.overflow:
            try:
                yield from self._add_all()
                return
            except TooLarge as error:
                self.overflow = error
        yield from self._add_removals()

    def check_all_kept(self) -> None:
        """Raise `TooLarge` if the room was too full for any entry of the batch."""
        if self.overflow and any(id not in self._history.graph for id in self.ids):
            raise self.overflow.with_traceback(None)  # or it would grow with each batch

    def _try_new_keys(self) -> None:
        """A key may have come since an entry was checked, and would not be tried on it later."""
        for index, (entry, is_verified) in enumerate(self._checked):
            if is_verified:
                continue
            if len(self._replica.authors.of(entry.content.author)) > self._key_counts[index]:
                self._checked[index] = _Checked(entry, self._is_signed(entry))

    def _add_all(self) -> Iterator[ReplicaUpdate]:
        """A tombstone is dropped unless its retraction is verified, and by one that has been a member."""
        ready = []
        tombstones = []
        for checked in self._checked:
            if isinstance(checked.entry, SignedEntry):
                ready.append(checked)
            elif checked.is_verified and checked.entry.id != self._history.room:
                tombstones.append(checked)
        # The invitation of a tombstone's author may be among the others, or behind another tombstone.
        was_invited = self._history.was_invited
        while True:
            ready += [one for one in tombstones if was_invited(one.entry.content.author)]
            tombstones = [one for one in tombstones if not was_invited(one.entry.content.author)]
            if not ready:
                return
            yield self._replica.add(ready)
            ready = []

    def _add_removals(self) -> Iterator[ReplicaUpdate]:
        """Even a full room takes removals, and verified copies of what it holds."""
        history = self._history
        verified = [one for one in self._checked if one.is_verified and isinstance(one.entry, SignedEntry)]
        removals = history.removals_among(
            EntryHeader.of(entry, 0, history.room) for entry, _ in verified if entry.id not in history.graph
        )
        kept = [one for one in verified if one.entry.id in removals or self._is_held(one.entry.id)]
        if kept:
            yield self._replica.add(kept, even_if_full=True)
        if any(id in history.graph.waiting for id in removals):
            yield self._replica.abandon_missing()  # their parents would not fit

    def _is_held(self, id: bytes) -> bool:
        return id in self._history.graph and not self._history.is_hearsay(id)

    def _is_signed(self, entry: SignedEntry | Tombstone) -> bool:
        return self._replica.authors.verifies(entry.retraction if isinstance(entry, Tombstone) else entry)


@frozen
class Erasure:
    """The tombstone that replaces a retracted entry, and how much larger it is than the entry was."""

    tombstone: EntryCopy
    growth_bytes: int
    had_file: bool


def make_erasure(
    header: EntryHeader, content: EntryContent, size_bytes: int, retraction_wire: bytes, witness: Signer
) -> Erasure | None:
    """Sign a tombstone for a stored entry, or return None if the retraction does not fit it."""
    retraction = SignedEntry.decode(retraction_wire)
    if not can_erase(retraction, content):
        return None
    tombstone = Tombstone.sign(content, retraction, witness)
    wire = tombstone.encode()
    copy = EntryCopy(EntryHeader.of(tombstone, header.number, b""), tombstone, wire, is_verified=True)
    return Erasure(copy, growth_bytes=len(wire) - size_bytes, had_file=bool(content.ref))


def make_genesis(signer: Signer, title: bytes, nonce: bytes, wall: float) -> SignedEntry:
    """Sign the first entry of a new room. Its id is the room's, which the `nonce` makes unique."""
    content = EntryContent(bytes(signer.aid), None, int(wall * 1000), GENESIS, reply_to=nonce, body=title)
    return content.sign(signer.key)


def _best_copy_first(checked: _Checked) -> tuple[bool, bool]:
    return isinstance(checked.entry, Tombstone), not checked.is_verified


def _carried_pairs(entry: SignedEntry | Tombstone) -> list[KeyAndProof]:
    """Read the keys in a `KEYS` entry. Each proves itself, so it counts whoever wrote the entry."""
    if entry.content.kind == KEYS:
        with suppress(Malformed):
            return read_pairs(entry.content.body)
    return []
