"""The driver of one replica's `Replication`: the streams that it dials, and those that peers do."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

import anyio

from a2al._base.concurrency import Notifier, TaskScope, WakeTimer
from a2al._net.pool import Pool
from a2al._net.rpc import FAILURES
from a2al._net.stream import AsyncStream
from a2al._runtime.rooms import rooms_sql
from a2al._runtime.rooms.replica import Replica
from a2al._runtime.rooms.stream import IDLE_S, Refused, SyncStream
from a2al.core.errors import TooLarge
from a2al.core.identity.aid import AID
from a2al.core.rooms import frames, sessions
from a2al.core.rooms.replication import Replication
from a2al.core.rooms.sessions import Session

STREAMS_MAX = 4  # that one peer has dialled; each may hold a whole frame, and a list of the whole room

logger = logging.getLogger("a2al.rooms")


class Replicator:
    """It dials nobody until `keep_time` runs. `progressed` is notified as peers confirm entries."""

    def __init__(
        self,
        replica: Replica,
        hints: Sequence[bytes],
        positions: dict[bytes, int],
        pool: Pool,
        task_scope: TaskScope,
    ) -> None:
        self.machine = Replication(
            replica.link.room, replica.me, hints, replica.agent_store.environment.random
        )
        self.progressed = Notifier()
        self.levelled_at = -math.inf  # when a stream last ended with the peer having no more to give
        self._replica = replica
        self._saved = positions
        self._pool = pool
        self._task_scope = task_scope
        self._streams: list[SyncStream] = []
        self._lines: dict[bytes, list[AsyncStream]] = {}  # each peer's streams; the first few are served
        self._timer = WakeTimer()
        self._is_running = False
        replica.on_growth.append(self.step)

    def position(self, peer: bytes) -> int | None:
        """How many entries the peer's replica had when it last said."""
        return self._saved.get(peer) if (count := self.machine.known(peer).count) is None else count

    async def keep_time(self, delay_s: float = 0.0) -> None:
        if delay_s:
            await anyio.sleep(delay_s)
        if not self._is_running:
            self._is_running = True
            while True:
                self.step()
                await self._timer.wait()

    def step(self) -> None:
        if self._is_running:
            history = self._replica.history
            for peer in self.machine.drain(history.standing, len(history.graph.placed), anyio.current_time()):
                self._task_scope.start(partial(self._dial_unasked, peer))
            accepted = {stream.peer for stream in self._streams if not stream.dialled}
            for stream in self._streams:
                is_crossed = stream.dialled and stream.peer in accepted
                if not self.machine.keeps(stream.peer, said=stream.listens, is_crossed=is_crossed):
                    stream.end_soon()
            self._timer.wake_by(self.machine.deadline)

    def ask_again(self) -> None:
        self.machine.handle_doubt()
        for stream in self._streams:
            stream.end_soon()
        self.step()

    async def accept(self, channel: AsyncStream) -> None:
        """A peer with no right to the room gets no bytes, as if there were no such room."""
        history, peer = self._replica.history, bytes(channel.peer)
        if history.tips_for(peer) or peer == history.creator:
            channel.connection.is_vouched |= peer in history.standing.roles
            (line := self._lines.setdefault(peer, [])).append(channel)
            try:
                await self._wait_for_turn(channel, line)
                stream = self._begin(channel, b"")
                channel.push()
                await self._run(stream, await stream.greet())
            except Refused:
                return
            except TooLarge as error:
                logger.debug("What %s sent was not taken. %s", channel.peer, error)
                channel.abort()  # unless it was closed
            finally:
                line.remove(channel)
                if len(line) >= STREAMS_MAX:
                    line[STREAMS_MAX - 1].notify()
                elif not line:
                    del self._lines[peer]

    async def dial(
        self, peer: bytes, *, brief: bool, on_answer: Callable[[], None] = lambda: None
    ) -> Session:
        """Run one stream. Raise `Refused`, or one of `FAILURES`."""

        stream: SyncStream

        def opening(channel: AsyncStream) -> None:
            nonlocal stream
            stream = self._begin(channel, frames.MAGIC + self._replica.link.room)

        (agent_context := self._replica.agent_store.agent_context).check_can_sign()
        with await self._pool.ask(agent_context.aid, AID(peer), opening):
            stream.is_brief = brief
            session = await stream.greet()
            on_answer()
            await self._run(stream, session)
        return session

    async def _dial_unasked(self, peer: bytes) -> None:
        try:
            session = await self.dial(peer, brief=False)
            failed = not (session.is_level or session.wants_more)
        except (Refused, *FAILURES) as error:
            logger.debug("%s is not synced with %s: %r", self._replica.link, AID(peer), error)
            failed = True
        self.machine.handle_dial_ended(peer, anyio.current_time(), failed=failed)
        self.progressed.notify()
        self.step()

    async def _wait_for_turn(self, channel: AsyncStream, line: list[AsyncStream]) -> None:
        if len(line) <= STREAMS_MAX:
            return
        for stream in self._streams:
            if stream.peer == bytes(channel.peer) and not stream.dialled:
                stream.end_soon()  # it may be left over from before the peer restarted
        with anyio.fail_after(IDLE_S):
            while channel not in line[:STREAMS_MAX]:
                if fault := channel.stream.read_fault or channel.stream.write_fault:
                    raise channel.lost(fault)
                await channel.changed()

    def _begin(self, channel: AsyncStream, prefix: bytes) -> SyncStream:
        known = self.machine.known(peer := bytes(channel.peer))
        ours = sessions.opening(
            self._replica.history, peer, known, dialled=bool(prefix), listens=peer in self.machine.targets
        )
        channel.write(prefix + ours.encode())
        return SyncStream(self._replica, channel, known, ours)

    async def _run(self, stream: SyncStream, session: Session) -> None:
        def report() -> None:
            if self.machine.handle_confirmed(peer, session.confirmed):
                self.progressed.notify()

        peer = stream.peer
        self.machine.handle_answer(peer, anyio.current_time(), listens=session.listens)
        self._streams.append(stream)
        self.step()
        try:
            await stream.run(session, report)
        finally:
            report()
            self._streams.remove(stream)
            now = anyio.current_time()
            self.machine.handle_closed(peer, now, is_level=session.is_level, wants_more=session.wants_more)
            if session.is_level:
                self.levelled_at = now
            self._save_position(peer)
            self.progressed.notify()
            self.step()

    def _save_position(self, peer: bytes) -> None:
        replica, count = self._replica, self.machine.known(peer).count
        if count is not None and count != self._saved.get(peer) and replica.agent_store.is_open:
            self._saved[peer] = count
            replica.agent_store.submit(
                lambda change: rooms_sql.set_position(change.db, replica.number, peer, count)
            )
