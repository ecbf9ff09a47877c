"""The drivers of the machines in `a2al.core.rooms.scheduling`, which keep one replica in step with others.

`Replicator` drives `Replication`, and drives a `SyncRound` when a user waits. `RoomMaintenance` drives
`MaintenanceScheduler`.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

import anyio
from attrs import evolve

from a2al._base.concurrency import Notifier, TaskScope, WakeTimer, open_tasks
from a2al._base.errors import NodeClosed, PeerUnreachable, StorageFailed
from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._net.rpc import FAILURES
from a2al._net.stream import AsyncStream
from a2al._runtime.agent_store import Transaction
from a2al._runtime.rooms import rooms_sql
from a2al._runtime.rooms.replica import ExtraWork, Replica
from a2al._runtime.rooms.stream import IDLE_S, SyncStream
from a2al.core.dht.records import RecordType
from a2al.core.errors import InvalidIdentity, TooLarge
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.delegation import Delegation
from a2al.core.machine import Instant
from a2al.core.messages.letters import LetterSupport
from a2al.core.quic.pool_policy import Traffic
from a2al.core.rooms import frames
from a2al.core.rooms.entries import AuthorKey
from a2al.core.rooms.letters import Coverage
from a2al.core.rooms.membership import WRITERS
from a2al.core.rooms.scheduling import (
    STAGGER_S,
    AbandonMissing,
    AskForMissing,
    LogKeys,
    MaintenanceScheduler,
    Replication,
    SyncRound,
)
from a2al.core.rooms.sessions import SyncRefused, SyncSession, make_have

STREAMS_MAX = 4  # that one peer has dialled; each may hold a whole frame, and a list of the whole room
MAINTENANCE_RETRY_S = 60.0

SyncOutcomes = dict[AID, Exception | None]  # for each peer, why a sync with it failed, or None if it did not

logger = logging.getLogger("a2al.rooms")


class ReplicatorListener:
    """What a `Replicator` tells of the members that it meets. This one ignores it all."""

    def handle_answer(self, delegation: Delegation, support: LetterSupport) -> None:
        """A stream has opened with the peer that has this key."""

    def handle_confirmed(self) -> None:
        """A peer has confirmed more entries."""

    def handle_coverage(self, member: bytes, coverage: Coverage) -> None:
        """A peer has said whom it covers."""

    def handle_stream_ended(self, member: bytes) -> None:
        """A stream that was answered has ended."""

    def handle_news(self) -> None:
        """A dial has begun or ended."""

    def take_unsaved(self) -> ExtraWork | None:
        """Give work that is to share the commit of a peer's count."""
        return None


