"""The mailbox between our nodes: what is said to a holder, and how much a holder keeps.

The connection says who is speaking: a sender who deposits, a recipient who collects, or another holder that
offers copies. A holder never drops a parcel to make room, and refuses all from a sender that follow one that
it refuses. So what it has from a sender has no gaps, and a recipient may read any holder by itself and
still get letters in order.
"""

from collections.abc import Mapping
from typing import Any, Self

from attrs import Factory, field, frozen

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
PAGE_WITH_ROUTES_BYTES_MAX = PAGE_BYTES_MAX + 24 * PAGE_PARCELS_MAX  # what a frame has room for
OFFERED_MAX = 1024  # digests in one offer
RELEASE_BYTES_MAX = DIGEST_BYTES * PAGE_PARCELS_MAX + 1280
RELEASES_MAX = 32  # in one request or answer
CHARGE_MIN_BYTES = 2048
PAIR_BYTES_MAX = 8 * 2**20  # from one sender to one recipient
SENDER_BYTES_MAX = 16 * 2**20
ORIGIN_BYTES_MAX = 24 * 2**20  # as a sender; up to a sixth more with the copies that it brings
RECIPIENT_BYTES_MAX = 32 * 2**20
DISK_BYTES_MAX = 256 * 2**20
MEMORY_BYTES_MAX = 32 * 2**20  # on a node with no data folder
_NUMBER_MAX = 2**62

Encoded = dict[int, Any]


@frozen
class Parcel:
    """An encoded record that the holder cannot open. The sender knows it again by its `tag`.

    The `route` of a copy is that by which it came to the holder that sends it.
    """

    tag: bytes
    ttl_s: int
    data: bytes = field(repr=False)
    route: Route = ()

    def fields(self) -> Encoded:
        return {1: self.tag, 2: self.ttl_s, 3: self.data} | sparse({4: routes.write(self.route)})

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        if len(data := fields.get(3, bytes)) > PARCEL_BYTES_MAX:
            raise Malformed("a parcel is too large")
        route = routes.read(fields.get(4, str, ""))
        return cls(fields.sized(1, TAG_BYTES), min(fields.uint(2), LIFETIME_S), data, route)


@frozen
class Release:
    """An encoded record in which a recipient says which parcels it has taken. Holders keep it for `ttl_s`."""

    ttl_s: int
    data: bytes = field(repr=False)

    def fields(self) -> Encoded:
        return {2: self.ttl_s, 3: self.data}

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        if len(data := fields.get(3, bytes)) > RELEASE_BYTES_MAX:
            raise Malformed("a release is too large")
        return cls(min(fields.uint(2), LIFETIME_S), data)


@frozen
class Deposit:
    """A sender's parcels. `known` is how many of its parcels for the recipient it believes to be held."""

    recipient: AID
    parcels: tuple[Parcel, ...] = ()
    known: int = 0

    def fields(self) -> Encoded:
        return {1: bytes(self.recipient), 2: [one.fields() for one in self.parcels]} | sparse({5: self.known})

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        return cls(_aid(fields, 1), _parcels(fields, 2), fields.uint(5, default=0))


@frozen
class Held:
    """The answer to a deposit: the tags of all that is held from the sender for the recipient.

    If the sender's count was right, the answer `is_partial`, and has only the tags among those just sent.
    """

    tags: tuple[bytes, ...]
    is_partial: bool = False

    def fields(self) -> Encoded:
        return {1: list(self.tags)} | sparse({2: self.is_partial})

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        tags = tuple(fields.items(1, bytes))
        if any(len(tag) != TAG_BYTES for tag in tags):
            raise Malformed("a tag has the wrong length")
        return cls(tags, fields.get(2, bool, False))


