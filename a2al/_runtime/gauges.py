"""Reading a node's connections, peers and queues for the gauges of `a2al._base.metrics`."""

from collections import Counter
from contextlib import suppress
from sqlite3 import Connection

import anyio

from a2al._base import metrics
from a2al._base.errors import StorageFailed
from a2al._db.database import Store
from a2al._net.dht import DhtDriver
from a2al._net.quic import SAME_NODE, QuicDriver
from a2al._runtime.messages import inbox_sql, outbox_sql

SAMPLE_INTERVAL_S = 5.0
OFF_INTERVAL_S = 60.0  # between looks at whether the program has set a meter provider


class GaugeSampler:
    """Reads one node's gauges on its event loop, and leaves the values where the SDK's thread finds them.

    That thread may touch neither the machines nor the database. Nor may it wait for the loop, since a
    program can collect its metrics on the loop itself.
    """

    def __init__(self, store: Store, quic: QuicDriver, dht: DhtDriver) -> None:
        self._store = store
        self._quic = quic
        self._dht = dht
        self._gauges = metrics.NodeGauges()
        self._queues: metrics.Readings = {}
        self._counted_at_writes: int | None = None

    async def keep_sampling(self) -> None:
        with self._gauges:
            while True:
                if metrics.is_global():
                    await self.sample()
                    await anyio.sleep(SAMPLE_INTERVAL_S)
                else:
                    await anyio.sleep(OFF_INTERVAL_S)

    async def sample(self) -> None:
        """Read the gauges now. The queues are counted again only if something has been written."""
        writes = self._store.writes
        if writes != self._counted_at_writes:
            with suppress(StorageFailed):  # which has a metric of its own
                self._queues = await self._store.run(_count_queues)
                self._counted_at_writes = writes
        paths = Counter(local=0, direct=0, relay=0)
        for connection in self._quic.machine.connections:
            if connection.address == SAME_NODE:
                paths["local"] += 1
            else:
                paths["direct" if connection.is_direct else "relay"] += 1
        self._gauges.readings = {
            **self._queues,
            metrics.CONNECTIONS: {(("path", path),): count for path, count in paths.items()},
            metrics.DHT_PEERS: {(): self._dht.peers},
        }


def _count_queues(db: Connection) -> metrics.Readings:
    return {
        metrics.INBOX: {(("state", state),): count for state, count in inbox_sql.count_by_state(db).items()},
        metrics.OUTBOX: {
            (("status", status),): count for status, count in outbox_sql.count_by_status(db).items()
        },
    }
