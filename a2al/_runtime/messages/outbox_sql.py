"""The letters that are still to be acknowledged, and the receipts that we owe.

A parked letter is chat for a peer that has yet to accept us. It holds up nothing behind it.
"""

from collections.abc import Iterable
from sqlite3 import Connection

from a2al._runtime.messages.history_sql import LETTER, read_letter
from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import Backlog, Queued
from a2al.core.messages.letters import (
    BODIES_BYTES_MAX,
    LETTERS_MAX,
    LIFETIME_S,
    MESSAGES,
    Kind,
    Receipt,
    Verdict,
)

RECEIPTS_MAX = 20_000  # a sender that gets none sends again, and is then owed another
_JOINED = "outbox CROSS JOIN messages USING (position) WHERE outbox.agent = ?"


def add(db: Connection, agent: bytes, peer: AID, queued: Queued, *, parked: bool) -> None:
    row = [agent, bytes(peer), queued.position, parked, queued.expires_at, queued.secret]
    db.execute("INSERT INTO outbox VALUES (?, ?, ?, ?, ?, ?)", row)


def remove(db: Connection, agent: bytes, peer: AID, position: int) -> None:
    query = "DELETE FROM outbox WHERE agent = ? AND peer = ? AND position = ?"
    db.execute(query, [agent, bytes(peer), position])


def unpark(db: Connection, agent: bytes, peer: AID) -> bool:
    """Return whether anything was parked."""
    query = "UPDATE outbox SET parked = 0 WHERE agent = ? AND peer = ? AND parked"
    return db.execute(query, [agent, bytes(peer)]).rowcount > 0


def backlog(db: Connection, agent: bytes, peer: AID, after: int, count_max: int) -> Backlog:
    """As much as goes in one batch. Each letter's `ttl_s` is left at a whole lifetime."""
    receipts, room = owed(db, agent, peer, LETTERS_MAX), BODIES_BYTES_MAX
    letters: list[Queued] = []
    for row in db.execute(
        f"SELECT {LETTER}, position, expires_at, secret, status = 'stored' "
        f"FROM checked_outbox AS {_JOINED} "
        "AND outbox.peer = ? AND outbox.position > ? AND NOT parked ORDER BY outbox.position",
        [agent, bytes(peer), after],
    ):
        letter = read_letter(row)
        room -= letter.size
        if len(letters) == count_max or room < 0:
            return Backlog(tuple(letters), receipts, has_last_letter=False)
        position, expires_at, secret, is_stored = row[10:]
        letters.append(Queued(letter, position, expires_at, LIFETIME_S, secret, bool(is_stored)))
    return Backlog(tuple(letters), receipts, has_last_letter=True)


def owed(db: Connection, agent: bytes, peer: AID, count_max: int = -1) -> tuple[Receipt, ...]:
    query = "SELECT id, verdict FROM checked_receipts WHERE agent = ? AND peer = ? LIMIT ?"
    rows = db.execute(query, [agent, bytes(peer), count_max])
    return tuple(Receipt(id, Verdict(verdict)) for id, verdict in rows)


def stored_after(db: Connection, agent: bytes, peer: AID, position: int) -> list[str]:
    """The ids of the letters beyond a position that count as stored.

    Letters are stored from the oldest on, or within one batch of it, so a long backlog is not read through.
    """
    found = []
    query = f"SELECT id, status FROM {_JOINED} AND outbox.peer = ? AND outbox.position > ? AND NOT parked"
    rows = db.execute(f"{query} ORDER BY outbox.position", [agent, bytes(peer), position])
    for count, (id, status) in enumerate(rows):
        if status == "stored":
            found.append(id)
        elif count - len(found) > LETTERS_MAX:
            break
    return found


def has_more_than_pulls(db: Connection, agent: bytes, peer: AID) -> bool:
    query = f"SELECT 1 FROM {_JOINED} AND outbox.peer = ? AND kind != ? AND NOT parked"
    return bool(db.execute(query, [agent, bytes(peer), Kind.PULL]).fetchone() or owed(db, agent, peer, 1))


def has(db: Connection, agent: bytes, peer: AID, kind: Kind) -> bool:
    query = f"SELECT 1 FROM {_JOINED} AND outbox.peer = ? AND kind = ?"
    return db.execute(query, [agent, bytes(peer), kind]).fetchone() is not None


def ids(db: Connection, agent: bytes, peer: AID, *, parked_only: bool) -> list[str]:
    query = f"SELECT id FROM {_JOINED} AND outbox.peer = ? AND parked >= ? ORDER BY outbox.position"
    return [id for (id,) in db.execute(query, [agent, bytes(peer), parked_only])]


def listed(db: Connection, agent: bytes) -> list[tuple[str, AID, Kind]]:
    """The id, peer and kind of each letter, oldest first."""
    query = f"SELECT id, outbox.peer, kind FROM {_JOINED} ORDER BY outbox.position"
    return [(id, AID(peer), Kind(kind)) for id, peer, kind in db.execute(query, [agent])]


def count_unsent(db: Connection, agent: bytes) -> int:
    """The messages and requests that no other node has."""
    query = f"SELECT count(*) FROM {_JOINED} AND status = 'queued' AND kind IN (?, ?, ?)"
    return int(db.execute(query, [agent, *MESSAGES, Kind.REQUEST]).fetchone()[0])


def overdue(db: Connection, agent: bytes, wall: float) -> list[tuple[str, Kind, float]]:
    """The id, kind and expiry of each letter that has expired, if the clock is right."""
    rows = db.execute(f"SELECT id, kind, expires_at FROM {_JOINED} AND expires_at <= ?", [agent, wall])
    return [(id, Kind(kind), expires_at) for id, kind, expires_at in rows]


def peers(db: Connection, agent: bytes) -> dict[AID, bool]:
    """Those that there is something to send to, and for each whether that is more than a pull."""
    debts = db.execute("SELECT DISTINCT peer, 0 FROM receipts WHERE agent = ?", [agent]).fetchall()
    query = f"SELECT outbox.peer, max(kind != ?) FROM {_JOINED} AND NOT parked GROUP BY outbox.peer"
    return {AID(peer): bool(more) for peer, more in [*debts, *db.execute(query, [Kind.PULL, agent])]}


def owe(db: Connection, agent: bytes, peer: AID, receipts: Iterable[Receipt], wall: float) -> bool:
    """Keep as many as there is room for, and return whether there was any."""
    count = db.execute("SELECT count(*) FROM receipts WHERE agent = ?", [agent]).fetchone()[0]
    if (room := RECEIPTS_MAX - count) <= 0:
        return False
    rows = [(agent, bytes(peer), receipt.id, receipt.verdict, wall) for receipt in receipts]
    db.executemany("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?, ?)", rows[:room])
    return True


def paid(db: Connection, agent: bytes, peer: AID, receipts: Iterable[Receipt]) -> None:
    rows = [(agent, bytes(peer), receipt.id) for receipt in receipts]
    db.executemany("DELETE FROM receipts WHERE agent = ? AND peer = ? AND id = ?", rows)


def forget_receipts(db: Connection, agent: bytes, before: float) -> None:
    db.execute("DELETE FROM receipts WHERE agent = ? AND owed_at < ?", [agent, before])
