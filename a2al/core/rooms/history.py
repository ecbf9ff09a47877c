"""One replica's entries, and what they come to: who is a member, and which entries are shown.

Both depend only on which entries are held and which of them are verified, never on their order of arrival.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from enum import IntEnum

from a2al.core.rooms.entries import (
    GENESIS,
    INVITE,
    KEYS,
    MEMBERSHIP,
    PARENTS_MAX,
    RETRACT,
    REVOKE,
    EntryHeader,
)
from a2al.core.rooms.graph import EntryGraph
from a2al.core.rooms.membership import (
    READERS,
    UNPROVEN,
    WRITERS,
    ChangeAllowance,
    MembershipChange,
    MembershipLog,
    MembershipState,
    Role,
)

ENTRIES_MAX = 1_000_000  # with the missing ones
BYTES_MAX = 2**30
WAITING_MAX = 200_000  # entries; a catch-up from a2ald comes newest first
MISSING_MAX = 10_000  # ids
MERGED_MAX = 16  # heads that an ordinary entry names, or each would grow with the number of writers
NAMED_CHANGES_MAX = 64  # changes of membership that an entry names as parents, to be judged across a gap


class EntryState(IntEnum):
    """Whether an entry is shown to readers, and if not, why. The numbers are stored."""

    WAITING = 0  # for its parents
    SHOWN = 1
    UNVERIFIED = 2  # no key that we have for its author fits its signature
    ORPHANED = 3  # beyond a gap, so nothing shows that it is of this room
    NOT_ALLOWED = 4  # its author had no right to write it
    INTERNAL = 5  # it only carries keys


READABLE = (EntryState.SHOWN, EntryState.UNVERIFIED, EntryState.ORPHANED)  # by those who ask for unverified
Moves = list[tuple[EntryHeader, EntryState]]  # entries whose state has changed, each with its new one
_WITNESS_RANKS = {Role.CREATOR: 2, Role.ADMIN: 1}


class History:
    """The graph of one replica, with the state of each entry and the membership that follow from it.

    It sees only headers, and is told which are verified. Each call that changes it returns the `Moves`,
    parents first.

    a2ald's room id says nothing of its history, so there the first verified `genesis` is kept for good.

    A tombstone is *hearsay* unless its witness is `me`. Hearsay gives way to the entry itself, and to a
    tombstone whose witness ranks higher. What we have seen for ourselves never gives way.
    """

    def __init__(self, room: bytes, creator: bytes, genesis: bytes = b"", me: bytes = b"") -> None:
        self.room = room
        self.creator = creator
        self.genesis = genesis
        self.graph = EntryGraph()
        self.unverified: dict[bytes, dict[bytes, None]] = {}  # ids, by author
        self.states: dict[bytes, EntryState] = {}  # of the placed entries
        self.hearsay: list[bytes] = []  # ids, as they came; it only grows, so ask `is_hearsay` too
        self.corrections: list[bytes] = []  # ids whose tombstones have proved false
        self._me = me
        self._retractions: dict[bytes, list[bytes]] = {}  # the ids of all that name an entry, by its id
        self._revokes: Counter[ChangeAllowance] = Counter()  # verified ones, in force or not
        self._verdicts = _Verdicts(self)

    @property
    def membership(self) -> MembershipState:
        return self._verdicts.membership

    @property
    def title(self) -> str:
        return self.graph[self.genesis].detail.decode(errors="ignore") if self.genesis in self.graph else ""

    def is_verified(self, header: EntryHeader) -> bool:
        return header.id not in self.unverified.get(header.author, ())

    def is_hearsay(self, id: bytes) -> bool:
        return id in self.graph and self.graph[id].witness not in (b"", self._me)

    def is_erased(self, id: bytes) -> bool:
        return id in self.graph and bool(self.graph[id].witness)

    def was_invited(self, aid: bytes) -> bool:
        return aid in self._verdicts.changes.invited

    def retractions_of(self, entry: EntryHeader) -> list[EntryHeader]:
        """List an entry's retractions that count: they are placed and verified, and by its author."""
        named = (self.graph[id] for id in self._retractions.get(entry.id, ()))
        return [retraction for retraction in named if self._retracts(retraction, entry)]

    def due_for_erasure(
        self, changed: Iterable[EntryHeader] | None = None
    ) -> list[tuple[EntryHeader, EntryHeader]]:
        """List whole entries, each with a retraction of it: those where either has `changed`, or else all."""
        if not self._retractions:
            return []
        graph = self.graph
        if changed is None:
            changed = [graph[id] for id in self._retractions if id in graph]
        pairs: list[tuple[EntryHeader, EntryHeader]] = []
        for header in changed:
            if not header.retracts:
                pairs += [(header, retraction) for retraction in self.retractions_of(header)]
            elif header.retracts in graph and self._retracts(header, graph[header.retracts]):
                pairs.append((graph[header.retracts], header))
        return [(entry, retraction) for entry, retraction in pairs if self._is_erasable(entry)]

    def is_improved_by(self, copy: EntryHeader, *, is_verified: bool) -> bool:
        """Whether an entry or a tombstone is to take the place of what is held under its id."""
        held = self.graph[copy.id]
        if self.is_hearsay(copy.id) and not copy.witness:
            # A true tombstone shows that the author retracted. Only with the retraction could we erase again.
            return not copy.agrees_with(held) or bool(self.retractions_of(copy))
        if self.is_hearsay(copy.id) and self._rank(copy.witness) > self._rank(held.witness):
            return True
        if not is_verified or self.is_verified(held) or not copy.agrees_with(held):
            return False
        return not copy.witness or bool(held.witness)  # only a retraction erases what we hold

    def is_corrected_by(self, copy: EntryHeader) -> bool:
        """Whether a better copy shows our tombstone to be false."""
        return not copy.agrees_with(self.graph[copy.id])

    def needs_rejudging_for(self, copy: EntryHeader, *, is_verified: bool) -> bool:
        """Whether this copy of an entry would have the whole room judged again."""
        if copy.id not in self.graph:
            return copy.id in self.graph.abandoned
        is_better = self.is_improved_by(copy, is_verified=is_verified)
        return is_better and (self.is_corrected_by(copy) or copy.affects_membership)

    def add(self, headers: Collection[EntryHeader], unverified: Collection[bytes] = ()) -> Moves:
        """Add entries that are not held yet. `unverified` has the ids of those that are not verified."""
        for header in headers:
            self._index(header, is_verified=header.id not in unverified)
        if any(header.id in self.graph.abandoned for header in headers):
            return self._place_again(headers)
        self.graph.add(headers)
        moves: Moves = []
        if len(self.graph.waiting) > WAITING_MAX or len(self.graph.missing) > MISSING_MAX:
            moves = self.abandon_missing()
        if self.genesis not in (b"", self.room) and any(header.id == self.room for header in headers):
            return moves + self._judge_again()  # the genesis that names the room replaces any other
        return moves + self._update_states(self._verdicts.extend())

    def replace(self, headers: Collection[EntryHeader], unverified: Collection[bytes] = ()) -> Moves:
        """Put these in place of what is held under their ids. One that corrects it is always a move."""
        corrected = []
        verified = []
        for header in headers:
            held = self.graph[header.id]
            if self.is_corrected_by(header):
                if not self.is_verified(held):
                    self._drop_unverified(held)
                self._index(header, is_verified=header.id not in unverified)
                self.states.pop(header.id, None)
                self.corrections.append(header.id)
                corrected.append(header)
                continue
            self.graph.update(header)
            if not self.is_verified(held) and header.id not in unverified:
                verified.append(header.id)
        moves = self.verify(verified) if verified else []
        if corrected:
            moves += self._place_again(corrected)
        return moves

    def verify(self, ids: Collection[bytes]) -> Moves:
        """Mark entries whose signatures have been found good after all."""
        headers = [self.graph[id] for id in ids]
        for header in headers:
            self._drop_unverified(header)
            if header.kind == REVOKE:
                self._revokes[self._allowance(header)] += 1
        if any(header.affects_membership for header in headers):
            return self._judge_again()
        return self._update_states(sorted(self.graph.places[id] for id in ids if id in self.graph.places))

    def abandon_missing(self) -> Moves:
        """Stop waiting for missing parents. If one comes later, everything is placed again."""
        had_gaps = bool(self.graph.abandoned)  # only the first can make orphans of earlier entries
        self.graph.abandon_missing()
        if had_gaps:
            return self._update_states(self._verdicts.extend())
        return self._judge_again()

    def restore(
        self,
        headers: Collection[EntryHeader],
        unverified: Collection[bytes],
        states: dict[bytes, EntryState],
        corrections: list[bytes],
    ) -> None:
        """Fill a new history from storage. `states` has those of the entries that were placed."""
        self.add(headers, unverified)
        if any(id in states for id in self.graph.waiting):  # so its missing parents had been abandoned
            self.abandon_missing()
        self.states = states
        self.corrections = corrections

    def review(self) -> Moves:
        """Find the entries whose restored state is not what the rules now give."""
        return self._update_states(range(len(self.graph.placed)))

    def check_allowance(self, kind: str, author: bytes, target: bytes) -> None:
        """Raise `TooLarge` if one more such change of membership would count for nothing."""
        self._verdicts.changes.check_allowance(kind, author, target)

    def removals_among(self, verified: Iterable[EntryHeader]) -> set[bytes]:
        """Find the removals that even a full room takes: their authors have the right, and allowance left."""
        found = set()
        spent: Counter[ChangeAllowance] = Counter()
        for header in verified:
            if header.kind == REVOKE and self.membership.permits(REVOKE, header.author, header.detail):
                allowance = self._allowance(header)
                if self._revokes[allowance] + spent[allowance] < allowance.limit:
                    spent[allowance] += 1
                    found.add(header.id)
        return found

    def with_latest_changes(self, parents: Iterable[bytes]) -> tuple[bytes, ...]:
        """Add the latest changes to a removal's parents, so that a full replica can still judge it."""
        latest = self._verdicts.changes.latest(NAMED_CHANGES_MAX)
        return tuple(dict.fromkeys([*latest, *parents]))[:PARENTS_MAX]

    def tips_for(self, peer: bytes) -> list[bytes]:
        """List the entries that a peer may have, with their ancestors. A removed one may have its removal."""
        role = self.membership.role(peer)
        if role in READERS:
            return list(self.graph.heads)
        if role is not Role.REVOKED:
            return []
        return [
            removal.entry.id
            for removal in self.membership.removals.get(peer, ())
            if self._verdicts.changes.state_after(removal.seen).role(peer) in READERS
        ]

    def admits(self, peer: bytes) -> bool:
        """Whether a sync stream that a peer has opened is answered."""
        return bool(self.tips_for(peer)) or peer == self.creator

    def parents_for(self, author: bytes, kind: str, reply_to: bytes) -> tuple[bytes, ...]:
        """Choose a new entry's parents: the heads or, of many, the oldest and all that it must follow."""
        parents = list(self.graph.heads)
        if len(parents) > MERGED_MAX:
            needed = self._verdicts.essential_parents(author)
            if reply_to in self.graph.places:
                needed.append(reply_to)
            heads_max = PARENTS_MAX if kind in MEMBERSHIP else MERGED_MAX
            parents = needed + parents[:heads_max]
        return tuple(dict.fromkeys(parents + self._parents_across_gaps(kind, reply_to)))[:PARENTS_MAX]

    def _parents_across_gaps(self, kind: str, reply_to: bytes) -> list[bytes]:
        """List ancestors to name outright, for members to which an erased entry is a gap.

        With the newest changes of membership among its parents, an entry is judged alike across any gap.
        """
        changes = self._verdicts.changes
        places = self.graph.places
        ancestors = [change.entry.id for change in changes.newest[-MERGED_MAX:]]
        if kind == RETRACT and reply_to in places:  # whose parents would otherwise stay heads there
            ancestors += self.graph[reply_to].parents
        if kind == INVITE and self._retractions:  # other writers' changes may lie beyond a gap
            ancestors += [self.genesis, *changes.latest(NAMED_CHANGES_MAX)]
        return [id for id in ancestors if id in places]

    def _retracts(self, retraction: EntryHeader, entry: EntryHeader) -> bool:
        # Its author need not be a member still, or replicas would differ over one that raced a removal.
        is_placed = retraction.id in self.graph.places
        return retraction.author == entry.author and is_placed and self.is_verified(retraction)

    def _is_erasable(self, entry: EntryHeader) -> bool:
        return not (entry.kind or entry.retracts or self.is_erased(entry.id))

    def _rank(self, witness: bytes) -> int:
        return _WITNESS_RANKS.get(self.membership.role(witness), 0)

    def _index(self, header: EntryHeader, *, is_verified: bool) -> None:
        if not is_verified:
            self.unverified.setdefault(header.author, {})[header.id] = None
        elif header.kind == REVOKE:
            self._revokes[self._allowance(header)] += 1
        if header.retracts:
            self._retractions.setdefault(header.retracts, []).append(header.id)
        if header.witness not in (b"", self._me):
            self.hearsay.append(header.id)

    def _drop_unverified(self, header: EntryHeader) -> None:
        del self.unverified[header.author][header.id]
        if not self.unverified[header.author]:
            del self.unverified[header.author]

    def _allowance(self, revoke: EntryHeader) -> ChangeAllowance:
        return self._verdicts.changes.allowance(REVOKE, revoke.author, revoke.detail)

    def _place_again(self, headers: Collection[EntryHeader]) -> Moves:
        """Build a new graph of all that is held and of these, which may replace others."""
        by_id = {header.id: header for header in [*self.graph.placed, *self.graph.waiting.values(), *headers]}
        self.graph = EntryGraph()
        self.graph.add(by_id.values())
        self.graph.abandon_missing()
        return self._judge_again()

    def _judge_again(self) -> Moves:
        self._verdicts = _Verdicts(self)
        return self._update_states(self._verdicts.extend())

    def _update_states(self, places: Iterable[int]) -> Moves:
        moves = []
        for place in places:
            header = self.graph.placed[place]
            state = self._verdicts.state(place)
            if self.states.get(header.id) is not state:
                self.states[header.id] = state
                moves.append((header, state))
        return moves


