"""The driver of a replica's `MaintenanceScheduler`."""

import logging
from contextlib import suppress

import anyio

from a2al._base.concurrency import WakeTimer
from a2al._base.errors import NodeClosed
from a2al._net.dht import DhtDriver
from a2al._net.rpc import FAILURES
from a2al._runtime.agent_store import Transaction
from a2al._runtime.rooms import rooms_sql, writing
from a2al._runtime.rooms.replica import Replica
from a2al._runtime.rooms.replicator import Replicator
from a2al.core.dht.records import RecordType
from a2al.core.identity.aid import AID, node_id
from a2al.core.rooms.authors import AuthorKey
from a2al.core.rooms.maintenance import MaintenanceJob, MaintenanceScheduler
from a2al.core.rooms.membership import WRITERS

RETRY_S = 60.0

logger = logging.getLogger("a2al.rooms")


class Upkeep:
    def __init__(self, replica: Replica, replicator: Replicator, dht: DhtDriver) -> None:
        self._machine = MaintenanceScheduler(replica.history, replica.agent_store.environment.random)
        self._replica = replica
        self._replicator = replicator
        self._dht = dht
        self._timer = WakeTimer()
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
            self._timer.wake_by(self._machine.deadline)
            await self._timer.wait()

    async def hunt_keys(self) -> None:
        """Look for the keys of members whose entries are unverified. Each found may show more members."""
        async with self._hunting:
            while due := self._machine.hunts(anyio.current_time()):
                await self._hunt(due)
                self._timer.wake()  # the next hunt has a new time

    async def _hunt(self, authors: list[bytes]) -> None:
        def recall(change: Transaction) -> list[AuthorKey]:
            return [key for author in authors for key in rooms_sql.keys_elsewhere(change.db, author)]

        replica, found = self._replica, list[AuthorKey]()
        await replica.learn(await replica.agent_store.run(recall))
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
            self._timer.wake()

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
                case MaintenanceJob.ASK_AGAIN:
                    self._replicator.ask_again()
                case MaintenanceJob.FORSAKE:
                    lacking = len(replica.history.graph.missing)
                    logger.warning("%s lacks %d entries that no member has given.", replica.link, lacking)
                    replica.forsake()
                case MaintenanceJob.LOG_KEYS if replica.role in WRITERS:
                    own = writing.own_key(replica.agent_store.agent_context.signer)
                    writing.log_keys(replica, [*[own] * (own not in replica.authors.logged), *keys])
