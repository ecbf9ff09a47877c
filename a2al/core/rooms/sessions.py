"""One sync stream, as a machine: a single round with an a2ald, or a lasting exchange between our nodes.

Each side first sends `make_have`. The peer's Have shows which kind of node it is, and `open_session` makes
the machine for that kind.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable
from itertools import chain, islice
from typing import NamedTuple, final

from attrs import Factory, define, frozen

from a2al.core.errors import A2ALError, Malformed, TooLarge
from a2al.core.machine import Instant, Machine
from a2al.core.messages.letters import LetterSupport
from a2al.core.rooms import frames
from a2al.core.rooms.entries import PAIRS_MAX, AuthorKey, KeyAndProof, is_tombstone, read_pairs, write_pairs
from a2al.core.rooms.frames import FrameType, Have
from a2al.core.rooms.history import History
from a2al.core.rooms.letters import Coverage
from a2al.core.rooms.membership import READERS, Role
from a2al.core.rooms.replica import Authors

BATCH_BYTES = 256 * 1024
BATCH_ENTRIES = 2048
GIVE_BYTES = frames.PAYLOAD_BYTES_MAX - 256 * 1024  # less what wraps each entry
GIVE_ENTRIES = 40_000
REPEATED_MAX = 200  # entries given again to an a2ald that wants what it has been given
UNANSWERED_MAX = 1024  # Caught ups; the next is held back until a Stored comes
UNVERIFIED_WANTED_MAX = 128  # of the changes of membership, and as many of the other entries
HEARSAY_PER_ROUND = 100  # a2ald gives 200 entries at most, and a round may be for gaps too
CORRECTIONS_MAX = 128  # the latest, which a new stream is told of


class SyncRefused(A2ALError):
    """A peer ended a sync stream without answering: it has no such room, or does not count us in it."""


@final
@frozen
class SyncWrite:
    """An output that asks the driver to write to the sync stream.

    Attributes:
        data: The bytes to write, which may be none.
        fin: Whether to end our side of the stream after them.
    """

    data: bytes
    fin: bool = False


@frozen
class LoadEntries:
    """An output that asks for the first of these entries, as many as fit, to be given to `handle_loaded`."""

    ids: list[bytes]
    bytes_max: int


@frozen
class TakeEntries:
    """What a frame has brought, for the driver to add to the replica before it feeds the next frame.

    It must commit these and all that came before. If `more_follow`, these need only be on their way to disk.
    """

    wires: list[bytes] = Factory(list)
    pairs: list[KeyAndProof] = Factory(list)
    more_follow: bool = False
    coverage: Coverage | None = None


@define
class PeerSyncState:
    """What earlier streams have shown of one peer's replica."""

    count: int | None = None  # of its entries, as it last said
    held: frozenset[bytes] = frozenset()  # it has these entries and their ancestors
    support: LetterSupport = LetterSupport.NONE
    forgets: bool = False
    compared: set[bytes] = Factory(set)  # our tombstones on hearsay whose copies there have been seen
    streams: int = 0  # how many live sessions it has had
    # The rest are only for an a2ald.
    given: set[bytes] = Factory(set)  # it has been given these and their ancestors
    was_kept_waiting: bool = False  # we have once given it nothing, until we had its heads
    is_asked_for_gaps: bool = False  # in the next round that we dial
    was_no_help_at: int | None = None  # its count when it last had nothing for our gaps


class _BurstMark(NamedTuple):
    """What a peer has once it has stored a burst: so many of our placed entries, which have these tips."""

    placed: int
    tips: frozenset[bytes] | None = None


def make_have(history: History, peer: bytes, known: PeerSyncState, *, dialled: bool, listens: bool) -> Have:
    """Make our Have. Only a peer that we dialled sees it without being a member: it may be all we know."""
    graph = history.graph
    if dialled and known.is_asked_for_gaps:  # a2ald gives nothing that lies behind a head of ours
        return Have((), len(graph), (), listens)
    if history.membership.role(peer) is Role.REVOKED:
        return Have(tuple(history.tips_for(peer)), 0, ())
    return Have(tuple(graph.heads), len(graph), tuple(graph.landmarks()), listens)


