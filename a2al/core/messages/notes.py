"""Sealing letters into signed and encrypted DHT records, and verifying and opening such records.

A record of the type `NOTE` fits a datagram. It holds either a batch or one letter in a2ald's plain form. A
record of the type `PARCEL` holds a batch, may be far larger, and is kept only by mailboxes.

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
from a2al.core.identity.delegation import Delegation, DelegationVerifier, verify_proof
from a2al.core.identity.hashes import sha256
from a2al.core.identity.keys import Signer, SigningKey, is_signed
from a2al.core.messages import envelopes
from a2al.core.messages.letters import (
    ENVELOPE_NOTE,
    Batch,
    Letter,
    LetterKind,
    LetterSupport,
    support_of_sender,
)

MAGIC = b"a2mb"  # begins a stream that carries one note, as a2ald sends it
TAKEN = b"\x01"  # the answer on that stream
RECORD_BYTES_MAX = 4096  # of a note on a stream
AGE_MAX_S = 30 * 24 * 3600  # an older note is refused, so that ids need not be kept for ever
_BATCH_KEY = 16  # in a plaintext that holds a batch
_ID_BYTES = 32
_HEAD_BYTES = _ID_BYTES + 4  # of a note on a stream: its id and its length


class Untimely(Malformed):
    """A genuine note was refused only for its date. Our clock would have to be wrong by `error_s`."""

    def __init__(self, reason: str, error_s: float) -> None:
        super().__init__(reason)
        self.error_s = error_s


@frozen
class OpenedNote:
    """The decrypted content of a note or a parcel, and what its form shows of its sender.

    With no `support` it is in a2ald's form, which has no receipts.
    """

    batch: Batch
    support: LetterSupport


@frozen
class Sealer:
    """Encrypts and signs notes from one agent to one key of their recipient, dated `wall`."""

    signer: Signer
    recipient: Delegation
    wall: float = field(repr=False)

    def seal_batch(self, batch: Batch, secret: bytes) -> bytes:
        """Encrypt a batch as the payload of a record, which only our nodes can read."""
        return self.seal({_BATCH_KEY: batch.fields()}, secret)

    def seal_plain(self, letter: Letter, secret: bytes) -> bytes:
        """Encrypt one letter as the payload of a record, in a2ald's form."""
        if letter.kind is LetterKind.NOTE:
            return self.seal({1: letter.type, 2: letter.body}, secret)
        inner = envelopes.write_inner(letter, self.signer.aid, self.recipient.aid, self.wall)
        return self.seal({1: ENVELOPE_NOTE, 2: inner}, secret)

    def sign(self, type: RecordType, payload: bytes, expires_at: float, seq: int = 0) -> Record:
        """Put a payload in a record. Signing a payload again renews it, and leaves it the same note."""
        ttl_s = max(1, int(expires_at - self.wall))
        seq = seq or int(self.wall * 1e9)
        return Record.sign(self.signer, int(type), payload, seq=seq, timestamp=int(self.wall), ttl_s=ttl_s)

    def seal(self, fields: dict[int, object], secret: bytes) -> bytes:
        """Encrypt any plaintext as the payload of a record."""
        plaintext = cbor.encode(fields)
        sender, recipient = self.signer.aid, self.recipient.aid
        # a2ald knows a repeat by its payload, so one letter must seal alike each time. The ephemeral key is
        # therefore derived, not drawn. Each other plaintext or recipient still gets a key of its own.
        private = sha256(secret + self.recipient.key + plaintext)
        nonce = sha256(b"nonce" + private)[:12]
        try:
            public = nacl.bindings.crypto_sign_ed25519_pk_to_curve25519(self.recipient.key)
        except nacl.exceptions.CryptoError as error:
            raise Malformed("the recipient's key cannot be encrypted to") from error
        ciphertext = _cipher(private, public, sender, recipient).encrypt(nonce, plaintext, None)
        ephemeral = nacl.bindings.crypto_scalarmult_base(private)
        return cbor.encode({1: bytes(recipient), 2: bytes(sender), 3: ephemeral, 4: ciphertext, 5: nonce})


def plain_bytes_max(type: int) -> int:
    """The largest body of a note that a2ald opens. A type from 24 on takes one more byte in CBOR."""
    return 389 if type < 24 else 388


