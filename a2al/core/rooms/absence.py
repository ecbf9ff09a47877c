"""The machine that decides for which absent members a replica leaves entries with holders, and when.

An author writes for the members that it has dialled in vain. Everything else falls to the *relay*, which is
the first running member in the room's `chain`: the entries of others that nobody covers, and the members that
an author in a large room never dials. A member that runs alone is its own relay. An author that is
closing does not rely on the relay, which might stop too, and dials those members itself.
"""

import math
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from attrs import define, frozen

from a2al.core.backoff import Backoff
from a2al.core.machine import Instant, Machine, earliest
from a2al.core.rooms.history import History
from a2al.core.rooms.marks import Marks
from a2al.core.rooms.membership import READERS, MembershipState, Role
from a2al.core.rooms.scheduling import SMALL_ROOM, Presence, chain

ABSENT_MAX = 32  # members of one room for which one replica has letters waiting
AWAY_S = 3.0  # of silence after a dial, before a member counts as away
HURRIED_AWAY_S = 0.6  # the same, while a user waits
STALLED_S = 1.0  # while a user waits, for a member with an open stream to confirm the last entry
RUNNING_S = 150.0  # for which a member that has answered counts as running; it polls more often than that
LETTER_BACKOFF = Backoff(first_s=1.0, max_s=30.0)  # between rounds of letters, while entries keep coming
RELAY_DELAY_S = 40.0  # that a running author gets to say whom it covers
RECHECK_S = 600.0  # while some member waits for entries
RELAYS_ASKED = 8  # the first of the chain, of which we must know before we act as the relay
REMOVAL_TOLD_S = 30 * 24 * 3600  # after which a removed member hears of it only by writing or dialling


class Obstacle(Enum):
    """Why nothing more is left for a member, for now."""

    UNSUPPORTED = "unsupported"  # it runs a2ald or release 0.1.0
    FULL = "full"


@frozen
class Probe:
    """An output that asks for a sync stream with a member, to learn whether it is running."""

    member: bytes


@frozen
class LeaveEntries:
    """An output that asks for letters. Answer it with `handle_left` or `handle_not_left`.

    `lacking` has each member's entries, parents first. With the members that get them all, those that are
    `covered` already make the coverage of these `tips`.
    """

    lacking: dict[bytes, list[bytes]]
    covered: list[bytes]
    tips: tuple[bytes, ...]


@frozen
class TooManyAbsent:
    """An output that says that some members have been passed over, because of `ABSENT_MAX`."""


AbsenceOutput = Probe | LeaveEntries | TooManyAbsent


class _State(Enum):
    """Whether a member is running, as far as we can tell."""

    RUNNING = auto()
    AWAY = auto()  # or it runs, and has not joined
    AWAITED = auto()  # its answer may yet come
    UNKNOWN = auto()


class _Uncovered(NamedTuple):
    """The tips that we had at a time when a member lacked some of them."""

    since: float
    tips: list[bytes]


@define
class _Member:
    """What `AbsenceScheduler` remembers of one member."""

    obstacle: Obstacle | None = None
    full_until: float = -math.inf
    uncovered: _Uncovered | None = None
    own_covered: bytes = b""  # our latest entry, once it is known to be covered
    probed_at: float = -math.inf
    is_owed_removal: bool = False
    is_passed_over: bool = False


