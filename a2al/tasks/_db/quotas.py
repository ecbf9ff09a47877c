"""What limits a seller's intake: the quotes that are open, and the counts for each UTC day.

Free work and paid work each have the whole of every limit. A paid task that fails gives back what it took,
and counts only against the identities that ordered it.
"""

from collections.abc import Iterable
from sqlite3 import Connection
from typing import Any, Literal

from attrs import astuple, frozen

from a2al._app_support import canonical_json
from a2al.tasks._db import shop
from a2al.tasks._errors import Refused
from a2al.tasks._services import SellerTerms, Service
from a2al.tasks._wire import QUOTE_LIFETIME_S

QUOTES_FOR_ONE_MAX = 256
QUOTES_IN_ALL_MAX = 100_000
SWEPT_AT_ONCE = 16

Account = Literal["free", "paid", "failed"]  # the kind of work that reported units are counted under

EVER = ""  # in place of a day
IDENTITIES_SHOWN = 100
_BUDGETS: dict[Account, str] = {"free": "free", "paid": "", "failed": "failed"}  # as subjects of counts


@frozen
class Deal:
    """A quote as the seller stores it. One that is taken up becomes a task, which keeps these terms.

    `caller` and `payer` are None where anyone who has the id may be that. `requirement` is x402's, as JSON.
    """

    quote_id: str
    service: str
    input_hash: str
    caller: str | None
    payer: str | None
    price: str
    requirement: str | None

    @property
    def is_free(self) -> bool:
        return self.price == "0"

    @property
    def identities(self) -> list[str]:
        """Those whose daily quotas it counts against.

        A new AID costs nothing, so a wallet has one quota under all that it uses.
        """
        identities = [self.caller] if self.caller else []
        if self.payer:
            identities.append(f"wallet:{self.payer}")
        return identities


def add_quote(db: Connection, now: float, deal: Deal, source: str) -> None:
    """Store a quote, and drop a few that have expired. Raise `Refused` if too many are open.

    Asking costs nothing, so where others may have used up the capacity, a paid quote replaces an old one.
    """
    sweep = "DELETE FROM quotes WHERE id IN (SELECT id FROM quotes WHERE expires_at <= ? LIMIT ?)"
    db.execute(sweep, (now, SWEPT_AT_ONCE))
    query = (
        "SELECT count(*), (SELECT quotes FROM shop) FROM quotes "
        "WHERE source = ? AND expires_at > ? AND (price = '0') = ?"
    )
    for_one, in_all = db.execute(query, (source, now, deal.is_free)).fetchone()
    if (for_one >= QUOTES_FOR_ONE_MAX and deal.caller) or (in_all >= QUOTES_IN_ALL_MAX and deal.is_free):
        raise Refused("Too many quotes are open. Use one, or wait for one to expire.", "too_many_quotes", 429)
    if for_one >= QUOTES_FOR_ONE_MAX:  # of an IP address, which many buyers may share
        oldest = "SELECT id FROM quotes WHERE source = ? AND expires_at > ? ORDER BY expires_at LIMIT 1"
        db.execute(f"DELETE FROM quotes WHERE id = ({oldest})", (source, now))
    elif in_all >= QUOTES_IN_ALL_MAX:
        oldest = "SELECT id FROM quotes ORDER BY price != '0', expires_at LIMIT 1"
        db.execute(f"DELETE FROM quotes WHERE id = ({oldest})")
    db.execute(
        "INSERT INTO quotes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (*astuple(deal), now + QUOTE_LIFETIME_S, source),
    )


def find_quote(db: Connection, now: float, id: str) -> Deal:
    row = db.execute("SELECT * FROM checked_quotes WHERE id = ? AND expires_at > ?", (id, now)).fetchone()
    if not row:
        raise Refused("There is no such quote, or its 15 minutes are over. Ask again.", "quote_expired", 410)
    *terms, _expires_at, _source = row
    return Deal(*terms)


def remove_quote(db: Connection, id: str) -> None:
    db.execute("DELETE FROM quotes WHERE id = ?", (id,))


def day(now: float) -> str:
    return canonical_json.timestamp(now)[:10]


def count(db: Connection, day: str, kind: str, subject: str) -> Any:
    query = "SELECT count FROM checked_counts WHERE day = ? AND kind = ? AND subject = ?"
    row = db.execute(query, (day, kind, subject)).fetchone()
    return row[0] if row else 0


