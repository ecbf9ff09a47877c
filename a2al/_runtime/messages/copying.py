"""Keeping copies of an agent's unfinished messages with its holders. It drives a `CopyScheduler`.

Only a portable agent has this: one whose key outlives a node with no data folder. `restoring` fetches the
copies in the agent's next run.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import anyio

from a2al._base.concurrency import Notifier, TaskScope, WakeTimer
from a2al._net.rpc import FAILURES
from a2al._runtime.context import AgentContext
from a2al._runtime.messages.copy_client import CopyClient
from a2al._runtime.messages.sending import DeliveryNetwork
from a2al._runtime.messages.transactions import MessageTransaction
from a2al.core.dht.records import RecordType
from a2al.core.events import ContactChanged
from a2al.core.identity.aid import node_id
from a2al.core.machine import Instant
from a2al.core.messages.contacts import ContactState
from a2al.core.messages.copy_holders import DepositCopies, ReleaseCopies
from a2al.core.messages.copying import CopyScheduler, CopySignal
from a2al.core.messages.delivery import DeliveryStatus

SPACE_AWAITED_S = 30.0  # by stored mail. To leave it costs a second reading of each mailbox
RENEWAL_AWAITED_S = 5.0  # by a handler, for holders to learn that it is about to run

_WARNINGS = {
    CopySignal.NO_HOLDER: (
        "No other node takes copies of the messages for %r, and its node has no data folder. They are "
        "acknowledged all the same, so those that are not done are lost if it stops. Give the node a "
        "`data_dir`, or a seed that runs this library."
    ),
    CopySignal.NO_SPACE: (
        "The holders of %r have no space for more copies of its unfinished messages, and its node has no "
        "data folder. New messages still enter the inbox, but are not acknowledged until some are done."
    ),
    CopySignal.TOO_LARGE: (
        "A message for %r is too large to copy to its holders, and its node has no data folder. It is not "
        "acknowledged until it is done."
    ),
}

logger = logging.getLogger("a2al.messages")


class InboxCopier:
    """Tells one agent's `CopyScheduler` of each commit, and makes the requests that it asks for.

    Attributes:
        scheduler: The machine. Whoever feeds it calls `drain` afterwards.
        client: What makes the requests.
        search_timer: It is woken when the scheduler wants `search` to be called.
        is_restoring: Whether holders may have copies that are not in the inbox yet. Nothing new may enter
            the inbox meanwhile, since it would pass them.
        has_had_messages: Whether any message has entered the inbox in this run.
    """

    def __init__(self, agent_context: AgentContext, network: DeliveryNetwork, task_scope: TaskScope) -> None:
        self.scheduler = CopyScheduler(agent_context.signer, agent_context.environment.random)
        self.client = CopyClient(agent_context, network.pool)
        self.search_timer = WakeTimer()
        self.is_restoring = True
        self.has_had_messages = False
        self._agent_context = agent_context
        self._dht = network.dht
        self._named_mailboxes = network.named_mailboxes
        self._task_scope = task_scope
        self._timer = WakeTimer()
        self._changed = Notifier()
        self._contacts_version = 0
        self._is_closed = False
        agent_context.on_switch.append(self._handle_switch)

    async def keep_copying(self) -> None:
        while True:
            self.drain()
            await self._timer.wait()

    async def search(self) -> None:
        """Look for the agent's holders, and have each that has parcels asked which copies it has."""
        key = node_id(self._agent_context.aid)
        async with self._dht.poll_slots:
            result = await self._dht.search_in_full(key, RecordType.NOTE)
        named = await self._named_mailboxes.ask_all(self._named_mailboxes.own, key)
        nodes = {node.contact: node for node in (*(one.node for one in named), *result.answerers)}
        machine = self._dht.machine
        self._contacts_version = machine.replica_peers.version
        self.scheduler.handle_search(list(nodes.values()), self._now(), has_contacts=bool(machine.contacts))
        self.drain()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition on the scheduler, or raise `NodeClosed` if the agent goes first."""
        while not condition():
            if self._is_closed:
                self._agent_context.check_present()
            await self._changed.wait()

    async def wait_for_copies(self, ids: Sequence[str]) -> None:
        """Wait until these letters may be acknowledged."""
        for id in ids:
            await self.until(partial(self.scheduler.may_acknowledge, id))

    async def wait_while_copying(self, ids: Sequence[str]) -> None:
        """Do as `wait_for_copies` does, but give up at a letter whose copy gets no space for a while."""

        def is_decided(id: str) -> bool:
            return not self.scheduler.is_being_copied(id)

        for id in ids:
            with anyio.move_on_after(SPACE_AWAITED_S):
                await self.wait_for_copies([id])
            await self.until(partial(is_decided, id))
            if not self.scheduler.may_acknowledge(id):
                return

    async def wait_for_renewal(self, id: str, *, and_releases: bool) -> None:
        """Wait, but not for long, until holders have a message's latest copy, or have only that one."""
        scheduler = self.scheduler
        with anyio.move_on_after(RENEWAL_AWAITED_S):
            await self.until(lambda: not scheduler.is_being_renewed(id))
            if and_releases:
                await self.until(lambda: not scheduler.holders.is_busy)

    def handle_counts(self, id: str, suspicion: int, failures: int) -> None:
        self.scheduler.handle_counts(id, suspicion, failures)
        self.drain()

    async def flushed(self) -> None:
        """Wait until each copy and release has been sent, or has been tried."""
        await self.until(lambda: self.scheduler.is_idle)

    def handle_commit(self, tx: MessageTransaction) -> None:
        scheduler = self.scheduler
        now = self._now()
        if tx.received:
            self.has_had_messages = True
        for copy, is_taken in tx.received:
            scheduler.handle_received(copy, now, is_taken=is_taken)
        if (tx.received or tx.finished) and self._contacts_version != self._dht.machine.replica_peers.version:
            scheduler.handle_contacts_changed(now)
        for copy, until in tx.found_in_dht:
            scheduler.handle_in_dht(copy, until, now)
        for answer, question in tx.answered.items():  # before `finished`, which may have the same question
            scheduler.handle_answer_queued(question, answer)
        for id, sent in tx.status_changes.items():
            if sent.status is not DeliveryStatus.QUEUED:
                scheduler.handle_answer_left(id, now)
        for id in tx.finished:
            scheduler.handle_done(id, now)
        for id in tx.dropped_files:
            scheduler.handle_file_dropped(id, now)
        contact_changes = [event for event in tx.events if isinstance(event, ContactChanged)]
        for event in contact_changes:
            scheduler.handle_contact(event.peer, is_contact=event.state is ContactState.MUTUAL)
        has_ended_any = tx.status_changes or tx.finished or tx.dropped_files
        if tx.received or tx.found_in_dht or has_ended_any or contact_changes:
            self.drain()

    def drain(self) -> None:
        """Carry out what the scheduler asks for, and wake those who wait on it."""
        for output in self.scheduler.drain(self._now()):
            match output:
                case DepositCopies() | ReleaseCopies():
                    self._task_scope.start(partial(self._request, output))
                case CopySignal.SEARCH:
                    self.search_timer.wake()
                case _:
                    logger.warning(_WARNINGS[output], self._agent_context.name)
        self._timer.wake_by(self.scheduler.deadline)
        self._changed.notify()

    def close(self) -> None:
        self._is_closed = True
        self._changed.notify()

    async def _request(self, request: DepositCopies | ReleaseCopies) -> None:
        began = anyio.current_time()
        try:
            if isinstance(request, DepositCopies):
                reply = await self.client.deposit(request)
                self.scheduler.handle_deposited(request, reply, anyio.current_time() - began, self._now())
            else:
                await self.client.release(request)
                self.scheduler.handle_released(request)
        except FAILURES as error:
            logger.info("The mailbox at %s did not answer about inbox copies: %r", request.holder.aid, error)
            self.scheduler.handle_failure(request.holder, self._now())
        self.drain()

    def _handle_switch(self) -> None:
        self.scheduler.handle_key(self._agent_context.signer)
        self._timer.wake()

    def _now(self) -> Instant:
        return self._agent_context.environment.now()
