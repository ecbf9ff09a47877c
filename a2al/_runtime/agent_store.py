"""Transactions on one agent's data, which its messages, rooms and objects all use.

A transaction's events are stored with it, and nobody hears of a change before its commit.
`EventIterator` reads those events back.
"""

from collections.abc import Callable
from random import Random
from sqlite3 import Connection
from typing import TypeVar

import anyio.lowlevel

from a2al._base import arguments
from a2al._base.concurrency import Notifier
from a2al._base.environment import Environment
from a2al._base.errors import NodeClosed
from a2al._base.paging import PagedIterator
from a2al._db.database import Store, StoreJob
from a2al._db.opening import LostRows
from a2al._runtime import events
from a2al._runtime.clock import ClockReading
from a2al._runtime.context import AgentContext
from a2al.core.events import Event, EventsTruncated, PeerEvent
from a2al.core.identity.aid import AID

T = TypeVar("T")

EVENTS_READ_AT_ONCE = 256


class Transaction:
    """One transaction on an agent's data, which is passed to the function that does its work.

    That function may run on the store's thread. It may also run again with a new transaction, if another that
    shared its commit has failed. So it leaves changes in memory until after the commit.

    Attributes:
        db: The connection to run SQL on.
        aid: The agent's AID.
        agent: The same as bytes, which is how rows name the agent.
        clock: The wall clock as it was when the work was submitted.
        random: The node's source of randomness.
        events: The events to store. The work appends to it.
    """

    def __init__(self, db: Connection, aid: AID, clock: ClockReading, random: Random) -> None:
        self.db = db
        self.aid = aid
        self.agent = bytes(aid)
        self.clock = clock
        self.random = random
        self.events: list[PeerEvent] = []
        self._after_commit: list[Callable[[], None]] = []

    @property
    def wall(self) -> float:
        return self.clock.wall

    def after_commit(self, callback: Callable[[], None]) -> None:
        """Have this called on the event loop if the transaction commits, even if its caller is cancelled."""
        self._after_commit.append(callback)


class AgentStore:
    """Runs one agent's transactions on the node's database, in the order in which they are submitted.

    Attributes:
        last_seq: The number of the agent's last committed event.
        changed: It is notified when `last_seq` rises, and at the close.
        on_loss: Each is called with the rows that a repair of the database has given up.
    """

    def __init__(
        self, agent_context: AgentContext, store: Store, environment: Environment, last_seq: int
    ) -> None:
        self.agent_context = agent_context
        self.environment = environment
        self.last_seq = last_seq
        self.changed = Notifier()
        self.on_loss: list[Callable[[LostRows], None]] = []
        self._store = store
        self._closed = False
        store.on_loss.append(self._handle_loss)

    @property
    def is_open(self) -> bool:
        return not self._closed

    def check_open(self) -> None:
        """Raise `NodeClosed` if the node has closed or the agent has been removed."""
        self.agent_context.check_present()
        if self._closed:
            raise NodeClosed("The node has closed. Use it and its agents inside its `async with` block.")

    def close(self) -> None:
        if not self._closed:
            self._store.on_loss.remove(self._handle_loss)
        self._closed = True
        self.changed.notify()

    async def run(
        self,
        work: Callable[[Transaction], T],
        then: Callable[[StoreJob[T]], object] | None = None,
        *,
        on_loop: bool = False,
    ) -> T:
        """Submit the work, and return its result once that is durable. Cancelling does not stop the work."""
        self.check_open()
        await anyio.lowlevel.checkpoint_if_cancelled()
        return await self.submit(work, then, on_loop=on_loop).wait()

    def submit(
        self,
        work: Callable[[Transaction], T],
        then: Callable[[StoreJob[T]], object] | None = None,
        *,
        on_loop: bool = False,
    ) -> StoreJob[T]:
        """Begin a transaction without waiting for it.

        `then` is called on the event loop once the work has failed, or has committed and its `after_commit`
        callbacks have run. `on_loop` is for work that touches a bounded number of rows: see `StoreJob`.
        """
        tx: Transaction
        last_seq = 0
        reading = self.agent_context.clock.read()

        def transact(db: Connection) -> T:
            nonlocal tx, last_seq
            tx = Transaction(db, self.agent_context.aid, reading, self.environment.random)
            result = work(tx)
            last_seq = events.add(db, tx.agent, tx.events, tx.wall) if tx.events else 0
            return result

        def finish(job: StoreJob[T]) -> None:
            if self.agent_context.removed:
                name = self.agent_context.name
                job.error = NodeClosed(f"The agent {name!r} has been removed from its node.")
            if not job.error:
                if last_seq:
                    self.last_seq = last_seq
                    self.changed.notify()
                for callback in tx._after_commit:
                    callback()
            if then:
                then(job)

        return self._store.submit(StoreJob(transact, finish, on_loop))

    def _handle_loss(self, lost: LostRows) -> None:
        for listener in list(self.on_loss):
            listener(lost)


class EventIterator(PagedIterator[Event]):
    """What `agent.events()` returns. It reads from disk, so a slow reader holds up nothing."""

    def __init__(self, agent_store: AgentStore, after: int | None) -> None:
        super().__init__()
        agent_store.check_open()
        self._agent_store = agent_store
        self._after = agent_store.last_seq if after is None else arguments.whole(after, "after")
        if self._after > agent_store.last_seq:
            # The number is from a folder that has been lost, or restored from a backup.
            self._after = agent_store.last_seq
            self._ready.append(EventsTruncated(agent_store.last_seq, missed=0))

    async def _read_or_wait(self) -> None:
        self._agent_store.check_open()
        if self._after < self._agent_store.last_seq:
            await self._read_page(self._after)
        else:
            await self._agent_store.changed.wait()

    async def _read_page(self, after: int) -> None:
        page = await self._agent_store.run(
            lambda tx: events.page(tx.db, tx.agent, after, EVENTS_READ_AT_ONCE), on_loop=True
        )
        if after != self._after:
            return  # another task that shares the iterator has read it
        last_missed = page[0].seq - 1
        if last_missed > after:
            self._ready.append(EventsTruncated(last_missed, missed=last_missed - after))
        self._ready += page
        self._after = page[-1].seq
