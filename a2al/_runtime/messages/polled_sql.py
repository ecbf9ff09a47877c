"""The notes that a host's `poll` has taken. Their bodies are kept for a while, in case its answer was lost.

A note's `number` is the last one's plus that one's size, so the latest that fit the limit are a range of
numbers. A trigger erases the body of a note that is forgotten here.
"""

from sqlite3 import Connection

from attrs import frozen

from a2al._runtime.messages.history_sql import LETTER, read_letter
from a2al.core.identity.aid import AID
from a2al.core.messages.intake import charge
from a2al.core.messages.letters import Letter

KEPT_S = 7 * 24 * 3600
BYTES_MAX = 64 * 2**20  # for one agent, counted as in its inbox


@frozen
class Polled:
    """A note that has left the inbox. `number` grows in the order of taking."""

    letter: Letter
    sender: AID
    number: int
    taken_at: float


def add(db: Connection, agent: bytes, position: int, letter: Letter, wall: float) -> None:
    """Move a note here from the inbox, and forget the oldest that no longer fit."""
    db.execute("DELETE FROM inbox WHERE agent = ? AND position = ?", [agent, position])
    query = "SELECT number + bytes FROM polled WHERE agent = ? ORDER BY number DESC LIMIT 1"
    [number] = db.execute(query, [agent]).fetchone() or [1]
    size = charge(letter.body, letter.attachment)
    row = [agent, number, size, position, len(letter.body), wall]
    db.execute("INSERT INTO polled VALUES (?, ?, ?, ?, ?, ?)", row)
    db.execute("DELETE FROM polled WHERE agent = ? AND number < ?", [agent, number + size - BYTES_MAX])


def latest(db: Connection, agent: bytes, before: int, count: int) -> list[Polled]:
    """The last ones that are numbered below `before`, oldest first. One that lost its body is left out."""
    rows = db.execute(
        f"SELECT {LETTER}, peer, number, taken_at FROM checked_polled AS polled "
        "CROSS JOIN messages USING (position) "
        "WHERE polled.agent = ? AND number < ? AND length(body) = body_bytes ORDER BY number DESC LIMIT ?",
        [agent, before, count],
    ).fetchall()
    return [Polled(read_letter(row), AID(row[10]), row[11], row[12]) for row in reversed(rows)]


def forget(db: Connection, agent: bytes, taken_before: float) -> None:
    db.execute("DELETE FROM polled WHERE agent = ? AND taken_at < ?", [agent, taken_before])
