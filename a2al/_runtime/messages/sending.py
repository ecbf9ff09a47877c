"""Emptying an agent's outbox, with one sender for each peer that has something to be sent.

`DeliveryManager` hears of commits, and wakes that peer's `_PeerSender`. That drives a `RetryScheduler`, and
starts the attempts that it asks for: `DirectSender` on a connection, and `StoreAndForward` through holders.
"""

import logging
import math
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, nullcontext
from functools import partial

import anyio
from attrs import Factory, frozen

from a2al._base.concurrency import Notifier, TaskScope, WakeTimer
from a2al._db.database import StoreJob
from a2al._net.dht import DhtDriver
from a2al._net.dialler import Dialler
from a2al._net.pool import Pool
from a2al._net.rpc import FAILURES
from a2al._runtime.mailbox.named import NamedMailboxes
from a2al._runtime.messages import transactions
from a2al._runtime.messages.direct import DirectSender
from a2al._runtime.messages.store_and_forward import HoldersOutcome, StoreAndForward
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al.core.addresses import Address
from a2al.core.dht.outputs import RecordPushed, SubscriptionEvent
from a2al.core.dht.records import RecordType
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.machine import Instant
from a2al.core.messages.delivery import (
    WAITING,
    Backlog,
    BacklogCache,
    QueuedLetter,
)
from a2al.core.messages.letters import (
    LetterKind,
)
from a2al.core.messages.retry import CheckProgress, DeliveryMethod, RetryScheduler

IDLE_S = 30.0  # that a peer's task waits for more work, and so goes on knowing that the outbox has none
RETRIES_AT_ONCE_MAX = 64  # direct ones, on a node; a letter's first try does not wait for these
HOLDER_ATTEMPTS_AT_ONCE_MAX = 16  # on a node, for peers that have been found
SEARCHES_AT_ONCE_MAX = 16  # for those peers' records; again, a first try does not wait
RECEIPTS_HELD_MAX_S = 60.0
CLOCK_AWAITED_S = 0.1  # between two looks at whether peers have said how long a letter has left

logger = logging.getLogger("a2al.messages")


@frozen
class DeliveryNetwork:
    """The parts of the network, and the limits on attempts, that all of a node's agents share for letters."""

    dht: DhtDriver
    dialler: Dialler
    pool: Pool
    verifier: DelegationVerifier
    named_mailboxes: NamedMailboxes
    retry_slots: anyio.Semaphore = Factory(lambda: anyio.Semaphore(RETRIES_AT_ONCE_MAX))
    search_slots: anyio.Semaphore = Factory(lambda: anyio.Semaphore(SEARCHES_AT_ONCE_MAX))
    holder_slots: anyio.Semaphore = Factory(lambda: anyio.Semaphore(HOLDER_ATTEMPTS_AT_ONCE_MAX))


class DeliveryManager:
    """Keeps a `_PeerSender` running for each peer that one agent has something to send to."""

    def __init__(self, store: MessageStore, network: DeliveryNetwork, task_scope: TaskScope) -> None:
        self._store = store
        self._network = network
        self._task_scope = task_scope
        self._senders: dict[AID, _PeerSender] = {}
        self._urgency_ended = Notifier()
        self._receipt_holds = 0
        self._held_back: dict[AID, None] = {}  # peers that are owed receipts
        self._release_timer = WakeTimer()

    def handle_commit(self, tx: MessageTransaction) -> None:
        """Start sending what a transaction has queued, and forget the letters that it has ended."""
        departures = self._store.departures
        for _, queued in tx.queued:
            departures.handle_queued(queued.letter.id)
        departures.handle_read(tx.read)
        ended = [sent for sent in tx.status_changes.values() if sent.status not in WAITING] + tx.halted
        for sent in ended:
            departures.handle_ended(sent.id)
        for peer, queued in tx.queued:
            self._sender(peer).handle_queued(queued)
        for sent in ended:
            if sent.peer in self._senders:
                self._senders[sent.peer].handle_ended(sent.id)
        for peer in tx.unparked:
            self._sender(peer).handle_unparked()
        for peer in tx.dirty_peers:
            if self._receipt_holds and peer not in tx.unparked:
                self._held_back[peer] = None
                self._release_timer.wake_by(anyio.current_time() + RECEIPTS_HELD_MAX_S)
            else:
                self.wake(peer, urgent=True)

    def wake(self, peer: AID, *, urgent: bool) -> None:
        """Have the outbox read again for the peer, and send what is there."""
        sender = self._sender(peer)
        sender.invalidate_backlog()
        sender.handle_work(urgent=urgent)

    def handle_joined(self) -> None:
        """We are back on the network, or our clock has been set, so each peer is worth another try."""
        for peer, sender in list(self._senders.items()):
            sender.invalidate_backlog()
            self._network.dialler.handle_sign_of_life(peer)

    @contextmanager
    def holding_receipts(self) -> Iterator[None]:
        """Gather receipts while mail is coming in page by page. A dial for each page would crowd it out."""
        self._receipt_holds += 1
        try:
            yield
        finally:
            self._receipt_holds -= 1
            if not self._receipt_holds:
                self._release_timer.wake()

    async def keep_releasing_receipts(self) -> None:
        """Send the gathered receipts when the last hold ends, or when they have waited long enough."""
        while True:
            await self._release_timer.wait()
            self._release_receipts()

    async def flushed(self) -> None:
        """Wait until each letter has left, or has been tried by every method."""
        self._release_receipts()
        while any(sender.is_urgent for sender in self._senders.values()):
            await self._urgency_ended.wait()

    def is_urgent(self, peer: AID) -> bool:
        """Whether a letter to the peer has neither left nor been tried by every method."""
        return self._store.agent_store.is_open and peer in self._senders and self._senders[peer].is_urgent

    async def tried(self, peer: AID) -> None:
        """Do as `flushed` does, for one peer."""
        while self.is_urgent(peer):
            await self._urgency_ended.wait()

    def close(self) -> None:
        """End the waits of `tried`."""
        self._urgency_ended.notify()

    def _release_receipts(self) -> None:
        while self._held_back:
            peer, _ = self._held_back.popitem()
            self.wake(peer, urgent=True)

    def _sender(self, peer: AID) -> "_PeerSender":
        """The peer's sender, which is started if it is not running."""
        if peer not in self._senders:
            self._senders[peer] = _PeerSender(
                peer, self._store, self._network, self._task_scope, self._urgency_ended
            )
            self._task_scope.start(partial(self._run_sender, peer))
        return self._senders[peer]

    async def _run_sender(self, peer: AID) -> None:
        await self._senders[peer].run()
        del self._senders[peer]


