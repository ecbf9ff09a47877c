"""Fetching what waits for one agent with holders: notes in the DHT, and parcels in mailboxes."""

import logging
import math
from collections.abc import Iterable
from contextlib import suppress

import anyio
import anyio.lowlevel
from attrs import Factory, define

from a2al._background import Alarm
from a2al._features.messages.doors import Doors
from a2al._features.messages.intake import DHT, MAILBOX, Arrival
from a2al._features.messages.journal import Change, Journal
from a2al._net.dht import DhtDriver
from a2al._net.exchange import FAILURES, request
from a2al._net.pool import Pool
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
PAGES_MAX = 512  # from one mailbox in one visit
VISITS_MAX = 32  # at once
REREAD_PAUSE_S = 10.0  # after room is made in a full inbox, before what did not fit is fetched again

logger = logging.getLogger("a2al.messages")


@define
class _Bookmark:
    """How far a mailbox has been read, and whose parcels were left there for want of room."""

    after: int = 0
    put_off: set[AID] = Factory(set)


class Collector:
    """Run both of `keep_listening` and `keep_polling`. `node` is our own, which keeps a mailbox too."""

    def __init__(self, journal: Journal, doors: Doors, dht: DhtDriver, pool: Pool, node: AID) -> None:
        self._resident = journal.resident
        self._key = node_id(journal.resident.aid)
        self._doors = doors
        self._dht = dht
        self._pool = pool
        self._node = node
        self._heard: dict[bytes, Record] = {}
        self._seen: Recent[bytes, bool] = Recent(SEEN_MAX)
        self._has_heard, self._wants_poll = Alarm(), Alarm()
        self._visits: dict[AID, bool] = {}  # whether each should be made again
        self._bookmarks: dict[AID, _Bookmark] = {}
        self._reread_at = math.inf
        journal.listeners.append(self._handle_change)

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
                for holder, address in (await self._poll()).items():
                    if holder in self._visits:
                        self._visits[holder] = True
                    elif len(self._visits) < VISITS_MAX:
                        self._visits[holder] = False
                        group.start_soon(self._visit, holder, address)
                await anyio.sleep(POLL_REST_S)
                self._wants_poll.ring_by(min(anyio.current_time() + pause_s, self._reread_at))
                pause_s = min(4 * pause_s, POLL_PAUSES_S[1])
                await self._wants_poll.wait()

    async def _poll(self) -> dict[AID, Address | None]:
        """Take the notes in the DHT, and return the mailboxes that have parcels."""
        if anyio.current_time() >= self._reread_at:
            self._bookmarks, self._reread_at = {}, math.inf
        async with self._dht.polls:
            found = await self._dht.survey(self._key, RecordType.NOTE)
        await self._take_notes(sighting.verified.record for sighting in found.sightings)
        ours = {self._node: None} if self._key in self._dht.machine.responder.parcel_keys else {}
        holders = {one.contact.aid: one.contact.address for one in found.answerers if one.has_parcels} | ours
        self._bookmarks = {holder: self._bookmarks.get(holder) or _Bookmark() for holder in holders}
        return holders

    def _handle_change(self, change: Change) -> None:
        if change.made_room and any(bookmark.put_off for bookmark in self._bookmarks.values()):
            self._reread_at = min(self._reread_at, anyio.current_time() + REREAD_PAUSE_S)
            self._wants_poll.ring_by(self._reread_at)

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

    async def _visit(self, holder: AID, address: Address | None) -> None:
        await self._drain(holder, address, self._bookmarks[holder])
        if self._visits.pop(holder):
            self._wants_poll.ring()

    async def _drain(self, holder: AID, address: Address | None, bookmark: _Bookmark) -> None:
        """A parcel is released only after our commit, and stays if there is no room for it."""
        collect = mailbox.Collect(after=bookmark.after if bookmark.put_off else 0)
        try:
            for _ in range(PAGES_MAX):
                parties = self._pool, self._resident.aid, holder
                fields = await request(
                    *parties, mailbox.MAGIC, collect.fields(), mailbox.FRAME_BYTES_MAX, address
                )
                bookmark.after = collect.after
                if not (page := dict(mailbox.read_page(fields))):
                    return
                opened = {
                    number: one for number, data in page.items() if (one := await self._open_parcel(data))
                }
                results = await self._doors.admit(list(opened.values()), bookmark.put_off)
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
