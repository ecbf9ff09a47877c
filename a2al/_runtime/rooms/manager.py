"""The rooms that one agent has open: loading each, running its tasks, and dropping it."""

import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from attrs import define

from a2al._base.concurrency import BackgroundTasks, Notifier, TaskScope
from a2al._base.errors import NotAMember, StorageFailed
from a2al._db.database import Job
from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._net.rpc import TIMEOUT_S
from a2al._net.stream import AsyncStream
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.rooms import rooms_sql
from a2al._runtime.rooms.maintenance import Upkeep
from a2al._runtime.rooms.replica import Loaded, Replica
from a2al._runtime.rooms.replicator import Replicator
from a2al.core.dht.outputs import Joined, SubscriptionEvent
from a2al.core.errors import Malformed
from a2al.core.identity.aid import node_id
from a2al.core.rooms.entries import ID_BYTES
from a2al.core.rooms.links import Link

RELOAD_PAUSE_S = 5.0
LEAVING_MAX_S = 7 * 24 * 3600
LEAVING_MIN_S = 3600  # after a restart, since the wall clock may have been slow when the agent left

logger = logging.getLogger("a2al.rooms")


@define
class OpenRoom:
    """One open room. It is replaced after a failed commit, so look it up again after any wait."""

    replica: Replica
    replicator: Replicator
    upkeep: Upkeep
    task_scope: TaskScope
    left_at: float | None
    joiners: int = 0

    def close(self) -> None:
        self.task_scope.close()
        self.replica.close()


