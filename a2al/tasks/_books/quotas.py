"""Counts for each UTC day, and the limits on them.

Free work and paid work each have the whole of every limit. A paid task that fails gives back what it took,
and counts only against the identities that ordered it.
"""

from collections.abc import Iterable
from sqlite3 import Connection
from typing import Any, Literal

from a2al._app_support import canonical_json as documents
from a2al.tasks._books import shop
from a2al.tasks._books.quotes import Deal
from a2al.tasks._errors import Refused
from a2al.tasks._services import Service
from a2al.tasks._terms import Terms

Account = Literal["free", "paid", "failed"]

EVER = ""  # in place of a day
IDENTITIES_SHOWN = 100
_BUDGETS: dict[Account, str] = {"free": "free", "paid": "", "failed": "failed"}  # as subjects of counts


def day(now: float) -> str:
    return documents.timestamp(now)[:10]


def count(db: Connection, day: str, kind: str, subject: str) -> Any:
    query = "SELECT count FROM checked_counts WHERE day = ? AND kind = ? AND subject = ?"
    return (db.execute(query, (day, kind, subject)).fetchone() or [0])[0]


def add(db: Connection, day: str, kind: str, subject: str, more: float = 1) -> None:
    db.execute(
        "INSERT INTO counts VALUES (?, ?, ?, ?) "
        "ON CONFLICT (day, kind, subject) DO UPDATE SET count = count + excluded.count",
        (day, kind, subject, more),
    )


def largest(db: Connection, day: str, kind: str) -> dict[str, int]:
    query = "SELECT subject, count FROM checked_counts WHERE day = ? AND kind = ? ORDER BY count DESC LIMIT ?"
    return dict(db.execute(query, (day, kind, IDENTITIES_SHOWN)))


def check(db: Connection, now: float, service: Service, deal: Deal, terms: Terms) -> None:
    """Refuse a deal for which there is no room today."""
    today = day(now)
    if shop.is_paused(db, is_free=deal.is_free):
        work = "free work" if shop.paused(db) == "free_budget" else "work"
        raise Refused(f"The seller is paused, and takes no {work} until its owner resumes it.", "paused", 503)
    for identity in deal.identities:
        if _used(db, today, "identity", identity, is_free=deal.is_free) >= terms.daily_tasks:
            had = f"its {terms.daily_tasks} {'free' if deal.is_free else 'paid'} tasks"
        elif not deal.is_free and _has_failed_too_much(db, today, identity, terms):
            had = "too much failed work"
        else:
            continue
        raise Refused(f"{identity} has had {had} for today. The day ends at 00:00 UTC.", "quota_spent", 429)
    if _used(db, today, "service", service.name, is_free=deal.is_free) >= service.limits.daily_slots:
        raise Refused(f"{service.name} has no slot left today. The day ends at 00:00 UTC.", "no_slots", 429)


def take(db: Connection, accepted_at: float, deal: Deal, origin: str) -> None:
    for kind, subject in _subjects(deal):
        add(db, day(accepted_at), kind, subject)
        if deal.is_free:
            add(db, day(accepted_at), f"free {kind}", subject)
    for period in (day(accepted_at), EVER):
        add(db, period, "origin", origin)


def give_back(db: Connection, accepted_at: float, deal: Deal) -> None:
    """Return what a paid task took, since it has failed."""
    for kind, subject in _subjects(deal):
        add(db, day(accepted_at), f"failed {kind}", subject)


def spent(db: Connection, now: float, account: Account) -> float:
    units: float = count(db, day(now), "budget", _BUDGETS[account])
    return units


def spend(db: Connection, now: float, deal: Deal, units: float, account: Account) -> None:
    if not units:
        return
    add(db, day(now), "budget", _BUDGETS[account], units)
    if account == "failed":
        for identity in deal.identities:
            add(db, day(now), "failed units", identity, units)


def pause_if_spent(db: Connection, now: float, budget: float) -> str | None:
    """The reason for a pause that begins now."""
    if spent(db, now, "paid") >= budget and not shop.is_paused(db, is_free=False):
        reason = "budget"
    elif spent(db, now, "free") >= budget and not shop.is_paused(db, is_free=True):
        reason = "free_budget"
    else:
        return None
    shop.set_paused(db, now, reason)
    return reason


def resume(db: Connection, now: float, budget: float) -> None:
    """A budget that is spent begins again, or the first report would undo this."""
    for account in ("free", "paid"):
        if (units := spent(db, now, account)) >= budget:
            add(db, day(now), "budget", _BUDGETS[account], -units)
    shop.set_paused(db, now, None)


def slots(db: Connection, now: float, services: Iterable[Service]) -> dict[str, Any]:
    """For a service that has a price, these are of its paid tasks."""

    def of(service: Service) -> dict[str, int]:
        limit, is_free = service.limits.daily_slots, not service.price
        used = _used(db, day(now), "service", service.name, is_free=is_free)
        is_paused = shop.is_paused(db, is_free=is_free)
        return {"daily_slots": limit, "used": used, "left": max(limit - used, 0), "paused": is_paused}

    each = {one.name: of(one) for one in services}
    return {"day": day(now), "paused": all(one["paused"] for one in each.values()), "services": each}


def _subjects(deal: Deal) -> list[tuple[str, str]]:
    return [("service", deal.service), *(("identity", one) for one in deal.identities)]


def _used(db: Connection, day: str, kind: str, subject: str, *, is_free: bool) -> int:
    """The free tasks, or else the paid ones that have not failed."""
    free: int = count(db, day, f"free {kind}", subject)
    if is_free:
        return free
    return int(count(db, day, kind, subject) - free - count(db, day, f"failed {kind}", subject))


def _has_failed_too_much(db: Connection, day: str, identity: str, terms: Terms) -> bool:
    tasks, units = count(db, day, "failed identity", identity), count(db, day, "failed units", identity)
    return bool(tasks >= terms.daily_tasks or units >= terms.daily_budget)
