"""Leaving one peer's letters with other nodes: in our mailboxes where there are any, and else in the DHT."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial

import anyio
from attrs import evolve, frozen

from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.messages import outbox_sql, tx_contacts, tx_outbox
from a2al._runtime.messages.deposits import Deposits
from a2al.core.dht.messages import Contact
from a2al.core.dht.outputs import mailboxes
from a2al.core.dht.payloads import takes_letters
from a2al.core.dht.records import RecordType, Verified
from a2al.core.errors import InvalidIdentity
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.delegation import Delegation
from a2al.core.identity.verifier import DelegationVerifier
from a2al.core.messages import delivery
from a2al.core.messages.delivery import Backlog, DeliveryStatus, Queued
from a2al.core.messages.letters import LIFETIME_S, Kind, Receipt
from a2al.core.messages.notes import AGE_MAX_S, Sealer
from a2al.core.messages.retry import Need

SLOW_MAX_S = AGE_MAX_S - LIFETIME_S  # or a note would be too old for its recipient before holders let it go


@frozen
class Round:
    """Whether holders now have everything, and what the peer still needs of us."""

    all_held: bool = False
    need: Need = Need.DELIVERY


class StoreAndForward:
    """`endpoint` is the newest record of the peer that has been seen."""

    def __init__(
        self, peer: AID, agent_store: AgentStore, dht: DhtDriver, pool: Pool, authority: DelegationVerifier
    ) -> None:
        self.endpoint: Verified | None = None
        self.deposits = Deposits(peer, agent_store, pool)
        self._peer = peer
        self._key = node_id(peer)
        self._agent_store = agent_store
        self._dht = dht
        self._authority = authority
        self._turn = 0
        self._posted_at: float | None = None

    async def make_round(self) -> Round:
        """Give the holders whatever they lack, and commit which letters they hold."""
        self._agent_store.agent_context.check_can_sign()
        has_only_pull, was_ours = await self._agent_store.run(self._look_at_outbox, on_loop=True)
        if has_only_pull and was_ours:  # a node of ours takes no pull from holders
            return Round(all_held=True, need=Need.PULL)
        outcome = await self._leave()
        return evolve(outcome, need=Need.PULL) if has_only_pull else outcome

    def _look_at_outbox(self, change: Transaction) -> tuple[bool, bool]:
        has_more = outbox_sql.has_more_than_pulls(change.db, change.agent, self._peer)
        return not has_more, change.correspondent(self._peer).takes_letters

    async def _leave(self) -> Round:
        began = anyio.current_time()
        if (recipient := await self._find_key()) is None:
            return Round()
        grant, is_ours = recipient
        answerers = (await self._dht.survey(self._key, RecordType.NOTE)).answerers
        await self._agent_store.run(
            partial(tx_contacts.learn_key, grant=grant, takes_letters=is_ours), on_loop=True
        )
        if (wall := self._date_to_sign(anyio.current_time() - began)) is None:
            return Round()
        sealer = Sealer(self._agent_store.agent_context.signer, grant, wall)
        if not is_ours:
            return await self._leave_for_a2ald(sealer, can_post=bool(answerers))
        if not answerers:
            return Round()
        return await self._leave_for_ours(sealer, [one.contact for one in mailboxes(answerers)])

    def _date_to_sign(self, looked_up_s: float) -> float | None:
        """None if holders would store what the recipient must refuse for its date.

        The lookups give peers time to judge our clock, unless it has been stepped during them.
        """
        agent_context = self._agent_store.agent_context
        agent_context.check_can_sign()
        reading = agent_context.clock.read()
        if reading.steady_s < looked_up_s or (agent_context.clock.offset_s or 0) > SLOW_MAX_S:
            return None
        return reading.wall

    async def _find_key(self) -> tuple[Delegation, bool] | None:
        """The peer's key, and whether it runs our node."""
        for sighting in (await self._dht.survey(self._key, RecordType.ENDPOINT)).sightings:
            self.endpoint = sighting.verified
            return sighting.verified.grant, takes_letters(sighting.verified.record.payload)
        known = await self._agent_store.run(lambda change: change.correspondent(self._peer))
        if known.grant and not known.introduction:  # a contact from an invite may be of another network
            with suppress(InvalidIdentity):
                self._authority.check_current(known.grant, self._agent_store.environment.wall())
                return known.grant, known.takes_letters
        return None

    async def _leave_for_ours(self, sealer: Sealer, keepers: list[Contact]) -> Round:
        """What no mailbox takes the start of goes to the DHT, which has room for very little."""
        outcome = await self.deposits.make(sealer, keepers)
        if outcome.is_complete:
            return Round(all_held=True, need=Need.NONE)
        backlog = await self._agent_store.run(partial(tx_contacts.read_backlog, peer=self._peer))
        letters = tuple(queued for queued in backlog.letters if queued.letter.kind is not Kind.PULL)
        has_start = bool(letters) and letters[0].position <= outcome.through
        posting = delivery.post_for_ours(sealer, evolve(backlog, letters=() if has_start else letters))
        is_posted = bool(posting.records) and await self._dht.post(self._key, posting.records)
        ids, receipts = (posting.ids, posting.receipts) if is_posted else ((), ())
        await self._agent_store.run(lambda change: self._record(change, outcome.through, ids, receipts))
        has_all = len(ids) + len(receipts) == len(letters) + len(backlog.receipts)
        return Round(all_held=has_all and backlog.is_whole)

    async def _leave_for_a2ald(self, sealer: Sealer, *, can_post: bool) -> Round:
        backlog = await self._agent_store.run(self._read_for_a2ald)
        if not can_post or not backlog.letters:
            return Round(all_held=not backlog.letters and backlog.is_whole)
        if self.endpoint and self._posted_at and self.endpoint.record.timestamp > self._posted_at:
            self._turn += 1  # it has been awake since the last round, and may have read it
        self._posted_at = sealer.wall
        posting = delivery.post_for_a2ald(sealer, backlog.letters, self._turn)
        ids = posting.ids if posting.records and await self._dht.post(self._key, posting.records) else ()
        await self._agent_store.run(lambda change: self._record(change, 0, ids, ()))
        return Round(all_held=len(ids) == len(backlog.letters) and backlog.is_whole)

    def _read_for_a2ald(self, change: Transaction) -> Backlog:
        backlog = tx_contacts.read_backlog(change, self._peer)
        fit: list[Queued] = []
        for queued in backlog.letters:
            if reason := delivery.why_unfit_for_a2ald(queued.letter):
                tx_contacts.give_up(change, [queued.letter.id], DeliveryStatus.FAILED, reason)
            else:
                fit.append(queued)
        return Backlog(tuple(fit), (), backlog.has_last_letter)

    def _record(
        self, change: Transaction, through: int, posted: Collection[str], receipts: tuple[Receipt, ...]
    ) -> None:
        """Mailboxes have the letters up to a position, and the DHT has those posted. Nobody has the rest."""
        lost = [
            id
            for id in outbox_sql.stored_after(change.db, change.agent, self._peer, through)
            if id not in posted
        ]
        tx_outbox.move(change, lost, DeliveryStatus.QUEUED)
        tx_outbox.move(change, posted, DeliveryStatus.STORED)
        outbox_sql.paid(change.db, change.agent, self._peer, receipts)
