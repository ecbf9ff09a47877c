"""DHT datagrams: a signed envelope around one of twelve bodies.

a2ald verifies its own re-encoding of what it knows, so a body writes required fields even when they are
empty, optional ones only when they are not, and our paging keys only to a node that has said it pages.
"""

from enum import IntFlag
from typing import Any, Self, get_args

from attrs import field, frozen

from a2al.core import cbor
from a2al.core.addresses import Address, pack_address, pack_host, unpack_address, unpack_host
from a2al.core.cbor import Fields, sparse
from a2al.core.dht.records import Record
from a2al.core.errors import InvalidAID, Malformed
from a2al.core.identity.aid import AID, native_aid, node_id
from a2al.core.identity.keys import SigningKey, is_signed

SENT_BYTES_MAX = 1200
RECEIVED_BYTES_MAX = 2048
BODY_BYTES_MAX = SENT_BYTES_MAX - 136  # less the envelope, whose features take two bytes more than a2ald's
TRANSACTION_BYTES = 20
WALL_MAX = 2**37  # within the years that `datetime` can write
INVALID_RECORD = 2
REFUSED_BY_POLICY = 1

Encoded = dict[int, Any]


class Features(IntFlag):
    """Bits of the header that a2ald ignores. Ours start high, leaving the low ones to it."""

    NONE = 0
    PAGING = 0x100
    MAILBOX = 0x200
    ON_DISK = 0x400  # its mailbox outlives its process
    SHELTERED = 0x800  # strangers cannot reach it, so it is nobody's contact
    TIME = 0x1000  # it says the time in a pong, to a node that has this bit too
    HANDOVER = 0x2000  # its mailbox exchanges copies with other mailboxes
    LASTING = 0x4000  # it has been running for an hour
    TO_SEED = 0x8000  # of one ping: the sender's user named the receiver as a seed


@frozen(cache_hash=True)
class Contact:
    """A node and where it is. `place` is its NodeID as a number, for XOR distance."""

    aid: AID
    address: Address
    place: int = field(init=False, eq=False, repr=False)

    @place.default
    def _place(self) -> int:
        return int.from_bytes(node_id(self.aid))

    def fields(self) -> Encoded:
        return {
            1: bytes(self.aid),
            2: self.place.to_bytes(32),
            3: pack_host(self.address[0]),
            4: self.address[1],
        }


def _contacts(body: Fields) -> tuple[Contact, ...]:
    """The contacts of a reply, less any whose NodeID is not the hash of its AID."""
    return tuple(
        contact
        for item in body.maps(1)
        for contact in [
            Contact(AID(item.get(1, bytes)), (unpack_host(item.get(3, bytes)), item.uint(4, 65535)))
        ]
        if contact.place == int.from_bytes(item.sized(2, 32))
    )


@frozen
class Ping:
    """`mail_for` is ours: a key, which the receiver subscribes to, that has a new parcel."""

    aid: AID
    mail_for: bytes = b""

    def fields(self) -> Encoded:
        return {1: bytes(self.aid)} | sparse({16: self.mail_for})

    @classmethod
    def read(cls, body: Fields) -> Self:
        return cls(AID(body.get(1, bytes)), body.get(16, bytes, b""))


@frozen
class Pong:
    """`wall` is ours: the Unix time by the sender's clock, or 0 if it does not say."""

    aid: AID
    seen_as: Address
    wall: int = 0

    def fields(self) -> Encoded:
        return {1: bytes(self.aid), 2: pack_address(self.seen_as)} | sparse({16: self.wall})

    @classmethod
    def read(cls, body: Fields) -> Self:
        return cls(AID(body.get(1, bytes)), unpack_address(body.get(2, bytes)), body.uint(16, WALL_MAX, 0))


@frozen
class FindNode:
    key: bytes

    def fields(self) -> Encoded:
        return {1: self.key}

    @classmethod
    def read(cls, body: Fields) -> Self:
        return cls(body.sized(1, 32))


@frozen
class Nodes:
    contacts: tuple[Contact, ...]
    seen_as: Address

    def fields(self) -> Encoded:
        return {1: [contact.fields() for contact in self.contacts], 2: pack_address(self.seen_as)}

    @classmethod
    def read(cls, body: Fields) -> Self:
        return cls(_contacts(body), unpack_address(body.get(2, bytes)))


@frozen
class FindValue:
    """A `type` of 0 asks for every type. `after` is the cursor that the previous page gave."""

    key: bytes
    type: int = 0
    subscribe: bool = False
    after: bytes = b""

    def fields(self) -> Encoded:
        return {1: self.key} | sparse({2: self.type, 3: self.subscribe, 16: self.after})

    @classmethod
    def read(cls, body: Fields) -> Self:
        return cls(
            body.sized(1, 32), body.uint(2, 255, 0), body.get(3, bool, False), body.get(16, bytes, b"")
        )


