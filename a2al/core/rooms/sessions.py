"""One sync stream, as a machine: a single round with a2ald, or a lasting exchange between our nodes.

Feed it frames, and carry out what `handle_frame` returns before feeding the next. Whenever the stream
has room, carry out what `drain` returns.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from itertools import chain, islice

from attrs import Factory, define, frozen

from a2al.core.errors import Malformed, TooLarge
from a2al.core.rooms import frames
from a2al.core.rooms.authors import PAIRS_MAX, AuthorKey, Authors, Pair, read_pairs, write_pairs
from a2al.core.rooms.entries import KEYS
from a2al.core.rooms.frames import Have, Type
from a2al.core.rooms.history import History
from a2al.core.rooms.membership import READERS, Role
from a2al.core.rooms.tombstones import is_tombstone

BATCH_BYTES = 256 * 1024
BATCH_ENTRIES = 2048
GIVE_BYTES = frames.PAYLOAD_BYTES_MAX - 256 * 1024  # less what wraps each entry
GIVE_ENTRIES = 40_000
REPEATED_MAX = 200  # entries given again to an a2ald that wants what it has been given
UNANSWERED_MAX = 1024  # Caught ups; the next is held back until a Stored comes
SECOND_OPINIONS_MAX = 128  # of the unverified changes of membership, and as many of the other entries
HEARSAY_PER_ROUND = 100  # a2ald gives 200 entries at most, and a round may be for gaps too
CORRECTIONS_MAX = 128  # the latest, which a new stream is told of


@frozen
class Write:
    data: bytes
    fin: bool = False


@frozen
class Load:
    """Read the first of these entries, as many as fit, and pass them to `handle_loaded`."""

    ids: list[bytes]
    bytes_max: int


@frozen
class Take:
    """Commit these and all that came before. If `more_follow`, these need only be on their way to disk."""

    wires: list[bytes] = Factory(list)
    pairs: list[Pair] = Factory(list)
    more_follow: bool = False


@define
class PeerSyncState:
    """What earlier streams have shown of a peer. An a2ald has been given `given` and their ancestors.

    `compared` are our tombstones on hearsay whose copies at the peer have been seen.
    """

    count: int | None = None
    given: set[bytes] = Factory(set)
    compared: set[bytes] = Factory(set)
    was_kept_waiting: bool = False
    is_asked_for_gaps: bool = False
    was_no_help_at: int | None = None  # its count when it last had nothing for our gaps
    streams: int = 0


def opening(history: History, peer: bytes, known: PeerSyncState, *, dialled: bool, listens: bool) -> Have:
    """Our Have. Only a peer that we dialled sees it without being a member: it may be all that we know."""
    if dialled and known.is_asked_for_gaps:  # a2ald gives nothing that lies behind a head of ours
        return Have((), len(history.graph), (), listens)
    if history.standing.role(peer) is Role.REVOKED:
        return Have(tuple(history.tips_for(peer)), 0, ())
    return Have(tuple(history.graph.heads), len(history.graph), tuple(history.graph.landmarks()), listens)


def _gaps(history: History) -> list[bytes]:
    return list(islice(chain(history.graph.missing, history.graph.forsaken), frames.IDS_MAX // 2))


def _doubts(history: History, turn: int) -> list[bytes]:
    """Another replica may have the key that we lack, or a truly signed copy. Each turn has others."""
    changes, others = list[bytes](), list[bytes]()
    for id in chain.from_iterable(history.unverified.values()):
        (changes if history.graph[id].kind not in ("", KEYS) else others).append(id)
    starts = [(ids, turn * SECOND_OPINIONS_MAX % len(ids)) for ids in (changes, others) if ids]
    return [id for ids, start in starts for id in [*ids[start:], *ids[:start]][:SECOND_OPINIONS_MAX]]


def _uncompared(history: History, known: PeerSyncState, start: int = 0) -> list[bytes]:
    """Any member may have the entry itself, or a tombstone by a better witness."""
    return [id for id in history.hearsay[start:] if id not in known.compared and history.is_hearsay(id)]


def _without_tombstones(wires: list[bytes]) -> list[bytes]:
    return [wire for wire in wires if not is_tombstone(wire)]


class Session(ABC):
    """`confirmed` is how many of our placed entries the peer is known to have, or to have no right to.

    `is_level` once each side has what the other had at the start. `wants_more` asks for another stream.
    `listens` is whether the peer counts on us for news, if the stream shows that.
    """

    def __init__(self, history: History, peer: bytes, known: PeerSyncState, *, listens: bool | None) -> None:
        self.listens = listens
        self.confirmed = 0
        self.overflow: TooLarge | None = None
        self.is_level = self.is_over = self.wants_more = False
        self._history = history
        self._peer = peer
        self._known = known
        self._writes: deque[Write | Load] = deque()

    @abstractmethod
    def handle_frame(self, type: int, payload: bytes) -> Take | None: ...

    @abstractmethod
    def handle_loaded(self, wires: list[bytes]) -> None: ...

    def handle_taken(self, ids: Iterable[bytes]) -> None:  # noqa: B027, because a round has no use for it
        """The peer has sent these."""

    def handle_overflow(self, error: TooLarge) -> None:
        """The room is too full for what the peer has sent."""
        raise error

    def handle_end(self) -> None:
        self.is_over = True

    def drain(self) -> Write | Load | None:
        return self._writes.popleft() if self._writes else None

    @property
    def _is_revoked(self) -> bool:
        return self._history.standing.role(self._peer) is Role.REVOKED


class A2aldSession(Session):
    """Want or Done each way, and then Give each way."""

    def __init__(
        self, history: History, peer: bytes, known: PeerSyncState, ours: Have, theirs: Have, *, dialled: bool
    ) -> None:
        super().__init__(history, peer, known, listens=None if dialled else True)
        graph = history.graph
        if theirs.count < (known.count or 0):
            known.given.clear()  # it has begun again
        known.count = theirs.count
        self._ours, self._theirs, self._dialled = ours, theirs, dialled
        self._size, self._placed = len(graph), len(graph.placed)
        self._comparing = [] if ours.heads else _uncompared(history, known)[:HEARSAY_PER_ROUND]
        self._had_gaps = bool(graph.forsaken or self._comparing)
        self._unknown_heads = [id for id in theirs.heads if id not in graph]
        wanted = [] if self._is_revoked else [*self._comparing, *self._unknown_heads, *_gaps(history)]
        self._awaits_give = bool(wanted)
        self._asking = frames.write_want(wanted) if wanted else frames.frame(Type.DONE)
        self._giving: list[bytes] | None = None
        self._is_whole = True
        self._has_given = self._has_finished = False
        if not dialled:
            self._writes.append(Write(self._asking))

    def handle_frame(self, type: int, payload: bytes) -> Take | None:
        if self._giving is None and type in (Type.WANT, Type.DONE):
            self._giving = self._choose(frames.read_want(payload)) if type == Type.WANT else []
            # a2ald gives a stream's credit back only if our FIN comes with the last byte that it reads.
            if self._dialled and type == Type.DONE:
                self._writes.append(Write(self._asking, fin=True))
                self._has_given = True
            else:
                self._writes.append(Load(self._giving[:GIVE_ENTRIES], GIVE_BYTES))
            return None
        if self._giving is None or type != Type.GIVE:
            raise Malformed(f"a frame of type {type} came out of turn")
        awaited, self._awaits_give = self._awaits_give, False
        return Take(frames.read_entries(payload)) if awaited and not self._is_revoked else None

    def handle_loaded(self, wires: list[bytes]) -> None:
        assert self._giving is not None
        self._is_whole &= len(wires) == len(self._giving)
        self._giving = self._giving[: len(wires)]
        give = frames.write_entries(Type.GIVE, _without_tombstones(wires))
        self._writes.append(Write(self._asking + give, fin=True) if self._dialled else Write(give))
        self._has_given = True

    def handle_end(self) -> None:
        if not self._has_given or self._awaits_give:
            raise Malformed("the round was cut short")
        self._conclude()

    def drain(self) -> Write | Load | None:
        # The round is over only at the dialler's FIN, which says that it has stored what we gave.
        if self._has_given and not (self._dialled or self._writes or self._awaits_give or self._has_finished):
            self._has_finished = True
            return Write(b"", fin=True)
        return super().drain()

    def _choose(self, wanted: tuple[bytes, ...]) -> list[bytes]:
        graph, known, tips = self._history.graph, self._known, self._history.tips_for(self._peer)
        if self._unknown_heads and not known.given and not known.was_kept_waiting:
            known.was_kept_waiting, self._is_whole = True, False
            return []  # until we have its heads, we cannot tell what it lacks
        if not tips or self._is_revoked:
            wanted = tuple(id for id in wanted if id in tips)
        lacking = graph.since(self._theirs.heads, wanted, lacked=set(wanted))
        fresh = set(graph.since(known.given, wanted))
        is_erased = self._history.is_erased  # a2ald goes on wanting those for good
        if any(id in graph.places and id not in fresh and not is_erased(id) for id in wanted):
            fresh.update(wanted, lacking[-REPEATED_MAX:])
        return [id for id in lacking if id in fresh and not is_erased(id)]

    def _conclude(self) -> None:
        graph, known, tips = self._history.graph, self._known, self._history.tips_for(self._peer)
        asked_for_gaps = self._had_gaps and not self._ours.heads
        if not self._is_whole:
            known.given = graph.frontier([*known.given, *(self._giving or ())])
        elif not asked_for_gaps:
            known.given = set(self._ours.heads if tips else ())
            lacks = graph.since([*known.given, *self._theirs.heads], tips)
            self.confirmed = self._placed if lacks else len(graph.placed)
        has_grown = len(graph) > self._size
        if asked_for_gaps and not has_grown:
            known.was_no_help_at = self._theirs.count
        known.compared.update(self._comparing)
        may_fill_gaps = bool(graph.forsaken) and known.was_no_help_at != self._theirs.count
        known.is_asked_for_gaps = may_fill_gaps or bool(_uncompared(self._history, known))
        more_to_take = known.is_asked_for_gaps or (has_grown and bool(graph.missing))
        self.wants_more = more_to_take or asked_for_gaps or not self._is_whole
        self.is_level, self.is_over = not self.wants_more, True


class LiveSession(Session):
    """Each side sends what the other lacks and then Caught up, and again whenever it has more.

    The other answers each Caught up with Stored, once it has committed all that came before.
    """

    def __init__(
        self, history: History, authors: Authors, peer: bytes, known: PeerSyncState, theirs: Have
    ) -> None:
        super().__init__(history, peer, known, listens=theirs.listens)
        known.count, known.is_asked_for_gaps = theirs.count, False
        self._authors = authors
        self._held = {*theirs.heads, *(theirs.landmarks or ())}
        self._queue: dict[bytes, None] = {}
        self._marks: deque[int] = deque()  # for each Caught up that is unanswered, what it will confirm
        self._mark: int | None = None  # for the one that follows the queue
        self._looked_at = -1
        self._keys_sent: set[AuthorKey] = set()
        self._takes_tombstones = theirs.takes_tombstones
        self._hearsay_asked = 0  # an index in the history's list, as is the next
        self._corrections_told = max(0, len(history.corrections) - CORRECTIONS_MAX)
        self._gaps_asked = set(gaps := _gaps(history))
        self._owed = 0
        self._is_caught_up = self._is_mid_burst = False
        known.streams += 1
        if wanted := [*gaps, *_doubts(history, known.streams)]:
            self._writes.append(Write(frames.write_want(wanted)))

    def handle_frame(self, type: int, payload: bytes) -> Take | None:
        graph = self._history.graph
        match type:
            case Type.KEYS if not self._is_revoked:
                return Take(pairs=read_pairs(payload))
            case Type.ENTRIES if not self._is_revoked:
                self._is_mid_burst = True
                return Take(frames.read_entries(payload), more_follow=True)
            case Type.WANT if self._history.tips_for(self._peer) and not self._is_revoked:
                self._offer(id for id in frames.read_want(payload) if id in graph)
            case Type.CAUGHT_UP:
                self._known.count = frames.read_count(payload) if payload else self._known.count
                self._owed, self._is_caught_up, self._is_mid_burst = self._owed + 1, True, False
                return Take()
            case Type.STORED if self._marks:
                self._known.count = frames.read_count(payload)
                self.confirmed = max(self.confirmed, self._marks.popleft())
        return None

    def handle_taken(self, ids: Iterable[bytes]) -> None:
        for id in ids:
            self._held.add(id)
            if self._history.is_hearsay(id):
                self._known.compared.add(id)

    def handle_overflow(self, error: TooLarge) -> None:
        """Both bursts go on to their ends, since either may have a removal. The peer's is not confirmed."""
        self.overflow, self.is_level = error, False

    def handle_loaded(self, wires: list[bytes]) -> None:
        ids, graph = list(islice(self._queue, len(wires))), self._history.graph
        for id in ids:
            del self._queue[id]
        known = (key for author in {graph[id].author: None for id in ids} for key in self._authors.of(author))
        self._keys_sent.update(
            keys := [key for key in known if key not in self._keys_sent and key.proves_itself]
        )
        chunks = (keys[start : start + PAIRS_MAX] for start in range(0, len(keys), PAIRS_MAX))
        data = b"".join(frames.frame(Type.KEYS, write_pairs(chunk)) for chunk in chunks)
        data += frames.write_entries(
            Type.ENTRIES, wires if self._takes_tombstones else _without_tombstones(wires)
        )
        self._writes.append(Write(data + self._end_burst()))

    def drain(self) -> Write | Load | None:
        self._ask_for_copies()
        if self._writes:
            return self._writes.popleft()
        if not self._queue:
            self._look_for_news()
            self._tell_corrections()
        if self._owed and not self.overflow:
            self._owed -= 1
            return Write(frames.write_count(Type.STORED, len(self._history.graph)))
        if self._queue:
            return Load(list(islice(self._queue, BATCH_ENTRIES)), BATCH_BYTES)
        if data := self._end_burst():
            return Write(data)
        if self.overflow:
            self.is_over |= not self._is_mid_burst
            return None
        is_still = self._is_caught_up and not self._marks and not self._is_mid_burst
        self.is_level |= is_still
        self.is_over |= is_still and self._is_revoked
        return None

    def _offer(self, ids: Iterable[bytes]) -> None:
        self._queue |= dict.fromkeys(ids)
        if self._queue:
            self._mark = self._mark or 0

    def _ask_for_copies(self) -> None:
        """Of what we have on hearsay, and of the entries that a false tombstone has kept from us."""
        history = self._history
        wanted = _uncompared(history, self._known, self._hearsay_asked)
        self._hearsay_asked = len(history.hearsay)
        if history.corrections:
            self._gaps_asked.update(gaps := [id for id in _gaps(history) if id not in self._gaps_asked])
            wanted += gaps
        for start in range(0, 0 if self._is_revoked else len(wanted), frames.IDS_MAX):
            self._writes.append(Write(frames.write_want(wanted[start : start + frames.IDS_MAX])))

    def _tell_corrections(self) -> None:
        """We may have passed the false tombstones on."""
        ids = self._history.corrections[self._corrections_told :]
        self._corrections_told += len(ids)
        if ids and self._history.standing.role(self._peer) in READERS:
            self._offer(ids)

    def _look_for_news(self) -> None:
        graph, is_first = self._history.graph, self._looked_at < 0
        if (size := len(graph.placed)) == self._looked_at:
            return
        self._looked_at, tips = size, self._history.tips_for(self._peer)
        self._queue = dict.fromkeys(graph.since(self._held, tips))
        self._held = set(tips) or graph.frontier(self._held)
        if self._queue or is_first or self._mark is not None:
            self._mark = size
        elif self._marks:
            self._marks[-1] = size
        else:
            self.confirmed = size

    def _end_burst(self) -> bytes:
        if self._queue or self._mark is None or len(self._marks) >= UNANSWERED_MAX:
            return b""
        self._marks.append(self._mark)
        self._mark = None
        return frames.write_count(Type.CAUGHT_UP, len(self._history.graph))