@frozen
class Collect:
    """A recipient's request: drop these parcels, and answer with a page of those numbered above `after`.

    `release` has this holder's numbers. `releases` also cover what was taken from other holders.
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
            tuple(item.uint(1, _NUMBER_MAX) for item in _few(fields, 3, PAGE_PARCELS_MAX)),
            fields.uint(4, _NUMBER_MAX),
            min(fields.uint(5, default=PAGE_BYTES_MAX), PAGE_BYTES_MAX),
            _releases(fields, 6),
        )


@frozen
class Page:
    """The answer to a recipient: parcels by their numbers, and the size of the next one if there is any.

    `routes` are those by which the parcels came to the holder, if it tells. Its own agents' are empty.
    """

    parcels: dict[int, bytes] = field(repr=False)
    next_bytes: int = 0
    routes: Mapping[int, Route] = Factory(dict)

    def fields(self) -> Encoded:
        parcels: dict[int, Encoded] = {number: {1: number, 2: data} for number, data in self.parcels.items()}
        for number, route in self.routes.items():
            parcels[number][3] = routes.write(route)
        return {1: list(parcels.values())} | sparse({2: self.next_bytes})

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        items = _few(fields, 1, PAGE_PARCELS_MAX)
        parcels = {item.uint(1, _NUMBER_MAX): item.get(2, bytes) for item in items}
        told = {item.uint(1): routes.read(item.get(3, str)) for item in items if 3 in item}
        return cls(parcels, fields.uint(2, PARCEL_BYTES_MAX, 0), told)


@frozen
class Offer:
    """Another holder's digests of the parcels that it has for a recipient, and the releases that it has."""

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
class Copy:
    """Parcels from another holder, in the order in which it got them."""

    recipient: AID
    parcels: tuple[Parcel, ...]

    def fields(self) -> Encoded:
        return {9: bytes(self.recipient), 2: [parcel.fields() for parcel in self.parcels]}

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        return cls(_aid(fields, 9), _parcels(fields, 2))


@frozen
class Lacking:
    """The answer to an offer or a copy: the digests of those that are neither held nor known to be taken.

    `releases` prove that some of the others were taken.
    """

    digests: tuple[bytes, ...]
    releases: tuple[Release, ...] = ()

    def fields(self) -> Encoded:
        return {1: b"".join(self.digests)} | sparse({6: [release.fields() for release in self.releases]})

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        return cls(split_digests(fields.get(1, bytes), OFFERED_MAX), _releases(fields, 6))


Request = Deposit | Collect | Offer | Copy


def read_request(fields: cbor.Fields) -> Request:
    if 1 in fields:
        return Deposit.read(fields)
    if 7 in fields:
        return Offer.read(fields)
    if 9 in fields:
        return Copy.read(fields)
    return Collect.read(fields)


def split_digests(data: bytes, count_max: int) -> tuple[bytes, ...]:
    if len(data) % DIGEST_BYTES or len(data) > count_max * DIGEST_BYTES:
        raise Malformed("the digests are cut short or too many")
    return tuple(data[start : start + DIGEST_BYTES] for start in range(0, len(data), DIGEST_BYTES))


@frozen
class Usage:
    """Bytes held, by each account that a parcel is charged to."""

    pair: int
    sender: int
    origin: int  # all that it has brought us itself
    recipient: int
    total: int
    route: Route = ()
    origins: Mapping[str, int] = Factory(dict)  # of that route

    def room(self, *, on_disk: bool) -> int:
        return min(self._room(on_disk=on_disk), ORIGIN_BYTES_MAX - self.origin)

    def room_for_copy(self, *, on_disk: bool) -> int:
        """Copies cannot fill a disk, since a holder that tells no routes may have had them all from one."""
        if not on_disk:
            return self._room(on_disk=False)
        return min(self._room(on_disk=True), DISK_BYTES_MAX - DISK_BYTES_MAX // 8 - self.total)

    def _room(self, *, on_disk: bool) -> int:
        rooms = [
            PAIR_BYTES_MAX - self.pair,
            SENDER_BYTES_MAX - self.sender,
            RECIPIENT_BYTES_MAX - self.recipient,
            (DISK_BYTES_MAX if on_disk else MEMORY_BYTES_MAX) - self.total,
        ]
        if self.route:
            rooms.append(routes.room(self.route, self.origins, ORIGIN_BYTES_MAX, ORIGIN_BYTES_MAX // 24))
        return min(rooms)


def charge(data: bytes) -> int:
    return max(len(data), CHARGE_MIN_BYTES)


def size_with_route(data: bytes, route: Route) -> int:
    return len(data) + len(routes.write(route))


def _aid(fields: cbor.Fields, key: int) -> AID:
    try:
        return AID(fields.get(key, bytes))
    except InvalidAID as error:
        raise Malformed(str(error)) from error


def _parcels(fields: cbor.Fields, key: int) -> tuple[Parcel, ...]:
    return tuple(Parcel.read(item) for item in _few(fields, key, PAGE_PARCELS_MAX))


def _releases(fields: cbor.Fields, key: int) -> tuple[Release, ...]:
    return tuple(Release.read(item) for item in _few(fields, key, RELEASES_MAX))


def _few(fields: cbor.Fields, key: int, count_max: int) -> list[cbor.Fields]:
    if len(items := fields.maps(key)) > count_max:
        raise Malformed("too many items at once")
    return items
