"""The stored times by which things expire, and mending those that a wrong clock may have written.

`node.unchecked_since` is the earliest time that may have been stored while no peer had confirmed the clock.
"""

from sqlite3 import Connection

from a2al.core.messages.letters import LIFETIME_S


def unchecked_since(db: Connection) -> float | None:
    since: float | None = db.execute("SELECT unchecked_since FROM node").fetchone()[0]
    return since


def mark_unchecked(db: Connection, since: float) -> None:
    db.execute("UPDATE node SET unchecked_since = min(coalesce(unchecked_since, ?1), ?1)", [since])


def mark_checked(db: Connection, since: float | None, wall: float) -> None:
    """The clock is right. Whatever was dated `since` or later, or ahead, starts its lifetime again now."""
    db.execute("UPDATE node SET unchecked_since = NULL")
    if since is None:
        return
    times = {"since": min(since, wall), "now": wall, "lifetime": LIFETIME_S}
    for statement in (
        "UPDATE outbox SET expires_at = :now + :lifetime WHERE expires_at >= :since + :lifetime",
        "UPDATE parcels SET expires_at = :now + expires_at - received_at, received_at = :now "
        "WHERE received_at >= :since",
        "UPDATE releases SET expires_at = :now + :lifetime WHERE expires_at >= :since + :lifetime",
        "UPDATE messages SET logged_at = :now WHERE logged_at >= :since",
        "UPDATE polled SET taken_at = :now WHERE taken_at >= :since",
        "UPDATE receipts SET owed_at = :now WHERE owed_at >= :since",
        # Moving any other contact's time forward would make a2ald's answer, which is on its way, look stale.
        "UPDATE correspondents SET changed_at = :now "
        "WHERE changed_at > :now OR (state = 'in_pending' AND changed_at >= :since)",
        "UPDATE inbox SET due_at = :now + due_at - deferred_at, deferred_at = :now "
        "WHERE state = 'deferred' AND deferred_at > :now",
    ):
        db.execute(statement, times)
