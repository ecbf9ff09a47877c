"""The parcels that this node's mailbox holds for others. Triggers keep the accounts that quotas go by.

A recipient may collect its own on any network, but they are copied only on the one where they were left.
"""

import json
from collections.abc import Iterable
from sqlite3 import Connection

from attrs import frozen

from a2al._net.networks_sql import PRESENT
from a2al.core.identity.aid import AID
from a2al.core.messages import copies, mailbox, routes
from a2al.core.messages.mailbox import PAGE_PARCELS_MAX, Page, Parcel, Usage, charge
from a2al.core.messages.routes import Route


@frozen
class Entry:
    """A parcel in the list of those held, without its content."""

    number: int
    sender: AID
    digest: bytes


def tags(db: Connection, recipient: AID, sender: AID) -> list[bytes]:
    query = "SELECT tag FROM parcels WHERE recipient = ? AND sender = ?"
    return [tag for (tag,) in db.execute(query, [bytes(recipient), bytes(sender)])]


def count(db: Connection, recipient: AID, sender: AID) -> int:
    query = "SELECT count(*) FROM parcels WHERE recipient = ? AND sender = ?"
    return int(db.execute(query, [bytes(recipient), bytes(sender)]).fetchone()[0])


def has_tag(db: Connection, recipient: AID, sender: AID, tag: bytes) -> bool:
    query = "SELECT 1 FROM parcels WHERE recipient = ? AND sender = ? AND tag = ?"
    return db.execute(query, [bytes(recipient), bytes(sender), tag]).fetchone() is not None


def has_digest(db: Connection, recipient: AID, digest: bytes) -> bool:
    query = "SELECT 1 FROM parcels WHERE digest = ? AND recipient = ?"
    return db.execute(query, [digest, bytes(recipient)]).fetchone() is not None


def has_any(db: Connection, recipient: AID, *, from_other_networks: bool = False) -> bool:
    query = f"SELECT 1 FROM parcels WHERE recipient = ? AND {_left_on(from_other_networks)}"
    return db.execute(query, [bytes(recipient)]).fetchone() is not None


def usage(db: Connection, recipient: AID, sender: AID, origin: str, route: Route) -> Usage:
    pair = bytes(sender).hex() + bytes(recipient).hex()
    accounts = [
        f"pair {pair.upper()}",
        f"from {pair[:42].upper()}",
        f"via {origin}",
        f"to {pair[42:].upper()}",
        "all",
    ]
    query = "SELECT account, bytes FROM parcel_usage WHERE account IN (SELECT value FROM json_each(?))"
    used = dict(db.execute(query, [json.dumps([*accounts, *routes.accounts(route)])]).fetchall())
    of_pair, of_sender, of_origin, of_recipient, total = (used.get(account, 0) for account in accounts)
    return Usage(of_pair, of_sender, of_origin, of_recipient, total, route, used)


def add(
    db: Connection, recipient: AID, sender: AID, origin: str, parcel: Parcel, wall: float, *, is_copy: bool
) -> None:
    """The parcel's `route` is that by which it has come to us."""
    parties = [bytes(recipient), bytes(sender), origin, json.dumps(parcel.route)]
    content = [parcel.tag, charge(parcel.data), parcel.data, copies.digest(sender, parcel.data)]
    db.execute(
        "INSERT INTO parcels "
        "(recipient, sender, origin, route, tag, bytes, data, digest, received_at, expires_at, is_copy, "
        f"network) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {PRESENT})",
        [*parties, *content, wall, wall + parcel.ttl_s, is_copy],
    )


def tag_copy(db: Connection, recipient: AID, sender: AID, parcel: Parcel) -> bool:
    """Give the sender's tag to the copy of this parcel. Return whether there is one."""
    query = "UPDATE parcels SET tag = ? WHERE recipient = ? AND sender = ? AND tag = ? AND is_copy"
    values = [parcel.tag, bytes(recipient), bytes(sender), copies.digest(sender, parcel.data)]
    return db.execute(query, values).rowcount > 0


