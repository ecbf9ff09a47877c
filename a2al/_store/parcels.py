"""The parcels that this node's mailbox holds for others. Triggers keep the accounts that quotas go by."""

from collections.abc import Iterable
from sqlite3 import Connection

from a2al.core.identity.aid import AID
from a2al.core.messages.mailbox import PAGE_BYTES_MAX, PAGE_PARCELS_MAX, Parcel, Usage, charge


def tags(db: Connection, recipient: AID, sender: AID) -> list[bytes]:
    query = "SELECT tag FROM parcels WHERE recipient = ? AND sender = ?"
    return [tag for (tag,) in db.execute(query, [bytes(recipient), bytes(sender)])]


def usage(db: Connection, recipient: AID, sender: AID, origin: str) -> Usage:
    pair = bytes(sender).hex() + bytes(recipient).hex()
    accounts = [
        f"pair {pair.upper()}",
        f"from {pair[:42].upper()}",
        f"via {origin}",
        f"to {pair[42:].upper()}",
    ]
    query = "SELECT account, bytes FROM parcel_usage WHERE account IN (?, ?, ?, ?, 'all')"
    used = dict(db.execute(query, accounts).fetchall())
    return Usage(*(used.get(account, 0) for account in [*accounts, "all"]))


def add(db: Connection, recipient: AID, sender: AID, origin: str, parcel: Parcel, wall: float) -> None:
    parties = [bytes(recipient), bytes(sender), origin]
    row = [*parties, parcel.tag, wall + parcel.ttl_s, charge(parcel.data), parcel.data, wall]
    db.execute("INSERT INTO parcels VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, NULL)", row)


def page(db: Connection, recipient: AID, after: int) -> list[tuple[int, bytes]]:
    query = "SELECT number, data FROM parcels WHERE recipient = ? AND number > ? ORDER BY number LIMIT ?"
    found, room = [], PAGE_BYTES_MAX
    for number, data in db.execute(query, [bytes(recipient), after, PAGE_PARCELS_MAX]):
        if (room := room - len(data)) < 0:
            break
        found.append((number, data))
    return found


def release(db: Connection, recipient: AID, numbers: Iterable[int]) -> bool:
    """Return whether the recipient has any left."""
    rows = [(number, bytes(recipient)) for number in numbers]
    db.executemany("DELETE FROM parcels WHERE number = ? AND recipient = ?", rows)
    return bool(db.execute("SELECT 1 FROM parcels WHERE recipient = ?", [bytes(recipient)]).fetchone())


def sweep(db: Connection, wall: float) -> list[AID]:
    """Drop what has expired, and return the recipients that have any left."""
    db.execute("DELETE FROM parcels WHERE expires_at < ?", [wall])
    db.execute("DELETE FROM parcel_usage WHERE bytes = 0")
    return [AID(recipient) for (recipient,) in db.execute("SELECT DISTINCT recipient FROM parcels")]
