"""The rooms that one agent has open: loading each, running its tasks, and dropping it."""

import logging
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import anyio
from attrs import define

from a2al._base.concurrency import BackgroundTasks, Notifier, TaskScope
from a2al._base.errors import NotAMember, StorageFailed
from a2al._db.database import StoreJob
from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._net.rpc import FAILURES, TIMEOUT_S
from a2al._net.stream import AsyncStream
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.messages.transactions import MessageTransaction
from a2al._runtime.objects.store import ObjectReferrer
from a2al._runtime.rooms import entries_sql, posted_files_sql, rooms_sql
from a2al._runtime.rooms.collecting import EntryCollector
from a2al._runtime.rooms.forwarding import EntryForwarder
from a2al._runtime.rooms.mail import RoomMail
from a2al._runtime.rooms.replica import LoadedRoom, Replica
from a2al._runtime.rooms.replicator import Replicator, RoomMaintenance
from a2al._runtime.rooms.rooms_sql import RoomRow
from a2al._runtime.rooms.unsent import UnsentInRoom
from a2al.core.dht.outputs import Joined, SubscriptionEvent
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages.letters import LetterKind
from a2al.core.objects.refs import Attachment, ObjectOffer
from a2al.core.rooms.frames import read_room_id
from a2al.core.rooms.values import RoomLink

RELOAD_DELAY_S = 5.0  # after a failed load, and before a reloaded room dials anyone
RELOAD_INTERVAL_S = 1.0  # between reloads
LEAVING_MAX_S = 7 * 24 * 3600
LEAVING_MIN_S = 3600  # after a restart, since the wall clock may have been slow when the agent left

logger = logging.getLogger("a2al.rooms")


@define
class OpenRoom:
    """One room's replica, with its drivers and their tasks.

    It is replaced after a failed commit, so look it up again after any wait. `left_at` is the Unix time at
    which the agent left, if it has. `joiners` counts the calls that are filling it, which keep it open.
    """

    replica: Replica
    replicator: Replicator
    maintenance: RoomMaintenance
    forwarder: EntryForwarder
    collector: EntryCollector
    task_scope: TaskScope
    left_at: float | None
    joiners: int = 0

    @property
    def has_entries(self) -> bool:
        return len(self.replica.history.graph) > 0

    def start_replicating(self, delay_s: float = 0.0) -> None:
        self.task_scope.start(partial(self.replicator.run, delay_s))
        self.task_scope.start(self.forwarder.run)
        self.task_scope.start(self.collector.run)

    async def leave_letters(self) -> None:
        """Leave the entries that absent members lack, and then the small files that any member does."""
        with suppress(*FAILURES):
            await self.collector.flushed()
        await self.forwarder.flushed()
        with suppress(*FAILURES):
            await self.forwarder.leave_files()

    async def flushed(self) -> None:
        """Wait until what the agent has written is with another member or its holders, or cannot be."""
        replication = self.replicator.machine
        while (
            replication.is_delivering(self.replica.placed_at_last_write) and not self.forwarder.has_left_all()
        ):
            await self.replicator.progressed.wait()

    def close(self) -> None:
        self.task_scope.close()
        self.replica.close()


