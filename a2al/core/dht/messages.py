"""The DHT's datagrams. Each is a signed envelope around one of twelve bodies: six requests and their replies.

a2ald checks a signature against its own re-encoding of the fields that it knows. So a body writes required
fields even when they are empty, and optional ones only when they are not. Keys from 16 up are this library's
extensions, and go only to a node whose features say that it understands them.
"""

from enum import IntFlag
from typing import Any, Self, final, get_args

from attrs import field, frozen

from a2al.core import cbor
from a2al.core.addresses import Address, pack_address, pack_host, unpack_address, unpack_host
from a2al.core.cbor import Fields, sparse
from a2al.core.dht.records import Record, record_from_fields, record_to_fields
from a2al.core.errors import InvalidAID, Malformed
from a2al.core.identity.aid import AID, native_aid, node_id
from a2al.core.identity.keys import SigningKey, is_signed

SENT_BYTES_MAX = 1200
RECEIVED_BYTES_MAX = 2048
BODY_BYTES_MAX = SENT_BYTES_MAX - 136  # less the envelope, whose features take two bytes more than a2ald's
TRANSACTION_BYTES = 20
WALL_MAX = 2**37  # within the years that `datetime` can write

# The values of `Stored.reason`.
REFUSED_BY_POLICY = 1
INVALID_RECORD = 2

_SIGNATURE_PREFIX = b"a2al-msg\0"


@final
class Features(IntFlag):
    """The bits with which a node says, in each message's header, what it supports.

    a2ald ignores them. They start high, to leave the low bits to it.

    Attributes:
        NONE: No feature.
        PAGING: It gives and reads a key's records page by page.
        MAILBOX: It keeps parcels for absent agents.
        ON_DISK: Its mailbox outlives its process.
        CLIENT_MODE: Strangers cannot reach it, so it belongs in nobody's routing table.
        TIME: It gives its time in a `Pong`, to a node that has this bit too.
        HANDOVER: Its mailbox exchanges copies with other mailboxes.
        LONG_RUNNING: It has been running for an hour.
        TO_SEED: The sender's user named the receiver as a seed. It is set on that one `Ping`.
    """

    NONE = 0
    PAGING = 0x100
    MAILBOX = 0x200
    ON_DISK = 0x400
    CLIENT_MODE = 0x800
    TIME = 0x1000
    HANDOVER = 0x2000
    LONG_RUNNING = 0x4000
    TO_SEED = 0x8000


@final
@frozen(cache_hash=True)
class NodeContact:
    """A node of the DHT, and the address at which it is reached.

    Attributes:
        aid: The node's own AID.
        address: Its IP address and UDP port.
        position: Its node id as a number. The distance between two positions is their XOR.
    """

    aid: AID
    address: Address
    position: int = field(init=False, eq=False, repr=False)

    @position.default
    def _compute_position(self) -> int:
        return int.from_bytes(node_id(self.aid))

    def _to_fields(self) -> dict[int, Any]:
        host, port = self.address
        return {1: bytes(self.aid), 2: self.position.to_bytes(32), 3: pack_host(host), 4: port}


def _read_contacts(body: Fields) -> tuple[NodeContact, ...]:
    """Read the contacts of a reply, leaving out any whose node id is not the hash of its AID."""
    contacts = []
    for item in body.maps(1):
        aid = AID(item.get(1, bytes))
        contact = NodeContact(aid, (unpack_host(item.get(3, bytes)), item.uint(4, 65535)))
        if contact.position == int.from_bytes(item.sized(2, 32)):
            contacts.append(contact)
    return tuple(contacts)


@final
@frozen
class Ping:
    """A request that asks whether a node is there. The reply is `Pong`.

    Attributes:
        aid: The sender's AID.
        mail_for: A key that the receiver subscribes to and that has a new parcel, or empty.
    """

    aid: AID
    mail_for: bytes = b""

    def _to_fields(self) -> dict[int, Any]:
        return {1: bytes(self.aid)} | sparse({16: self.mail_for})

    @classmethod
    def _from_fields(cls, body: Fields) -> Self:
        return cls(AID(body.get(1, bytes)), body.get(16, bytes, b""))


