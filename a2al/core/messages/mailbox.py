"""The protocol of a mailbox, in which a node holds parcels for agents that are away, and its quotas.

The connection says who is speaking, and each request has one answer:

- A sender makes a `DepositRequest`, and gets a `DepositReply`.
- A sender that has given letters up makes a `WithdrawRequest`, and gets a `WithdrawReply`.
- A recipient makes a `CollectRequest`, and gets a `ParcelPage`.
- Another holder makes an `OfferRequest` and then a `CopyRequest`, and gets a `LackingReply` to each.

A holder never drops a parcel to make space, and refuses all from a sender that follow one that it refuses.
So what it has from a sender has no gaps, and a recipient may read any holder by itself and still get letters
in order.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

from attrs import Factory, evolve, field, frozen

from a2al.core import cbor
from a2al.core.cbor import sparse
from a2al.core.errors import InvalidAID, Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages import routes
from a2al.core.messages.letters import LIFETIME_S, NOTE_BYTES_MAX
from a2al.core.messages.routes import Route

MAGIC = b"a2mx"
TAG_BYTES = 16
DIGEST_BYTES = 16
PARCEL_BYTES_MAX = NOTE_BYTES_MAX + 2048
PAGE_PARCELS_MAX = 128
PAGE_BYTES_MAX = 192 * 1024
FRAME_BYTES_MAX = PAGE_BYTES_MAX + 64 * PAGE_PARCELS_MAX
PAGE_WITH_ROUTES_BYTES_MAX = PAGE_BYTES_MAX + 24 * PAGE_PARCELS_MAX  # what fits a frame
TAGS_LISTED_MAX = 8000  # in one answer; more than an ordinary quota holds
OFFERED_MAX = 1024  # digests in one offer
RELEASE_BYTES_MAX = DIGEST_BYTES * PAGE_PARCELS_MAX + 1280
RELEASES_MAX = 32  # in one request or answer
NUMBER_MAX = 2**62

# The quotas. See `charge`.
CHARGE_MIN_BYTES = 2048
PAIR_BYTES_MAX = 8 * 2**20  # from one sender to one recipient
SENDER_BYTES_MAX = 16 * 2**20
ORIGIN_BYTES_MAX = 24 * 2**20  # as a sender; up to a sixth more with the copies that it brings
RECIPIENT_BYTES_MAX = 32 * 2**20
DISK_BYTES_MAX = 256 * 2**20
MEMORY_BYTES_MAX = 32 * 2**20  # on a node with no data folder

Encoded = dict[int, Any]


@frozen
class Parcel:
    """A sealed letter in a mailbox: an encoded record that its holder cannot open.

    The sender knows it again by its `tag`. The `route` of a copy is that by which it came to the holder that
    sends it. A parcel that is deposited with `file_bytes_after` has a piece of a file, of which that much
    more is to follow.
    """

    tag: bytes
    ttl_s: int
    data: bytes = field(repr=False)
    route: Route = ()
    file_bytes_after: int | None = None

    def fields(self) -> Encoded:
        piece = {} if self.file_bytes_after is None else {13: self.file_bytes_after}
        return {1: self.tag, 2: self.ttl_s, 3: self.data} | sparse({4: routes.write(self.route)}) | piece

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        data = fields.get(3, bytes)
        if len(data) > PARCEL_BYTES_MAX:
            raise Malformed("a parcel is too large")
        route = routes.read(fields.get(4, str, ""))
        after = fields.uint(13, NUMBER_MAX) if 13 in fields else None
        return cls(fields.sized(1, TAG_BYTES), min(fields.uint(2), LIFETIME_S), data, route, after)


@frozen
class Release:
    """An encoded record in which a recipient names parcels that it has taken, or a sender ones it withdraws.

    Holders keep it for `ttl_s`.
    """

    ttl_s: int
    data: bytes = field(repr=False)

    def fields(self) -> Encoded:
        return {2: self.ttl_s, 3: self.data}

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        data = fields.get(3, bytes)
        if len(data) > RELEASE_BYTES_MAX:
            raise Malformed("a release is too large")
        return cls(min(fields.uint(2), LIFETIME_S), data)


@frozen
class DepositRequest:
    """A sender asks a mailbox to hold these parcels.

    `known` is how many of its parcels for the recipient the sender believes to be there already. A
    request `is_named` if a user chose this mailbox by its address. One that is goes on with a long list of
    tags by giving the last as `after`.
    """

    recipient: AID
    parcels: tuple[Parcel, ...] = ()
    known: int = 0
    is_named: bool = False
    after: bytes = b""

    def fields(self) -> Encoded:
        parcels = [parcel.fields() for parcel in self.parcels]
        return {1: bytes(self.recipient), 2: parcels} | sparse(
            {5: self.known, 15: self.is_named, 16: self.after}
        )

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        return cls(
            _aid(fields, 1),
            _parcels(fields, 2),
            known=fields.uint(5, default=0),
            is_named=fields.get(15, bool, False),
            after=fields.sized(16, TAG_BYTES) if 16 in fields else b"",
        )


@frozen
class DepositReply:
    """The answer to a deposit gives the tags of all that is held from the sender for the recipient.

    If the sender's count was right, the answer `is_partial`, and has only the tags among those just sent.
    Otherwise it has the lowest `TAGS_LISTED_MAX`. A mailbox that was asked by name, and serves one of the two
    parties, gives the `free_bytes` that it has left for the sender. One that `takes_pieces` knows to keep
    space free of them.
    """

    tags: tuple[bytes, ...]
    is_partial: bool = False
    free_bytes: int | None = None
    takes_pieces: bool = True

    def fields(self) -> Encoded:
        space = {} if self.free_bytes is None else {3: self.free_bytes}
        return {1: list(self.tags)} | sparse({2: self.is_partial, 13: self.takes_pieces}) | space

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        tags = tuple(fields.items(1, bytes))
        if any(len(tag) != TAG_BYTES for tag in tags):
            raise Malformed("a tag has the wrong length")
        free_bytes = fields.uint(3, NUMBER_MAX) if 3 in fields else None
        return cls(tags, fields.get(2, bool, False), free_bytes, takes_pieces=fields.get(13, bool, False))


@frozen
class WithdrawRequest:
    """A sender asks a mailbox to drop some of its parcels for a recipient, and to take them from nobody."""

    recipient: AID
    releases: tuple[Release, ...]

    def fields(self) -> Encoded:
        return {10: bytes(self.recipient), 6: [release.fields() for release in self.releases]}

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        return cls(_aid(fields, 10), _releases(fields, 6))


@frozen
class WithdrawReply:
    """The answer to a withdrawal has the digests of the dropped parcels that were never handed out."""

    unread: tuple[bytes, ...]

    def fields(self) -> Encoded:
        return {1: b"".join(self.unread)}

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        return cls(split_digests(fields.get(1, bytes), RELEASES_MAX * PAGE_PARCELS_MAX))


@frozen
class CollectRequest:
    """A recipient asks a mailbox to drop some parcels, and to send a page of those numbered above `after`.

    `release` names the parcels to drop by this holder's numbers. `releases` are signed, and also cover what
    was taken from other holders.
    """

    release: tuple[int, ...] = ()
    after: int = 0
    bytes_max: int = PAGE_BYTES_MAX
    releases: tuple[Release, ...] = ()

    def fields(self) -> Encoded:
        required = {3: [{1: number} for number in self.release], 4: self.after, 5: self.bytes_max}
        return required | sparse({6: [release.fields() for release in self.releases]})

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        return cls(
            release=tuple(item.uint(1, NUMBER_MAX) for item in _maps(fields, 3, PAGE_PARCELS_MAX)),
            after=fields.uint(4, NUMBER_MAX),
            bytes_max=min(fields.uint(5, default=PAGE_BYTES_MAX), PAGE_BYTES_MAX),
            releases=_releases(fields, 6),
        )


@frozen
class ParcelPage:
    """The answer to a recipient gives parcels by their numbers, and the size of the next if there is one.

    `routes` are those by which the parcels came to the holder, if it reports them. The route of a parcel from
    one of the holder's own agents is empty.
    """

    parcels: dict[int, bytes] = field(repr=False)
    next_bytes: int = 0
    routes: Mapping[int, Route] = Factory(dict)

    @property
    def may_be_full(self) -> bool:
        """Whether another parcel might not have fitted."""
        size = sum(map(len, self.parcels.values()))
        return len(self.parcels) >= PAGE_PARCELS_MAX or size + PARCEL_BYTES_MAX > PAGE_BYTES_MAX

    def fields(self) -> Encoded:
        parcels: dict[int, Encoded] = {number: {1: number, 2: data} for number, data in self.parcels.items()}
        for number, route in self.routes.items():
            parcels[number][3] = routes.write(route)
        return {1: list(parcels.values())} | sparse({2: self.next_bytes})

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        items = _maps(fields, 1, PAGE_PARCELS_MAX)
        parcels = {item.uint(1, NUMBER_MAX): item.get(2, bytes) for item in items}
        reported = {item.uint(1): routes.read(item.get(3, str)) for item in items if 3 in item}
        return cls(parcels, fields.uint(2, PARCEL_BYTES_MAX, 0), reported)


@frozen
class OfferRequest:
    """Another holder lists the digests of its parcels for a recipient, and shows the releases that it has."""

    recipient: AID
    digests: tuple[bytes, ...]
    releases: tuple[Release, ...] = ()

    def fields(self) -> Encoded:
        releases = [release.fields() for release in self.releases]
        return {7: bytes(self.recipient), 8: b"".join(self.digests)} | sparse({6: releases})

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        return cls(_aid(fields, 7), split_digests(fields.get(8, bytes), OFFERED_MAX), _releases(fields, 6))


@frozen
class CopyRequest:
    """Another holder asks a mailbox to hold copies of these parcels, in the order in which it got them."""

    recipient: AID
    parcels: tuple[Parcel, ...]

    def fields(self) -> Encoded:
        return {9: bytes(self.recipient), 2: [parcel.fields() for parcel in self.parcels]}

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        return cls(_aid(fields, 9), _parcels(fields, 2))


@frozen
class LackingReply:
    """The answer to an offer or a copy gives the digests that are neither held nor known to be taken.

    `releases` prove that some of the others were taken.
    """

    digests: tuple[bytes, ...]
    releases: tuple[Release, ...] = ()

    def fields(self) -> Encoded:
        return {1: b"".join(self.digests)} | sparse({6: [release.fields() for release in self.releases]})

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        return cls(split_digests(fields.get(1, bytes), OFFERED_MAX), _releases(fields, 6))


MailboxRequest = DepositRequest | WithdrawRequest | CollectRequest | OfferRequest | CopyRequest


def read_request(fields: cbor.Fields) -> MailboxRequest:
    """Parse any request. The key that holds the recipient says which it is, and a collection has none."""
    if 1 in fields:
        return DepositRequest.read(fields)
    if 7 in fields:
        return OfferRequest.read(fields)
    if 9 in fields:
        return CopyRequest.read(fields)
    if 10 in fields:
        return WithdrawRequest.read(fields)
    return CollectRequest.read(fields)


def split_digests(data: bytes, count_max: int) -> tuple[bytes, ...]:
    if len(data) % DIGEST_BYTES or len(data) > count_max * DIGEST_BYTES:
        raise Malformed("the digests are cut short or too many")
    return tuple(data[start : start + DIGEST_BYTES] for start in range(0, len(data), DIGEST_BYTES))


@frozen
class MailboxUsage:
    """The bytes that a mailbox holds, by each account that a new parcel would be charged to."""

    pair: int
    sender: int
    origin: int  # all that the origin which brings the parcel has brought us itself
    recipient: int
    total: int
    route: Route = ()
    origins: Mapping[str, int] = Factory(dict)  # the accounts of that route

    def admits_deposit(self, data: bytes, copied_bytes: Callable[[], int], *, on_disk: bool) -> bool:
        """Whether every quota has space for a parcel that its sender brings.

        The copies that other holders have sent for the recipient are not counted against the recipient's
        quota. They are spare, and must not keep out a parcel that may be held nowhere else. Summing them
        takes a query, so `copied_bytes` is called only if it can matter.
        """
        if charge(data) <= self.free_bytes(on_disk=on_disk):
            return True
        without_copies = evolve(self, recipient=self.recipient - copied_bytes())
        return charge(data) <= without_copies.free_bytes(on_disk=on_disk)

    def admits_file(self, size: int, *, on_disk: bool) -> bool:
        """Whether this much of a file's pieces would leave a quarter of every quota free."""

        def scaled(used: int) -> int:
            return (used + size) * 4 // 3

        after = MailboxUsage(
            pair=scaled(self.pair),
            sender=scaled(self.sender),
            origin=scaled(self.origin),
            recipient=scaled(self.recipient),
            total=scaled(self.total),
            route=self.route,
            origins={account: used * 4 // 3 for account, used in self.origins.items()},
        )
        return after.free_bytes(on_disk=on_disk) >= 0

    def admits_copy(self, data: bytes, *, on_disk: bool) -> bool:
        """Whether every quota has space for a parcel that another holder brings.

        Copies may not fill a disk, since a holder that reports no routes may have had them all from one
        origin.
        """
        free = self._free_for_any(on_disk=on_disk)
        if on_disk:
            free = min(free, DISK_BYTES_MAX - DISK_BYTES_MAX // 8 - self.total)
        return charge(data) <= free

    def free_bytes(self, *, on_disk: bool) -> int:
        """The space that the tightest quota leaves for a deposit."""
        return min(self._free_for_any(on_disk=on_disk), ORIGIN_BYTES_MAX - self.origin)

    def _free_for_any(self, *, on_disk: bool) -> int:
        total_max = DISK_BYTES_MAX if on_disk else MEMORY_BYTES_MAX
        free = [
            PAIR_BYTES_MAX - self.pair,
            SENDER_BYTES_MAX - self.sender,
            RECIPIENT_BYTES_MAX - self.recipient,
            total_max - self.total,
        ]
        if self.route:
            free.append(routes.free_bytes(self.route, self.origins, ORIGIN_BYTES_MAX, ORIGIN_BYTES_MAX // 24))
        return min(free)


def charge(data: bytes) -> int:
    """The bytes that a parcel counts as. There is a minimum, so that the quotas also bound their number."""
    return max(len(data), CHARGE_MIN_BYTES)


class PageBudget:
    """Counts the parcels of one page against `bytes_max`, the size of a frame, and `PAGE_PARCELS_MAX`."""

    def __init__(self, bytes_max: int) -> None:
        self._bytes_left = bytes_max
        self._frame_bytes_left = PAGE_WITH_ROUTES_BYTES_MAX
        self._parcels_left = PAGE_PARCELS_MAX

    def add(self, data: bytes, route: Route) -> bool:
        """Count one more parcel, and return whether the page is still within every limit."""
        self._bytes_left -= len(data)
        self._frame_bytes_left -= len(data) + len(routes.write(route))
        self._parcels_left -= 1
        return min(self._bytes_left, self._frame_bytes_left, self._parcels_left) >= 0


def _aid(fields: cbor.Fields, key: int) -> AID:
    try:
        return AID(fields.get(key, bytes))
    except InvalidAID as error:
        raise Malformed(str(error)) from error


def _parcels(fields: cbor.Fields, key: int) -> tuple[Parcel, ...]:
    return tuple(Parcel.read(item) for item in _maps(fields, key, PAGE_PARCELS_MAX))


def _releases(fields: cbor.Fields, key: int) -> tuple[Release, ...]:
    return tuple(Release.read(item) for item in _maps(fields, key, RELEASES_MAX))


def _maps(fields: cbor.Fields, key: int, count_max: int) -> list[cbor.Fields]:
    items = fields.maps(key)
    if len(items) > count_max:
        raise Malformed("too many items at once")
    return items
