"""What lets holders exchange parcels without trusting each other.

A copy counts only with its sender's signature, and is dropped only with its recipient's. Both name a parcel
by its digest, which anyone can work out from the parcel, and which stays the same when it is signed again.
"""

from collections.abc import Sequence

from a2al.core import cbor
from a2al.core.dht.records import AHEAD_MAX_S, Record, RecordType
from a2al.core.errors import InvalidIdentity, Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation
from a2al.core.identity.hashes import sha256
from a2al.core.identity.keys import Signer, is_signed
from a2al.core.identity.verifier import DelegationVerifier
from a2al.core.messages.letters import LIFETIME_S
from a2al.core.messages.mailbox import DIGEST_BYTES, PAGE_PARCELS_MAX, Release, split_digests


def digest(sender: AID, data: bytes) -> bytes:
    """`sender` must be proven, by a connection or a signature, so that none can take another's digest."""
    try:
        record = Record.decode(data)
    except Malformed:
        return sha256(bytes(sender) + data)[:DIGEST_BYTES]
    return sha256(bytes(sender) + record.signing_key + record.payload)[:DIGEST_BYTES]


def read_copy(data: bytes, recipient: AID) -> Record:
    """A parcel for this recipient that bears the signature of the key that it names, or `Malformed`."""
    record = _read_signed(data, RecordType.PARCEL)
    parties = cbor.Fields.decode(record.payload)
    if (parties.get(1, bytes), parties.get(2, bytes)) != (bytes(recipient), bytes(record.aid)):
        raise Malformed("the parcel names other parties")
    return record


def verify_copy(record: Record, authority: DelegationVerifier) -> None:
    """Raise `Malformed` unless the key of a copy acts for its sender, who will be charged for it."""
    _verify_key(record, authority)


def ttl_of_copy(record: Record, given_s: int, wall: float) -> int:
    """How long to hold a copy: what its last holder says is left, and at least what its sender signed for."""
    if record.timestamp > wall + AHEAD_MAX_S:
        return given_s
    return max(given_s, int(record.timestamp + min(record.ttl_s, LIFETIME_S) - wall))


def sign_release(signer: Signer, digests: Sequence[bytes], wall: float) -> Release:
    payload = b"".join(digests)
    record = Record.sign(signer, int(RecordType.RELEASE), payload, seq=0, timestamp=int(wall), ttl_s=0)
    return Release(LIFETIME_S, record.encode())


def read_release(release: Release, recipient: AID) -> Record:
    if (record := _read_signed(release.data, RecordType.RELEASE)).aid != recipient:
        raise Malformed("the release is another agent's")
    return record


def verify_release(record: Record, authority: DelegationVerifier) -> tuple[bytes, ...]:
    """The digests of the parcels that the recipient has taken, or `Malformed`."""
    if authority.superseded_at(_verify_key(record, authority)):
        raise Malformed("the release was signed by a key that has been replaced")
    return split_digests(record.payload, PAGE_PARCELS_MAX)


def _read_signed(data: bytes, type: RecordType) -> Record:
    record = Record.decode(data)
    if record.type != type or not is_signed(record.signing_key, record.signed_bytes(), record.signature):
        raise Malformed("the record is of another type, or its signature is wrong")
    return record


def _verify_key(record: Record, authority: DelegationVerifier) -> Delegation:
    """By the record's own date. The key may have expired since, and a holder's clock may be wrong."""
    try:
        return authority.verify_signed_at(record.aid, record.signing_key, record.proof, record.timestamp)
    except InvalidIdentity as error:
        raise Malformed(str(error)) from error
