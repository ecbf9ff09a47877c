"""One replica's entries, and what they come to: who is a member, and which entries are shown.

Both depend only on which entries are held and which of them are verified, never on their order of arrival.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from enum import IntEnum

from a2al.core.rooms.entries import GENESIS, KEYS, MEMBERSHIP, PARENTS_MAX, REVOKE, Outline
from a2al.core.rooms.graph import Graph
from a2al.core.rooms.membership import READERS, UNPROVEN, WRITERS, Change, Membership, Role, Standing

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
Moves = list[tuple[Outline, State]]


class History:
    """Each call that changes it returns the entries whose state has moved, parents first.

    a2ald's room id says nothing of its history, so there the first verified `genesis` is kept for good.
    """

    def __init__(self, room: bytes, creator: bytes, genesis: bytes = b"") -> None:
        self.room = room
        self.creator = creator
        self.genesis = genesis
        self.graph = Graph()
        self.unverified: dict[bytes, dict[bytes, None]] = {}  # ids, by author
        self.states: dict[bytes, State] = {}
        self._revokes: Counter[tuple[bytes, str]] = Counter()  # verified ones, in force or not, by account
        self._verdicts = _Verdicts(self)

    @property
    def standing(self) -> Standing:
        return self._verdicts.standing

    @property
    def title(self) -> str:
        return self.graph[self.genesis].detail.decode(errors="ignore") if self.genesis in self.graph else ""

    def is_verified(self, outline: Outline) -> bool:
        return outline.id not in self.unverified.get(outline.author, ())

    def add(self, outlines: Collection[Outline], unverified: Collection[bytes] = ()) -> Moves:
        for outline in outlines:
            if outline.id in unverified:
                self.unverified.setdefault(outline.author, {})[outline.id] = None
            elif outline.kind == REVOKE:
                self._revokes[self._allowance(outline)[0]] += 1
        if any(outline.id in self.graph.forsaken for outline in outlines):
            old, self.graph = self.graph, Graph()
            self.graph.add([*old.placed, *old.waiting.values(), *outlines])
            self.graph.forsake()
            return self._judge_afresh()
        self.graph.add(outlines)
        is_too_much = len(self.graph.waiting) > WAITING_MAX or len(self.graph.missing) > MISSING_MAX
        moves = self.forsake() if is_too_much else []
        if self.genesis not in (b"", self.room) and any(outline.id == self.room for outline in outlines):
            return moves + self._judge_afresh()
        return moves + self._move(self._verdicts.extend())

    def is_upset_by(self, id: bytes, *, is_verified: bool) -> bool:
        """Whether this copy of an entry would have the whole room judged again."""
        if id not in self.graph:
            return id in self.graph.forsaken
        return is_verified and not self.is_verified(self.graph[id]) and self.graph[id].kind not in ("", KEYS)

    def verify(self, ids: Collection[bytes]) -> Moves:
        """These entries' signatures have been found good after all."""
        outlines = [self.graph[id] for id in ids]
        for outline in outlines:
            del self.unverified[outline.author][outline.id]
            if not self.unverified[outline.author]:
                del self.unverified[outline.author]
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

    def removals_among(self, verified: Iterable[Outline]) -> set[bytes]:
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
        heads = list(self.graph.heads)
        if len(heads) <= MERGED_MAX:
            return tuple(heads)
        needed = [*self._verdicts.essential(author), *[reply_to] * (reply_to in self.graph.places)]
        count = PARENTS_MAX if kind in MEMBERSHIP else MERGED_MAX
        return tuple(dict.fromkeys([*needed, *heads[:count]]))[:PARENTS_MAX]

    def _allowance(self, revoke: Outline) -> tuple[tuple[bytes, str], int]:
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

    def _judge(self, outline: Outline, places: Mapping[bytes, int]) -> None:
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

    def _make_change(self, outline: Outline, seen: int) -> Change | None:
        history = self._history
        if not history.is_verified(outline):
            return None
        if outline.kind == GENESIS:
            pinned = history.room if history.room in history.graph else history.genesis
            if outline.author != history.creator or pinned not in (b"", outline.id):
                return None
            history.genesis = outline.id
        return self.membership.consider(outline, seen)
