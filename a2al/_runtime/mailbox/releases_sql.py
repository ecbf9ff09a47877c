"""What recipients have taken from mailboxes, so that a holder that missed it cannot bring the parcels back.

A row has the recipient's signed `record`, which other holders will believe, or none if the recipient only
gave this holder's numbers. Forgetting a row loses nothing: a recipient ignores a letter that comes twice.
"""

from collections.abc import Sequence
from sqlite3 import Connection

from attrs import field, frozen

from a2al._net.networks_sql import PRESENT
from a2al.core.identity.aid import AID
from a2al.core.messages.mailbox import PAGE_PARCELS_MAX, split_digests

PER_RECIPIENT_MAX = 256
IN_ALL_MAX = 4096


@frozen
class Released:
    number: int
    digests: frozenset[bytes]
    record: bytes = field(repr=False)
    expires_at: float


def add(db: Connection, recipient: AID, digests: Sequence[bytes], record: bytes, expires_at: float) -> None:
    db.execute(
        "INSERT INTO releases (recipient, expires_at, digests, record, network) "
        f"VALUES (?, ?, ?, ?, {PRESENT})",
        [bytes(recipient), expires_at, b"".join(digests), record],
    )
    db.execute(
        "DELETE FROM releases WHERE recipient = ?1 AND number <= "
        "(SELECT number FROM releases WHERE recipient = ?1 ORDER BY number DESC LIMIT 1 OFFSET ?2)",
        [bytes(recipient), PER_RECIPIENT_MAX],
    )
    db.execute("DELETE FROM releases WHERE number <= (SELECT max(number) FROM releases) - ?", [IN_ALL_MAX])


def load(db: Connection, recipient: AID, after: int = 0) -> list[Released]:
    """Oldest first."""
    rows = db.execute(
        "SELECT number, digests, record, expires_at FROM checked_releases "
        "WHERE recipient = ? AND number > ? ORDER BY number",
        [bytes(recipient), after],
    )
    return [
        Released(number, frozenset(split_digests(digests, PAGE_PARCELS_MAX)), record, expires_at)
        for number, digests, record, expires_at in rows
    ]


def recipients(db: Connection) -> list[AID]:
    """Those with a release that can be shown to the other holders of this network."""
    query = f"SELECT DISTINCT recipient FROM releases WHERE record != x'' AND network = {PRESENT}"
    return [AID(recipient) for (recipient,) in db.execute(query)]


def expire(db: Connection, wall: float) -> None:
    db.execute("DELETE FROM releases WHERE expires_at < ?", [wall])
