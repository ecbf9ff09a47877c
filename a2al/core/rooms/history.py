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
from a2al.core.rooms.graph import Graph
from a2al.core.rooms.membership import READERS, UNPROVEN, WRITERS, Change, Membership, MembershipState, Role

ENTRIES_MAX = 1_000_000  # with the missing ones
BYTES_MAX = 2**30
WAITING_MAX = 200_000  # entries; a catch-up from a2ald comes newest first
MISSING_MAX = 10_000  # ids
MERGED_MAX = 16  # heads that an ordinary entry names, or each would grow with the number of writers
ANCHORS_MAX = 64


class State(IntEnum):
    WAITING = 0  # for its parents
    SHOWN = 1
    UNVERIFIED = 2
    ADRIFT = 3  # beyond a gap, so nothing shows that it is of this room
    UNENTITLED = 4
    PLUMBING = 5


READABLE = (State.SHOWN, State.UNVERIFIED, State.ADRIFT)
Moves = list[tuple[EntryHeader, State]]
_WITNESS_RANKS = {Role.CREATOR: 2, Role.ADMIN: 1}


class History:
    """Each call that changes it returns the entries whose state has moved, parents first.

    a2ald's room id says nothing of its history, so there the first verified `genesis` is kept for good.

    A tombstone is hearsay unless its witness is `me`. Hearsay gives way to the entry itself, and to a
    tombstone whose witness ranks higher. What we have seen for ourselves never gives way.
    """

    def __init__(self, room: bytes, creator: bytes, genesis: bytes = b"", me: bytes = b"") -> None:
        self.room = room
        self.creator = creator
        self.genesis = genesis
        self.graph = Graph()
        self.unverified: dict[bytes, dict[bytes, None]] = {}  # ids, by author
        self.states: dict[bytes, State] = {}
        self.hearsay: list[bytes] = []  # ids, as they came; it only grows, so ask `is_hearsay` too
        self.corrections: list[bytes] = []  # ids whose tombstones have proved false
        self._me = me
        self._retractions: dict[bytes, list[bytes]] = {}  # the ids of all that name an entry, by its id
        self._revokes: Counter[tuple[bytes, str]] = Counter()  # verified ones, in force or not, by account
        self._verdicts = _Verdicts(self)

    @property
    def standing(self) -> MembershipState:
        return self._verdicts.standing

    @property
    def title(self) -> str:
        return self.graph[self.genesis].detail.decode(errors="ignore") if self.genesis in self.graph else ""

    def is_verified(self, outline: EntryHeader) -> bool:
        return outline.id not in self.unverified.get(outline.author, ())

    def is_hearsay(self, id: bytes) -> bool:
        return id in self.graph and self.graph[id].witness not in (b"", self._me)

    def is_erased(self, id: bytes) -> bool:
        return id in self.graph and bool(self.graph[id].witness)

    def was_invited(self, aid: bytes) -> bool:
        return aid in self._verdicts.membership.invited

    def retractions_of(self, entry: EntryHeader) -> list[EntryHeader]:
        """Those that count: they are placed and verified, and by its author."""
        named = (self.graph[id] for id in self._retractions.get(entry.id, ()))
        return [one for one in named if self._retracts(one, entry)]

    def due_for_erasure(
        self, changed: Iterable[EntryHeader] | None = None
    ) -> list[tuple[EntryHeader, EntryHeader]]:
        """Whole entries, each with a retraction of it: those where either has `changed`, or else all."""
        graph, pairs = self.graph, list[tuple[EntryHeader, EntryHeader]]()
        if changed is None:
            changed = [graph[id] for id in self._retractions if id in graph]
        for outline in changed if self._retractions else ():
            if not outline.retracts:
                pairs += [(outline, retraction) for retraction in self.retractions_of(outline)]
            elif outline.retracts in graph and self._retracts(outline, graph[outline.retracts]):
                pairs.append((graph[outline.retracts], outline))
        return [(one, by) for one, by in pairs if not (one.kind or one.retracts or self.is_erased(one.id))]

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

    def add(self, outlines: Collection[EntryHeader], unverified: Collection[bytes] = ()) -> Moves:
        for outline in outlines:
            self._note(outline, is_verified=outline.id not in unverified)
        if any(outline.id in self.graph.forsaken for outline in outlines):
            return self._place_afresh(outlines)
        self.graph.add(outlines)
        is_too_much = len(self.graph.waiting) > WAITING_MAX or len(self.graph.missing) > MISSING_MAX
        moves = self.forsake() if is_too_much else []
        if self.genesis not in (b"", self.room) and any(outline.id == self.room for outline in outlines):
            return moves + self._judge_afresh()
        return moves + self._move(self._verdicts.extend())

    def replace(self, outlines: Collection[EntryHeader], unverified: Collection[bytes] = ()) -> Moves:
        """These take the place of what is held under their ids. One that corrects it always moves."""
        corrected, verified = [], []
        for outline in outlines:
            held = self.graph[outline.id]
            if self.is_corrected_by(outline):
                if not self.is_verified(held):
                    self._forget_doubt(held)
                self._note(outline, is_verified=outline.id not in unverified)
                self.states.pop(outline.id, None)
                self.corrections.append(outline.id)
                corrected.append(outline)
                continue
            self.graph.update(outline)
            if not self.is_verified(held) and outline.id not in unverified:
                verified.append(outline.id)
        moves = self.verify(verified) if verified else []
        return moves + self._place_afresh(corrected) if corrected else moves

    def is_upset_by(self, copy: EntryHeader, *, is_verified: bool) -> bool:
        """Whether this copy of an entry would have the whole room judged again."""
        if copy.id not in self.graph:
            return copy.id in self.graph.forsaken
        is_better = self.is_improved_by(copy, is_verified=is_verified)
        return is_better and (self.is_corrected_by(copy) or copy.kind not in ("", KEYS))

    def verify(self, ids: Collection[bytes]) -> Moves:
        """These entries' signatures have been found good after all."""
        outlines = [self.graph[id] for id in ids]
        for outline in outlines:
            self._forget_doubt(outline)
            if outline.kind == REVOKE:
                self._revokes[self._allowance(outline)[0]] += 1
        if any(outline.kind not in ("", KEYS) for outline in outlines):
            return self._judge_afresh()
        return self._move(sorted(self.graph.places[id] for id in ids if id in self.graph.places))

    def forsake(self) -> Moves:
        """Stop waiting for missing parents. If one comes later, everything is placed again."""
        had_gaps = bool(self.graph.forsaken)  # only the first can set earlier entries adrift
        self.graph.forsake()
        return self._move(self._verdicts.extend()) if had_gaps else self._judge_afresh()

    def review(self) -> Moves:
        """For when `states` have been read from disk."""
        return self._move(range(len(self.graph.placed)))

    def check_allowance(self, kind: str, author: bytes, target: bytes) -> None:
        self._verdicts.membership.check_allowance(kind, author, target)

    def removals_among(self, verified: Iterable[EntryHeader]) -> set[bytes]:
        """Those that even a full room takes: their authors have the right, and some allowance left."""
        found, spent = set[bytes](), Counter[tuple[bytes, str]]()
        for outline in verified:
            if outline.kind == REVOKE and self.standing.permits(REVOKE, outline.author, outline.detail):
                account, limit = self._allowance(outline)
                if self._revokes[account] + spent[account] < limit:
                    spent[account] += 1
                    found.add(outline.id)
        return found

    def anchored(self, parents: Iterable[bytes]) -> tuple[bytes, ...]:
        """With the latest changes, by which a replica that has no room for the rest can judge a removal."""
        return tuple(dict.fromkeys([*self._verdicts.membership.latest(ANCHORS_MAX), *parents]))[:PARENTS_MAX]

    def tips_for(self, peer: bytes) -> list[bytes]:
        """The entries that a peer may have, with their ancestors. A removed one may learn of its removal."""
        if (role := self.standing.role(peer)) in READERS:
            return list(self.graph.heads)
        removals = self.standing.removals.get(peer, ()) if role is Role.REVOKED else ()
        before = self._verdicts.membership.standing
        return [change.entry.id for change in removals if before(change.seen).role(peer) in READERS]

    def parents_for(self, author: bytes, kind: str, reply_to: bytes) -> tuple[bytes, ...]:
        """The heads or, of many, the oldest, with whatever else a new entry must be seen to follow."""
        parents = list(self.graph.heads)
        if len(parents) > MERGED_MAX:
            needed = [*self._verdicts.essential(author), *[reply_to] * (reply_to in self.graph.places)]
            parents = [*needed, *parents[: PARENTS_MAX if kind in MEMBERSHIP else MERGED_MAX]]
        return tuple(dict.fromkeys([*parents, *self._bridges(kind, reply_to)]))[:PARENTS_MAX]

    def _bridges(self, kind: str, reply_to: bytes) -> list[bytes]:
        """Ancestors that are named outright, for members to which an erased entry is a gap.

        With the newest changes of membership among its parents, an entry is judged alike across any gap.
        """
        membership, places = self._verdicts.membership, self.graph.places
        bridges = [change.entry.id for change in membership.newest[-MERGED_MAX:]]
        if kind == RETRACT and reply_to in places:  # whose parents would otherwise stay heads there
            bridges += self.graph[reply_to].parents
        if kind == INVITE and self._retractions:  # other writers' changes may lie beyond a gap
            bridges += [self.genesis, *membership.latest(ANCHORS_MAX)]
        return [id for id in bridges if id in places]

    def _retracts(self, retraction: EntryHeader, entry: EntryHeader) -> bool:
        """Its author need not be a member still, or replicas would differ over one that raced a removal."""
        is_placed = retraction.id in self.graph.places
        return retraction.author == entry.author and is_placed and self.is_verified(retraction)

    def _rank(self, witness: bytes) -> int:
        return _WITNESS_RANKS.get(self.standing.role(witness), 0)

    def _note(self, outline: EntryHeader, *, is_verified: bool) -> None:
        if not is_verified:
            self.unverified.setdefault(outline.author, {})[outline.id] = None
        elif outline.kind == REVOKE:
            self._revokes[self._allowance(outline)[0]] += 1
        if outline.retracts:
            self._retractions.setdefault(outline.retracts, []).append(outline.id)
        if outline.witness not in (b"", self._me):
            self.hearsay.append(outline.id)

    def _forget_doubt(self, outline: EntryHeader) -> None:
        del self.unverified[outline.author][outline.id]
        if not self.unverified[outline.author]:
            del self.unverified[outline.author]

    def _place_afresh(self, outlines: Collection[EntryHeader]) -> Moves:
        """With these, which may replace others."""
        old, self.graph = self.graph, Graph()
        self.graph.add({one.id: one for one in [*old.placed, *old.waiting.values(), *outlines]}.values())
        self.graph.forsake()
        return self._judge_afresh()

    def _allowance(self, revoke: EntryHeader) -> tuple[tuple[bytes, str], int]:
        return self._verdicts.membership.allowance(REVOKE, revoke.author, revoke.detail)

    def _judge_afresh(self) -> Moves:
        self._verdicts = _Verdicts(self)
        return self._move(self._verdicts.extend())

    def _move(self, places: Iterable[int]) -> Moves:
        moves = []
        for place in places:
            outline, state = self.graph.placed[place], self._verdicts.state(place)
            if self.states.get(outline.id) is not state:
                self.states[outline.id] = state
                moves.append((outline, state))
        return moves


