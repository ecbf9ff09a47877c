"""Sealing and opening notes. A parcel is a note of ours that is too large for a datagram.

Encryption does not show who sent a note. Only the signature of the record around it does.
"""

from collections.abc import Iterable

import nacl.bindings
import nacl.exceptions
from attrs import field, frozen
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from a2al.core import cbor
from a2al.core.dht.records import AHEAD_MAX_S, Record, RecordType
from a2al.core.errors import InvalidIdentity, Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation, verify_proof
from a2al.core.identity.hashes import sha256
from a2al.core.identity.keys import Signer, SigningKey, is_signed
from a2al.core.identity.verifier import DelegationVerifier
from a2al.core.messages import envelopes
from a2al.core.messages.letters import ENVELOPE_NOTE, Batch, Kind, Letter

MAGIC = b"a2mb"
TAKEN = b"\x01"
RECORD_BYTES_MAX = 4096  # of a note on a stream
AGE_MAX_S = 30 * 24 * 3600  # an older note is refused, so that ids need not be kept for ever
_BATCH = 16  # the key of a plaintext that holds a batch


class Untimely(Malformed):
    """A genuine note is refused by our clock alone, which would have to be wrong by `error_s`."""

    def __init__(self, reason: str, error_s: float) -> None:
        super().__init__(reason)
        self.error_s = error_s


@frozen
class Opened:
    """A note's content. `is_plain` if it is in a2ald's form, which has no receipts."""

    batch: Batch
    is_plain: bool


@frozen
class Sealer:
    """Writes notes from one agent to the holder of one key."""

    signer: Signer
    recipient: Delegation
    wall: float = field(repr=False)

    def batch(self, batch: Batch, secret: bytes) -> bytes:
        return self._seal({_BATCH: batch.fields()}, secret)

    def plain(self, letter: Letter, secret: bytes) -> bytes:
        if letter.kind is Kind.NOTE:
            return self._seal({1: letter.type, 2: letter.body}, secret)
        inner = envelopes.write_inner(letter, self.signer.aid, self.recipient.aid, self.wall)
        return self._seal({1: ENVELOPE_NOTE, 2: inner}, secret)

    def sign(self, type: RecordType, payload: bytes, expires_at: float, seq: int = 0) -> Record:
        """Signing a payload again renews it, and leaves it the same note."""
        ttl_s = max(1, int(expires_at - self.wall))
        seq = seq or int(self.wall * 1e9)
        return Record.sign(self.signer, int(type), payload, seq=seq, timestamp=int(self.wall), ttl_s=ttl_s)

    def _seal(self, fields: dict[int, object], secret: bytes) -> bytes:
        # a2ald knows a repeat by its payload, so one letter must seal alike each time. Each other
        # plaintext or recipient still gets a key of its own.
        plaintext, sender, recipient = cbor.encode(fields), self.signer.aid, self.recipient.aid
        private = sha256(secret + self.recipient.key + plaintext)
        nonce = sha256(b"nonce" + private)[:12]
        try:
            public = nacl.bindings.crypto_sign_ed25519_pk_to_curve25519(self.recipient.key)
        except nacl.exceptions.CryptoError as error:
            raise Malformed("the recipient's key cannot be encrypted to") from error
        ciphertext = _cipher(private, public, sender, recipient).encrypt(nonce, plaintext, None)
        fresh = nacl.bindings.crypto_scalarmult_base(private)
        return cbor.encode({1: bytes(recipient), 2: bytes(sender), 3: fresh, 4: ciphertext, 5: nonce})


def plain_bytes_max(type: int) -> int:
    """The largest body that a2ald opens."""
    return 389 if type < 24 else 388


