"""The `messages` table, a log of every letter that an agent has sent or taken.

It tells a repeat from a new letter, and is the history of each chat. The inbox and the outbox refer to its
rows by their position. A note's body is erased once it is done or has left the outbox, unless the host's poll
has taken it (see `inbox_sql`). Its headers go with its body. Its id stays for as long as a copy can come.
"""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

from attrs import frozen

from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import Letter, LetterKind, LetterVerdict

IDS_MAX = 1_000_000  # letters other than chat, for one agent
HISTORY_MAX = 100_000  # chat messages, for one peer

_LETTER_COLUMNS = "id, kind, seq, sent_at_ms, body, type, reply_to, sentence, attachment, salt, headers"
# What a query of `messages` selects for `read_letter`. Taking one column from the view checks the whole row.
LETTER = _LETTER_COLUMNS.replace("salt", "(SELECT salt FROM checked_messages WHERE rowid = messages.rowid)")
_CHAT = f"kind = {int(LetterKind.CHAT)}"
_IN_CHAT = f"FROM messages WHERE agent = ? AND peer = ? AND {_CHAT}"
_FINISHED = (
    "position NOT IN (SELECT position FROM inbox WHERE agent = ?1) "
    "AND position NOT IN (SELECT position FROM outbox WHERE agent = ?1) "
    "AND position NOT IN (SELECT position FROM polled WHERE agent = ?1)"
)


@frozen
class SentLetter:
    """What has become of a letter that the agent has sent. `verdict` is its recipient's, if one has come."""

    id: str
    position: int
    peer: AID
    kind: LetterKind
    status: DeliveryStatus
    reason: str
    verdict: LetterVerdict | None

    @property
    def is_final(self) -> bool:
        """Whether no later receipt or outcome may change its status."""
        is_settled = self.status in (DeliveryStatus.CANCELLED, DeliveryStatus.DEAD)
        return is_settled or self.verdict in (LetterVerdict.EXPIRED, LetterVerdict.DROPPED)


class ChatRow(NamedTuple):
    """One message in a chat's history. It has a `status` only if the agent sent it."""

    position: int
    status: DeliveryStatus | None
    letter: Letter


def read_letter(columns: Sequence[Any]) -> Letter:
    """Make a letter of the columns that `LETTER` selects."""
    id, kind, seq, sent_at_ms, body, type, reply_to, sentence, attachment, salt, headers = columns
    return Letter(
        id,
        LetterKind(kind),
        int.from_bytes(seq),
        sent_at_ms,
        body,
        type,
        reply_to,
        sentence,
        attachment,
        salt,
        headers,
    )


def add(
    db: Connection, agent: bytes, peer: AID, letter: Letter, wall: float, verdict: LetterVerdict | None
) -> int:
    """Log a letter that we took with this verdict or, with None, one that we send. Return its position."""
    outgoing = verdict is None
    position = db.execute(
        f"INSERT INTO messages (agent, peer, outgoing, logged_at, status, verdict, {_LETTER_COLUMNS}) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [
            agent,
            bytes(peer),
            outgoing,
            wall,
            "queued" if outgoing else None,
            verdict,
            letter.id,
            int(letter.kind),
            letter.seq.to_bytes(8),  # it may be too large for SQLite's signed integers
            letter.sent_at_ms,
            letter.body,
            letter.type,
            letter.reply_to,
            letter.sentence,
            letter.attachment,
            letter.salt,
            letter.headers,
        ],
    ).lastrowid
    assert position is not None
    return position


def earlier_verdict(db: Connection, agent: bytes, id: str) -> LetterVerdict | None:
    """The verdict that we gave a letter that we have taken, or None if it is new."""
    query = "SELECT verdict FROM checked_messages WHERE agent = ? AND id = ? AND outgoing = 0"
    row = db.execute(query, [agent, id]).fetchone()
    return LetterVerdict(row[0]) if row else None


def find_sent(db: Connection, agent: bytes, id: str) -> SentLetter | None:
    row = db.execute(
        "SELECT position, peer, kind, status, reason, verdict FROM checked_messages "
        "WHERE agent = ? AND id = ? AND outgoing = 1",
        [agent, id],
    ).fetchone()
    if row is None:
        return None
    position, peer, kind, status, reason, code = row
    verdict = LetterVerdict(code) if code else None
    return SentLetter(id, position, AID(peer), LetterKind(kind), DeliveryStatus(status), reason, verdict)


