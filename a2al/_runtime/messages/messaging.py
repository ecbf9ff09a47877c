"""The owner of one agent's messages, which builds their parts, starts them, and tells them of commits."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from sqlite3 import Connection
from typing import Self

import anyio
from attrs import Factory, frozen

from a2al._base.concurrency import TaskScope, WakeTimer
from a2al._base.errors import StorageFailed
from a2al._runtime import events
from a2al._runtime.agent_store import AgentStore
from a2al._runtime.messages import (
    dead_messages,
    deadlines_sql,
    history_sql,
    inbox_sql,
    outbox_sql,
    peers_sql,
    received_files,
    transactions,
    withdrawals_sql,
)
from a2al._runtime.messages.attempt_log import AttemptLog
from a2al._runtime.messages.consumers import Consumers
from a2al._runtime.messages.contacts import Contacts
from a2al._runtime.messages.copying import InboxCopier
from a2al._runtime.messages.dispatcher import Dispatcher
from a2al._runtime.messages.expiry import Expirer
from a2al._runtime.messages.inbound import InboundHandlers
from a2al._runtime.messages.inbox import Inbox
from a2al._runtime.messages.notes_and_chat import Chat, Notes
from a2al._runtime.messages.outbox import Outbox
from a2al._runtime.messages.polling import MailboxPoller
from a2al._runtime.messages.received_files import ReceivedFiles
from a2al._runtime.messages.receiving import AddInvitation
from a2al._runtime.messages.restoring import InboxRestorer
from a2al._runtime.messages.sending import DeliveryManager, DeliveryNetwork
from a2al._runtime.messages.sent_files import SentFiles
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al._runtime.messages.uploads import MessageUploads
from a2al._runtime.messages.withdrawing import Withdrawer
from a2al._runtime.objects.shared_reading import SharedReader
from a2al._runtime.objects.store import BlobStore
from a2al._runtime.service.access import PolicyStore
from a2al.core.dht.outputs import Joined, SubscriptionEvent
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages.contacts import WAITING_MAX_S, ContactState, Introduction, Transition
from a2al.core.messages.letters import LIFETIME_S
from a2al.core.messages.notes import AGE_MAX_S

FIRST_SWEEP_S = 60.0
SWEEP_INTERVAL_S = 3600.0
SWEEP_AFTER_LETTERS = 100_000  # logged since the last sweep, which bring the next one forward
IDS_KEPT_S = AGE_MAX_S + 24 * 3600

logger = logging.getLogger("a2al.store")


@frozen
class MessagingState:
    """What an earlier run has left of an agent's messages.

    `waiting` has each peer that there is something to send to, and whether that is urgent. `withdrawing` has
    those whose holders are yet to drop something.
    """

    last_seq: int = 0
    introductions: Mapping[AID, Introduction] = Factory(dict)
    waiting: Mapping[AID, bool] = Factory(dict)
    withdrawing: Sequence[AID] = ()
    has_deadlines: bool = False

    @classmethod
    def load(cls, db: Connection, aid: AID) -> Self:
        agent = bytes(aid)
        return cls(
            events.last_seq(db, agent),
            peers_sql.introductions(db, agent),
            outbox_sql.peers(db, agent),
            withdrawals_sql.peers(db, agent),
            deadlines_sql.has_any(db, agent),
        )


class Messaging:
    """All the parts that send, receive and keep one agent's messages.

    `add_invitation` stores an invitation to a room, in the transaction that receives its note. It is handed
    in because rooms are built on messages, so this package cannot import them. For the same reason, each of
    `commit_listeners` is told of every commit.
    """

    def __init__(
        self,
        agent_store: AgentStore,
        policy_store: PolicyStore,
        blob_store: BlobStore,
        delivery_network: DeliveryNetwork,
        task_scope: TaskScope,
        consumers: Consumers,
        add_invitation: AddInvitation,
    ) -> None:
        dht, dialler = delivery_network.dht, delivery_network.dialler
        self._delivery_network = delivery_network
        self._task_scope = task_scope
        self._aid = agent_store.agent_context.aid
        self.agent_store = agent_store
        self.store = MessageStore(agent_store, self, SharedReader(blob_store, policy_store))
        self.outbox = Outbox(self.store, blob_store, dialler.failures, delivery_network.named_mailboxes)
        self.sent_files = SentFiles(self.store, blob_store)
        self._received_files = ReceivedFiles(self.store, blob_store)
        self._uploads = MessageUploads(self.store, blob_store.uploads)
        self.contacts = Contacts(self.store, self.outbox, dht)
        self._dispatcher = Dispatcher(self.store)
        agent_context = agent_store.agent_context
        verifier = delivery_network.verifier
        self._copier = (
            InboxCopier(agent_context, delivery_network, task_scope) if agent_context.is_portable else None
        )
        attempt_log = AttemptLog(self.store, self._copier, self._dispatcher.wake, self._wait_for_holders)
        self.inbox = Inbox(self.store, self._dispatcher, self.outbox, consumers, attempt_log)
        self.notes = Notes(self.outbox, self.inbox)
        self.inbound = InboundHandlers(
            self.store, self._dispatcher, policy_store, verifier, dialler, add_invitation, self._copier
        )
        self._restorer = InboxRestorer(agent_context, self._copier, self.inbound) if self._copier else None
        self.delivery_manager = DeliveryManager(self.store, delivery_network, task_scope)
        self.poller = MailboxPoller(
            agent_context, self.inbound, self.delivery_manager, delivery_network, self._restorer, task_scope
        )
        blob_store.wait_for_mail = self.poller.idle
        self._withdrawer = Withdrawer(self.store, delivery_network, task_scope)
        self._expirer = Expirer(self.store, task_scope, self._dispatcher.wake)
        self.sweeper = _Sweeper(self.store)
        self.commit_listeners: list[Callable[[MessageTransaction], None]] = []

    def chat(self, peer: AID) -> Chat:
        return Chat(peer, self.store, self.outbox)

    def start(self, node: AID, state: MessagingState) -> None:
        """Start the background tasks, and go on sending what the earlier run left. `node` is our own."""
        self._delivery_network.dialler.introduced[self._aid] = dict(state.introductions)
        self._task_scope.start(self.poller.keep_listening)
        self._task_scope.start(partial(self.poller.keep_polling, node))
        self._task_scope.start(self._dispatcher.keep_waking)
        self._task_scope.start(self.delivery_manager.keep_releasing_receipts)
        self._task_scope.start(self.sweeper.keep_sweeping)
        wait_for_holders = self._wait_for_holders if state.has_deadlines else None
        self._task_scope.start(partial(self._expirer.keep_expiring, wait_for_holders))
        if self._copier and self._restorer:
            self._task_scope.start(self._copier.keep_copying)
            self._task_scope.start(self._restorer.keep_restoring)
        self._task_scope.enter(
            self._delivery_network.dht.subscribed(node_id(self._aid), self._handle_dht_event)
        )
        for peer, urgent in state.waiting.items():
            self.delivery_manager.wake(peer, urgent=urgent)
        self._withdrawer.start(node, state.withdrawing)
        self.store.submit(transactions.queue_pulls)

    def handle_commit(self, tx: MessageTransaction) -> None:
        """Tell each part what a transaction has done. This runs on the event loop, in the order of commits.

        It runs even if the transaction's caller has been cancelled, so memory and disk never disagree.
        """
        # Users who wait on a letter hear first, so that their tasks are woken ahead of those that send.
        self.outbox.handle_commit(tx)
        self._dispatcher.handle_commit(tx)
        # An invite's addresses are committed with the request that redeems it. The dialler must have them
        # before that request is sent, since its recipient may have no record to be found by.
        self._share_introductions(tx)
        # Sending starts only here, so nothing leaves before it is on disk.
        self.delivery_manager.handle_commit(tx)
        # These only bring a timer forward, so their place in the order does not matter.
        self._withdrawer.handle_commit(tx)
        self.poller.handle_commit(tx)
        self.sweeper.handle_commit(tx)
        self._expirer.handle_commit(tx)
        self.sent_files.handle_commit(tx)
        self._received_files.handle_commit(tx)
        self._uploads.handle_commit(tx)
        if self._copier:
            self._copier.handle_commit(tx)
        for listener in self.commit_listeners:
            listener(tx)

    async def flushed(self) -> None:
        """Wait for what has been sent to leave. A portable agent also leaves its holders up to date."""
        await self._letters_flushed()
        await self._withdrawer.flushed()

    async def _letters_flushed(self) -> None:
        if not self._copier or not self._copier.has_had_messages:
            await self.delivery_manager.flushed()
            return
        await self.poller.flushed()  # the next run would take again what a mailbox still has
        await self._copier.flushed()
        await self.delivery_manager.flushed()
        await self._copier.flushed()  # an answer that has just left lets its question be released

    def close(self) -> None:
        """Stop sending, and end every wait."""
        self.agent_store.close()  # first, so that the waiters which are woken below find it closed
        self._task_scope.close()
        self.outbox.close()
        self.delivery_manager.close()
        self.poller.close()
        self._dispatcher.close()
        if self._copier:
            self._copier.close()
        self._delivery_network.dialler.introduced.pop(self._aid, None)

    async def _wait_for_holders(self) -> None:
        await self.poller.wait_for_first_check()

    def _handle_dht_event(self, event: SubscriptionEvent) -> None:
        if isinstance(event, Joined):
            self.delivery_manager.handle_joined()
            self._withdrawer.handle_joined()
            self.store.submit(transactions.queue_pulls)

    def _share_introductions(self, tx: MessageTransaction) -> None:
        for peer, row in tx.saved_peers.items():
            # The agent has no entry with the dialler once it has closed.
            if row.introduction and self._aid in self._delivery_network.dialler.introduced:
                self._delivery_network.dialler.introduced[self._aid][peer] = row.introduction


class _Sweeper:
    """Expires and deletes what is old, every hour, or sooner when many letters have been logged.

    Each of `steps` has a transaction of its own.
    """

    def __init__(self, store: MessageStore) -> None:
        self.steps: list[Callable[[MessageTransaction], None]] = [_sweep]
        self._store = store
        self._timer = WakeTimer()
        self._logged = 0

    async def keep_sweeping(self) -> None:
        delay_s = FIRST_SWEEP_S
        while True:
            self._timer.wake_by(anyio.current_time() + delay_s)
            await self._timer.wait()
            self._logged = 0
            delay_s = SWEEP_INTERVAL_S
            try:
                for step in self.steps:
                    await self._store.run(step)
            except StorageFailed as error:
                logger.error("%s", error)

    def handle_commit(self, tx: MessageTransaction) -> None:
        self._logged += tx.logged
        if self._logged >= SWEEP_AFTER_LETTERS:
            self._timer.wake()


def _sweep(tx: MessageTransaction) -> None:
    rows = outbox_sql.overdue(tx.db, tx.agent, tx.wall)
    overdue = [row.id for row in rows if transactions.is_overdue(tx.clock, row.kind, row.expires_at)]
    transactions.expire(tx, overdue)
    _drop_old_requests(tx)
    dead_messages.discard_surplus(tx)
    received_files.sweep(tx)
    inbox_sql.forget_polled(tx.db, tx.agent, tx.clock.cutoff(inbox_sql.POLLED_KEPT_S))
    history_sql.prune(tx.db, tx.agent, tx.clock.cutoff(IDS_KEPT_S))
    outbox_sql.forget_receipts(tx.db, tx.agent, tx.clock.cutoff(LIFETIME_S))
    withdrawals_sql.forget(tx.db, tx.agent, tx.clock.cutoff(LIFETIME_S))
    peers_sql.forget_invites(tx.db, tx.agent, tx.clock.cutoff(IDS_KEPT_S))
    peers_sql.forget_strangers(tx.db, tx.agent)
    inbox_sql.forget_empty_accounts(tx.db, tx.agent)


def _drop_old_requests(tx: MessageTransaction) -> None:
    """Make strangers of the peers whose request, or ours, has waited too long and has not been repeated."""
    cutoff = tx.clock.cutoff(WAITING_MAX_S)
    for row in peers_sql.contacts(tx.db, tx.agent):
        is_pending = row.state in (ContactState.IN_PENDING, ContactState.OUT_PENDING)
        if (
            is_pending
            and row.changed_at < cutoff
            and not history_sql.has_asked(tx.db, tx.agent, row.peer, cutoff)
        ):
            transactions.apply_transition(tx, row.peer, Transition(ContactState.NONE))
