"""Who is in a room, as a function of a set of membership entries.

A set is a number, with a bit for each change. An entry is a change only if its author had the right by
the changes among its own ancestors. Two changes race when neither descends from the other. Times and
parents can be backdated, so a race is never won by being early: removal wins.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import final

from attrs import frozen

from a2al.core.bounded import Recent
from a2al.core.rooms.entries import GENESIS, GRANT_ADMIN, INVITE, PROPOSE, REVOKE, REVOKE_ADMIN, Outline

CHANGES_MAX = 10_000
BY_MEMBERS_MAX = 2_000  # of those, the proposals and departures, which need no admin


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

    entry: Outline
    bit: int
    seen: int

    def races(self, others: Iterable["Change"]) -> bool:
        return any(not (other is self or self.seen & other.bit or other.seen & self.bit) for other in others)


@frozen
class Standing:
    """What a set of changes comes to. `removals` are the revocations in force, by their target."""

    roles: Mapping[bytes, Role]
    removals: Mapping[bytes, tuple[Change, ...]]

    def role(self, aid: bytes) -> Role:
        return self.roles.get(aid, Role.NONE)

    def differences(self, before: "Standing") -> list[tuple[bytes, Role]]:
        aids = () if before is self else {**before.roles, **self.roles}
        return [(aid, self.role(aid)) for aid in aids if self.role(aid) is not before.role(aid)]

    def permits(self, kind: str, author: bytes, target: bytes) -> bool:
        rule = RULES[kind]
        authors = WRITERS if kind == REVOKE and author == target else rule.authors
        return bool(target) and self.role(author) in authors and self.role(target) in rule.targets


class Membership:
    def __init__(self, creator: bytes) -> None:
        self.everything = 0
        self._creator = creator
        self._changes: list[Change] = []
        self._by_members = 0
        self._standings: Recent[int, Standing] = Recent(256)

    def standing(self, changes: int) -> Standing:
        if (standing := self._standings.get(changes)) is None:
            self._standings.put(changes, standing := self._replay(changes))
        return standing

    def consider(self, entry: Outline, seen: int) -> Change | None:
        """Make a change of the genesis, or of a verified membership entry if it is allowed."""
        before, target = self.standing(seen), entry.detail
        change = Change(entry, 1 << len(self._changes), seen)
        if entry.kind != GENESIS:
            by_member = before.role(entry.author) not in ADMINS
            if not (seen and before.permits(entry.kind, entry.author, target)):
                return None
            if len(self._changes) >= CHANGES_MAX or self._by_members + by_member > BY_MEMBERS_MAX:
                return None
            self._by_members += by_member
            removals = dict(before.removals)
            if entry.kind == REVOKE:
                removals[target] = (*removals.get(target, ()), change)
            # It races with nothing that it has seen, so this is what a replay would give.
            after = Standing({**before.roles, target: RULES[entry.kind].outcome}, removals)
            self._standings.put(seen | change.bit, after)
        self._changes.append(change)
        self.everything |= change.bit
        return change

    def _replay(self, bits: int) -> Standing:
        changes = [change for change in self._changes if bits & change.bit and change.entry.kind != GENESIS]
        changes.sort(key=lambda change: (change.seen.bit_count(), change.entry.ts, change.entry.id))
        demotions = _by_target(
            c for c in changes if c.entry.author == self._creator and c.entry.kind in (REVOKE, REVOKE_ADMIN)
        )
        changes = [
            c
            for c in changes
            if c.entry.author == c.entry.detail or not c.races(demotions.get(c.entry.author, ()))
        ]
        roles = {self._creator: Role.CREATOR}
        standing = Standing(roles, removals := _by_target(c for c in changes if c.entry.kind == REVOKE))
        for change in changes:
            kind, author, target = change.entry.kind, change.entry.author, change.entry.detail
            overruled = change.races([*removals.get(author, ()), *removals.get(target, ())])
            if kind == REVOKE or (not overruled and standing.permits(kind, author, target)):
                roles[target] = RULES[kind].outcome
        return standing


def _by_target(changes: Iterable[Change]) -> dict[bytes, tuple[Change, ...]]:
    found: dict[bytes, tuple[Change, ...]] = {}
    for change in changes:
        found[change.entry.detail] = (*found.get(change.entry.detail, ()), change)
    return found
