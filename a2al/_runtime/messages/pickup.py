"""Fetching one agent's parcels from the mailboxes that have some, without fetching any of them twice."""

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
from a2al._runtime.messages.inbound import InboundHandlers, is_finished
from a2al._runtime.messages.sending import DeliveryManager
from a2al._runtime.messages.tx_receive import MAILBOX, Arrival
from a2al.core.addresses import Address, origin
from a2al.core.bounded import LruCache
from a2al.core.dht.records import Record
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages import copies, mailbox, routes
from a2al.core.messages.batch_size import BYTES_MIN, BatchSize
from a2al.core.messages.mailbox import Collect, Page, Release
from a2al.core.messages.notes import Untimely

PAGES_MAX = 2048  # from one mailbox in one visit
TURN_MAX_S = 30.0
RELEASES_KEPT = 256
RELEASES_KEPT_S = 600.0  # for a mailbox that is found later

logger = logging.getLogger("a2al.messages")


@frozen
class Source:
    """A mailbox with parcels. Only one that `takes_releases` can be told of what others have handed over."""

    aid: AID
    address: Address | None
    takes_releases: bool


@define
class Bookmark:
    """How far a mailbox has been read, whose parcels were left there, and the last release that it got."""

    after: int = 0
    put_off: set[AID] = Factory(set)
    told: int = 0


@frozen
class _Signed:
    """A release that we have signed, kept for the mailboxes that have not had it yet."""

    serial: int
    at: float
    release: Release


class Pickup:
    """The reader of one agent's mailboxes.

    The mailboxes have the same parcels, so they take turns to send a page, and each is first told what
    the others have sent. `on_untimely` is called when a parcel is left because our clock may be wrong.
    """

    def __init__(
        self,
        agent_context: AgentContext,
        doors: InboundHandlers,
        delivery_manager: DeliveryManager,
        pool: Pool,
        on_untimely: Callable[[], None],
    ) -> None:
        self._agent_context = agent_context
        self._doors = doors
        self._delivery_manager = delivery_manager
        self._pool = pool
        self._on_untimely = on_untimely
        self._turns = _Turns()
        self._signed: deque[_Signed] = deque(maxlen=RELEASES_KEPT)
        self._serial = 0
        self._released: LruCache[bytes, bool] = LruCache(2 * mailbox.PAGE_PARCELS_MAX)

    async def drain(self, source: Source, bookmark: Bookmark) -> None:
        """A parcel is released only after our commit, and stays if it cannot be taken yet."""
        try:
            with ExitStack() as paging:
                await self._read_pages(source, bookmark, paging)
        except FAILURES as error:
            logger.info("The mailbox at %s could not be read: %r", source.aid, error)

    async def _read_pages(self, source: Source, bookmark: Bookmark, paging: ExitStack) -> None:
        size = BatchSize(BYTES_MIN, mailbox.PAGE_BYTES_MAX)
        collect = Collect(after=bookmark.after if bookmark.put_off else 0, bytes_max=size.bytes)
        # The first page is so small that it need not wait, which keeps a mailbox that dawdles from the turns.
        waits_its_turn = not source.takes_releases
        has_wasted_a_turn = False
        for count in range(PAGES_MAX):
            async with self._turns.take() if waits_its_turn else nullcontext():
                began = anyio.current_time()
                page = await self._ask(source, bookmark, collect)
                size.handle_done(sum(map(len, page.parcels.values())), anyio.current_time() - began)
                bookmark.after = collect.after
                if not page.parcels and not page.next_bytes:
                    return
                if count == 0 and page.next_bytes:
                    paging.enter_context(self._delivery_manager.holding_receipts())
                finished, had_news = await self._take(page, source, bookmark)
            after = max(page.parcels, default=collect.after)
            collect = Collect(finished, after, max(size.bytes, page.next_bytes))
            if source.takes_releases:
                has_wasted_a_turn |= waits_its_turn and not had_news
                waits_its_turn = bool(page.next_bytes) and not has_wasted_a_turn

    async def _ask(self, source: Source, bookmark: Bookmark, collect: Collect) -> Page:
        """Send the releases that the mailbox has not had, the last of them along with the request."""
        while self._signed and self._signed[0].at < anyio.current_time() - RELEASES_KEPT_S:
            self._signed.popleft()
        untold = [one for one in self._signed if one.serial > bookmark.told and source.takes_releases]
        while True:
            some, untold = untold[: mailbox.RELEASES_MAX], untold[mailbox.RELEASES_MAX :]
            question = Collect(bytes_max=0) if untold else collect
            fields = evolve(question, releases=tuple(one.release for one in some)).fields()
            parties = self._pool, self._agent_context.aid, source.aid
            answer = await request(*parties, mailbox.MAGIC, fields, mailbox.FRAME_BYTES_MAX, source.address)
            bookmark.told = max([bookmark.told, *(one.serial for one in some)])
            if not untold:
                return Page.read(answer)

    async def _take(self, page: Page, source: Source, bookmark: Bookmark) -> tuple[tuple[int, ...], bool]:
        """Commit a page. Return the numbers of the parcels that may go, and whether any was new to us."""
        opened: dict[int, Arrival] = {}
        kept = set[int]()
        for number, data in page.parcels.items():
            await anyio.lowlevel.checkpoint()  # a wallet's proof takes milliseconds
            route = page.routes.get(number, (routes.UNTOLD_BY_MAILBOX,))
            if source.address:
                route = routes.extend(route, origin(source.address))
            try:
                opened[number] = self._doors.unseal(Record.decode(data), MAILBOX, route)
            except Untimely:
                kept.add(number)
                bookmark.put_off.add(Record.decode(data).aid)
                self._on_untimely()
            except Malformed as error:
                logger.debug("A parcel for %s is dropped: %s", self._agent_context.aid, error)
        results = await self._doors.admit(list(opened.values()), bookmark.put_off) if opened else []
        taken = []
        for (number, arrival), receipts in zip(opened.items(), results, strict=True):
            if is_finished(receipts):
                taken.append(copies.digest(arrival.sender.aid, page.parcels[number]))
            else:
                kept.add(number)
        return tuple(number for number in page.parcels if number not in kept), self._sign_release(taken)

    def _sign_release(self, digests: list[bytes]) -> bool:
        """Only for parcels that were taken: a mailbox could spoil a good one, to have it dropped by all."""
        if new := [digest for digest in digests if not self._released.get(digest)]:
            for digest in new:
                self._released.put(digest, True)
            self._serial += 1
            release = copies.sign_release(
                self._agent_context.signer, new, self._agent_context.clock.read().wall
            )
            self._signed.append(_Signed(self._serial, anyio.current_time(), release))
        return bool(new)


class _Turns:
    """A fair lock that its holder loses after a while, so that a mailbox that drips holds up no other."""

    def __init__(self) -> None:
        self._line: list[object] = []
        self._ends_at = math.inf
        self._moved = Notifier()

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        self._line.append(ticket := object())
        try:
            while ticket in self._line[1:]:  # after a blocked loop, its turn may have come and gone
                if anyio.current_time() >= self._ends_at:
                    self._leave(self._line[0])
                else:
                    with anyio.CancelScope(deadline=self._ends_at):
                        await self._moved.wait()
            self._ends_at = anyio.current_time() + TURN_MAX_S
            yield
        finally:
            self._leave(ticket)

    def _leave(self, ticket: object) -> None:
        if ticket in self._line:
            if self._line[0] is ticket:
                self._ends_at = anyio.current_time() + TURN_MAX_S
            self._line.remove(ticket)
            self._moved.notify()
