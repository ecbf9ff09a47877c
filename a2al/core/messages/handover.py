"""The rules by which holders copy parcels to each other, so that mail outlives any one of them.

Holders do not trust each other. A copy counts only with its sender's signature, and is dropped only with its
recipient's or its sender's, in what is called a release. Both name a parcel by its digest, which anyone can
work out from the parcel, and which stays the same when it is signed again.

`CopyTracker` chooses the mailboxes that are to get one recipient's parcels, and `HandoverState` has one for
each recipient.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from enum import Enum, auto

from attrs import define

from a2al.core import cbor
from a2al.core.addresses import Address
from a2al.core.bounded import LruCache, RateLimiter
from a2al.core.dht.messages import NodeContact
from a2al.core.dht.outputs import MAILBOX_COPIES
from a2al.core.dht.records import AHEAD_MAX_S, Record, RecordType
from a2al.core.errors import InvalidIdentity, Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation, DelegationVerifier
from a2al.core.identity.hashes import sha256
from a2al.core.identity.keys import Signer, is_signed
from a2al.core.messages.letters import LIFETIME_S
from a2al.core.messages.mailbox import (
    DIGEST_BYTES,
    PAGE_PARCELS_MAX,
    RELEASES_MAX,
    Release,
    WithdrawRequest,
    split_digests,
)

# New parcels are not copied at once. Their sender is serving the other holders, and their recipient may come.
SETTLING_S = 120.0
SENDER_AVOIDED_S = 3600.0  # for which the node that a deposit came from gets no copy
RETRY_FIRST_S = 120.0  # each later delay is four times the last
RETRY_MAX_S = 6 * 3600.0
CLOSE_MAX_S = 600.0  # that a closing node waits for mail that has no other copy


def digest(sender: AID, data: bytes) -> bytes:
    """The name by which all holders know a parcel.

    `sender` must be proven, by a connection or a signature, so that nobody can take another's digest.
    """
    try:
        record = Record.decode(data)
    except Malformed:
        return sha256(bytes(sender) + data)[:DIGEST_BYTES]
    return sha256(bytes(sender) + record.signing_key + record.payload)[:DIGEST_BYTES]


def read_copy(data: bytes, recipient: AID) -> Record:
    """Parse a parcel, or raise `Malformed` unless it is for this recipient and signed by the key it names."""
    record = _read_signed(data, RecordType.PARCEL)
    parties = cbor.Fields.decode(record.payload)
    if (parties.get(1, bytes), parties.get(2, bytes)) != (bytes(recipient), bytes(record.aid)):
        raise Malformed("the parcel names other parties")
    return record


def verify_copy(record: Record, verifier: DelegationVerifier) -> None:
    """Raise `Malformed` unless the key of a copy acts for its sender, who will be charged for it."""
    _verify_key(record, verifier)


def ttl_of_copy(record: Record, given_s: int, wall: float) -> int:
    """How long to hold a copy: what its last holder says is left, and at least what its sender signed for."""
    if record.timestamp > wall + AHEAD_MAX_S:
        return given_s
    return max(given_s, int(record.timestamp + min(record.ttl_s, LIFETIME_S) - wall))


def sign_release(signer: Signer, digests: Sequence[bytes], wall: float) -> Release:
    """Make a recipient's statement that it has taken these parcels, or a sender's that it withdraws them."""
    payload = b"".join(digests)
    record = Record.sign(signer, int(RecordType.RELEASE), payload, seq=0, timestamp=int(wall), ttl_s=0)
    return Release(LIFETIME_S, record.encode())


def sign_releases(signer: Signer, digests: Sequence[bytes], wall: float) -> list[Release]:
    """Make as many releases as it takes to name these parcels."""
    starts = range(0, len(digests), PAGE_PARCELS_MAX)
    return [sign_release(signer, digests[start : start + PAGE_PARCELS_MAX], wall) for start in starts]


def withdrawal_requests(
    signer: Signer, recipient: AID, digests: Sequence[bytes], wall: float
) -> list[WithdrawRequest]:
    """Make as many requests as it takes to withdraw these parcels."""
    releases = sign_releases(signer, digests, wall)
    return [
        WithdrawRequest(recipient, tuple(releases[start : start + RELEASES_MAX]))
        for start in range(0, len(releases), RELEASES_MAX)
    ]


def read_release(release: Release) -> Record:
    """Parse a release, or raise `Malformed` unless it is signed by the key it names.

    It counts only for parcels that are to or from its signer.
    """
    return _read_signed(release.data, RecordType.RELEASE)


def verify_release(record: Record, verifier: DelegationVerifier) -> tuple[bytes, ...]:
    """Return the digests in a release, or raise `Malformed` unless its key acts for its signer."""
    if verifier.superseded_at(_verify_key(record, verifier)):
        raise Malformed("the release was signed by a key that has been replaced")
    return split_digests(record.payload, PAGE_PARCELS_MAX)


def _read_signed(data: bytes, type: RecordType) -> Record:
    record = Record.decode(data)
    if record.type != type or not is_signed(record.signing_key, record.signed_bytes(), record.signature):
        raise Malformed("the record is of another type, or its signature is wrong")
    return record


def _verify_key(record: Record, verifier: DelegationVerifier) -> Delegation:
    """Verify at the record's own date. The key may have expired since, and a holder's clock may be wrong."""
    try:
        return verifier.verify_signed_at(record.aid, record.signing_key, record.proof, record.timestamp)
    except InvalidIdentity as error:
        raise Malformed(str(error)) from error


class ReleaseLimiter:
    """Limits how many releases a mailbox keeps that drop none of its parcels.

    Any fresh AID can sign a release, so without a limit one origin could push out all the useful ones.
    """

    def __init__(self) -> None:
        self._per_origin = RateLimiter(per_s=0.2, burst=512)
        self._overall = RateLimiter(per_s=2, burst=2048)

    def allows(self, origin: str, now: float) -> bool:
        """Count one release from this origin, and return whether it is within the limits."""
        return self._per_origin.try_acquire(origin, now) and self._overall.try_acquire(None, now)


@define
class _OtherMailbox:
    """What one other mailbox is known to have, by this holder's numbers, and when it may be tried again."""

    last_parcel: int = 0
    last_release: int = 0
    revision: int = -1
    delay_s: float = 0.0
    retry_at: float = -math.inf


