"""Leaving one peer's letters with other nodes: in our mailboxes where there are any, and else in the DHT."""

import logging
from collections.abc import Collection
from contextlib import suppress

import anyio
from attrs import frozen

from a2al._features.messages import queueing, standing
from a2al._features.messages.journal import Change, Journal
from a2al._net.dht import DhtDriver
from a2al._net.exchange import FAILURES, request
from a2al._net.pool import Pool
from a2al._store import outbox
from a2al.core.dht.messages import Contact
from a2al.core.dht.outputs import mailboxes
from a2al.core.dht.payloads import takes_letters
from a2al.core.dht.records import RecordType, Verified
from a2al.core.errors import InvalidIdentity
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.authority import Authority
from a2al.core.identity.proof import Grant
from a2al.core.messages import delivery, mailbox
from a2al.core.messages.delivery import Backlog, DeliveryStatus, Queued
from a2al.core.messages.letters import Kind, Receipt
from a2al.core.messages.notes import Sealer
from a2al.core.messages.packing import Packer

STRAGGLERS_S = 3.0  # for the other mailboxes, after one has taken everything

logger = logging.getLogger("a2al.messages")


@frozen
class Round:
    """How many letters a round dealt with, and whether holders now have everything."""

    letters: int = 0
    all_held: bool = False


@frozen
class _Held:
    ids: Collection[str]
    receipts: tuple[Receipt, ...] = ()


class Holders:
    """`endpoint` is the newest record of the peer that has been seen."""

    def __init__(self, peer: AID, journal: Journal, dht: DhtDriver, pool: Pool, authority: Authority) -> None:
        self.endpoint: Verified | None = None
        self._peer = peer
        self._key = node_id(peer)
        self._journal = journal
        self._dht = dht
        self._pool = pool
        self._authority = authority
        self._turn = 0
        self._posted_at: float | None = None

    async def make_round(self) -> Round:
        """Give the holders whatever they lack, and commit which letters they hold."""
        self._journal.resident.check_can_sign()
        if (recipient := await self._find_key()) is None:
            return Round()
        grant, is_ours = recipient
        answerers = (await self._dht.survey(self._key, RecordType.NOTE)).answerers
        backlog = await self._journal.run(lambda change: self._read_backlog(change, grant, is_ours=is_ours))
        sealer = Sealer(self._journal.resident.signer, grant, self._journal.system.wall())
        if not answerers or not (backlog.letters or backlog.receipts):
            return Round(len(backlog.letters), not (backlog.letters or backlog.receipts))
        if is_ours:
            held = await self._leave_for_ours(sealer, backlog, [one.contact for one in mailboxes(answerers)])
        else:
            held = await self._leave_for_a2ald(sealer, backlog)
        await self._journal.run(lambda change: self._record(change, backlog, held))
        everything = len(held.ids) + len(held.receipts) == len(backlog.letters) + len(backlog.receipts)
        return Round(len(backlog.letters), everything and backlog.is_whole)

    async def _find_key(self) -> tuple[Grant, bool] | None:
        """The peer's key, and whether it runs our node."""
        for sighting in (await self._dht.survey(self._key, RecordType.ENDPOINT)).sightings:
            self.endpoint = sighting.verified
            return sighting.verified.grant, takes_letters(sighting.verified.record.payload)
        known = await self._journal.run(lambda change: change.correspondent(self._peer))
        if known.grant and not known.introduction:  # a contact from an invite may be of another network
            with suppress(InvalidIdentity):
                self._authority.check_current(known.grant, self._journal.system.wall())
                return known.grant, known.takes_letters
        return None

    def _read_backlog(self, change: Change, grant: Grant, *, is_ours: bool) -> Backlog:
        standing.learn_key(change, grant, takes_letters=is_ours)
        count_max = mailbox.PAIR_BYTES_MAX // mailbox.CHARGE_MIN_BYTES
        backlog = outbox.backlog(change.db, change.agent, self._peer, count_max, mailbox.PAIR_BYTES_MAX)
        fit: list[Queued] = []
        for queued in backlog.letters:
            if queued.expires_at <= change.wall:
                standing.expire(change, [queued.letter.id])
            elif not is_ours and (reason := delivery.why_unfit_for_a2ald(queued.letter)):
                standing.give_up(change, [queued.letter.id], DeliveryStatus.FAILED, reason)
            elif not is_ours or queued.letter.kind is not Kind.PULL:
                fit.append(queued)
        return Backlog(tuple(fit), backlog.receipts if is_ours else (), backlog.is_whole)

    async def _leave_for_ours(self, sealer: Sealer, backlog: Backlog, keepers: list[Contact]) -> _Held:
        packer, tags = Packer(sealer, backlog), set[bytes]()

        async def deposit(keeper: Contact) -> None:
            try:
                if await self._deposit(keeper, packer, tags):
                    group.cancel_scope.deadline = min(
                        group.cancel_scope.deadline, anyio.current_time() + STRAGGLERS_S
                    )
            except FAILURES as error:
                logger.info("The mailbox at %s took nothing more: %r", keeper.aid, error)
                if spares:
                    await deposit(spares.pop(0))

        spares = keepers[mailbox.HOLDERS : 2 * mailbox.HOLDERS]
        async with anyio.create_task_group() as group:
            for keeper in keepers[: mailbox.HOLDERS]:
                group.start_soon(deposit, keeper)
        ids, receipts = packer.held(tags)
        rest = Backlog(() if ids else backlog.letters, () if receipts else backlog.receipts, backlog.is_whole)
        posting = delivery.post_for_ours(sealer, rest)
        if posting.records and await self._dht.post(self._key, posting.records):
            return _Held({*ids, *posting.ids}, receipts or posting.receipts)
        return _Held(ids, receipts)

    async def _deposit(self, keeper: Contact, packer: Packer, held: set[bytes]) -> bool:
        """Add the tags that the keeper has to `held`. Return whether it has taken everything."""
        parties, page = (self._pool, self._journal.resident.aid, keeper.aid), tuple[mailbox.Parcel, ...]()
        offered: set[bytes] = set()
        while True:
            fields = mailbox.Deposit(self._peer, page).fields()
            tags = mailbox.read_tags(
                await request(*parties, mailbox.MAGIC, fields, mailbox.FRAME_BYTES_MAX, keeper.address)
            )
            held |= tags
            if not tags.issuperset(parcel.tag for parcel in page):
                return False
            offered |= {parcel.tag for parcel in page}
            if not (page := packer.page(besides=tags | offered)):
                return True

    async def _leave_for_a2ald(self, sealer: Sealer, backlog: Backlog) -> _Held:
        if self.endpoint and self._posted_at and self.endpoint.record.timestamp > self._posted_at:
            self._turn += 1  # it has been awake since the last round, and may have read it
        self._posted_at = sealer.wall
        posting = delivery.post_for_a2ald(sealer, backlog.letters, self._turn)
        return _Held(
            posting.ids if posting.records and await self._dht.post(self._key, posting.records) else ()
        )

    def _record(self, change: Change, backlog: Backlog, held: _Held) -> None:
        changed = (one.letter.id for one in backlog.letters if one.is_stored != (one.letter.id in held.ids))
        for sent in queueing.still_waiting(change, changed):
            queueing.set_status(
                change, sent, DeliveryStatus.STORED if sent.id in held.ids else DeliveryStatus.QUEUED
            )
        outbox.paid(change.db, change.agent, self._peer, held.receipts)
