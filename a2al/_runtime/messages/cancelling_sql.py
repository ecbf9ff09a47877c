"""The queries by which messages are cancelled, and the `marks` table, which counts marks by their accounts.

A mark is a row of `messages` for a message that has not entered the inbox. It refuses any copy of that.
"""

from collections.abc import Iterable
from sqlite3 import Connection

from a2al.core.messages.letters import LetterKind, LetterVerdict

_RECEIVED = "agent = ?1 AND id = ?2 AND outgoing = 0"
_POSITION = f"(SELECT position FROM messages WHERE {_RECEIVED})"
_RESTORED = "restored"  # the `reason` of a message that came from an inbox copy


def seq_and_salt(db: Connection, position: int) -> tuple[int, bytes]:
    seq, salt = db.execute("SELECT seq, salt FROM checked_messages WHERE position = ?", [position]).fetchone()
    return int.from_bytes(seq), salt


def latest_request(db: Connection, agent: bytes, id: str) -> str | None:
    """The id of the last letter that the agent has queued to cancel this message."""
    query = (
        "SELECT id FROM messages INDEXED BY messages_cancels "
        f"WHERE agent = ? AND reply_to = ? AND kind = {int(LetterKind.CANCEL)} ORDER BY position DESC"
    )
    row = db.execute(query, [agent, id]).fetchone()
    return row[0] if row else None


def target(db: Connection, position: int) -> str:
    """The id of the message that the letter at this position cancels."""
    return str(
        db.execute("SELECT reply_to FROM checked_messages WHERE position = ?", [position]).fetchone()[0]
    )


def is_untouched(db: Connection, agent: bytes, id: str) -> bool:
    """Whether a note is in the inbox, and has never been taken, or reserved by the host."""
    query = (
        "SELECT 1 FROM checked_inbox AS inbox CROSS JOIN messages USING (position) "
        f"WHERE inbox.agent = ?1 AND inbox.position = {_POSITION} AND kind = {int(LetterKind.NOTE)} "
        "AND state IN ('unread', 'deferred') AND attempts = 0 AND deferred_at = 0"
    )
    return db.execute(query, [agent, id]).fetchone() is not None


def set_restored(db: Connection, position: int) -> None:
    db.execute("UPDATE messages SET reason = ? WHERE position = ?", [_RESTORED, position])


def is_restored(db: Connection, agent: bytes, id: str) -> bool:
    query = f"SELECT 1 FROM messages WHERE {_RECEIVED} AND reason = ?3"
    return db.execute(query, [agent, id, _RESTORED]).fetchone() is not None


def set_verdict(db: Connection, agent: bytes, id: str, verdict: LetterVerdict) -> None:
    """Change what a repeat of a received message is answered with."""
    db.execute(f"UPDATE messages SET verdict = ?3 WHERE {_RECEIVED}", [agent, id, int(verdict)])


def forget_question(db: Connection, agent: bytes, id: str) -> None:
    """Have a message no longer count as an answer, which a trigger would record as taken when it leaves."""
    query = f"UPDATE inbox SET answers = NULL WHERE agent = ?1 AND position = {_POSITION} AND answers NOTNULL"
    db.execute(query, [agent, id])


def count_marks(db: Connection, agent: bytes, account: str) -> int:
    """The oldest are forgotten first, so an account's numbers have no gaps."""
    of_account = "FROM marks WHERE agent = ?1 AND account = ?2"
    query = f"SELECT (SELECT max(number) {of_account}) - (SELECT min(number) {of_account}) + 1"
    return db.execute(query, [agent, account]).fetchone()[0] or 0


def charge_mark(db: Connection, agent: bytes, accounts: Iterable[str], position: int) -> None:
    db.executemany(
        "INSERT INTO marks SELECT ?1, ?2, coalesce(max(number), 0) + 1, ?3 FROM marks "
        "WHERE agent = ?1 AND account = ?2",
        [(agent, account, position) for account in accounts],
    )
