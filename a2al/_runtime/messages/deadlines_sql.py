"""The `deadlines` table, which has a row for each message of the outbox or the inbox that has a `ttl`.

Triggers delete a row when its message leaves, and have it looked at when its message can be taken again.
"""

import json
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from attrs import frozen

from a2al.core.identity.aid import AID
from a2al.core.messages.deadlines import Deadline, Moment

_COLUMNS = "ttl_s, epoch, at, latest, date, is_dated"


@frozen
class DeadlineRow:
    """A message's deadline. `state` is its state in the inbox, or None if it is in the outbox.

    A message that `is_withheld` is deferred only because our clock is in doubt.
    """

    position: int
    id: str
    peer: AID
    state: str | None
    is_withheld: bool
    deadline: Deadline


def save(
    db: Connection,
    agent: bytes,
    position: int,
    deadline: Deadline,
    look_at: float | None,
    *,
    outgoing: bool,
    is_withheld: bool = False,
) -> None:
    """Store a deadline, with the time at which `due` is to return it again, if any."""
    times = [deadline.ttl_s, deadline.epoch, deadline.at, deadline.latest, deadline.date, deadline.is_dated]
    db.execute(
        f"INSERT OR REPLACE INTO deadlines (position, agent, outgoing, look_at, is_withheld, {_COLUMNS}) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [position, agent, outgoing, look_at, is_withheld, *times],
    )


def has_any(db: Connection, agent: bytes) -> bool:
    return db.execute("SELECT 1 FROM deadlines WHERE agent = ?", [agent]).fetchone() is not None


def at_positions(db: Connection, positions: Sequence[int]) -> dict[int, Deadline]:
    wanted = "position IN (SELECT value FROM json_each(?))"
    query = f"SELECT position, {_COLUMNS} FROM checked_deadlines WHERE {wanted}"
    return {position: _read(columns) for position, *columns in db.execute(query, [json.dumps(positions)])}


def due(db: Connection, agent: bytes, now: Moment, *, outgoing: bool) -> list[DeadlineRow]:
    """The rows whose time to be looked at has come, and those that `Deadline.as_of` would change."""
    conditions = ["look_at <= :wall", "epoch < :epoch", "epoch > :epoch"]
    if now.is_settled:
        conditions.append("epoch = :epoch AND is_dated = 0")
    select = "SELECT position FROM deadlines WHERE agent = :agent AND outgoing = :outgoing AND "
    rows = db.execute(
        f"SELECT d.position, id, messages.peer, state, is_withheld, {_COLUMNS} FROM checked_deadlines AS d "
        "CROSS JOIN messages USING (position) "
        "LEFT JOIN inbox ON inbox.agent = d.agent AND inbox.position = d.position "
        f"WHERE d.position IN ({' UNION ALL '.join(select + condition for condition in conditions)}) "
        "ORDER BY d.position",
        {"agent": agent, "outgoing": outgoing, "wall": now.wall, "epoch": now.epoch},
    )
    return [
        DeadlineRow(position, id, AID(peer), state, bool(is_withheld), _read(columns))
        for position, id, peer, state, is_withheld, *columns in rows
    ]


def next_look_at(db: Connection, agent: bytes, *, outgoing: bool) -> float | None:
    query = "SELECT min(look_at) FROM deadlines WHERE agent = ? AND outgoing = ?"
    look_at: float | None = db.execute(query, [agent, outgoing]).fetchone()[0]
    return look_at


def withhold(db: Connection, agent: bytes, position: int, until: float | None) -> None:
    """Keep a message of the inbox from consumers until a time or, with None, make it unread again."""
    db.execute(
        "UPDATE inbox SET state = iif(?1 IS NULL, 'unread', 'deferred'), due_at = ?1 "
        "WHERE agent = ?2 AND position = ?3",
        [until, agent, position],
    )


def _read(columns: Sequence[Any]) -> Deadline:
    ttl_s, epoch, at, latest, date, is_dated = columns
    return Deadline(ttl_s, epoch, at, latest, date, bool(is_dated))
