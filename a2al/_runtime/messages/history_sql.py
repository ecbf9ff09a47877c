"""The log of every letter sent and taken. It tells a repeat from news, and is the history of each chat.

A note's body is erased once it is done or has left the outbox, but see `polled.py`. Its id stays for as long
as a copy can come.
"""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from attrs import frozen

from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import Kind, Letter, Verdict

_LETTER_COLUMNS = "id, kind, seq, sent_at_ms, body, type, reply_to, sentence, attachment, salt"
# What a query of `messages` selects for `read_letter`. Taking one column from the view checks the whole row.
LETTER = _LETTER_COLUMNS.replace("salt", "(SELECT salt FROM checked_messages WHERE rowid = messages.rowid)")
IDS_MAX = 1_000_000
HISTORY_MAX = 100_000  # for one peer
_CHAT = f"kind = {int(Kind.CHAT)}"
_FINISHED = (
    "position NOT IN (SELECT position FROM inbox WHERE agent = ?1) "
    "AND position NOT IN (SELECT position FROM outbox WHERE agent = ?1) "
    "AND position NOT IN (SELECT position FROM polled WHERE agent = ?1)"
)


@frozen
class Sent:
    id: str
    position: int
    peer: AID
    kind: Kind
    status: DeliveryStatus
    reason: str
    verdict: Verdict | None


def read_letter(row: Sequence[Any]) -> Letter:
    return Letter(row[0], Kind(row[1]), int.from_bytes(row[2]), *row[3:10])


def add(db: Connection, agent: bytes, peer: AID, letter: Letter, wall: float, verdict: Verdict | None) -> int:
    """Log a letter that we took with this verdict or, with None, one that we send. Return its position."""
    outgoing = verdict is None
    head = [agent, bytes(peer), outgoing, wall, "queued" if outgoing else None, verdict]
    numbers = [letter.id, int(letter.kind), letter.seq.to_bytes(8), letter.sent_at_ms]
    content = [letter.body, letter.type, letter.reply_to, letter.sentence, letter.attachment, letter.salt]
    position = db.execute(
        f"INSERT INTO messages (agent, peer, outgoing, logged_at, status, verdict, {_LETTER_COLUMNS}) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [*head, *numbers, *content],
    ).lastrowid
    assert position is not None
    return position


def earlier_verdict(db: Connection, agent: bytes, id: str) -> Verdict | None:
    query = "SELECT verdict FROM checked_messages WHERE agent = ? AND id = ? AND outgoing = 0"
    row = db.execute(query, [agent, id]).fetchone()
    return row and Verdict(row[0])


def find_sent(db: Connection, agent: bytes, id: str) -> Sent | None:
    row = db.execute(
        "SELECT position, peer, kind, status, reason, verdict FROM checked_messages "
        "WHERE agent = ? AND id = ? AND outgoing = 1",
        [agent, id],
    ).fetchone()
    if row is None:
        return None
    position, peer, kind, status, reason, verdict = row
    return Sent(
        id, position, AID(peer), Kind(kind), DeliveryStatus(status), reason, verdict and Verdict(verdict)
    )


def has_asked(db: Connection, agent: bytes, peer: AID, since: float) -> bool:
    """Whether a request to be contacts has been sent since then, and not refused."""
    query = (
        "SELECT 1 FROM messages INDEXED BY messages_requests WHERE agent = ? AND peer = ? "
        f"AND kind = {int(Kind.REQUEST)} AND outgoing AND logged_at >= ? AND status != 'failed'"
    )
    return db.execute(query, [agent, bytes(peer), since]).fetchone() is not None


def set_status(db: Connection, sent: Sent, *, erase: bool) -> None:
    db.execute(
        "UPDATE messages SET status = ?, reason = ?, verdict = ?, body = iif(?, x'', body) "
        "WHERE position = ?",
        [str(sent.status), sent.reason, sent.verdict, erase, sent.position],
    )


def history(
    db: Connection, agent: bytes, peer: AID, after: int, limit: int | None
) -> list[tuple[int, DeliveryStatus | None, Letter]]:
    """Each message with its position and, if we sent it, its status."""
    rows = db.execute(
        f"SELECT {LETTER}, position, status FROM messages "
        f"WHERE agent = ? AND peer = ? AND {_CHAT} AND position > ? ORDER BY position LIMIT ?",
        [agent, bytes(peer), after, -1 if limit is None else limit],
    )
    return [(row[10], row[11] and DeliveryStatus(row[11]), read_letter(row)) for row in rows]


def last_position(db: Connection, agent: bytes, peer: AID) -> int:
    query = f"SELECT max(position) FROM messages WHERE agent = ? AND peer = ? AND {_CHAT}"
    return db.execute(query, [agent, bytes(peer)]).fetchone()[0] or 0


def count_received(db: Connection, agent: bytes, peer: AID, after: int) -> int:
    query = f"SELECT count(*) FROM messages WHERE agent = ? AND peer = ? AND {_CHAT} AND position > ?"
    return int(db.execute(query + " AND NOT outgoing", [agent, bytes(peer), after]).fetchone()[0])


def prune(db: Connection, agent: bytes, before: float) -> None:
    """Forget finished letters: chat beyond the length of a history, and the others by age and by number."""
    others, chat = f"agent = ?1 AND NOT {_CHAT}", f"agent = ?1 AND peer = ?2 AND {_CHAT}"
    cut = "(SELECT position FROM messages WHERE {} ORDER BY position DESC LIMIT 1 OFFSET {})".format
    db.execute(
        f"DELETE FROM messages WHERE {others} AND {_FINISHED} "
        f"AND (logged_at < ?2 OR position <= {cut(others, IDS_MAX)})",
        [agent, before],
    )
    long = f"SELECT agent, peer FROM messages WHERE agent = ? AND {_CHAT} GROUP BY peer HAVING count(*) > ?"
    db.executemany(
        f"DELETE FROM messages WHERE {chat} AND {_FINISHED} AND position <= {cut(chat, HISTORY_MAX)}",
        db.execute(long, [agent, HISTORY_MAX]).fetchall(),
    )
