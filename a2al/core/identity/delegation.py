"""Delegation proofs, by which a master key lets an operational key act for its AID, and their verification.

Records and connections are held to the one rule in `DelegationVerifier`. A delegation is what a proof says;
the proof is its signed wire form.
"""

from collections.abc import Iterable
from typing import Self, final

from attrs import field, frozen

from a2al.core import cbor
from a2al.core.bounded import LruCache, RateLimiter
from a2al.core.errors import InvalidAID, InvalidIdentity, Malformed
from a2al.core.identity import wallets
from a2al.core.identity.aid import AID, AidKind, native_aid
from a2al.core.identity.keys import SigningKey, is_signed

PROOF_BYTES_MAX = 1024
EXPIRY_GRACE_S = 60
ISSUED_AHEAD_MAX_S = 300
PROOFS_CACHED = 4096
AIDS_REMEMBERED = 50_000
_SCOPE = 1  # the only value of the proof's scope field that is accepted
_TIME_MAX = 2**63 - 1


@final
@frozen
class Delegation:
    """A statement that an operational key may act for an AID. Of two for one AID, the later one counts.

    Attributes:
        aid: The AID.
        key: The operational Ed25519 public key.
        issued_at: Its date, in Unix seconds. It is 0 if the AID is made from `key`, which needs no proof.
        expires_at: When it expires, in Unix seconds, or 0 for never.
        proof: The signed form that it was read from, or empty.
    """

    aid: AID
    key: bytes
    issued_at: int
    expires_at: int = 0
    proof: bytes = field(default=b"", eq=False, repr=False)

    @property
    def kind(self) -> AidKind:
        """The kind of master key that must sign it. It raises `InvalidIdentity` if the AID has none."""
        try:
            return AidKind(bytes(self.aid)[0])
        except ValueError:
            raise InvalidIdentity(f"No key can act for {self.aid}: its version is unassigned.") from None

    @property
    def wallet_message(self) -> str:
        """The text that an Ethereum or Paralism wallet signs, in order to make the proof."""
        return (
            "A2AL Delegation Authorization\n"
            f"Authorize this Ed25519 key to operate on behalf of your {self.kind.name.title()} address.\n\n"
            f"op_key:{self.key.hex()}\nagent:{self.aid}\nscope:{_SCOPE}\n"
            f"issued_at:{self.issued_at}\nexpires_at:{self.expires_at}\n"
        )

    def has_expired(self, wall: float) -> bool:
        """Say whether it has expired, allowing a minute for clocks that differ.

        Args:
            wall: The time now, in Unix seconds.
        """
        return bool(self.expires_at) and wall >= self.expires_at + EXPIRY_GRACE_S

    def check_time(self, wall: float) -> None:
        """Check that it is valid at this time.

        Args:
            wall: The time now, in Unix seconds.

        Raises:
            InvalidIdentity: It has expired, or is dated more than five minutes ahead.
        """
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
        """Make the proof from a wallet's signature, without verifying that.

        Args:
            signature: The wallet's signature of `wallet_message`.

        Raises:
            InvalidIdentity: The AID is of no known kind.
        """
        return cbor.encode({**_fields(self), 7: signature, 8: self.wallet_message})


@frozen
class MasterSecret:
    """The key that an AID is made from: an Ed25519 seed, or a secp256k1 secret for the wallet kinds."""

    kind: AidKind
    aid: AID
    secret: bytes = field(repr=False)

    @classmethod
    def from_secret(cls, kind: AidKind, secret: bytes) -> Self:
        if kind is AidKind.NATIVE:
            return cls(kind, native_aid(SigningKey.from_seed(secret).public), secret)
        if not 0 < int.from_bytes(secret) < wallets.CURVE_ORDER:
            raise InvalidIdentity("The wallet key is not a valid secp256k1 key.")
        return cls(kind, wallets.wallet_aid(kind, wallets.public_point(secret)), secret)

    def prove(self, delegation: Delegation) -> bytes:
        """Sign a delegation, and give its proof."""
        if self.kind is not AidKind.NATIVE:
            signature = wallets.sign(self.kind, self.secret, delegation.wallet_message)
            return delegation.with_wallet_signature(signature)
        key = SigningKey.from_seed(self.secret)
        signature = key.sign(_signed_bytes(key.public, delegation))
        return cbor.encode({1: key.public, **_fields(delegation), 7: signature})


