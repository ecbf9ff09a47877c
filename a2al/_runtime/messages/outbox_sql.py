"""The `outbox` table, which has the letters that await a receipt, and the `receipts` that the agent owes.

A parked letter is chat for a peer that has yet to accept us. It is not sent, and holds up nothing behind it.
A halted letter, which is being cancelled, is parked for good.
"""

from collections.abc import Iterable
from sqlite3 import Connection
from typing import NamedTuple

from a2al._runtime.messages.history_sql import LETTER, read_letter
from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import Backlog, QueuedLetter
from a2al.core.messages.letters import (
    BODIES_BYTES_MAX,
    LETTERS_MAX,
    LIFETIME_S,
    MESSAGE_KINDS,
    LetterKind,
    LetterReceipt,
    LetterVerdict,
)

RECEIPTS_MAX = 20_000  # a sender that gets none sends again, and is then owed another
_JOINED = "outbox CROSS JOIN messages USING (position) WHERE outbox.agent = ?"
_WAITING = "status IN ('queued', 'stored')"


class OutboxRow(NamedTuple):
    """A letter in the outbox, without its content."""

    id: str
    peer: AID
    kind: LetterKind
    expires_at: float


def add(db: Connection, agent: bytes, peer: AID, queued: QueuedLetter, *, parked: bool) -> None:
    row = [agent, bytes(peer), queued.position, parked, queued.expires_at, queued.secret]
    db.execute("INSERT INTO outbox VALUES (?, ?, ?, ?, ?, ?)", row)


def remove(db: Connection, agent: bytes, peer: AID, position: int) -> None:
    query = "DELETE FROM outbox WHERE agent = ? AND peer = ? AND position = ?"
    db.execute(query, [agent, bytes(peer), position])


def unpark(db: Connection, agent: bytes, peer: AID) -> bool:
    """Let the peer's parked letters be sent, and return whether there were any."""
    query = "UPDATE outbox SET parked = 0 WHERE agent = ? AND peer = ? AND parked = 1"
    return db.execute(query, [agent, bytes(peer)]).rowcount > 0


def halt(db: Connection, agent: bytes, peer: AID, position: int) -> None:
    """Send a letter no more. It stays in the outbox until its recipient says what has become of it."""
    query = "UPDATE outbox SET parked = 2 WHERE agent = ? AND peer = ? AND position = ?"
    db.execute(query, [agent, bytes(peer), position])


def backlog(db: Connection, agent: bytes, peer: AID, after: int, count_max: int) -> Backlog:
    """Read as much for the peer as goes in one batch. Each letter's `ttl_s` is left at a whole lifetime."""
    receipts = owed(db, agent, peer, LETTERS_MAX)
    rows = db.execute(
        f"SELECT position, expires_at, secret, status = 'stored', {LETTER} "
        f"FROM checked_outbox AS {_JOINED} "
        "AND outbox.peer = ? AND outbox.position > ? AND NOT parked ORDER BY outbox.position",
        [agent, bytes(peer), after],
    )
    letters: list[QueuedLetter] = []
    size = 0
    for position, expires_at, secret, is_stored, *columns in rows:
        letter = read_letter(columns)
        size += letter.size
        if len(letters) == count_max or size > BODIES_BYTES_MAX:
            return Backlog(tuple(letters), receipts, has_last_letter=False)
        letters.append(QueuedLetter(letter, position, expires_at, LIFETIME_S, secret, bool(is_stored)))
    return Backlog(tuple(letters), receipts, has_last_letter=True)


def cancels(db: Connection, agent: bytes, peer: AID) -> list[int]:
    """The positions of the first `CANCEL` letters that are to go to the peer, as many as a batch takes."""
    rows = db.execute(
        "SELECT position FROM messages INDEXED BY messages_cancels "
        f"WHERE agent = ? AND kind = {int(LetterKind.CANCEL)} AND peer = ? AND {_WAITING} LIMIT ?",
        [agent, bytes(peer), LETTERS_MAX],
    )
    return [position for (position,) in rows]


