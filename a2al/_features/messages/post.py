"""One agent's messages: putting the parts together, starting them and stopping them."""

from collections.abc import Mapping
from sqlite3 import Connection
from typing import Self

from attrs import Factory, frozen

from a2al._background import Errands
from a2al._features.access import Rulebook
from a2al._features.messages import upkeep
from a2al._features.messages.collector import Collector
from a2al._features.messages.contacts import Contacts
from a2al._features.messages.courier import Couriers, Roads
from a2al._features.messages.dispatch import Dispatcher
from a2al._features.messages.doors import Doors
from a2al._features.messages.inbox import Inbox
from a2al._features.messages.journal import Change, Journal
from a2al._features.messages.notes import Notes
from a2al._features.messages.outbox import Outbox
from a2al._features.objects.shelf import Shelf
from a2al._store import correspondents, events, inbox, outbox
from a2al.core.dht.outputs import Joined, News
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
        inbox.recover(db, agent := bytes(aid))
        return cls(
            events.last_seq(db, agent), correspondents.introductions(db, agent), outbox.peers(db, agent)
        )


class Post:
    def __init__(
        self, journal: Journal, rulebook: Rulebook, shelf: Shelf, roads: Roads, errands: Errands
    ) -> None:
        self.journal = journal
        self.outbox = Outbox(journal, shelf, roads.dialler.failures)
        self.contacts = Contacts(journal, self.outbox, roads.dht)
        self._dispatcher = Dispatcher(journal)
        self.inbox = Inbox(journal, self._dispatcher, self.outbox)
        self.notes = Notes(self.outbox, self.inbox)
        self.doors = Doors(journal, rulebook, roads.authority, roads.dialler, self._dispatcher.stir)
        self._roads = roads
        self._errands = errands
        journal.listeners.append(self._introduce)  # before the couriers hear of the same change
        self.couriers = Couriers(journal, roads, errands)

    def start(self, node: AID, resumed: Resumed) -> None:
        resident = self.journal.resident
        self._roads.dialler.introduced[resident.aid] = dict(resumed.introductions)
        collector = Collector(
            self.journal, self.doors, self.couriers, self._roads.dht, self._roads.pool, node
        )
        for run in (collector.keep_listening, collector.keep_polling, self._dispatcher.keep_time):
            self._errands.start(run)
        self._errands.start(self.couriers.keep_releasing)
        self._errands.start(upkeep.Sweeper(self.journal).keep_sweeping)
        self._errands.enter(self._roads.dht.watching(node_id(resident.aid), self._hear))
        for peer, pressing in resumed.waiting.items():
            self.couriers.resume(peer, pressing=pressing)
        self.journal.submit(upkeep.pull)

    def close(self) -> None:
        """Stop sending, and end every wait."""
        for part in (self.journal, self._errands, self.outbox, self._dispatcher):
            part.close()
        self._roads.dialler.introduced.pop(self.journal.resident.aid, None)

    def _hear(self, news: News) -> None:
        if isinstance(news, Joined):
            self.couriers.handle_joined()
            self.journal.submit(upkeep.pull)

    def _introduce(self, change: Change) -> None:
        for peer, one in change.saved.items():
            if one.introduction:
                self._roads.dialler.introduced.get(change.aid, {})[peer] = one.introduction