class RoomManager:
    """Each of `after_erasure` runs when an entry with a file has been erased, and at the start."""

    def __init__(self, agent_store: AgentStore, pool: Pool, dht: DhtDriver, tasks: BackgroundTasks) -> None:
        self.agent_store = agent_store
        self.after_erasure: list[Callable[[], Coroutine[Any, Any, None]]] = []
        self._pool = pool
        self._dht = dht
        self._tasks = tasks
        self._task_scope = TaskScope(tasks)
        self._room_manager: dict[bytes, OpenRoom] = {}
        self._loading: set[bytes | None] = set()  # None is every room
        self._opening: list[bytes] = []  # once for each caller of `open`
        self._changed = Notifier()
        self._rests_until = 0.0

    def start(self) -> None:
        self._loading.add(None)
        self._task_scope.start(partial(self._load, None, 0.0))
        self._task_scope.enter(self._dht.watching(node_id(self.agent_store.agent_context.aid), self._hear))
        self._handle_erasure()

    def close(self) -> None:
        self._task_scope.close()
        for seat in self._room_manager.values():
            seat.close()
        self._changed.notify()

    async def find(self, id: bytes) -> OpenRoom | None:
        """It may be one that the agent is leaving."""
        while None in self._loading or id in self._loading:
            self.agent_store.check_open()
            await self._changed.wait()
        self.agent_store.check_open()
        return self._room_manager.get(id)

    async def get(self, id: bytes) -> OpenRoom:
        if (seat := await self.find(id)) is None or seat.left_at is not None:
            raise NotAMember(
                f"{self.agent_store.agent_context.aid} has not joined the room {id.hex()}, or has left it."
            )
        return seat

    async def listed(self) -> list[OpenRoom]:
        for id in [b"", *filter(None, self._loading)]:
            await self.find(id)
        present = (seat for seat in self._room_manager.values() if seat.left_at is None)
        return sorted(present, key=lambda seat: seat.replica.number)

    async def open(self, link: Link) -> OpenRoom:
        """The room's seat, even if it is being left. A new one dials nobody until `keep_time` is started."""

        def drop_if_unwanted(job: Job[None]) -> None:
            seat = self._room_manager.get(link.room) if self.agent_store.is_open else None
            if seat and not (seat.replica.history.graph or seat.joiners or link.room in self._opening):
                self.drop(seat)

        self._opening.append(link.room)
        try:
            return await self._open(link)
        except anyio.get_cancelled_exc_class():
            self.agent_store.submit(
                lambda change: None, drop_if_unwanted
            )  # behind the job that makes the seat
            raise
        finally:
            self._opening.remove(link.room)

    async def _open(self, link: Link) -> OpenRoom:
        def work(change: Transaction) -> tuple[rooms_sql.Row, Loaded | None]:
            row = rooms_sql.add(change.db, change.agent, link)
            return row, None if known and known.replica.number == row.number else Loaded.read(change, row)

        def adopt(job: Job[tuple[rooms_sql.Row, Loaded | None]]) -> None:
            if job.error is None:
                row, loaded = job.result
                if loaded and link.room not in self._room_manager:
                    self._seat(loaded)
                if (seat := self._room_manager.get(link.room)) and row.link == link:
                    seat.replicator.machine.hints = row.hints

        known = await self.find(link.room)
        row, _ = await self.agent_store.run(work, adopt)
        if row.link != link:
            raise ValueError(f"This agent has that room as {row.link}, and {link} names another creator.")
        return await self.find(link.room) or await self._open(link)  # it was left, and has just been dropped

    def drop(self, seat: OpenRoom) -> Job[None]:
        if self._room_manager.get(id := seat.replica.link.room) is seat:
            del self._room_manager[id]
        seat.close()
        return self.agent_store.submit(lambda change: rooms_sql.remove(change.db, seat.replica.number))

    def leave(self, seat: OpenRoom) -> Job[None]:
        """Hide the room now, and drop it once another member has all its entries."""
        seat.left_at = wall = self.agent_store.environment.wall()
        self._see_off(seat)
        return self.agent_store.submit(
            lambda change: rooms_sql.set_left(change.db, seat.replica.number, wall)
        )

    def stay(self, seat: OpenRoom) -> Job[None]:
        """Undo `leave`."""
        seat.left_at, seat.replicator.machine.is_leaving = None, False
        return self.agent_store.submit(
            lambda change: rooms_sql.set_left(change.db, seat.replica.number, None)
        )

    async def flushed(self) -> None:
        """Wait until what the agent has written lately is with another member, or cannot be."""
        for seat in list(self._room_manager.values()):
            while seat.replicator.machine.is_pressing(seat.replica.written):
                await seat.replicator.progressed.wait()

    async def accept(self, channel: AsyncStream) -> None:
        if seat := await self.find(await channel.parse(_read_id, TIMEOUT_S)):
            with suppress(StorageFailed):  # which the replica has logged
                await seat.replicator.accept(channel)

    async def _load(self, id: bytes | None, delay_s: float) -> None:
        def read(change: Transaction) -> list[Loaded]:
            return [Loaded.read(change, row) for row in rooms_sql.listed(change.db, change.agent, id)]

        if delay_s:  # a disk that goes on failing must not have us do nothing but reload
            await anyio.sleep(max(0, self._rests_until - anyio.current_time()))
            self._rests_until = anyio.current_time() + RELOAD_PAUSE_S / 5
        while True:
            try:
                found = await self.agent_store.run(read)
                break
            except StorageFailed as error:
                logger.error("%s", error)
                await anyio.sleep(RELOAD_PAUSE_S)
        for loaded in found:
            seat = self._seat(loaded)
            seat.task_scope.start(partial(seat.replicator.keep_time, delay_s))
            if not seat.replica.history.graph:  # a join that was cut short
                self.drop(seat)
            elif seat.left_at is not None:
                self._see_off(seat)
        self._loading.discard(id)
        self._changed.notify()

    def _seat(self, loaded: Loaded) -> OpenRoom:
        def reload() -> None:
            self._room_manager.pop(room := loaded.row.link.room).close()
            self._loading.add(room)
            self._task_scope.start(partial(self._load, room, RELOAD_PAUSE_S))

        id, task_scope, replica = (
            loaded.row.link.room,
            TaskScope(self._tasks),
            Replica(loaded, self.agent_store, reload, self._handle_erasure),
        )
        replicator = Replicator(replica, loaded.row.hints, loaded.positions, self._pool, task_scope)
        upkeep = Upkeep(replica, replicator, self._dht)
        task_scope.start(upkeep.run)
        self._room_manager[id] = seat = OpenRoom(replica, replicator, upkeep, task_scope, loaded.row.left_at)
        if not self.agent_store.is_open:
            seat.close()
        return seat

    def _see_off(self, seat: OpenRoom) -> None:
        async def wait_and_drop() -> None:
            assert left_at is not None
            clock, ends_at = self.agent_store.agent_context.clock, left_at + LEAVING_MAX_S
            began = anyio.current_time()
            while seat.replicator.machine.best_confirmed < size:
                waited_s = anyio.current_time() - began
                if waited_s >= LEAVING_MAX_S or (waited_s >= LEAVING_MIN_S and clock.has_passed(ends_at)):
                    break
                with anyio.move_on_after(LEAVING_MIN_S):
                    await seat.replicator.progressed.wait()
            while seat.joiners:
                await seat.replicator.progressed.wait()
            if seat.left_at == left_at:  # it has not joined again
                self.drop(seat)

        left_at, size = seat.left_at, len(seat.replica.history.graph.placed)
        seat.replicator.machine.is_leaving = True
        seat.replicator.step()
        seat.replica.committed.notify()
        seat.task_scope.start(wait_and_drop)

    def _handle_erasure(self) -> None:
        for errand in self.after_erasure:
            self._task_scope.start(errand)

    def _hear(self, news: SubscriptionEvent) -> None:
        if isinstance(news, Joined):
            for seat in self._room_manager.values():
                seat.replicator.machine.handle_back_online()
                seat.replicator.step()


def _read_id(data: bytes, ended: bool) -> tuple[bytes, int] | None:
    if len(data) < ID_BYTES and ended:
        raise Malformed("the room's id is cut short")
    return (data[:ID_BYTES], ID_BYTES) if len(data) >= ID_BYTES else None
