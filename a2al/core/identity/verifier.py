"""Who may act for an AID: the one rule that records and connections are both held to."""

from collections.abc import Iterable

from a2al.core.bounded import LruCache, RateLimiter
from a2al.core.errors import InvalidIdentity
from a2al.core.identity.aid import AID, Kind, native_aid
from a2al.core.identity.delegation import Delegation, is_ahead, read_proof, verify_proof

PROOFS_CACHED = 4096
AIDS_REMEMBERED = 50_000


class DelegationVerifier:
    """Verifies proofs, and remembers the latest issue time of each AID's, which supersedes the others.

    `remembered` is what `drain` gave in earlier runs, oldest first.
    """

    def __init__(self, remembered: Iterable[tuple[AID, int]] = ()) -> None:
        self._verified: LruCache[bytes, Delegation] = LruCache(PROOFS_CACHED)
        self._latest: LruCache[AID, int] = LruCache(AIDS_REMEMBERED)
        self._earlier: LruCache[AID, int] = LruCache(AIDS_REMEMBERED)  # the dates that the latest replaced
        self._signed_late: LruCache[Delegation, bool] = LruCache(PROOFS_CACHED)
        self._unsaved: dict[AID, int] = {}
        for aid, issued_at in remembered:
            self._latest.put(aid, issued_at)

    def verify(self, aid: AID, key: bytes, proof: bytes, wall: float) -> Delegation:
        """The grant by which `key` acts for `aid`, though it may be superseded; else `InvalidIdentity`.

        A key that the AID is made from needs no proof. Its grant has the issue time 0.
        """
        grant = self.verify_signed_at(aid, key, proof, wall)
        if grant.issued_at > (latest := self._latest.get(aid) or 0):
            if latest:
                self._earlier.put(aid, latest)
            self._remember(aid, grant.issued_at)
        return grant

    def verify_signed_at(self, aid: AID, key: bytes, proof: bytes, wall: float) -> Delegation:
        """As `verify`, but it learns of no rotation. So `wall` may be a time that the signer only claims."""
        if not proof:
            if native_aid(key) != aid:
                raise InvalidIdentity(f"The key has no proof that it acts for {aid}.")
            return Delegation(aid, key, 0)
        grant = self._verified.get(proof) or read_proof(proof)
        if grant.aid != aid:
            raise InvalidIdentity(f"The proof is for {grant.aid}, not for {aid}.")
        if grant.key != key:
            raise InvalidIdentity(f"The proof for {aid} names another key.")
        grant.check_time(wall)
        if not self._verified.get(proof):
            self._verified.put(proof, verify_proof(proof))
        return grant

    def forget_latest(self, aid: AID) -> None:
        """Go back to the proof before the AID's latest, which only a fast clock had let in."""
        earlier = self._earlier.get(aid) or 0
        self._earlier.discard(aid)
        self._remember(aid, earlier)

    def forget_dated_ahead(self, wall: float) -> None:
        """Forget the proofs that would lock their AIDs out. `wall` must be known to be right.

        Under a slow clock a true rotation looks dated ahead too, and its old key would count again.
        """
        for aid in [aid for aid, issued_at in self._latest.items() if is_ahead(issued_at, wall)]:
            while is_ahead(self._latest.get(aid) or 0, wall):
                self.forget_latest(aid)

    def is_costly(self, aid: AID, proof: bytes) -> bool:
        """Whether verifying this would mean recovering a wallet's key, which takes milliseconds."""
        return bytes(aid)[0] != Kind.NATIVE and not self._verified.get(proof)

    def superseded_at(self, grant: Delegation) -> int | None:
        """When a later proof replaced this one. The master key itself is never replaced."""
        latest = self._latest.get(grant.aid) or 0
        return latest if latest > grant.issued_at and native_aid(grant.key) != grant.aid else None

    def handle_late_signature(self, grant: Delegation) -> None:
        """The key has signed something dated after its replacement."""
        self._signed_late.put(grant, True)

    def has_signed_late(self, grant: Delegation) -> bool:
        return bool(self._signed_late.get(grant))

    def check_current(self, grant: Delegation, wall: float) -> None:
        """Raise `InvalidIdentity` if a verified grant has expired or been superseded."""
        grant.check_time(wall)
        if self.superseded_at(grant):
            raise InvalidIdentity(
                f"{grant.aid} has rotated to a newer key, so this one no longer counts. "
                "Its owner must use the newer identity, or rotate again."
            )

    def drain(self) -> dict[AID, int]:
        """The issue times learned since the last call, for storage."""
        learned, self._unsaved = self._unsaved, {}
        return learned

    def _remember(self, aid: AID, issued_at: int) -> None:
        self._latest.put(aid, issued_at)
        self._unsaved[aid] = issued_at


class WalletChecks:
    """Rations the proofs that are costly to check. Each use has its own, so that none starves another."""

    def __init__(self, authority: DelegationVerifier, *, burst: int = 100) -> None:
        self._authority = authority
        self._each = RateLimiter(per_s=20, burst=burst)
        self._in_all = RateLimiter(per_s=80, burst=2 * burst)

    def allows(self, origin: str, aid: AID, proof: bytes, now: float) -> bool:
        if not self._authority.is_costly(aid, proof):
            return True
        return self._each.spend(origin, now) and self._in_all.spend(None, now)
