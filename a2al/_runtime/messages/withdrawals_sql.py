"""The `withdrawals` table, which has the digests of the agent's parcels that holders are yet to drop."""

from collections.abc import Iterable
from sqlite3 import Connection

from a2al.core.identity.aid import AID


def add(db: Connection, agent: bytes, peer: AID, digests: Iterable[bytes], wall: float) -> None:
    rows = [(agent, bytes(peer), digest, wall) for digest in digests]
    db.executemany("INSERT OR IGNORE INTO withdrawals VALUES (?, ?, ?, ?)", rows)


def peers(db: Connection, agent: bytes) -> list[AID]:
    """The recipients whose holders are to be told of something."""
    return [
        AID(peer) for (peer,) in db.execute("SELECT DISTINCT peer FROM withdrawals WHERE agent = ?", [agent])
    ]


def digests(db: Connection, agent: bytes, peer: AID) -> list[bytes]:
    query = "SELECT digest FROM checked_withdrawals WHERE agent = ? AND peer = ?"
    return [digest for (digest,) in db.execute(query, [agent, bytes(peer)])]


def remove(db: Connection, agent: bytes, peer: AID, digests: Iterable[bytes]) -> None:
    rows = [(agent, bytes(peer), digest) for digest in digests]
    db.executemany("DELETE FROM withdrawals WHERE agent = ? AND peer = ? AND digest = ?", rows)


def forget(db: Connection, agent: bytes, before: float) -> None:
    db.execute("DELETE FROM withdrawals WHERE agent = ? AND withdrawn_at < ?", [agent, before])
