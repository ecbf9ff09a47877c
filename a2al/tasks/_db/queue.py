"""The stored tasks, and the steps from one state to the next.

A task is queued, running, settling if it is paid for, and then done or failed. Each step writes a ledger
line.
"""

import json
from collections.abc import Callable, Collection
from sqlite3 import Connection
from typing import Any, Literal

from attrs import astuple, evolve, frozen

from a2al._app_support import canonical_json
from a2al.tasks._db import quotas, shop
from a2al.tasks._db.quotas import Deal
from a2al.tasks._errors import Refused, TaskFailed

CRASHES_MAX = 3
NOTE_GRACE_S = 10  # for a buyer to collect its result, before it is sent a note
_UNFINISHED = "state NOT IN ('done', 'failed')"  # as in the index, or SQLite would not use that

Charge = Literal["free", "on_account", "authorized", "settled", "unconfirmed", "uncharged"]


@frozen
class StoredTask(Deal):
    """A quote that has been taken up, as its row has it.

    `payment` is what the facilitator is sent. `in_doubt` says that it may already have been settled.
    `retry_key` lets the buyer of a paid task find it again, until it fails or its result is collected. For as
    long, so does `retry_group`, which equal purchases share. `note_at` is when its buyer is next to be sent a
    note.
    """

    id: str
    aid: str | None
    origin: str
    reference: str | None
    accepted_at: float
    charge: Charge
    payment: str | None
    state: Literal["queued", "running", "settling", "done", "failed"] = "queued"
    attempts: int = 0
    crashes: int = 0
    in_doubt: bool = False
    settlement: str | None = None
    error_code: str | None = None
    error: str | None = None
    note_at: float | None = None
    retry_key: str | None = None
    retry_group: str | None = None

    @property
    def is_finished(self) -> bool:
        return self.state in ("done", "failed")

    @property
    def valid_before(self) -> float:
        if not self.payment:
            return float("inf")
        return int(json.loads(self.payment)["paymentPayload"]["payload"]["authorization"]["validBefore"])


_NAMES = [field.name for field in StoredTask.__attrs_attrs__]
_SELECT = f"SELECT {', '.join(_NAMES)} FROM checked_tasks WHERE"


def find(db: Connection, id: str) -> StoredTask:
    task = _first(db, "id = ?", id)
    if not task:
        raise Refused("The seller has lost this task, as by restoring a backup.", "unknown_task", 404)
    return task


def of_quote(db: Connection, quote_id: str) -> StoredTask | None:
    return _first(db, "quote_id = ?", quote_id)


def of_retry_key(db: Connection, key: str | None) -> StoredTask | None:
    return _first(db, "retry_key = ?", key) if key else None


def of_retry_group(db: Connection, group: str | None) -> StoredTask | None:
    """The oldest task of this group whose result has not been collected."""
    oldest = "retry_group = ? AND retry_key IS NOT NULL ORDER BY number LIMIT 1"
    return _first(db, oldest, group) if group else None


def in_state(db: Connection, state: str) -> list[StoredTask]:
    return _select(db, f"{_UNFINISHED} AND state = ? ORDER BY number", state)


def count_by_state(db: Connection) -> dict[str, int]:
    counts = dict.fromkeys(["queued", "running", "settling", "done", "failed"], 0)
    counts |= db.execute(f"SELECT state, count(*) FROM tasks WHERE {_UNFINISHED} GROUP BY state").fetchall()
    return counts | quotas.largest(db, quotas.EVER, "state")


def deliverable(db: Connection, id: str) -> dict[str, Any]:
    [document] = db.execute("SELECT deliverable FROM checked_contents WHERE task = ?", (id,)).fetchone()
    return dict(json.loads(document))


def check_unspent(db: Connection, nonce: str) -> None:
    """Raise `Refused` if a payment with this nonce has been accepted before."""
    if db.execute("SELECT 1 FROM nonces WHERE nonce = ?", (nonce,)).fetchone():
        raise Refused("This payment has been used for another quote. Sign a new one.", "payment_reused", 402)


