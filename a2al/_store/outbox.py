"""The letters that are still to be acknowledged, and the receipts that we owe.

A parked letter is chat for a peer that has yet to accept us. It holds up nothing behind it.
"""

from collections.abc import Iterable
from sqlite3 import Connection

from a2al._store.messages import LETTER, read_letter
from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import Backlog, Queued
from a2al.core.messages.letters import LETTERS_MAX, Kind, Receipt, Verdict

RECEIPTS_MAX = 20_000  # a sender that gets none sends again, and is then owed another
_JOINED = "outbox CROSS JOIN messages USING (position) WHERE outbox.agent = ?"


def add(db: Connection, agent: bytes, peer: AID, position: int, queued: Queued, *, parked: bool) -> None:
    row = [agent, bytes(peer), position, parked, queued.expires_at, queued.secret]
    db.execute("INSERT INTO outbox VALUES (?, ?, ?, ?, ?, ?)", row)


def remove(db: Connection, agent: bytes, peer: AID, position: int) -> None:
    query = "DELETE FROM outbox WHERE agent = ? AND peer = ? AND position = ?"
    db.execute(query, [agent, bytes(peer), position])


def unpark(db: Connection, agent: bytes, peer: AID) -> bool:
    """Return whether anything was parked."""
    query = "UPDATE outbox SET parked = 0 WHERE agent = ? AND peer = ? AND parked"
    return db.execute(query, [agent, bytes(peer)]).rowcount > 0


def backlog(db: Connection, agent: bytes, peer: AID, count_max: int, bytes_max: int) -> Backlog:
    query = "SELECT id, verdict FROM receipts WHERE agent = ? AND peer = ? LIMIT ?"
    owed = db.execute(query, [agent, bytes(peer), LETTERS_MAX])
    receipts = tuple(Receipt(id, Verdict(verdict)) for id, verdict in owed)
    letters: list[Queued] = []
    for row in db.execute(
        f"SELECT {LETTER}, expires_at, secret FROM {_JOINED} AND outbox.peer = ? AND NOT parked "
        "ORDER BY outbox.position",
        [agent, bytes(peer)],
    ):
        letter = read_letter(row)
        if len(letters) == count_max or (bytes_max := bytes_max - len(letter.body)) < 0:
            return Backlog(tuple(letters), receipts, is_whole=False)
        letters.append(Queued(letter, *row[10:]))
    return Backlog(tuple(letters), receipts, is_whole=len(receipts) < LETTERS_MAX)


def waiting_for(db: Connection, agent: bytes, peer: AID) -> list[tuple[str, Kind, bool, str]]:
    """The id and kind of each letter, whether it is parked, and its status."""
    query = f"SELECT id, kind, parked, status FROM {_JOINED} AND outbox.peer = ? ORDER BY outbox.position"
    rows = db.execute(query, [agent, bytes(peer)])
    return [(id, Kind(kind), parked, status) for id, kind, parked, status in rows]


def listed(db: Connection, agent: bytes) -> list[tuple[str, AID, Kind, str]]:
    """The id, peer, kind and status of each letter, oldest first."""
    query = f"SELECT id, outbox.peer, kind, status FROM {_JOINED} ORDER BY outbox.position"
    return [(id, AID(peer), Kind(kind), status) for id, peer, kind, status in db.execute(query, [agent])]


def overdue(db: Connection, agent: bytes, wall: float) -> list[str]:
    return [id for (id,) in db.execute(f"SELECT id FROM {_JOINED} AND expires_at <= ?", [agent, wall])]


def peers(db: Connection, agent: bytes) -> list[AID]:
    """Those that there is something to send to."""
    rows = db.execute(
        "SELECT peer FROM outbox WHERE agent = ?1 AND NOT parked UNION SELECT peer FROM receipts WHERE agent = ?1",
        [agent],
    )
    return [AID(peer) for (peer,) in rows]


def owe(db: Connection, agent: bytes, peer: AID, receipts: Iterable[Receipt], wall: float) -> None:
    if db.execute("SELECT count(*) FROM receipts WHERE agent = ?", [agent]).fetchone()[0] < RECEIPTS_MAX:
        rows = [(agent, bytes(peer), receipt.id, receipt.verdict, wall) for receipt in receipts]
        db.executemany("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?, ?)", rows)


def paid(db: Connection, agent: bytes, peer: AID, receipts: Iterable[Receipt]) -> None:
    rows = [(agent, bytes(peer), receipt.id) for receipt in receipts]
    db.executemany("DELETE FROM receipts WHERE agent = ? AND peer = ? AND id = ?", rows)


def forget_receipts(db: Connection, agent: bytes, before: float) -> None:
    db.execute("DELETE FROM receipts WHERE agent = ? AND owed_at < ?", [agent, before])