class SyncSession(Machine[SyncWrite | LoadEntries]):
    """One sync stream, from the time that both Haves have crossed.

    `drain` gives one output at a time. A driver calls it only while the stream can take more bytes, so a slow
    peer cannot make us load the whole room. What a frame brings is returned by `handle_frame` instead, since
    that must be stored even while we cannot write.

    `confirmed` is how many of our placed entries the peer is known to have, or to have no right to.
    `is_synced` once each side has what the other had at the start. `wants_more` asks for another stream.
    `listens` is whether the peer counts on us for new entries, if the stream shows that.
    """

    def __init__(self, history: History, peer: bytes, known: PeerSyncState, *, listens: bool | None) -> None:
        self.listens = listens
        self.confirmed = 0
        self.overflow: TooLarge | None = None
        self.is_synced = False
        self.is_over = False
        self.wants_more = False
        self._history = history
        self._peer = peer
        self._known = known
        self._outputs: deque[SyncWrite | LoadEntries] = deque()

    @property
    def deadline(self) -> None:
        """There is no timer here. Whether a stream is idle depends on its connection's progress."""

    @abstractmethod
    def handle_frame(self, type: int, payload: bytes) -> TakeEntries | None:
        """A frame has come. Raise `Malformed` if it breaks the protocol."""

    @abstractmethod
    def handle_loaded(self, wires: list[bytes]) -> None:
        """The entries that `LoadEntries` asked for have been read."""

    def handle_taken(self, ids: Iterable[bytes]) -> None:
        """The entries of a `TakeEntries` have been added, and had these ids."""

    def handle_overflow(self, error: TooLarge) -> None:
        """The room is too full for what the peer has sent."""
        raise error

    def announce(self, coverage: Coverage) -> None:
        """Tell the peer for which absent members we have left entries, if it would understand."""

    def handle_end(self) -> None:
        """The peer has ended its side of the stream."""
        self.is_over = True

    def drain(self, now: Instant) -> list[SyncWrite | LoadEntries]:
        output = self._next_output()
        return [output] if output else []

    @abstractmethod
    def _next_output(self) -> SyncWrite | LoadEntries | None: ...

    @property
    def _is_revoked(self) -> bool:
        return self._history.membership.role(self._peer) is Role.REVOKED


def open_session(
    history: History,
    authors: Authors,
    peer: bytes,
    known: PeerSyncState,
    ours: Have,
    theirs: Have,
    *,
    dialled: bool,
) -> SyncSession:
    """Make the kind of session that the peer's Have calls for."""
    if theirs.landmarks is None:
        return A2aldSession(history, peer, known, ours, theirs, dialled=dialled)
    return LiveSession(history, authors, peer, known, theirs)