def count_outcomes(db: Connection, agent: bytes, peer: AID | None) -> int:
    """How many `OUTCOME` letters are to go to a peer or, with None, to any."""
    query = (
        "SELECT count(*) FROM messages INDEXED BY messages_outcomes "
        f"WHERE agent = ? AND kind = {int(LetterKind.OUTCOME)} AND {_WAITING}"
    )
    rows = db.execute(f"{query} AND peer = ?", [agent, bytes(peer)]) if peer else db.execute(query, [agent])
    return int(rows.fetchone()[0])


def find(db: Connection, agent: bytes, peer: AID, position: int) -> QueuedLetter | None:
    """Read a letter that may be sent. Its `ttl_s` is left at a whole lifetime."""
    row = db.execute(
        f"SELECT expires_at, secret, {LETTER} FROM checked_outbox AS {_JOINED} "
        "AND outbox.peer = ? AND outbox.position = ? AND NOT parked",
        [agent, bytes(peer), position],
    ).fetchone()
    if row is None:
        return None
    expires_at, secret, *columns = row
    return QueuedLetter(read_letter(columns), position, expires_at, LIFETIME_S, secret)


def stored_after(db: Connection, agent: bytes, peer: AID, position: int) -> list[str]:
    """The ids of the letters beyond a position that count as stored.

    Letters are stored from the oldest on, or within one batch of it, so a long backlog is not read through.
    """
    found = []
    query = f"SELECT id, status FROM {_JOINED} AND outbox.peer = ? AND outbox.position > ? AND NOT parked"
    rows = db.execute(f"{query} ORDER BY outbox.position", [agent, bytes(peer), position])
    for index, (id, status) in enumerate(rows):
        if status == "stored":
            found.append(id)
        elif index - len(found) > LETTERS_MAX:
            break
    return found


def queued_through(db: Connection, agent: bytes, peer: AID, through: int) -> list[str]:
    """The ids of the letters up to a position that count as queued, but for pulls and parked chat."""
    rows = db.execute(
        f"SELECT id FROM {_JOINED} AND outbox.peer = ? AND outbox.position <= ? "
        "AND NOT parked AND status = 'queued' AND kind != ? ORDER BY outbox.position",
        [agent, bytes(peer), through, LetterKind.PULL],
    )
    return [id for (id,) in rows]


def has_more_than_pulls(db: Connection, agent: bytes, peer: AID) -> bool:
    """Whether the peer is to be sent a receipt, or a letter other than a pull."""
    return has_letters(db, agent, peer) or bool(owed(db, agent, peer, 1))


def has_letters(db: Connection, agent: bytes, peer: AID, after: int = 0) -> bool:
    """Whether the peer is to be sent a letter beyond a position, other than a pull."""
    query = (
        f"SELECT 1 FROM {_JOINED} AND outbox.peer = ? AND outbox.position > ? AND kind != ? AND NOT parked"
    )
    return db.execute(query, [agent, bytes(peer), after, LetterKind.PULL]).fetchone() is not None


def has(db: Connection, agent: bytes, peer: AID, kind: LetterKind) -> bool:
    query = f"SELECT 1 FROM {_JOINED} AND outbox.peer = ? AND kind = ?"
    return db.execute(query, [agent, bytes(peer), kind]).fetchone() is not None


def has_body(db: Connection, agent: bytes, peer: AID, kind: LetterKind, body: bytes) -> bool:
    query = f"SELECT 1 FROM {_JOINED} AND outbox.peer = ? AND kind = ? AND body = ?"
    return db.execute(query, [agent, bytes(peer), kind, body]).fetchone() is not None


def ids(db: Connection, agent: bytes, peer: AID, *, parked_only: bool) -> list[str]:
    query = f"SELECT id FROM {_JOINED} AND outbox.peer = ? AND (parked = 1 OR NOT ?) ORDER BY outbox.position"
    return [id for (id,) in db.execute(query, [agent, bytes(peer), parked_only])]


