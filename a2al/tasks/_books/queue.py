"""Tasks: queued, running, settling if they are paid, and then done or failed. Each step is a ledger line."""

import json
from collections.abc import Callable, Collection
from sqlite3 import Connection
from typing import Any, Literal

from attrs import astuple, evolve, frozen

from a2al._app_support import canonical_json as documents
from a2al.tasks._books import ledger, quotas, shop
from a2al.tasks._books.quotes import Deal
from a2al.tasks._errors import Refused, TaskFailed

CRASHES_MAX = 3
NOTE_GRACE_S = 10
_UNFINISHED = "state NOT IN ('done', 'failed')"  # as in the index, or SQLite would not use that

Charge = Literal["free", "on_account", "authorized", "settled", "unconfirmed", "uncharged"]


@frozen
class Task(Deal):
    """A deal that has been taken up.

    `payment` is what the facilitator is sent. `in_doubt` says that it may already have been settled.
    `retry_key` lets the buyer of a paid task find it again, until it fails or its result is collected.
    For as long, so does `retry_group`, which equal purchases share.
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


_NAMES = [field.name for field in Task.__attrs_attrs__]
_SELECT = f"SELECT {', '.join(_NAMES)} FROM checked_tasks WHERE"


def find(db: Connection, id: str) -> Task:
    if not (found := _select(db, "id = ?", id)):
        raise Refused("The seller has lost this task, as by restoring a backup.", "unknown_task", 404)
    return found[0]


def of_quote(db: Connection, quote_id: str) -> Task | None:
    return next(iter(_select(db, "quote_id = ?", quote_id)), None)


def of_retry_key(db: Connection, key: str | None) -> Task | None:
    return next(iter(_select(db, "retry_key = ?", key)), None) if key else None


def of_retry_group(db: Connection, group: str | None) -> Task | None:
    oldest = "retry_group = ? AND retry_key IS NOT NULL ORDER BY number LIMIT 1"
    return next(iter(_select(db, oldest, group)), None) if group else None


def in_state(db: Connection, state: str) -> list[Task]:
    return _select(db, f"{_UNFINISHED} AND state = ? ORDER BY number", state)


def count_by_state(db: Connection) -> dict[str, int]:
    counts = dict.fromkeys(["queued", "running", "settling", "done", "failed"], 0)
    counts |= db.execute(f"SELECT state, count(*) FROM tasks WHERE {_UNFINISHED} GROUP BY state").fetchall()
    return counts | quotas.largest(db, quotas.EVER, "state")


def deliverable(db: Connection, id: str) -> dict[str, Any]:
    return dict(
        json.loads(db.execute("SELECT deliverable FROM checked_contents WHERE task = ?", (id,)).fetchone()[0])
    )


def check_unspent(db: Connection, nonce: str) -> None:
    if db.execute("SELECT 1 FROM nonces WHERE nonce = ?", (nonce,)).fetchone():
        raise Refused("This payment has been used for another quote. Sign a new one.", "payment_reused", 402)


def add(db: Connection, task: Task, input: str, nonce: str | None) -> None:
    db.execute(
        f"INSERT INTO tasks ({', '.join(_NAMES)}) VALUES ({', '.join('?' * len(_NAMES))})", astuple(task)
    )
    db.execute("INSERT INTO contents VALUES (?, ?, NULL)", (task.id, input))
    record(db, task.accepted_at, task, "accepted", detail=task.input_hash)
    if nonce:
        db.execute("INSERT INTO nonces VALUES (?, ?)", (nonce, task.id))
        record(db, task.accepted_at, task, "authorized", amount=task.price, detail=nonce)


def claim(
    db: Connection, now: float, service: str, budget: float, has_place_for_free: bool
) -> tuple[Task, str] | None:
    """The oldest paid task that waits and may start, or else the oldest free one, with its input."""
    oldest = "state = 'queued' AND service = ? AND (price = '0') = ? ORDER BY number LIMIT 1"
    waiting = []
    if not shop.is_paused(db, is_free=False):
        waiting = _select(db, oldest, service, False)
    if waiting and _settling_may_spend(db, now, budget):
        return None
    if not waiting and has_place_for_free and not shop.is_paused(db, is_free=True):
        waiting = _select(db, oldest, service, True)
    if not waiting:
        return None
    task = update(db, waiting[0], state="running", attempts=waiting[0].attempts + 1)
    record(db, now, task, "started", detail=f"attempt {task.attempts}")
    return task, db.execute("SELECT input FROM checked_contents WHERE task = ?", (task.id,)).fetchone()[0]


def report(db: Connection, now: float, task: Task, units: float) -> None:
    """A paid task's units are held until its end shows which account they belong to."""
    record(db, now, task, "reported", units=units)
    state = find(db, task.id).state  # since a handler's thread can outlive its task
    if task.is_free:
        quotas.spend(db, now, task, units, "free")
    elif state in ("done", "failed"):
        quotas.spend(db, now, task, units, "paid" if state == "done" else "failed")
    else:
        db.execute("UPDATE tasks SET units = units + ? WHERE id = ?", (units, task.id))


