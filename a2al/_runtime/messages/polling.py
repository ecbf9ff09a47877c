"""Fetching what holders have for one agent: notes in the DHT, and parcels in mailboxes.

`MailboxPoller` looks up the agent's own key, which gives the notes and shows the nodes that have parcels.
`MailboxReader` then visits each of those. Both pass what they get to `InboundHandlers`.
"""

import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import ExitStack, asynccontextmanager, nullcontext

import anyio
import anyio.lowlevel
from attrs import Factory, define, evolve, frozen

from a2al._base.concurrency import Notifier, WakeTimer
from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._net.rpc import FAILURES, request
from a2al._runtime.context import AgentContext
from a2al._runtime.messages.inbound import DHT, MAILBOX, Arrival, InboundHandlers, is_finished
from a2al._runtime.messages.restoring import InboxRestorer
from a2al._runtime.messages.sending import DeliveryManager
from a2al._runtime.messages.transactions import MessageTransaction
from a2al.core.addresses import Address, origin
from a2al.core.bounded import LruCache
from a2al.core.dht.messages import Features
from a2al.core.dht.outputs import Joined, RecordPushed, SubscriptionEvent
from a2al.core.dht.records import Record, RecordType
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages import handover, inbox_copies, mailbox, routes
from a2al.core.messages.delivery import BATCH_BYTES_MIN, BatchSize
from a2al.core.messages.mailbox import CollectRequest, ParcelPage, Release
from a2al.core.messages.notes import Untimely

POLL_DELAY_FIRST_S = 5.0  # each later delay is four times the last
POLL_DELAY_MAX_S = 600.0
POLL_GAP_MIN_S = 0.5  # however often holders say that there is something
FIRST_CHECK_MAX_S = 5.0  # for which `consume` waits before it hands out what an earlier run has left
PUSHED_MAX = 256  # notes waiting to be opened; the next poll finds any others
SEEN_MAX = 4096  # notes that are remembered as dealt with
VISITS_MAX = 32  # at once
REREAD_DELAY_S = 10.0  # after space is made in a full inbox, before what did not fit is fetched again
UNTIMELY_DELAY_S = 600.0  # before parcels that our clock refused are fetched again, unless it is set first
PAGES_MAX = 2048  # from one mailbox in one visit
TURN_MAX_S = 30.0
RELEASES_KEPT = 256
RELEASES_KEPT_S = 600.0  # for a mailbox that is found later

logger = logging.getLogger("a2al.messages")


@frozen
class _Mailbox:
    """A node whose mailbox has parcels for the agent. Our own node has no `address`.

    Only one that `takes_releases` can be told of what the others have handed over.
    """

    aid: AID
    address: Address | None
    takes_releases: bool


@define
class _ReadState:
    """How far one mailbox has been read, whose parcels were left there, and the last release that it got.

    If it `has_copies` of the agent's inbox, those are left there too.
    """

    after: int = 0
    postponed: set[AID] = Factory(set)
    last_release: int = 0
    has_copies: bool = False


@frozen
class _SignedRelease:
    """A release that we have signed, kept for the mailboxes that have not had it yet."""

    serial: int
    signed_at: float
    release: Release


