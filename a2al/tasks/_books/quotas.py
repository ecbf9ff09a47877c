"""Counts for each UTC day, and the limits on them."""

from collections.abc import Iterable
from sqlite3 import Connection
from typing import Any

from a2al import _documents as documents
from a2al.tasks._books import shop
from a2al.tasks._errors import Refused
from a2al.tasks._services import Service

EVER = ""  # in place of a day
IDENTITIES_SHOWN = 100
_BUDGET = "budget", ""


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


def check(db: Connection, now: float, service: Service, identities: Iterable[str], daily_tasks: int) -> None:
    if shop.paused(db):
        raise Refused("The seller is paused, and takes no work until its owner resumes it.", "paused", 503)
    for identity in identities:
        if count(db, day(now), "identity", identity) >= daily_tasks:
            message = f"{identity} has had its {daily_tasks} tasks for today. The day ends at 00:00 UTC."
            raise Refused(message, "quota_spent", 429)
    if count(db, day(now), "service", service.name) >= service.limits.daily_slots:
        raise Refused(f"{service.name} has no slot left today. The day ends at 00:00 UTC.", "no_slots", 429)


def take(db: Connection, now: float, service: str, identities: Iterable[str], origin: str) -> None:
    for identity in identities:
        add(db, day(now), "identity", identity)
    add(db, day(now), "service", service)
    for period in (day(now), EVER):
        add(db, period, "origin", origin)


def spent(db: Connection, now: float) -> float:
    units: float = count(db, day(now), *_BUDGET)
    return units


def spend(db: Connection, now: float, units: float, budget: float) -> None:
    add(db, day(now), *_BUDGET, units)
    if spent(db, now) >= budget and not shop.paused(db):
        shop.set_paused(db, now, "budget")


def resume(db: Connection, now: float, budget: float) -> None:
    """A budget that is spent begins again, or the first report would undo this."""
    if (units := spent(db, now)) >= budget:
        add(db, day(now), *_BUDGET, -units)
    shop.set_paused(db, now, None)


def slots(db: Connection, now: float, services: Iterable[Service]) -> dict[str, Any]:
    def of(service: Service) -> dict[str, int]:
        used, limit = count(db, day(now), "service", service.name), service.limits.daily_slots
        return {"daily_slots": limit, "used": used, "left": max(limit - used, 0)}

    return {
        "day": day(now),
        "paused": bool(shop.paused(db)),
        "services": {one.name: of(one) for one in services},
    }
