"""Fetching what waits for one agent with holders: notes in the DHT, and parcels in mailboxes."""

import logging
from collections.abc import Iterable
from contextlib import suppress

import anyio
import anyio.lowlevel

from a2al._features.messages.doors import Doors
from a2al._features.messages.intake import DHT, MAILBOX, Arrival
from a2al._features.resident import Resident
from a2al._net.dht import DhtDriver
from a2al._net.exchange import FAILURES, request
from a2al._net.pool import Pool
from a2al._tasks import Alarm
from a2al.core.addresses import Address
from a2al.core.bounded import Recent
from a2al.core.dht.outputs import Heard, News
from a2al.core.dht.records import Record, RecordType
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages import mailbox
from a2al.core.messages.letters import Receipt, Verdict

POLL_PAUSES_S = (5.0, 600.0)  # the first and the longest; each is four times the last
POLL_REST_S = 0.5  # however often holders say that there is something
HEARD_MAX = 256  # notes waiting to be opened; the next poll finds any others
SEEN_MAX = 4096
PAGES_MAX = 512  # from one mailbox in one poll

logger = logging.getLogger("a2al.messages")


class Collector:
    """Run both of `keep_listening` and `keep_polling`. `node` is our own, which keeps a mailbox too."""

    def __init__(self, resident: Resident, doors: Doors, dht: DhtDriver, pool: Pool, node: AID) -> None:
        self._resident = resident
        self._key = node_id(resident.aid)
        self._doors = doors
        self._dht = dht
        self._pool = pool
        self._node = node
        self._heard: dict[bytes, Record] = {}
        self._seen: Recent[bytes, bool] = Recent(SEEN_MAX)
        self._has_heard, self._wants_poll = Alarm(), Alarm()

    async def keep_listening(self) -> None:
        with self._dht.watching(self._key, self._hear):
            while True:
                await self._has_heard.wait()
                heard, self._heard = self._heard, {}
                await self._take_notes(heard.values())

    async def keep_polling(self) -> None:
        pause_s = POLL_PAUSES_S[0]
        while True:
            found = await self._dht.survey(self._key, RecordType.NOTE)
            await self._take_notes(sighting.verified.record for sighting in found.sightings)
            async with anyio.create_task_group() as group:
                if self._key in self._dht.machine.responder.parcel_keys:
                    group.start_soon(self._drain, self._node, None)
                for holder in [answerer.contact for answerer in found.answerers if answerer.has_parcels]:
                    group.start_soon(self._drain, holder.aid, holder.address)
            await anyio.sleep(POLL_REST_S)
            self._wants_poll.ring_by(anyio.current_time() + pause_s)
            pause_s = min(4 * pause_s, POLL_PAUSES_S[1])
            await self._wants_poll.wait()

    def _hear(self, news: News) -> None:
        if not isinstance(news, Heard):
            self._wants_poll.ring()
        elif (record := news.verified.record).type == RecordType.NOTE and not self._seen.get(
            record.signature
        ):
            if len(self._heard) < HEARD_MAX:
                self._heard[record.signature] = record
            self._has_heard.ring()

    async def _take_notes(self, records: Iterable[Record]) -> None:
        opened: dict[bytes, Arrival] = {}
        for record in sorted(records, key=lambda record: record.seq):
            if not self._seen.get(record.signature):
                if arrival := await self._unseal(record, DHT):
                    opened[record.signature] = arrival
                else:
                    self._seen.put(record.signature, True)
        try:
            results = await self._doors.admit(list(opened.values()), set()) if opened else []
        except FAILURES as error:
            logger.warning("Notes for %s are left with their holders: %s", self._resident.aid, error)
            return
        for signature, receipts in zip(opened, results, strict=True):
            self._seen.put(signature, _is_finished(receipts))

    async def _drain(self, holder: AID, address: Address | None) -> None:
        """A parcel is released only after our commit, and stays if there is no room for it."""
        collect, put_off = mailbox.Collect(), set[AID]()
        try:
            for _ in range(PAGES_MAX):
                parties = self._pool, self._resident.aid, holder
                fields = await request(
                    *parties, mailbox.MAGIC, collect.fields(), mailbox.FRAME_BYTES_MAX, address
                )
                if not (page := dict(mailbox.read_page(fields))):
                    return
                opened = {
                    number: one for number, data in page.items() if (one := await self._open_parcel(data))
                }
                results = await self._doors.admit(list(opened.values()), put_off)
                kept = {
                    number for number, result in zip(opened, results, strict=True) if not _is_finished(result)
                }
                collect = mailbox.Collect(tuple(number for number in page if number not in kept), max(page))
        except FAILURES as error:
            logger.info("The mailbox at %s could not be read: %r", holder, error)

    async def _open_parcel(self, data: bytes) -> Arrival | None:
        with suppress(Malformed):
            return await self._unseal(Record.decode(data), MAILBOX)
        return None

    async def _unseal(self, record: Record, source: str) -> Arrival | None:
        await anyio.lowlevel.checkpoint()  # a wallet's proof takes milliseconds
        try:
            return self._doors.unseal(record, source)
        except Malformed as error:
            logger.debug("A note from %s is dropped: %s", record.aid, error)
            return None


def _is_finished(receipts: list[Receipt] | None) -> bool:
    return receipts is not None and all(receipt.verdict is not Verdict.LATER for receipt in receipts)