def verify(record: Record, verifier: DelegationVerifier, wall: float) -> Delegation:
    """Check a note or a parcel, and return the delegation by which it was signed, or raise `Malformed`.

    One that was signed before its key was replaced is still valid.
    """
    if record.type not in (RecordType.NOTE, RecordType.PARCEL):
        raise Malformed("the record is not a note")
    if not is_signed(record.signing_key, record.signed_bytes(), record.signature):
        raise Malformed("the note's signature is wrong")
    is_parcel = record.type == RecordType.PARCEL
    # A parcel's key may have expired while it waited.
    valid_at = min(wall, record.timestamp) if is_parcel else wall
    try:
        delegation = verifier.verify(record.aid, record.signing_key, record.proof, valid_at)
    except InvalidIdentity as error:
        _check_proof_dates(record, wall)
        raise Malformed(str(error)) from error
    # Holders count a parcel's week themselves. Counting from its date would trust its sender's clock.
    lifetime_s = AGE_MAX_S if is_parcel else min(record.ttl_s, AGE_MAX_S)
    expires_at = record.timestamp + lifetime_s
    if wall > expires_at:
        raise Untimely("the note has expired", wall - expires_at)
    if not is_parcel and wall < record.timestamp - AHEAD_MAX_S:
        raise Untimely("the note is dated ahead", record.timestamp - wall)
    replaced_at = verifier.superseded_at(delegation)
    if replaced_at and record.timestamp > replaced_at:
        verifier.handle_late_signature(delegation)
        raise Malformed("the note was signed by a key that had been replaced")
    # If its sender's clock went back, this one would pass the one refused. The new key sends both again.
    if is_parcel and verifier.has_signed_late(delegation):
        raise Malformed("the parcel follows one that was signed by a replaced key")
    return delegation


def open_note(record: Record, recipient: AID, keys: Iterable[SigningKey]) -> OpenedNote:
    """Decrypt and parse a verified record, with whichever of the recipient's keys it was sealed to."""
    fields = cbor.Fields.decode(decrypt(record, recipient, keys))
    if _BATCH_KEY in fields:
        batch = fields.map(_BATCH_KEY)
        return OpenedNote(Batch.read(batch, record.aid, recipient), support_of_sender(batch))
    id = sha256(record.payload).hex()
    type = fields.uint(1, 255, 0)
    body = fields.get(2, bytes, b"")
    if record.type != RecordType.NOTE:
        raise Malformed("the parcel holds no batch")
    if type == ENVELOPE_NOTE:
        parsed = envelopes.split_inner(body, ended=True)
        assert parsed is not None
        envelope, _ = parsed
        letter = envelopes.read_letter(
            envelope.name, envelope.body, record.aid, recipient, id, record.timestamp
        )
    else:
        letter = Letter(id, LetterKind.NOTE, record.seq, record.timestamp * 1000, body, type)
    return OpenedNote(Batch((letter,)), LetterSupport.NONE)


def decrypt(record: Record, recipient: AID, keys: Iterable[SigningKey]) -> bytes:
    """Return a record's plaintext, by the first of these keys that opens it."""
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
    """Encode a note for a stream to a2ald: the magic, its id, its length and its record."""
    encoded = record.encode()
    return MAGIC + sha256(record.payload) + len(encoded).to_bytes(4) + encoded


def read_direct(data: bytes, ended: bool) -> tuple[Record, int] | None:
    """Parse what follows the magic. Return the record and the bytes used, or None if more are needed."""
    size = int.from_bytes(data[_ID_BYTES:_HEAD_BYTES])
    end = _HEAD_BYTES + size
    if size > RECORD_BYTES_MAX or (ended and len(data) < end):
        raise Malformed("the note is too large or is cut short")
    if len(data) < end:
        return None
    record = Record.decode(data[_HEAD_BYTES:end])
    if sha256(record.payload) != data[:_ID_BYTES]:
        raise Malformed("the note's id is not the hash of its payload")
    return record, end


def _check_proof_dates(record: Record, wall: float) -> None:
    """Raise `Untimely` if the proof is genuine, and would have been valid by another clock."""
    try:
        delegation = verify_proof(record.proof)
        delegation.check_time(record.timestamp)
    except InvalidIdentity:
        return
    if (delegation.aid, delegation.key) == (record.aid, record.signing_key):
        is_dated_ahead = delegation.issued_at > wall
        error_s = delegation.issued_at - wall if is_dated_ahead else wall - delegation.expires_at
        raise Untimely("the note's proof has expired or is dated ahead", error_s)


def _cipher(private: bytes, public: bytes, sender: AID, recipient: AID) -> AESGCM:
    try:
        shared = nacl.bindings.crypto_scalarmult(private, public)
    except nacl.exceptions.CryptoError as error:
        raise Malformed("the note's key is of small order") from error
    return AESGCM(HKDF(SHA256(), 32, b"a2al-mailbox\0", bytes(sender) + bytes(recipient)).derive(shared))
