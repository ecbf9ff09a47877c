"""Reading one agent's parcels from a mailbox, and releasing those that it has taken."""

import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, nullcontext

import anyio
import anyio.lowlevel
from attrs import Factory, define, evolve, frozen

from a2al._base.concurrency import Notifier
from a2al._net.pool import Pool
from a2al._net.rpc import FAILURES, request
from a2al._runtime.context import AgentContext
from a2al._runtime.messages.inbound import InboundHandlers
from a2al._runtime.messages.receiving import MAILBOX, Arrival, is_finished
from a2al._runtime.messages.restoring import InboxRestorer
from a2al._runtime.messages.sending import DeliveryManager
from a2al.core.addresses import Address, origin
from a2al.core.bounded import LruCache
from a2al.core.dht.records import Record
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages import handover, inbox_copies, mailbox, routes
from a2al.core.messages.delivery import BATCH_BYTES_MIN, BatchSize
from a2al.core.messages.letters import LetterVerdict
from a2al.core.messages.mailbox import CollectRequest, ParcelPage, Release
from a2al.core.messages.notes import Untimely

PAGES_MAX = 2048  # from one mailbox in one visit
REFERRALS_MAX = 16_384  # remembered for one mailbox, which is all that its quota holds
TURN_MAX_S = 30.0
READ_AHEAD_PAGES = 4
READ_AHEAD_S = 2.0
RELEASES_KEPT = 256
RELEASES_KEPT_S = 600.0  # for a mailbox that is found later

logger = logging.getLogger("a2al.messages")


@frozen
class Holder:
    """A node whose mailbox has parcels for the agent. Our own node has no `address`.

    Only one that `takes_releases` can be told of what the others have handed over.
    """

    aid: AID
    address: Address | None
    takes_releases: bool


@frozen
class FoundReferral:
    """A parcel that says that a sender's letters wait at its own mailboxes. It stays until they are read."""

    sender: AID
    mailboxes: tuple[Address, ...]
    digest: bytes


@define
class ReadState:
    """How far one mailbox has been read, whose parcels were left there, and the last release that it got.

    If it `has_copies` of the agent's inbox, or entries that the agent cannot keep, those are left there too.
    So are `referrals`, by their numbers.
    """

    after: int = 0
    postponed: set[AID] = Factory(set)
    last_release: int = 0
    has_copies: bool = False
    lingering: set[AID] = Factory(set)  # the senders of such entries
    referrals: dict[int, FoundReferral] = Factory(dict)


@frozen
class _SignedRelease:
    """A release that we have signed, kept for the mailboxes that have not had it yet."""

    serial: int
    signed_at: float
    release: Release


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

    async def read(self, holder: Holder, state: ReadState) -> bool:
        """Read one mailbox, and return whether that got to its end.

        A parcel is released only after our commit, so one that must wait stays.
        """
        try:
            with ExitStack() as visit:
                return await self._read_pages(holder, state, visit)
        except FAILURES as error:
            logger.info("The mailbox at %s could not be read: %r", holder.aid, error)
            return False

    async def release_referrals(self, holder: Holder, state: ReadState, numbers: list[int]) -> None:
        """Have a mailbox drop the referrals that have been followed."""
        try:
            for start in range(0, len(numbers), mailbox.PAGE_PARCELS_MAX):
                some = [
                    one for one in numbers[start : start + mailbox.PAGE_PARCELS_MAX] if one in state.referrals
                ]
                self._sign_release([state.referrals[number].digest for number in some])
                await self._request(holder, state, CollectRequest(release=tuple(some), bytes_max=0))
                for number in some:
                    state.referrals.pop(number, None)
        except FAILURES as error:
            logger.info("The mailbox at %s did not release some referrals: %r", holder.aid, error)

    async def _read_pages(self, holder: Holder, state: ReadState, visit: ExitStack) -> bool:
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
                if not holder.takes_releases:
                    page = await self._read_ahead(holder, state, page, began + READ_AHEAD_S)
                if not page.parcels and not page.next_bytes:
                    return True
                if index == 0 and page.next_bytes:
                    visit.enter_context(self._delivery_manager.holding_receipts())
                finished, had_new = await self._take_page(page, holder, state)
            while len(finished) > mailbox.PAGE_PARCELS_MAX:
                some, finished = finished[: mailbox.PAGE_PARCELS_MAX], finished[mailbox.PAGE_PARCELS_MAX :]
                await self._request(holder, state, CollectRequest(release=some, after=mailbox.NUMBER_MAX))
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
        return False

    async def _read_ahead(
        self, holder: Holder, state: ReadState, page: ParcelPage, until: float
    ) -> ParcelPage:
        """Add the next pages to one, so that a `CANCEL` among them is taken together with its message.

        It is for a mailbox of release 0.1.0, from which a sender cannot withdraw the message itself.
        That sends whole pages, and does not say whether there is another.
        """
        last = page
        for _ in range(READ_AHEAD_PAGES):
            if not last.may_be_full or anyio.current_time() >= until:
                break
            last = await self._request(holder, state, CollectRequest(after=max(last.parcels)))
            page = ParcelPage(page.parcels | last.parcels, last.next_bytes, {**page.routes, **last.routes})
        return page

    async def _request(self, holder: Holder, state: ReadState, collect: CollectRequest) -> ParcelPage:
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
        self, page: ParcelPage, holder: Holder, state: ReadState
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
                    continue
                arrival = self._inbound.unseal(record, MAILBOX, route)
                if not arrival.batch.mailboxes:
                    opened[number] = arrival
                    continue
                left.add(number)
                if len(state.referrals) < REFERRALS_MAX:
                    state.referrals[number] = FoundReferral(
                        record.aid, arrival.batch.mailboxes, digests[number]
                    )
            except Untimely:
                left.add(number)
                state.postponed.add(Record.decode(data).aid)
                self._on_untimely()
            except Malformed as error:
                logger.debug("A parcel for %s is dropped: %s", self._agent_context.aid, error)
        results = await self._inbound.commit(list(opened.values()), state.postponed) if opened else []
        taken = []
        for number, receipts in zip(opened, results, strict=True):
            if any(receipt.verdict is LetterVerdict.NOT_KEPT for receipt in receipts or ()):
                left.add(number)  # for the agent's next run
                state.has_copies = True
                state.lingering.add(opened[number].sender.aid)
            elif is_finished(receipts):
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
        wall = self._agent_context.clock.read().wall
        for release in handover.sign_releases(self._agent_context.signer, new, wall):
            self._last_serial += 1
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
