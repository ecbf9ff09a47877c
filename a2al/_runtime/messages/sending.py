"""Emptying an agent's outbox, with one sender for each peer."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import anyio
from attrs import Factory, frozen

from a2al._base.concurrency import Notifier, TaskScope, WakeTimer
from a2al._db.database import Job
from a2al._net.dht import DhtDriver
from a2al._net.dialler import Dialler
from a2al._net.pool import Pool
from a2al._net.rpc import FAILURES
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.messages import tx_contacts
from a2al._runtime.messages.direct import DirectSender
from a2al._runtime.messages.store_and_forward import Round, StoreAndForward
from a2al.core.addresses import Address
from a2al.core.dht.outputs import RecordPushed, SubscriptionEvent
from a2al.core.dht.records import RecordType
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.verifier import DelegationVerifier
from a2al.core.messages.delivery import WAITING, Backlog, BacklogCache
from a2al.core.messages.letters import Kind
from a2al.core.messages.retry import DeliveryMethod, RetryScheduler

IDLE_S = 30.0  # that a courier waits for more work, knowing that its peer's outbox is empty
RETRIES_AT_ONCE_MAX = 64  # on a node; a letter's first try does not wait for these
ROUNDS_AT_ONCE_MAX = 16
RECEIPTS_HELD_MAX_S = 60.0

logger = logging.getLogger("a2al.messages")


@frozen
class DeliveryNetwork:
    """What all of a node's couriers share."""

    dht: DhtDriver
    dialler: Dialler
    pool: Pool
    authority: DelegationVerifier
    retries: anyio.Semaphore = Factory(lambda: anyio.Semaphore(RETRIES_AT_ONCE_MAX))
    rounds: anyio.Semaphore = Factory(lambda: anyio.Semaphore(ROUNDS_AT_ONCE_MAX))