def is_ahead(issued_at: int, wall: float) -> bool:
    """Whether a proof of this date is refused for now, since it would outrank every rotation until then."""
    return issued_at > wall + ISSUED_AHEAD_MAX_S


def read_proof(proof: bytes) -> Delegation:
    """Read what a proof claims, without verifying it."""
    delegation, _ = _decode(proof)
    return delegation


def verify_proof(proof: bytes) -> Delegation:
    """Read a proof, and check that its AID's master key signed it. The caller checks its dates."""
    delegation, fields = _decode(proof)
    if not _is_genuine(delegation, fields):
        raise InvalidIdentity(f"The proof was not signed by the master key of {delegation.aid}.")
    return delegation


@final
class DelegationVerifier:
    """A verifier of delegation proofs that remembers each AID's latest, and so knows of rotated keys.

    One node should have one, shared by its `Dht` and its `QuicEndpoint`.

    Args:
        remembered: The AIDs and dates that `take_unsaved` gave in earlier runs, oldest first.
    """

    def __init__(self, remembered: Iterable[tuple[AID, int]] = ()) -> None:
        self._verified: LruCache[bytes, Delegation] = LruCache(PROOFS_CACHED)
        self._latest: LruCache[AID, int] = LruCache(AIDS_REMEMBERED)
        self._previous: LruCache[AID, int] = LruCache(AIDS_REMEMBERED)  # the dates that the latest replaced
        self._signed_late: LruCache[Delegation, bool] = LruCache(PROOFS_CACHED)
        self._unsaved: dict[AID, int] = {}
        for aid, issued_at in remembered:
            self._latest.put(aid, issued_at)

    def verify(self, aid: AID, key: bytes, proof: bytes, wall: float) -> Delegation:
        """Check that a key acts for an AID, and remember the proof's date if it is the AID's latest.

        Args:
            aid: The AID.
            key: The Ed25519 public key.
            proof: The delegation proof. It is empty if the AID is made from the key.
            wall: The time now, in Unix seconds.

        Returns:
            The delegation. It may have been superseded, which `check_current` tells.

        Raises:
            InvalidIdentity: The proof is forged, is for another AID or key, or is not valid at this time.
        """
        delegation = self.verify_signed_at(aid, key, proof, wall)
        latest = self._latest.get(aid) or 0
        if delegation.issued_at > latest:
            if latest:
                self._previous.put(aid, latest)
            self._remember(aid, delegation.issued_at)
        return delegation

    def verify_signed_at(self, aid: AID, key: bytes, proof: bytes, wall: float) -> Delegation:
        """Check as `verify` does, but learn of no rotation, so that the time need not be trusted.

        Args:
            aid: The AID.
            key: The Ed25519 public key.
            proof: The delegation proof. It is empty if the AID is made from the key.
            wall: The Unix time at which the key claims to have signed something.

        Raises:
            InvalidIdentity: The proof is forged, is for another AID or key, or was not valid at that time.
        """
        if not proof:
            if native_aid(key) != aid:
                raise InvalidIdentity(f"The key has no proof that it acts for {aid}.")
            return Delegation(aid, key, 0)
        delegation = self._verified.get(proof) or read_proof(proof)
        if delegation.aid != aid:
            raise InvalidIdentity(f"The proof is for {delegation.aid}, not for {aid}.")
        if delegation.key != key:
            raise InvalidIdentity(f"The proof for {aid} names another key.")
        delegation.check_time(wall)
        if not self._verified.get(proof):  # last, because it costs the most
            self._verified.put(proof, verify_proof(proof))
        return delegation

    def superseded_at(self, delegation: Delegation) -> int | None:
        """Say whether a later proof has replaced this one. The master key itself is never replaced.

        Args:
            delegation: One that has been verified.

        Returns:
            The date of the AID's latest proof if that is later, or else None.
        """
        latest = self._latest.get(delegation.aid) or 0
        if latest > delegation.issued_at and native_aid(delegation.key) != delegation.aid:
            return latest
        return None

    def check_current(self, delegation: Delegation, wall: float) -> None:
        """Check that a delegation still counts.

        Args:
            delegation: One that has been verified.
            wall: The time now, in Unix seconds.

        Raises:
            InvalidIdentity: It has expired, is dated ahead, or has been superseded.
        """
        delegation.check_time(wall)
        if self.superseded_at(delegation):
            raise InvalidIdentity(
                f"{delegation.aid} has rotated to a newer key, so this one no longer counts. "
                "Its owner must use the newer identity, or rotate again."
            )

    def handle_late_signature(self, delegation: Delegation) -> None:
        """Note that a key has signed something that is dated after its replacement.

        Args:
            delegation: The key's delegation.
        """
        self._signed_late.put(delegation, True)

    def has_signed_late(self, delegation: Delegation) -> bool:
        """Say whether a key has been given to `handle_late_signature`.

        Args:
            delegation: The key's delegation.
        """
        return bool(self._signed_late.get(delegation))

    def forget_latest(self, aid: AID) -> None:
        """Go back to the proof before an AID's latest, which only a fast clock had let in.

        Args:
            aid: The AID.
        """
        previous = self._previous.get(aid) or 0
        self._previous.discard(aid)
        self._remember(aid, previous)

    def forget_dated_ahead(self, wall: float) -> None:
        """Forget the proofs that are dated ahead, which would lock their AIDs out until then.

        Args:
            wall: The time now, in Unix seconds. It must be known to be right: under a slow clock a true
                rotation looks dated ahead too, and its old key would count again.
        """
        for aid in [aid for aid, issued_at in self._latest.items() if is_ahead(issued_at, wall)]:
            while is_ahead(self._latest.get(aid) or 0, wall):
                self.forget_latest(aid)

    def take_unsaved(self) -> dict[AID, int]:
        """Take the dates that have been learned since the last call, to save them for the next run."""
        unsaved = self._unsaved
        self._unsaved = {}
        return unsaved

    def _is_costly(self, aid: AID, proof: bytes) -> bool:
        """Whether verifying this would mean recovering a wallet's key, which takes milliseconds."""
        return bytes(aid)[0] != AidKind.NATIVE and not self._verified.get(proof)

    def _remember(self, aid: AID, issued_at: int) -> None:
        self._latest.put(aid, issued_at)
        self._unsaved[aid] = issued_at


