"""Having holders drop the parcels of letters that their sender has given up.

`transactions.give_up` records the digests of such parcels. This shows them to the recipient's mailboxes in
signed releases, which those pass on to any holder that was away. Holders of release 0.1.0, and the DHT, keep
what they have until it expires.
"""

import logging
from collections.abc import Iterable, Sequence
from functools import partial

import anyio

from a2al._base.concurrency import Notifier, TaskScope, WakeTimer
from a2al._net.rpc import FAILURES, request
from a2al._runtime.messages import withdrawals_sql
from a2al._runtime.messages.sending import DeliveryNetwork
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al.core.addresses import Address
from a2al.core.backoff import Backoff
from a2al.core.dht.messages import Features
from a2al.core.dht.outputs import MAILBOX_COPIES, mailboxes
from a2al.core.dht.records import RecordType
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages import handover, mailbox
from a2al.core.messages.mailbox import WithdrawRequest

WITHDRAWAL_BACKOFF = Backoff(first_s=4.0, max_s=3600.0)

logger = logging.getLogger("a2al.messages")


class Withdrawer:
    """Runs one task for each peer whose holders are yet to be told of one agent's withdrawals."""

    def __init__(self, store: MessageStore, network: DeliveryNetwork, task_scope: TaskScope) -> None:
        self._store = store
        self._network = network
        self._task_scope = task_scope
        self._node: AID | None = None
        self._timers: dict[AID, WakeTimer] = {}  # of the tasks that are running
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
            self._task_scope.start(partial(self._keep_withdrawing, peer))
        self._due.add(peer)
        self._timers[peer].wake()

    def handle_commit(self, tx: MessageTransaction) -> None:
        for peer in tx.withdrawn_from:
            self._wake(peer)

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

    async def _attempt(self, peer: AID) -> bool:
        """Tell the peer's mailboxes, and return whether that need not be repeated."""
        mailboxes_at, is_whole = await self._find_mailboxes(peer)
        digests = await self._store.run(lambda tx: withdrawals_sql.digests(tx.db, tx.agent, peer))
        if not digests or not mailboxes_at:
            return not digests
        agent_context = self._store.agent_context
        agent_context.check_can_sign()
        wall = agent_context.clock.read().wall
        requests = handover.withdrawal_requests(agent_context.signer, peer, digests, wall)
        told: list[AID] = []

        async def tell(holder: AID, address: Address | None) -> None:
            try:
                await self._send(requests, holder, address)
                told.append(holder)
            except FAILURES as error:
                logger.info("The mailbox at %s took no withdrawal: %r", holder, error)

        async with anyio.create_task_group() as group:
            for holder, address in mailboxes_at.items():
                group.start_soon(tell, holder, address)
        if not is_whole or len(told) < len(mailboxes_at):
            return False
        await self._store.run(lambda tx: withdrawals_sql.remove(tx.db, tx.agent, peer, digests))
        return True

    async def _find_mailboxes(self, peer: AID) -> tuple[dict[AID, Address | None], bool]:
        """Return the mailboxes to tell, and whether telling them is enough.

        They include those to which a holder that is away now would copy the peer's mail.
        """
        dht = self._network.dht
        nearest = (await dht.search_in_full(node_id(peer), RecordType.NOTE)).answerers
        able = [node for node in mailboxes(nearest) if node.features & Features.HANDOVER]
        found: dict[AID, Address | None] = {
            node.contact.aid: node.contact.address
            for index, node in enumerate(able)
            if node.has_parcels or index < MAILBOX_COPIES
        }
        named = self._network.named_mailboxes
        answering = await named.ask_all([*named.own, *named.former])
        found |= {one.node.contact.aid: one.node.contact.address for one in answering}
        is_whole = bool(found) and {one.address for one in answering}.issuperset(named.own)
        if self._node and dht.machine.responder.has_parcels(node_id(peer)):
            found[self._node] = None
        return found, is_whole

    async def _send(self, requests: Sequence[WithdrawRequest], holder: AID, address: Address | None) -> None:
        local = self._store.agent_context.aid
        for one in requests:
            await request(
                self._network.pool,
                local,
                holder,
                mailbox.MAGIC,
                one.fields(),
                mailbox.FRAME_BYTES_MAX,
                address,
            )