def listed(db: Connection, agent: bytes) -> list[OutboxRow]:
    """Every letter, oldest first."""
    return _select(db, "ORDER BY outbox.position", [agent])


def overdue(db: Connection, agent: bytes, wall: float) -> list[OutboxRow]:
    """The letters that have expired, if the clock is right."""
    return _select(db, "AND expires_at <= ?", [agent, wall])


def count_unsent(db: Connection, agent: bytes) -> int:
    """How many messages, requests and cancellations no other node has."""
    query = f"SELECT count(*) FROM {_JOINED} AND status = 'queued' AND parked < 2 AND kind IN (?, ?, ?, ?)"
    return int(
        db.execute(query, [agent, *MESSAGE_KINDS, LetterKind.REQUEST, LetterKind.CANCEL]).fetchone()[0]
    )


def count_by_status(db: Connection) -> dict[str, int]:
    """How many notes and chat messages are queued, and how many stored, in all the node's outboxes."""
    query = (
        "SELECT count(*) FILTER (WHERE status = 'queued'), count(*) FILTER (WHERE status = 'stored') "
        "FROM outbox CROSS JOIN messages USING (position) WHERE kind IN (?, ?)"
    )
    queued, stored = db.execute(query, MESSAGE_KINDS).fetchone()
    return {"queued": queued, "stored": stored}


def peers(db: Connection, agent: bytes) -> dict[AID, bool]:
    """The peers that there is something to send to, and for each whether it has a letter besides a pull."""
    owed_to = db.execute("SELECT DISTINCT peer FROM receipts WHERE agent = ?", [agent])
    found = {AID(peer): False for (peer,) in owed_to}
    query = f"SELECT outbox.peer, max(kind != ?) FROM {_JOINED} AND NOT parked GROUP BY outbox.peer"
    for peer, has_more in db.execute(query, [LetterKind.PULL, agent]):
        found[AID(peer)] = bool(has_more)
    return found


def owe(db: Connection, agent: bytes, peer: AID, receipts: Iterable[LetterReceipt], wall: float) -> bool:
    """Keep as many of these receipts as fit, until they are sent. Return whether there was any space."""
    [count] = db.execute("SELECT count(*) FROM receipts WHERE agent = ?", [agent]).fetchone()
    if count >= RECEIPTS_MAX:
        return False
    rows = [(agent, bytes(peer), receipt.id, receipt.verdict, wall) for receipt in receipts]
    db.executemany("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?, ?)", rows[: RECEIPTS_MAX - count])
    return True


def owed(db: Connection, agent: bytes, peer: AID, count_max: int = -1) -> tuple[LetterReceipt, ...]:
    """The receipts that are to be sent to the peer. By default, all of them."""
    query = "SELECT id, verdict FROM checked_receipts WHERE agent = ? AND peer = ? LIMIT ?"
    rows = db.execute(query, [agent, bytes(peer), count_max])
    return tuple(LetterReceipt(id, LetterVerdict(verdict)) for id, verdict in rows)


def remove_receipts(db: Connection, agent: bytes, peer: AID, receipts: Iterable[LetterReceipt]) -> None:
    """Forget receipts that have been sent. One whose verdict has changed meanwhile is still owed."""
    rows = [(agent, bytes(peer), receipt.id, receipt.verdict) for receipt in receipts]
    db.executemany("DELETE FROM receipts WHERE agent = ? AND peer = ? AND id = ? AND verdict = ?", rows)


def forget_receipts(db: Connection, agent: bytes, before: float) -> None:
    db.execute("DELETE FROM receipts WHERE agent = ? AND owed_at < ?", [agent, before])


def _select(db: Connection, condition: str, values: list[object]) -> list[OutboxRow]:
    rows = db.execute(f"SELECT id, outbox.peer, kind, expires_at FROM {_JOINED} {condition}", values)
    return [OutboxRow(id, AID(peer), LetterKind(kind), expires_at) for id, peer, kind, expires_at in rows]