class _PeerSender:
    """Drives one peer's `RetryScheduler`, and so sends its letters and receipts, directly or through holders.

    It drains the scheduler as soon as it has fed it, where a `MachineLoop` would wait for the next turn of
    the event loop. A letter's commit thus wakes the task that sends it, with no turn between.
    """

    def __init__(
        self,
        peer: AID,
        store: MessageStore,
        network: DeliveryNetwork,
        task_scope: TaskScope,
        urgency_ended: Notifier,
    ) -> None:
        self._peer = peer
        self._store = store
        self._network = network
        self._task_scope = task_scope
        self._urgency_ended = urgency_ended
        self._scheduler = RetryScheduler(store.environment.random)
        self._cache = BacklogCache()
        self._direct = DirectSender(peer, store, network.pool)
        self._holders = StoreAndForward(
            peer, store, network.dht, network.pool, network.verifier, network.named_mailboxes
        )
        self._holders_scope = anyio.CancelScope()
        self._slot_wait = anyio.CancelScope()
        self._timer = WakeTimer()
        self._is_direct_due = False
        self._has_ended = False
        self._direct_changed = Notifier()
        self._subscription = ExitStack()
        self._is_subscribed = False
        self._idle_until = math.inf

    @property
    def is_urgent(self) -> bool:
        return self._scheduler.is_urgent

    async def run(self) -> None:
        """Serve the scheduler's deadlines, until there has been nothing to do for `IDLE_S`."""
        self._task_scope.start(self._keep_attempting_direct)
        with self._subscription, self._network.dialler.expecting(self._peer, self._handle_sign_of_life):
            while not self._scheduler.is_idle or anyio.current_time() < self._idle_until:
                self._scheduler.handle_timeout(self._now())
                self._drain(is_activity=False)
                await self._timer.wait()
        self._has_ended = True
        self._direct_changed.notify()

    def handle_queued(self, queued: QueuedLetter) -> None:
        self._cache.add(queued)
        self.handle_work(urgent=queued.letter.kind is not LetterKind.PULL)

    def handle_ended(self, id: str) -> None:
        """A letter has left the outbox. Unless our direct attempt did that, those behind it may now move."""
        self._cache.remove(id)
        if not self._scheduler.is_sending_directly:
            self.handle_work(urgent=False)

    def handle_unparked(self) -> None:
        """Letters have entered the backlog ahead of some that mailboxes already have."""
        self._holders.forget_deposits()

    def handle_work(self, *, urgent: bool) -> None:
        self._scheduler.handle_work(self._now(), urgent=urgent)
        if urgent:
            self._slot_wait.cancel()
        self._drain()

    def invalidate_backlog(self) -> None:
        self._cache.invalidate()

    def _drain(self, *, is_activity: bool = True) -> None:
        """Carry out what the scheduler asks for. With `is_activity`, the task lives for another `IDLE_S`."""
        now = self._now()
        if self._is_subscribed and not self._scheduler.wants_subscription:
            self._is_subscribed = False
            self._subscription.close()
        while outputs := self._scheduler.drain(now):
            for output in outputs:
                match output:
                    case DeliveryMethod.DIRECT:
                        self._is_direct_due = True
                        self._direct_changed.notify()
                    case DeliveryMethod.HOLDERS:
                        self._task_scope.start(self._attempt_holders)
                    case CheckProgress():
                        self._check_progress(now)
        if is_activity:
            self._idle_until = now.mono + IDLE_S
        self._timer.wake_by(self._idle_until if self._scheduler.is_idle else self._scheduler.deadline)
        if not self._scheduler.is_urgent:
            self._urgency_ended.notify()

    def _check_progress(self, now: Instant) -> None:
        has_progressed = self._direct.has_progressed()
        self._scheduler.handle_progress_checked(now, has_progressed=has_progressed)
        if has_progressed:
            self._holders_scope.cancel()  # copies for holders would only take a slow link from the batch

    async def _keep_attempting_direct(self) -> None:
        """Make each direct attempt that is due. To wake this task takes far less time than to start one."""
        while not self._has_ended:
            if self._is_direct_due:
                self._is_direct_due = False
                await self._attempt_direct()
            else:
                await self._direct_changed.wait()

    async def _attempt_direct(self) -> None:
        slot = nullcontext() if self._scheduler.is_urgent else self._network.retry_slots
        try:
            async with slot:
                # There must be no wait between finding the outbox empty and saying so, or a letter that was
                # queued meanwhile would be forgotten.
                if await self._send_backlog():
                    self._scheduler.handle_all_sent()
                else:
                    self._scheduler.handle_peer_full(self._now())
        except FAILURES as error:
            logger.info("Messages to %s stay in the outbox: %s", self._peer, str(error) or "it is silent")
            self._scheduler.handle_unreachable(self._now())
        self._drain()

    async def _send_backlog(self) -> bool:
        """Send batch after batch. Return True once nothing is left, or False if the peer's inbox is full."""
        while True:
            backlog = await self._read_backlog()
            if backlog.is_empty:
                return True
            reading = self._store.agent_context.clock.read()
            if transactions.overdue_ids(backlog, reading):
                self._cache.invalidate()  # so that they are read again, which expires them
            elif any(
                queued.deadline and queued.deadline.awaits_peers(reading.moment) for queued in backlog.letters
            ):
                self._cache.invalidate()
                await anyio.sleep(CLOCK_AWAITED_S)
            elif await self._direct.send(backlog) or await self._send_cancels():
                self._scheduler.handle_batch_sent(self._now())
            else:
                return False

    async def _send_cancels(self) -> bool:
        """Let cancellations pass the letters that a full inbox has refused. Return whether any has gone."""
        cancels = await self._store.run(partial(transactions.read_cancels, peer=self._peer), on_loop=True)
        return not cancels.is_empty and await self._direct.send(cancels)

    async def _read_backlog(self) -> Backlog:
        """Return the next batch. An empty one comes only from the cache, which has heard of every commit."""

        def fill_cache(job: StoreJob[Backlog]) -> None:
            if job.error is None:
                self._cache.reset(job.result)

        while True:
            if cached := self._cache.backlog:
                return cached
            read = partial(transactions.read_backlog, peer=self._peer)
            backlog = await self._store.run(read, then=fill_cache, on_loop=True)
            if not backlog.is_empty:
                return backlog

    async def _attempt_holders(self) -> None:
        outcome = HoldersOutcome()
        if self._scheduler.wants_subscription and not self._is_subscribed:
            self._is_subscribed = True
            subscription = self._network.dht.subscribed(node_id(self._peer), self._handle_dht_event)
            self._subscription.enter_context(subscription)
        try:
            if not self._network.dialler.quic.machine.hosts(self._peer):  # a local agent needs no holder
                with anyio.CancelScope() as self._holders_scope:
                    outcome = await self._holders.store(self._search_slot(), self._network.holder_slots)
        except FAILURES as error:
            logger.info("Messages to %s were not left with holders: %r", self._peer, error)
        self._scheduler.handle_holders_done(self._now(), outcome.need, all_held=outcome.all_held)
        self._drain()

    @asynccontextmanager
    async def _search_slot(self) -> AsyncIterator[None]:
        """Wait for a turn to look for the peer, but only for as long as no new letter waits behind that."""
        async with AsyncExitStack() as stack:
            if not self._scheduler.is_urgent:
                with anyio.CancelScope() as self._slot_wait:
                    await stack.enter_async_context(self._network.search_slots)
            yield

    def _handle_dht_event(self, event: SubscriptionEvent) -> None:
        """A newer record of the peer's address shows that it is back."""
        if not isinstance(event, RecordPushed) or event.verified.record.type != RecordType.ENDPOINT:
            return
        if self._holders.learn_endpoint(event.verified):
            self._network.dialler.handle_sign_of_life(self._peer)

    def _handle_sign_of_life(self, addresses: Sequence[Address]) -> None:
        self._scheduler.handle_sign_of_life(self._now())
        self._drain(is_activity=False)

    def _now(self) -> Instant:
        return self._store.environment.now()
