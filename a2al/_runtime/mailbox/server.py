"""The server of this node's mailbox, which holds parcels for agents that are away. It cannot read them."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from sqlite3 import Connection
from typing import Generic, TypeVar, final

import anyio
import anyio.lowlevel
from attrs import evolve, frozen

from a2al._base.concurrency import WakeTimer
from a2al._base.errors import StorageFailed
from a2al._db.database import Store, StoreJob
from a2al._net import node_state_sql
from a2al._net.dht import DhtDriver
from a2al._net.rpc import answer, read_frame
from a2al._net.stream import AsyncStream
from a2al._runtime.clock import Clock, ClockReading
from a2al._runtime.mailbox import mailbox_sql
from a2al._runtime.mailbox.deposit import Deposit
from a2al._runtime.mailbox.file_server import FileServer
from a2al._runtime.mailbox.mailbox_sql import StoredRelease
from a2al.core import cbor
from a2al.core.addresses import Address, origin
from a2al.core.bounded import RateLimiter
from a2al.core.dht.records import Record
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.delegation import DelegationVerifier, WalletProofLimiter
from a2al.core.messages import handover, mailbox, mailbox_files, routes
from a2al.core.messages.collection_log import CollectionLog
from a2al.core.messages.handover import ReleaseLimiter
from a2al.core.messages.letters import LIFETIME_S
from a2al.core.messages.mailbox import (
    CollectRequest,
    CopyRequest,
    DepositReply,
    DepositRequest,
    LackingReply,
    OfferRequest,
    Parcel,
    ParcelPage,
    Release,
    WithdrawReply,
    WithdrawRequest,
)
from a2al.core.messages.mailbox_terms import MailboxTerms
from a2al.core.messages.notes import AGE_MAX_S

T = TypeVar("T")

SWEEP_INTERVAL_S = 3600.0
NO_SPACE_WARNING_S = 3600.0  # between two warnings

logger = logging.getLogger("a2al.store")


@final
@frozen
class MailboxQuota:
    """How much a node keeps for the agents in its `mailbox_for`.

    Attributes:
        limit_bytes: The most that it keeps, which is `mailbox_bytes`.
        used_bytes: What it keeps now, of mail, entries and files.
        guest_bytes: The part of that whose senders are not in `mailbox_for`.
        refusals: How many times it has had no space for something, since the node opened.
    """

    limit_bytes: int
    used_bytes: int
    guest_bytes: int
    refusals: int = 0


@frozen
class _VerifiedRelease:
    """A release whose signature is good. One that drops nothing here is kept only if it `is_within_limit`.

    It has a `sender` if it is not the recipient's, and then counts only for that sender's parcels.
    """

    release: Release
    sender: AID | None
    digests: tuple[bytes, ...]
    is_within_limit: bool


@frozen
class _CheckedCopy:
    """A copy that another holder has brought. It has no `parcel` if it has failed verification."""

    sender: AID
    parcel: Parcel | None


@frozen
class _Recipients:
    """The agents for which the mailbox has something, by what that is."""

    with_parcels: list[AID]
    with_other_networks_parcels: list[AID]
    with_releases: list[AID]


@frozen
class _Committed(Generic[T]):
    """The result of some work on one recipient's mail, and what the mailbox has for it afterwards."""

    result: T
    has_changed: bool
    has_parcels: bool
    has_other_networks_parcels: bool


