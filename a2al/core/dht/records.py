"""The signed records that the DHT stores: their form, when one is valid, and which of two is the newer."""

from enum import Enum, IntEnum
from typing import Self, final

from attrs import evolve, frozen

from a2al.core import cbor
from a2al.core.addresses import Address, origin
from a2al.core.bounded import LruCache
from a2al.core.dht import payloads
from a2al.core.errors import InvalidAID, InvalidIdentity, Malformed, TooLarge
from a2al.core.identity.aid import AID, AID_BYTES, node_id
from a2al.core.identity.delegation import EXPIRY_GRACE_S, Delegation, DelegationVerifier, WalletProofLimiter
from a2al.core.identity.hashes import sha256
from a2al.core.identity.keys import Signer, is_signed
from a2al.core.machine import Instant

SENT_BYTES_MAX = 960  # the most that a2ald can return over IPv6
HELD_BYTES_MAX = 1029  # the most that a2ald can send, which still fits in our replies
AHEAD_MAX_S = 300  # as for proofs. a2ald allows 60
LISTINGS_MAX = 1024  # of one capability, at one holder
CUSTOM_TYPES = range(0x03, 0x10)
_SIGNATURES_CACHED = 2048


@final
class RecordType(IntEnum):
    """What a record's payload is. The numbers from 3 to 15 are free for users.

    Attributes:
        ENDPOINT: Where its author can be called. The key is the author's `node_id`.
        PROFILE: What its author says about itself. The key is the author's `node_id`.
        LISTING: A capability that its author offers. The key is the `capability_key`.
        WITHDRAWAL: The end of a listing, whose slot it takes. a2ald asks for listings, and never sees it.
        NOTE: A sealed note. The key is the recipient's `node_id`.
        PARCEL: A note that waits in a mailbox. It never travels in a datagram.
        RELEASE: A recipient's statement to mailboxes that it has taken some parcels.
    """

    ENDPOINT = 0x01
    PROFILE = 0x02
    LISTING = 0x10
    WITHDRAWAL = 0x11
    NOTE = 0x80
    PARCEL = 0x81
    RELEASE = 0x82


class RecordCategory(Enum):
    """A group of record types, which decides the key that a record belongs under and its slot there."""

    OWN = "own"  # under its author's key, with a slot for each type
    SERVICE = "service"  # under a capability's key, with a slot for each author
    NOTE = "note"  # under its recipient's key, with a slot for each note

    @classmethod
    def of(cls, record_type: int) -> "RecordCategory":
        return _CATEGORY_BY_HIGH_NIBBLE.get(record_type >> 4, cls.OWN)


_CATEGORY_BY_HIGH_NIBBLE = {0x1: RecordCategory.SERVICE, 0x8: RecordCategory.NOTE}


