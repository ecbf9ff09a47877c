"""Changing one agent's messages: each change is a transaction, and nobody hears of it before its commit."""

from collections.abc import Callable
from random import Random
from sqlite3 import Connection
from typing import Any, TypeVar

import anyio.lowlevel
from attrs import Factory, define

from a2al._background import Signal
from a2al._clock import ClockReading
from a2al._errors import NodeClosed
from a2al._features.resident import Resident
from a2al._store import correspondents, events
from a2al._store.correspondents import Correspondent
from a2al._store.database import Job, Store
from a2al._store.messages import Sent
from a2al._store.opening import Losses
from a2al._system import System
from a2al.core.events import PeerEvent
from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import Queued

T = TypeVar("T")


@define
class Change:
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
            self._known[peer] = correspondents.load(self.db, self.agent, peer)
        return self._known[peer]

    def save(self, one: Correspondent) -> None:
        if one != self.correspondent(one.peer):
            self._known[one.peer] = self.saved[one.peer] = one
            correspondents.save(self.db, self.agent, one)


class Journal:
    """`listeners` hear of each change, in the order of their commits. `changed` also tells of the close."""

    def __init__(self, resident: Resident, store: Store, system: System, last_seq: int) -> None:
        self.resident = resident
        self.system = system
        self.last_seq = last_seq
        self.listeners: list[Callable[[Change], None]] = []
        self.on_loss: list[Callable[[Losses], None]] = []
        self.changed = Signal()
        self._store = store
        self._closed = False
        store.on_loss.append(self._handle_loss)

    @property
    def is_open(self) -> bool:
        return not self._closed

    def check_open(self) -> None:
        self.resident.check_present()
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
        work: Callable[[Change], T],
        then: Callable[[Job[T]], object] | None = None,
        *,
        brief: bool = False,
    ) -> T:
        """Return once the work is durable. A caller that is cancelled meanwhile does not stop it."""
        self.check_open()
        await anyio.lowlevel.checkpoint_if_cancelled()
        return await self.submit(work, then, brief=brief).wait()

    def submit(
        self,
        work: Callable[[Change], T],
        then: Callable[[Job[T]], object] | None = None,
        *,
        brief: bool = False,
    ) -> Job[T]:
        change: Change
        reading = self.resident.clock.read()

        def transact(db: Connection) -> T:
            nonlocal change
            change = Change(db, self.resident.aid, reading, self.system.random)
            result = work(change)
            if change.events:
                change.last_seq = events.add(db, change.agent, change.events, change.wall)
            return result

        def announce(job: Job[Any]) -> None:
            if self.resident.removed:
                job.error = NodeClosed(f"The agent {self.resident.name!r} has been removed from its node.")
            if not job.error:
                if change.last_seq:
                    self.last_seq = change.last_seq
                    self.changed.notify()
                for listener in self.listeners:
                    listener(change)
            if then:
                then(job)

        return self._store.submit(Job(transact, announce, brief))