@final
@frozen
class Pong:
    """The reply to `Ping`.

    Attributes:
        aid: The sender's AID.
        seen_as: The address that the request came from.
        wall: The Unix time by the sender's clock, or 0 if it does not say.
    """

    aid: AID
    seen_as: Address
    wall: int = 0

    def _to_fields(self) -> dict[int, Any]:
        return {1: bytes(self.aid), 2: pack_address(self.seen_as)} | sparse({16: self.wall})

    @classmethod
    def _from_fields(cls, body: Fields) -> Self:
        return cls(AID(body.get(1, bytes)), unpack_address(body.get(2, bytes)), body.uint(16, WALL_MAX, 0))


@final
@frozen
class FindNode:
    """A request for the nodes closest to a key. The reply is `Nodes`.

    Attributes:
        key: The DHT key, of 32 bytes.
    """

    key: bytes

    def _to_fields(self) -> dict[int, Any]:
        return {1: self.key}

    @classmethod
    def _from_fields(cls, body: Fields) -> Self:
        return cls(body.sized(1, 32))


@final
@frozen
class Nodes:
    """The reply to `FindNode`.

    Attributes:
        contacts: The closest nodes that the sender knows.
        seen_as: The address that the request came from.
    """

    contacts: tuple[NodeContact, ...]
    seen_as: Address

    def _to_fields(self) -> dict[int, Any]:
        return {1: [contact._to_fields() for contact in self.contacts], 2: pack_address(self.seen_as)}

    @classmethod
    def _from_fields(cls, body: Fields) -> Self:
        return cls(_read_contacts(body), unpack_address(body.get(2, bytes)))


@final
@frozen
class FindValue:
    """A request for the records under a key, and for the nodes closest to it. The reply is `Values`.

    Attributes:
        key: The DHT key, of 32 bytes.
        type: The type of record that is wanted, or 0 for every type.
        subscribe: Whether to `Push` a record that is stored under the key in the next minute.
        after: The cursor that the previous page gave, or empty for the first page.
    """

    key: bytes
    type: int = 0
    subscribe: bool = False
    after: bytes = b""

    def _to_fields(self) -> dict[int, Any]:
        return {1: self.key} | sparse({2: self.type, 3: self.subscribe, 16: self.after})

    @classmethod
    def _from_fields(cls, body: Fields) -> Self:
        return cls(
            key=body.sized(1, 32),
            type=body.uint(2, 255, 0),
            subscribe=body.get(3, bool, False),
            after=body.get(16, bytes, b""),
        )


@final
@frozen
class Values:
    """The reply to `FindValue`. Its last three fields are set only for a node that has `Features.PAGING`.

    Attributes:
        contacts: The closest nodes that the sender knows.
        seen_as: The address that the request came from.
        records: As many of the matching records as fit. They are not verified.
        cursor: Where the next page begins, or empty if no more records follow.
        has_parcels: Whether the sender's mailbox has parcels under the key.
        from_public: Whether one of the records came to the sender from a public address.
    """

    contacts: tuple[NodeContact, ...]
    seen_as: Address
    records: tuple[Record, ...] = ()
    cursor: bytes = b""
    has_parcels: bool = False
    from_public: bool = False

    def _to_fields(self) -> dict[int, Any]:
        required = {1: [contact._to_fields() for contact in self.contacts], 3: pack_address(self.seen_as)}
        records = [record_to_fields(record) for record in self.records]
        return required | sparse({4: records, 16: self.cursor, 17: self.has_parcels, 18: self.from_public})

    @classmethod
    def _from_fields(cls, body: Fields) -> Self:
        return cls(
            records=tuple(map(record_from_fields, body.maps(4))),
            seen_as=unpack_address(body.get(3, bytes)),
            cursor=body.get(16, bytes, b"")[:32],
            contacts=_read_contacts(body),
            has_parcels=body.get(17, bool, False),
            from_public=body.get(18, bool, False),
        )


