"""What one replica knows of the entries that each other member has, or has been sent.

A set of entries is named by its tips, as in `letters`. Knowing too little costs only entries that are sent
twice. Believing too much leaves a member with a gap, which it then reports: see `Marks.handle_gaps`.
"""

from collections.abc import Iterable, Mapping

from attrs import Factory, evolve, frozen

from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import LIFETIME_S, LetterSupport, LetterVerdict
from a2al.core.rooms.entries import INVITE, EntryHeader
from a2al.core.rooms.frames import IDS_MAX
from a2al.core.rooms.graph import EntryGraph
from a2al.core.rooms.history import EntryState, History
from a2al.core.rooms.letters import Coverage
from a2al.core.rooms.membership import READERS
from a2al.core.rooms.sessions import PeerSyncState

REFUSED_PAUSE_S = 6 * 3600.0  # after a member has refused a letter, unless we hear from it


@frozen
class Mark:
    """What is stored of one member. A *count* is how many entries our replica had at some moment.

    Attributes:
        held: The tips of what it is known to have.
        known_count: The count when `held` was last set afresh. What older entries and coverage suggest of
            this member is ignored.
        forgets: Whether it has no data folder, so that `held` is true only while it runs.
        takes_letters: Whether it has been seen to take letters of entries.
        refused_at: The Unix time at which it last refused a letter.
        coverage: What it last said that it covers.
        coverage_count: The count when that came.
        coverage_at: The Unix time when that came.
        is_owed: Whether we have withdrawn letters to it, and have yet to send all that it lacks. What others
            say that it has been sent is ignored meanwhile, since they may be counting those letters.
    """

    held: frozenset[bytes] = frozenset()
    known_count: int = 0
    forgets: bool = False
    takes_letters: bool = False
    refused_at: float = 0.0
    coverage: Coverage = Factory(Coverage)
    coverage_count: int = 0
    coverage_at: float = 0.0
    is_owed: bool = False


@frozen
class SentEntries:
    """A letter of ours that waits for a member. With those before it, it gives the member its `tips`.

    One that `lingers` has left the outbox, since a member that forgets has read it and left it with holders.
    """

    id: str
    member: bytes
    tips: frozenset[bytes]
    sent_at: float
    is_stored: bool = False
    lingers: bool = False


@frozen
class MarkChanges:
    """What is to be stored: marks, and the ids of letters to withdraw, to forget, and that linger."""

    marks: dict[bytes, Mark]
    withdraw: list[str]
    forget: list[str]
    lingering: list[str]

    def __bool__(self) -> bool:
        return bool(self.marks or self.withdraw or self.forget or self.lingering)