class MailboxPoller:
    """Finds what holders have for one agent. Run both of `keep_listening` and `keep_polling`."""

    def __init__(
        self,
        agent_context: AgentContext,
        inbound: InboundHandlers,
        delivery_manager: DeliveryManager,
        dht: DhtDriver,
        pool: Pool,
        restorer: InboxRestorer | None,
    ) -> None:
        self._agent_context = agent_context
        self._key = node_id(agent_context.aid)
        self._inbound = inbound
        self._dht = dht
        self._reader = MailboxReader(
            agent_context,
            inbound,
            delivery_manager,
            pool,
            restorer,
            on_untimely=lambda: self._reread_in(UNTIMELY_DELAY_S),
        )
        self._pushed: dict[bytes, Record] = {}  # by signature
        self._is_dealt_with: LruCache[bytes, bool] = LruCache(SEEN_MAX)  # by signature
        self._push_timer = WakeTimer()
        self._poll_timer = WakeTimer()
        self._visits: dict[AID, bool] = {}  # those under way, and whether each should be made again
        self._read_states: dict[AID, _ReadState] = {}
        self._reread_at = math.inf
        self._is_poll_due = True  # from when there is a reason for a poll, until that has begun
        self._is_polling = False
        self._gap = anyio.CancelScope()
        self._is_closing = False
        self._has_checked = False
        self._changed = Notifier()

    async def keep_listening(self) -> None:
        """Subscribe to the agent's key, and take the notes that holders push."""
        with self._dht.subscribed(self._key, self._handle_dht_event):
            while True:
                await self._push_timer.wait()
                pushed = self._pushed
                self._pushed = {}
                await self._take_notes(pushed.values())

    async def keep_polling(self, node: AID) -> None:
        """Poll ever more rarely, and whenever a holder says so. `node` is ours, which has a mailbox too."""
        delay_s = POLL_DELAY_FIRST_S
        async with anyio.create_task_group() as group:  # so that a slow mailbox holds up no other
            while True:
                self._is_poll_due = False
                self._is_polling = True
                for holder in await self._poll(node):
                    if holder.aid in self._visits:
                        self._visits[holder.aid] = True
                    elif len(self._visits) < VISITS_MAX:
                        self._visits[holder.aid] = False
                        group.start_soon(self._visit, holder, self._read_states[holder.aid])
                self._is_polling = False
                self._changed.notify()
                with anyio.CancelScope() as self._gap:
                    await anyio.sleep(0 if self._is_closing else POLL_GAP_MIN_S)
                self._poll_timer.wake_by(min(anyio.current_time() + delay_s, self._reread_at))
                delay_s = min(4 * delay_s, POLL_DELAY_MAX_S)
                await self._poll_timer.wait()

    async def wait_for_first_check(self) -> None:
        """Wait, once in a run and not for long, until what holders are known to have has been read."""
        with anyio.move_on_after(FIRST_CHECK_MAX_S):
            while not self._has_checked and (self._is_poll_due or self._is_polling or self._visits):
                await self._changed.wait()
        self._has_checked = True

    async def flushed(self) -> None:
        """Wait until every mailbox that is known to have parcels has been read, and has had its releases."""
        self._is_closing = True
        self._gap.cancel()
        while self._is_poll_due or self._is_polling or self._visits:
            await self._changed.wait()

    def handle_commit(self, tx: MessageTransaction) -> None:
        """Plan to fetch again what did not fit, if a message has left the inbox."""
        # An inbox copy takes up space until the answers to its message have left.
        may_have_space = tx.finished or (tx.is_portable and tx.status_changes)
        if may_have_space and any(state.postponed for state in self._read_states.values()):
            self._reread_in(REREAD_DELAY_S)

    async def _poll(self, node: AID) -> list[_Mailbox]:
        """Take the notes in the DHT, and return the mailboxes that have parcels."""
        if anyio.current_time() >= self._reread_at:
            self._read_states = {}
            self._reread_at = math.inf
        async with self._dht.poll_slots:
            result = await self._dht.search_in_full(self._key, RecordType.NOTE)
        await self._take_notes(found.verified.record for found in result.sightings)
        holders = [
            _Mailbox(other.contact.aid, other.contact.address, bool(other.features & Features.HANDOVER))
            for other in result.answerers
            if other.has_parcels
        ]
        if self._dht.machine.responder.has_parcels(self._key):
            holders.insert(0, _Mailbox(node, address=None, takes_releases=True))
        self._read_states = {
            holder.aid: self._read_states.get(holder.aid) or _ReadState() for holder in holders
        }
        return holders

    def _reread_in(self, delay_s: float) -> None:
        """Plan to read every mailbox from its start."""
        self._reread_at = min(self._reread_at, anyio.current_time() + delay_s)
        self._poll_timer.wake_by(self._reread_at)

    def _handle_dht_event(self, event: SubscriptionEvent) -> None:
        if isinstance(event, Joined) and self._reread_at < math.inf:  # the clock may have been set
            self._reread_in(0)
        if not isinstance(event, RecordPushed):
            self._poll_soon()
            return
        record = event.verified.record
        if record.type == RecordType.NOTE and not self._is_dealt_with.get(record.signature):
            if len(self._pushed) < PUSHED_MAX:
                self._pushed[record.signature] = record
            self._push_timer.wake()

    async def _take_notes(self, records: Iterable[Record]) -> None:
        """Open and commit the notes that are new, in the order in which they were signed."""
        opened: dict[bytes, Arrival] = {}
        for record in sorted(records, key=lambda record: record.seq):
            if self._is_dealt_with.get(record.signature):
                continue
            await anyio.lowlevel.checkpoint()  # a wallet's proof takes milliseconds
            try:
                opened[record.signature] = self._inbound.unseal(record, DHT, (routes.UNKNOWN_VIA_DHT,))
            except Malformed as error:
                logger.debug("A note from %s is not taken: %s", record.aid, error)
                self._is_dealt_with.put(record.signature, not isinstance(error, Untimely))
        if not opened:
            return
        try:
            results = await self._inbound.commit(list(opened.values()), postponed=set())
        except FAILURES as error:
            logger.warning("Notes for %s are left with their holders: %s", self._agent_context.aid, error)
            return
        for signature, receipts in zip(opened, results, strict=True):
            self._is_dealt_with.put(signature, is_finished(receipts))

    async def _visit(self, holder: _Mailbox, state: _ReadState) -> None:
        await self._reader.read(holder, state)
        was_found_again = self._visits.pop(holder.aid)
        if was_found_again:
            self._poll_soon()
        self._changed.notify()

    def _poll_soon(self) -> None:
        self._is_poll_due = True
        self._poll_timer.wake()