def received_attachments(db: Connection, agent: bytes, id: str) -> list[tuple[AID, str]]:
    """The sender and the attachment of the received message with this id, if it has one."""
    query = (
        "SELECT peer, attachment FROM checked_messages "
        "WHERE agent = ? AND id = ? AND outgoing = 0 AND attachment IS NOT NULL"
    )
    return [(AID(peer), text) for peer, text in db.execute(query, [agent, id])]


def has_asked(db: Connection, agent: bytes, peer: AID, since: float) -> bool:
    """Whether a request to be contacts has been sent since then, and not refused."""
    query = (
        "SELECT 1 FROM messages INDEXED BY messages_requests WHERE agent = ? AND peer = ? "
        f"AND kind = {int(LetterKind.REQUEST)} AND outgoing AND logged_at >= ? AND status != 'failed'"
    )
    return db.execute(query, [agent, bytes(peer), since]).fetchone() is not None


def set_status(db: Connection, sent: SentLetter, *, erase: bool) -> None:
    """Store a letter's status, reason and verdict. With `erase`, empty its body and its headers."""
    db.execute(
        "UPDATE messages SET status = ?1, reason = ?2, verdict = ?3, "
        "body = iif(?4, x'', body), headers = iif(?4, NULL, headers) WHERE position = ?5",
        [str(sent.status), sent.reason, sent.verdict, erase, sent.position],
    )


def history(db: Connection, agent: bytes, peer: AID, after: int, limit: int | None) -> list[ChatRow]:
    """The messages of a chat that are beyond a position, oldest first."""
    rows = db.execute(
        f"SELECT position, status, {LETTER} {_IN_CHAT} AND position > ? ORDER BY position LIMIT ?",
        [agent, bytes(peer), after, -1 if limit is None else limit],
    )
    return [
        ChatRow(position, DeliveryStatus(status) if status else None, read_letter(letter))
        for position, status, *letter in rows
    ]


def last_position(db: Connection, agent: bytes, peer: AID) -> int:
    """The position of a chat's newest message, or 0 if it has none."""
    return db.execute(f"SELECT max(position) {_IN_CHAT}", [agent, bytes(peer)]).fetchone()[0] or 0


def position_before_last(db: Connection, agent: bytes, peer: AID, count: int) -> int:
    """The position that a chat's newest `count` messages come after, or 0 if it has no more than those."""
    query = f"SELECT position {_IN_CHAT} ORDER BY position DESC LIMIT 1 OFFSET ?"
    row = db.execute(query, [agent, bytes(peer), count]).fetchone()
    return int(row[0]) if row else 0


def count_through(db: Connection, agent: bytes, peer: AID, position: int) -> tuple[int, int]:
    """How many of a chat's messages are at or before a position, and how many it has in all."""
    query = f"SELECT coalesce(sum(position <= ?), 0), count(*) {_IN_CHAT}"
    through, total = db.execute(query, [position, agent, bytes(peer)]).fetchone()
    return through, total


def count_received(db: Connection, agent: bytes, peer: AID, after: int) -> int:
    """How many of the peer's chat messages are beyond a position."""
    query = f"SELECT count(*) {_IN_CHAT} AND position > ? AND NOT outgoing"
    return int(db.execute(query, [agent, bytes(peer), after]).fetchone()[0])


def prune(db: Connection, agent: bytes, before: float) -> None:
    """Forget finished letters: chat beyond the length of a history, and the others by age and by number."""

    def newest_surplus(condition: str, kept: int) -> str:
        return (
            f"(SELECT position FROM messages WHERE {condition} ORDER BY position DESC LIMIT 1 OFFSET {kept})"
        )

    not_chat = f"agent = ?1 AND NOT {_CHAT}"
    db.execute(
        f"DELETE FROM messages WHERE {not_chat} AND {_FINISHED} "
        f"AND (logged_at < ?2 OR position <= {newest_surplus(not_chat, IDS_MAX)})",
        [agent, before],
    )
    long_chats = db.execute(
        f"SELECT agent, peer FROM messages WHERE agent = ? AND {_CHAT} GROUP BY peer HAVING count(*) > ?",
        [agent, HISTORY_MAX],
    ).fetchall()
    one_chat = f"agent = ?1 AND peer = ?2 AND {_CHAT}"
    db.executemany(
        f"DELETE FROM messages WHERE {one_chat} AND {_FINISHED} "
        f"AND position <= {newest_surplus(one_chat, HISTORY_MAX)}",
        long_chats,
    )