@final
@frozen
class Store:
    """A request to hold a record. The reply is `Stored`.

    Attributes:
        key: The DHT key to hold it under, of 32 bytes.
        record: The record. It is not verified.
    """

    key: bytes
    record: Record

    def _to_fields(self) -> dict[int, Any]:
        return {1: record_to_fields(self.record), 2: self.key}

    @classmethod
    def _from_fields(cls, body: Fields) -> Self:
        record = record_from_fields(body.map(1))
        key = body.sized(2, 32) if 2 in body else node_id(record.aid)
        return cls(key, record)


@final
@frozen
class Hint:
    """A part of `Stored` that tells an agent of mail that waits under its key.

    Attributes:
        type: The type of the records that wait.
        count: How many there are.
        ids: The SHA-256 of the payload of some of them.
    """

    type: int
    count: int
    ids: tuple[bytes, ...] = ()


@final
@frozen
class Stored:
    """The reply to `Store`.

    Attributes:
        stored: Whether the sender now holds the record, or a newer one.
        already_had: Whether it held an equal or a newer one before.
        reason: Why it refused: 1 for its own policy or limits, and 2 for an invalid record.
        hints: The mail that waits under the same key.
    """

    stored: bool
    already_had: bool = False
    reason: int = 0
    hints: tuple[Hint, ...] = ()

    def _to_fields(self) -> dict[int, Any]:
        hints = [{1: hint.type, 2: hint.count} | sparse({3: list(hint.ids)}) for hint in self.hints]
        return {1: self.stored} | sparse({2: self.already_had, 3: self.reason, 4: hints})

    @classmethod
    def _from_fields(cls, body: Fields) -> Self:
        hints = tuple(Hint(hint.uint(1), hint.uint(2), tuple(hint.items(3, bytes))) for hint in body.maps(4))
        return cls(body.get(1, bool), body.get(2, bool, False), body.uint(3, default=0), hints)


@final
@frozen
class Probe:
    """A request to send an `Echo` to an address of the sender's, which shows whether it can be reached there.

    Attributes:
        token: Eight bytes for the echo to repeat.
        address: Where to send the echo.
    """

    token: bytes
    address: Address

    def _to_fields(self) -> dict[int, Any]:
        return {1: self.token, 2: pack_address(self.address)}

    @classmethod
    def _from_fields(cls, body: Fields) -> Self:
        return cls(body.sized(1, 8), unpack_address(body.get(2, bytes)))


@final
@frozen
class Echo:
    """The reply to `Probe`.

    Attributes:
        token: The probe's token.
    """

    token: bytes

    def _to_fields(self) -> dict[int, Any]:
        return {1: self.token}

    @classmethod
    def _from_fields(cls, body: Fields) -> Self:
        return cls(body.sized(1, 8))


@final
@frozen
class Push:
    """A request that brings a new record to a node that subscribes to its key. The reply is `Pushed`.

    Attributes:
        key: The DHT key, of 32 bytes.
        record: The record. It is not verified.
    """

    key: bytes
    record: Record

    def _to_fields(self) -> dict[int, Any]:
        return {1: self.key, 2: record_to_fields(self.record)}

    @classmethod
    def _from_fields(cls, body: Fields) -> Self:
        return cls(body.sized(1, 32), record_from_fields(body.map(2)))


@final
@frozen
class Pushed:
    """The reply to `Push`.

    Attributes:
        key: The DHT key, of 32 bytes.
        id: The SHA-256 of the record's payload.
        renew: Whether to renew the subscription, which a push otherwise ends.
    """

    key: bytes
    id: bytes
    renew: bool = False

    def _to_fields(self) -> dict[int, Any]:
        return {1: self.key, 2: self.id} | sparse({3: self.renew})

    @classmethod
    def _from_fields(cls, body: Fields) -> Self:
        return cls(body.sized(1, 32), body.sized(2, 32), body.get(3, bool, False))


