"""Signed records: their form, when one is valid, and which of two is the newer."""

from enum import Enum, IntEnum
from typing import Self

from attrs import evolve, frozen

from a2al.core import cbor
from a2al.core.addresses import Address, origin
from a2al.core.bounded import LruCache
from a2al.core.dht import payloads
from a2al.core.errors import InvalidAID, InvalidIdentity, Malformed, TooLarge
from a2al.core.identity.aid import AID, AID_BYTES, node_id
from a2al.core.identity.delegation import EXPIRY_GRACE_S, Delegation
from a2al.core.identity.hashes import sha256
from a2al.core.identity.keys import Signer, is_signed
from a2al.core.identity.verifier import DelegationVerifier, WalletChecks
from a2al.core.machine import Instant

SENT_BYTES_MAX = 960  # the most that a2ald can return over IPv6
HELD_BYTES_MAX = 1029  # the most that a2ald can send; our replies have room for it
AHEAD_MAX_S = 300  # as for proofs. a2ald allows 60
CUSTOM_TYPES = range(0x03, 0x10)
_SIGNATURES_CACHED = 2048


class RecordType(IntEnum):
    """What a record holds. The numbers from 3 to 15 are for users."""

    ENDPOINT = 0x01
    PROFILE = 0x02
    LISTING = 0x10
    WITHDRAWAL = 0x11  # ours: it takes a listing's slot, and a2ald, asking for listings, never sees it
    NOTE = 0x80
    PARCEL = 0x81  # ours: a note that waits in a mailbox, and never travels in a datagram
    RELEASE = 0x82  # ours: a recipient's word to mailboxes that it has taken some parcels


class Category(Enum):
    OWN = "own"
    SERVICE = "service"
    NOTE = "note"

    @classmethod
    def of(cls, record_type: int) -> "Category":
        return {0x1: cls.SERVICE, 0x8: cls.NOTE}.get(record_type >> 4, cls.OWN)


@frozen(cache_hash=True)
class Record:
    """A record as it travels. Nothing about it is verified."""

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
        draft = cls(signer.aid, type, payload, seq, timestamp, ttl_s, signer.key.public, b"", signer.proof)
        return evolve(draft, signature=signer.key.sign(draft.signed_bytes()))

    @classmethod
    def from_fields(cls, fields: cbor.Fields) -> Self:
        try:
            aid = AID(fields.sized(1, AID_BYTES))
        except InvalidAID as error:
            raise Malformed(str(error)) from error
        return cls(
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

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls.from_fields(cbor.Fields.decode(data))

    def fields(self) -> dict[int, object]:
        return self._content() | {7: self.signing_key, 8: self.signature} | cbor.sparse({9: self.proof})

    def encode(self) -> bytes:
        return cbor.encode(self.fields())

    def signed_bytes(self) -> bytes:
        return b"a2al-rec\0" + cbor.encode(self._content())

    def _content(self) -> dict[int, object]:
        return {
            1: bytes(self.aid),
            2: self.type,
            3: self.payload,
            4: self.seq,
            5: self.timestamp,
            6: self.ttl_s,
        }

    @property
    def category(self) -> Category:
        return Category.of(self.type)

    @property
    def slot(self) -> bytes:
        """What the record competes for under its DHT key. A slot keeps only its newest record."""
        match self.category:
            case Category.OWN:
                return sha256(bytes([self.type]))
            case Category.SERVICE:
                return sha256(bytes(self.aid))
            case Category.NOTE:
                return sha256(self.signing_key + bytes([self.type]) + self.payload)


@frozen
class Verified:
    """A valid record, with the DHT key that it belongs under and the grant that it was signed by."""

    key: bytes
    record: Record
    grant: Delegation

    @property
    def rank(self) -> tuple[int, int, int]:
        """Of two records for one slot, the one of higher rank is the newer."""
        return self.grant.issued_at, self.record.seq, self.record.timestamp

    @property
    def expires_at(self) -> int:
        end = self.record.timestamp + self.record.ttl_s
        return min(end, self.grant.expires_at + EXPIRY_GRACE_S) if self.grant.expires_at else end


class Verifier:
    """Holds every record, however it arrived, to the same checks."""

    def __init__(self, authority: DelegationVerifier) -> None:
        self.offered = WalletChecks(authority)
        self._answered = WalletChecks(authority, burst=256)  # a capability's listings at one holder
        self._authority = authority
        self._sound: LruCache[Record, bytes] = LruCache(_SIGNATURES_CACHED)

    def verify(self, key: bytes, record: Record, wall: float) -> Verified:
        """Raise `Malformed` unless the record is valid under this DHT key. It may still be superseded."""
        if not record.timestamp - AHEAD_MAX_S <= wall <= record.timestamp + record.ttl_s:
            raise Malformed("the record has expired or is dated ahead")
        try:
            if (home := self._sound.get(record)) is None:
                home = _home(record)
                if len(record.encode()) > HELD_BYTES_MAX:
                    raise Malformed("the record is too large to return")
                if not is_signed(record.signing_key, record.signed_bytes(), record.signature):
                    raise Malformed("the record's signature is wrong")
                self._sound.put(record, home)
            if home != key:
                raise Malformed("the record belongs under another key")
            grant = self._authority.verify(record.aid, record.signing_key, record.proof, wall)
        except (InvalidAID, InvalidIdentity) as error:
            raise Malformed(str(error)) from error
        return Verified(key, record, grant)

    def verify_answer(self, key: bytes, record: Record, holder: Address, now: Instant) -> Verified:
        """As `verify`, for a record that we asked for. A holder may bring only so many new wallets."""
        if not self._answered.allows(origin(holder), record.aid, record.proof, now.mono):
            raise Malformed("there is no time to check its proof")
        return self.verify(key, record, now.wall)

    def is_superseded(self, verified: Verified) -> bool:
        """Whether its key has been replaced. A note sent before the rotation still stands."""
        if (rotated_at := self._authority.superseded_at(verified.grant)) is None:
            return False
        return verified.record.category is not Category.NOTE or verified.record.timestamp > rotated_at


def check_fits(signer: Signer, type: int, payload: bytes) -> None:
    """Raise `TooLarge` unless every holder could return this record."""
    widest = Record(signer.aid, type, payload, 2**63, 2**31, 2**31, bytes(32), bytes(64), signer.proof)
    if (excess := len(widest.encode()) - SENT_BYTES_MAX) > 0:
        size, limit = len(payload), len(payload) - excess
        raise TooLarge(
            f"This record's content is {size} bytes and, beside this agent's proof, the limit is {limit}. "
            "Shorten it.",
            size,
            limit,
        )


def _home(record: Record) -> bytes:
    """The DHT key that the record's payload names, having checked that payload."""
    match record.category:
        case Category.SERVICE:
            return payloads.capability_key(payloads.decode_listing(record.aid, record.payload).capability)
        case Category.NOTE:
            sender, recipient = payloads.note_parties(record.payload)
            if sender != record.aid:
                raise Malformed("the note names another sender")
            return node_id(recipient)
        case Category.OWN:
            if record.type == RecordType.ENDPOINT:
                payloads.decode_location(record.aid, record.payload, record.timestamp)
            return node_id(record.aid)
