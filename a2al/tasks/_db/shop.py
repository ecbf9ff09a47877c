"""What a seller stores of itself: its ledger, its AID, whether it is paused, and its API keys.

The ledger is a list of flat lines that only grows. Each line has the hash of the one before.
"""

import hashlib
import json
from sqlite3 import Connection
from typing import Any

from attrs import frozen

from a2al._app_support import canonical_json
from a2al.tasks._verify import FIRST_PREV_HASH, line_hash

LEDGER_FACTS = "task_id", "service", "identity", "origin", "reference", "amount", "units", "detail"
LEDGER_COLUMNS = "seq", "at", "event", *LEDGER_FACTS, "prev_hash", "hash"
LEDGER_PAGE_LINES = 1000


def ledger_head(db: Connection) -> tuple[int, str]:
    """The number and the hash of the ledger's last line."""
    last = db.execute("SELECT seq, hash FROM checked_ledger ORDER BY seq DESC LIMIT 1").fetchone()
    return last or (0, FIRST_PREV_HASH)


def append_to_ledger(db: Connection, now: float, event: str, **facts: str | float | None) -> str:
    """Add a line to the ledger, and return its hash."""
    seq, prev_hash = ledger_head(db)
    line: dict[str, Any] = {"seq": seq + 1, "at": canonical_json.timestamp(now), "event": event}
    line |= dict.fromkeys(LEDGER_FACTS) | facts | {"prev_hash": prev_hash}
    digest = line_hash(line)
    line["hash"] = digest
    db.execute("INSERT INTO ledger VALUES (?, ?, ?, ?)", (seq + 1, line["task_id"], digest, json.dumps(line)))
    return digest


def ledger_page(db: Connection, after: int, last: int) -> list[dict[str, Any]]:
    """The next page of ledger lines after the number `after`, going no further than `last`."""
    query = "SELECT line FROM checked_ledger WHERE seq > ? AND seq <= ? ORDER BY seq LIMIT ?"
    return [json.loads(line) for (line,) in db.execute(query, (after, last, LEDGER_PAGE_LINES))]


def ledger_of_task(db: Connection, task_id: str) -> list[dict[str, Any]]:
    query = "SELECT line FROM checked_ledger WHERE task = ? ORDER BY seq"
    return [json.loads(line) for (line,) in db.execute(query, (task_id,))]


@frozen
class ApiKey:
    """An API key, less its secret. One that is `on_account` buys without paying."""

    name: str
    on_account: bool


def claim(db: Connection, aid: str, sandbox: bool, secret: bytes) -> bytes:
    """Bind the database to this seller, and return the secret that read tokens are made from.

    A database serves one AID, and is real or a sandbox's for good. `secret` is used only by a new one.
    """
    db.execute(
        "INSERT OR IGNORE INTO shop (id, aid, sandbox, secret) VALUES (1, ?, ?, ?)", (aid, sandbox, secret)
    )
    owner, is_sandbox, kept = db.execute("SELECT aid, sandbox, secret FROM shop").fetchone()
    if owner != aid:
        raise ValueError(f"This folder has the database of {owner}, and this agent is {aid}. Choose another.")
    if is_sandbox != sandbox:
        kind = "a sandbox's" if is_sandbox else "real"
        raise ValueError(f"This folder has {kind} sales, which must not be mixed. Choose another.")
    return bytes(kept)


def save_advertised(db: Connection, services: list[str]) -> list[str]:
    """Store that these services are advertised, and return those that once were and are not among them."""
    db.executemany("INSERT OR IGNORE INTO advertised VALUES (?)", [(name,) for name in services])
    return [name for (name,) in db.execute("SELECT service FROM advertised") if name not in services]


def forget_advertised(db: Connection, now: float, service: str) -> None:
    db.execute("DELETE FROM advertised WHERE service = ?", (service,))


def paused(db: Connection) -> str | None:
    """Why the seller is paused: `killed`, `budget`, or `free_budget`, which stops only free work."""
    reason: str | None = db.execute("SELECT paused FROM checked_shop").fetchone()[0]
    return reason


def is_paused(db: Connection, *, is_free: bool) -> bool:
    """Whether free work is paused, or else whether paid work is."""
    reason = paused(db)
    return is_free if reason == "free_budget" else reason is not None


def set_paused(db: Connection, now: float, reason: str | None) -> None:
    if paused(db) != reason:
        db.execute("UPDATE shop SET paused = ?", (reason,))
        append_to_ledger(db, now, "paused" if reason else "resumed", detail=reason)


def add_key(db: Connection, now: float, key: ApiKey, secret: str) -> None:
    if db.execute("SELECT 1 FROM keys WHERE name = ?", (key.name,)).fetchone():
        raise ValueError(f"There is a key named {key.name!r}. Revoke it first, or choose another name.")
    db.execute("INSERT INTO keys VALUES (?, ?, ?)", (key.name, _hash(secret), key.on_account))
    append_to_ledger(
        db, now, "key_issued", identity=f"key:{key.name}", detail="on account" if key.on_account else None
    )


def remove_key(db: Connection, now: float, name: str) -> None:
    if not db.execute("DELETE FROM keys WHERE name = ?", (name,)).rowcount:
        raise LookupError(f"There is no key named {name!r:.80}.")
    db.execute("DELETE FROM quotes WHERE source = ?", (f"key:{name}",))
    append_to_ledger(db, now, "key_revoked", identity=f"key:{name}")


def find_key(db: Connection, secret: str) -> ApiKey | None:
    row = db.execute("SELECT name, on_account FROM checked_keys WHERE hash = ?", (_hash(secret),)).fetchone()
    if not row:
        return None
    name, on_account = row
    return ApiKey(name, bool(on_account))


def _hash(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
