"""The shape of a room: which entries descend from which, and which still wait for their parents."""

from collections import Counter
from collections.abc import Collection, Iterable
from heapq import heapify, heappop, heappush

from a2al.core.rooms.entries import EntryHeader

_Ready = list[tuple[int, bytes]]  # a heap of times and ids


class Graph:
    """`placed` has parents before children, and each batch in canonical order. A place is an index in it.

    `missing` ids are named by entries that wait. `forsaken` ones are missing too, and no longer waited for.
    """

    def __init__(self) -> None:
        self.placed: list[EntryHeader] = []
        self.places: dict[bytes, int] = {}
        self.heads: dict[bytes, None] = {}  # oldest first
        self.waiting: dict[bytes, EntryHeader] = {}
        self.missing: dict[bytes, None] = {}
        self.forsaken: dict[bytes, None] = {}
        self._children: dict[bytes, list[bytes]] = {}  # of the entries that are not placed
        self._lacks: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self.placed) + len(self.waiting)

    def __contains__(self, id: bytes) -> bool:
        return id in self.places or id in self.waiting

    def __getitem__(self, id: bytes) -> EntryHeader:
        return self.waiting.get(id) or self.placed[self.places[id]]

    def extent_with(self, outlines: Iterable[EntryHeader]) -> int:
        """How many entries would be known of: those held, and those that are only named as parents."""
        named = {id for outline in outlines for id in (outline.id, *outline.parents)}
        new = sum(not (id in self or id in self.missing or id in self.forsaken) for id in named)
        return len(self) + len(self.missing) + len(self.forsaken) + new

    def add(self, outlines: Iterable[EntryHeader]) -> None:
        """None may be held already, or forsaken: its children would come before it."""
        ready: _Ready = []
        for outline in outlines:
            self.waiting[id := outline.id] = outline
            self.missing.pop(id, None)
            lacking = {p: None for p in outline.parents if p not in self.places and p not in self.forsaken}
            for parent in lacking:
                self._children.setdefault(parent, []).append(id)
                if parent not in self.waiting:
                    self.missing[parent] = None
            if lacking:
                self._lacks[id] = len(lacking)
            else:
                heappush(ready, (outline.ts, id))
        self._place(ready)

    def update(self, outline: EntryHeader) -> None:
        """Put it in place of one that it agrees with."""
        if outline.id in self.waiting:
            self.waiting[outline.id] = outline
        else:
            self.placed[self.places[outline.id]] = outline

    def forsake(self) -> None:
        """Stop waiting for what is missing."""
        ready: _Ready = []
        for id in self.missing:
            self._release(id, ready)
        self.forsaken |= self.missing
        self.missing = {}
        self._place(ready)

    def since(
        self, held: Iterable[bytes], tips: Iterable[bytes], lacked: Collection[bytes] = ()
    ) -> list[bytes]:
        """The tips and their ancestors, parents first, less what is held and its ancestors.

        Being held does not pass through an id that is `lacked`. Ids that are not placed are ignored.
        """
        places = self.places
        is_held = {places[id]: False for id in tips if id in places}
        is_held |= {places[id]: True for id in held if id in places and id not in lacked}
        heapify(latest := [-place for place in is_held])
        found, to_find = [], len(is_held) - sum(is_held.values())
        while to_find:
            outline = self.placed[place := -heappop(latest)]
            if not is_held[place]:
                found.append(outline.id)
                to_find -= 1
            for parent in outline.parents:
                if (above := places.get(parent)) is None:
                    continue
                inherits = is_held[place] and parent not in lacked
                if above not in is_held:
                    is_held[above] = inherits
                    heappush(latest, -above)
                    to_find += not inherits
                elif inherits and not is_held[above]:
                    is_held[above] = True
                    to_find -= 1
        return found[::-1]

    def frontier(self, ids: Iterable[bytes]) -> set[bytes]:
        """Those that are placed, less their parents."""
        known = {id for id in ids if id in self.places}
        return known.difference(*(self[id].parents for id in known))

    def landmarks(self) -> list[bytes]:
        """Entries ever further back, by which a peer that lacks our heads can tell roughly what we have."""
        return [self.placed[-(2**power)].id for power in range(len(self.placed).bit_length())]

    def _place(self, ready: _Ready) -> None:
        self._place_ready(ready)
        if self.waiting and not self.missing:
            self._place_ready(self._break_cycles())

    def _break_cycles(self) -> _Ready:
        """Take their waiting parents from the tombstones that are ancestors of a cycle, or in one.

        An entry's id is a hash over its parents, so each cycle has a tombstone whose parents are false.
        """
        children = Counter(parent for one in self.waiting.values() for parent in set(one.parents))
        remaining = dict(self.waiting)
        childless = [id for id in remaining if not children[id]]
        while childless:
            for parent in set(remaining.pop(childless.pop()).parents):
                children[parent] -= 1
                if not children[parent] and parent in remaining:
                    childless.append(parent)
        cut = {id for id, outline in remaining.items() if outline.witness}
        for parent, waiting in self._children.items():
            self._children[parent] = [child for child in waiting if child not in cut]
        for id in cut:
            parents = tuple(parent for parent in remaining[id].parents if parent not in remaining)
            self.waiting[id] = remaining[id]._replace(parents=parents)
            del self._lacks[id]
        return sorted((remaining[id].ts, id) for id in cut)

    def _place_ready(self, ready: _Ready) -> None:
        while ready:
            outline = self.waiting.pop(id := heappop(ready)[1])
            for parent in outline.parents:
                self.heads.pop(parent, None)
            self.heads[id], self.places[id] = None, len(self.placed)
            self.placed.append(outline)
            self._release(id, ready)

    def _release(self, parent: bytes, ready: _Ready) -> None:
        for child in self._children.pop(parent, ()):
            self._lacks[child] -= 1
            if not self._lacks[child]:
                del self._lacks[child]
                heappush(ready, (self.waiting[child].ts, child))


def canonical_order(outlines: Iterable[EntryHeader]) -> list[bytes]:
    """Each time, the entry with the least time and id among those whose parents have all been given."""
    graph = Graph()
    outlines = list(outlines)
    ids = {outline.id for outline in outlines}
    graph.forsaken = {parent: None for outline in outlines for parent in outline.parents if parent not in ids}
    graph.add(outlines)
    return list(graph.places)
