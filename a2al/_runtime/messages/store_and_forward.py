"""Leaving one peer's letters and receipts with holders, for the peer to fetch when it is back.

A peer that runs our node gets parcels in mailboxes: those that it names, or else those that we name, or else
those of the nodes nearest to its key. A peer that runs a2ald gets notes in the DHT, which hold very little.
So does any peer whose letters no mailbox takes.
"""

from collections.abc import Collection, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial

import anyio
from attrs import evolve, frozen

from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._runtime.mailbox.named import NamedMailbox, NamedMailboxes
from a2al._runtime.messages import outbox_sql, transactions
from a2al._runtime.messages.carrying import record_losses
from a2al._runtime.messages.depositing import Deposited, Depositor, Target
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al.core.addresses import Address
from a2al.core.dht.messages import NodeContact
from a2al.core.dht.outputs import RespondingNode, mailboxes
from a2al.core.dht.payloads import (
    Location,
    dialable,
    named_mailboxes,
    takes_all_letters,
    takes_letters,
)
from a2al.core.dht.records import RecordType, VerifiedRecord
from a2al.core.errors import InvalidIdentity
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.delegation import Delegation, DelegationVerifier
from a2al.core.messages import delivery
from a2al.core.messages.delivery import (
    Backlog,
    DeliveryStatus,
    DhtNotes,
    Referral,
)
from a2al.core.messages.departures import Destination
from a2al.core.messages.letters import LetterReceipt, LetterSupport
from a2al.core.messages.notes import Sealer
from a2al.core.messages.retry import RetryNeed
from a2al.core.nat.signaling import read_hubs

_Slot = AbstractAsyncContextManager[object]


@frozen
class HoldersOutcome:
    """Whether holders have everything after an attempt, and what the peer still needs of us."""

    all_held: bool = False
    need: RetryNeed = RetryNeed.DELIVERY


_ALL_STORED = HoldersOutcome(all_held=True, need=RetryNeed.STORED)


@frozen
class _Recipient:
    """The key to seal a peer's letters to, which letters it takes, and what else its record says.

    `hosts` are those of its addresses and its hubs, which show what kind of network it is on.
    """

    delegation: Delegation
    support: LetterSupport
    mailboxes: tuple[Address, ...] = ()
    hosts: frozenset[str] = frozenset()