def copied_bytes(db: Connection, recipient: AID) -> int:
    query = "SELECT total(bytes) FROM parcels INDEXED BY parcels_copied WHERE recipient = ? AND is_copy"
    return int(db.execute(query, [bytes(recipient)]).fetchone()[0])


def page(db: Connection, recipient: AID, after: int, bytes_max: int) -> Page:
    query = (
        "SELECT number, data, route FROM checked_parcels WHERE recipient = ? AND number > ? ORDER BY number"
    )
    found: dict[int, bytes] = {}
    told: dict[int, Route] = {}
    frame_room = mailbox.PAGE_WITH_ROUTES_BYTES_MAX
    for number, data, listed in db.execute(query, [bytes(recipient), after]):
        route = tuple(json.loads(listed))
        bytes_max -= len(data)
        frame_room -= mailbox.size_with_route(data, route)
        if bytes_max < 0 or frame_room < 0 or len(found) == PAGE_PARCELS_MAX:
            return Page(found, len(data), told)
        found[number] = data
        told[number] = route
    return Page(found, routes=told)


def entries(db: Connection, recipient: AID, after: int, count_max: int) -> list[Entry]:
    """Those that may be copied on this network."""
    rows = db.execute(
        f"SELECT number, sender, digest FROM parcels WHERE recipient = ? AND network = {PRESENT} "
        "AND number > ? ORDER BY number LIMIT ?",
        [bytes(recipient), after, count_max],
    )
    return [Entry(number, AID(sender), digest) for number, sender, digest in rows]


def load(db: Connection, number: int) -> tuple[bytes, float, Route] | None:
    """A parcel's data, expiry and route, if it is still held."""
    query = "SELECT data, expires_at, route FROM checked_parcels WHERE number = ?"
    row = db.execute(query, [number]).fetchone()
    return (row[0], row[1], tuple(json.loads(row[2]))) if row else None


def remove_numbered(db: Connection, recipient: AID, numbers: Iterable[int]) -> list[bytes]:
    """Return the digests of those that were there."""
    digests = []
    for number in numbers:
        query = "SELECT digest FROM parcels WHERE number = ? AND recipient = ?"
        if row := db.execute(query, [number, bytes(recipient)]).fetchone():
            db.execute("DELETE FROM parcels WHERE number = ?", [number])
            digests.append(row[0])
    return digests


def remove_digests(db: Connection, recipient: AID, digests: Iterable[bytes]) -> bool:
    """Return whether any was there."""
    rows = [(digest, bytes(recipient)) for digest in digests]
    return db.executemany("DELETE FROM parcels WHERE digest = ? AND recipient = ?", rows).rowcount > 0


def expire(db: Connection, wall: float) -> None:
    db.execute("DELETE FROM parcels WHERE expires_at < ?", [wall])
    db.execute("DELETE FROM parcel_usage WHERE bytes = 0")


def recipients(db: Connection, *, from_other_networks: bool = False) -> list[AID]:
    query = f"SELECT DISTINCT recipient FROM parcels WHERE {_left_on(from_other_networks)}"
    return [AID(recipient) for (recipient,) in db.execute(query)]


def fill_digests(db: Connection) -> None:
    """Parcels that were stored in format 5 have none, and SQL cannot work them out."""
    for (number,) in db.execute("SELECT number FROM parcels WHERE digest IS NULL").fetchall():
        for sender, data in db.execute(
            "SELECT sender, data FROM parcels WHERE number = ?", [number]
        ).fetchall():
            digest = copies.digest(AID(sender), data)
            db.execute("UPDATE parcels SET digest = ? WHERE number = ?", [digest, number])


def _left_on(other_networks: bool) -> str:
    return f"network != {PRESENT}" if other_networks else f"network = {PRESENT}"
