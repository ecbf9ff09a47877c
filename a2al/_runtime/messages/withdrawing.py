"""Having holders drop the parcels of letters that their sender has given up.

`transactions.give_up` records the digests of such parcels. This shows them to the recipient's mailboxes in
signed releases, which those pass on to any holder that was away. Holders of release 0.1.0, and the DHT, keep
what they have until it expires.

A note that went only to named mailboxes is `cancelled` once each has said that it dropped it unread.
"""

import logging
from collections.abc import Iterable
from functools import partial

import anyio
from attrs import evolve, frozen

from a2al._base.concurrency import Notifier, TaskScope, WakeTimer
from a2al._net.rpc import FAILURES, request
from a2al._runtime.messages import cancelling, withdrawals_sql
from a2al._runtime.messages.sending import DeliveryNetwork
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al.core.addresses import Address
from a2al.core.backoff import Backoff
from a2al.core.dht.messages import Features
from a2al.core.dht.outputs import MAILBOX_COPIES, mailboxes
from a2al.core.dht.payloads import named_mailboxes
from a2al.core.dht.records import RecordType
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages import handover
from a2al.core.messages.departures import Recall
from a2al.core.messages.mailbox import FRAME_BYTES_MAX, MAGIC, WithdrawReply, WithdrawRequest

WITHDRAWAL_BACKOFF = Backoff(first_s=4.0, max_s=3600.0)

logger = logging.getLogger("a2al.messages")


@frozen
class _Mailboxes:
    """The mailboxes to tell, and those among them that a user has named. It `is_whole` if that is enough."""

    addresses: dict[AID, Address | None]
    named: set[AID]
    is_whole: bool


class Withdrawer:
    """Runs one task for each peer whose holders are yet to be told of one agent's withdrawals."""

    def __init__(self, store: MessageStore, network: DeliveryNetwork, task_scope: TaskScope) -> None:
        self._store = store
        self._network = network
        self._task_scope = task_scope
        self._node: AID | None = None
        self._timers: dict[AID, WakeTimer] = {}  # of the tasks that are running
        self._recalls: dict[AID, dict[bytes, Recall]] = {}  # of the same peers, by digest
        self._due: set[AID] = set()  # the peers for which another attempt is to begin at once
        self._attempting: set[AID] = set()
        self._attempt_ended = Notifier()

    def start(self, node: AID, peers: Iterable[AID]) -> None:
        """Go on with what an earlier run left for these peers. `node` is ours, which has a mailbox too."""
        self._node = node
        for peer in peers:
            self._wake(peer)

    def _wake(self, peer: AID) -> None:
        if peer not in self._timers:
            self._timers[peer] = WakeTimer()
            self._recalls[peer] = {}
            self._task_scope.start(partial(self._keep_withdrawing, peer))
        self._due.add(peer)
        self._timers[peer].wake()

    def handle_commit(self, tx: MessageTransaction) -> None:
        for peer in tx.withdrawn_from:
            self._wake(peer)
        for recall in tx.recalls:
            self._recalls[recall.peer][recall.digest] = recall

    def handle_joined(self) -> None:
        for peer in self._timers:
            self._wake(peer)

    async def flushed(self) -> None:
        """Wait until each withdrawal has been tried."""
        while self._due or self._attempting:
            await self._attempt_ended.wait()

    async def _keep_withdrawing(self, peer: AID) -> None:
        timer = self._timers[peer]
        failures = 0
        is_done = False
        while not is_done or peer in self._due:
            await timer.wait()
            self._due.discard(peer)
            self._attempting.add(peer)
            try:
                async with self._network.holder_slots:
                    is_done = await self._attempt(peer)
            except FAILURES as error:
                logger.info("Mail for %s was not withdrawn from its holders: %r", peer, error)
                is_done = False
            if not is_done:
                timer.wake_by(anyio.current_time() + WITHDRAWAL_BACKOFF.delay_s(failures))
                failures += 1
            self._attempting.discard(peer)
            self._attempt_ended.notify()
        del self._timers[peer]
        del self._recalls[peer]

    async def _attempt(self, peer: AID) -> bool:
        """Tell the peer's mailboxes, and return whether that need not be repeated."""
        found = await self._find_mailboxes(peer)
        digests = await self._store.run(lambda tx: withdrawals_sql.digests(tx.db, tx.agent, peer))
        if not digests:
            return True
        agent_context = self._store.agent_context
        agent_context.check_can_sign()
        wall = agent_context.clock.read().wall
        requests = handover.withdrawal_requests(agent_context.signer, peer, digests, wall)
        told: list[AID] = []

        async def tell(holder: AID, address: Address | None) -> None:
            try:
                for one in requests:
                    reply = await self._request(one, holder, address)
                    if holder in found.named:
                        await self._confirm(peer, holder, reply.unread)
                told.append(holder)
            except FAILURES as error:
                logger.info("The mailbox at %s took no withdrawal: %r", holder, error)

        async with anyio.create_task_group() as group:
            for holder, address in found.addresses.items():
                group.start_soon(tell, holder, address)
        if not found.is_whole or len(told) < len(found.addresses):
            return False
        await self._store.run(lambda tx: withdrawals_sql.remove(tx.db, tx.agent, peer, digests))
        for digest in digests:
            self._recalls[peer].pop(digest, None)
        return True

    async def _confirm(self, peer: AID, mailbox: AID, unread: Iterable[bytes]) -> None:
        """Take a named mailbox's word that it never handed these out, and cancel those that no other had."""
        recalls = self._recalls[peer]
        certain = []
        for digest in unread:
            if recall := recalls.get(digest):
                recalls[digest] = evolve(recall, mailboxes=recall.mailboxes - {mailbox})
                if not recalls[digest].mailboxes:
                    certain.append(recall.id)

        def work(tx: MessageTransaction) -> None:
            for id in certain:
                cancelling.confirm(tx, id)

        if certain:
            await self._store.run(work)

    async def _find_mailboxes(self, peer: AID) -> _Mailboxes:
        """Strangers' include those to which a holder that is away now would copy the peer's mail."""
        dht = self._network.dht
        key = node_id(peer)
        names = list(self._network.named_mailboxes.own)
        if sightings := (await dht.search_in_full(key, RecordType.ENDPOINT)).sightings:
            names += named_mailboxes(sightings[0].verified.record.payload)
        named = await self._network.named_mailboxes.ask_all([*names, *self._network.named_mailboxes.former])
        nearest = (await dht.search_in_full(key, RecordType.NOTE)).answerers
        able = [node for node in mailboxes(nearest) if node.features & Features.HANDOVER]
        nodes = [node for index, node in enumerate(able) if node.has_parcels or index < MAILBOX_COPIES]
        nodes += [one.node for one in named]
        addresses: dict[AID, Address | None] = {node.contact.aid: node.contact.address for node in nodes}
        if self._node and dht.machine.responder.has_parcels(key):
            addresses[self._node] = None
        is_whole = bool(nodes) and {one.address for one in named}.issuperset(names)
        return _Mailboxes(addresses, {one.node.contact.aid for one in named}, is_whole)

    async def _request(
        self, question: WithdrawRequest, holder: AID, address: Address | None
    ) -> WithdrawReply:
        local = self._store.agent_context.aid
        fields = question.fields()
        reply = await request(self._network.pool, local, holder, MAGIC, fields, FRAME_BYTES_MAX, address)
        return WithdrawReply.read(reply)
