"""Which date an agent's proof should have, when some of its proofs were issued under a wrong clock.

Peers refuse a proof that is dated ahead, and prefer the latest of the rest. So one key may need two proofs:
one for now, and one for when the date of a replaced key's proof arrives. Moving between them loses nothing,
since the key stays the same. A grant from here whose `proof` is empty has yet to be signed by the master key.
"""

from collections.abc import Iterable, Sequence

from a2al.core.identity.delegation import ISSUED_AHEAD_MAX_S, Delegation, is_ahead

DUE_BEFORE_S = ISSUED_AHEAD_MAX_S - 60  # so that peers whose clocks are a minute slow take the proof too


def date_after(grants: Iterable[Delegation], wall: float) -> int:
    """The date for a new proof: now, and after each of these that is not dated ahead."""
    dates = [grant.issued_at + 1 for grant in grants]
    return max([int(wall), *(date for date in dates if not is_ahead(date, wall))])


def redated(grant: Delegation, issued_at: int) -> Delegation:
    """The same key and lifetime, from another date."""
    expires_at = grant.expires_at and issued_at + max(grant.expires_at - grant.issued_at, 1)
    return Delegation(grant.aid, grant.key, issued_at, expires_at)


def grant_for_now(current: Delegation, retired: Sequence[Delegation], wall: float) -> Delegation:
    """What the current key should show: the latest of its proofs whose date has come, or else a new one."""
    rivals = [grant for grant in retired if grant.key != current.key]
    usable = [
        grant
        for grant in retired
        if grant.key == current.key and _is_due(grant.issued_at, wall) and not grant.has_expired(wall)
    ]
    if not is_ahead(current.issued_at, wall):
        usable.insert(0, current)
    best = max(usable, key=lambda grant: grant.issued_at, default=None)
    if best is None:
        return redated(current, date_after(rivals, wall))
    if any(best.issued_at <= rival.issued_at and _is_due(rival.issued_at + 1, wall) for rival in rivals):
        return redated(current, date_after(rivals, wall))
    return best


def grant_for_later(current: Delegation, retired: Sequence[Delegation]) -> Delegation | None:
    """The proof that the current key lacks, if a replaced key would otherwise supersede it in its life."""
    own = max(grant.issued_at for grant in [current, *retired] if grant.key == current.key)
    rival = max((grant.issued_at for grant in retired if grant.key != current.key), default=-1)
    if rival < own or current.has_expired(rival):
        return None
    return redated(current, rival + 1)


def next_change_at(current: Delegation, retired: Iterable[Delegation], wall: float) -> int | None:
    """The next time at which `grant_for_now` may give another answer."""
    later = [grant.issued_at for grant in retired if grant.issued_at >= current.issued_at]
    times = [date - DUE_BEFORE_S for issued_at in later for date in (issued_at, issued_at + 1)]
    return min((time for time in times if time > wall), default=None)


def _is_due(issued_at: int, wall: float) -> bool:
    return issued_at - DUE_BEFORE_S <= wall
