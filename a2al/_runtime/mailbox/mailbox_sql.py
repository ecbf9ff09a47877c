"""The `parcels` that this node's mailbox holds for others, and the `releases` that say which were taken.

Triggers keep the accounts that quotas go by. A recipient may collect its parcels on any network, but they are
copied only on the one where they were left.

Releases are kept so that a holder which missed one cannot bring its parcels back. Forgetting a release loses
nothing, because a recipient ignores a letter that comes twice.
"""

import json
from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import Literal

from attrs import field, frozen

from a2al._net.node_state_sql import PRESENT
from a2al.core.identity.aid import AID
from a2al.core.messages import handover, mailbox, routes
from a2al.core.messages.mailbox import PAGE_PARCELS_MAX, TAGS_LISTED_MAX, MailboxUsage, Parcel, ParcelPage
from a2al.core.messages.mailbox_terms import MailboxTerms, ServedUsage
from a2al.core.messages.routes import Route

RELEASES_PER_RECIPIENT_MAX = 256
RELEASES_IN_ALL_MAX = 4096


@frozen
class ListedParcel:
    """A parcel in the list of those held, without its content."""

    number: int
    sender: AID
    digest: bytes


@frozen
class StoredParcel:
    """The content of a held parcel, when it expires, and the route by which it came."""

    data: bytes = field(repr=False)
    expires_at: float
    route: Route


@frozen
class StoredRelease:
    """The digests of parcels that their recipient has taken or, with a `sender`, that it has withdrawn.

    `record` is the signed release, which other holders will believe. It is empty if the recipient gave only
    this holder's numbers.
    """

    number: int
    digests: frozenset[bytes]
    record: bytes = field(repr=False)
    expires_at: float
    sender: AID | None


def tags(db: Connection, recipient: AID, sender: AID, after: bytes) -> list[bytes]:
    """As many of the tags above `after` as one answer takes, in their order."""
    query = "SELECT tag FROM parcels WHERE recipient = ? AND sender = ? AND tag > ? ORDER BY tag LIMIT ?"
    return [tag for (tag,) in db.execute(query, [bytes(recipient), bytes(sender), after, TAGS_LISTED_MAX])]


def count_parcels(db: Connection, recipient: AID, sender: AID) -> int:
    query = "SELECT count(*) FROM parcels WHERE recipient = ? AND sender = ?"
    return int(db.execute(query, [bytes(recipient), bytes(sender)]).fetchone()[0])


def has_tag(db: Connection, recipient: AID, sender: AID, tag: bytes) -> bool:
    query = "SELECT 1 FROM parcels WHERE recipient = ? AND sender = ? AND tag = ?"
    return db.execute(query, [bytes(recipient), bytes(sender), tag]).fetchone() is not None


def has_digest(db: Connection, recipient: AID, digest: bytes) -> bool:
    query = "SELECT 1 FROM parcels WHERE digest = ? AND recipient = ?"
    return db.execute(query, [digest, bytes(recipient)]).fetchone() is not None


def has_parcels(db: Connection, recipient: AID, *, from_other_networks: bool = False) -> bool:
    query = f"SELECT 1 FROM parcels WHERE recipient = ? AND {_left_on(from_other_networks)}"
    return db.execute(query, [bytes(recipient)]).fetchone() is not None


def usage(db: Connection, recipient: AID, sender: AID, origin: str, route: Route) -> MailboxUsage:
    """Read the accounts that a parcel would be charged to, if this origin brought it."""
    # The triggers name an account with SQLite's `hex`, which gives capitals.
    sender_hex = bytes(sender).hex().upper()
    recipient_hex = bytes(recipient).hex().upper()
    of_pair = f"pair {sender_hex}{recipient_hex}"
    of_sender = f"from {sender_hex}"
    of_origin = f"via {origin}"
    of_recipient = f"to {recipient_hex}"
    accounts = [of_pair, of_sender, of_origin, of_recipient, "all", *routes.accounts(route)]
    query = "SELECT account, bytes FROM parcel_usage WHERE account IN (SELECT value FROM json_each(?))"
    used = dict(db.execute(query, [json.dumps(accounts)]).fetchall())
    return MailboxUsage(
        pair=used.get(of_pair, 0),
        sender=used.get(of_sender, 0),
        origin=used.get(of_origin, 0),
        recipient=used.get(of_recipient, 0),
        total=used.get("all", 0),
        route=route,
        origins=used,
    )


def served_usage(db: Connection, origin: str = "") -> ServedUsage:
    """Read the accounts of what is kept under `mailbox_bytes`, with that of one guest's origin."""
    of_origin = f"guest {origin}"
    query = "SELECT account, bytes FROM parcel_usage WHERE account IN ('served', 'guests', ?)"
    used = dict(db.execute(query, [of_origin]).fetchall())
    return ServedUsage(used.get("served", 0), used.get("guests", 0), used.get(of_origin, 0))


