"""Fetching the inbox copies that an agent's earlier runs have left, and restoring them in order."""

import logging
from contextlib import suppress
from functools import partial

import anyio
import anyio.lowlevel

from a2al._net.rpc import FAILURES
from a2al._runtime.context import AgentContext
from a2al._runtime.messages.copy_client import PAGES_MAX, MailboxCursor
from a2al._runtime.messages.copying import InboxCopier
from a2al._runtime.messages.inbound import InboundHandlers
from a2al.core.bounded import LruCache
from a2al.core.dht.messages import NodeContact
from a2al.core.errors import Malformed
from a2al.core.messages.copy_holders import LISTED_MAX
from a2al.core.messages.inbox_copies import FetchedCopy, SealedToOtherKey
from a2al.core.messages.notes import Untimely

LISTING_MAX_S = 10.0  # for every holder to say which copies it has
SILENCE_MAX_S = 30.0  # in which a holder that is being read sends none of them
RESTORED_AT_ONCE = 128
UNTIMELY_DELAY_S = 600.0  # before copies that our clock refused are fetched again

logger = logging.getLogger("a2al.messages")


class InboxRestorer:
    """Restores the copies that one agent's holders have and that this run has not made. Run `keep_restoring`.

    Holders have the copies in no dependable order, so all are fetched before any is restored.
    """

    def __init__(self, agent_context: AgentContext, copier: InboxCopier, inbound: InboundHandlers) -> None:
        self._agent_context = agent_context
        self._copier = copier
        self._scheduler = copier.scheduler
        self._inbound = inbound
        self._fetched: dict[bytes, FetchedCopy] = {}  # by digest
        self._is_unreadable: LruCache[bytes, bool] = LruCache(LISTED_MAX)
        self._has_warned = False
        self._has_news = False
        agent_context.on_switch.append(self._handle_switch)

    async def keep_restoring(self) -> None:
        """Search for holders whenever the scheduler wants it, and restore what they are found to have."""
        while True:
            await self._copier.search_timer.wait()
            self._has_news = False
            await self._copier.search()
            with anyio.move_on_after(LISTING_MAX_S):
                await self._copier.until(lambda: not self._scheduler.holders.is_listing)
            for holder, digests in self._scheduler.holders.listed().items():
                await self._fetch(holder, {digest for digest in digests if self._is_wanted(digest)})
            await self._restore()
            self._copier.is_restoring = self._has_news
            self._copier.drain()

    def handle_copy(self, data: bytes, digest: bytes) -> None:
        """Take a copy that the poller has come across, or raise `Malformed` if it is not genuine."""
        if self._scheduler.holders.is_released(digest):
            self._copier.search_timer.wake()  # which finds its holder, and so has it released there too
        elif self._is_wanted(digest) and self._open(data, digest):
            if not self._copier.is_restoring:  # or else the search that is under way will do
                self._has_news = True
                self._copier.is_restoring = True
            self._copier.search_timer.wake()

    def _is_wanted(self, digest: bytes) -> bool:
        return not (
            digest in self._fetched or self._scheduler.knows(digest) or self._is_unreadable.get(digest)
        )

    async def _fetch(self, holder: NodeContact, wanted: set[bytes]) -> None:
        """Read a mailbox until these copies have come. The poller deals with the parcels between them."""
        cursor = MailboxCursor()
        try:
            with anyio.move_on_after(SILENCE_MAX_S) as silence:
                for _ in range(PAGES_MAX):
                    if not wanted or not (page := await self._copier.client.read_page(holder, cursor)):
                        return
                    for digest, (_, data) in page.items():
                        if digest in wanted:
                            wanted.remove(digest)
                            await anyio.lowlevel.checkpoint()
                            with suppress(Malformed):
                                if self._open(data, digest):
                                    silence.deadline = anyio.current_time() + SILENCE_MAX_S
        except FAILURES as error:
            logger.info("The inbox copies at %s could not be read: %r", holder.aid, error)

    def _open(self, data: bytes, digest: bytes) -> bool:
        """Keep a copy to be restored, and return whether it could be opened. If not, it stays where it is."""
        try:
            self._fetched[digest] = self._inbound.unseal_copy(data)
        except Untimely:
            self._copier.search_timer.wake_by(anyio.current_time() + UNTIMELY_DELAY_S)
        except SealedToOtherKey:
            self._is_unreadable.put(digest, True)
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "An earlier run of %r left unfinished messages that only its key can open. To get them, "
                    "pass that identity to `node.agent`, and then this one.",
                    self._agent_context.name,
                )
        return digest in self._fetched

    async def _restore(self) -> None:
        while self._fetched:
            fetched = sorted(self._fetched.values(), key=_restoring_order)
            some = fetched[:RESTORED_AT_ONCE]
            try:
                await self._inbound.restore([one.copy for one in some], partial(self._handle_restored, some))
            except FAILURES as error:
                logger.warning(
                    "Copies for %s are left with their holders: %s", self._agent_context.aid, error
                )
                return

    def _handle_restored(self, fetched: list[FetchedCopy], are_new: list[bool]) -> None:
        now = self._agent_context.environment.now()
        self._copier.has_had_messages = True
        for one, is_new in zip(fetched, are_new, strict=True):
            self._scheduler.handle_restored(one, now, is_new=is_new)
            del self._fetched[one.parcel.tag]

    def _handle_switch(self) -> None:
        """Copies that could not be opened may have been made under the key that the agent has now."""
        if self._has_warned:
            self._is_unreadable = LruCache(LISTED_MAX)
            self._copier.search_timer.wake()


def _restoring_order(fetched: FetchedCopy) -> tuple[int, ...]:
    """Any copy of a message but the first is a repeat, so one that says that it is done goes first.

    Next is the one with the highest counts, since a crash may have kept the one before from being released.
    """
    copy = fetched.copy
    return not copy.done_until, copy.order, -copy.failures, -copy.suspicion