class MailboxServer:
    """Answers the requests of senders, recipients and other holders.

    Attributes:
        recipients: The agents that it has parcels or signed releases for.
        listeners: Each is called when a recipient's parcels have grown, with the recipient, and the address
            of their sender if that brought them itself.
        on_disk: Whether the node has a data folder.
        terms: Whom it serves as a named mailbox.
    """

    def __init__(
        self,
        store: Store,
        dht: DhtDriver,
        verifier: DelegationVerifier,
        clock: Clock,
        terms: MailboxTerms,
        file_server: FileServer,
        *,
        on_disk: bool,
    ) -> None:
        self.recipients: dict[AID, None] = {}
        self.listeners: list[Callable[[AID, Address | None], None]] = []
        self.on_disk = on_disk
        self.terms = (
            terms if on_disk else evolve(terms, bytes_max=min(terms.bytes_max, mailbox.MEMORY_BYTES_MAX))
        )
        self._refusals = 0
        self._warning_limiter = RateLimiter(per_s=1 / NO_SPACE_WARNING_S, burst=1)
        self._file_server = file_server
        self._store = store
        self._dht = dht
        self._verifier = verifier
        self._wallet_checks = WalletProofLimiter(verifier)
        self._release_limiter = ReleaseLimiter()
        self._collections = CollectionLog(last_number=0)
        self._clock = clock
        self._sweep_timer = WakeTimer()
        # Expiry waits for a clock that can be trusted, so each new verdict on it calls for a sweep.
        clock.listeners.append(self._sweep_timer.wake)

    async def load(self) -> None:
        """Take up the mail that an earlier run has left."""
        await self._store.run(mailbox_sql.fill_digests)
        self._collections = CollectionLog(await self._store.run(mailbox_sql.last_number))
        await self._file_server.load()
        await self._sweep()

    async def keep_sweeping(self) -> None:
        while True:
            self._sweep_timer.wake_by(anyio.current_time() + SWEEP_INTERVAL_S)
            await self._sweep_timer.wait()
            try:
                await self._sweep()
            except StorageFailed as error:
                logger.error("%s", error)

    async def serve(self, stream: AsyncStream) -> None:
        """Answer one request. To refuse one, give no answer, which sends its asker to the next mailbox."""
        fields = await read_frame(stream, mailbox.FRAME_BYTES_MAX)
        if mailbox_files.is_file_request(fields):
            await self._file_server.serve(stream, mailbox_files.read_request(fields), self.warn_of_no_space)
            return
        request = mailbox.read_request(fields)
        peer_origin = origin(stream.connection.address)
        reply: DepositReply | ParcelPage | LackingReply | WithdrawReply
        match request:
            case CollectRequest():
                reply = await self._collect(request, stream.peer, peer_origin)
            case WithdrawRequest():
                reply = await self._withdraw(request, stream.peer, peer_origin)
            case _ if self._dht.machine.handover.is_leaving:
                return  # it would not be handed on
            case OfferRequest(recipient) if self._dht.machine.hosts(recipient):
                return  # the agent is fetching the same parcels, so another mailbox should have the copy
            case DepositRequest():
                reply = await self._deposit(request, stream.peer, stream.connection.address)
            case OfferRequest():
                reply = await self._answer_offer(request, peer_origin)
            case CopyRequest():
                reply = await self._take_copies(request, peer_origin)
        answer(stream, cbor.encode(reply.fields()))

    async def quota(self) -> MailboxQuota | None:
        """How much of `mailbox_bytes` is used, or None if the node is nobody's named mailbox."""
        if not self.terms.serves_any:
            return None
        usage = await self._store.run(mailbox_sql.served_usage)
        return MailboxQuota(self.terms.bytes_max, usage.total, usage.guests, self._refusals)

    def warn_of_no_space(self, sender: AID) -> None:
        """Tell the operator that something was refused for lack of space under `mailbox_bytes`."""
        self._refusals += 1
        if self._warning_limiter.try_acquire(None, anyio.current_time()):
            logger.warning(
                "This node's mailbox has no space for what %s has sent. `mailbox_bytes` is %s.",
                sender,
                f"{self.terms.bytes_max:,}",
            )

    async def apply_releases(self, recipient: AID, releases: Sequence[Release], peer_origin: str) -> None:
        """Drop the parcels that are proved to have been taken or withdrawn."""
        verified = await self._verify_releases(recipient, releases, peer_origin)
        wall = self._clock.read().wall
        if verified:
            await self._commit(recipient, lambda db: _apply_releases(db, recipient, verified, wall))

    def verify_copy(self, record: Record) -> None:
        """Raise `Malformed` unless a mailbox should take this parcel from another."""
        handover.verify_copy(record, self._verifier)
        if self._clock.has_passed(record.timestamp + AGE_MAX_S):
            raise Malformed("the parcel is too old for its recipient to take")

    async def _deposit(self, request: DepositRequest, sender: AID, address: Address) -> DepositReply:
        deposit = Deposit(request, sender, address, self.terms, self._clock.read().wall, on_disk=self.on_disk)
        announce = partial(
            self._announce_parcels, request.recipient, address, is_own=sender == request.recipient
        )
        reply = await self._commit(request.recipient, deposit.store, announce)
        if reply.free_bytes is not None and request.parcels and request.parcels[-1].tag not in reply.tags:
            self.warn_of_no_space(sender)
        return reply

    async def _collect(self, request: CollectRequest, recipient: AID, peer_origin: str) -> ParcelPage:
        """Drop what a recipient has taken, and give it the next page."""
        verified = await self._verify_releases(recipient, request.releases, peer_origin)
        wall = self._clock.read().wall

        def work(db: Connection) -> ParcelPage:
            _apply_releases(db, recipient, verified, wall)
            if digests := mailbox_sql.remove_numbered(db, recipient, request.release):
                mailbox_sql.add_release(db, recipient, digests, record=b"", expires_at=wall + LIFETIME_S)
            return mailbox_sql.page(db, recipient, request.after, request.bytes_max)

        page = ParcelPage({})
        self._collections.handle_begun(recipient)
        try:
            page = await self._commit(recipient, work)
        finally:
            self._collections.handle_ended(recipient, page.parcels)
        return page

    async def _withdraw(self, request: WithdrawRequest, sender: AID, peer_origin: str) -> WithdrawReply:
        """Drop a sender's parcels. Only what is kept on disk by name is never copied to other holders."""
        recipient = request.recipient
        verified = await self._verify_releases(recipient, request.releases, peer_origin)
        digests = [digest for one in verified if one.sender == sender for digest in one.digests]
        wall = self._clock.read().wall

        def work(db: Connection) -> dict[bytes, int]:
            numbers = mailbox_sql.kept_numbers(db, recipient, sender, digests) if self.on_disk else {}
            _apply_releases(db, recipient, verified, wall)
            return numbers

        numbers = await self._commit(recipient, work)
        may_have_given = partial(self._collections.may_have_given, recipient)
        return WithdrawReply(tuple(digest for digest in numbers if not may_have_given(numbers[digest])))

    async def _answer_offer(self, request: OfferRequest, peer_origin: str) -> LackingReply:
        """Tell another holder which of its parcels we lack, and prove that some others were taken."""
        recipient = request.recipient
        reading = self._clock.read()
        verified = await self._verify_releases(recipient, request.releases, peer_origin)

        def work(db: Connection) -> LackingReply:
            _apply_releases(db, recipient, verified, reading.wall)
            releases = mailbox_sql.load_releases(db, recipient)
            offered = set(request.digests)
            relevant = [
                stored for stored in releases if stored.record and not stored.digests.isdisjoint(offered)
            ]
            shown = tuple(to_release(stored, reading) for stored in relevant[: mailbox.RELEASES_MAX])
            return LackingReply(_lacking(db, recipient, request.digests, releases), shown)

        return await self._commit(recipient, work)

    async def _take_copies(self, request: CopyRequest, peer_origin: str) -> LackingReply:
        """Hold another holder's copies. Once one from a sender is refused, so are that sender's others."""
        recipient = request.recipient
        wall = self._clock.read().wall
        copies = await self._check_copies(request, peer_origin, wall)

        def can_hold(db: Connection, sender: AID, parcel: Parcel) -> bool:
            usage = mailbox_sql.usage(db, recipient, sender, peer_origin, parcel.route)
            has_space = usage.admits_copy(parcel.data, on_disk=self.on_disk)
            return has_space and not mailbox_sql.has_tag(db, recipient, sender, parcel.tag)

        def work(db: Connection) -> LackingReply:
            refused_senders: set[AID] = set()
            refused = []
            releases = mailbox_sql.load_releases(db, recipient)
            for digest in _lacking(db, recipient, list(copies), releases):
                sender, parcel = copies[digest].sender, copies[digest].parcel
                if any(stored.sender == sender and digest in stored.digests for stored in releases):
                    continue
                if parcel is not None and sender not in refused_senders and can_hold(db, sender, parcel):
                    mailbox_sql.add_parcel(db, recipient, sender, peer_origin, parcel, wall, is_copy=True)
                else:
                    refused_senders.add(sender)
                    refused.append(digest)
            return LackingReply(tuple(refused))

        return await self._commit(recipient, work, partial(self._announce_parcels, recipient, None))

    async def _check_copies(
        self, request: CopyRequest, peer_origin: str, wall: float
    ) -> dict[bytes, _CheckedCopy]:
        """Verify each copy, and return them by their digests.

        A copy's tag is not signed, so the digest is its tag until its sender deposits the same parcel.
        """
        copies: dict[bytes, _CheckedCopy] = {}
        for parcel in request.parcels:
            record = handover.read_copy(parcel.data, request.recipient)
            digest = handover.digest(record.aid, parcel.data)
            try:
                await self._limit_verifying(record, peer_origin)
                self.verify_copy(record)
            except Malformed:
                copies[digest] = _CheckedCopy(record.aid, None)
            else:
                ttl_s = handover.ttl_of_copy(record, parcel.ttl_s, wall)
                route = routes.extend(parcel.route, peer_origin)[-routes.ORIGINS_MAX :]
                copies[digest] = _CheckedCopy(record.aid, Parcel(digest, ttl_s, parcel.data, route))
        return copies

    async def _verify_releases(
        self, recipient: AID, releases: Sequence[Release], peer_origin: str
    ) -> list[_VerifiedRelease]:
        """Return the releases that verify. Ignoring another at worst leaves its parcels to be taken twice."""
        verified = []
        for release in releases:
            with suppress(Malformed):
                record = handover.read_release(release)
                await self._limit_verifying(record, peer_origin)
                digests = handover.verify_release(record, self._verifier)
                is_within_limit = self._release_limiter.allows(peer_origin, anyio.current_time())
                sender = None if record.aid == recipient else record.aid
                verified.append(_VerifiedRelease(release, sender, digests, is_within_limit))
        return verified

    async def _limit_verifying(self, record: Record, peer_origin: str) -> None:
        """Raise `Malformed` if an origin has brought too many wallets' proofs, which are slow to check."""
        await anyio.lowlevel.checkpoint()
        if not self._wallet_checks.allows(peer_origin, record.aid, record.proof, anyio.current_time()):
            raise Malformed("there is no time to check its proof")

    async def _commit(
        self, recipient: AID, work: Callable[[Connection], T], on_change: Callable[[], None] | None = None
    ) -> T:
        """Commit work on one recipient's mail, and then tell the DHT what there now is for it.

        `on_change` is called if the work has written anything and the recipient has parcels.
        """

        def transact(db: Connection) -> _Committed[T]:
            changes_before = db.total_changes
            result = work(db)
            return _Committed(
                result,
                has_changed=db.total_changes != changes_before,
                has_parcels=mailbox_sql.has_parcels(db, recipient),
                has_other_networks_parcels=mailbox_sql.has_parcels(db, recipient, from_other_networks=True),
            )

        def announce(job: StoreJob[_Committed[T]]) -> None:
            if job.error is not None:
                return
            committed: _Committed[T] = job.result
            if not committed.has_other_networks_parcels:
                self._dht.machine.responder.handle_other_networks_parcels_gone(node_id(recipient))
            if committed.has_changed:
                self.recipients[recipient] = None
            if not committed.has_parcels:
                self._dht.machine.responder.handle_parcels_gone(node_id(recipient))
            elif committed.has_changed and on_change:
                on_change()

        return (await self._store.submit(StoreJob(transact, announce)).wait()).result

    def _announce_parcels(self, recipient: AID, sender_at: Address | None, *, is_own: bool = False) -> None:
        if is_own:
            self._dht.machine.responder.handle_own_parcel(node_id(recipient))
        else:
            with self._dht.act() as now:
                self._dht.machine.responder.handle_parcel(node_id(recipient), now)
        for listener in self.listeners:
            listener(recipient, sender_at)

    async def _sweep(self) -> None:
        """Drop what has expired, and tell the DHT whom there are parcels for."""
        reading = self._clock.read()

        def work(db: Connection) -> _Recipients:
            if reading.can_expire(LIFETIME_S):
                mailbox_sql.expire(db, reading.wall)
                node_state_sql.expire_other_networks(db, reading.wall)
            return _Recipients(
                with_parcels=mailbox_sql.recipients_with_parcels(db),
                with_other_networks_parcels=mailbox_sql.recipients_with_parcels(db, from_other_networks=True),
                with_releases=mailbox_sql.recipients_with_releases(db),
            )

        def announce(job: StoreJob[_Recipients]) -> None:
            if job.error is None:
                found: _Recipients = job.result
                self._dht.machine.responder.handle_parcel_keys(
                    map(node_id, found.with_parcels), map(node_id, found.with_other_networks_parcels)
                )
                self.recipients = dict.fromkeys([*found.with_parcels, *found.with_releases])

        await self._store.submit(StoreJob(work, announce)).wait()
        await self._file_server.sweep()


