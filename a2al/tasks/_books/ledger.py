"""The ledger: flat lines, each with the hash of the one before."""

import json
from sqlite3 import Connection
from typing import Any

from a2al._app_support import canonical_json as documents
from a2al.tasks._evidence import FIRST_PREV_HASH, line_hash

FACTS = "task_id", "service", "identity", "origin", "reference", "amount", "units", "detail"
COLUMNS = "seq", "at", "event", *FACTS, "prev_hash", "hash"
PAGE_LINES = 1000


def head(db: Connection) -> tuple[int, str]:
    return db.execute("SELECT seq, hash FROM checked_ledger ORDER BY seq DESC LIMIT 1").fetchone() or (
        0,
        FIRST_PREV_HASH,
    )


def append(db: Connection, now: float, event: str, **facts: str | float | None) -> str:
    seq, prev_hash = head(db)
    line: dict[str, Any] = {"seq": seq + 1, "at": documents.timestamp(now), "event": event}
    line |= dict.fromkeys(FACTS) | facts | {"prev_hash": prev_hash}
    line["hash"] = digest = line_hash(line)
    db.execute("INSERT INTO ledger VALUES (?, ?, ?, ?)", (seq + 1, line["task_id"], digest, json.dumps(line)))
    return digest


def page(db: Connection, after: int, last: int) -> list[dict[str, Any]]:
    query = "SELECT line FROM checked_ledger WHERE seq > ? AND seq <= ? ORDER BY seq LIMIT ?"
    return [json.loads(line) for (line,) in db.execute(query, (after, last, PAGE_LINES))]


def of_task(db: Connection, task_id: str) -> list[dict[str, Any]]:
    query = "SELECT line FROM checked_ledger WHERE task = ? ORDER BY seq"
    return [json.loads(line) for (line,) in db.execute(query, (task_id,))]
