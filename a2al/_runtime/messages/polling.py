"""Looking for what waits for one agent with holders: notes in the DHT, and parcels in mailboxes."""

import logging
import math
from collections.abc import Iterable

import anyio
import anyio.lowlevel

from a2al._base.concurrency import WakeTimer
from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._net.rpc import FAILURES
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.messages.inbound import InboundHandlers, is_finished
from a2al._runtime.messages.pickup import Bookmark, Pickup, Source
from a2al._runtime.messages.sending import DeliveryManager
from a2al._runtime.messages.tx_receive import DHT, Arrival
from a2al.core.bounded import LruCache
from a2al.core.dht.messages import Features
from a2al.core.dht.outputs import Joined, RecordPushed, SubscriptionEvent
from a2al.core.dht.records import Record, RecordType
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages.notes import Untimely
from a2al.core.messages.routes import UNTOLD_BY_DHT

POLL_PAUSES_S = (5.0, 600.0)  # the first and the longest; each is four times the last
POLL_REST_S = 0.5  # however often holders say that there is something
HEARD_MAX = 256  # notes waiting to be opened; the next poll finds any others
SEEN_MAX = 4096
VISITS_MAX = 32  # at once
REREAD_PAUSE_S = 10.0  # after room is made in a full inbox, before what did not fit is fetched again
UNTIMELY_PAUSE_S = 600.0  # before parcels that our clock refused are fetched again, unless it is set first

logger = logging.getLogger("a2al.messages")


class MailboxPoller:
    """Run both of `keep_listening` and `keep_polling`. `node` is our own, which keeps a mailbox too."""

    def __init__(
        self,
        agent_store: AgentStore,
        doors: InboundHandlers,
        delivery_manager: DeliveryManager,
        dht: DhtDriver,
        pool: Pool,
        node: AID,
    ) -> None:
        self._agent_context = agent_store.agent_context
        self._key = node_id(agent_store.agent_context.aid)
        self._doors = doors
        self._dht = dht
        self._pickup = Pickup(
            agent_store.agent_context,
            doors,
            delivery_manager,
            pool,
            lambda: self._reread_in(UNTIMELY_PAUSE_S),
        )
        self._node = node
        self._heard: dict[bytes, Record] = {}
        self._seen: LruCache[bytes, bool] = LruCache(SEEN_MAX)
        self._has_heard, self._wants_poll = WakeTimer(), WakeTimer()
        self._visits: dict[AID, bool] = {}  # whether each should be made again
        self._bookmarks: dict[AID, Bookmark] = {}
        self._reread_at = math.inf
        agent_store.listeners.append(self._handle_change)

    async def keep_listening(self) -> None:
        with self._dht.watching(self._key, self._hear):
            while True:
                await self._has_heard.wait()
                heard, self._heard = self._heard, {}
                await self._take_notes(heard.values())

    async def keep_polling(self) -> None:
        pause_s = POLL_PAUSES_S[0]
        async with anyio.create_task_group() as group:  # so that a slow mailbox holds up no other
            while True:
                for source in await self._poll():
                    if source.aid in self._visits:
                        self._visits[source.aid] = True
                    elif len(self._visits) < VISITS_MAX:
                        self._visits[source.aid] = False
                        group.start_soon(self._visit, source, self._bookmarks[source.aid])
                await anyio.sleep(POLL_REST_S)
                self._wants_poll.wake_by(min(anyio.current_time() + pause_s, self._reread_at))
                pause_s = min(4 * pause_s, POLL_PAUSES_S[1])
                await self._wants_poll.wait()

    async def _poll(self) -> list[Source]:
        """Take the notes in the DHT, and return the mailboxes that have parcels."""
        if anyio.current_time() >= self._reread_at:
            self._bookmarks, self._reread_at = {}, math.inf
        async with self._dht.polls:
            found = await self._dht.survey(self._key, RecordType.NOTE)
        await self._take_notes(sighting.verified.record for sighting in found.sightings)
        sources = [
            Source(one.contact.aid, one.contact.address, bool(one.features & Features.HANDOVER))
            for one in found.answerers
            if one.has_parcels
        ]
        if self._dht.machine.responder.has_parcels(self._key):
            sources.insert(0, Source(self._node, None, takes_releases=True))
        self._bookmarks = {source.aid: self._bookmarks.get(source.aid) or Bookmark() for source in sources}
        return sources

    def _handle_change(self, change: Transaction) -> None:
        if change.made_room and any(bookmark.put_off for bookmark in self._bookmarks.values()):
            self._reread_in(REREAD_PAUSE_S)

    def _reread_in(self, pause_s: float) -> None:
        self._reread_at = min(self._reread_at, anyio.current_time() + pause_s)
        self._wants_poll.wake_by(self._reread_at)

    def _hear(self, news: SubscriptionEvent) -> None:
        if isinstance(news, Joined) and self._reread_at < math.inf:  # the clock may have been set
            self._reread_in(0)
        if not isinstance(news, RecordPushed):
            self._wants_poll.wake()
        elif (record := news.verified.record).type == RecordType.NOTE and not self._seen.get(
            record.signature
        ):
            if len(self._heard) < HEARD_MAX:
                self._heard[record.signature] = record
            self._has_heard.wake()

    async def _take_notes(self, records: Iterable[Record]) -> None:
        opened: dict[bytes, Arrival] = {}
        for record in sorted(records, key=lambda record: record.seq):
            if self._seen.get(record.signature):
                continue
            await anyio.lowlevel.checkpoint()  # a wallet's proof takes milliseconds
            try:
                opened[record.signature] = self._doors.unseal(record, DHT, (UNTOLD_BY_DHT,))
            except Malformed as error:
                logger.debug("A note from %s is not taken: %s", record.aid, error)
                self._seen.put(record.signature, not isinstance(error, Untimely))
        try:
            results = await self._doors.admit(list(opened.values()), set()) if opened else []
        except FAILURES as error:
            logger.warning("Notes for %s are left with their holders: %s", self._agent_context.aid, error)
            return
        for signature, receipts in zip(opened, results, strict=True):
            self._seen.put(signature, is_finished(receipts))

    async def _visit(self, source: Source, bookmark: Bookmark) -> None:
        await self._pickup.drain(source, bookmark)
        if self._visits.pop(source.aid):
            self._wants_poll.wake()