class Marks:
    """The marks of one room's members, and our letters to them. Store what `take_changes` gives."""

    def __init__(self, history: History, marks: Mapping[bytes, Mark], letters: Iterable[SentEntries]) -> None:
        self._history = history
        self._marks = dict(marks)
        self._letters: dict[bytes, dict[str, SentEntries]] = {}  # by member, oldest first
        self._restarts: dict[bytes, int] = {}
        self._changes = MarkChanges({}, [], [], [])
        self._scanned_graph: EntryGraph | None = None
        self._scanned = 0
        self._latest: dict[bytes, EntryHeader] = {}  # by author
        self._invitations: dict[bytes, int] = {}  # the number of each member's latest
        for letter in letters:
            self._letters.setdefault(letter.member, {})[letter.id] = letter

    @property
    def has_letter_changes(self) -> bool:
        """Whether any letter is to be withdrawn or forgotten. Marks alone can wait for another commit."""
        return bool(self._changes.withdraw or self._changes.forget or self._changes.lingering)

    def of(self, member: bytes) -> Mark:
        """The member's mark. One that is invited again may have deleted its replica, so it starts afresh."""
        self._scan()
        mark = self._marks.get(member) or Mark()
        invitation = self._invitations.get(member, -1)
        if invitation >= mark.known_count:
            mark = self._marks[member] = evolve(mark, held=frozenset(), known_count=invitation + 1)
            self._withdraw(member)
        return mark

    def letters_to(self, member: bytes) -> list[SentEntries]:
        return list(self._letters.get(member, {}).values())

    def written_for(self) -> list[bytes]:
        """List the members for which letters wait."""
        return [member for member, letters in self._letters.items() if letters]

    def restarts(self, member: bytes) -> int:
        """Count the times that letters to a member were withdrawn, which voids those being queued."""
        return self._restarts.get(member, 0)

    def latest_by(self, author: bytes) -> EntryHeader | None:
        self._scan()
        header = self._latest.get(author)
        return header if header and self._history.is_verified(header) else None

    def last_active(self, member: bytes) -> int:
        """The number of the member's latest entry, or of its invitation if that is later."""
        header = self.latest_by(member)
        return max(header.number if header else -1, self._invitations.get(member, -1))

    def is_paused(self, member: bytes, wall: float) -> bool:
        return 0 <= wall - self.of(member).refused_at < REFUSED_PAUSE_S

    def held(self, member: bytes) -> set[bytes]:
        """The tips of what a member has. An author has all that its entry descends from."""
        mark = self.of(member)
        latest = self.latest_by(member)
        return {*mark.held, latest.id} if latest and latest.number >= mark.known_count else set(mark.held)

    def covered_by_us(self, member: bytes, wall: float, *, is_running: bool) -> set[bytes]:
        """The tips of what a member has, or will have from our letters."""
        tips = self.held(member)
        if self.of(member).forgets and not is_running:
            tips = set()
        letters = self.letters_to(member)
        if any(letter.lingers and not _is_recent(letter.sent_at, wall) for letter in letters):
            self._withdraw(member)
            return tips
        return tips.union(*(letter.tips for letter in letters))

    def covered_by_others(self, member: bytes, wall: float) -> set[bytes]:
        """The tips of what other members have lately said that this one has, or has been sent."""
        known_count = self.of(member).known_count
        tips: set[bytes] = set()
        if self.of(member).is_owed:
            return tips
        for other, mark in self._marks.items():
            is_current = mark.coverage_count >= known_count and _is_recent(mark.coverage_at, wall)
            if is_current and member in mark.coverage.members and self._is_reader(other):
                tips.update(mark.coverage.tips)
        return tips

    def handle_synced(self, member: bytes, state: PeerSyncState) -> None:
        """A sync stream has shown what the member has."""
        mark = self.of(member)
        takes_letters = state.support is LetterSupport.FULL
        shown = evolve(
            mark,
            held=state.held,
            forgets=state.forgets,
            takes_letters=takes_letters,
            refused_at=0.0,
            is_owed=False,
        )
        if shown != mark:
            self._set(member, evolve(shown, known_count=len(self._history.graph)))

    def handle_coverage(self, member: bytes, coverage: Coverage, wall: float) -> None:
        """The member has said what it has, and whom it covers."""
        mark = self.of(member)
        graph = self._history.graph
        unplaced = [id for id in coverage.tips if id not in graph.places]
        held = self._advanced(mark.held, coverage.tips).union(unplaced)
        self._set(
            member,
            evolve(mark, held=held, coverage=coverage, coverage_count=len(graph), coverage_at=wall),
        )

    def handle_letter(self, member: bytes, *, forgets: bool) -> None:
        """A letter has come from the member."""
        mark = self.of(member)
        shown = evolve(mark, forgets=forgets, takes_letters=True, refused_at=0.0)
        if shown != mark:
            self._set(member, shown)

    def handle_gaps(self, member: bytes, held: Iterable[bytes]) -> None:
        """The member has only these, whatever it was thought to have."""
        self._start_again(member, frozenset(held))

    def handle_queued(self, member: bytes, letters: Iterable[SentEntries], restarts: int) -> None:
        """Letters are in the outbox, which were planned when `restarts` gave that number."""
        if restarts == self.restarts(member):
            self._letters.setdefault(member, {}).update({letter.id: letter for letter in letters})
            mark = self.of(member)
            sent = self.held(member).union(*(letter.tips for letter in self.letters_to(member)))
            if mark.is_owed and sent.issuperset(self._history.graph.heads):
                self._set(member, evolve(mark, is_owed=False))
        else:
            self._changes.withdraw.extend(letter.id for letter in letters)

    def handle_status(
        self, member: bytes, id: str, status: DeliveryStatus, verdict: LetterVerdict | None, wall: float
    ) -> bool:
        """A letter has a new status. Return whether it is one of this room's."""
        letters = self._letters.get(member, {})
        letter = letters.get(id)
        if letter is None or letter.lingers:
            return False
        if status in (DeliveryStatus.QUEUED, DeliveryStatus.STORED):
            letters[id] = evolve(letter, is_stored=status is DeliveryStatus.STORED)
            return True
        mark = self.of(member)
        if id not in letters:  # the member has been invited again
            return True
        if status is DeliveryStatus.DELIVERED or verdict is LetterVerdict.NOT_KEPT:
            forgets = verdict is LetterVerdict.NOT_KEPT
            held = self._advanced(mark.held, letter.tips)
            self._set(member, evolve(mark, held=held, forgets=forgets, takes_letters=True))
            if forgets and letter.is_stored:
                letters[id] = evolve(letter, lingers=True)
                self._changes.lingering.append(id)
            else:
                del letters[id]
                self._changes.forget.append(id)
        elif status is DeliveryStatus.EXPIRED:  # and so may those of the members that were relied on
            self._start_again(member, frozenset(self.held(member)))
        else:
            self._withdraw(member, first=id)
            self._set(member, evolve(mark, is_owed=True, refused_at=wall if verdict else mark.refused_at))
        return True

    def touch(self, member: bytes) -> None:
        """Have a member's mark stored, as it must be with any letter to it."""
        self._set(member, self.of(member))

    def take_changes(self) -> MarkChanges:
        changes = self._changes
        self._changes = MarkChanges({}, [], [], [])
        return changes

    def _start_again(self, member: bytes, held: frozenset[bytes]) -> None:
        mark = evolve(self.of(member), held=held, known_count=len(self._history.graph))
        self._set(member, mark)
        for other, theirs in list(self._marks.items()):
            if member in theirs.coverage.members:
                members = tuple(aid for aid in theirs.coverage.members if aid != member)
                self._set(other, evolve(theirs, coverage=Coverage(theirs.coverage.tips, members)))
        self._withdraw(member)

    def _withdraw(self, member: bytes, first: str | None = None) -> None:
        """Give up a letter and those after it, whose tips would hide what it had. By default, all."""
        letters = self._letters.get(member, {})
        ids = list(letters)
        for id in ids[ids.index(first) if first else 0 :]:
            del letters[id]
            self._changes.withdraw.append(id)
        self._restarts[member] = self.restarts(member) + 1

    def _set(self, member: bytes, mark: Mark) -> None:
        self._marks[member] = self._changes.marks[member] = mark

    def _advanced(self, held: frozenset[bytes], tips: Iterable[bytes]) -> frozenset[bytes]:
        """The tips of both sets together. Of those that we do not have, only so many are kept."""
        graph = self._history.graph
        unplaced = sorted(id for id in held if id not in graph.places)[:IDS_MAX]
        return frozenset([*graph.frontier([*held, *graph.since(held, tips)]), *unplaced])

    def _is_reader(self, aid: bytes) -> bool:
        return self._history.membership.role(aid) in READERS

    def _scan(self) -> None:
        """Index the entries that have been placed since the last call."""
        graph = self._history.graph
        if graph is not self._scanned_graph:
            self._scanned_graph = graph
            self._scanned = 0
        if self._scanned == len(graph.placed):
            return
        for header in graph.placed[self._scanned :]:
            self._latest[header.author] = header
            if header.kind == INVITE and self._history.states.get(header.id) is EntryState.SHOWN:
                self._invitations[header.detail] = header.number
        self._scanned = len(graph.placed)


def _is_recent(unix_time: float, wall: float) -> bool:
    """Whether holders still have what was sent then. A wrong clock only has entries sent again."""
    return abs(wall - unix_time) < LIFETIME_S