class MailboxReader:
    """Fetches one agent's parcels from the mailboxes that have some, without fetching any of them twice.

    The mailboxes have the same parcels, so they take turns to send a page, and each is first told what the
    others have sent. `on_untimely` is called when a parcel is left because our clock may be wrong.
    An agent that keeps inbox copies has a `restorer`, which is shown those.
    """

    def __init__(
        self,
        agent_context: AgentContext,
        inbound: InboundHandlers,
        delivery_manager: DeliveryManager,
        pool: Pool,
        restorer: InboxRestorer | None,
        on_untimely: Callable[[], None],
    ) -> None:
        self._agent_context = agent_context
        self._inbound = inbound
        self._delivery_manager = delivery_manager
        self._pool = pool
        self._restorer = restorer
        self._on_untimely = on_untimely
        self._lock = _ExpiringLock()
        self._releases: deque[_SignedRelease] = deque(maxlen=RELEASES_KEPT)
        self._last_serial = 0
        self._is_released: LruCache[bytes, bool] = LruCache(2 * mailbox.PAGE_PARCELS_MAX)  # by digest

    async def read(self, holder: _Mailbox, state: _ReadState) -> None:
        """Read one mailbox. A parcel is released only after our commit, so one that must wait stays."""
        try:
            with ExitStack() as visit:
                await self._read_pages(holder, state, visit)
        except FAILURES as error:
            logger.info("The mailbox at %s could not be read: %r", holder.aid, error)

    async def _read_pages(self, holder: _Mailbox, state: _ReadState, visit: ExitStack) -> None:
        page_size = BatchSize(BATCH_BYTES_MIN, mailbox.PAGE_BYTES_MAX)
        after = state.after if state.postponed or state.has_copies else 0
        collect = CollectRequest(after=after, bytes_max=page_size.bytes)
        # The first page is so small that it need not wait, which keeps a slow mailbox from taking a turn.
        waits_its_turn = not holder.takes_releases
        has_wasted_a_turn = False
        for index in range(PAGES_MAX):
            async with self._lock.take() if waits_its_turn else nullcontext():
                began = anyio.current_time()
                page = await self._request(holder, state, collect)
                page_size.handle_done(sum(map(len, page.parcels.values())), anyio.current_time() - began)
                state.after = collect.after
                if not page.parcels and not page.next_bytes:
                    return
                if index == 0 and page.next_bytes:
                    visit.enter_context(self._delivery_manager.holding_receipts())
                finished, had_new = await self._take_page(page, holder, state)
            collect = CollectRequest(
                release=finished,
                after=max(page.parcels, default=collect.after),
                bytes_max=max(page_size.bytes, page.next_bytes),
            )
            if holder.takes_releases:
                # One that has used a turn to send nothing new is not waited for again.
                if waits_its_turn and not had_new:
                    has_wasted_a_turn = True
                waits_its_turn = bool(page.next_bytes) and not has_wasted_a_turn

    async def _request(self, holder: _Mailbox, state: _ReadState, collect: CollectRequest) -> ParcelPage:
        """Send the releases that the mailbox has not had, the last of them along with the request."""
        while self._releases and self._releases[0].signed_at < anyio.current_time() - RELEASES_KEPT_S:
            self._releases.popleft()
        unsent = []
        if holder.takes_releases:
            unsent = [signed for signed in self._releases if signed.serial > state.last_release]
        local = self._agent_context.aid
        while True:
            sending, unsent = unsent[: mailbox.RELEASES_MAX], unsent[mailbox.RELEASES_MAX :]
            question = CollectRequest(bytes_max=0) if unsent else collect
            fields = evolve(question, releases=tuple(signed.release for signed in sending)).fields()
            reply = await request(
                self._pool, local, holder.aid, mailbox.MAGIC, fields, mailbox.FRAME_BYTES_MAX, holder.address
            )
            if sending:
                state.last_release = sending[-1].serial
            if not unsent:
                return ParcelPage.read(reply)

    async def _take_page(
        self, page: ParcelPage, holder: _Mailbox, state: _ReadState
    ) -> tuple[tuple[int, ...], bool]:
        """Commit a page. Return the numbers of the parcels that may go, and whether any was new to us."""
        opened: dict[int, Arrival] = {}
        digests: dict[int, bytes] = {}
        left: set[int] = set()
        for number, data in page.parcels.items():
            await anyio.lowlevel.checkpoint()  # a wallet's proof takes milliseconds
            route = page.routes.get(number, (routes.UNKNOWN_VIA_MAILBOX,))
            if holder.address:
                route = routes.extend(route, origin(holder.address))
            try:
                record = Record.decode(data)
                digests[number] = handover.digest(record.aid, data)
                if self._restorer and inbox_copies.is_copy(record, self._agent_context.aid):
                    self._restorer.handle_copy(data, digests[number])
                    if holder.address:  # in our own node's mailbox, it would outlast nothing
                        left.add(number)
                        state.has_copies = True
                else:
                    opened[number] = self._inbound.unseal(record, MAILBOX, route)
            except Untimely:
                left.add(number)
                state.postponed.add(Record.decode(data).aid)
                self._on_untimely()
            except Malformed as error:
                logger.debug("A parcel for %s is dropped: %s", self._agent_context.aid, error)
        results = await self._inbound.commit(list(opened.values()), state.postponed) if opened else []
        taken = []
        for number, receipts in zip(opened, results, strict=True):
            if is_finished(receipts):
                taken.append(digests[number])
            else:
                left.add(number)
        had_new = self._sign_release(taken)
        return tuple(number for number in page.parcels if number not in left), had_new

    def _sign_release(self, digests: list[bytes]) -> bool:
        """Sign a release for those of these parcels that have none yet, and return whether there were any.

        Only parcels that were taken get one: a mailbox could spoil a good one, to have it dropped by all.
        """
        new = [digest for digest in digests if not self._is_released.get(digest)]
        if not new:
            return False
        for digest in new:
            self._is_released.put(digest, True)
        self._last_serial += 1
        release = handover.sign_release(
            self._agent_context.signer, new, self._agent_context.clock.read().wall
        )
        self._releases.append(_SignedRelease(self._last_serial, anyio.current_time(), release))
        return True


class _ExpiringLock:
    """A fair lock that its owner loses after `TURN_MAX_S`, so that a very slow mailbox holds up no other."""

    def __init__(self) -> None:
        self._queue: list[object] = []  # the first has the lock
        self._ends_at = math.inf
        self._changed = Notifier()

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        ticket = object()
        self._queue.append(ticket)
        try:
            while ticket in self._queue[1:]:  # after a blocked loop, its turn may have come and gone
                if anyio.current_time() >= self._ends_at:
                    self._remove(self._queue[0])
                else:
                    with anyio.CancelScope(deadline=self._ends_at):
                        await self._changed.wait()
            self._ends_at = anyio.current_time() + TURN_MAX_S
            yield
        finally:
            self._remove(ticket)

    def _remove(self, ticket: object) -> None:
        if ticket in self._queue:
            if self._queue[0] is ticket:
                self._ends_at = anyio.current_time() + TURN_MAX_S
            self._queue.remove(ticket)
            self._changed.notify()
