"""Who is in a room, as a function of a set of membership entries.

An entry is a *change* only if its author had the right by the changes among its own ancestors. A set of
changes is a number, with a bit for each. Two changes *race* when neither descends from the other. Times and
parents can be backdated, so a race is never won by being early: removal wins.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Literal, NamedTuple, final

from attrs import frozen

from a2al.core.bounded import LruCache
from a2al.core.errors import TooLarge
from a2al.core.rooms.entries import GENESIS, GRANT_ADMIN, INVITE, PROPOSE, REVOKE, REVOKE_ADMIN, EntryHeader

# Each author has allowances of its own, so that none can use up another's.
CREATORS_CHANGES_MAX = 10_000
ADMINS_CHANGES_MAX = 2_000
MEMBERS_CHANGES_MAX = 32  # proposals, and as many departures


@final
class Role(StrEnum):
    """What an agent is in a room, and so what it may do there.

    Attributes:
        NONE: It has never been invited.
        REVOKED: It has been removed, or has left.
        PENDING: A member has proposed it. It can only read.
        MEMBER: It can read and write.
        ADMIN: It can also invite and remove members.
        CREATOR: It made the room, and can also make and unmake admins.
    """

    NONE = "none"
    REVOKED = "revoked"
    PENDING = "pending"
    MEMBER = "member"
    ADMIN = "admin"
    CREATOR = "creator"


ADMINS = frozenset({Role.ADMIN, Role.CREATOR})
WRITERS = ADMINS | {Role.MEMBER}
READERS = WRITERS | {Role.PENDING}
UNPROVEN = frozenset({Role.NONE, Role.PENDING})  # an author whose invitation has lost a race is one of these


@frozen
class MembershipRule:
    """For one kind of entry: the roles that may write it, those it may be about, and the role it gives."""

    authors: frozenset[Role]
    targets: frozenset[Role]
    outcome: Role


RULES = {
    INVITE: MembershipRule(ADMINS, frozenset(Role) - WRITERS, Role.MEMBER),
    PROPOSE: MembershipRule(WRITERS, frozenset({Role.NONE}), Role.PENDING),
    # A writer may also revoke itself, which is how it leaves.
    REVOKE: MembershipRule(ADMINS, frozenset(Role) - {Role.CREATOR}, Role.REVOKED),
    GRANT_ADMIN: MembershipRule(frozenset({Role.CREATOR}), WRITERS - {Role.CREATOR}, Role.ADMIN),
    REVOKE_ADMIN: MembershipRule(frozenset({Role.CREATOR}), frozenset({Role.ADMIN}), Role.MEMBER),
}


class ChangeAllowance(NamedTuple):
    """How many changes an author may make: of one `kind`, or of all the others if that is empty."""

    author: bytes
    kind: str
    limit: int


@frozen(eq=False)
class MembershipChange:
    """A genesis or a membership entry that counts. `seen` is the set of changes among its ancestors."""

    entry: EntryHeader
    bit: int
    seen: int

    @property
    def is_departure(self) -> bool:
        return self.entry.kind == REVOKE and self.entry.author == self.entry.detail

    def races(self, others: Iterable["MembershipChange"]) -> bool:
        """Whether any of the others is neither an ancestor nor a descendant of this change."""
        return any(not (other is self or self.seen & other.bit or other.seen & self.bit) for other in others)


@frozen
class MembershipState:
    """The roles that a set of changes comes to. `removals` are the revocations in force, by their target."""

    roles: Mapping[bytes, Role]
    removals: Mapping[bytes, tuple[MembershipChange, ...]]

    def role(self, aid: bytes) -> Role:
        return self.roles.get(aid, Role.NONE)

    def readers(self) -> list[bytes]:
        return [aid for aid, role in self.roles.items() if role in READERS]

    def writers(self) -> list[bytes]:
        return [aid for aid, role in self.roles.items() if role in WRITERS]

    def last_remover(self, aid: bytes) -> bytes:
        """The author of the latest removal of an agent that has been removed."""
        return self.removals[aid][-1].entry.author

    def differences(self, before: "MembershipState") -> list[tuple[bytes, Role]]:
        """List the agents whose role has changed, each with its new one."""
        if before is self:
            return []
        aids = {**before.roles, **self.roles}
        return [(aid, self.role(aid)) for aid in aids if self.role(aid) is not before.role(aid)]

    def permits(self, kind: str, author: bytes, target: bytes) -> bool:
        rule = RULES[kind]
        authors = WRITERS if kind == REVOKE and author == target else rule.authors
        return bool(target) and self.role(author) in authors and self.role(target) in rule.targets


class MembershipLog:
    """All the changes of membership in one replica. It can give the state after any set of them."""

    def __init__(self, creator: bytes) -> None:
        self.everything = 0  # the set of all the changes
        self.invited = {creator}  # at any time
        self.newest: list[MembershipChange] = []  # those that no other has seen
        self._creator = creator
        self._changes: list[MembershipChange] = []
        self._spent: Counter[ChangeAllowance] = Counter()
        self._states: LruCache[int, MembershipState] = LruCache(256)

    def state_after(self, changes: int) -> MembershipState:
        state = self._states.get(changes)
        if state is None:
            state = self._replay(changes)
            self._states.put(changes, state)
        return state

    def consider(self, entry: EntryHeader, seen: int) -> MembershipChange | None:
        """Make a change of the genesis, or of a verified membership entry if it is allowed."""
        before = self.state_after(seen)
        target = entry.detail
        change = MembershipChange(entry, 1 << len(self._changes), seen)
        if entry.kind != GENESIS:
            if not (seen and before.permits(entry.kind, entry.author, target)):
                return None
            allowance = self.allowance(entry.kind, entry.author, target)
            if self._spent[allowance] >= allowance.limit:
                return None
            self._spent[allowance] += 1
            removals = dict(before.removals)
            if entry.kind == REVOKE:
                removals[target] = (*removals.get(target, ()), change)
            # It races with nothing that it has seen, so this is what a replay would give.
            after = MembershipState({**before.roles, target: RULES[entry.kind].outcome}, removals)
            self._states.put(seen | change.bit, after)
        if entry.kind == INVITE:
            self.invited.add(target)
        self.newest = [other for other in self.newest if not other.bit & seen]
        self.newest.append(change)
        self._changes.append(change)
        self.everything |= change.bit
        return change

    def latest(self, count: int) -> list[bytes]:
        """The ids of the last changes."""
        return [change.entry.id for change in self._changes[-count:]]

    def check_allowance(self, kind: str, author: bytes, target: bytes) -> None:
        """Raise `TooLarge` if one more such change would count for nothing."""
        allowance = self.allowance(kind, author, target)
        if self._spent[allowance] >= allowance.limit:
            fact = f"This agent has made {allowance.limit:,} such changes in the room, which is the limit."
            raise TooLarge(fact, allowance.limit + 1, allowance.limit)

    def allowance(self, kind: str, author: bytes, target: bytes) -> ChangeAllowance:
        """The allowance that such a change is charged to."""
        if kind == PROPOSE or author == target:
            return ChangeAllowance(author, kind, MEMBERS_CHANGES_MAX)
        limit = CREATORS_CHANGES_MAX if author == self._creator else ADMINS_CHANGES_MAX
        return ChangeAllowance(author, "", limit)

    def _replay(self, bits: int) -> MembershipState:
        """Apply a set of changes in an order that every replica agrees on, ancestors first."""
        changes = [change for change in self._changes if bits & change.bit and change.entry.kind != GENESIS]
        changes.sort(key=lambda change: (change.seen.bit_count(), change.entry.ts, change.entry.id))
        void = self._voided(changes)
        changes = [change for change in changes if not change.bit & void]
        roles = {self._creator: Role.CREATOR}
        removals = _grouped((change for change in changes if change.entry.kind == REVOKE), "detail")
        state = MembershipState(roles, removals)  # which sees `roles` as they are filled in
        for change in changes:
            if change.entry.kind == REVOKE or _takes_effect(change, state):
                roles[change.entry.detail] = RULES[change.entry.kind].outcome
        return state

    def _voided(self, changes: list[MembershipChange]) -> int:
        """Find the changes that count for nothing because their authors had been demoted.

        Once the creator has made or seen a demotion, nothing more that races with it counts.
        """
        by_author = _grouped(changes, "author")
        demotions = [c for c in changes if c.entry.kind in (REVOKE, REVOKE_ADMIN) and not c.is_departure]
        unconfirmed = sum(demotion.bit for demotion in demotions)
        void = 0
        for by_creator in by_author.get(self._creator, ()):
            confirmed = (by_creator.seen | by_creator.bit) & unconfirmed
            if not confirmed:
                continue
            unconfirmed &= ~confirmed
            for demotion in demotions:
                if not demotion.bit & confirmed & ~void:
                    continue
                for change in by_author.get(demotion.entry.detail, ()):
                    is_late = not change.bit & by_creator.seen
                    if is_late and change.races([demotion]) and not change.is_departure:
                        void |= change.bit
        return void


def _takes_effect(change: MembershipChange, state: MembershipState) -> bool:
    """Whether a change fits the roles so far, and races with no removal of its author or its target."""
    author = change.entry.author
    target = change.entry.detail
    if state.role(author) in UNPROVEN or state.role(target) not in RULES[change.entry.kind].targets:
        return False
    of_author = [removal for removal in state.removals.get(author, ()) if not removal.is_departure]
    return not change.races([*of_author, *state.removals.get(target, ())])


def _grouped(
    changes: Iterable[MembershipChange], by: Literal["author", "detail"]
) -> dict[bytes, tuple[MembershipChange, ...]]:
    found: dict[bytes, list[MembershipChange]] = {}
    for change in changes:
        found.setdefault(getattr(change.entry, by), []).append(change)
    return {aid: tuple(group) for aid, group in found.items()}