@final
@frozen(cache_hash=True)
class Record:
    """A signed record as it travels. Nothing about it is verified until it has passed `verify_record`.

    Attributes:
        aid: Its author.
        type: A `RecordType`, or a number from 3 to 15 for a custom record.
        payload: Its content.
        seq: A number that its author raises with each new version.
        timestamp: When it was signed, in Unix seconds.
        ttl_s: For how many seconds after that it is valid.
        signing_key: The Ed25519 public key that signed it.
        signature: That key's signature of `signed_bytes`.
        proof: The delegation proof by which the key acts for `aid`. Empty if `aid` is made from that key.
    """

    aid: AID
    type: int
    payload: bytes
    seq: int
    timestamp: int
    ttl_s: int
    signing_key: bytes
    signature: bytes
    proof: bytes = b""

    @classmethod
    def sign(cls, signer: Signer, type: int, payload: bytes, *, seq: int, timestamp: int, ttl_s: int) -> Self:
        """Make a signed record. `Dht.host` and `Dht.publish` do this themselves.

        Args:
            signer: Its author.
            type: A `RecordType`, or a number from 3 to 15.
            payload: Its content.
            seq: A number higher than that of the record that it replaces.
            timestamp: The time now, in Unix seconds.
            ttl_s: For how many seconds it is valid.
        """
        unsigned = cls(signer.aid, type, payload, seq, timestamp, ttl_s, signer.key.public, b"", signer.proof)
        return evolve(unsigned, signature=signer.key.sign(unsigned.signed_bytes()))

    @classmethod
    def decode(cls, data: bytes) -> "Record":
        """Read a record, without verifying it.

        Args:
            data: What `encode` gave.

        Raises:
            Malformed: The bytes are not a record.
        """
        return record_from_fields(cbor.Fields.decode(data))

    def encode(self) -> bytes:
        """Give the record's wire form, which is canonical CBOR."""
        return cbor.encode_in_order(record_to_fields(self))

    def signed_bytes(self) -> bytes:
        """Give the bytes that the signature covers: all but the key, the signature and the proof."""
        return b"a2al-rec\0" + cbor.encode_in_order(_signed_fields(self))

    @property
    def slot(self) -> bytes:
        """What the record competes for under its DHT key. Each slot keeps only its newest record."""
        match RecordCategory.of(self.type):
            case RecordCategory.OWN:
                return sha256(bytes([self.type]))
            case RecordCategory.SERVICE:
                return sha256(bytes(self.aid))
            case RecordCategory.NOTE:
                return sha256(self.signing_key + bytes([self.type]) + self.payload)


def record_to_fields(record: Record) -> dict[int, object]:
    """Give the CBOR map by which a record is written inside a message."""
    signature = {7: record.signing_key, 8: record.signature}
    return _signed_fields(record) | signature | cbor.sparse({9: record.proof})


def record_from_fields(fields: cbor.Fields) -> Record:
    try:
        aid = AID(fields.sized(1, AID_BYTES))
    except InvalidAID as error:
        raise Malformed(str(error)) from error
    return Record(
        aid,
        type=fields.uint(2, 255),
        payload=fields.get(3, bytes, b""),
        seq=fields.uint(4),
        timestamp=fields.uint(5),
        ttl_s=fields.uint(6, 2**32 - 1),
        signing_key=fields.sized(7, 32),
        signature=fields.sized(8, 64),
        proof=fields.get(9, bytes, b""),
    )


def _signed_fields(record: Record) -> dict[int, object]:
    return {
        1: bytes(record.aid),
        2: record.type,
        3: record.payload,
        4: record.seq,
        5: record.timestamp,
        6: record.ttl_s,
    }


@final
@frozen
class VerifiedRecord:
    """A record that was valid when it was checked.

    Attributes:
        key: The DHT key that it belongs under.
        record: The record.
        delegation: The delegation by which its signing key acts for its author.
    """

    key: bytes
    record: Record
    delegation: Delegation

    @property
    def rank(self) -> tuple[int, int, int]:
        """A value to compare: of two records for one slot, the one of higher rank is the newer."""
        return self.delegation.issued_at, self.record.seq, self.record.timestamp

    @property
    def expires_at(self) -> int:
        """The Unix time at which the record or its delegation expires, whichever is sooner."""
        record_expires_at = self.record.timestamp + self.record.ttl_s
        if not self.delegation.expires_at:
            return record_expires_at
        return min(record_expires_at, self.delegation.expires_at + EXPIRY_GRACE_S)


def verify_record(
    key: bytes, record: Record, wall: float, authority: DelegationVerifier | None = None
) -> VerifiedRecord:
    """Check a record's dates, payload, signature and proof. A `Dht` does this for all that it reports.

    A valid record may still have been signed by a key that its author has replaced. To learn that, pass
    the same `authority` each time, and ask its `superseded_at` about the result's `delegation`.

    Args:
        key: The DHT key that the record should belong under.
        record: The record.
        wall: The time now, in Unix seconds.
        authority: What verifies the proof and remembers its date. The default is a new one.

    Raises:
        Malformed: The record is not valid under this key at this time.
    """
    return _verify(key, record, wall, authority or DelegationVerifier(), LruCache(1))


