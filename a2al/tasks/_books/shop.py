"""Whose books these are, whether the seller is paused, and its API keys."""

import hashlib
from sqlite3 import Connection

from attrs import frozen

from a2al.tasks._books import ledger


@frozen
class Key:
    name: str
    on_account: bool


def claim(db: Connection, aid: str, sandbox: bool, secret: bytes) -> bytes:
    """The secret that read tokens are made from. Books serve one AID, and are real or a sandbox for good."""
    db.execute(
        "INSERT OR IGNORE INTO shop (id, aid, sandbox, secret) VALUES (1, ?, ?, ?)", (aid, sandbox, secret)
    )
    owner, is_sandbox, kept = db.execute("SELECT aid, sandbox, secret FROM shop").fetchone()
    if owner != aid:
        raise ValueError(f"This folder has the books of {owner}, and this agent is {aid}. Choose another.")
    if is_sandbox != sandbox:
        kind = "a sandbox's" if is_sandbox else "real"
        raise ValueError(f"This folder has {kind} books, which must not be mixed. Choose another.")
    return bytes(kept)


def note_advertised(db: Connection, services: list[str]) -> list[str]:
    """Return those that were advertised once and are not among these."""
    db.executemany("INSERT OR IGNORE INTO advertised VALUES (?)", [(name,) for name in services])
    return [name for (name,) in db.execute("SELECT service FROM advertised") if name not in services]


def note_withdrawn(db: Connection, now: float, service: str) -> None:
    db.execute("DELETE FROM advertised WHERE service = ?", (service,))


def paused(db: Connection) -> str | None:
    """The reason: `killed`, `budget`, or `free_budget`, which stops only free work."""
    reason: str | None = db.execute("SELECT paused FROM checked_shop").fetchone()[0]
    return reason


def is_paused(db: Connection, *, is_free: bool) -> bool:
    reason = paused(db)
    return is_free if reason == "free_budget" else reason is not None


def set_paused(db: Connection, now: float, reason: str | None) -> None:
    if paused(db) != reason:
        db.execute("UPDATE shop SET paused = ?", (reason,))
        ledger.append(db, now, "paused" if reason else "resumed", detail=reason)


def add_key(db: Connection, now: float, key: Key, secret: str) -> None:
    if db.execute("SELECT 1 FROM keys WHERE name = ?", (key.name,)).fetchone():
        raise ValueError(f"There is a key named {key.name!r}. Revoke it first, or choose another name.")
    db.execute("INSERT INTO keys VALUES (?, ?, ?)", (key.name, _hash(secret), key.on_account))
    ledger.append(
        db, now, "key_issued", identity=f"key:{key.name}", detail="on account" * key.on_account or None
    )


def remove_key(db: Connection, now: float, name: str) -> None:
    if not db.execute("DELETE FROM keys WHERE name = ?", (name,)).rowcount:
        raise LookupError(f"There is no key named {name!r:.80}.")
    db.execute("DELETE FROM quotes WHERE source = ?", (f"key:{name}",))
    ledger.append(db, now, "key_revoked", identity=f"key:{name}")


def find_key(db: Connection, secret: str) -> Key | None:
    row = db.execute("SELECT name, on_account FROM checked_keys WHERE hash = ?", (_hash(secret),)).fetchone()
    return Key(row[0], bool(row[1])) if row else None


def _hash(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