def add(db: Connection, task: StoredTask, input: str, nonce: str | None) -> None:
    db.execute(
        f"INSERT INTO tasks ({', '.join(_NAMES)}) VALUES ({', '.join('?' * len(_NAMES))})", astuple(task)
    )
    db.execute("INSERT INTO contents VALUES (?, ?, NULL)", (task.id, input))
    add_ledger_line(db, task.accepted_at, task, "accepted", detail=task.input_hash)
    if nonce:
        db.execute("INSERT INTO nonces VALUES (?, ?)", (nonce, task.id))
        add_ledger_line(db, task.accepted_at, task, "authorized", amount=task.price, detail=nonce)


def claim(
    db: Connection, now: float, service: str, budget: float, has_slot_for_free: bool
) -> tuple[StoredTask, str] | None:
    """Mark a service's next task as running, and return it with its input.

    That is the oldest paid task that waits and may start, or else the oldest free one.
    """
    oldest = "state = 'queued' AND service = ? AND (price = '0') = ? ORDER BY number LIMIT 1"
    waiting = []
    if not shop.is_paused(db, is_free=False):
        waiting = _select(db, oldest, service, False)
    if waiting and _settling_may_spend(db, now, budget):
        return None
    if not waiting and has_slot_for_free and not shop.is_paused(db, is_free=True):
        waiting = _select(db, oldest, service, True)
    if not waiting:
        return None
    task = update(db, waiting[0], state="running", attempts=waiting[0].attempts + 1)
    add_ledger_line(db, now, task, "started", detail=f"attempt {task.attempts}")
    return task, db.execute("SELECT input FROM checked_contents WHERE task = ?", (task.id,)).fetchone()[0]


def report(db: Connection, now: float, task: StoredTask, units: float) -> None:
    """Count the units that a handler reports.

    A paid task's units are held until its end shows which account they belong to.
    """
    add_ledger_line(db, now, task, "reported", units=units)
    state = find(db, task.id).state  # since a handler's thread can outlive its task
    if task.is_free:
        quotas.spend(db, now, task, units, "free")
    elif state in ("done", "failed"):
        quotas.spend(db, now, task, units, "paid" if state == "done" else "failed")
    else:
        db.execute("UPDATE tasks SET units = units + ? WHERE id = ?", (units, task.id))


def units_held(db: Connection) -> float:
    """The units that unfinished paid tasks have reported."""
    units: float = db.execute(f"SELECT total(units) FROM tasks WHERE {_UNFINISHED}").fetchone()[0]
    return units


def requeue_running(db: Connection) -> None:
    """Return every running task to the queue, as the seller closes."""
    db.execute(f"UPDATE tasks SET state = 'queued' WHERE {_UNFINISHED} AND state = 'running'")


def recover(db: Connection, now: float, services: Collection[str]) -> None:
    """Put the queue in order as the seller opens.

    Whatever is still running was cut short by a crash, which it may have caused. A paid task is blamed only
    if no free one was running.
    """
    running = in_state(db, "running")
    was_any_free = any(task.is_free for task in running)
    for task in running:
        is_blamed = task.is_free or not was_any_free
        crashes = task.crashes + 1 if is_blamed else task.crashes
        update(db, task, state="queued", crashes=crashes)
        if crashes >= CRASHES_MAX:
            fail(db, now, task, TaskFailed(f"The seller crashed {CRASHES_MAX} times during it.", "crashed"))
    for task in in_state(db, "queued"):
        if task.service not in services:
            fail(db, now, task, TaskFailed("The seller no longer offers this service.", "withdrawn"))


