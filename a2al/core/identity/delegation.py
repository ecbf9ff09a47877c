"""Delegation proofs: a master key's word that an operational key may act for its AID."""

from typing import Self

from attrs import field, frozen

from a2al.core import cbor
from a2al.core.errors import InvalidAID, InvalidIdentity, Malformed
from a2al.core.identity import secp256k1, wallets
from a2al.core.identity.aid import AID, Kind, native_aid
from a2al.core.identity.keys import SigningKey, is_signed

PROOF_BYTES_MAX = 1024
EXPIRY_GRACE_S = 60
ISSUED_AHEAD_MAX_S = 300
_SCOPE = 1
_TIME_MAX = 2**63 - 1


@frozen
class Delegation:
    """What a proof says. An `expires_at` of 0 is never. `proof` is there if the grant was read from one."""

    aid: AID
    key: bytes
    issued_at: int
    expires_at: int = 0
    proof: bytes = field(default=b"", eq=False, repr=False)

    @property
    def kind(self) -> Kind:
        try:
            return Kind(bytes(self.aid)[0])
        except ValueError:
            raise InvalidIdentity(f"No key can act for {self.aid}: its version is unassigned.") from None

    @property
    def wallet_message(self) -> str:
        return (
            "A2AL Delegation Authorization\n"
            f"Authorize this Ed25519 key to operate on behalf of your {self.kind.name.title()} address.\n\n"
            f"op_key:{self.key.hex()}\nagent:{self.aid}\nscope:{_SCOPE}\n"
            f"issued_at:{self.issued_at}\nexpires_at:{self.expires_at}\n"
        )

    def has_expired(self, wall: float) -> bool:
        return bool(self.expires_at) and wall >= self.expires_at + EXPIRY_GRACE_S

    def check_time(self, wall: float) -> None:
        if self.has_expired(wall):
            raise InvalidIdentity(
                f"The proof for {self.aid} expired {wall - self.expires_at:.0f} s ago. "
                "Its owner must rotate to a new key."
            )
        if is_ahead(self.issued_at, wall):
            raise InvalidIdentity(
                f"The proof for {self.aid} is dated {self.issued_at - wall:.0f} s ahead. Check the clocks."
            )

    def with_wallet_signature(self, signature: bytes) -> bytes:
        """The proof that this signature makes. It is not verified."""
        return cbor.encode({**_fields(self), 7: signature, 8: self.wallet_message})


@frozen
class Master:
    """The key that an AID is made from: an Ed25519 seed, or a secp256k1 secret for the wallet kinds."""

    kind: Kind
    aid: AID
    secret: bytes = field(repr=False)

    @classmethod
    def from_secret(cls, kind: Kind, secret: bytes) -> Self:
        if kind is Kind.NATIVE:
            return cls(kind, native_aid(SigningKey.from_seed(secret).public), secret)
        if not 0 < int.from_bytes(secret) < secp256k1.ORDER:
            raise InvalidIdentity("The wallet key is not a valid secp256k1 key.")
        return cls(kind, wallets.wallet_aid(kind, secp256k1.public_point(secret)), secret)

    def prove(self, grant: Delegation) -> bytes:
        if self.kind is not Kind.NATIVE:
            return grant.with_wallet_signature(wallets.sign(self.kind, self.secret, grant.wallet_message))
        key = SigningKey.from_seed(self.secret)
        return cbor.encode({1: key.public, **_fields(grant), 7: key.sign(_signed_bytes(key.public, grant))})


def is_ahead(issued_at: int, wall: float) -> bool:
    """Whether a proof of this date is refused for now, since it would outrank every rotation until then."""
    return issued_at > wall + ISSUED_AHEAD_MAX_S


def read_proof(proof: bytes) -> Delegation:
    """What the proof claims, unverified."""
    return _decode(proof)[0]


def verify_proof(proof: bytes) -> Delegation:
    """What the AID's master key has granted. The caller checks the time."""
    grant, fields = _decode(proof)
    signature = fields.raw.get(7)
    if not isinstance(signature, bytes):
        genuine = False
    elif grant.kind is Kind.NATIVE:
        master = fields.raw.get(1)
        genuine = (
            8 not in fields
            and isinstance(master, bytes)
            and native_aid(master) == grant.aid
            and is_signed(master, _signed_bytes(master, grant), signature)
        )
    else:
        # The whole text must match, or anything that a wallet signed with these lines in it would do.
        genuine = (
            1 not in fields
            and fields.raw.get(8) == grant.wallet_message
            and wallets.signed_by(grant.kind, grant.wallet_message, signature) == grant.aid
        )
    if not genuine:
        raise InvalidIdentity(f"The proof was not signed by the master key of {grant.aid}.")
    return grant


def _fields(grant: Delegation) -> dict[int, object]:
    return {2: grant.key, 3: bytes(grant.aid), 4: grant.issued_at, 5: grant.expires_at, 6: _SCOPE}


def _signed_bytes(master: bytes, grant: Delegation) -> bytes:
    return b"a2al-del\0" + cbor.encode({1: master, **_fields(grant)})


def _decode(proof: bytes) -> tuple[Delegation, cbor.Fields]:
    try:
        if len(proof) > PROOF_BYTES_MAX:
            raise Malformed(f"it is over {PROOF_BYTES_MAX} bytes")
        fields = cbor.Fields.decode(proof)
        if fields.uint(6) != _SCOPE:
            raise Malformed("its scope is unknown")
        aid = AID(fields.get(3, bytes))
        return Delegation(aid, fields.sized(2, 32), fields.uint(4, _TIME_MAX), fields.uint(5), proof), fields
    except (Malformed, InvalidAID) as error:
        raise InvalidIdentity(f"The delegation proof cannot be read: {error}") from error
