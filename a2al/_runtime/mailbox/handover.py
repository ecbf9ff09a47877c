"""Copying the parcels that this node holds to the best mailboxes for them, as nodes come and go.

Their sender may have left for good, so holders copy them to each other: when one vanishes, when a better one
joins, and when this node closes. `a2al.core.messages.handover` decides to whom, and in what order.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from sqlite3 import Connection

import anyio
import anyio.lowlevel
from attrs import Factory, define

from a2al._base.concurrency import WakeTimer
from a2al._db.database import Store
from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._net.quic import QuicDriver
from a2al._net.rpc import FAILURES, request
from a2al._net.silence import until_silence
from a2al._runtime.clock import Clock
from a2al._runtime.mailbox import mailbox_sql
from a2al._runtime.mailbox.mailbox_sql import ListedParcel, StoredRelease
from a2al._runtime.mailbox.server import MailboxServer, to_release
from a2al.core.addresses import Address, origin
from a2al.core.dht.messages import NodeContact
from a2al.core.dht.outputs import MAILBOX_COPIES
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages import mailbox
from a2al.core.messages.delivery import BatchSize
from a2al.core.messages.handover import CloseStep, CopyTracker, HandoverState, read_copy, should_prolong_close
from a2al.core.messages.letters import LIFETIME_S
from a2al.core.messages.mailbox import CopyRequest, LackingReply, OfferRequest, Parcel

FIRST_CHECK_S = 5.0  # after the start, for the routing table to fill
PROMPT_CHECK_S = 0.5
# The interval is drawn between these, so that holders do not all send a newcomer the same parcels.
CHECK_INTERVAL_MIN_S = 10.0
CHECK_INTERVAL_MAX_S = 30.0
RECIPIENTS_AT_ONCE = 4
RECIPIENTS_AT_ONCE_CLOSING = 32
FIRST_PAGE_BYTES = 16 * 1024
PAGES_MAX = 1024  # to one mailbox for one recipient, before it counts as having failed
CLOSE_S = 20.0  # that a close may take, unless some mail has no other copy

logger = logging.getLogger("a2al.messages")


@define
class _CopyJob:
    """One attempt to bring another mailbox up to date for one recipient, as of the tracker's `revision`."""

    recipient: AID
    contact: NodeContact
    tracker: CopyTracker
    revision: int
    offered_through: int  # the number of the last parcel that it has been offered
    lacking: list[ListedParcel] = Factory(list)
    has_failed: bool = False