class _Verdicts:
    """What follows from the placed entries, worked out place by place."""

    def __init__(self, history: History) -> None:
        self.membership = Membership(history.creator)
        self.standing = self.membership.standing(0)
        self._history = history
        self._seen: list[int] = []  # the changes among each entry's ancestors, and itself if it is one
        self._entitled = bytearray()  # by those changes alone
        self._written: dict[bytes, list[int]] = {}
        self._tips: set[bytes] = set()
        self._unseen: dict[Change, set[bytes]] = {}  # its target's earlier entries that each does not follow
        self._removals: list[int] = []

    def extend(self) -> Iterable[int]:
        """Take in what has been placed. Return the places whose state may have moved."""
        graph, start, before = self._history.graph, len(self._seen), self.standing
        for outline in graph.placed[start:]:
            self._judge(outline, graph.places)
        now = self.standing = self.membership.standing(self.membership.everything)
        moved = [
            author
            for author in (self._written if now is not before else ())
            if (now.role(author), now.removals.get(author))
            != (before.role(author), before.removals.get(author))
        ]
        earlier = {place for author in moved for place in self._written[author] if place < start}
        earlier.update(place for place in (self._removals if now is not before else ()) if place < start)
        return [*sorted(earlier), *range(start, len(self._seen))]

    def state(self, place: int) -> State:
        history = self._history
        outline, seen = history.graph.placed[place], self._seen[place]
        if outline.kind == KEYS:
            return State.PLUMBING
        if not history.is_verified(outline):
            return State.UNVERIFIED
        role = self.standing.role(outline.author)
        if not seen and history.graph.forsaken and role in WRITERS:
            return State.ADRIFT
        if outline.kind == REVOKE and self._entitled[place]:  # shown exactly while it is in force
            in_force = any(one.entry is outline for one in self.standing.removals.get(outline.detail, ()))
            return State.SHOWN if in_force else State.UNENTITLED
        if not self._entitled[place] or role in UNPROVEN:
            return State.UNENTITLED
        for removal in self.standing.removals.get(outline.author, ()):
            is_later = place > history.graph.places[removal.entry.id]
            if not seen & removal.bit and (is_later or outline.id in self._unseen[removal]):
                return State.UNENTITLED
        return State.SHOWN

    def essential(self, author: bytes) -> list[bytes]:
        """The author's last entry, and heads that between them follow every change."""
        graph, last = self._history.graph, self._written.get(author, [])[-1:]
        found, seen = [graph.placed[place].id for place in last], sum(self._seen[place] for place in last)
        for head in graph.heads:
            if (more := self._seen[graph.places[head]]) & ~seen:
                found.append(head)
                seen |= more
        return found

    def _judge(self, outline: EntryHeader, places: Mapping[bytes, int]) -> None:
        seen = 0
        for parent in outline.parents:
            if parent in places and (more := self._seen[places[parent]]) != seen:
                seen = seen | more if seen else more  # equal sets stay one object
        if outline.kind in ("", KEYS):
            entitled = bool(seen) and self.membership.standing(seen).role(outline.author) in WRITERS
        elif (change := self._make_change(outline, seen)) is None:
            entitled = False
        else:
            entitled, seen = True, seen | change.bit
            if outline.kind == REVOKE:
                unseen = (graph := self._history.graph).since(outline.parents, self._tips)
                self._unseen[change] = {id for id in unseen if graph[id].author == outline.detail}
                self._removals.append(len(self._seen))
        self._written.setdefault(outline.author, []).append(len(self._seen))
        self._seen.append(seen)
        self._entitled.append(entitled)
        self._tips.difference_update(outline.parents)
        self._tips.add(outline.id)

    def _make_change(self, outline: EntryHeader, seen: int) -> Change | None:
        history = self._history
        if not history.is_verified(outline):
            return None
        if outline.kind == GENESIS:
            pinned = history.room if history.room in history.graph else history.genesis
            if outline.author != history.creator or pinned not in (b"", outline.id):
                return None
            history.genesis = outline.id
        return self.membership.consider(outline, seen)