class RecordVerifier:
    """The checks of `verify_record` as one node applies them, with a cache and limits on costly proofs."""

    def __init__(self, authority: DelegationVerifier) -> None:
        self._authority = authority
        self._offer_limiter = WalletProofLimiter(authority)
        self._reply_limiter = WalletProofLimiter(authority, burst=LISTINGS_MAX)
        self._checked: LruCache[Record, bytes] = LruCache(_SIGNATURES_CACHED)

    def verify(self, key: bytes, record: Record, wall: float) -> VerifiedRecord:
        """Raise `Malformed` unless the record is valid under this DHT key. It may still be superseded."""
        return _verify(key, record, wall, self._authority, self._checked)

    def verify_reply(self, key: bytes, record: Record, holder: Address, now: Instant) -> VerifiedRecord:
        """Verify a record that we asked for. One holder may bring only so many new wallet proofs."""
        if not self._reply_limiter.allows(origin(holder), record.aid, record.proof, now.mono):
            raise Malformed("there is no time to check its proof")
        return self.verify(key, record, now.wall)

    def allows_offer(self, record: Record, source: Address, now: Instant) -> bool:
        """Whether to spend the time on verifying a record that a peer sent unasked. It counts as spent."""
        return self._offer_limiter.allows(origin(source), record.aid, record.proof, now.mono)

    def is_superseded(self, verified: VerifiedRecord) -> bool:
        """Whether its signing key has been replaced. A note sent before the rotation still counts."""
        rotated_at = self._authority.superseded_at(verified.delegation)
        if rotated_at is None:
            return False
        if RecordCategory.of(verified.record.type) is RecordCategory.NOTE:
            return verified.record.timestamp > rotated_at
        return True


def check_fits(signer: Signer, type: int, payload: bytes) -> None:
    """Raise `TooLarge` unless every holder could return a record with this payload."""
    largest = Record(
        signer.aid,
        type,
        payload,
        seq=2**63,
        timestamp=2**31,
        ttl_s=2**31,
        signing_key=bytes(32),
        signature=bytes(64),
        proof=signer.proof,
    )
    excess = len(largest.encode()) - SENT_BYTES_MAX
    if excess > 0:
        size = len(payload)
        limit = size - excess
        raise TooLarge(
            f"This record's content is {size} bytes and, beside this agent's proof, the limit is {limit}. "
            "Shorten it.",
            size,
            limit,
        )


def _verify(
    key: bytes, record: Record, wall: float, authority: DelegationVerifier, checked: LruCache[Record, bytes]
) -> VerifiedRecord:
    """Verify a record. `checked` has the DHT key of each whose payload and signature are known to be good."""
    if not record.timestamp - AHEAD_MAX_S <= wall <= record.timestamp + record.ttl_s:
        raise Malformed("the record has expired or is dated ahead")
    try:
        proper_key = checked.get(record)
        if proper_key is None:
            proper_key = _proper_key(record)
            if len(record.encode()) > HELD_BYTES_MAX:
                raise Malformed("the record is too large to return")
            if not is_signed(record.signing_key, record.signed_bytes(), record.signature):
                raise Malformed("the record's signature is wrong")
            checked.put(record, proper_key)
        if proper_key != key:
            raise Malformed("the record belongs under another key")
        delegation = authority.verify(record.aid, record.signing_key, record.proof, wall)
    except (InvalidAID, InvalidIdentity) as error:
        raise Malformed(str(error)) from error
    return VerifiedRecord(key, record, delegation)


def _proper_key(record: Record) -> bytes:
    """Check a record's payload, and give the DHT key that the record belongs under."""
    match RecordCategory.of(record.type):
        case RecordCategory.SERVICE:
            return payloads.capability_key(payloads.decode_listing(record.aid, record.payload).capability)
        case RecordCategory.NOTE:
            sender, recipient = payloads.note_parties(record.payload)
            if sender != record.aid:
                raise Malformed("the note names another sender")
            return node_id(recipient)
        case RecordCategory.OWN:
            if record.type == RecordType.ENDPOINT:
                payloads.decode_location(record.aid, record.payload, record.timestamp)
            return node_id(record.aid)
