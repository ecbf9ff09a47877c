"""What a replica needs unasked: its authors' keys, and an end to waiting for entries that nobody has."""

import logging
import math
from contextlib import suppress

import anyio

from a2al._errors import NodeClosed
from a2al._features.messages.journal import Change
from a2al._features.rooms import writing
from a2al._features.rooms.replica import Replica
from a2al._features.rooms.replicator import Replicator
from a2al._net.dht import DhtDriver
from a2al._net.exchange import FAILURES
from a2al._store import rooms
from a2al._tasks import Alarm
from a2al.core.dht.records import RecordType
from a2al.core.identity.aid import AID, node_id
from a2al.core.rooms.authors import AuthorKey
from a2al.core.rooms.membership import WRITERS, Role

HUNT_PAUSES_S = (2.0, 1800.0)  # the first and the longest; each is twice the last
HUNTS_AT_ONCE_MAX = 16
GAP_PATIENCE_S = 60.0
LOG_DELAY_S = (1.0, 10.0)  # at random, so that one member logs a key and not all of them

logger = logging.getLogger("a2al.rooms")


class Upkeep:
    def __init__(self, replica: Replica, replicator: Replicator, dht: DhtDriver) -> None:
        self._replica = replica
        self._replicator = replicator
        self._dht = dht
        self._alarm = Alarm()
        self._hunts: dict[bytes, tuple[float, float]] = {}  # when next, and the last pause
        self._hunting = anyio.Lock()
        self._gap: tuple[set[bytes], float] = set(), math.inf
        self._asked_at, self._log_at = -math.inf, math.inf
        replica.on_growth.append(self._handle_growth)

    async def run(self) -> None:
        with suppress(*FAILURES):  # a crash may have come between keeping a key and trying it
            await self._replica.verify_again(list(self._replica.history.unverified))
        while True:
            try:
                await self.hunt_keys()
                self._mind_gap()
                self._log_keys()
            except FAILURES as error:
                logger.info("The upkeep of %s is put off: %r", self._replica.link, error)
                await anyio.sleep(GAP_PATIENCE_S)
            await self._alarm.wait()

    async def hunt_keys(self) -> None:
        """Look for the keys of members whose entries are unverified. Each found may show more members."""
        async with self._hunting:
            while due := self._due_authors()[:HUNTS_AT_ONCE_MAX]:
                await self._hunt(due)

    async def _hunt(self, authors: list[bytes]) -> None:
        def recall(change: Change) -> list[AuthorKey]:
            return [key for author in authors for key in rooms.keys_elsewhere(change.db, author)]

        replica, found = self._replica, list[AuthorKey]()
        await replica.learn(await replica.journal.run(recall))
        async with anyio.create_task_group() as group:
            for author in filter(replica.history.unverified.__contains__, authors):
                group.start_soon(self._search, author, found)
        for author in authors:
            pause_s = min(max(2 * self._hunts.get(author, (0, 0))[1], HUNT_PAUSES_S[0]), HUNT_PAUSES_S[1])
            self._hunts[author] = anyio.current_time() + pause_s, pause_s
        await replica.learn(found)
        if not replica.history.unverified.keys().isdisjoint(authors):
            self._replicator.ask_again()

    def _handle_growth(self) -> None:
        history = self._replica.history
        if history.unverified or history.graph.missing or self._replica.authors.unlogged():
            self._alarm.ring()

    def _due_authors(self) -> list[bytes]:
        history, now = self._replica.history, anyio.current_time()
        authors = [author for author in history.unverified if history.standing.role(author) is not Role.NONE]
        times = {author: self._hunts.get(author, (now, 0))[0] for author in authors}
        self._alarm.ring_by(min(times.values(), default=None))
        return [author for author, at in times.items() if at <= now]

    async def _search(self, author: bytes, found: list[AuthorKey]) -> None:
        for type in (RecordType.ENDPOINT, RecordType.PROFILE):  # a2ald's holders often have only one of them
            with suppress(NodeClosed):
                for sighting in (await self._dht.survey(node_id(AID(author)), type)).sightings:
                    record = sighting.verified.record
                    found.append(AuthorKey(bytes(record.aid), record.signing_key, record.proof))
                    return

    def _mind_gap(self) -> None:
        missing, now = self._replica.history.graph.missing, anyio.current_time()
        if not missing or not self._gap[0] & missing.keys():
            self._gap = set(missing), now if missing else math.inf
        if now >= self._gap[1] + GAP_PATIENCE_S and self._replicator.levelled_at >= self._gap[1]:
            logger.warning("%s lacks %d entries that no member has given.", self._replica.link, len(missing))
            self._replica.forsake()
        elif missing:
            if now >= max(self._gap[1], self._asked_at) + GAP_PATIENCE_S / 2:
                self._asked_at = now
                self._replicator.ask_again()
            self._alarm.ring_by(now + GAP_PATIENCE_S / 2)

    def _log_keys(self) -> None:
        replica, now = self._replica, anyio.current_time()
        if replica.role not in WRITERS or not (keys := replica.authors.unlogged()):
            self._log_at = math.inf
            return
        if now >= self._log_at:
            own = writing.own_key(replica.journal.resident.signer)
            writing.log_keys(replica, [*[own] * (own not in replica.authors.logged), *keys])
            self._log_at = math.inf
        self._log_at = min(self._log_at, now + replica.journal.system.random.uniform(*LOG_DELAY_S))
        self._alarm.ring_by(self._log_at)
