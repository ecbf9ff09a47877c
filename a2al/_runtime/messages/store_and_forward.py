"""Leaving one peer's letters and receipts with holders, for the peer to fetch when it is back.

A peer that runs our node gets parcels in the mailboxes of the nodes nearest to its key. A peer that runs
a2ald gets notes in the DHT, which hold very little. So does any peer whose letters no mailbox takes.
"""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile

import anyio
from attrs import Factory, define, evolve, frozen

from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._net.rpc import FAILURES, request
from a2al._runtime.messages import outbox_sql, transactions
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al.core.dht.messages import NodeContact
from a2al.core.dht.outputs import MAILBOX_COPIES, mailboxes
from a2al.core.dht.payloads import takes_all_letters, takes_letters
from a2al.core.dht.records import RecordType, VerifiedRecord
from a2al.core.errors import InvalidIdentity, Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.delegation import Delegation, DelegationVerifier
from a2al.core.messages import delivery, mailbox
from a2al.core.messages.delivery import (
    Backlog,
    BatchSize,
    DeliveryStatus,
    DhtNotes,
    ParcelPacker,
    QueuedLetter,
)
from a2al.core.messages.departures import Destination
from a2al.core.messages.letters import LETTERS_MAX, LetterKind, LetterReceipt, LetterSupport
from a2al.core.messages.mailbox import DepositReply, DepositRequest, Parcel
from a2al.core.messages.notes import Sealer
from a2al.core.messages.retry import RetryNeed

STRAGGLERS_S = 3.0  # for the other mailboxes, after one has taken everything
FIRST_PAGE_BYTES = 16 * 1024
TAGS_MAX = 4 * mailbox.PAIR_BYTES_MAX // mailbox.CHARGE_MIN_BYTES  # remembered for one mailbox

logger = logging.getLogger("a2al.messages")


@frozen
class HoldersOutcome:
    """Whether holders have everything after an attempt, and what the peer still needs of us."""

    all_held: bool = False
    need: RetryNeed = RetryNeed.DELIVERY


@frozen
class _Recipient:
    """The key to seal a peer's letters to, and which letters the peer takes."""

    delegation: Delegation
    support: LetterSupport