class DeliveryManager:
    """One agent's couriers, each started when its peer has something to be sent."""

    def __init__(
        self, agent_store: AgentStore, delivery_network: DeliveryNetwork, task_scope: TaskScope
    ) -> None:
        self._agent_store = agent_store
        self._delivery_network = delivery_network
        self._task_scope = task_scope
        self._delivery_manager: dict[AID, _PeerSender] = {}
        self._eased = Notifier()
        self._holds = 0
        self._held_back: dict[AID, None] = {}  # peers that are owed receipts
        self._wants_release = WakeTimer()
        agent_store.listeners.append(self._handle_change)

    def resume(self, peer: AID, *, pressing: bool) -> None:
        """Look at what the outbox has for the peer."""
        (courier := self._courier(peer)).mirror.forget()
        courier.handle_work(pressing=pressing)

    def handle_joined(self) -> None:
        """We are back on the network, or our clock has been set, so each peer is worth another try."""
        for peer, courier in list(self._delivery_manager.items()):
            courier.mirror.forget()
            self._delivery_network.dialler.handle_sign_of_life(peer)

    @contextmanager
    def holding_receipts(self) -> Iterator[None]:
        """Gather receipts while mail is coming in page by page. A dial for each page would crowd it out."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            if not self._holds:
                self._wants_release.wake()

    async def keep_releasing(self) -> None:
        while True:
            await self._wants_release.wait()
            self._release_receipts()

    async def eased(self) -> None:
        """Wait until each letter has left, or has been tried in every way."""
        self._release_receipts()
        while any(courier.schedule.is_pressing for courier in self._delivery_manager.values()):
            await self._eased.wait()

    def _handle_change(self, change: Transaction) -> None:
        for peer, queued in change.queued:
            (courier := self._courier(peer)).mirror.add(queued)
            courier.handle_work(pressing=queued.letter.kind is not Kind.PULL)
        for sent in change.moved.values():
            if sent.status not in WAITING and (found := self._delivery_manager.get(sent.peer)):
                found.handle_departure(sent.id)
        for peer in change.unparked:
            self._courier(peer).holders.deposits.forget()
        for peer in change.stirred:
            if self._holds and peer not in change.unparked:
                self._held_back[peer] = None
                self._wants_release.wake_by(anyio.current_time() + RECEIPTS_HELD_MAX_S)
            else:
                self.resume(peer, pressing=True)

    def _release_receipts(self) -> None:
        while self._held_back:
            self.resume(self._held_back.popitem()[0], pressing=True)

    def _courier(self, peer: AID) -> "_PeerSender":
        async def run() -> None:
            await self._delivery_manager[peer].run()
            del self._delivery_manager[peer]

        if peer not in self._delivery_manager:
            self._delivery_manager[peer] = _PeerSender(
                peer, self._agent_store, self._delivery_network, self._task_scope, self._eased
            )
            self._task_scope.start(run)
        return self._delivery_manager[peer]


class _PeerSender:
    """The task that sends one peer's letters and receipts, directly or by way of holders."""

    def __init__(
        self,
        peer: AID,
        agent_store: AgentStore,
        delivery_network: DeliveryNetwork,
        task_scope: TaskScope,
        eased: Notifier,
    ) -> None:
        self.schedule = RetryScheduler(agent_store.environment.random)
        self.mirror = BacklogCache()
        self._peer = peer
        self._agent_store = agent_store
        self._delivery_network = delivery_network
        self._task_scope = task_scope
        self._eased = eased
        self._direct = DirectSender(agent_store, delivery_network.pool)
        self.holders = StoreAndForward(
            peer, agent_store, delivery_network.dht, delivery_network.pool, delivery_network.authority
        )
        self._timer = WakeTimer()
        self._watch = ExitStack()
        self._is_watching = False
        self._round = anyio.CancelScope()
        self._ends_at = math.inf

    async def run(self) -> None:
        with self._watch, self._delivery_network.dialler.expecting(self._peer, self._handle_sign_of_life):
            while not self.schedule.is_idle or anyio.current_time() < self._ends_at:
                self._step(is_news=False)
                await self._timer.wait()

    def handle_work(self, *, pressing: bool) -> None:
        self.schedule.handle_work(anyio.current_time(), pressing=pressing)
        self._step()

    def handle_departure(self, id: str) -> None:
        """A letter has left the outbox. Unless that was our own doing, those behind it may now move."""
        self.mirror.remove(id)
        if not self.schedule.is_flowing:
            self.handle_work(pressing=False)

    def _step(self, *, is_news: bool = True) -> None:
        now = anyio.current_time()
        if self._is_watching and not self.schedule.wants_watch:
            self._is_watching = False
            self._watch.close()
        if self.schedule.is_check_due(now):
            self._check_direct(now)
        for way in self.schedule.drain(now):
            self._task_scope.start(self._go_direct if way is DeliveryMethod.DIRECT else self._go_round)
        if is_news:
            self._ends_at = now + IDLE_S
        self._timer.wake_by(self._ends_at if self.schedule.is_idle else self.schedule.deadline)
        if not self.schedule.is_pressing:
            self._eased.notify()

    def _check_direct(self, now: float) -> None:
        """While a batch is getting through, copies for holders would only take a slow link from it."""
        has_moved = self._direct.has_moved()
        self.schedule.handle_check(now, has_moved=has_moved)
        if has_moved:
            self._round.cancel()

    async def _go_direct(self) -> None:
        try:
            async with nullcontext() if self.schedule.is_pressing else self._delivery_network.retries:
                emptied = await self._hand_over_all()
                if emptied:  # with no wait since the outbox was seen to be empty
                    self.schedule.handle_all_sent()
                else:
                    self.schedule.handle_peer_full(anyio.current_time())
        except FAILURES as error:
            logger.info("Messages to %s stay in the outbox: %s", self._peer, str(error) or "it is silent")
            self.schedule.handle_unreachable(anyio.current_time())
        self._step()

    async def _hand_over_all(self) -> bool:
        while (backlog := await self._backlog()).letters or backlog.receipts:
            reading = self._agent_store.agent_context.clock.read()
            if any(tx_contacts.is_overdue(reading, q.letter.kind, q.expires_at) for q in backlog.letters):
                self.mirror.forget()  # so that they are read again, and expire
            elif await self._direct.hand_over(self._peer, backlog):
                self.schedule.handle_progress(anyio.current_time())
            else:
                return False
        return True

    async def _backlog(self) -> Backlog:
        def remember(job: Job[Backlog]) -> None:
            if job.error is None:
                self.mirror.reset(job.result)

        while (backlog := self.mirror.backlog) is None:
            backlog = await self._agent_store.run(
                partial(tx_contacts.read_backlog, peer=self._peer), remember, on_loop=True
            )
            if backlog.letters or backlog.receipts:
                break
        return backlog

    async def _go_round(self) -> None:
        outcome = Round()
        if self.schedule.wants_watch and not self._is_watching:
            self._is_watching = True
            self._watch.enter_context(self._delivery_network.dht.watching(node_id(self._peer), self._hear))
        try:
            if not self._delivery_network.dialler.quic.machine.hosts(self._peer):
                with anyio.CancelScope() as self._round:
                    async with self._delivery_network.rounds:
                        outcome = await self.holders.make_round()
        except FAILURES as error:
            logger.info("Messages to %s were not left with holders: %r", self._peer, error)
        self.schedule.handle_left(anyio.current_time(), outcome.need, all_held=outcome.all_held)
        self._step()

    def _hear(self, news: SubscriptionEvent) -> None:
        if isinstance(news, RecordPushed) and news.verified.record.type == RecordType.ENDPOINT:
            known = self.holders.endpoint
            if known is None or news.verified.rank > known.rank:
                self.holders.endpoint = news.verified
                self._delivery_network.dialler.handle_sign_of_life(self._peer)

    def _handle_sign_of_life(self, addresses: Sequence[Address]) -> None:
        self.schedule.handle_sign_of_life(anyio.current_time())
        self._step(is_news=False)
