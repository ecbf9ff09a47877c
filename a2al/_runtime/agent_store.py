"""Changing one agent's messages: each change is a transaction, and nobody hears of it before its commit."""

from collections.abc import Callable
from random import Random
from sqlite3 import Connection
from typing import Any, TypeVar

import anyio.lowlevel
from attrs import Factory, define

from a2al._base.concurrency import Notifier
from a2al._base.environment import Environment
from a2al._base.errors import NodeClosed
from a2al._db.database import Job, Store
from a2al._db.opening import Losses
from a2al._runtime import events_sql
from a2al._runtime.clock import ClockReading
from a2al._runtime.context import AgentContext
from a2al._runtime.messages import peers_sql
from a2al._runtime.messages.history_sql import Sent
from a2al._runtime.messages.peers_sql import Correspondent
from a2al.core.events import PeerEvent
from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import Queued

T = TypeVar("T")


@define
class Transaction:
    """A transaction, which may run on the store's thread, and what it has done."""

    db: Connection
    aid: AID
    clock: ClockReading
    random: Random
    events: list[PeerEvent] = Factory(list)
    queued: list[tuple[AID, Queued]] = Factory(list)  # at the end of a peer's outbox
    stirred: set[AID] = Factory(set)  # peers that have something else to be sent
    unparked: set[AID] = Factory(set)  # peers that have letters ahead of some that were sent
    moved: dict[str, Sent] = Factory(dict)  # letters with a new status
    saved: dict[AID, Correspondent] = Factory(dict)
    logged: int = 0
    made_room: bool = False  # in the inbox
    last_seq: int = 0
    _known: dict[AID, Correspondent] = Factory(dict)

    @property
    def agent(self) -> bytes:
        return bytes(self.aid)

    @property
    def wall(self) -> float:
        return self.clock.wall

    def correspondent(self, peer: AID) -> Correspondent:
        if peer not in self._known:
            self._known[peer] = peers_sql.load(self.db, self.agent, peer)
        return self._known[peer]

    def save(self, one: Correspondent) -> None:
        if one != self.correspondent(one.peer):
            self._known[one.peer] = self.saved[one.peer] = one
            peers_sql.save(self.db, self.agent, one)


class AgentStore:
    """`listeners` hear of each change, in the order of their commits. `changed` also tells of the close."""

    def __init__(
        self, agent_context: AgentContext, store: Store, environment: Environment, last_seq: int
    ) -> None:
        self.agent_context = agent_context
        self.environment = environment
        self.last_seq = last_seq
        self.listeners: list[Callable[[Transaction], None]] = []
        self.on_loss: list[Callable[[Losses], None]] = []
        self.changed = Notifier()
        self._store = store
        self._closed = False
        store.on_loss.append(self._handle_loss)

    @property
    def is_open(self) -> bool:
        return not self._closed

    def check_open(self) -> None:
        self.agent_context.check_present()
        if self._closed:
            raise NodeClosed("The node has closed. Use it and its agents inside its `async with` block.")

    def close(self) -> None:
        if not self._closed:
            self._store.on_loss.remove(self._handle_loss)
        self._closed = True
        self.changed.notify()

    def _handle_loss(self, lost: Losses) -> None:
        for listener in list(self.on_loss):
            listener(lost)

    async def run(
        self,
        work: Callable[[Transaction], T],
        then: Callable[[Job[T]], object] | None = None,
        *,
        on_loop: bool = False,
    ) -> T:
        """Return once the work is durable. A caller that is cancelled meanwhile does not stop it."""
        self.check_open()
        await anyio.lowlevel.checkpoint_if_cancelled()
        return await self.submit(work, then, on_loop=on_loop).wait()

    def submit(
        self,
        work: Callable[[Transaction], T],
        then: Callable[[Job[T]], object] | None = None,
        *,
        on_loop: bool = False,
    ) -> Job[T]:
        change: Transaction
        reading = self.agent_context.clock.read()

        def transact(db: Connection) -> T:
            nonlocal change
            change = Transaction(db, self.agent_context.aid, reading, self.environment.random)
            result = work(change)
            if change.events:
                change.last_seq = events_sql.add(db, change.agent, change.events, change.wall)
            return result

        def announce(job: Job[Any]) -> None:
            if self.agent_context.removed:
                job.error = NodeClosed(
                    f"The agent {self.agent_context.name!r} has been removed from its node."
                )
            if not job.error:
                if change.last_seq:
                    self.last_seq = change.last_seq
                    self.changed.notify()
                for listener in self.listeners:
                    listener(change)
            if then:
                then(job)

        return self._store.submit(Job(transact, announce, on_loop))