class StoreAndForward:
    """Makes the attempts to leave one peer's letters with holders."""

    def __init__(
        self, peer: AID, store: MessageStore, dht: DhtDriver, pool: Pool, verifier: DelegationVerifier
    ) -> None:
        self._peer = peer
        self._key = node_id(peer)
        self._store = store
        self._dht = dht
        self._verifier = verifier
        self._depositor = _Depositor(peer, store, pool)
        self._endpoint: VerifiedRecord | None = None  # the newest that has been seen
        self._rotation = 0  # see `dht_notes_for_a2ald`
        self._posted_at: float | None = None

    def learn_endpoint(self, endpoint: VerifiedRecord) -> bool:
        """Take a record of the peer's address, and return whether it is newer than any seen before."""
        if self._endpoint is None or endpoint.rank > self._endpoint.rank:
            self._endpoint = endpoint
            return True
        return False

    def forget_deposits(self) -> None:
        """Have the next attempt go through the outbox from its start."""
        self._depositor.forget()

    async def store(self) -> HoldersOutcome:
        """Give the holders whatever they lack, and commit which letters they hold."""

        def read(tx: MessageTransaction) -> tuple[bool, bool]:
            has_more = outbox_sql.has_more_than_pulls(tx.db, tx.agent, self._peer)
            return has_more, bool(tx.peer(self._peer).support)

        self._store.agent_context.check_can_sign()
        has_more_than_pulls, runs_our_node = await self._store.run(read, on_loop=True)
        if has_more_than_pulls:
            return await self._look_up_and_store()
        if runs_our_node:  # which takes no pull from holders
            return HoldersOutcome(all_held=True, need=RetryNeed.PULL)
        return evolve(await self._look_up_and_store(), need=RetryNeed.PULL)

    async def _look_up_and_store(self) -> HoldersOutcome:
        began = anyio.current_time()
        recipient = await self._find_recipient()
        if recipient is None:
            return HoldersOutcome()
        nearest = (await self._dht.search_in_full(self._key, RecordType.NOTE)).answerers
        await self._store.run(
            lambda tx: transactions.learn_key(tx, recipient.delegation, recipient.support), on_loop=True
        )
        lookups_s = anyio.current_time() - began
        agent_context = self._store.agent_context
        agent_context.check_can_sign()
        reading = agent_context.clock.read()
        if not delivery.is_clock_fit_to_sign(
            steady_s=reading.steady_s, lookups_s=lookups_s, slow_by_s=agent_context.clock.offset_s
        ):
            return HoldersOutcome()
        sealer = Sealer(agent_context.signer, recipient.delegation, reading.wall)
        if not recipient.support:
            return await self._store_for_a2ald(sealer, has_holders=bool(nearest))
        if not nearest:
            return HoldersOutcome()
        return await self._store_for_ours(
            sealer, recipient.support, [node.contact for node in mailboxes(nearest)]
        )

    async def _find_recipient(self) -> _Recipient | None:
        """Find the peer's key in its record or, if that has gone, in what we remember."""
        result = await self._dht.search_in_full(self._key, RecordType.ENDPOINT)
        if result.sightings:
            found = result.sightings[0]
            self._endpoint = found.verified
            payload = found.verified.record.payload
            support = LetterSupport.of(
                takes_letters=takes_letters(payload), takes_all=takes_all_letters(payload)
            )
            return _Recipient(found.verified.delegation, support)
        row = await self._store.run(lambda tx: tx.peer(self._peer))
        if row.delegation and not row.introduction:  # a contact from an invite may be of another network
            with suppress(InvalidIdentity):
                self._verifier.check_current(row.delegation, self._store.environment.wall())
                return _Recipient(row.delegation, row.support)
        return None

    async def _store_for_ours(
        self, sealer: Sealer, support: LetterSupport, contacts: list[NodeContact]
    ) -> HoldersOutcome:
        """Deposit in these mailboxes. The oldest letter goes to the DHT if none of them has taken it."""
        deposited = await self._depositor.deposit(sealer, support, contacts)
        if deposited.is_complete:
            return HoldersOutcome(all_held=True, need=RetryNeed.STORED)
        backlog = await self._store.run(partial(_read_fit_backlog, peer=self._peer, support=support))
        letters = _without_pulls(backlog)
        is_oldest_deposited = bool(letters) and letters[0].position <= deposited.through
        for_dht = evolve(backlog, letters=() if is_oldest_deposited else tuple(letters))
        posted = await self._post(delivery.dht_notes_for_ours(sealer, for_dht))
        await self._store.run(lambda tx: self._record(tx, deposited.through, posted.ids, posted.receipts))
        has_all = len(posted.ids) == len(letters) and len(posted.receipts) == len(backlog.receipts)
        return HoldersOutcome(all_held=has_all and backlog.is_whole)

    async def _store_for_a2ald(self, sealer: Sealer, *, has_holders: bool) -> HoldersOutcome:
        backlog = await self._store.run(self._read_backlog_for_a2ald)
        if not has_holders or not backlog.letters:
            return HoldersOutcome(all_held=not backlog.letters and backlog.is_whole)
        if self._endpoint and self._posted_at and self._endpoint.record.timestamp > self._posted_at:
            self._rotation += 1  # it has been awake since the last attempt, and may have read those notes
        self._posted_at = sealer.wall
        posted = await self._post(delivery.dht_notes_for_a2ald(sealer, backlog.letters, self._rotation))
        await self._store.run(lambda tx: self._record(tx, through=0, posted=posted.ids, receipts=()))
        return HoldersOutcome(all_held=len(posted.ids) == len(backlog.letters) and backlog.is_whole)

    async def _post(self, notes: DhtNotes) -> DhtNotes:
        """Store notes in the DHT. Return them if it has taken them, and otherwise none."""
        if not self._store.departures.try_depart(notes.ids, Destination.DHT):
            return DhtNotes()
        if notes.records and await self._dht.post(self._key, notes.records):
            return notes
        return DhtNotes()

    def _read_backlog_for_a2ald(self, tx: MessageTransaction) -> Backlog:
        """Fail the letters that a2ald could never take, and leave out receipts, which it does not know."""
        return evolve(_read_fit_backlog(tx, self._peer, LetterSupport.NONE), receipts=())

    def _record(
        self, tx: MessageTransaction, through: int, posted: Collection[str], receipts: Sequence[LetterReceipt]
    ) -> None:
        """Record that mailboxes have the letters up to `through`, the DHT those posted, and no one more."""
        lost = [
            id for id in outbox_sql.stored_after(tx.db, tx.agent, self._peer, through) if id not in posted
        ]
        transactions.mark_waiting(tx, lost, DeliveryStatus.QUEUED)
        transactions.mark_waiting(tx, posted, DeliveryStatus.STORED)
        outbox_sql.remove_receipts(tx.db, tx.agent, self._peer, receipts)


