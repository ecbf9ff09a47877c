"""The shape of a room: which entries descend from which, and which still wait for their parents."""

from collections import Counter
from collections.abc import Collection, Iterable
from heapq import heapify, heappop, heappush

from a2al.core.rooms.entries import EntryHeader

_Ready = list[tuple[int, bytes]]  # a heap of the times and ids of entries that can be placed


class EntryGraph:
    """The headers of one replica's entries, linked by their parents.

    An entry is *placed* once all its parents are, and is `waiting` until then. `placed` has parents before
    children, and each batch in canonical order. A *place* is an index in it. The `heads` are the placed
    entries that have no placed child.

    `missing` ids are named by entries that wait. `abandoned` ones are missing too, and no longer waited for:
    each is a *gap*.
    """

    def __init__(self) -> None:
        self.placed: list[EntryHeader] = []
        self.places: dict[bytes, int] = {}
        self.waiting: dict[bytes, EntryHeader] = {}
        # These three are sets that keep their order, oldest first.
        self.heads: dict[bytes, None] = {}
        self.missing: dict[bytes, None] = {}
        self.abandoned: dict[bytes, None] = {}
        self._children: dict[bytes, list[bytes]] = {}  # of the entries that are not placed
        self._unplaced_parents: dict[bytes, int] = {}  # how many each waiting entry has

    def __len__(self) -> int:
        return len(self.placed) + len(self.waiting)

    def __contains__(self, id: bytes) -> bool:
        return id in self.places or id in self.waiting

    def __getitem__(self, id: bytes) -> EntryHeader:
        return self.waiting.get(id) or self.placed[self.places[id]]

    def extent_with(self, headers: Iterable[EntryHeader]) -> int:
        """Count the entries that would be known of with these: those held, and those named as parents."""
        named = {id for header in headers for id in (header.id, *header.parents)}
        new = [id for id in named if not (id in self or id in self.missing or id in self.abandoned)]
        return len(self) + len(self.missing) + len(self.abandoned) + len(new)

    def add(self, headers: Iterable[EntryHeader]) -> None:
        """Add new entries, and place all that can be. None may be abandoned: its children are placed."""
        ready: _Ready = []
        for header in headers:
            id = header.id
            self.waiting[id] = header
            self.missing.pop(id, None)
            lacking = {p: None for p in header.parents if p not in self.places and p not in self.abandoned}
            for parent in lacking:
                self._children.setdefault(parent, []).append(id)
                if parent not in self.waiting:
                    self.missing[parent] = None
            if lacking:
                self._unplaced_parents[id] = len(lacking)
            else:
                heappush(ready, (header.ts, id))
        self._place(ready)

    def update(self, header: EntryHeader) -> None:
        """Put a header in place of one that it agrees with."""
        if header.id in self.waiting:
            self.waiting[header.id] = header
        else:
            self.placed[self.places[header.id]] = header

    def abandon_missing(self) -> None:
        """Stop waiting for what is missing, and place the entries that waited for it."""
        ready: _Ready = []
        for id in self.missing:
            self._release_children(id, ready)
        self.abandoned |= self.missing
        self.missing = {}
        self._place(ready)

    def since(
        self, held: Iterable[bytes], tips: Iterable[bytes], lacked: Collection[bytes] = ()
    ) -> list[bytes]:
        """List the tips and their ancestors, parents first, less what is held and its ancestors.

        This is what a peer lacks, given what it holds. Being held does not pass through an id that is
        `lacked`. Ids that are not placed are ignored.
        """
        places = self.places
        is_held = {places[id]: False for id in tips if id in places}
        is_held |= {places[id]: True for id in held if id in places and id not in lacked}
        # Walking from the latest place back visits children before parents, so each entry's `is_held` is
        # final when it is reached. The walk stops once all that is left is held.
        latest = [-place for place in is_held]
        heapify(latest)
        found = []
        to_find = list(is_held.values()).count(False)
        while to_find:
            place = -heappop(latest)
            header = self.placed[place]
            if not is_held[place]:
                found.append(header.id)
                to_find -= 1
            for parent in header.parents:
                parent_place = places.get(parent)
                if parent_place is None:
                    continue
                inherits = is_held[place] and parent not in lacked
                if parent_place not in is_held:
                    is_held[parent_place] = inherits
                    heappush(latest, -parent_place)
                    if not inherits:
                        to_find += 1
                elif inherits and not is_held[parent_place]:
                    is_held[parent_place] = True
                    to_find -= 1
        return found[::-1]

    def includes(self, tips: Iterable[bytes], id: bytes) -> bool:
        """Whether a placed entry is one of the tips, or an ancestor of one."""
        place = self.places[id]
        seen = {self.places[tip] for tip in tips if self.places.get(tip, -1) >= place}
        unvisited = list(seen)
        while unvisited and place not in seen:
            for parent in self.placed[unvisited.pop()].parents:
                parent_place = self.places.get(parent, -1)
                if parent_place >= place and parent_place not in seen:
                    seen.add(parent_place)
                    unvisited.append(parent_place)
        return place in seen

    def frontier(self, ids: Iterable[bytes]) -> set[bytes]:
        """Keep those of the ids that are placed, less their parents."""
        known = {id for id in ids if id in self.places}
        return known - {parent for id in known for parent in self[id].parents}

    def landmarks(self) -> list[bytes]:
        """List entries ever further back, by which a peer that lacks our heads sees roughly what we have."""
        return [self.placed[-(2**power)].id for power in range(len(self.placed).bit_length())]

    def _place(self, ready: _Ready) -> None:
        self._place_ready(ready)
        if self.waiting and not self.missing:  # so they can only be waiting for each other
            self._place_ready(self._break_cycles())

    def _break_cycles(self) -> _Ready:
        """Take their waiting parents from the tombstones that are ancestors of a cycle, or in one.

        An entry's id is a hash over its parents, so each cycle has a tombstone whose parents are false.
        """
        children = Counter(parent for header in self.waiting.values() for parent in set(header.parents))
        remaining = dict(self.waiting)
        childless = [id for id in remaining if not children[id]]
        while childless:
            header = remaining.pop(childless.pop())
            for parent in set(header.parents):
                children[parent] -= 1
                if not children[parent] and parent in remaining:
                    childless.append(parent)
        cut = {id for id, header in remaining.items() if header.witness}
        for parent, waiting in self._children.items():
            self._children[parent] = [child for child in waiting if child not in cut]
        for id in cut:
            parents = tuple(parent for parent in remaining[id].parents if parent not in remaining)
            self.waiting[id] = remaining[id]._replace(parents=parents)
            del self._unplaced_parents[id]
        return sorted((remaining[id].ts, id) for id in cut)

    def _place_ready(self, ready: _Ready) -> None:
        while ready:
            _, id = heappop(ready)
            header = self.waiting.pop(id)
            for parent in header.parents:
                self.heads.pop(parent, None)
            self.heads[id] = None
            self.places[id] = len(self.placed)
            self.placed.append(header)
            self._release_children(id, ready)

    def _release_children(self, parent: bytes, ready: _Ready) -> None:
        for child in self._children.pop(parent, ()):
            self._unplaced_parents[child] -= 1
            if not self._unplaced_parents[child]:
                del self._unplaced_parents[child]
                heappush(ready, (self.waiting[child].ts, child))


def canonical_order(headers: Iterable[EntryHeader]) -> list[bytes]:
    """Sort entries into the one order that all members agree on, and return their ids.

    Each is the one with the least time and id among those whose parents all come before it.
    """
    graph = EntryGraph()
    headers = list(headers)
    ids = {header.id for header in headers}
    graph.abandoned = {parent: None for header in headers for parent in header.parents if parent not in ids}
    graph.add(headers)
    return list(graph.places)
