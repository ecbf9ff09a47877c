"""The databases of a host and of a member. Add a step to change a schema, and never edit one.

Each has the log, and a table of named JSON values, its facts. A host also has the seats that it has given
out, and a member its receipts. A `checked_*` view is its table with each row's checksum verified as it is
read.
"""

import json
from sqlite3 import Connection
from typing import Any

import anyio
from attrs import define, field

from a2al._app_support.agent_internals import Clock
from a2al._db.layout import Layout
from a2al.coalition._rules.messages import RULES, Receipt
from a2al.coalition._rules.values import Json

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

HELD_S = 300


def dump(value: Any) -> str:
    """Write JSON to store.

    It is not the canonical form, in which a large float would come back as an integer out of range.
    """
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def facts(db: Connection) -> Json:
    return {name: json.loads(value) for name, value in db.execute("SELECT * FROM checked_facts")}


def save(db: Connection, **values: Any) -> None:
    """Store these facts, in place of any with the same names."""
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


@define
class AssignedSeat:
    """A seat that has been given to one card, with the hash of the token that its member presents.

    It is reserved for five minutes, and is the member's for good once its `join` is logged. `held_until` is
    by the monotonic clock, and None from then on. `rules` is the version of the rules by which it last read
    the log.
    """

    number: int
    card_url: str
    card: Json = field(repr=False)
    role: str
    label: str
    token_hash: bytes = field(repr=False)
    invitation_hash: bytes | None = field(repr=False)
    held_until: float | None
    rules: int = RULES

    @property
    def participant(self) -> str:
        return f"p{self.number}"

    def is_live(self, now: float) -> bool:
        """Whether its member has joined, or still has time to."""
        return self.held_until is None or now <= self.held_until

    def save_joined(self, db: Connection) -> None:
        """Store that the seat is taken for good. `handle_joined` follows the commit."""
        if self.held_until is not None:
            db.execute("UPDATE seats SET held_until = NULL WHERE number = ?", (self.number,))

    def handle_joined(self) -> None:
        self.held_until = None


def load_seats(db: Connection) -> list[AssignedSeat]:
    """Read the stored seats. Their `held_until` is the wall time that was stored, until `resume_seats`."""
    return [
        AssignedSeat(number, url, json.loads(card), *rest)
        for number, url, card, *rest in db.execute("SELECT * FROM seats")
    ]


def resume_seats(seats: list[AssignedSeat], clock: Clock) -> None:
    """Go on holding the seats of an earlier run: for their whole time again, if the clock is in doubt."""
    for seat in seats:
        if seat.held_until is not None:
            seat.held_until = anyio.current_time() + clock.read().remaining_s(seat.held_until, HELD_S)
