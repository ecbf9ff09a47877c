"""One agent's messages: putting the parts together, starting them and stopping them."""

from collections.abc import Mapping
from sqlite3 import Connection
from typing import Self

from attrs import Factory, frozen

from a2al._base.concurrency import TaskScope
from a2al._runtime import events_sql
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.messages import inbox_sql, maintenance, outbox_sql, peers_sql
from a2al._runtime.messages.contacts import Contacts
from a2al._runtime.messages.dispatch import Dispatcher
from a2al._runtime.messages.inbound import InboundHandlers
from a2al._runtime.messages.inbox import Inbox
from a2al._runtime.messages.notes import Notes
from a2al._runtime.messages.outbox import Outbox
from a2al._runtime.messages.polling import MailboxPoller
from a2al._runtime.messages.sending import DeliveryManager, DeliveryNetwork
from a2al._runtime.objects.store import BlobStore
from a2al._runtime.service.access import PolicyStore
from a2al.core.dht.outputs import Joined, SubscriptionEvent
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages.invites import Introduction


@frozen
class Resumed:
    """What an earlier run left. `waiting` says of each peer in the outbox whether a user waits on it."""

    last_seq: int = 0
    introductions: Mapping[AID, Introduction] = Factory(dict)
    waiting: Mapping[AID, bool] = Factory(dict)

    @classmethod
    def recover(cls, db: Connection, aid: AID) -> Self:
        inbox_sql.recover(db, agent := bytes(aid))
        return cls(
            events_sql.last_seq(db, agent), peers_sql.introductions(db, agent), outbox_sql.peers(db, agent)
        )


class Messaging:
    def __init__(
        self,
        agent_store: AgentStore,
        policy_store: PolicyStore,
        blob_store: BlobStore,
        delivery_network: DeliveryNetwork,
        task_scope: TaskScope,
    ) -> None:
        self.agent_store = agent_store
        self.outbox = Outbox(agent_store, blob_store, delivery_network.dialler.failures)
        self.contacts = Contacts(agent_store, self.outbox, delivery_network.dht)
        self._dispatcher = Dispatcher(agent_store)
        self.inbox = Inbox(agent_store, self._dispatcher, self.outbox)
        self.notes = Notes(self.outbox, self.inbox)
        self.doors = InboundHandlers(
            agent_store,
            policy_store,
            delivery_network.authority,
            delivery_network.dialler,
            self._dispatcher.stir,
        )
        self._delivery_network = delivery_network
        self._task_scope = task_scope
        agent_store.listeners.append(self._introduce)  # before the couriers hear of the same change
        self.delivery_manager = DeliveryManager(agent_store, delivery_network, task_scope)

    def start(self, node: AID, resumed: Resumed) -> None:
        agent_context = self.agent_store.agent_context
        self._delivery_network.dialler.introduced[agent_context.aid] = dict(resumed.introductions)
        collector = MailboxPoller(
            self.agent_store,
            self.doors,
            self.delivery_manager,
            self._delivery_network.dht,
            self._delivery_network.pool,
            node,
        )
        for run in (collector.keep_listening, collector.keep_polling, self._dispatcher.keep_time):
            self._task_scope.start(run)
        self._task_scope.start(self.delivery_manager.keep_releasing)
        self._task_scope.start(maintenance.Sweeper(self.agent_store).keep_sweeping)
        self._task_scope.enter(self._delivery_network.dht.watching(node_id(agent_context.aid), self._hear))
        for peer, pressing in resumed.waiting.items():
            self.delivery_manager.resume(peer, pressing=pressing)
        self.agent_store.submit(maintenance.pull)

    def close(self) -> None:
        """Stop sending, and end every wait."""
        for part in (self.agent_store, self._task_scope, self.outbox, self._dispatcher):
            part.close()
        self._delivery_network.dialler.introduced.pop(self.agent_store.agent_context.aid, None)

    def _hear(self, news: SubscriptionEvent) -> None:
        if isinstance(news, Joined):
            self.delivery_manager.handle_joined()
            self.agent_store.submit(maintenance.pull)

    def _introduce(self, change: Transaction) -> None:
        for peer, one in change.saved.items():
            if one.introduction:
                self._delivery_network.dialler.introduced.get(change.aid, {})[peer] = one.introduction