def units_held(db: Connection) -> float:
    units: float = db.execute(f"SELECT total(units) FROM tasks WHERE {_UNFINISHED}").fetchone()[0]
    return units


def put_back_all(db: Connection) -> None:
    db.execute(f"UPDATE tasks SET state = 'queued' WHERE {_UNFINISHED} AND state = 'running'")


def recover(db: Connection, now: float, services: Collection[str]) -> None:
    """At the start. Whatever is still running was cut short by a crash, which it may have caused.

    A paid task is blamed only if no free one was running.
    """
    running = in_state(db, "running")
    was_any_free = any(task.is_free for task in running)
    for task in running:
        crashes = task.crashes + 1 if task.is_free or not was_any_free else task.crashes
        update(db, task, state="queued", crashes=crashes)
        if crashes >= CRASHES_MAX:
            fail(db, now, task, TaskFailed(f"The seller crashed {CRASHES_MAX} times during it.", "crashed"))
    for task in in_state(db, "queued"):
        if task.service not in services:
            fail(db, now, task, TaskFailed("The seller no longer offers this service.", "withdrawn"))


def hold_result(
    db: Connection, now: float, task: Task, output: Any, seal: Callable[[dict[str, Any]], dict[str, Any]]
) -> Task:
    """Keep the signed result. A buyer who is to pay does not get it yet."""
    anchor = record(db, now, task, "checked", detail=documents.digest(output))
    facts = {"task_id": task.id, "service": task.service, "input_hash": task.input_hash, "output": output}
    document = seal({**facts, "finished_at": documents.timestamp(now), "ledger_hash": anchor})
    db.execute(
        "UPDATE contents SET input = NULL, deliverable = ? WHERE task = ?", (json.dumps(document), task.id)
    )
    return update(db, task, state="settling") if task.payment else deliver(db, now, task, task.charge)


def deliver(db: Connection, now: float, task: Task, charge: Charge, detail: str | None = None) -> Task:
    if charge != "free":
        record(db, now, task, charge, amount=task.price, detail=detail)
    record(db, now, task, "done")
    quotas.spend(db, now, task, _units_of(db, task), "paid")
    return _finish(db, now, task, "done", charge=charge, settlement=detail if charge == "settled" else None)


def fail(db: Connection, now: float, task: Task, failure: TaskFailed) -> Task:
    code, message = (str(text)[:1000].encode(errors="replace").decode() for text in (failure.code, failure))
    db.execute("DELETE FROM contents WHERE task = ?", (task.id,))
    record(db, now, task, "failed", detail=code)
    if not task.is_free:
        quotas.give_back(db, task.accepted_at, task)
        quotas.spend(db, now, task, _units_of(db, task), "failed")
    charge = "free" if task.is_free else "uncharged"
    return _finish(db, now, task, "failed", charge=charge, error_code=code, error=message, retry_key=None)


def next_to_announce(db: Connection) -> Task | None:
    return next(iter(_select(db, "note_at IS NOT NULL ORDER BY note_at LIMIT 1")), None)


def update(db: Connection, task: Task, **changes: Any) -> Task:
    columns = ", ".join(f"{name} = :{name}" for name in changes)
    db.execute(f"UPDATE tasks SET {columns} WHERE id = :id", {**changes, "id": task.id})
    return evolve(task, **changes)


def record(db: Connection, now: float, task: Task, event: str, **facts: str | float | None) -> str:
    about = {"service": task.service, "origin": task.origin, "reference": task.reference}
    identity = task.caller or f"wallet:{task.payer}"
    return ledger.append(db, now, event, task_id=task.id, identity=identity, **about, **facts)


def _finish(db: Connection, now: float, task: Task, state: str, **changes: Any) -> Task:
    quotas.add(db, quotas.EVER, "state", state)
    return update(db, task, state=state, note_at=now + NOTE_GRACE_S if task.aid else None, **changes)


def _units_of(db: Connection, task: Task) -> float:
    units: float = db.execute("SELECT units FROM checked_tasks WHERE id = ?", (task.id,)).fetchone()[0]
    return units


def _settling_may_spend(db: Connection, now: float, budget: float) -> bool:
    """Whether the budget will be spent once the results that are being settled have been paid for."""
    [units] = db.execute(
        f"SELECT total(units) FROM tasks WHERE {_UNFINISHED} AND state = 'settling'"
    ).fetchone()
    return bool(units > 0 and quotas.spent(db, now, "paid") + units >= budget)


def _select(db: Connection, condition: str, *values: str | bool) -> list[Task]:
    return [Task(*row) for row in db.execute(f"{_SELECT} {condition}", values)]