class _Verdicts:
    """What follows from the placed entries, worked out place by place.

    It can only be extended. When the past changes, `History` makes a new one.
    """

    def __init__(self, history: History) -> None:
        self.changes = MembershipLog(history.creator)
        self.membership = self.changes.state_after(0)
        self._history = history
        self._seen: list[int] = []  # by place: the changes among its ancestors, and itself if it is one
        self._allowed = bytearray()  # by place: whether those changes alone let its author write it
        self._places_by_author: dict[bytes, list[int]] = {}
        self._heads: set[bytes] = set()  # of the entries judged so far
        # For each removal, its target's earlier entries that it does not follow.
        self._unseen: dict[MembershipChange, set[bytes]] = {}
        self._removal_places: list[int] = []

    def extend(self) -> Iterable[int]:
        """Judge what has been placed since the last call. Return the places whose state may have moved."""
        graph = self._history.graph
        start = len(self._seen)
        before = self.membership
        for header in graph.placed[start:]:
            self._judge(header, graph.places)
        after = self.membership = self.changes.state_after(self.changes.everything)
        affected: set[int] = set()
        if after is not before:
            affected.update(self._removal_places)
            for author, places in self._places_by_author.items():
                has_new_role = after.role(author) != before.role(author)
                if has_new_role or after.removals.get(author) != before.removals.get(author):
                    affected.update(places)
        earlier = sorted(place for place in affected if place < start)
        return [*earlier, *range(start, len(self._seen))]

    def state(self, place: int) -> EntryState:
        history = self._history
        header = history.graph.placed[place]
        seen = self._seen[place]
        if header.kind == KEYS:
            return EntryState.INTERNAL
        if not history.is_verified(header):
            return EntryState.UNVERIFIED
        role = self.membership.role(header.author)
        if not seen and history.graph.abandoned and role in WRITERS:
            return EntryState.ORPHANED
        if header.kind == REVOKE and self._allowed[place]:  # shown exactly while it is in force
            removals = self.membership.removals.get(header.detail, ())
            in_force = any(removal.entry is header for removal in removals)
            return EntryState.SHOWN if in_force else EntryState.NOT_ALLOWED
        if not self._allowed[place] or role in UNPROVEN:
            return EntryState.NOT_ALLOWED
        for removal in self.membership.removals.get(header.author, ()):  # an entry that races with one loses
            is_later = place > history.graph.places[removal.entry.id]
            if not seen & removal.bit and (is_later or header.id in self._unseen[removal]):
                return EntryState.NOT_ALLOWED
        return EntryState.SHOWN

    def essential_parents(self, author: bytes) -> list[bytes]:
        """List the author's last entry, and heads that between them follow every change."""
        graph = self._history.graph
        found = []
        seen = 0
        if places := self._places_by_author.get(author):
            found.append(graph.placed[places[-1]].id)
            seen = self._seen[places[-1]]
        for head in graph.heads:
            seen_by_head = self._seen[graph.places[head]]
            if seen_by_head & ~seen:
                found.append(head)
                seen |= seen_by_head
        return found

    def _judge(self, header: EntryHeader, places: Mapping[bytes, int]) -> None:
        seen = 0
        for parent in header.parents:
            if parent in places:
                seen_by_parent = self._seen[places[parent]]
                # Equal sets stay one object, which saves a large number for each entry.
                if not seen:
                    seen = seen_by_parent
                elif seen_by_parent != seen:
                    seen |= seen_by_parent
        if not header.affects_membership:
            is_allowed = bool(seen) and self.changes.state_after(seen).role(header.author) in WRITERS
        elif change := self._make_change(header, seen):
            is_allowed = True
            seen |= change.bit
            if header.kind == REVOKE:
                graph = self._history.graph
                unseen = graph.since(header.parents, self._heads)
                self._unseen[change] = {id for id in unseen if graph[id].author == header.detail}
                self._removal_places.append(len(self._seen))
        else:
            is_allowed = False
        self._places_by_author.setdefault(header.author, []).append(len(self._seen))
        self._seen.append(seen)
        self._allowed.append(is_allowed)
        self._heads.difference_update(header.parents)
        self._heads.add(header.id)

    def _make_change(self, header: EntryHeader, seen: int) -> MembershipChange | None:
        history = self._history
        if not history.is_verified(header):
            return None
        if header.kind == GENESIS:
            pinned = history.room if history.room in history.graph else history.genesis
            if header.author != history.creator or pinned not in (b"", header.id):
                return None
            history.genesis = header.id
        return self.changes.consider(header, seen)