class Replicator:
    """The owner of one replica's sync streams: those that it dials, and those that peers do.

    It dials nobody of its own accord until `run` has started. `progressed` is notified as peers confirm
    entries. Each of `on_synced` is called when a stream ends with the peer having no more to give.
    """

    def __init__(
        self,
        replica: Replica,
        hints: Sequence[bytes],
        peer_counts: dict[bytes, int],
        pool: Pool,
        task_scope: TaskScope,
    ) -> None:
        random = replica.agent_store.environment.random
        self.machine = Replication(replica.link.room, replica.me, hints, random)
        self.progressed = Notifier()
        self.on_synced: list[Callable[[Instant], None]] = []
        self.listener = ReplicatorListener()
        self._coverage: Coverage | None = None
        self._replica = replica
        self._saved_counts = peer_counts
        self._pool = pool
        self._task_scope = task_scope
        self._streams: list[SyncStream] = []
        self._accepted: dict[bytes, list[AsyncStream]] = {}  # by peer; the first few are served
        self._timer = WakeTimer()
        self._is_running = False
        replica.on_change.append(self.step)

    def peer_count(self, peer: bytes) -> int | None:
        """How many entries the peer's replica had when it last said."""
        count = self.machine.sync_state(peer).count
        return self._saved_counts.get(peer) if count is None else count

    def candidates(self) -> list[bytes]:
        """List all that could be synced with, in the order to try them."""
        return self.machine.candidates(self._replica.history.membership)

    def streaming(self) -> set[bytes]:
        """The peers that have answered a stream that is still open."""
        return {stream.peer for stream in self._streams}

    def announce(self, coverage: Coverage) -> None:
        """Tell the members that we sync with, now and later, for whom we have left entries."""
        if coverage != self._coverage:
            self._coverage = coverage
            for stream in self._streams:
                stream.announce(coverage)

    async def run(self, delay_s: float = 0.0) -> None:
        """Drive the machine until cancelled. If that is being done already, return."""
        if delay_s:
            await anyio.sleep(delay_s)
        if not self._is_running:
            self._is_running = True
            while True:
                self.step()
                await self._timer.wait()

    def step(self) -> None:
        """Start the dials that are due, and end the streams that are not needed. Call it after any input."""
        if not self._is_running:
            return
        history = self._replica.history
        self.machine.handle_history(history.membership, len(history.graph.placed))
        for output in self.machine.drain(self._replica.now()):
            self._task_scope.start(partial(self._dial_in_background, output.peer))
            self.listener.handle_news()
        diallers = {stream.peer for stream in self._streams if not stream.dialled}
        for stream in self._streams:
            is_crossed = stream.dialled and stream.peer in diallers
            if not self.machine.keeps_stream(stream.peer, said_listens=stream.listens, is_crossed=is_crossed):
                stream.end_soon()
        self._timer.wake_by(self.machine.deadline)

    def ask_again(self) -> None:
        """Replace the streams with new ones, which ask for what is missing or unverified."""
        self.machine.ask_again()
        for stream in self._streams:
            stream.end_soon()
        self.step()

    async def sync_now(
        self,
        peers: Sequence[bytes],
        *,
        wanted: int | None = None,
        alternative: Callable[[], Awaitable[bool]] | None = None,
    ) -> SyncOutcomes:
        """Run a `SyncRound`, and say how it went with each peer that has finished.

        If the round is not over in a moment, `alternative` runs beside it. Once that has returned True,
        peers that are silent are not waited for.

        A fault of our own node is raised, since no other peer would do better.
        """
        outcomes: SyncOutcomes = {}
        machine = SyncRound(peers, self._replica.now(), wanted=wanted)
        timer = WakeTimer()

        def handle_answer(peer: bytes) -> None:
            machine.handle_answer(peer)
            timer.wake()

        async def attempt(peer: bytes) -> None:
            try:
                await self._sync_with(peer, partial(handle_answer, peer))
                outcomes[AID(peer)] = None
            except FAILURES as error:
                outcomes[AID(peer)] = error
            machine.handle_ended(peer, is_synced=outcomes[AID(peer)] is None)
            timer.wake()

        async def try_alternative(run: Callable[[], Awaitable[bool]]) -> None:
            await anyio.sleep(STAGGER_S)
            with suppress(*FAILURES):
                if await run():
                    machine.handle_alternative()
                    timer.wake()

        async with open_tasks() as tasks:
            if alternative:
                tasks.start(try_alternative, alternative)
            while True:
                for error in outcomes.values():
                    if isinstance(error, NodeClosed | StorageFailed | InvalidIdentity | TooLarge):
                        raise error
                for output in machine.drain(self._replica.now()):
                    tasks.start(attempt, output.peer)
                if machine.is_over:
                    return outcomes
                timer.wake_by(machine.deadline)
                await timer.wait()

    async def accept(self, quic_stream: AsyncStream) -> None:
        """Serve a stream. A peer with no right to the room gets no bytes, as if there were no such room."""
        history = self._replica.history
        peer = bytes(quic_stream.peer)
        if not history.admits(peer):
            return
        if peer in history.membership.roles:
            quic_stream.connection.set_trusted(True)
        queue = self._accepted.setdefault(peer, [])
        queue.append(quic_stream)
        try:
            await self._wait_for_slot(quic_stream, queue)
            stream = self._begin(quic_stream, b"")
            quic_stream.push()
            await self._run_stream(stream, await stream.receive_have())
        except SyncRefused:
            return
        except TooLarge as error:
            logger.debug("What %s sent was not taken. %s", quic_stream.peer, error)
            quic_stream.abort()  # unless it was closed
        finally:
            queue.remove(quic_stream)
            if len(queue) >= STREAMS_MAX:
                queue[STREAMS_MAX - 1].notify()
            elif not queue:
                del self._accepted[peer]

    async def _sync_with(self, peer: bytes, on_answer: Callable[[], None]) -> None:
        """Run as many streams as it takes to be synced with a peer."""
        session = await self._dial(peer, ends_when_synced=True, on_answer=on_answer)
        while session.wants_more:
            session = await self._dial(peer, ends_when_synced=True, on_answer=on_answer)
        if not session.is_synced:
            raise PeerUnreachable(f"{AID(peer)} stopped part way.", AID(peer))

    async def _dial_in_background(self, peer: bytes) -> None:
        refused = False
        try:
            session = await self._dial(peer, ends_when_synced=False)
            failed = not (session.is_synced or session.wants_more)
        except FAILURES as error:
            logger.debug("%s is not synced with %s: %r", self._replica.link, AID(peer), error)
            failed = True
            refused = isinstance(error, SyncRefused)
        self.machine.handle_dial_ended(peer, self._replica.now(), failed=failed, refused=refused)
        self.listener.handle_news()
        self.progressed.notify()
        self.step()

    async def _dial(
        self, peer: bytes, *, ends_when_synced: bool, on_answer: Callable[[], None] = lambda: None
    ) -> SyncSession:
        """Run one stream to its end, or raise one of `FAILURES`."""
        stream: SyncStream

        def opening(quic_stream: AsyncStream) -> None:
            nonlocal stream
            stream = self._begin(quic_stream, frames.MAGIC + self._replica.link.room)

        agent_context = self._replica.agent_store.agent_context
        agent_context.check_can_sign()
        with await self._pool.ask(agent_context.aid, AID(peer), opening, traffic=Traffic.ROOMS):
            stream.ends_when_synced = ends_when_synced
            session = await stream.receive_have()
            on_answer()
            await self._run_stream(stream, session)
        return session

    async def _wait_for_slot(self, quic_stream: AsyncStream, queue: list[AsyncStream]) -> None:
        if len(queue) <= STREAMS_MAX:
            return
        for stream in self._streams:
            if stream.peer == bytes(quic_stream.peer) and not stream.dialled:
                stream.end_soon()  # it may be left over from before the peer restarted
        with anyio.fail_after(IDLE_S):
            while quic_stream not in queue[:STREAMS_MAX]:
                if fault := quic_stream.raw.read_fault or quic_stream.raw.write_fault:
                    raise quic_stream.lost(fault)
                await quic_stream.changed()

    def _begin(self, quic_stream: AsyncStream, prefix: bytes) -> SyncStream:
        """Write our Have, after the prefix that only a dialler sends."""
        peer = bytes(quic_stream.peer)
        known = self.machine.sync_state(peer)
        listens = peer in self.machine.targets
        ours = make_have(self._replica.history, peer, known, dialled=bool(prefix), listens=listens)
        ours = evolve(ours, takes_letters=True, forgets=self._replica.agent_store.agent_context.is_portable)
        quic_stream.write(prefix + ours.encode())
        return SyncStream(self._replica, quic_stream, known, ours)

    async def _run_stream(self, stream: SyncStream, session: SyncSession) -> None:
        peer = stream.peer

        def report_progress() -> None:
            if self.machine.handle_confirmed(peer, session.confirmed):
                self.progressed.notify()
                self.listener.handle_confirmed()

        self.machine.handle_answer(peer, self._replica.now(), listens=session.listens)
        self.listener.handle_answer(stream.delegation, self.machine.sync_state(peer).support)
        stream.on_coverage = partial(self.listener.handle_coverage, peer)
        if self._coverage:
            stream.announce(self._coverage)
        self._streams.append(stream)
        self.step()
        try:
            await stream.run(session, report_progress)
        finally:
            report_progress()
            self._streams.remove(stream)
            now = self._replica.now()
            self.machine.handle_closed(peer, now, is_synced=session.is_synced, wants_more=session.wants_more)
            if session.is_synced:
                for listener in self.on_synced:
                    listener(now)
            self.listener.handle_stream_ended(peer)
            self._save_peer_count(peer)
            self.progressed.notify()
            self.step()

    def _save_peer_count(self, peer: bytes) -> None:
        replica = self._replica
        count = self.machine.sync_state(peer).count
        if count is not None and count != self._saved_counts.get(peer) and replica.agent_store.is_open:
            self._saved_counts[peer] = count
            also = self.listener.take_unsaved()

            def save(tx: Transaction) -> None:
                rooms_sql.set_peer_count(tx.db, replica.number, peer, count)
                if also:
                    also(tx)

            replica.agent_store.submit(save)