class CopyTracker:
    """Tracks which other mailboxes have this holder's parcels for one recipient, and which to copy to next.

    `revision` rises once new parcels have settled, which puts every other mailbox behind.
    """

    def __init__(self) -> None:
        self.revision = 0
        self._others: dict[NodeContact, _OtherMailbox] = {}
        self._settles_at = math.inf
        self._is_closing = False
        self._deposited_at: LruCache[Address, float] = LruCache(MAILBOX_COPIES)  # by the sender's address

    @property
    def others(self) -> Iterable[NodeContact]:
        """The mailboxes that have been chosen, whether or not they have caught up."""
        return self._others.keys()

    @property
    def up_to_date(self) -> list[NodeContact]:
        """The mailboxes that are known to have everything, but for parcels that have yet to settle."""
        return [contact for contact, other in self._others.items() if other.revision == self.revision]

    def last_parcel(self, contact: NodeContact) -> int:
        """The number of the last parcel that a chosen mailbox is known to have."""
        return self._others[contact].last_parcel

    def last_release(self, contact: NodeContact) -> int:
        """The number of the last release that a chosen mailbox has been shown."""
        return self._others[contact].last_release

    def due_at(self, now: float) -> float:
        """When to call `behind` again, even if the node's contacts stay the same."""
        retries = (other.retry_at for other in self._others.values() if other.retry_at > now)
        return min([self._settles_at, *retries])

    def behind(
        self,
        choose: Callable[[Container[Address]], list[NodeContact | None]],
        is_live: Callable[[NodeContact], bool],
        now: float,
    ) -> list[NodeContact]:
        """Choose the mailboxes to bring up to date now.

        `choose` gives the best mailboxes that are not at the given addresses, with None for this node.
        """
        if now >= self._settles_at:
            self._settle()
        if not all(map(is_live, self._others)):
            # A copy has been lost, so those that failed are tried at once. A mailbox that had no space for
            # one origin's parcels still takes everyone else's.
            self._end_delays()
        self._others = {contact: other for contact, other in self._others.items() if is_live(contact)}
        failed = [contact.address for contact, other in self._others.items() if other.retry_at > now]
        if len(failed) >= 2 * MAILBOX_COPIES and not self._is_closing:
            return []  # the fault is ours, or the quotas are full everywhere
        # A sender's own node has the letters already, and is likely to leave soon.
        senders = [address for address, at in self._deposited_at.items() if now < at + SENDER_AVOIDED_S]
        best = choose([*failed, *senders])
        up_to_date = self.up_to_date
        if None not in best and len(up_to_date) >= MAILBOX_COPIES and not self._is_closing:
            return []  # better holders have it all, and see to it from now on
        behind = [contact for contact in best if contact and contact not in up_to_date]
        for contact in behind:
            self._other(contact)
        return behind

    def handle_parcels(self, sender_at: Address | None, now: float) -> None:
        """New parcels have come, from a sender at this address or, with None, from another holder."""
        if sender_at:
            self._deposited_at.put(sender_at, now)
        self._settles_at = min(self._settles_at, now + SETTLING_S)

    def handle_releases_shown(self, contact: NodeContact, last_release: int) -> None:
        self._other(contact).last_release = last_release

    def handle_caught_up(self, contact: NodeContact, revision: int, last_parcel: int) -> None:
        """The mailbox has taken everything that there was at this revision."""
        other = self._other(contact)
        other.revision = revision
        other.last_parcel = last_parcel
        other.delay_s = 0.0

    def handle_failure(self, contact: NodeContact, now: float) -> None:
        """The mailbox was silent or is full. The next best stands in for it until it is tried again."""
        other = self._other(contact)
        other.delay_s = min(max(4 * other.delay_s, RETRY_FIRST_S), RETRY_MAX_S)
        other.retry_at = now + other.delay_s

    def handle_closing(self) -> None:
        """The node is closing. There will be no later chance, so nothing waits and no mailbox is avoided."""
        self._is_closing = True
        self._deposited_at = LruCache(MAILBOX_COPIES)
        if self._settles_at < math.inf:
            self._settle()
        self._end_delays()

    def _other(self, contact: NodeContact) -> _OtherMailbox:
        return self._others.setdefault(contact, _OtherMailbox())

    def _end_delays(self) -> None:
        for other in self._others.values():
            other.retry_at = -math.inf

    def _settle(self) -> None:
        self.revision += 1
        self._settles_at = math.inf