class WalletProofLimiter:
    """A rate limit on wallet proofs, which are slow to verify. Each use has its own, to starve no other."""

    def __init__(self, authority: DelegationVerifier, *, burst: int = 100) -> None:
        self._authority = authority
        self._for_each = RateLimiter(per_s=20, burst=burst)
        self._in_all = RateLimiter(per_s=80, burst=2 * burst)

    def allows(self, origin: str, aid: AID, proof: bytes, now: float) -> bool:
        """Whether this proof may be verified now. If it is costly, it is counted against its origin."""
        if not self._authority._is_costly(aid, proof):
            return True
        return self._for_each.try_acquire(origin, now) and self._in_all.try_acquire(None, now)


def _is_genuine(delegation: Delegation, fields: cbor.Fields) -> bool:
    """Check a proof's signature. A native proof gives its master key, and a wallet's the text it signed."""
    signature = fields.raw.get(7)
    if not isinstance(signature, bytes):
        return False
    if delegation.kind is AidKind.NATIVE:
        master_key = fields.raw.get(1)
        return (
            8 not in fields
            and isinstance(master_key, bytes)
            and native_aid(master_key) == delegation.aid
            and is_signed(master_key, _signed_bytes(master_key, delegation), signature)
        )
    # The whole text must match, or anything that a wallet signed with these lines in it would do.
    return (
        1 not in fields
        and fields.raw.get(8) == delegation.wallet_message
        and wallets.signed_by(delegation.kind, delegation.wallet_message, signature) == delegation.aid
    )


def _fields(delegation: Delegation) -> dict[int, object]:
    return {
        2: delegation.key,
        3: bytes(delegation.aid),
        4: delegation.issued_at,
        5: delegation.expires_at,
        6: _SCOPE,
    }


def _signed_bytes(master_key: bytes, delegation: Delegation) -> bytes:
    return b"a2al-del\0" + cbor.encode({1: master_key, **_fields(delegation)})


def _decode(proof: bytes) -> tuple[Delegation, cbor.Fields]:
    try:
        if len(proof) > PROOF_BYTES_MAX:
            raise Malformed(f"it is over {PROOF_BYTES_MAX} bytes")
        fields = cbor.Fields.decode(proof)
        if fields.uint(6) != _SCOPE:
            raise Malformed("its scope is unknown")
        delegation = Delegation(
            aid=AID(fields.get(3, bytes)),
            key=fields.sized(2, 32),
            issued_at=fields.uint(4, _TIME_MAX),
            expires_at=fields.uint(5),
            proof=proof,
        )
    except (Malformed, InvalidAID) as error:
        raise InvalidIdentity(f"The delegation proof cannot be read: {error}") from error
    return delegation, fields