class RoomManager:
    """The owner of one agent's open rooms.

    Each of `after_erasure` runs when an entry with a file has been erased, and at the start. Each of
    `on_members` is called with the id of a room whose members have changed.
    """

    def __init__(self, agent_store: AgentStore, pool: Pool, dht: DhtDriver, tasks: BackgroundTasks) -> None:
        self.agent_store = agent_store
        self.after_erasure: list[Callable[[], Coroutine[Any, Any, None]]] = []
        self.on_members: list[Callable[[bytes], None]] = []
        self._pool = pool
        self._dht = dht
        self._tasks = tasks
        self._task_scope = TaskScope(tasks)
        self._rooms: dict[bytes, OpenRoom] = {}
        self._loading: set[bytes | None] = set()  # None is every room
        self._opening: list[bytes] = []  # once for each caller of `open`
        self._changed = Notifier()
        self._next_reload_at = 0.0
        self._mail: RoomMail

    def start(self, mail: RoomMail) -> None:
        """Load the rooms. `mail` comes only now, since the agent's messages are built after its rooms."""
        self._mail = mail
        mail.on_kept = self._handle_kept
        mail.messaging.commit_listeners.append(self._handle_message_commit)
        self._loading.add(None)
        self._task_scope.start(partial(self._load, None, 0.0))
        key = node_id(self.agent_store.agent_context.aid)
        self._task_scope.enter(self._dht.subscribed(key, self._handle_dht_event))
        self._handle_erasure()

    def close(self) -> None:
        self._task_scope.close()
        for room in self._rooms.values():
            room.close()
        self._changed.notify()

    async def find(self, id: bytes) -> OpenRoom | None:
        """Return a room once it has loaded. It may be one that the agent is leaving."""
        while None in self._loading or id in self._loading:
            self.agent_store.check_open()
            await self._changed.wait()
        self.agent_store.check_open()
        return self._rooms.get(id)

    async def get(self, id: bytes) -> OpenRoom:
        """Return a room that the agent has joined and not left, or raise `NotAMember`."""
        room = await self.find(id)
        if room is None or room.left_at is not None:
            aid = self.agent_store.agent_context.aid
            raise NotAMember(f"{aid} has not joined the room {id.hex()}, or has left it.")
        return room

    async def listed(self) -> list[OpenRoom]:
        """Return the rooms that the agent has not left, oldest first."""
        reloading = [id for id in self._loading if id]
        await self.find(b"")  # which waits for the first load
        for id in reloading:
            await self.find(id)
        present = (room for room in self._rooms.values() if room.left_at is None)
        return sorted(present, key=lambda room: room.replica.number)

    async def open(self, link: RoomLink) -> OpenRoom:
        """Return a room, even one that is being left, or make an empty one that dials nobody yet."""

        def drop_if_unwanted(job: StoreJob[None]) -> None:
            room = self._rooms.get(link.room) if self.agent_store.is_open else None
            if room and not (room.has_entries or room.joiners or link.room in self._opening):
                self.drop(room)

        self._opening.append(link.room)
        try:
            return await self._open(link)
        except anyio.get_cancelled_exc_class():
            # The job that makes the room goes on, so this empty one comes behind it to clean up.
            self.agent_store.submit(lambda tx: None, drop_if_unwanted)
            raise
        finally:
            self._opening.remove(link.room)

    def begin_join(self, room: OpenRoom) -> None:
        """Keep a room open while it is filled. Call `end_join` afterwards, whatever happens."""
        room.joiners += 1

    def end_join(self, room: OpenRoom, *, keep: bool) -> None:
        """Start replicating a room, or else drop it unless another call is still joining."""
        room.joiners -= 1
        room.replicator.progressed.notify()
        if keep:
            room.start_replicating()
        elif not room.joiners and not room.replica.is_closed:
            self.drop(room)

    def drop(self, room: OpenRoom) -> StoreJob[None]:
        """Close a room, and delete its replica."""
        id = room.replica.link.room
        if self._rooms.get(id) is room:
            del self._rooms[id]
        room.close()
        return self.agent_store.submit(lambda tx: rooms_sql.remove(tx.db, room.replica.number))

    def leave(self, room: OpenRoom) -> StoreJob[None]:
        """Hide the room now, and drop it once another member has all its entries."""
        room.left_at = wall = self.agent_store.environment.wall()
        self._begin_leaving(room, wall)
        return self.agent_store.submit(lambda tx: rooms_sql.set_left(tx.db, room.replica.number, wall))

    def stay(self, room: OpenRoom) -> StoreJob[None]:
        """Undo `leave`."""
        room.left_at = None
        room.replicator.machine.stay()
        return self.agent_store.submit(lambda tx: rooms_sql.set_left(tx.db, room.replica.number, None))

    async def leave_letters(self) -> None:
        """Do so for all rooms at once, since a closing node waits only while something moves."""
        async with anyio.create_task_group() as group:
            for room in self._rooms.values():
                group.start_soon(room.leave_letters)

    async def flushed(self) -> None:
        """Wait until every room's entries are with another member or its holders, or cannot be."""
        for room in list(self._rooms.values()):
            await room.flushed()

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Within the block, no room puts off its letters. At its end, each saves what members have."""
        try:
            with ExitStack() as stack:
                for room in self._rooms.values():
                    room.forwarder.handle_closing()
                    stack.enter_context(room.forwarder.hurrying())
                yield
        finally:
            for room in self._rooms.values():
                room.forwarder.save()

    def unsent(self) -> list[UnsentInRoom]:
        """Note what each room knows of its members, for the warnings that follow a close."""
        return [
            UnsentInRoom(
                room.replica.me,
                room.replica.link,
                room.replica.number,
                room.forwarder.unsent(),
                room.forwarder.other_writers(),
            )
            for room in self._rooms.values()
        ]

    def handle_served(self, peer: AID, object_id: str) -> None:
        """A peer has fetched an object, which may be the small file of one of our entries."""
        if self._rooms and self.agent_store.is_open:
            self.agent_store.submit(
                lambda tx: posted_files_sql.add_fetcher(tx.db, tx.agent, object_id, bytes(peer))
            )

    async def accept(self, quic_stream: AsyncStream) -> None:
        """Hand a peer's sync stream to the room that it names."""
        if room := await self.find(await quic_stream.parse(read_room_id, TIMEOUT_S)):
            with suppress(StorageFailed):  # which the replica has logged
                await room.replicator.accept(quic_stream)

    async def _open(self, link: RoomLink) -> OpenRoom:
        known = await self.find(link.room)

        def work(tx: Transaction) -> tuple[RoomRow, LoadedRoom | None]:
            row = rooms_sql.add(tx.db, tx.agent, link)
            if known and known.replica.number == row.number:
                return row, None
            return row, LoadedRoom.read(tx, row)

        def adopt(job: StoreJob[tuple[RoomRow, LoadedRoom | None]]) -> None:
            if job.error is not None:
                return
            row, loaded = job.result
            if loaded and link.room not in self._rooms:
                self._add(loaded)
            room = self._rooms.get(link.room)
            if room and row.link == link:
                room.replicator.machine.set_hints(row.hints)

        row, _ = await self.agent_store.run(work, adopt)
        if row.link != link:
            raise ValueError(f"This agent has that room as {row.link}, and {link} names another creator.")
        return await self.find(link.room) or await self._open(link)  # it was left, and has just been dropped

    async def _load(self, id: bytes | None, delay_s: float) -> None:
        """Open one stored room, or all. Each starts to dial after `delay_s`."""

        def read(tx: Transaction) -> list[LoadedRoom]:
            return [LoadedRoom.read(tx, row) for row in rooms_sql.listed(tx.db, tx.agent, id)]

        def adopt(job: StoreJob[list[LoadedRoom]]) -> None:
            """This is not left to the task, which would miss what later commits do to the rooms' letters."""
            for loaded in () if job.error else job.result:
                room = self._add(loaded)
                room.start_replicating(delay_s)
                if not room.has_entries:  # a join that was cut short
                    self.drop(room)
                elif room.left_at is not None:
                    self._begin_leaving(room, room.left_at)

        if delay_s:  # a disk that goes on failing must not have us do nothing but reload
            await anyio.sleep(max(0, self._next_reload_at - anyio.current_time()))
            self._next_reload_at = anyio.current_time() + RELOAD_INTERVAL_S
        while True:
            try:
                await self.agent_store.run(read, adopt)
                break
            except StorageFailed as error:
                logger.error("%s", error)
                await anyio.sleep(RELOAD_DELAY_S)
        self._loading.discard(id)
        self._changed.notify()

    def _reload(self, id: bytes) -> None:
        self._rooms.pop(id).close()
        self._loading.add(id)
        self._task_scope.start(partial(self._load, id, RELOAD_DELAY_S))

    def _add(self, loaded: LoadedRoom) -> OpenRoom:
        id = loaded.row.link.room
        task_scope = TaskScope(self._tasks)
        replica = Replica(
            loaded, self.agent_store, partial(self._reload, id), self._handle_erasure, self._mail.withdraw
        )
        replicator = Replicator(replica, loaded.row.hints, loaded.peer_counts, self._pool, task_scope)
        maintenance = RoomMaintenance(replica, replicator, self._dht)
        task_scope.start(maintenance.run)
        if self.on_members:
            task_scope.start(partial(self._keep_watching_members, id, replica))
        forwarder = EntryForwarder(loaded, replica, replicator, self._mail, task_scope)
        collector = EntryCollector(replica, forwarder, self._mail, has_letters=loaded.has_kept_letters)
        room = OpenRoom(
            replica, replicator, maintenance, forwarder, collector, task_scope, loaded.row.left_at
        )
        self._rooms[id] = room
        if not self.agent_store.is_open:
            room.close()
        return room

    async def _keep_watching_members(self, id: bytes, replica: Replica) -> None:
        members = None
        while True:
            latest = replica.history.membership.writers()
            if latest != members:
                members = latest
                for listener in self.on_members:
                    listener(id)
            await replica.committed.wait()

    def _begin_leaving(self, room: OpenRoom, left_at: float) -> None:
        placed = len(room.replica.history.graph.placed)
        room.replicator.machine.leave()
        room.replicator.step()
        room.forwarder.handle_news()
        room.replica.committed.notify()  # so that its followers end
        room.task_scope.start(partial(self._drop_when_delivered, room, left_at, placed))

    async def _drop_when_delivered(self, room: OpenRoom, left_at: float, placed: int) -> None:
        clock = self.agent_store.agent_context.clock
        ends_at = left_at + LEAVING_MAX_S
        began = anyio.current_time()
        while room.replicator.machine.best_confirmed < placed and not room.forwarder.has_any_member_all():
            waited_s = anyio.current_time() - began
            if waited_s >= LEAVING_MAX_S or (waited_s >= LEAVING_MIN_S and clock.has_passed(ends_at)):
                break
            with anyio.move_on_after(LEAVING_MIN_S):
                await room.replicator.progressed.wait()
        while room.joiners:
            await room.replicator.progressed.wait()
        if room.left_at == left_at:  # it has not joined again
            self.drop(room)

    def _handle_kept(self, id: bytes) -> None:
        if room := self._rooms.get(id):
            room.collector.handle_kept()

    def _handle_message_commit(self, tx: MessageTransaction) -> None:
        for sent in tx.status_changes.values():
            if sent.kind is LetterKind.ENTRIES:
                for room in self._rooms.values():
                    room.forwarder.handle_status(sent)

    def _handle_erasure(self) -> None:
        for task in self.after_erasure:
            self._task_scope.start(task)

    def _handle_dht_event(self, event: SubscriptionEvent) -> None:
        if isinstance(event, Joined):
            for room in self._rooms.values():
                room.replicator.machine.handle_back_online()
                room.replicator.step()


class RoomAttachments(ObjectReferrer):
    """What an agent's rooms can tell the objects feature: which entries refer to an object, and members."""

    def __init__(self, room_manager: RoomManager) -> None:
        self._room_manager = room_manager

    def offers(self, tx: Transaction, id: str) -> list[ObjectOffer]:
        offers = []
        for room, content in entries_sql.referring(tx.db, tx.agent, bytes.fromhex(id)):
            attachment, _ = Attachment.described(content.ref, content.body)
            offers.append(ObjectOffer(AID(content.author), attachment, room))
        return offers

    def refers_to(self, tx: Transaction, id: str) -> bool:
        return bool(entries_sql.rooms_referring(tx.db, tx.agent, bytes.fromhex(id), unverified=False))

    def is_posted_in(self, tx: Transaction, id: str, room: bytes) -> bool:
        return room in entries_sql.rooms_referring(tx.db, tx.agent, bytes.fromhex(id), unverified=True)

    async def members(self, room: bytes) -> list[bytes]:
        open_room = await self._room_manager.find(room)
        return open_room.replica.history.membership.writers() if open_room else []
