"""Keeping the parcels that this node holds at the best mailboxes for them, as nodes come and go.

Their sender may have left for good, so holders copy them to each other: when one vanishes, when a better
one joins, and when this node closes.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from sqlite3 import Connection

import anyio
import anyio.lowlevel
from attrs import Factory, define

from a2al._clock import Clock, ClockReading
from a2al._features.mailbox import Mailbox, to_release
from a2al._net.dht import DhtDriver
from a2al._net.exchange import FAILURES, request
from a2al._net.pool import Pool
from a2al._store import parcels, releases
from a2al._store.database import Store
from a2al._store.parcels import Entry
from a2al.core.addresses import Address, origin
from a2al.core.dht.messages import Contact
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages import copies, mailbox
from a2al.core.messages.batch_size import BatchSize
from a2al.core.messages.letters import LIFETIME_S
from a2al.core.messages.mailbox import Copy, Lacking, Offer, Parcel
from a2al.core.messages.replicas import Replica, Replicas

FIRST_LOOK_S = 5.0  # after the start, for the routing table to fill
LOOK_PAUSES_S = (10.0, 30.0)  # spread, so that holders do not all send a newcomer the same parcels
RECIPIENTS_AT_ONCE = 4
RECIPIENTS_AT_ONCE_LEAVING = 32
FIRST_PAGE_BYTES = 16 * 1024
PAGES_MAX = 1024  # to one mailbox for one recipient, before it counts as having failed
LEAVING_SILENCE_S = 2.0
LEAVING_MAX_S = 20.0

logger = logging.getLogger("a2al.messages")


@define
class _Transfer:
    """Bringing one other mailbox up to date: what it lacks, and the last parcel that it was offered."""

    contact: Contact
    replica: Replica
    offered_through: int
    lacking: list[Entry] = Factory(list)


class MailHandover:
    """Run `keep_copying` while the node is open, and `leave` as it closes."""

    def __init__(
        self, mailbox: Mailbox, node: AID, store: Store, dht: DhtDriver, pool: Pool, clock: Clock
    ) -> None:
        self._mailbox = mailbox
        self._node = node
        self._store = store
        self._dht = dht
        self._pool = pool
        self._clock = clock
        self._replicas: dict[AID, Replicas] = {}
        self._copying = anyio.CancelScope()
        self._on_progress: Callable[[], None] = lambda: None
        mailbox.listeners.append(self._handle_parcels)

    async def keep_copying(self, draw_pause: Callable[[float, float], float]) -> None:
        with self._copying:
            await anyio.sleep(FIRST_LOOK_S)
            version, looked_at = None, anyio.current_time()
            while True:
                now = anyio.current_time()
                due = [aid for aid, replicas in self._replicas.items() if replicas.due_at(looked_at) <= now]
                if version != self._dht.machine.contacts_version:
                    version, due = self._dht.machine.contacts_version, list(self._mailbox.recipients)
                looked_at = now
                if due:
                    await self._copy_all(due, RECIPIENTS_AT_ONCE)
                self._forget_spent()
                await anyio.sleep(draw_pause(*LOOK_PAUSES_S))

    async def leave(self) -> None:
        """Hand on the mail and the records that this node holds, for as long as others are taking them."""
        machine, ends_at = self._dht.machine, anyio.current_time() + LEAVING_MAX_S
        keys = machine.responder.parcel_keys
        if not machine.contacts or not (
            keys or machine.handover.has_news_for_others(self._clock.read().wall)
        ):
            return

        def extend() -> None:
            scope.deadline = min(anyio.current_time() + LEAVING_SILENCE_S, ends_at)

        self._copying.cancel()
        with anyio.CancelScope() as scope:
            self._on_progress = extend
            extend()
            await self._dht.leave()
            extend()
            waiting = [aid for aid in self._mailbox.recipients if node_id(aid) in keys]
            await self._copy_all(waiting, RECIPIENTS_AT_ONCE_LEAVING)
            await self._dht.handed_over()

    def _handle_parcels(self, recipient: AID, sender_at: Address | None) -> None:
        self._replicas.setdefault(recipient, Replicas()).handle_parcels(sender_at, anyio.current_time())

    def _forget_spent(self) -> None:
        self._replicas = {aid: one for aid, one in self._replicas.items() if aid in self._mailbox.recipients}
        self._dht.machine.mail_holders = {c for replicas in self._replicas.values() for c in replicas.others}

    async def _copy_all(self, recipients: Sequence[AID], at_once: int) -> None:
        async def work() -> None:
            for recipient in waiting:
                await anyio.lowlevel.checkpoint()
                await self._copy(recipient)

        waiting = iter(recipients)
        async with anyio.create_task_group() as group:
            for _ in range(min(at_once, len(recipients))):
                group.start_soon(work)

    async def _copy(self, recipient: AID) -> None:
        """All are asked before any is sent a parcel, since one of them may show that it has been taken."""
        machine, replicas = self._dht.machine, self._replicas.setdefault(recipient, Replicas())
        choose = partial(machine.mailboxes_for, node_id(recipient))
        while behind := replicas.behind(
            choose, machine.is_contact, anyio.current_time(), is_leaving=machine.handover.is_leaving
        ):
            revision = replicas.revision
            transfers = [_Transfer(one, replicas.others[one], replicas.others[one].parcel) for one in behind]
            for step in (self._offer, self._send):
                async with anyio.create_task_group() as group:
                    for transfer in transfers[:]:
                        group.start_soon(
                            self._attempt, partial(step, recipient), transfer, transfers, replicas
                        )
            for transfer in transfers:
                transfer.replica.parcel = transfer.offered_through
                replicas.handle_caught_up(transfer.contact, revision)

    async def _attempt(
        self,
        step: Callable[[_Transfer], Awaitable[bool]],
        transfer: _Transfer,
        transfers: list[_Transfer],
        replicas: Replicas,
    ) -> None:
        """Take the transfer out of the list unless its step succeeds."""
        try:
            if await step(transfer):
                return
        except FAILURES as error:
            logger.info("The mailbox at %s took no copies: %r", transfer.contact.aid, error)
            with self._dht.act() as now:
                self._dht.machine.greet([transfer.contact], now)  # it may have left
        transfers.remove(transfer)
        replicas.handle_failure(transfer.contact, anyio.current_time())

    async def _offer(self, recipient: AID, transfer: _Transfer) -> bool:
        """Learn what the other mailbox lacks, and exchange releases with it."""

        def read(db: Connection) -> tuple[list[Entry], list[releases.Released]]:
            signed = (one for one in releases.load(db, recipient, transfer.replica.release) if one.record)
            entries = parcels.entries(db, recipient, transfer.offered_through, mailbox.OFFERED_MAX)
            return entries, list(islice(signed, mailbox.RELEASES_MAX))

        for _ in range(PAGES_MAX):
            entries, signed = await self._store.run(read)
            if not entries and not signed:
                return True
            shown = tuple(to_release(one, self._clock.read()) for one in signed)
            lacking = await self._ask(
                transfer.contact, Offer(recipient, tuple(e.digest for e in entries), shown)
            )
            await self._mailbox.release(recipient, lacking.releases, origin(transfer.contact.address))
            wanted = set(lacking.digests)
            transfer.lacking += [entry for entry in entries if entry.digest in wanted]
            if entries:
                transfer.offered_through = entries[-1].number
            if signed:
                transfer.replica.release = signed[-1].number
        return False

    async def _send(self, recipient: AID, transfer: _Transfer) -> bool:
        """Return whether it took everything. A sender's parcels after a refused one would leave a gap."""
        size, refused = BatchSize(FIRST_PAGE_BYTES, mailbox.PAGE_BYTES_MAX), set[AID]()
        waiting = transfer.lacking
        while waiting := [entry for entry in waiting if entry.sender not in refused]:
            read = partial(_read_page, recipient, waiting, size.bytes, self._clock.read())
            page, count = await self._store.run(read)
            if page:
                began = anyio.current_time()
                lacking = await self._ask(transfer.contact, Copy(recipient, page))
                size.handle_done(sum(len(parcel.data) for parcel in page), anyio.current_time() - began)
                refused |= {entry.sender for entry in waiting[:count] if entry.digest in lacking.digests}
            waiting = waiting[count:]
        return not refused

    async def _ask(self, contact: Contact, question: Offer | Copy) -> Lacking:
        parties = self._pool, self._node, contact.aid
        fields = await request(
            *parties, mailbox.MAGIC, question.fields(), mailbox.FRAME_BYTES_MAX, contact.address
        )
        self._on_progress()
        return Lacking.read(fields)


def _read_page(
    recipient: AID, entries: list[Entry], bytes_max: int, reading: ClockReading, db: Connection
) -> tuple[tuple[Parcel, ...], int]:
    """The first parcels that are still held, and how many of the entries that deals with.

    One that its depositor did not sign is left out, since neither a holder nor its recipient would take it.
    """
    page: list[Parcel] = []
    for count, entry in enumerate(entries):
        if not (row := parcels.load(db, entry.number)):
            continue
        tag, data, expires_at = row
        bytes_max -= len(data)
        if count and (bytes_max < 0 or len(page) == mailbox.PAGE_PARCELS_MAX):
            return tuple(page), count
        with suppress(Malformed):
            ttl_s = int(reading.remaining_s(expires_at, LIFETIME_S))
            if copies.read_copy(data, recipient).aid == entry.sender and ttl_s > 0:
                page.append(Parcel(tag, ttl_s, data))
    return tuple(page), len(entries)