def served_free_bytes(db: Connection, terms: MailboxTerms, sender: AID, recipient: AID, origin: str) -> int:
    """How much more this node keeps, as a named mailbox, of what the sender has for the recipient."""
    if not terms.covers(sender, recipient):
        return 0
    return terms.free_bytes(served_usage(db, origin), sender)


def copied_bytes(db: Connection, recipient: AID) -> int:
    """How much of what is held for the recipient has come from other holders."""
    query = "SELECT total(bytes) FROM parcels INDEXED BY parcels_copied WHERE recipient = ? AND is_copy"
    return int(db.execute(query, [bytes(recipient)]).fetchone()[0])


def add_parcel(
    db: Connection,
    recipient: AID,
    sender: AID,
    origin: str,
    parcel: Parcel,
    wall: float,
    *,
    is_copy: bool = False,
    kept_for: Literal["served", "guest"] | None = None,
) -> None:
    """Hold a parcel that this origin has brought. Its `route` is that by which it has come to us.

    `kept_for` says what its sender is, if it is kept under `mailbox_bytes`.
    """
    db.execute(
        "INSERT INTO parcels "
        "(recipient, sender, origin, route, tag, bytes, data, digest, received_at, expires_at, is_copy, "
        f"kept_for, network) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {PRESENT})",
        [
            bytes(recipient),
            bytes(sender),
            origin,
            json.dumps(parcel.route),
            parcel.tag,
            mailbox.charge(parcel.data),
            parcel.data,
            handover.digest(sender, parcel.data),
            wall,
            wall + parcel.ttl_s,
            is_copy,
            kept_for,
        ],
    )


def tag_copy(db: Connection, recipient: AID, sender: AID, parcel: Parcel) -> bool:
    """Give the sender's tag to the copy of this parcel, and return whether there is one."""
    query = "UPDATE parcels SET tag = ? WHERE recipient = ? AND sender = ? AND tag = ? AND is_copy"
    values = [parcel.tag, bytes(recipient), bytes(sender), handover.digest(sender, parcel.data)]
    return db.execute(query, values).rowcount > 0


def page(db: Connection, recipient: AID, after: int, bytes_max: int) -> ParcelPage:
    """Read as many of the recipient's parcels numbered above `after` as fit `bytes_max` and a frame."""
    query = (
        "SELECT number, data, route FROM checked_parcels WHERE recipient = ? AND number > ? ORDER BY number"
    )
    parcels: dict[int, bytes] = {}
    their_routes: dict[int, Route] = {}
    budget = mailbox.PageBudget(bytes_max)
    for number, data, route_json in db.execute(query, [bytes(recipient), after]):
        route = tuple(json.loads(route_json))
        if not budget.add(data, route):
            return ParcelPage(parcels, next_bytes=len(data), routes=their_routes)
        parcels[number] = data
        their_routes[number] = route
    return ParcelPage(parcels, routes=their_routes)


def list_parcels(
    db: Connection, recipient: AID, after: int, count_max: int, *, kept_too: bool
) -> list[ListedParcel]:
    """List the recipient's parcels that are numbered above `after`, and may be copied on this network."""
    rows = db.execute(
        f"SELECT number, sender, digest FROM parcels WHERE recipient = ? AND network = {PRESENT} "
        "AND number > ? AND (? OR kept_for IS NULL) ORDER BY number LIMIT ?",
        [bytes(recipient), after, kept_too, count_max],
    )
    return [ListedParcel(number, AID(sender), digest) for number, sender, digest in rows]


def load_parcel(db: Connection, number: int) -> StoredParcel | None:
    query = "SELECT data, expires_at, route FROM checked_parcels WHERE number = ?"
    row = db.execute(query, [number]).fetchone()
    if row is None:
        return None
    data, expires_at, route_json = row
    return StoredParcel(data, expires_at, tuple(json.loads(route_json)))


def remove_numbered(db: Connection, recipient: AID, numbers: Iterable[int]) -> list[bytes]:
    """Drop parcels by their numbers, and return the digests of those that were there."""
    digests = []
    for number in numbers:
        query = "SELECT digest FROM parcels WHERE number = ? AND recipient = ?"
        if row := db.execute(query, [number, bytes(recipient)]).fetchone():
            db.execute("DELETE FROM parcels WHERE number = ?", [number])
            digests.append(row[0])
    return digests


def last_number(db: Connection) -> int:
    return db.execute("SELECT max(number) FROM parcels").fetchone()[0] or 0


