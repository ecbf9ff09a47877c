"""The queries on `room_marks` and `room_letters`: what each member has, and our letters of entries to it.

Here `room` is a replica's number on this node. A letter's body and status are the outbox's.
"""

from collections.abc import Iterable, Mapping
from sqlite3 import Connection
from typing import NamedTuple

from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import LetterVerdict
from a2al.core.rooms.entries import ID_BYTES
from a2al.core.rooms.letters import Coverage
from a2al.core.rooms.marks import Mark, SentEntries

_WITH_MESSAGE = "JOIN messages AS m ON m.agent = ?1 AND m.id = l.id AND m.outgoing = 1"


class SavedLetter(NamedTuple):
    """One of our letters, and what has become of it."""

    sent: SentEntries
    status: DeliveryStatus
    verdict: LetterVerdict | None


def marks(db: Connection, room: int) -> dict[bytes, Mark]:
    rows = db.execute(
        "SELECT member, held, known_count, forgets, takes_letters, refused_at, "
        "coverage, coverage_count, coverage_at, is_owed FROM checked_room_marks WHERE room = ?",
        [room],
    )
    found = {}
    for member, held, known_count, forgets, takes_letters, refused_at, coverage, count, at, is_owed in rows:
        found[member] = Mark(
            held=_ids(held),
            known_count=known_count,
            forgets=bool(forgets),
            takes_letters=bool(takes_letters),
            refused_at=refused_at,
            coverage=Coverage.decode(coverage),
            coverage_count=count,
            coverage_at=at,
            is_owed=bool(is_owed),
        )
    return found


def save_marks(db: Connection, room: int, changed: Mapping[bytes, Mark]) -> None:
    """Write marks, unless the replica has been deleted."""
    query = f"INSERT OR REPLACE INTO room_marks SELECT number{', ?' * 10} FROM rooms WHERE number = ?"
    for member, mark in changed.items():
        held = [
            b"".join(sorted(mark.held)),
            mark.known_count,
            mark.forgets,
            mark.takes_letters,
            mark.refused_at,
        ]
        coverage = [mark.coverage.encode(), mark.coverage_count, mark.coverage_at]
        db.execute(query, [member, *held, *coverage, mark.is_owed, room])


def letters(db: Connection, agent: bytes, room: int) -> list[SavedLetter]:
    """Read our letters, oldest first. One that the log has forgotten counts as expired."""
    rows = db.execute(
        "SELECT l.id, member, tips, l.sent_at, lingers, coalesce(status, 'expired'), verdict "
        f"FROM checked_room_letters AS l LEFT {_WITH_MESSAGE} WHERE room = ?2 ORDER BY number",
        [agent, room],
    )
    return [
        SavedLetter(
            SentEntries(id, member, _ids(tips), sent_at, is_stored=bool(lingers), lingers=bool(lingers)),
            DeliveryStatus(status),
            LetterVerdict(verdict) if verdict else None,
        )
        for id, member, tips, sent_at, lingers, status, verdict in rows
    ]


def add_letter(db: Connection, room: int, sent: SentEntries, size: int, *, has_mailbox: bool) -> None:
    row = [room, sent.member, sent.id, b"".join(sorted(sent.tips)), size, has_mailbox, sent.sent_at]
    db.execute("INSERT INTO room_letters VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 0)", row)


def remove_letters(db: Connection, room: int, ids: Iterable[str]) -> None:
    db.executemany("DELETE FROM room_letters WHERE room = ? AND id = ?", [(room, id) for id in ids])


def set_lingering(db: Connection, room: int, ids: Iterable[str]) -> None:
    query = "UPDATE room_letters SET lingers = 1 WHERE room = ? AND id = ?"
    db.executemany(query, [(room, id) for id in ids])


def waiting_bytes(db: Connection, agent: bytes, member: bytes, *, has_mailbox: bool) -> tuple[int, int]:
    """Add up the letters that wait, in all the agent's rooms: those to the member, and those to anyone.

    The second sum has only the letters that were meant for the same kind of holder.
    """
    [to_member, to_anyone] = db.execute(
        "SELECT total(bytes * (member = ?2)), total(bytes * (has_mailbox = ?3)) "
        "FROM rooms CROSS JOIN room_letters ON room = rooms.number WHERE agent = ?1",
        [agent, member, has_mailbox],
    ).fetchone()
    return int(to_member), int(to_anyone)


def letters_to(db: Connection, room: int, member: bytes) -> list[str]:
    query = "SELECT id FROM room_letters WHERE room = ? AND member = ? ORDER BY number"
    return [id for (id,) in db.execute(query, [room, member])]


def letters_with(db: Connection, agent: bytes, room: int, wire: bytes) -> list[str]:
    """Find the letters in the outbox that carry an entry."""
    query = f"SELECT l.id FROM room_letters AS l CROSS {_WITH_MESSAGE} WHERE room = ?2 AND instr(body, ?3)"
    return [id for (id,) in db.execute(query, [agent, room, wire])]


def _ids(joined: bytes) -> frozenset[bytes]:
    return frozenset(joined[start : start + ID_BYTES] for start in range(0, len(joined), ID_BYTES))