def store_result(
    db: Connection,
    now: float,
    task: StoredTask,
    output: Any,
    sign: Callable[[dict[str, Any]], dict[str, Any]],
) -> StoredTask:
    """Sign and store a result. A buyer who is to pay does not get it until the payment is settled."""
    anchor = add_ledger_line(db, now, task, "checked", detail=canonical_json.digest(output))
    facts = {"task_id": task.id, "service": task.service, "input_hash": task.input_hash, "output": output}
    document = sign({**facts, "finished_at": canonical_json.timestamp(now), "ledger_hash": anchor})
    db.execute(
        "UPDATE contents SET input = NULL, deliverable = ? WHERE task = ?", (json.dumps(document), task.id)
    )
    return update(db, task, state="settling") if task.payment else deliver(db, now, task, task.charge)


def deliver(
    db: Connection, now: float, task: StoredTask, charge: Charge, detail: str | None = None
) -> StoredTask:
    """Mark a task as done, which lets its buyer have the result."""
    if charge != "free":
        add_ledger_line(db, now, task, charge, amount=task.price, detail=detail)
    add_ledger_line(db, now, task, "done")
    quotas.spend(db, now, task, _units_of(db, task), "paid")
    return _finish(db, now, task, "done", charge=charge, settlement=detail if charge == "settled" else None)


def fail(db: Connection, now: float, task: StoredTask, failure: TaskFailed) -> StoredTask:
    """Mark a task as failed. Its content is dropped, and its buyer is not charged."""
    code = _storable(failure.code)
    message = _storable(failure)
    db.execute("DELETE FROM contents WHERE task = ?", (task.id,))
    add_ledger_line(db, now, task, "failed", detail=code)
    if not task.is_free:
        quotas.give_back(db, task.accepted_at, task)
        quotas.spend(db, now, task, _units_of(db, task), "failed")
    charge = "free" if task.is_free else "uncharged"
    return _finish(db, now, task, "failed", charge=charge, error_code=code, error=message, retry_key=None)


def next_note_due(db: Connection) -> StoredTask | None:
    return _first(db, "note_at IS NOT NULL ORDER BY note_at LIMIT 1")


def update(db: Connection, task: StoredTask, **changes: Any) -> StoredTask:
    """Write these columns of a task's row, and return the task with the same changes."""
    columns = ", ".join(f"{name} = :{name}" for name in changes)
    db.execute(f"UPDATE tasks SET {columns} WHERE id = :id", {**changes, "id": task.id})
    return evolve(task, **changes)


def add_ledger_line(
    db: Connection, now: float, task: StoredTask, event: str, **facts: str | float | None
) -> str:
    """Add a ledger line about a task, and return its hash."""
    about = {"service": task.service, "origin": task.origin, "reference": task.reference}
    identity = task.caller or f"wallet:{task.payer}"
    return shop.append_to_ledger(db, now, event, task_id=task.id, identity=identity, **about, **facts)


def _finish(db: Connection, now: float, task: StoredTask, state: str, **changes: Any) -> StoredTask:
    quotas.add_count(db, quotas.EVER, "state", state)
    return update(db, task, state=state, note_at=now + NOTE_GRACE_S if task.aid else None, **changes)


def _storable(value: object) -> str:
    """Shorten a handler's text, and replace what SQLite could not encode."""
    return str(value)[:1000].encode(errors="replace").decode()


def _units_of(db: Connection, task: StoredTask) -> float:
    units: float = db.execute("SELECT units FROM checked_tasks WHERE id = ?", (task.id,)).fetchone()[0]
    return units


def _settling_may_spend(db: Connection, now: float, budget: float) -> bool:
    """Whether the budget will be spent once the results that are being settled have been paid for."""
    [units] = db.execute(
        f"SELECT total(units) FROM tasks WHERE {_UNFINISHED} AND state = 'settling'"
    ).fetchone()
    return bool(units > 0 and quotas.spent(db, now, "paid") + units >= budget)


def _select(db: Connection, condition: str, *values: str | bool) -> list[StoredTask]:
    return [StoredTask(*row) for row in db.execute(f"{_SELECT} {condition}", values)]


def _first(db: Connection, condition: str, *values: str) -> StoredTask | None:
    found = _select(db, condition, *values)
    return found[0] if found else None
