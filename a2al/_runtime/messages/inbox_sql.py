"""The messages that are not done. Triggers keep count of the room that they take."""

import json
from collections.abc import Collection
from sqlite3 import Connection
from typing import Literal

from attrs import frozen

from a2al._runtime.messages.history_sql import LETTER, read_letter
from a2al.core.identity.aid import AID
from a2al.core.messages import routes
from a2al.core.messages.intake import Usage, charge
from a2al.core.messages.letters import Kind, Letter
from a2al.core.messages.routes import Route

InboxState = Literal["unread", "taken", "held", "deferred"]

_CHECKED_PEER = "(SELECT peer FROM checked_inbox AS c WHERE c.agent = ?1 AND c.position = inbox.position)"
_POSITION = "(SELECT position FROM messages WHERE agent = ?1 AND id = ?2 AND outgoing = 0)"


@frozen
class Item:
    """`answers` is the id of a message of ours to this sender, if the letter is a reply to one."""

    letter: Letter
    sender: AID
    position: int
    state: InboxState
    attempts: int
    answers: str | None


def add(
    db: Connection,
    agent: bytes,
    peer: AID,
    position: int,
    letter: Letter,
    answers: str | None,
    route: Route | None = None,
) -> None:
    """With a `route`, it is charged to the room that strangers share, and to each origin on that route."""
    size = charge(letter.body, letter.attachment)
    row = [agent, position, bytes(peer), size, answers, None if route is None else json.dumps(route)]
    db.execute("INSERT INTO inbox VALUES (?, ?, ?, ?, ?, 'unread', 0, NULL, 0, ?)", row)


def usage(db: Connection, agent: bytes, peer: AID, route: Route) -> Usage:
    accounts = routes.accounts(route)
    keys = [bytes(peer), b"", b"strangers", *(account.encode() for account in accounts)]
    places = ", ".join("?" for _ in keys)
    query = f"SELECT peer, bytes FROM checked_inbox_usage WHERE agent = ? AND peer IN ({places})"
    used = dict(db.execute(query, [agent, *keys]).fetchall())
    sender, total, strangers, *by_origin = (used.get(key, 0) for key in keys)
    return Usage(sender, total, strangers, dict(zip(accounts, by_origin, strict=True)))


def listed(db: Connection, agent: bytes, limit: int | None, wall: float) -> list[Item]:
    wake_due(db, agent, wall)
    return select(db, "", "ORDER BY inbox.position LIMIT ?", agent, -1 if limit is None else limit)


def unread(db: Connection, agent: bytes, count: int) -> list[Item]:
    condition = "AND state = 'unread' ORDER BY inbox.position LIMIT ?"
    return select(db, "INDEXED BY inbox_unread", condition, agent, count)


def unread_answers(db: Connection, agent: bytes, ids: Collection[str]) -> list[Item]:
    condition = "AND answers IN (SELECT value FROM json_each(?)) AND state = 'unread' ORDER BY inbox.position"
    return select(db, "INDEXED BY inbox_answers", condition, agent, json.dumps(list(ids)))


def set_answer_taken(db: Connection, agent: bytes, question: str, *, by_other: bool) -> None:
    """Record whether an answer went to a consumer that was not waiting for it in particular."""
    query = "UPDATE messages SET answer_taken = ?3 WHERE agent = ?1 AND id = ?2 AND outgoing = 1"
    db.execute(f"{query} AND answer_taken != ?3", [agent, question, by_other])


def is_answer_taken(db: Connection, agent: bytes, question: str) -> bool:
    """Whether such a consumer has taken an answer, and none is deferred, which would come back."""
    query = (
        "SELECT 1 FROM messages WHERE agent = ?1 AND id = ?2 AND outgoing = 1 AND answer_taken "
        "AND NOT EXISTS (SELECT 1 FROM inbox INDEXED BY inbox_answers "
        "WHERE agent = ?1 AND answers = ?2 AND state = 'deferred')"
    )
    return db.execute(query, [agent, question]).fetchone() is not None


def set_state(db: Connection, agent: bytes, position: int, state: InboxState, attempts: int) -> None:
    query = "UPDATE inbox SET state = ?, attempts = ? WHERE agent = ? AND position = ?"
    db.execute(query, [state, attempts, agent, position])


def defer(db: Connection, agent: bytes, id: str, attempts: int, wall: float, delay_s: float) -> None:
    db.execute(
        "UPDATE inbox SET state = 'deferred', deferred_at = ?3, due_at = ?3 + ?4 "
        f"WHERE agent = ?1 AND position = {_POSITION} AND attempts = ?5",
        [agent, id, wall, delay_s, attempts],
    )


def wake_due(db: Connection, agent: bytes, wall: float) -> float | None:
    """Make the deferred messages whose time has come unread. Return when the next one's does."""
    deferred = "agent = ? AND state = 'deferred'"
    query = f"SELECT min(due_at) FROM inbox INDEXED BY inbox_deferred WHERE {deferred}"
    due_at: float | None = db.execute(query, [agent]).fetchone()[0]
    if due_at is None or due_at > wall:
        return due_at
    update = f"UPDATE inbox INDEXED BY inbox_deferred SET state = 'unread' WHERE {deferred} AND due_at <= ?"
    db.execute(update, [agent, wall])
    return wake_due(db, agent, wall)


def finish(db: Connection, agent: bytes, id: str, kind: Kind) -> None:
    db.execute(f"DELETE FROM inbox WHERE agent = ?1 AND position = {_POSITION}", [agent, id])
    if kind is Kind.NOTE:
        db.execute(f"UPDATE messages SET body = x'' WHERE position = {_POSITION}", [agent, id])


def recover(db: Connection, agent: bytes) -> None:
    """What an earlier run took and did not finish is unread again."""
    db.execute("UPDATE inbox SET state = 'unread' WHERE agent = ? AND state = 'taken'", [agent])


def prune(db: Connection, agent: bytes) -> None:
    db.execute("DELETE FROM inbox_usage WHERE agent = ? AND bytes = 0", [agent])


def select(db: Connection, index: str, condition: str, *values: object) -> list[Item]:
    rows = db.execute(
        f"SELECT {LETTER}, {_CHECKED_PEER}, position, state, attempts, answers "
        f"FROM inbox {index} CROSS JOIN messages USING (position) WHERE inbox.agent = ?1 {condition}",
        values,
    )
    return [Item(read_letter(row), AID(row[10]), *row[11:]) for row in rows]