class A2aldSession(SyncSession):
    """One round with an a2ald: Want or Done each way, and then Give each way."""

    def __init__(
        self, history: History, peer: bytes, known: PeerSyncState, ours: Have, theirs: Have, *, dialled: bool
    ) -> None:
        super().__init__(history, peer, known, listens=None if dialled else True)
        graph = history.graph
        if theirs.count < (known.count or 0):
            known.given.clear()  # it has begun again
        known.count = theirs.count
        known.held = frozenset(theirs.heads)
        known.support = LetterSupport.NONE
        self._ours = ours
        self._theirs = theirs
        self._dialled = dialled
        self._held_at_start = len(graph)
        self._placed_at_start = len(graph.placed)
        self._comparing = [] if ours.heads else _uncompared(history, known)[:HEARSAY_PER_ROUND]
        self._had_gaps = bool(graph.abandoned or self._comparing)
        self._unknown_heads = [id for id in theirs.heads if id not in graph]
        wanted = [] if self._is_revoked else [*self._comparing, *self._unknown_heads, *_gaps(history)]
        self._awaits_give = bool(wanted)
        self._want_or_done = frames.write_want(wanted) if wanted else frames.frame(FrameType.DONE)
        self._giving: list[bytes] | None = None  # until the peer has said what it wants
        self._gave_all = True
        self._has_given = False
        self._has_sent_fin = False
        if not dialled:
            self._outputs.append(SyncWrite(self._want_or_done))

    def handle_frame(self, type: int, payload: bytes) -> TakeEntries | None:
        if self._giving is None and type in (FrameType.WANT, FrameType.DONE):
            self._giving = self._choose(frames.read_want(payload)) if type == FrameType.WANT else []
            # a2ald gives a stream's credit back only if our FIN comes with the last byte that it reads.
            if self._dialled and type == FrameType.DONE:
                self._outputs.append(SyncWrite(self._want_or_done, fin=True))
                self._has_given = True
            else:
                self._outputs.append(LoadEntries(self._giving[:GIVE_ENTRIES], GIVE_BYTES))
            return None
        if self._giving is None or type != FrameType.GIVE:
            raise Malformed(f"a frame of type {type} came out of turn")
        was_awaited = self._awaits_give
        self._awaits_give = False
        if not was_awaited or self._is_revoked:
            return None
        return TakeEntries(frames.read_entries(payload))

    def handle_loaded(self, wires: list[bytes]) -> None:
        assert self._giving is not None
        if len(wires) != len(self._giving):
            self._gave_all = False
        self._giving = self._giving[: len(wires)]
        give = frames.write_entries(FrameType.GIVE, _without_tombstones(wires))
        if self._dialled:
            self._outputs.append(SyncWrite(self._want_or_done + give, fin=True))
        else:
            self._outputs.append(SyncWrite(give))
        self._has_given = True

    def handle_end(self) -> None:
        if not self._has_given or self._awaits_give:
            raise Malformed("the round was cut short")
        self._conclude()

    def _next_output(self) -> SyncWrite | LoadEntries | None:
        if self._outputs:
            return self._outputs.popleft()
        # The round is over only at the dialler's FIN, which says that it has stored what we gave.
        if self._has_given and not (self._dialled or self._awaits_give or self._has_sent_fin):
            self._has_sent_fin = True
            return SyncWrite(b"", fin=True)
        return None

    def _choose(self, wanted: tuple[bytes, ...]) -> list[bytes]:
        """Choose what to give for a Want: its ids and their ancestors, less what the peer has."""
        graph = self._history.graph
        known = self._known
        tips = self._history.tips_for(self._peer)
        if self._unknown_heads and not known.given and not known.was_kept_waiting:
            known.was_kept_waiting = True
            self._gave_all = False
            return []  # until we have its heads, we cannot tell what it lacks
        if not tips or self._is_revoked:
            wanted = tuple(id for id in wanted if id in tips)
        lacking = graph.since(self._theirs.heads, wanted, lacked=set(wanted))
        to_give = set(graph.since(known.given, wanted))
        is_erased = self._history.is_erased  # a2ald goes on wanting those for good
        if any(id in graph.places and id not in to_give and not is_erased(id) for id in wanted):
            to_give.update(wanted, lacking[-REPEATED_MAX:])  # it wants what it has been given
        return [id for id in lacking if id in to_give and not is_erased(id)]

    def _conclude(self) -> None:
        """Record what the round has shown of the peer, and decide whether another is needed."""
        graph = self._history.graph
        known = self._known
        tips = self._history.tips_for(self._peer)
        asked_for_gaps = self._had_gaps and not self._ours.heads
        if not self._gave_all:
            known.given = graph.frontier([*known.given, *(self._giving or ())])
        elif not asked_for_gaps:
            known.given = set(self._ours.heads) if tips else set()
            lacks = graph.since([*known.given, *self._theirs.heads], tips)
            self.confirmed = self._placed_at_start if lacks else len(graph.placed)
            known.held |= known.given
        has_grown = len(graph) > self._held_at_start
        if asked_for_gaps and not has_grown:
            known.was_no_help_at = self._theirs.count
        known.compared.update(self._comparing)
        may_fill_gaps = bool(graph.abandoned) and known.was_no_help_at != self._theirs.count
        known.is_asked_for_gaps = may_fill_gaps or bool(_uncompared(self._history, known))
        more_to_take = known.is_asked_for_gaps or (has_grown and bool(graph.missing))
        self.wants_more = more_to_take or asked_for_gaps or not self._gave_all
        self.is_synced = not self.wants_more
        self.is_over = True