@frozen
class _Deposited:
    """Some mailbox has every letter up to the outbox position `through`, and perhaps all that there is."""

    through: int
    is_complete: bool


@define
class _MailboxState:
    """What one mailbox is known to have: parcels with these `tags`, and so each letter up to `through`."""

    contact: NodeContact
    tags: set[bytes] = Factory(set)
    through: int = 0
    is_full: bool = False
    page_size: BatchSize = Factory(lambda: BatchSize(FIRST_PAGE_BYTES, mailbox.PAGE_BYTES_MAX))


class _Depositor:
    """Deposits one peer's letters and receipts in the mailboxes of other nodes.

    It remembers what each mailbox has, so that one more letter costs the same behind any backlog.
    """

    def __init__(self, peer: AID, store: MessageStore, pool: Pool) -> None:
        self._peer = peer
        self._store = store
        self._pool = pool
        self._states: dict[NodeContact, _MailboxState] = {}
        self._keys = b""  # of both parties, as they were when the remembered tags were made

    def forget(self) -> None:
        self._states = {}

    async def deposit(
        self, sealer: Sealer, support: LetterSupport, contacts: list[NodeContact]
    ) -> _Deposited:
        """Give the first of these mailboxes what they lack, and commit each letter as one takes it.

        When a mailbox fails, the next on the list takes its place.
        """
        owed = await self._store.run(lambda tx: outbox_sql.owed(tx.db, tx.agent, self._peer))
        packer = ParcelPacker(sealer, owed)
        states = self._states_of(sealer, contacts[: 2 * MAILBOX_COPIES])
        spares = states[MAILBOX_COPIES:]
        answered: list[_MailboxState] = []
        is_complete = False

        async def fill(state: _MailboxState) -> None:
            nonlocal is_complete
            try:
                await self._check_held(state)
                answered.append(state)
                if await self._deposit_receipts(state, packer) and await self._deposit_letters(
                    state, packer, support
                ):
                    is_complete = True
                    scope = group.cancel_scope
                    scope.deadline = min(scope.deadline, anyio.current_time() + STRAGGLERS_S)
            except FAILURES as error:
                logger.info("The mailbox at %s took nothing more: %r", state.contact.aid, error)
                state.page_size.handle_failure()
                if spares:
                    await fill(spares.pop(0))

        async with anyio.create_task_group() as group:
            for state in states[:MAILBOX_COPIES]:
                group.start_soon(fill, state)
        deposited: list[LetterReceipt] = []
        for tag, receipts in packer.receipts.items():
            if any(tag in state.tags for state in answered):
                deposited += receipts
        if deposited:
            await self._store.run(
                lambda tx: outbox_sql.remove_receipts(tx.db, tx.agent, self._peer, deposited)
            )
        return _Deposited(max((state.through for state in answered), default=0), is_complete)

    def _states_of(self, sealer: Sealer, contacts: list[NodeContact]) -> list[_MailboxState]:
        """Return what is known of these mailboxes, and forget the others. A new key makes all of it void."""
        keys = sealer.recipient.key + sealer.signer.key.public
        if keys != self._keys:
            self._keys = keys
            self.forget()
        self._states = {contact: self._states.get(contact) or _MailboxState(contact) for contact in contacts}
        return list(self._states.values())

    async def _check_held(self, state: _MailboxState) -> None:
        """Ask whether a mailbox still has what it had. If not, go through the outbox again from the start."""
        reply = await self._request(state, [])
        if not reply.is_partial and (set(reply.tags) != state.tags or not reply.tags):
            state.tags = set(reply.tags)
            state.through = 0

    async def _deposit_receipts(self, state: _MailboxState, packer: ParcelPacker) -> bool:
        """Return whether the mailbox has taken them all.

        Receipts go first, since they are small, and each lets the peer stop sending a letter.
        """
        for tag in packer.receipts:
            if tag not in state.tags:
                await self._deposit_page(state, [packer.pack_receipts(tag)])
                if tag not in state.tags:
                    return False
        return True

    async def _deposit_letters(
        self, state: _MailboxState, packer: ParcelPacker, support: LetterSupport
    ) -> bool:
        """Return whether the mailbox has taken them all."""
        while True:
            count_max = 1 if state.is_full else mailbox.PAGE_PARCELS_MAX  # one shows whether it still is
            read = partial(
                _read_fit_backlog, peer=self._peer, support=support, after=state.through, count_max=count_max
            )
            backlog = await self._store.run(read, on_loop=True)
            letters = _without_pulls(backlog)
            offered, page = packer.pack_page(letters, state.tags, state.page_size.bytes)
            if not self._store.departures.try_depart([one.letter.id for one in offered], state.contact.aid):
                continue  # one has just been withdrawn
            if page:
                await self._deposit_page(state, page)
            held = list(takewhile(lambda queued: packer.tag(queued.letter.id) in state.tags, offered))
            if newly_held := [queued.letter.id for queued in held if not queued.is_stored]:
                mark = partial(transactions.mark_waiting, ids=newly_held, status=DeliveryStatus.STORED)
                await self._store.run(mark, on_loop=True)
            has_whole_batch = len(held) == len(letters)
            passed = backlog.letters if has_whole_batch else held  # the former has the pulls too
            if passed:
                state.through = passed[-1].position
            state.is_full = len(held) < len(offered)
            if state.is_full:
                return False
            if has_whole_batch and backlog.has_last_letter:
                return True

    async def _deposit_page(self, state: _MailboxState, page: list[Parcel]) -> None:
        began = anyio.current_time()
        reply = await self._request(state, page)
        state.tags.update(reply.tags)
        if len(state.tags) > TAGS_MAX:
            raise Malformed("the mailbox claims far more parcels than its quota allows")
        state.page_size.handle_done(sum(len(parcel.data) for parcel in page), anyio.current_time() - began)

    async def _request(self, state: _MailboxState, page: list[Parcel]) -> DepositReply:
        fields = DepositRequest(self._peer, tuple(page), known=len(state.tags)).fields()
        local = self._store.agent_context.aid
        holder = state.contact
        reply = await request(
            self._pool, local, holder.aid, mailbox.MAGIC, fields, mailbox.FRAME_BYTES_MAX, holder.address
        )
        return DepositReply.read(reply)


def _read_fit_backlog(
    tx: MessageTransaction, peer: AID, support: LetterSupport, after: int = 0, count_max: int = LETTERS_MAX
) -> Backlog:
    """Read a backlog, after failing the letters in it that the peer could never take."""
    while True:
        backlog = transactions.read_backlog(tx, peer, after, count_max)
        reasons = delivery.find_unfit(backlog.letters, support)
        if not reasons:
            return backlog
        transactions.fail(tx, reasons)


def _without_pulls(backlog: Backlog) -> list[QueuedLetter]:
    """The letters to leave for a node of ours, which takes no pull from holders."""
    return [queued for queued in backlog.letters if queued.letter.kind is not LetterKind.PULL]
