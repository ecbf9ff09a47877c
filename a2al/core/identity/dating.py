"""Choosing the date of an agent's proof, when some of its proofs were issued under a wrong clock.

Peers refuse a proof that is dated ahead, and prefer the latest of the rest. So one key may need two proofs:
one for now, and one for when the date of a replaced key's proof arrives. Moving between them loses nothing,
since the key stays the same. A delegation from here whose `proof` is empty has yet to be signed by the
master key.
"""

from collections.abc import Iterable, Sequence

from a2al.core.identity.delegation import ISSUED_AHEAD_MAX_S, Delegation, is_ahead

DUE_BEFORE_S = ISSUED_AHEAD_MAX_S - 60  # so that peers whose clocks are a minute slow take the proof too


def date_after(delegations: Iterable[Delegation], wall: float) -> int:
    """Choose the date for a new proof: now, and after each of these that is not dated ahead."""
    dates = [delegation.issued_at + 1 for delegation in delegations]
    return max([int(wall), *(date for date in dates if not is_ahead(date, wall))])


def redated(delegation: Delegation, issued_at: int) -> Delegation:
    """Make an unsigned delegation with the same key and lifetime, from another date."""
    expires_at = 0
    if delegation.expires_at:
        expires_at = issued_at + max(delegation.expires_at - delegation.issued_at, 1)
    return Delegation(delegation.aid, delegation.key, issued_at, expires_at)


def delegation_for_now(current: Delegation, retired: Sequence[Delegation], wall: float) -> Delegation:
    """Choose what the current key should show: its latest proof whose date has come, or else a new one."""
    other_keys = [one for one in retired if one.key != current.key]
    usable = [
        one
        for one in retired
        if one.key == current.key and _is_due(one.issued_at, wall) and not one.has_expired(wall)
    ]
    if not is_ahead(current.issued_at, wall):
        usable.insert(0, current)
    best = max(usable, key=lambda delegation: delegation.issued_at, default=None)
    if best is None or any(_outranks(other, best, wall) for other in other_keys):
        return redated(current, date_after(other_keys, wall))
    return best


def delegation_for_later(current: Delegation, retired: Sequence[Delegation]) -> Delegation | None:
    """Give the proof that the current key lacks, if a replaced key would supersede it before it expires."""
    own_date = max(one.issued_at for one in [current, *retired] if one.key == current.key)
    other_date = max((one.issued_at for one in retired if one.key != current.key), default=-1)
    if other_date < own_date or current.has_expired(other_date):
        return None
    return redated(current, other_date + 1)


def next_change_at(current: Delegation, retired: Iterable[Delegation], wall: float) -> int | None:
    """Give the next time at which `delegation_for_now` may answer differently."""
    later = [delegation.issued_at for delegation in retired if delegation.issued_at >= current.issued_at]
    times = [date - DUE_BEFORE_S for issued_at in later for date in (issued_at, issued_at + 1)]
    return min((time for time in times if time > wall), default=None)


def _outranks(other: Delegation, own: Delegation, wall: float) -> bool:
    """Whether another key's proof is as late as ours, and a proof dated after it could be used now."""
    return own.issued_at <= other.issued_at and _is_due(other.issued_at + 1, wall)


def _is_due(issued_at: int, wall: float) -> bool:
    return issued_at - DUE_BEFORE_S <= wall