class RoomMaintenance:
    """The task that finds and logs the keys of one replica's authors, and deals with its missing entries."""

    def __init__(self, replica: Replica, replicator: Replicator, dht: DhtDriver) -> None:
        self._machine = MaintenanceScheduler(replica.state, replica.agent_store.environment.random)
        self._replica = replica
        self._replicator = replicator
        self._dht = dht
        self._timer = WakeTimer()
        self._lookup_lock = anyio.Lock()
        replica.on_change.append(self._handle_change)
        replicator.on_synced.append(self._machine.handle_synced)

    async def run(self) -> None:
        with suppress(*FAILURES):  # a crash may have come between keeping a key and trying it
            await self._replica.verify_again(list(self._replica.history.unverified))
        while True:
            try:
                await self.look_up_keys()
                self._step()
            except FAILURES as error:
                logger.info("The maintenance of %s is put off: %r", self._replica.link, error)
                await anyio.sleep(MAINTENANCE_RETRY_S)
                continue
            self._timer.wake_by(self._machine.deadline)
            await self._timer.wait()

    async def look_up_keys(self) -> None:
        """Look for the keys of members whose entries are unverified. Each found may show more members."""
        async with self._lookup_lock:
            while authors := self._machine.due_key_lookups(self._replica.now()):
                await self._look_up(authors)
                self._timer.wake()  # the next lookup has a new time

    async def search_dht(self, author: bytes, found: list[AuthorKey]) -> None:
        """Add to `found` the key that has signed one of the author's records, if it has any."""
        for type in (RecordType.ENDPOINT, RecordType.PROFILE):  # a2ald's holders often have only one of them
            with suppress(NodeClosed):
                for found_record in (await self._dht.search_in_full(node_id(AID(author)), type)).sightings:
                    record = found_record.verified.record
                    found.append(AuthorKey(bytes(record.aid), record.signing_key, record.proof))
                    return

    async def _look_up(self, authors: list[bytes]) -> None:
        """Try this node's own database, then the DHT, and then the other members."""
        replica = self._replica
        await replica.learn(
            await replica.agent_store.run(lambda tx: rooms_sql.keys_elsewhere(tx.db, authors))
        )
        found: list[AuthorKey] = []
        async with anyio.create_task_group() as group:
            for author in authors:
                if author in replica.history.unverified:
                    group.start_soon(self.search_dht, author, found)
        self._machine.handle_looked_up(authors, replica.now())
        await replica.learn(found)
        if any(author in replica.history.unverified for author in authors):
            self._replicator.ask_again()

    def _handle_change(self) -> None:
        history = self._replica.history
        if history.unverified or history.graph.missing or self._replica.authors.unlogged():
            self._timer.wake()

    def _step(self) -> None:
        replica = self._replica
        for job in self._machine.drain(replica.now()):
            match job:
                case AskForMissing():
                    self._replicator.ask_again()
                case AbandonMissing():
                    count = len(replica.history.graph.missing)
                    logger.warning("%s lacks %d entries that no member has given.", replica.link, count)
                    replica.abandon_missing()
                case LogKeys(keys) if replica.role in WRITERS:  # the job before may have placed our removal
                    replica.log_keys(keys)