def kept_numbers(db: Connection, recipient: AID, sender: AID, digests: Iterable[bytes]) -> dict[bytes, int]:
    """The numbers of those of these parcels that their sender has left here as a named mailbox."""
    query = (
        "SELECT min(number) FROM parcels INDEXED BY parcels_by_digest "
        "WHERE digest = ? AND recipient = ? AND sender = ? AND kept_for IS NOT NULL"
    )
    found = {one: db.execute(query, [one, bytes(recipient), bytes(sender)]).fetchone()[0] for one in digests}
    return {digest: number for digest, number in found.items() if number}


def remove_digests(db: Connection, recipient: AID, digests: Iterable[bytes], sender: AID | None) -> bool:
    """Drop parcels by their digests, and return whether any was there. With a `sender`, only its own go."""
    rows = [(digest, bytes(recipient), bytes(sender) if sender else None) for digest in digests]
    query = "DELETE FROM parcels WHERE digest = ? AND recipient = ? AND sender = coalesce(?, sender)"
    return db.executemany(query, rows).rowcount > 0


def recipients_with_parcels(db: Connection, *, from_other_networks: bool = False) -> list[AID]:
    query = f"SELECT DISTINCT recipient FROM parcels WHERE {_left_on(from_other_networks)}"
    return [AID(recipient) for (recipient,) in db.execute(query)]


def fill_digests(db: Connection) -> None:
    """Give digests to the parcels that were stored in format 5. A migration's SQL cannot work them out."""
    for (number,) in db.execute("SELECT number FROM parcels WHERE digest IS NULL").fetchall():
        # One at a time, so that they are never all in memory.
        sender, data = db.execute("SELECT sender, data FROM parcels WHERE number = ?", [number]).fetchone()
        db.execute(
            "UPDATE parcels SET digest = ? WHERE number = ?", [handover.digest(AID(sender), data), number]
        )


def add_release(
    db: Connection,
    recipient: AID,
    digests: Sequence[bytes],
    record: bytes,
    expires_at: float,
    sender: AID | None = None,
) -> None:
    """Keep a release, and forget the oldest that are beyond either limit.

    A recipient's own are counted apart from senders', which anyone can sign.
    """
    db.execute(
        "INSERT INTO releases (recipient, expires_at, digests, record, sender, network) "
        f"VALUES (?, ?, ?, ?, ?, {PRESENT})",
        [bytes(recipient), expires_at, b"".join(digests), record, bytes(sender) if sender else None],
    )
    alike = "FROM releases WHERE recipient = ?1 AND (sender IS NULL) = ?3"
    db.execute(
        f"DELETE {alike} AND number <= (SELECT number {alike} ORDER BY number DESC LIMIT 1 OFFSET ?2)",
        [bytes(recipient), RELEASES_PER_RECIPIENT_MAX, sender is None],
    )
    db.execute(
        "DELETE FROM releases WHERE number <= (SELECT max(number) FROM releases) - ?", [RELEASES_IN_ALL_MAX]
    )


def load_releases(db: Connection, recipient: AID, after: int = 0) -> list[StoredRelease]:
    """Read the recipient's releases that are numbered above `after`, oldest first."""
    rows = db.execute(
        "SELECT number, digests, record, expires_at, sender FROM checked_releases "
        "WHERE recipient = ? AND number > ? ORDER BY number",
        [bytes(recipient), after],
    )
    return [
        StoredRelease(
            number,
            frozenset(mailbox.split_digests(digests, PAGE_PARCELS_MAX)),
            record,
            expires_at,
            AID(sender) if sender else None,
        )
        for number, digests, record, expires_at, sender in rows
    ]


def withdrawn(db: Connection, recipient: AID, sender: AID) -> set[bytes]:
    """The digests of the parcels for the recipient that this sender has withdrawn."""
    query = "SELECT digests FROM checked_releases WHERE recipient = ? AND sender = ?"
    found: set[bytes] = set()
    for (digests,) in db.execute(query, [bytes(recipient), bytes(sender)]):
        found.update(mailbox.split_digests(digests, PAGE_PARCELS_MAX))
    return found


def recipients_with_releases(db: Connection) -> list[AID]:
    """The recipients with a signed release, which can be shown to the other holders of this network."""
    query = f"SELECT DISTINCT recipient FROM releases WHERE record != x'' AND network = {PRESENT}"
    return [AID(recipient) for (recipient,) in db.execute(query)]


def expire(db: Connection, wall: float) -> None:
    """Delete the parcels and releases whose time has passed, and the accounts that are empty."""
    db.execute("DELETE FROM parcels WHERE expires_at < ?", [wall])
    db.execute("DELETE FROM parcel_usage WHERE bytes = 0")
    db.execute("DELETE FROM releases WHERE expires_at < ?", [wall])


def _left_on(other_networks: bool) -> str:
    return f"network != {PRESENT}" if other_networks else f"network = {PRESENT}"
