"""Keeping the parcels that this node holds at the best mailboxes for them, as nodes come and go.

Their sender may have left for good, so holders copy them to each other: when one vanishes, when a better
one joins, and when this node closes.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice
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
from a2al._runtime.mailbox import parcels_sql, releases_sql
from a2al._runtime.mailbox.parcels_sql import Entry
from a2al._runtime.mailbox.server import MailboxServer, to_release
from a2al.core.addresses import Address, origin
from a2al.core.dht.messages import Contact
from a2al.core.dht.outputs import MAILBOX_COPIES
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages import copies, mailbox
from a2al.core.messages.batch_size import BatchSize
from a2al.core.messages.letters import LIFETIME_S
from a2al.core.messages.mailbox import Copy, Lacking, Offer, Parcel
from a2al.core.messages.replicas import Replicas

FIRST_LOOK_S = 5.0  # after the start, for the routing table to fill
SOON_S = 0.5
LOOK_PAUSES_S = (10.0, 30.0)  # spread, so that holders do not all send a newcomer the same parcels
RECIPIENTS_AT_ONCE = 4
RECIPIENTS_AT_ONCE_LEAVING = 32
FIRST_PAGE_BYTES = 16 * 1024
PAGES_MAX = 1024  # to one mailbox for one recipient, before it counts as having failed
LEAVING_S = 20.0
LEAVING_MAX_S = 600.0

logger = logging.getLogger("a2al.messages")


@define
class _Transfer:
    """Bringing one other mailbox up to date: what it lacks, and the last parcel that it was offered."""

    contact: Contact
    replicas: Replicas
    revision: int
    offered_through: int
    lacking: list[Entry] = Factory(list)
    has_failed: bool = False


class MailHandover:
    """The copier of this node's held mail. Run `keep_copying` while it is open, and `leave` as it closes."""

    def __init__(
        self, mailbox: MailboxServer, node: AID, store: Store, dht: DhtDriver, pool: Pool, clock: Clock
    ) -> None:
        self._mailbox = mailbox
        self._node = node
        self._store = store
        self._dht = dht
        self._pool = pool
        self._clock = clock
        self._replicas: dict[AID, Replicas] = {}
        self._copying = anyio.CancelScope()
        self._avoids_slow = False
        self._wants_look = WakeTimer()
        dht.contact_listeners.append(self._handle_contacts)
        mailbox.listeners.append(self._handle_parcels)

    async def keep_copying(self, draw_pause: Callable[[float, float], float]) -> None:
        with self._copying:
            version, looked_at = None, anyio.current_time()
            self._wants_look.wake_by(looked_at + FIRST_LOOK_S)
            while True:
                await self._wants_look.wait()
                now = anyio.current_time()
                due = [aid for aid, replicas in self._replicas.items() if replicas.due_at(looked_at) <= now]
                if version != self._dht.machine.fellows.version:
                    version, due = self._dht.machine.fellows.version, list(self._mailbox.recipients)
                looked_at = now
                if due:
                    await self._copy_all(due, RECIPIENTS_AT_ONCE)
                self._forget_spent()
                self._wants_look.wake_by(anyio.current_time() + draw_pause(*LOOK_PAUSES_S))

    async def leave(self, quic: QuicDriver) -> None:
        """Hand on the mail and the records that this node holds, for as long as others are taking them."""
        machine = self._dht.machine
        has_records = machine.handover.has_news_for_others(self._clock.read().wall)
        if not machine.contacts or not (has_records or self._with_parcels()):
            return
        self._copying.cancel()
        self._avoids_slow = True
        async with until_silence(quic, self._dht, LEAVING_S, self._must_go_on):
            await self._dht.leave()
            await self._copy_before_leaving(self._with_parcels())
            if self._without_other_copy():  # on a full link, those that are slow to answer are there too
                await self._dht.roll_called()
                self._avoids_slow = False
                await self._copy_before_leaving(self._without_other_copy())
            await self._dht.handed_over()
        if count := len(self._without_other_copy()):
            # The last node of a network has nobody to hand on to, and nobody to serve.
            is_last = not any(map(machine.fellows.is_answering, machine.contacts))
            level = logging.INFO if self._mailbox.on_disk or is_last else logging.WARNING
            logger.log(level, "The node closed before it could hand on the mail of %d absent agents.", count)

    async def _copy_before_leaving(self, recipients: list[AID]) -> None:
        for recipient in recipients:
            self._replicas.setdefault(recipient, Replicas()).handle_leaving()
        await self._copy_all(recipients, RECIPIENTS_AT_ONCE_LEAVING)

    def _must_go_on(self, taken_s: float) -> bool:
        """A close waits long only for mail that may have no other copy. Each request still times out."""
        return taken_s < LEAVING_MAX_S and bool(self._without_other_copy())

    def _with_parcels(self) -> list[AID]:
        return [
            aid for aid in self._mailbox.recipients if node_id(aid) in self._dht.machine.responder.parcel_keys
        ]

    def _without_other_copy(self) -> list[AID]:
        machine = self._dht.machine
        may_have_it = machine.fellows.is_answering if self._avoids_slow else machine.fellows.is_contact
        return [
            aid
            for aid in self._with_parcels()
            if aid not in self._replicas or not any(map(may_have_it, self._replicas[aid].current))
        ]

    def _handle_contacts(self) -> None:
        if len(self._dht.machine.contacts) < MAILBOX_COPIES:  # with so few copies, do not wait
            self._wants_look.wake_by(anyio.current_time() + SOON_S)

    def _handle_parcels(self, recipient: AID, sender_at: Address | None) -> None:
        self._replicas.setdefault(recipient, Replicas()).handle_parcels(sender_at, anyio.current_time())

    def _forget_spent(self) -> None:
        self._replicas = {aid: one for aid, one in self._replicas.items() if aid in self._mailbox.recipients}
        others = (contact for replicas in self._replicas.values() for contact in replicas.others)
        self._dht.machine.fellows.handle_mail_holders(others)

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
        choose = partial(machine.fellows.mailboxes_for, node_id(recipient), avoid_slow=self._avoids_slow)
        while behind := replicas.behind(choose, machine.fellows.is_contact, anyio.current_time()):
            transfers = [
                _Transfer(one, replicas, replicas.revision, replicas.others[one].parcel) for one in behind
            ]
            for step in (self._offer, self._send):
                async with anyio.create_task_group() as group:
                    for transfer in transfers:
                        if not transfer.has_failed:
                            group.start_soon(self._attempt, partial(step, recipient), transfer)

    async def _attempt(self, step: Callable[[_Transfer], Awaitable[bool]], transfer: _Transfer) -> None:
        try:
            if await step(transfer):
                return
        except FAILURES as error:
            logger.info("The mailbox at %s took no copies: %r", transfer.contact.aid, error)
            with self._dht.act() as now:
                self._dht.machine.greet([transfer.contact], now)  # it may have left
        transfer.has_failed = True
        transfer.replicas.handle_failure(transfer.contact, anyio.current_time())

    async def _offer(self, recipient: AID, transfer: _Transfer) -> bool:
        """Learn what the other mailbox lacks, and exchange releases with it."""

        def read(db: Connection) -> tuple[list[Entry], list[releases_sql.Released]]:
            signed = (one for one in releases_sql.load(db, recipient, replica.release) if one.record)
            entries = parcels_sql.entries(db, recipient, transfer.offered_through, mailbox.OFFERED_MAX)
            return entries, list(islice(signed, mailbox.RELEASES_MAX))

        replica = transfer.replicas.others[transfer.contact]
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
                replica.release = signed[-1].number
        return False

    async def _send(self, recipient: AID, transfer: _Transfer) -> bool:
        """Return whether it took everything. A sender's parcels after a refused one would leave a gap."""
        size, refused = BatchSize(FIRST_PAGE_BYTES, mailbox.PAGE_BYTES_MAX), set[AID]()
        waiting = transfer.lacking
        while waiting := [entry for entry in waiting if entry.sender not in refused]:
            wall = None if self._clock.is_wrong else self._clock.read().wall
            read = partial(_read_page, waiting, size.bytes, wall)
            parcels_read, count = await self._store.run(read)
            page = tuple(
                [one for sender, one in parcels_read if await self._is_genuine(one, sender, recipient)]
            )
            if page:
                began = anyio.current_time()
                lacking = await self._ask(transfer.contact, Copy(recipient, page))
                size.handle_done(sum(len(parcel.data) for parcel in page), anyio.current_time() - began)
                refused |= {entry.sender for entry in waiting[:count] if entry.digest in lacking.digests}
            waiting = waiting[count:]
        if not refused:
            transfer.replicas.handle_caught_up(transfer.contact, transfer.revision, transfer.offered_through)
        return not refused

    async def _is_genuine(self, parcel: Parcel, sender: AID, recipient: AID) -> bool:
        """Deposits are not verified. One that every mailbox would refuse must not count against them."""
        await anyio.lowlevel.checkpoint()  # a wallet's proof takes milliseconds
        try:
            record = copies.read_copy(parcel.data, recipient)
            self._mailbox.verify_copy(record)
        except Malformed:
            return False
        return record.aid == sender

    async def _ask(self, contact: Contact, question: Offer | Copy) -> Lacking:
        parties = self._pool, self._node, contact.aid
        fields = await request(
            *parties, mailbox.MAGIC, question.fields(), mailbox.FRAME_BYTES_MAX, contact.address
        )
        return Lacking.read(fields)


def _read_page(
    entries: list[Entry], bytes_max: int, wall: float | None, db: Connection
) -> tuple[list[tuple[AID, Parcel]], int]:
    """The first parcels that are still held, with their senders, and how many entries that deals with.

    `wall` is None if our clock is wrong. If it is wrong unknown to us, the receiver goes by the signed TTL.
    """
    page: list[tuple[AID, Parcel]] = []
    frame_room = mailbox.PAGE_WITH_ROUTES_BYTES_MAX
    for count, entry in enumerate(entries):
        if not (row := parcels_sql.load(db, entry.number)):
            continue
        data, expires_at, route = row
        bytes_max -= len(data)
        frame_room -= mailbox.size_with_route(data, route)
        if count and (bytes_max < 0 or frame_room < 0 or len(page) == mailbox.PAGE_PARCELS_MAX):
            return page, count
        ttl_s = LIFETIME_S if wall is None else min(max(int(expires_at - wall), 0), LIFETIME_S)
        page.append((entry.sender, Parcel(entry.digest, ttl_s, data, route)))
    return page, len(entries)