def to_release(stored: StoredRelease, reading: ClockReading) -> Release:
    """Make a stored release ready to show to another holder, with the time that it has left."""
    return Release(max(int(reading.remaining_s(stored.expires_at, LIFETIME_S)), 0), stored.record)


def _apply_releases(db: Connection, recipient: AID, releases: list[_VerifiedRelease], wall: float) -> None:
    """Drop the parcels that these releases name, and keep each release that proves something new."""
    if not releases:
        return
    proven_by: dict[AID | None, set[bytes]] = {}
    for stored in mailbox_sql.load_releases(db, recipient):
        if stored.record:
            proven_by.setdefault(stored.sender, set()).update(stored.digests)
    for verified in releases:
        proven = proven_by.setdefault(verified.sender, set())
        has_dropped_any = mailbox_sql.remove_digests(db, recipient, verified.digests, verified.sender)
        if (has_dropped_any or verified.is_within_limit) and not proven.issuperset(verified.digests):
            release = verified.release
            mailbox_sql.add_release(
                db, recipient, verified.digests, release.data, wall + release.ttl_s, verified.sender
            )
            proven.update(verified.digests)


def _lacking(
    db: Connection, recipient: AID, digests: Sequence[bytes], releases: list[StoredRelease]
) -> tuple[bytes, ...]:
    """Those of the digests whose parcels are neither held nor named by their recipient's release.

    A digest does not show its sender, so a sender's release counts only once the parcel is seen.
    """
    taken: set[bytes] = set()
    for stored in releases:
        if stored.sender is None:
            taken |= stored.digests
    return tuple(
        digest
        for digest in digests
        if digest not in taken and not mailbox_sql.has_digest(db, recipient, digest)
    )
