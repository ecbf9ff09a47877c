"""Who is in a room, as a function of a set of membership entries.

A set is a number, with a bit for each change. An entry is a change only if its author had the right by
the changes among its own ancestors. Two changes race when neither descends from the other. Times and
parents can be backdated, so a race is never won by being early: removal wins.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Literal, final

from attrs import frozen

from a2al.core.bounded import LruCache
from a2al.core.errors import TooLarge
from a2al.core.rooms.entries import GENESIS, GRANT_ADMIN, INVITE, PROPOSE, REVOKE, REVOKE_ADMIN, EntryHeader

# Each author has allowances of its own, so that none can use up another's.
CREATORS_CHANGES_MAX, ADMINS_CHANGES_MAX, MEMBERS_CHANGES_MAX = 10_000, 2_000, 32


@final
class Role(StrEnum):
    """`pending`: proposed by a member, and able only to read. `revoked`: removed, or gone."""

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
class Rule:
    authors: frozenset[Role]
    targets: frozenset[Role]
    outcome: Role


RULES = {
    INVITE: Rule(ADMINS, frozenset(Role) - WRITERS, Role.MEMBER),
    PROPOSE: Rule(WRITERS, frozenset({Role.NONE}), Role.PENDING),
    REVOKE: Rule(ADMINS, frozenset(Role) - {Role.CREATOR}, Role.REVOKED),  # and a writer may revoke itself
    GRANT_ADMIN: Rule(frozenset({Role.CREATOR}), WRITERS - {Role.CREATOR}, Role.ADMIN),
    REVOKE_ADMIN: Rule(frozenset({Role.CREATOR}), frozenset({Role.ADMIN}), Role.MEMBER),
}


@frozen(eq=False)
class Change:
    """`seen` is the set of changes among the entry's ancestors."""

    entry: EntryHeader
    bit: int
    seen: int

    @property
    def is_departure(self) -> bool:
        return self.entry.kind == REVOKE and self.entry.author == self.entry.detail

    def races(self, others: Iterable["Change"]) -> bool:
        return any(not (other is self or self.seen & other.bit or other.seen & self.bit) for other in others)


@frozen
class MembershipState:
    """What a set of changes comes to. `removals` are the revocations in force, by their target."""

    roles: Mapping[bytes, Role]
    removals: Mapping[bytes, tuple[Change, ...]]

    def role(self, aid: bytes) -> Role:
        return self.roles.get(aid, Role.NONE)

    def differences(self, before: "MembershipState") -> list[tuple[bytes, Role]]:
        aids = () if before is self else {**before.roles, **self.roles}
        return [(aid, self.role(aid)) for aid in aids if self.role(aid) is not before.role(aid)]

    def permits(self, kind: str, author: bytes, target: bytes) -> bool:
        rule = RULES[kind]
        authors = WRITERS if kind == REVOKE and author == target else rule.authors
        return bool(target) and self.role(author) in authors and self.role(target) in rule.targets


class Membership:
    def __init__(self, creator: bytes) -> None:
        self.everything = 0
        self.invited = {creator}  # at any time
        self.newest: list[Change] = []  # those that no other has seen
        self._creator = creator
        self._changes: list[Change] = []
        self._spent: Counter[tuple[bytes, str]] = Counter()
        self._standings: LruCache[int, MembershipState] = LruCache(256)

    def standing(self, changes: int) -> MembershipState:
        if (standing := self._standings.get(changes)) is None:
            self._standings.put(changes, standing := self._replay(changes))
        return standing

    def consider(self, entry: EntryHeader, seen: int) -> Change | None:
        """Make a change of the genesis, or of a verified membership entry if it is allowed."""
        before, target = self.standing(seen), entry.detail
        change = Change(entry, 1 << len(self._changes), seen)
        if entry.kind != GENESIS:
            if not (seen and before.permits(entry.kind, entry.author, target)):
                return None
            account, limit = self.allowance(entry.kind, entry.author, target)
            if self._spent[account] >= limit:
                return None
            self._spent[account] += 1
            removals = dict(before.removals)
            if entry.kind == REVOKE:
                removals[target] = (*removals.get(target, ()), change)
            # It races with nothing that it has seen, so this is what a replay would give.
            after = MembershipState({**before.roles, target: RULES[entry.kind].outcome}, removals)
            self._standings.put(seen | change.bit, after)
        if entry.kind == INVITE:
            self.invited.add(target)
        self.newest = [*(one for one in self.newest if not one.bit & seen), change]
        self._changes.append(change)
        self.everything |= change.bit
        return change

    def latest(self, count: int) -> list[bytes]:
        return [change.entry.id for change in self._changes[-count:]]

    def check_allowance(self, kind: str, author: bytes, target: bytes) -> None:
        account, limit = self.allowance(kind, author, target)
        if self._spent[account] >= limit:
            fact = f"This agent has made {limit:,} such changes in the room, which is the limit."
            raise TooLarge(fact, limit + 1, limit)

    def allowance(self, kind: str, author: bytes, target: bytes) -> tuple[tuple[bytes, str], int]:
        if kind == PROPOSE or author == target:
            return (author, kind), MEMBERS_CHANGES_MAX
        return (author, ""), CREATORS_CHANGES_MAX if author == self._creator else ADMINS_CHANGES_MAX

    def _replay(self, bits: int) -> MembershipState:
        changes = [change for change in self._changes if bits & change.bit and change.entry.kind != GENESIS]
        changes.sort(key=lambda change: (change.seen.bit_count(), change.entry.ts, change.entry.id))
        void = self._voided(changes)
        changes = [change for change in changes if not change.bit & void]
        roles = {self._creator: Role.CREATOR}
        standing = MembershipState(
            roles, removals := _grouped((c for c in changes if c.entry.kind == REVOKE), "detail")
        )
        for change in changes:
            rule, author, target = RULES[change.entry.kind], change.entry.author, change.entry.detail
            oustings = [removal for removal in removals.get(author, ()) if not removal.is_departure]
            stands = standing.role(author) not in UNPROVEN and standing.role(target) in rule.targets
            if change.entry.kind == REVOKE or (
                stands and not change.races([*oustings, *removals.get(target, ())])
            ):
                roles[target] = rule.outcome
        return standing

    def _voided(self, changes: list[Change]) -> int:
        """Once the creator has made or seen a demotion, nothing more that races with it counts."""
        by_author, void = _grouped(changes, "author"), 0
        demotions = [c for c in changes if c.entry.kind in (REVOKE, REVOKE_ADMIN) and not c.is_departure]
        unheeded = sum(demotion.bit for demotion in demotions)
        for ruling in by_author.get(self._creator, ()):
            if heeded := (ruling.seen | ruling.bit) & unheeded:
                unheeded &= ~heeded
                for demotion in (one for one in demotions if one.bit & heeded & ~void):
                    late = (c for c in by_author.get(demotion.entry.detail, ()) if not c.bit & ruling.seen)
                    void |= sum(c.bit for c in late if c.races([demotion]) and not c.is_departure)
        return void


def _grouped(changes: Iterable[Change], by: Literal["author", "detail"]) -> dict[bytes, tuple[Change, ...]]:
    found: dict[bytes, list[Change]] = {}
    for change in changes:
        found.setdefault(getattr(change.entry, by), []).append(change)
    return {aid: tuple(group) for aid, group in found.items()}