# The order gives their type numbers on the wire, from 1. Each request is followed by its reply.
Body = Ping | Pong | FindNode | Nodes | FindValue | Values | Store | Stored | Probe | Echo | Push | Pushed
"""The body of a DHT message: a request or a reply."""

_BODY_TYPES: dict[int, type[Body]] = dict(enumerate(get_args(Body), 1))
_TYPE_NUMBERS = {body_type: number for number, body_type in _BODY_TYPES.items()}


def is_request(body: Body) -> bool:
    return _TYPE_NUMBERS[type(body)] % 2 == 1


def answers(reply: Body, request: Body) -> bool:
    """Whether a reply is of the type that answers this request."""
    return _TYPE_NUMBERS[type(reply)] == _TYPE_NUMBERS[type(request)] + 1


def free_bytes(body: Body) -> int:
    """How much more would fit in a datagram with this body. It is negative if the body is too large."""
    return BODY_BYTES_MAX - len(cbor.encode_in_order(body._to_fields()))


def contact_bytes(contact: NodeContact) -> int:
    """How much a contact adds to the size of a reply."""
    return len(cbor.encode_in_order(contact._to_fields()))


@final
@frozen
class DhtMessage:
    """One DHT datagram, decoded and with its signature checked.

    Attributes:
        sender: The AID of the node that signed it.
        transaction: Twenty bytes that a request chooses and its reply repeats.
        body: The request or the reply.
        features: The sender's `Features`, with any bits that this version does not know.
    """

    sender: AID
    transaction: bytes
    body: Body
    features: int = Features.NONE


def encode_message(key: SigningKey, transaction: bytes, body: Body, features: int = Features.NONE) -> bytes:
    """Encode and sign a DHT datagram.

    Args:
        key: The sending node's key.
        transaction: Twenty random bytes for a request. For a reply, those of its request.
        body: The request or the reply.
        features: The sending node's `Features`.
    """
    header = cbor.encode_in_order({1: 1, 2: int(features), 3: _TYPE_NUMBERS[type(body)], 4: transaction})
    content = cbor.encode_in_order(body._to_fields())
    signature = key.sign(_SIGNATURE_PREFIX + header + content)
    # This is the CBOR map of keys 1 to 4, spelled out so that the header and content are encoded only once.
    return b"\xa4\x01%b\x02%b\x03\x58\x20%b\x04\x58\x40%b" % (header, content, key.public, signature)


def decode_message(datagram: bytes) -> DhtMessage:
    """Decode a DHT datagram and check its signature. Records inside it are not verified.

    Args:
        datagram: The bytes as they were received.

    Raises:
        Malformed: It is not a DHT message, or its signature is wrong.
    """
    if len(datagram) > RECEIVED_BYTES_MAX:
        raise Malformed("the datagram is too large")
    envelope = Fields.decode(datagram)
    header = envelope.map(1)
    content = envelope.map(2)
    public_key = envelope.sized(3, 32)
    body_type = _BODY_TYPES.get(header.uint(3))
    if body_type is None:
        raise Malformed("unknown message type")
    try:
        body = body_type._from_fields(content)
    except InvalidAID as error:
        raise Malformed(str(error)) from error
    signed = _SIGNATURE_PREFIX + cbor.encode(header.raw) + cbor.encode(content.raw)
    if not is_signed(public_key, signed, envelope.sized(4, 64)):
        raise Malformed("the signature is wrong")
    sender = native_aid(public_key)
    if isinstance(body, Ping | Pong) and body.aid != sender:
        raise Malformed("the message names another node")
    return DhtMessage(sender, header.sized(4, TRANSACTION_BYTES), body, header.uint(2, default=0))