class LiveSession(SyncSession):
    """A lasting exchange between two of our nodes.

    Each side sends a *burst*, which is what the other lacks and then Caught up, and another whenever it has
    more. The other answers each Caught up with Stored, once it has committed all that came before.
    """

    def __init__(
        self, history: History, authors: Authors, peer: bytes, known: PeerSyncState, theirs: Have
    ) -> None:
        super().__init__(history, peer, known, listens=theirs.listens)
        known.count = theirs.count
        known.held = frozenset([*theirs.heads, *(theirs.landmarks or ())[: frames.IDS_MAX // 16]])
        known.support = LetterSupport.FULL if theirs.takes_letters else LetterSupport.BASIC
        known.forgets = theirs.forgets
        known.is_asked_for_gaps = False
        known.streams += 1
        self._authors = authors
        self._takes_tombstones = theirs.takes_tombstones
        self._peer_has = {*theirs.heads, *(theirs.landmarks or ())}  # with their ancestors
        self._keys_sent: set[AuthorKey] = set()
        self._queue: dict[bytes, None] = {}  # the ids left to send in this burst
        self._mark: _BurstMark | None = None  # of the burst that is being sent
        self._unanswered_marks: deque[_BurstMark] = deque()
        self._coverage: Coverage | None = None  # that is yet to be sent
        self._placed_when_queued = -1  # how many entries were placed when we last looked for new ones
        self._hearsay_asked = 0  # an index in the history's list, as is the next
        self._corrections_sent = max(0, len(history.corrections) - CORRECTIONS_MAX)
        self._stored_owed = 0
        self._peer_has_caught_up = False
        self._is_receiving_burst = False
        gaps = _gaps(history)
        self._gaps_asked = set(gaps)
        if wanted := gaps + _some_unverified(history, known.streams):
            self._outputs.append(SyncWrite(frames.write_want(wanted)))

    def handle_frame(self, type: int, payload: bytes) -> TakeEntries | None:
        graph = self._history.graph
        match type:
            case FrameType.KEYS if not self._is_revoked:
                return TakeEntries(pairs=read_pairs(payload))
            case FrameType.ENTRIES if not self._is_revoked:
                self._is_receiving_burst = True
                return TakeEntries(frames.read_entries(payload), more_follow=True)
            case FrameType.WANT if self._history.tips_for(self._peer) and not self._is_revoked:
                self._enqueue(id for id in frames.read_want(payload) if id in graph)
            case FrameType.CAUGHT_UP:
                if payload:
                    self._known.count = frames.read_count(payload)
                self._stored_owed += 1
                self._peer_has_caught_up = True
                self._is_receiving_burst = False
                return TakeEntries()  # so that the burst is committed before Stored is sent
            case FrameType.STORED if self._unanswered_marks:
                self._known.count = frames.read_count(payload)
                self._confirm(self._unanswered_marks.popleft())
            case FrameType.COVERAGE if not self._is_revoked:
                return TakeEntries(more_follow=True, coverage=Coverage.decode(payload))
        return None

    def announce(self, coverage: Coverage) -> None:
        is_reader = self._history.membership.role(self._peer) in READERS
        if is_reader and self._known.support is LetterSupport.FULL:
            self._coverage = coverage

    def handle_taken(self, ids: Iterable[bytes]) -> None:
        for id in ids:
            self._peer_has.add(id)
            if self._history.is_hearsay(id):
                self._known.compared.add(id)

    def handle_overflow(self, error: TooLarge) -> None:
        # Both bursts go on to their ends, since either may have a removal. The peer's is not confirmed.
        self.overflow = error
        self.is_synced = False

    def handle_loaded(self, wires: list[bytes]) -> None:
        ids = list(islice(self._queue, len(wires)))
        for id in ids:
            del self._queue[id]
        if not self._takes_tombstones:
            wires = _without_tombstones(wires)
        data = self._write_keys_for(ids) + frames.write_entries(FrameType.ENTRIES, wires)
        self._outputs.append(SyncWrite(data + self._end_burst()))

    def _next_output(self) -> SyncWrite | LoadEntries | None:
        self._ask_for_copies()
        if self._outputs:
            return self._outputs.popleft()
        if not self._queue:
            self._enqueue_new_entries()
            self._enqueue_corrections()
        if self._stored_owed and not self.overflow:
            self._stored_owed -= 1
            return SyncWrite(frames.write_count(FrameType.STORED, len(self._history.graph)))
        if self._queue:
            return LoadEntries(list(islice(self._queue, BATCH_ENTRIES)), BATCH_BYTES)
        if data := self._end_burst():
            return SyncWrite(data)
        if coverage := self._coverage:
            self._coverage = None
            return SyncWrite(frames.frame(FrameType.COVERAGE, coverage.encode()))
        if self._is_receiving_burst:
            return None
        if self.overflow:
            self.is_over = True
        elif self._peer_has_caught_up and not self._unanswered_marks:
            self.is_synced = True
            if self._is_revoked:
                self.is_over = True
        return None

    def _write_keys_for(self, ids: list[bytes]) -> bytes:
        """Write Keys frames with those keys of the entries' authors that this stream has not carried."""
        keys = []
        for author in dict.fromkeys(self._history.graph[id].author for id in ids):
            keys += [
                key for key in self._authors.of(author) if key not in self._keys_sent and key.proves_itself
            ]
        self._keys_sent.update(keys)
        chunks = (keys[start : start + PAIRS_MAX] for start in range(0, len(keys), PAIRS_MAX))
        return b"".join(frames.frame(FrameType.KEYS, write_pairs(chunk)) for chunk in chunks)

    def _ask_for_copies(self) -> None:
        """Ask for what we have on hearsay, and for the entries that a false tombstone has kept from us."""
        history = self._history
        wanted = _uncompared(history, self._known, self._hearsay_asked)
        self._hearsay_asked = len(history.hearsay)
        if history.corrections:
            gaps = [id for id in _gaps(history) if id not in self._gaps_asked]
            self._gaps_asked.update(gaps)
            wanted += gaps
        if self._is_revoked:
            return
        for start in range(0, len(wanted), frames.IDS_MAX):
            self._outputs.append(SyncWrite(frames.write_want(wanted[start : start + frames.IDS_MAX])))

    def _enqueue(self, ids: Iterable[bytes]) -> None:
        """Add entries to the burst, or begin one that confirms nothing."""
        self._queue |= dict.fromkeys(ids)
        if self._queue and self._mark is None:
            self._mark = _BurstMark(0)

    def _enqueue_corrections(self) -> None:
        """Send the entries whose tombstones have proved false, since we may have passed those on."""
        ids = self._history.corrections[self._corrections_sent :]
        self._corrections_sent += len(ids)
        if ids and self._history.membership.role(self._peer) in READERS:
            self._enqueue(ids)

    def _enqueue_new_entries(self) -> None:
        graph = self._history.graph
        placed = len(graph.placed)
        if placed == self._placed_when_queued:
            return
        is_first = self._placed_when_queued < 0
        self._placed_when_queued = placed
        tips = self._history.tips_for(self._peer)
        self._queue = dict.fromkeys(graph.since(self._peer_has, tips))
        self._peer_has = set(tips) or graph.frontier(self._peer_has)
        mark = _BurstMark(placed, frozenset(self._peer_has))
        if self._queue or is_first or self._mark is not None:
            self._mark = mark
        # Otherwise the peer needs none of the new entries, so no burst is needed to confirm them.
        elif self._unanswered_marks:
            self._unanswered_marks[-1] = mark
        else:
            self._confirm(mark)

    def _confirm(self, mark: _BurstMark) -> None:
        self.confirmed = max(self.confirmed, mark.placed)
        if mark.tips is not None:
            self._known.held = mark.tips

    def _end_burst(self) -> bytes:
        """Write Caught up, if a burst has been sent whole and the peer is not too far behind."""
        if self._queue or self._mark is None or len(self._unanswered_marks) >= UNANSWERED_MAX:
            return b""
        self._unanswered_marks.append(self._mark)
        self._mark = None
        return frames.write_count(FrameType.CAUGHT_UP, len(self._history.graph))


def _gaps(history: History) -> list[bytes]:
    return list(islice(chain(history.graph.missing, history.graph.abandoned), frames.IDS_MAX // 2))


def _some_unverified(history: History, stream_number: int) -> list[bytes]:
    """Choose unverified entries to ask for again, and others on each stream.

    Another replica may have the key that we lack, or a truly signed copy.
    """
    changes = []
    others = []
    for id in chain.from_iterable(history.unverified.values()):
        if history.graph[id].affects_membership:
            changes.append(id)
        else:
            others.append(id)
    chosen = []
    for ids in (changes, others):
        if ids:
            start = stream_number * UNVERIFIED_WANTED_MAX % len(ids)
            chosen += (ids[start:] + ids[:start])[:UNVERIFIED_WANTED_MAX]
    return chosen


def _uncompared(history: History, known: PeerSyncState, start: int = 0) -> list[bytes]:
    """List the hearsay to ask a peer for. It may have the entry itself, or a better witness's tombstone."""
    return [id for id in history.hearsay[start:] if id not in known.compared and history.is_hearsay(id)]


def _without_tombstones(wires: list[bytes]) -> list[bytes]:
    return [wire for wire in wires if not is_tombstone(wire)]