@frozen
class Values:
    """`cursor` is set when more records follow, and `from_public` when a record came from a public address.

    Those and `has_parcels` are only for an asker that pages.
    """

    contacts: tuple[Contact, ...]
    seen_as: Address
    records: tuple[Record, ...] = ()
    cursor: bytes = b""
    has_parcels: bool = False
    from_public: bool = False

    def fields(self) -> Encoded:
        required = {1: [contact.fields() for contact in self.contacts], 3: pack_address(self.seen_as)}
        records = [record.fields() for record in self.records]
        return required | sparse({4: records, 16: self.cursor, 17: self.has_parcels, 18: self.from_public})

    @classmethod
    def read(cls, body: Fields) -> Self:
        items = body.maps(4) or ([body.map(2)] if 2 in body else [])  # key 2 is an older form
        records = tuple(map(Record.from_fields, items))
        seen_as, cursor = unpack_address(body.get(3, bytes)), body.get(16, bytes, b"")[:32]
        return cls(
            _contacts(body), seen_as, records, cursor, *(body.get(key, bool, False) for key in (17, 18))
        )


@frozen
class Store:
    key: bytes
    record: Record

    def fields(self) -> Encoded:
        return {1: self.record.fields(), 2: self.key}

    @classmethod
    def read(cls, body: Fields) -> Self:
        record = Record.from_fields(body.map(1))
        return cls(body.sized(2, 32) if 2 in body else node_id(record.aid), record)


@frozen
class Hint:
    """How many records of a type wait under the storer's key, and the ids of some."""

    type: int
    count: int
    ids: tuple[bytes, ...] = ()


@frozen
class Stored:
    """`already_had` means that an equal or a newer record is held."""

    stored: bool
    already_had: bool = False
    reason: int = 0
    hints: tuple[Hint, ...] = ()

    def fields(self) -> Encoded:
        hints = [{1: hint.type, 2: hint.count} | sparse({3: list(hint.ids)}) for hint in self.hints]
        return {1: self.stored} | sparse({2: self.already_had, 3: self.reason, 4: hints})

    @classmethod
    def read(cls, body: Fields) -> Self:
        hints = tuple(Hint(hint.uint(1), hint.uint(2), tuple(hint.items(3, bytes))) for hint in body.maps(4))
        return cls(body.get(1, bool), body.get(2, bool, False), body.uint(3, default=0), hints)


@frozen
class Probe:
    token: bytes
    address: Address

    def fields(self) -> Encoded:
        return {1: self.token, 2: pack_address(self.address)}

    @classmethod
    def read(cls, body: Fields) -> Self:
        return cls(body.sized(1, 8), unpack_address(body.get(2, bytes)))


@frozen
class Echo:
    token: bytes

    def fields(self) -> Encoded:
        return {1: self.token}

    @classmethod
    def read(cls, body: Fields) -> Self:
        return cls(body.sized(1, 8))


@frozen
class Push:
    key: bytes
    record: Record

    def fields(self) -> Encoded:
        return {1: self.key, 2: self.record.fields()}

    @classmethod
    def read(cls, body: Fields) -> Self:
        return cls(body.sized(1, 32), Record.from_fields(body.map(2)))


@frozen
class Pushed:
    key: bytes
    id: bytes
    renew: bool = False

    def fields(self) -> Encoded:
        return {1: self.key, 2: self.id} | sparse({3: self.renew})

    @classmethod
    def read(cls, body: Fields) -> Self:
        return cls(body.sized(1, 32), body.sized(2, 32), body.get(3, bool, False))


# In the order of their type numbers, from 1. Each request is followed by its reply.
Body = Ping | Pong | FindNode | Nodes | FindValue | Values | Store | Stored | Probe | Echo | Push | Pushed
_BODIES: dict[int, type[Body]] = dict(enumerate(get_args(Body), 1))
_NUMBERS = {body: number for number, body in _BODIES.items()}


def is_request(body: Body) -> bool:
    return _NUMBERS[type(body)] % 2 == 1


def answers(reply: Body, request: Body) -> bool:
    return _NUMBERS[type(reply)] == _NUMBERS[type(request)] + 1


@frozen
class Message:
    """One DHT datagram, from the node whose signature it bore."""

    sender: AID
    transaction: bytes
    body: Body
    features: int = Features.NONE


def encode_message(key: SigningKey, transaction: bytes, body: Body, features: int = Features.NONE) -> bytes:
    header = cbor.encode({1: 1, 2: int(features), 3: _NUMBERS[type(body)], 4: transaction})
    content = cbor.encode(body.fields())
    signature = key.sign(b"a2al-msg\0" + header + content)
    # The map of keys 1 to 4, spelled out so that its two parts are encoded only once.
    return b"\xa4\x01%b\x02%b\x03\x58\x20%b\x04\x58\x40%b" % (header, content, key.public, signature)


def decode_message(datagram: bytes) -> Message:
    """Read and verify a datagram, or raise `Malformed`. Records inside it are not verified."""
    if len(datagram) > RECEIVED_BYTES_MAX:
        raise Malformed("the datagram is too large")
    envelope = Fields.decode(datagram)
    header, content, public_key = envelope.map(1), envelope.map(2), envelope.sized(3, 32)
    if (kind := _BODIES.get(header.uint(3))) is None:
        raise Malformed("unknown message type")
    try:
        body = kind.read(content)
    except InvalidAID as error:
        raise Malformed(str(error)) from error
    signed = b"a2al-msg\0" + cbor.encode(header.raw) + cbor.encode(content.raw)
    if not is_signed(public_key, signed, envelope.sized(4, 64)):
        raise Malformed("the signature is wrong")
    sender = native_aid(public_key)
    if isinstance(body, Ping | Pong) and body.aid != sender:
        raise Malformed("the message names another node")
    return Message(sender, header.sized(4, TRANSACTION_BYTES), body, header.uint(2, default=0))
