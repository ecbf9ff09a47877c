"""The mailbox between our nodes: what is said to a holder, and how much a holder keeps.

The connection says who is speaking: the sender of a deposit, or the recipient who collects. A holder never
drops a parcel to make room, and refuses all that follow one that it refuses. So what it has from a sender
has no gaps, and a recipient may read any holder by itself and still get letters in order.
"""

from typing import Self

from attrs import field, frozen

from a2al.core import cbor
from a2al.core.errors import InvalidAID, Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages.letters import LIFETIME_S, NOTE_BYTES_MAX

MAGIC = b"a2mx"
HOLDERS = 4
TAG_BYTES = 16
PARCEL_BYTES_MAX = NOTE_BYTES_MAX + 2048
PAGE_PARCELS_MAX = 128
PAGE_BYTES_MAX = 192 * 1024
FRAME_BYTES_MAX = PAGE_BYTES_MAX + 64 * PAGE_PARCELS_MAX
CHARGE_MIN_BYTES = 2048
PAIR_BYTES_MAX = 8 * 2**20  # from one sender to one recipient
SENDER_BYTES_MAX = 16 * 2**20
ORIGIN_BYTES_MAX = 24 * 2**20
RECIPIENT_BYTES_MAX = 32 * 2**20
DISK_BYTES_MAX = 256 * 2**20
MEMORY_BYTES_MAX = 32 * 2**20  # on a node with no data folder


@frozen
class Parcel:
    """An encoded record that the holder does not read. The sender knows it again by its `tag`."""

    tag: bytes
    ttl_s: int
    data: bytes = field(repr=False)


@frozen
class Deposit:
    """It is answered with the tags of all that is held from this sender for the recipient."""

    recipient: AID
    parcels: tuple[Parcel, ...] = ()

    def fields(self) -> dict[int, object]:
        return {1: bytes(self.recipient), 2: [{1: p.tag, 2: p.ttl_s, 3: p.data} for p in self.parcels]}

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        parcels = tuple(
            Parcel(item.sized(1, TAG_BYTES), min(item.uint(2), LIFETIME_S), item.get(3, bytes))
            for item in _few(fields, 2)
        )
        if any(len(parcel.data) > PARCEL_BYTES_MAX for parcel in parcels):
            raise Malformed("a parcel is too large")
        try:
            return cls(AID(fields.get(1, bytes)), parcels)
        except InvalidAID as error:
            raise Malformed(str(error)) from error


@frozen
class Collect:
    """Release these parcels, and answer with a page of those whose number is above `after`."""

    release: tuple[int, ...] = ()
    after: int = 0

    def fields(self) -> dict[int, object]:
        return {3: [{1: number} for number in self.release], 4: self.after}

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        return cls(tuple(item.uint(1, 2**62) for item in _few(fields, 3)), fields.uint(4, 2**62))


def read_request(fields: cbor.Fields) -> Deposit | Collect:
    return Deposit.read(fields) if 1 in fields else Collect.read(fields)


def write_tags(tags: list[bytes]) -> dict[int, object]:
    return {1: tags}


def read_tags(fields: cbor.Fields) -> set[bytes]:
    return set(fields.items(1, bytes))


def write_page(page: list[tuple[int, bytes]]) -> dict[int, object]:
    return {1: [{1: number, 2: data} for number, data in page]}


def read_page(fields: cbor.Fields) -> list[tuple[int, bytes]]:
    return [(item.uint(1, 2**62), item.get(2, bytes)) for item in _few(fields, 1)]


@frozen
class Usage:
    """Bytes held, by each account that a deposit is charged to."""

    pair: int
    sender: int
    origin: int
    recipient: int
    total: int

    def room(self, *, on_disk: bool) -> int:
        return min(
            PAIR_BYTES_MAX - self.pair,
            SENDER_BYTES_MAX - self.sender,
            ORIGIN_BYTES_MAX - self.origin,
            RECIPIENT_BYTES_MAX - self.recipient,
            (DISK_BYTES_MAX if on_disk else MEMORY_BYTES_MAX) - self.total,
        )


def charge(data: bytes) -> int:
    return max(len(data), CHARGE_MIN_BYTES)


def _few(fields: cbor.Fields, key: int) -> list[cbor.Fields]:
    if len(items := fields.maps(key)) > PAGE_PARCELS_MAX:
        raise Malformed("too many parcels at once")
    return items