class StoreAndForward:
    """Makes the attempts to leave one peer's letters with holders."""

    def __init__(
        self,
        peer: AID,
        store: MessageStore,
        dht: DhtDriver,
        pool: Pool,
        verifier: DelegationVerifier,
        named: NamedMailboxes,
    ) -> None:
        self._peer = peer
        self._key = node_id(peer)
        self._store = store
        self._dht = dht
        self._verifier = verifier
        self._named_mailboxes = named
        self._at_theirs = Depositor(peer, store, pool, named)
        self._at_ours = Depositor(peer, store, pool, named)
        self._at_strangers = Depositor(peer, store, pool, named)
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
        for depositor in (self._at_theirs, self._at_ours, self._at_strangers):
            depositor.forget()

    async def store(self, search_slot: _Slot, holder_slot: _Slot) -> HoldersOutcome:
        """Give the holders whatever they lack, and commit which letters they hold.

        The peer is looked for under one slot and served under the other, so that those that cannot be found
        hold up nobody else's mail.
        """

        def read(tx: MessageTransaction) -> tuple[bool, bool]:
            has_more = outbox_sql.has_more_than_pulls(tx.db, tx.agent, self._peer)
            return has_more, bool(tx.peer(self._peer).support)

        self._store.agent_context.check_can_sign()
        has_more_than_pulls, runs_our_node = await self._store.run(read, on_loop=True)
        if runs_our_node and not has_more_than_pulls:  # which takes no pull from holders
            return HoldersOutcome(all_held=True, need=RetryNeed.PULL)
        async with search_slot:
            began = anyio.current_time()
            recipient = await self._find_recipient()
            search_s = anyio.current_time() - began
        outcome = HoldersOutcome()
        if recipient:
            async with holder_slot:
                outcome = await self._store_for(recipient, search_s)
        return outcome if has_more_than_pulls else evolve(outcome, need=RetryNeed.PULL)

    async def _store_for(self, recipient: _Recipient, search_s: float) -> HoldersOutcome:
        began = anyio.current_time()
        nearest = (await self._dht.search_in_full(self._key, RecordType.NOTE)).answerers
        if recipient.support is not LetterSupport.IN_DOUBT:
            await self._store.run(
                lambda tx: transactions.learn_key(tx, recipient.delegation, recipient.support), on_loop=True
            )
        lookups_s = search_s + anyio.current_time() - began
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
        return await self._store_for_ours(sealer, recipient, nearest)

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
            return _Recipient(
                found.verified.delegation, support, named_mailboxes(payload), _hosts_in(found.location())
            )
        row = await self._store.run(lambda tx: tx.peer(self._peer))
        if row.delegation and not row.introduction:  # a contact from an invite may be of another network
            with suppress(InvalidIdentity):
                self._verifier.check_current(row.delegation, self._store.environment.wall())
                is_in_doubt = row.support is LetterSupport.BASIC
                return _Recipient(row.delegation, LetterSupport.IN_DOUBT if is_in_doubt else row.support)
        return None

    async def _store_for_ours(
        self, sealer: Sealer, recipient: _Recipient, nearest: Sequence[RespondingNode]
    ) -> HoldersOutcome:
        tags: list[set[bytes]] = []
        outcome = await self._try_each_set(sealer, recipient, nearest, tags)
        if await record_losses(self._store, self._peer, sealer, tags):
            self.forget_deposits()  # so that a mailbox which was only silent is found to have them
        return outcome

    async def _try_each_set(
        self, sealer: Sealer, recipient: _Recipient, nearest: Sequence[RespondingNode], tags: list[set[bytes]]
    ) -> HoldersOutcome:
        """Try the peer's named mailboxes, then our own, and then strangers', until one set has everything.

        `tags` is given those of each mailbox that has answered, and where the peer will look.
        """
        strangers = [node.contact for node in mailboxes(nearest)]
        through = 0
        if recipient.mailboxes:
            named = await self._named_mailboxes.ask_all(recipient.mailboxes)
            named = [one for one in named if self._named_mailboxes.is_same_for(one, recipient.hosts)]
            deposited = await self._at_theirs.deposit(sealer, recipient.support, named)
            tags += deposited.tags
            if _is_on_disk(deposited.complete):
                return _ALL_STORED
            through = deposited.through
        own = [address for address in self._named_mailboxes.own if address not in recipient.mailboxes]
        if own and recipient.support is LetterSupport.FULL and await self._has_letters():
            named = await self._named_mailboxes.ask_all(own)
            named = [one for one in named if self._named_mailboxes.is_within_reach(one, recipient.hosts)]
            deposited = await self._at_ours.deposit_unannounced(sealer, named)
            if deposited.through > through and await self._refer(sealer, deposited, strangers):
                tags += deposited.tags
                through = deposited.through
                if _is_on_disk(deposited.complete):
                    return await self._post_the_rest(sealer, recipient.support, through)
        if not nearest and not through:
            return HoldersOutcome()
        deposited = await self._at_strangers.deposit(sealer, recipient.support, strangers)
        tags += deposited.tags
        if deposited.complete:
            return _ALL_STORED
        return await self._post_the_rest(sealer, recipient.support, max(through, deposited.through))

    async def _has_letters(self, after: int = 0) -> bool:
        return await self._store.run(
            lambda tx: outbox_sql.has_letters(tx.db, tx.agent, self._peer, after), on_loop=True
        )

    async def _refer(self, sealer: Sealer, deposited: Deposited, strangers: list[NodeContact]) -> bool:
        """Leave the peer a referral to our own mailboxes. If any node takes it, their letters are stored."""

        def mark_stored(tx: MessageTransaction) -> None:
            ids = outbox_sql.queued_through(tx.db, tx.agent, self._peer, deposited.through)
            transactions.mark_waiting(tx, ids, DeliveryStatus.STORED)

        addresses = tuple(target.address for target in deposited.furthest)
        referral = Referral(addresses, deposited.through)
        is_held = bool((await self._at_strangers.deposit_referral(sealer, referral, strangers)).complete)
        if not is_held and not await self._dht.post(self._key, [referral.as_dht_note(sealer)]):
            return False
        await self._store.run(mark_stored, on_loop=True)
        return True

    async def _post_the_rest(self, sealer: Sealer, support: LetterSupport, through: int) -> HoldersOutcome:
        """Give the DHT some receipts that are still owed, and the oldest letter unless a mailbox has it."""
        backlog = await self._store.run(
            partial(transactions.read_fit_backlog, peer=self._peer, support=support)
        )
        letters = backlog.without_pulls
        is_oldest_deposited = bool(letters) and letters[0].position <= through
        for_dht = evolve(backlog, letters=() if is_oldest_deposited else tuple(letters))
        posted = await self._post(delivery.dht_notes_for_ours(sealer, for_dht))
        await self._store.run(lambda tx: self._record(tx, through, posted.ids, posted.receipts))
        if len(posted.receipts) < len(backlog.receipts):
            return HoldersOutcome()
        if is_oldest_deposited and not await self._has_letters(after=through):
            return _ALL_STORED
        return HoldersOutcome(all_held=len(posted.ids) == len(letters) and backlog.is_whole)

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
        return evolve(transactions.read_fit_backlog(tx, self._peer, LetterSupport.NONE), receipts=())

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


def _hosts_in(location: Location) -> frozenset[str]:
    addresses = [*dialable(location), *(hub.address for hub in read_hubs(location.hubs))]
    return frozenset(host for host, _ in addresses)


def _is_on_disk(targets: Sequence[Target]) -> bool:
    """Whether one of these is a named mailbox with a data folder, which needs no others to keep copies."""
    return any(isinstance(target, NamedMailbox) and target.is_on_disk for target in targets)