class CloseStep(Enum):
    """One thing that a closing node does to hand on what it holds. `close_steps` gives their order."""

    LEAVE_DHT = auto()  # which starts the handover of records
    COPY_ALL_MAIL = auto()
    WAIT_FOR_SLOW_NODES = auto()
    COPY_SOLE_MAIL = auto()  # that which still has no other copy
    WAIT_FOR_RECORDS = auto()


class HandoverState:
    """What a holder knows of the other copies of all its mail, and how it hands that on when it closes.

    While `avoids_slow` is true, nodes that are slow to answer get no copy, and their copies do not count.
    """

    def __init__(self) -> None:
        self.avoids_slow = False
        self._trackers: dict[AID, CopyTracker] = {}

    def tracker(self, recipient: AID) -> CopyTracker:
        if recipient not in self._trackers:
            self._trackers[recipient] = CopyTracker()
        return self._trackers[recipient]

    def due(self, since: float, now: float) -> list[AID]:
        """The recipients whose parcels have settled, or that have had a retry come due since then."""
        return [recipient for recipient, tracker in self._trackers.items() if tracker.due_at(since) <= now]

    def keep_only(self, recipients: Container[AID]) -> None:
        """Forget the recipients for which nothing is held any more."""
        self._trackers = {aid: tracker for aid, tracker in self._trackers.items() if aid in recipients}

    def other_holders(self) -> Iterator[NodeContact]:
        for tracker in self._trackers.values():
            yield from tracker.others

    def without_other_copy(
        self,
        recipients: Iterable[AID],
        is_answering: Callable[[NodeContact], bool],
        is_known: Callable[[NodeContact], bool],
    ) -> list[AID]:
        """Those of these recipients whose mail may be at no other node."""
        counts = is_answering if self.avoids_slow else is_known

        def has_other_copy(recipient: AID) -> bool:
            tracker = self._trackers.get(recipient)
            return tracker is not None and any(map(counts, tracker.up_to_date))

        return [recipient for recipient in recipients if not has_other_copy(recipient)]

    def close_steps(self, has_sole_mail: Callable[[], bool]) -> Iterator[CloseStep]:
        """Yield the steps of a close. Each must be finished before the next is asked for.

        Mail goes first to the nodes that answer promptly, so that one which has left does not hold up the
        close. On a full link the live ones are slow too, so they get whatever mail still has no other copy.
        """
        self.avoids_slow = True
        yield CloseStep.LEAVE_DHT
        yield CloseStep.COPY_ALL_MAIL
        if has_sole_mail():
            yield CloseStep.WAIT_FOR_SLOW_NODES
            self.avoids_slow = False
            yield CloseStep.COPY_SOLE_MAIL
        yield CloseStep.WAIT_FOR_RECORDS


def should_prolong_close(taken_s: float, *, has_sole_mail: bool) -> bool:
    """Whether a close goes on past its usual time. It does only for mail that may have no other copy."""
    return has_sole_mail and taken_s < CLOSE_MAX_S