class MailHandover:
    """Copies held mail to other nodes. Run `keep_copying` while ours is open, and `leave` as it closes."""

    def __init__(
        self, mailbox: MailboxServer, node: AID, store: Store, dht: DhtDriver, pool: Pool, clock: Clock
    ) -> None:
        self._mailbox = mailbox
        self._node = node
        self._store = store
        self._dht = dht
        self._pool = pool
        self._clock = clock
        self._state = HandoverState()
        self._copying_scope = anyio.CancelScope()
        self._check_timer = WakeTimer()
        dht.contact_listeners.append(self._handle_contacts)
        mailbox.listeners.append(self._handle_parcels)

    async def keep_copying(self, uniform: Callable[[float, float], float]) -> None:
        """Copy the mail that is due, and check all of it when the node's contacts have changed."""
        with self._copying_scope:
            contacts_version = None
            checked_at = anyio.current_time()
            self._check_timer.wake_by(checked_at + FIRST_CHECK_S)
            while True:
                await self._check_timer.wait()
                now = anyio.current_time()
                if contacts_version == self._dht.machine.replica_peers.version:
                    due = self._state.due(since=checked_at, now=now)
                else:
                    contacts_version = self._dht.machine.replica_peers.version
                    due = list(self._mailbox.recipients)
                checked_at = now
                if due:
                    await self._copy_all(due, RECIPIENTS_AT_ONCE)
                self._state.keep_only(self._mailbox.recipients)
                self._dht.machine.replica_peers.handle_mail_holders(self._state.other_holders())
                interval_s = uniform(CHECK_INTERVAL_MIN_S, CHECK_INTERVAL_MAX_S)
                self._check_timer.wake_by(anyio.current_time() + interval_s)

    async def leave(self, quic: QuicDriver) -> None:
        """Hand on the mail and the records that this node holds, for as long as others are taking them."""
        machine = self._dht.machine
        has_records = machine.handover.has_records_to_hand_over(self._clock.read().wall)
        if not machine.contacts or not (has_records or self._with_parcels()):
            return
        self._copying_scope.cancel()
        async with until_silence(quic, self._dht, CLOSE_S, self._should_prolong_close):
            for step in self._state.close_steps(self._has_sole_mail):
                await self._carry_out(step)
        if count := len(self._without_other_copy()):
            # The last node of a network has nobody to hand on to, and nobody to serve.
            is_last = not any(map(machine.replica_peers.is_answering, machine.contacts))
            level = logging.INFO if self._mailbox.on_disk or is_last else logging.WARNING
            logger.log(level, "The node closed before it could hand on the mail of %d absent agents.", count)

    async def _carry_out(self, step: CloseStep) -> None:
        match step:
            case CloseStep.LEAVE_DHT:
                await self._dht.leave()
            case CloseStep.COPY_ALL_MAIL:
                await self._copy_before_closing(self._with_parcels())
            case CloseStep.WAIT_FOR_SLOW_NODES:
                await self._dht.liveness_checked()
            case CloseStep.COPY_SOLE_MAIL:
                await self._copy_before_closing(self._without_other_copy())
            case CloseStep.WAIT_FOR_RECORDS:
                await self._dht.handed_over()

    async def _copy_before_closing(self, recipients: list[AID]) -> None:
        for recipient in recipients:
            self._state.tracker(recipient).handle_closing()
        await self._copy_all(recipients, RECIPIENTS_AT_ONCE_CLOSING)

    def _should_prolong_close(self, taken_s: float) -> bool:
        """Each request still has its own timeout, however long the close goes on."""
        return should_prolong_close(taken_s, has_sole_mail=self._has_sole_mail())

    def _has_sole_mail(self) -> bool:
        return bool(self._without_other_copy())

    def _with_parcels(self) -> list[AID]:
        keys = self._dht.machine.responder.parcel_keys
        return [recipient for recipient in self._mailbox.recipients if node_id(recipient) in keys]

    def _without_other_copy(self) -> list[AID]:
        machine = self._dht.machine
        return self._state.without_other_copy(
            self._with_parcels(), machine.replica_peers.is_answering, machine.replica_peers.is_contact
        )

    def _handle_contacts(self) -> None:
        if len(self._dht.machine.contacts) < MAILBOX_COPIES:  # with so few copies, do not wait
            self._check_timer.wake_by(anyio.current_time() + PROMPT_CHECK_S)

    def _handle_parcels(self, recipient: AID, sender_at: Address | None) -> None:
        self._state.tracker(recipient).handle_parcels(sender_at, anyio.current_time())

    async def _copy_all(self, recipients: Sequence[AID], at_once: int) -> None:
        waiting = iter(recipients)  # shared by the workers

        async def worker() -> None:
            for recipient in waiting:
                await anyio.lowlevel.checkpoint()
                await self._copy(recipient)

        async with anyio.create_task_group() as group:
            for _ in range(min(at_once, len(recipients))):
                group.start_soon(worker)

    async def _copy(self, recipient: AID) -> None:
        """Copy one recipient's mail until no chosen mailbox is behind.

        All get an offer before any is sent a parcel, since one of them may show that it has been taken.
        """
        machine = self._dht.machine
        tracker = self._state.tracker(recipient)
        choose = partial(
            machine.replica_peers.mailboxes_for, node_id(recipient), avoid_slow=self._state.avoids_slow
        )
        while behind := tracker.behind(choose, machine.replica_peers.is_contact, anyio.current_time()):
            jobs = [
                _CopyJob(recipient, contact, tracker, tracker.revision, tracker.last_parcel(contact))
                for contact in behind
            ]
            for step in (self._offer, self._send):
                async with anyio.create_task_group() as group:
                    for job in jobs:
                        if not job.has_failed:
                            group.start_soon(self._attempt, step, job)

    async def _attempt(self, step: Callable[[_CopyJob], Awaitable[bool]], job: _CopyJob) -> None:
        """Run one step of a job. If it fails or returns False, the mailbox is left alone for a while."""
        try:
            if await step(job):
                return
        except FAILURES as error:
            logger.info("The mailbox at %s took no copies: %r", job.contact.aid, error)
            with self._dht.act() as now:
                self._dht.machine.ping([job.contact], now)  # it may have left
        job.has_failed = True
        job.tracker.handle_failure(job.contact, anyio.current_time())

    async def _offer(self, job: _CopyJob) -> bool:
        """Learn what the other mailbox lacks, and exchange releases with it. Return whether that finished."""
        recipient = job.recipient
        last_release = job.tracker.last_release(job.contact)

        def read(db: Connection) -> tuple[list[ListedParcel], list[StoredRelease]]:
            signed = [
                stored for stored in mailbox_sql.load_releases(db, recipient, last_release) if stored.record
            ]
            # What a named mailbox keeps stays with it, unless it would be lost with the process.
            kept_too = not self._mailbox.on_disk
            parcels = mailbox_sql.list_parcels(
                db, recipient, job.offered_through, mailbox.OFFERED_MAX, kept_too=kept_too
            )
            return parcels, signed[: mailbox.RELEASES_MAX]

        for _ in range(PAGES_MAX):
            parcels, releases = await self._store.run(read)
            if not parcels and not releases:
                return True
            digests = tuple(listed.digest for listed in parcels)
            shown = tuple(to_release(stored, self._clock.read()) for stored in releases)
            reply = await self._request(job.contact, OfferRequest(recipient, digests, shown))
            await self._mailbox.apply_releases(recipient, reply.releases, origin(job.contact.address))
            wanted = set(reply.digests)
            job.lacking += [listed for listed in parcels if listed.digest in wanted]
            if parcels:
                job.offered_through = parcels[-1].number
            if releases:
                last_release = releases[-1].number
                job.tracker.handle_releases_shown(job.contact, last_release)
        return False

    async def _send(self, job: _CopyJob) -> bool:
        """Send what the other mailbox lacks, and return whether it took everything.

        Once it refuses a parcel, the rest from that sender are not sent, since they would leave a gap.
        """
        page_size = BatchSize(FIRST_PAGE_BYTES, mailbox.PAGE_BYTES_MAX)
        refused: set[AID] = set()
        waiting = job.lacking
        while waiting:
            wall = None if self._clock.is_wrong else self._clock.read().wall
            read, count = await self._store.run(partial(_read_page, waiting, page_size.bytes, wall))
            page = [
                parcel for sender, parcel in read if await self._is_genuine(parcel, sender, job.recipient)
            ]
            if page:
                began = anyio.current_time()
                reply = await self._request(job.contact, CopyRequest(job.recipient, tuple(page)))
                page_size.handle_done(sum(len(parcel.data) for parcel in page), anyio.current_time() - began)
                refused |= {listed.sender for listed in waiting[:count] if listed.digest in reply.digests}
            waiting = [listed for listed in waiting[count:] if listed.sender not in refused]
        if refused:
            return False
        job.tracker.handle_caught_up(job.contact, job.revision, job.offered_through)
        return True

    async def _is_genuine(self, parcel: Parcel, sender: AID, recipient: AID) -> bool:
        """Verify a parcel before it is copied, since it was not verified when it was deposited.

        One that every mailbox would refuse must not count against them.
        """
        await anyio.lowlevel.checkpoint()  # a wallet's proof takes milliseconds
        try:
            record = read_copy(parcel.data, recipient)
            self._mailbox.verify_copy(record)
        except Malformed:
            return False
        return record.aid == sender

    async def _request(self, contact: NodeContact, question: OfferRequest | CopyRequest) -> LackingReply:
        fields = question.fields()
        reply = await request(
            self._pool,
            self._node,
            contact.aid,
            mailbox.MAGIC,
            fields,
            mailbox.FRAME_BYTES_MAX,
            contact.address,
        )
        return LackingReply.read(reply)


def _read_page(
    waiting: list[ListedParcel], bytes_max: int, wall: float | None, db: Connection
) -> tuple[list[tuple[AID, Parcel]], int]:
    """Return a page of those that are still held, with their senders, and how many of `waiting` it covers.

    `wall` is None if our clock is wrong. If it is wrong unknown to us, the receiver goes by the signed TTL.
    """
    page: list[tuple[AID, Parcel]] = []
    budget = mailbox.PageBudget(bytes_max)
    for index, listed in enumerate(waiting):
        stored = mailbox_sql.load_parcel(db, listed.number)
        if stored is None:
            continue
        fits = budget.add(stored.data, stored.route)
        if not fits and index > 0:  # the first goes whatever its size
            return page, index
        ttl_s = LIFETIME_S if wall is None else min(max(int(stored.expires_at - wall), 0), LIFETIME_S)
        page.append((listed.sender, Parcel(listed.digest, ttl_s, stored.data, stored.route)))
    return page, len(waiting)
