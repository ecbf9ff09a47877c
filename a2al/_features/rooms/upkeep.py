"""The driver of a replica's `Chores`."""

import logging
from contextlib import suppress

import anyio

from a2al._background import Alarm
from a2al._errors import NodeClosed
from a2al._features.messages.journal import Change
from a2al._features.rooms import writing
from a2al._features.rooms.replica import Replica
from a2al._features.rooms.replicator import Replicator
from a2al._net.dht import DhtDriver
from a2al._net.exchange import FAILURES
from a2al._store import rooms
from a2al.core.dht.records import RecordType
from a2al.core.identity.aid import AID, node_id
from a2al.core.rooms.authors import AuthorKey
from a2al.core.rooms.chores import Chore, Chores
from a2al.core.rooms.membership import WRITERS

RETRY_S = 60.0

logger = logging.getLogger("a2al.rooms")


class Upkeep:
    def __init__(self, replica: Replica, replicator: Replicator, dht: DhtDriver) -> None:
        self._machine = Chores(replica.history, replica.journal.system.random)
        self._replica = replica
        self._replicator = replicator
        self._dht = dht
        self._alarm = Alarm()
        self._hunting = anyio.Lock()
        replica.on_growth.append(self._handle_growth)

    async def run(self) -> None:
        with suppress(*FAILURES):  # a crash may have come between keeping a key and trying it
            await self._replica.verify_again(list(self._replica.history.unverified))
        while True:
            try:
                await self.hunt_keys()
                self._step()
            except FAILURES as error:
                logger.info("The upkeep of %s is put off: %r", self._replica.link, error)
                await anyio.sleep(RETRY_S)
                continue
            self._alarm.ring_by(self._machine.deadline)
            await self._alarm.wait()

    async def hunt_keys(self) -> None:
        """Look for the keys of members whose entries are unverified. Each found may show more members."""
        async with self._hunting:
            while due := self._machine.hunts(anyio.current_time()):
                await self._hunt(due)
                self._alarm.ring()  # the next hunt has a new time

    async def _hunt(self, authors: list[bytes]) -> None:
        def recall(change: Change) -> list[AuthorKey]:
            return [key for author in authors for key in rooms.keys_elsewhere(change.db, author)]

        replica, found = self._replica, list[AuthorKey]()
        await replica.learn(await replica.journal.run(recall))
        async with anyio.create_task_group() as group:
            for author in filter(replica.history.unverified.__contains__, authors):
                group.start_soon(self._search, author, found)
        self._machine.handle_hunted(authors, anyio.current_time())
        await replica.learn(found)
        if not replica.history.unverified.keys().isdisjoint(authors):
            self._replicator.ask_again()

    def _handle_growth(self) -> None:
        history = self._replica.history
        if history.unverified or history.graph.missing or self._replica.authors.unlogged():
            self._alarm.ring()

    async def _search(self, author: bytes, found: list[AuthorKey]) -> None:
        for type in (RecordType.ENDPOINT, RecordType.PROFILE):  # a2ald's holders often have only one of them
            with suppress(NodeClosed):
                for sighting in (await self._dht.survey(node_id(AID(author)), type)).sightings:
                    record = sighting.verified.record
                    found.append(AuthorKey(bytes(record.aid), record.signing_key, record.proof))
                    return

    def _step(self) -> None:
        replica, levelled_at = self._replica, self._replicator.levelled_at
        keys = replica.authors.unlogged() if replica.role in WRITERS else []
        for chore in self._machine.drain(
            anyio.current_time(), levelled_at=levelled_at, has_keys_to_log=bool(keys)
        ):
            match chore:
                case Chore.ASK_AGAIN:
                    self._replicator.ask_again()
                case Chore.FORSAKE:
                    lacking = len(replica.history.graph.missing)
                    logger.warning("%s lacks %d entries that no member has given.", replica.link, lacking)
                    replica.forsake()
                case Chore.LOG_KEYS if replica.role in WRITERS:
                    own = writing.own_key(replica.journal.resident.signer)
                    writing.log_keys(replica, [*[own] * (own not in replica.authors.logged), *keys])