def add_count(db: Connection, day: str, kind: str, subject: str, more: float = 1) -> None:
    db.execute(
        "INSERT INTO counts VALUES (?, ?, ?, ?) "
        "ON CONFLICT (day, kind, subject) DO UPDATE SET count = count + excluded.count",
        (day, kind, subject, more),
    )


def largest(db: Connection, day: str, kind: str) -> dict[str, int]:
    """The highest counts of one kind, by subject."""
    query = "SELECT subject, count FROM checked_counts WHERE day = ? AND kind = ? ORDER BY count DESC LIMIT ?"
    return dict(db.execute(query, (day, kind, IDENTITIES_SHOWN)))


def check(db: Connection, now: float, service: Service, deal: Deal, terms: SellerTerms) -> None:
    """Raise `Refused` if the seller is paused, or a quota that this deal needs is spent for today."""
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
    """Count an accepted task against its service and its buyer."""
    for kind, subject in _subjects(deal):
        add_count(db, day(accepted_at), kind, subject)
        if deal.is_free:
            add_count(db, day(accepted_at), f"free {kind}", subject)
    for period in (day(accepted_at), EVER):
        add_count(db, period, "origin", origin)


def give_back(db: Connection, accepted_at: float, deal: Deal) -> None:
    """Return what a paid task took, since it has failed."""
    for kind, subject in _subjects(deal):
        add_count(db, day(accepted_at), f"failed {kind}", subject)


def spent(db: Connection, now: float, account: Account) -> float:
    """The units that handlers have reported today, under one account."""
    units: float = count(db, day(now), "budget", _BUDGETS[account])
    return units


def spend(db: Connection, now: float, deal: Deal, units: float, account: Account) -> None:
    if not units:
        return
    add_count(db, day(now), "budget", _BUDGETS[account], units)
    if account == "failed":
        for identity in deal.identities:
            add_count(db, day(now), "failed units", identity, units)


def pause_if_spent(db: Connection, now: float, budget: float) -> str | None:
    """Pause the seller if a budget is spent. Return the reason, if the pause begins now."""
    if spent(db, now, "paid") >= budget and not shop.is_paused(db, is_free=False):
        reason = "budget"
    elif spent(db, now, "free") >= budget and not shop.is_paused(db, is_free=True):
        reason = "free_budget"
    else:
        return None
    shop.set_paused(db, now, reason)
    return reason


def resume(db: Connection, now: float, budget: float) -> None:
    """End a pause. A budget that is spent begins again, or the first report would undo this."""
    for account in ("free", "paid"):
        units = spent(db, now, account)
        if units >= budget:
            add_count(db, day(now), "budget", _BUDGETS[account], -units)
    shop.set_paused(db, now, None)


def slots(db: Connection, now: float, services: Iterable[Service]) -> dict[str, Any]:
    """Today's use of each service's slots. For a service that has a price, it is of the paid tasks."""

    def of(service: Service) -> dict[str, int]:
        limit = service.limits.daily_slots
        is_free = not service.price
        used = _used(db, day(now), "service", service.name, is_free=is_free)
        is_paused = shop.is_paused(db, is_free=is_free)
        return {"daily_slots": limit, "used": used, "left": max(limit - used, 0), "paused": is_paused}

    each = {one.name: of(one) for one in services}
    return {"day": day(now), "paused": all(one["paused"] for one in each.values()), "services": each}


def _subjects(deal: Deal) -> list[tuple[str, str]]:
    return [("service", deal.service), *(("identity", one) for one in deal.identities)]


def _used(db: Connection, day: str, kind: str, subject: str, *, is_free: bool) -> int:
    """Count the free tasks, or else the paid ones that have not failed."""
    free: int = count(db, day, f"free {kind}", subject)
    if is_free:
        return free
    return int(count(db, day, kind, subject) - free - count(db, day, f"failed {kind}", subject))


def _has_failed_too_much(db: Connection, day: str, identity: str, terms: SellerTerms) -> bool:
    tasks = count(db, day, "failed identity", identity)
    units = count(db, day, "failed units", identity)
    return bool(tasks >= terms.daily_tasks or units >= terms.daily_budget)
