"""A host's and a member's databases. Add a step to change a schema, and never edit one."""

import json
from sqlite3 import Connection
from typing import Any

from a2al._db.layout import Layout
from a2al.coalition._rules.messages import Receipt
from a2al.coalition._rules.signing import Json

_COMMON = """
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE log (seq INTEGER PRIMARY KEY, record TEXT NOT NULL);
"""
HOST_MIGRATIONS = [
    _COMMON
    + """
    CREATE TABLE seats (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        card_url TEXT NOT NULL UNIQUE,
        card TEXT NOT NULL,
        role TEXT NOT NULL,
        label TEXT NOT NULL,
        token_hash BLOB NOT NULL UNIQUE,
        invitation_hash BLOB UNIQUE,
        held_until REAL
    );
    CREATE TABLE invitations (hash BLOB PRIMARY KEY, role TEXT) WITHOUT ROWID
    """,
    "",  # rows have checksums
    "ALTER TABLE seats ADD COLUMN rules INTEGER NOT NULL DEFAULT 1",  # and the log may have extensions
]
MEMBER_MIGRATIONS = [
    _COMMON
    + "CREATE TABLE receipts (seq INTEGER, hash TEXT, envelope TEXT NOT NULL, PRIMARY KEY (seq, hash))",
    "",  # rows have checksums
    "",  # the log may have extensions
]

HOST = Layout("host", "coalition-host.db", 0x61326168, HOST_MIGRATIONS, checksums_since=2)  # "a2ah"
MEMBER = Layout("member", "coalition-member.db", 0x6132616D, MEMBER_MIGRATIONS, checksums_since=2)  # "a2am"


def dump(value: Any) -> str:
    """Not the canonical form, in which a large float would come back as an integer out of range."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def facts(db: Connection) -> Json:
    return {name: json.loads(value) for name, value in db.execute("SELECT * FROM checked_facts")}


def save(db: Connection, **values: Any) -> None:
    db.executemany(
        "REPLACE INTO facts VALUES (?, ?)", [(name, dump(value)) for name, value in values.items()]
    )


def records(db: Connection) -> list[Json]:
    return [json.loads(record) for (record,) in db.execute("SELECT record FROM log ORDER BY seq")]


def add_records(db: Connection, new: list[Json]) -> None:
    db.executemany("INSERT INTO log VALUES (?, ?)", [(int(one["envelope"]["seq"]), dump(one)) for one in new])


def add_receipt(db: Connection, receipt: Receipt, envelope: Json) -> None:
    db.execute(
        "INSERT OR IGNORE INTO receipts VALUES (?, ?, ?)", (receipt.seq, receipt.head_hash, dump(envelope))
    )