def verify(record: Record, authority: DelegationVerifier, wall: float) -> Delegation:
    """The grant by which a note or a parcel was signed, or `Malformed`. One from before a rotation stands."""
    if record.type not in (RecordType.NOTE, RecordType.PARCEL):
        raise Malformed("the record is not a note")
    if not is_signed(record.signing_key, record.signed_bytes(), record.signature):
        raise Malformed("the note's signature is wrong")
    is_parcel = record.type == RecordType.PARCEL
    try:
        # A parcel's key may have expired while it waited.
        signed_by = min(wall, record.timestamp) if is_parcel else wall
        grant = authority.verify(record.aid, record.signing_key, record.proof, signed_by)
    except InvalidIdentity as error:
        _check_proof_dates(record, wall)
        raise Malformed(str(error)) from error
    # Holders count a parcel's week themselves. Counting from its date would trust its sender's clock.
    expires_at = record.timestamp + (AGE_MAX_S if is_parcel else min(record.ttl_s, AGE_MAX_S))
    if wall > expires_at:
        raise Untimely("the note has expired", wall - expires_at)
    if not is_parcel and wall < record.timestamp - AHEAD_MAX_S:
        raise Untimely("the note is dated ahead", record.timestamp - wall)
    if record.timestamp > (authority.superseded_at(grant) or record.timestamp):
        authority.handle_late_signature(grant)
        raise Malformed("the note was signed by a key that had been replaced")
    # If its sender's clock went back, this one would pass the one refused. The new key sends both again.
    if is_parcel and authority.has_signed_late(grant):
        raise Malformed("the parcel follows one that was signed by a replaced key")
    return grant


def open_note(record: Record, recipient: AID, keys: Iterable[SigningKey]) -> Opened:
    """Decrypt a verified record with whichever of the recipient's keys it was sealed to."""
    fields = cbor.Fields.decode(decrypt(record, recipient, keys))
    if _BATCH in fields:
        return Opened(Batch.read(fields.map(_BATCH), record.aid, recipient), is_plain=False)
    id, type, body = sha256(record.payload).hex(), fields.uint(1, 255, 0), fields.get(2, bytes, b"")
    if record.type != RecordType.NOTE:
        raise Malformed("the parcel holds no batch")
    if type != ENVELOPE_NOTE:
        letter = Letter(id, Kind.NOTE, record.seq, record.timestamp * 1000, body, type)
    else:
        inner = envelopes.split_inner(body, ended=True)
        assert inner is not None
        letter = envelopes.read_letter(*inner[0], record.aid, recipient, id, record.timestamp)
    return Opened(Batch((letter,)), is_plain=True)


def decrypt(record: Record, recipient: AID, keys: Iterable[SigningKey]) -> bytes:
    fields = cbor.Fields.decode(record.payload)
    if (fields.get(1, bytes), fields.get(2, bytes)) != (bytes(recipient), bytes(record.aid)):
        raise Malformed("the note names other parties")
    for key in keys:
        private = nacl.bindings.crypto_sign_ed25519_sk_to_curve25519(key.secret)
        cipher = _cipher(private, fields.sized(3, 32), record.aid, recipient)
        try:
            return cipher.decrypt(fields.sized(5, 12), fields.get(4, bytes), None)
        except InvalidTag:
            continue
    raise Malformed("the note is sealed to no key of ours")


def write_direct(record: Record) -> bytes:
    encoded = record.encode()
    return MAGIC + sha256(record.payload) + len(encoded).to_bytes(4) + encoded


def read_direct(data: bytes, ended: bool) -> tuple[Record, int] | None:
    """Read what follows the magic."""
    size = int.from_bytes(data[32:36])
    if size > RECORD_BYTES_MAX or (ended and len(data) < 36 + size):
        raise Malformed("the note is too large or is cut short")
    if len(data) < 36 + size:
        return None
    if sha256((record := Record.decode(data[36 : 36 + size])).payload) != data[:32]:
        raise Malformed("the note's id is not the hash of its payload")
    return record, 36 + size


def _check_proof_dates(record: Record, wall: float) -> None:
    """Raise `Untimely` if the proof is genuine, and would have been valid by another clock."""
    try:
        grant = verify_proof(record.proof)
        grant.check_time(record.timestamp)
    except InvalidIdentity:
        return
    if (grant.aid, grant.key) == (record.aid, record.signing_key):
        error_s = grant.issued_at - wall if grant.issued_at > wall else wall - grant.expires_at
        raise Untimely("the note's proof has expired or is dated ahead", error_s)


def _cipher(private: bytes, public: bytes, sender: AID, recipient: AID) -> AESGCM:
    try:
        shared = nacl.bindings.crypto_scalarmult(private, public)
    except nacl.exceptions.CryptoError as error:
        raise Malformed("the note's key is of small order") from error
    return AESGCM(HKDF(SHA256(), 32, b"a2al-mailbox\0", bytes(sender) + bytes(recipient)).derive(shared))