class AbsenceScheduler(Machine[AbsenceOutput]):
    """Schedules one replica's letters to its absent members.

    It looks at the room only when it `is_due`, which is seconds after a change. So a room whose members all
    run costs one look for many entries. Call `handle_presence` before each such `drain`.
    """

    def __init__(self, history: History, me: bytes, marks: Marks) -> None:
        self._history = history
        self._me = me
        self._marks = marks
        self._members: dict[bytes, _Member] = {}
        self._presence: Mapping[bytes, Presence] = {}
        self._is_leaving = False
        self._is_closing = False  # and has yet to dial the members that may lack our entries
        self._chain: list[bytes] = []
        self._chain_membership: MembershipState | None = None
        self._hurries = 0
        self._is_queueing = False
        self._is_awaiting = False
        self._changed_at = -math.inf
        self._check_at: float | None = None
        self._rounds = 0
        self._next_round_at = -math.inf

    @property
    def deadline(self) -> float | None:
        return None if self._is_queueing else self._check_at

    @property
    def is_busy(self) -> bool:
        """Whether letters are being queued, or some member's answer is awaited."""
        return self._is_queueing or self._is_awaiting

    @property
    def is_hurried(self) -> bool:
        return self._hurries > 0

    def is_due(self, now: Instant) -> bool:
        deadline = self.deadline
        return not self._is_queueing and (
            self._hurries > 0 or (deadline is not None and deadline <= now.mono)
        )

    def begin_hurry(self) -> None:
        """A user waits, so nothing is put off in order to batch it. Call `end_hurry` afterwards."""
        self._hurries += 1

    def end_hurry(self) -> None:
        self._hurries -= 1

    def handle_closing(self) -> None:
        self._is_closing = True

    def handle_entries(self, now: Instant) -> None:
        """The replica has changed."""
        self._changed_at = now.mono
        self.handle_news(now)

    def handle_news(self, now: Instant) -> None:
        """A member has come or gone, or its mark or its letters have changed."""
        self._check_at = earliest(self._check_at, max(now.mono + LETTER_BACKOFF.first_s, self._next_round_at))

    def handle_presence(self, presence: Mapping[bytes, Presence], *, is_leaving: bool) -> None:
        self._presence = presence
        self._is_leaving = is_leaving

    def handle_heard(self, member: bytes) -> None:
        """A member has shown that it takes letters. If it has been removed, it does not know that yet."""
        state = self._member(member)
        state.obstacle = None
        state.is_owed_removal = self._history.membership.role(member) is Role.REVOKED

    def handle_space_freed(self, member: bytes) -> None:
        """A letter to the member has left the outbox, so there may be space for any member's."""
        for state in self._members.values():
            state.full_until = -math.inf
        if member in self._members:
            self._members[member].own_covered = b""

    def handle_left(self, obstacles: Mapping[bytes, Obstacle | None], now: Instant) -> None:
        """What `LeaveEntries` asked for is over, and `Marks` has been told of the letters."""
        self._is_queueing = False
        for member, obstacle in obstacles.items():
            state = self._member(member)
            state.obstacle = obstacle
            if obstacle is Obstacle.FULL:
                state.full_until = now.mono + RECHECK_S
        self.handle_news(now)

    def handle_not_left(self, members: Iterable[bytes], now: Instant) -> None:
        """What `LeaveEntries` asked for could not be saved."""
        self._is_queueing = False
        self._check_at = now.mono + LETTER_BACKOFF.max_s
        for member in members:
            self._member(member).full_until = self._check_at

    def waiting(self, now: Instant) -> dict[bytes, str]:
        """Say how far entries have got, for each member that lacks some and is not known to be running."""
        found = {}
        for member in self._recipients(now.wall):
            state = self._member(member)
            letters = self._marks.letters_to(member)
            presence = self._presence.get(member) or Presence()
            if presence.has_stream and presence.has_confirmed:
                continue
            if presence.silent_since is None and not letters and not state.is_passed_over:
                continue
            held = self._marks.held(member)
            is_forgotten = self._marks.of(member).forgets and not self._has_refused(member)
            if self._includes(held, member) and not is_forgotten:
                continue
            if self._includes(self._covered(member, now), member):
                found[member] = "stored" if all(letter.is_stored for letter in letters) else "queued"
            elif self._marks.is_paused(member, now.wall):
                found[member] = "refused"
            elif state.obstacle:
                found[member] = state.obstacle.value
            else:
                found[member] = "too_many" if state.is_passed_over else "queued"
        return found

    def has_all(self, member: bytes) -> bool:
        """Whether a member is known to have every entry that it may."""
        return self._includes(self._marks.held(member), member)

    def drain(self, now: Instant) -> list[AbsenceOutput]:
        if not self.is_due(now):
            return []
        self._check_at = None
        self._is_awaiting = False
        states = {member: self._state_of(member, now.mono) for member in self._recipients(now.wall)}
        if probes := self._probes_before_closing(states, now):
            self._is_awaiting = True
            self._check_at = now.mono
            return probes
        if _State.AWAY not in states.values() and _State.UNKNOWN not in states.values():
            for member in states:
                self._await(member, states, now.mono)
            return []
        self._check_at = now.mono + RECHECK_S
        outputs: list[AbsenceOutput] = []
        is_relay = self._is_relay(states, now.mono, outputs)
        due = []
        for member in self._choose(states, now, outputs, is_relay=is_relay):
            if states[member] is _State.UNKNOWN:
                self._probe(member, states, now.mono, outputs)
            self._await(member, states, now.mono)
            if states[member] is _State.AWAY and self._is_time_for(member, states, now, is_relay=is_relay):
                due.append(member)
        if due and not self._waits_for_others(states, now.mono):
            outputs.append(self._leave_for(due, states, now))
        return outputs

    def _recipients(self, wall: float) -> list[bytes]:
        """List the other members, and those that have been removed and are to hear of it from us."""
        membership = self._history.membership
        if membership.role(self._me) not in READERS and not self._is_leaving:
            return []
        found = membership.readers()
        for member, (*_, removal) in membership.removals.items():
            if membership.role(member) is not Role.REVOKED or removal.is_departure:
                continue
            is_recent = abs(wall - removal.entry.ts / 1000) < REMOVAL_TOLD_S
            if (is_recent and removal.entry.author == self._me) or self._member(member).is_owed_removal:
                found.append(member)
        return [member for member in found if member != self._me]

    def _state_of(self, member: bytes, now: float) -> _State:
        presence = self._presence.get(member) or Presence()
        at = self._away_time(member)
        if at is not None:
            return _State.AWAY if now >= at else _State.AWAITED
        is_running = presence.has_stream or now < presence.answered_at + RUNNING_S
        return _State.RUNNING if is_running else _State.UNKNOWN

    def _away_time(self, member: bytes) -> float | None:
        """When a member counts as away unless it answers first, or None if no answer is awaited."""
        presence = self._presence.get(member) or Presence()
        if presence.has_stream:  # which outlasts a killed peer by longer than a closing node waits
            return self._changed_at + STALLED_S if self._hurries and not presence.has_confirmed else None
        if presence.silent_since is None:
            return None
        if self._hurries:
            return presence.silent_since + (0 if presence.has_failed else HURRIED_AWAY_S)
        return presence.silent_since + AWAY_S

    def _await(self, member: bytes, states: Mapping[bytes, _State], now: float) -> None:
        if states[member] is _State.AWAITED and not self.has_all(member):
            self._is_awaiting = True
            self._check_at = earliest(self._check_at, self._away_time(member) or now + HURRIED_AWAY_S)

    def _probe(
        self, member: bytes, states: dict[bytes, _State], now: float, outputs: list[AbsenceOutput]
    ) -> None:
        state = self._member(member)
        if now >= state.probed_at + RUNNING_S:
            state.probed_at = now
            outputs.append(Probe(member))
        if now < state.probed_at + HURRIED_AWAY_S:
            states[member] = _State.AWAITED

    def _probes_before_closing(self, members: Iterable[bytes], now: Instant) -> list[AbsenceOutput]:
        """Dial, once, the members that may lack our latest entry, and that nothing would show to be away."""
        own = self._marks.latest_by(self._me) if self._is_closing else None
        self._is_closing = False
        if own is None:
            return []
        unsure = []
        for member in sorted(members, key=self._marks.last_active, reverse=True):
            presence = self._presence.get(member) or Presence()
            is_watched = presence.has_stream or presence.silent_since is not None
            if not is_watched and not self._history.graph.includes(self._covered(member, now), own.id):
                self._member(member).probed_at = now.mono
                unsure.append(member)
                if len(unsure) == ABSENT_MAX:
                    break
        return [Probe(member) for member in unsure]

    def _is_relay(self, states: dict[bytes, _State], now: float, outputs: list[AbsenceOutput]) -> bool:
        """Whether no member ahead of us in the chain is running and writes letters. Find out if need be."""
        ahead = [member for member in self._ahead() if member in states]
        if any(states[member] is _State.RUNNING and self._writes_letters(member) for member in ahead):
            self._check_at = earliest(self._check_at, now + RUNNING_S)
            return False
        first = ahead[:RELAYS_ASKED]
        if not any(states[member] is _State.AWAITED for member in first):
            for member in first:
                if states[member] is _State.UNKNOWN:
                    self._probe(member, states, now, outputs)
        awaited = [member for member in first if states[member] is _State.AWAITED]
        for member in awaited:
            self._is_awaiting = True
            self._check_at = earliest(self._check_at, self._away_time(member) or now + HURRIED_AWAY_S)
        return not awaited

    def _choose(
        self, states: Mapping[bytes, _State], now: Instant, outputs: list[AbsenceOutput], *, is_relay: bool
    ) -> list[bytes]:
        """List the members that may be away and could be written for, the latest active first."""
        written_for = set(self._marks.written_for())
        free = ABSENT_MAX - len(written_for)
        chosen = []
        for member in sorted(states, key=self._marks.last_active, reverse=True):
            state = self._member(member)
            was_passed_over = state.is_passed_over
            state.is_passed_over = False
            is_known = states[member] is not _State.UNKNOWN
            is_ours = is_known or is_relay or self._history.membership.role(member) is Role.REVOKED
            if states[member] is _State.RUNNING or not is_ours or not self._can_write_for(member, now):
                continue
            if self._includes(self._covered(member, now), member):
                state.uncovered = None
            elif member in written_for:
                chosen.append(member)
            elif free > 0:
                free -= 1
                chosen.append(member)
            elif len(written_for) >= ABSENT_MAX:
                state.is_passed_over = True
                if not was_passed_over and TooManyAbsent() not in outputs:
                    outputs.append(TooManyAbsent())
        return chosen

    def _can_write_for(self, member: bytes, now: Instant) -> bool:
        state = self._member(member)
        if state.obstacle is Obstacle.UNSUPPORTED or now.mono < state.full_until:
            return False
        if self._marks.is_paused(member, now.wall):
            return False
        return all(letter.is_stored for letter in self._marks.letters_to(member))

    def _is_time_for(
        self, member: bytes, states: Mapping[bytes, _State], now: Instant, *, is_relay: bool
    ) -> bool:
        """Whether what an absent member lacks is ours to send, and now."""
        graph = self._history.graph
        state = self._member(member)
        covered = self._covered(member, now)
        if self._history.membership.role(member) is Role.REVOKED:
            return True
        own = self._marks.latest_by(self._me)
        if own and own.id != state.own_covered:
            if not graph.includes(covered, own.id):
                return True
            state.own_covered = own.id
        if not is_relay and _State.RUNNING in states.values():
            return False
        are_authors_running = any(
            states[other] is _State.RUNNING and self._writes_letters(other) for other in states
        )
        is_dialled_by_authors = len(self._chain) <= SMALL_ROOM or member in self._ahead()
        if self._hurries or not (are_authors_running and is_dialled_by_authors):
            return True
        if state.uncovered is None or all(graph.includes(covered, id) for id in state.uncovered.tips):
            state.uncovered = _Uncovered(now.mono, list(graph.heads))
        due_at = state.uncovered.since + RELAY_DELAY_S
        if now.mono < due_at:
            self._check_at = earliest(self._check_at, due_at)
        return now.mono >= due_at

    def _waits_for_others(self, states: Mapping[bytes, _State], now: float) -> bool:
        """Whether to put a round off, for the sake of members that are about to count as away.

        Members that are written for together are named in each other's letters, and so send nothing twice.
        """
        if not self._hurries and now < self._next_round_at:
            self._check_at = earliest(self._check_at, self._next_round_at)
            return True
        return self._is_awaiting and now < self._changed_at + 2 * AWAY_S

    def _leave_for(self, due: list[bytes], states: Mapping[bytes, _State], now: Instant) -> LeaveEntries:
        graph = self._history.graph
        found: dict[tuple[frozenset[bytes], tuple[bytes, ...]], list[bytes]] = {}
        lacking = {}
        for member in due:
            covered = frozenset(self._covered(member, now))
            tips = tuple(self._history.tips_for(member))
            if (covered, tips) not in found:
                found[covered, tips] = graph.since(covered, tips)
            lacking[member] = found[covered, tips]
            self._member(member).uncovered = None
        heads = set(graph.heads)
        complete = [
            member
            for member in states
            if member not in lacking and (self._has_confirmed(member) or heads <= self._ours(member, now))
        ]
        if now.mono >= self._next_round_at + LETTER_BACKOFF.max_s:
            self._rounds = 0
        self._next_round_at = now.mono + LETTER_BACKOFF.delay_s(self._rounds)
        self._rounds += 1
        self._is_queueing = True
        return LeaveEntries(lacking, complete, tuple(graph.heads))

    def _ours(self, member: bytes, now: Instant) -> set[bytes]:
        return self._marks.covered_by_us(member, now.wall, is_running=self._has_refused(member))

    def _covered(self, member: bytes, now: Instant) -> set[bytes]:
        if self._history.membership.role(member) not in READERS:  # others withdraw their letters to it
            return self._ours(member, now)
        return self._ours(member, now) | self._marks.covered_by_others(member, now.wall)

    def _includes(self, tips: set[bytes], member: bytes) -> bool:
        """Whether these tips take in all that the member may have."""
        if self._history.membership.role(member) in READERS:
            return tips.issuperset(self._history.graph.heads)
        return all(self._history.graph.includes(tips, id) for id in self._history.tips_for(member))

    def _ahead(self) -> list[bytes]:
        membership = self._history.membership
        if membership is not self._chain_membership:
            self._chain_membership = membership
            self._chain = chain(self._history.room, membership)
        return self._chain[: self._chain.index(self._me)] if self._me in self._chain else self._chain

    def _writes_letters(self, member: bytes) -> bool:
        return member in self._presence and self._presence[member].takes_letters

    def _has_confirmed(self, member: bytes) -> bool:
        presence = self._presence.get(member)
        if presence is None or self._marks.of(member).forgets:
            return False
        return presence.has_stream and presence.has_confirmed

    def _has_refused(self, member: bytes) -> bool:
        return member in self._presence and self._presence[member].has_refused

    def _member(self, member: bytes) -> _Member:
        if member not in self._members:
            self._members[member] = _Member()
        return self._members[member]
