"""The driver of one sync stream, which moves frames between a QUIC stream, a session and a replica."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from a2al._base.errors import NodeClosed, StorageFailed
from a2al._net.stream import AsyncStream
from a2al._runtime.rooms.replica import Replica
from a2al.core.errors import TooLarge
from a2al.core.quic.stream import BACKLOG_BYTES
from a2al.core.quic.timeouts import SHARING_S
from a2al.core.rooms.entries import AuthorKey
from a2al.core.rooms.frames import Have, SyncFrame, SyncFrameReader
from a2al.core.rooms.letters import Coverage
from a2al.core.rooms.sessions import LoadEntries, PeerSyncState, SyncRefused, SyncSession, open_session

IDLE_S = 20.0  # after which the dialler ends the stream; the acceptor waits half as long again


class SyncStream:
    """One sync stream with one peer, from the time that our Have has been written.

    It ends when it has been idle, or as soon as both sides are synced if `ends_when_synced` is set.
    """

    def __init__(self, replica: Replica, quic_stream: AsyncStream, known: PeerSyncState, ours: Have) -> None:
        self.peer = bytes(quic_stream.peer)
        self.delegation = quic_stream.connection.peer  # which the handshake has proved
        self.on_coverage: Callable[[Coverage], None] = lambda coverage: None
        self.dialled = quic_stream.raw.is_ours
        self.listens = ours.listens
        self.ends_when_synced = False
        self._replica = replica
        self._quic_stream = quic_stream
        self._known = known
        self._ours = ours
        self._reader = SyncFrameReader()
        self._session: SyncSession | None = None
        self._restart_idle_timer()

    def end_soon(self) -> None:
        if not self.ends_when_synced:
            self.ends_when_synced = True
            self._quic_stream.notify()

    def announce(self, coverage: Coverage) -> None:
        """Tell the peer whom we cover, once the Haves have crossed."""
        if self._session:
            self._session.announce(coverage)
            self._quic_stream.notify()

    async def receive_have(self) -> SyncSession:
        """Read the peer's Have, and make the session that it calls for."""
        frame = await self._read()
        while frame is None:
            if self._has_ended:
                raise SyncRefused
            if not await self._wait(is_synced=False):
                raise TimeoutError
            frame = await self._read()
        theirs = Have.from_first_frame(frame)
        replica = self._replica
        with self._unless_reloaded():
            await replica.learn([AuthorKey(self.peer, self.delegation.key, self.delegation.proof)])
        self._session = open_session(
            replica.history, replica.authors, self.peer, self._known, self._ours, theirs, dialled=self.dialled
        )
        return self._session

    async def run(self, session: SyncSession, on_progress: Callable[[], None]) -> None:
        """Drive the session until the stream ends, and close it."""
        self._replica.on_change.append(self._quic_stream.notify)
        try:
            with self._unless_reloaded():
                await self._exchange(session, on_progress)
        finally:
            self._replica.on_change.remove(self._quic_stream.notify)
        self._quic_stream.close()
        if session.overflow:
            raise session.overflow

    async def _exchange(self, session: SyncSession, on_progress: Callable[[], None]) -> None:
        while True:
            await self._write(session)
            on_progress()
            if session.is_over or (self.ends_when_synced and session.is_synced):
                return
            if frame := await self._read():
                await self._take(session, frame)
            elif self._has_ended:
                session.handle_end()
                return
            elif not await self._wait(is_synced=session.is_synced):
                return

    @contextmanager
    def _unless_reloaded(self) -> Iterator[None]:
        """A replica closes after a failed commit, which a user must not be told is the node's closing."""
        try:
            yield
        except NodeClosed as error:
            self._replica.agent_store.check_open()
            raise StorageFailed(
                f"The sync of {self._replica.link} was cut short: a change to the room could not be saved, "
                "or the agent has left it. Try again."
            ) from error

    @property
    def _has_ended(self) -> bool:
        return self._quic_stream.raw.ended and not self._quic_stream.raw.unread

    async def _take(self, session: SyncSession, frame: SyncFrame) -> None:
        if take := session.handle_frame(frame.type, frame.payload):
            await self._replica.learn_pairs(take.pairs)
            try:
                ids = await self._replica.take(take.wires, session.overflow, more_follow=take.more_follow)
                session.handle_taken(ids)
            except TooLarge as error:
                session.handle_overflow(error)
            if take.coverage:
                self.on_coverage(take.coverage)
            self._restart_idle_timer()
        self._quic_stream.raw.mark_handled()

    async def _write(self, session: SyncSession) -> None:
        """Carry out the session's outputs for as long as the peer keeps up with them."""
        quic_stream = self._quic_stream
        self._replica.check_open()
        while quic_stream.raw.unsent <= BACKLOG_BYTES:
            outputs = session.drain(self._replica.now())
            if not outputs:
                return
            for output in outputs:
                if isinstance(output, LoadEntries):
                    wires = await self._replica.wires(output.ids, output.bytes_max) if output.ids else []
                    session.handle_loaded(wires)
                else:
                    quic_stream.write(output.data)
                    if output.fin:
                        quic_stream.finish()
                    quic_stream.push()

    async def _read(self) -> SyncFrame | None:
        """Read a frame, if a whole one has come. It never waits for the peer."""
        # Reading no further than this frame leaves the rest under the stream's flow control.
        while missing := self._reader.missing_bytes():
            if not self._quic_stream.raw.readable:
                return None
            data = await self._quic_stream.receive(missing)
            if not data:
                return None
            self._reader.feed(data)
        self._restart_idle_timer()
        return self._reader.pop()

    async def _wait(self, *, is_synced: bool) -> bool:
        """Wait for the stream or the replica to change. Return False if it has been idle for too long."""
        stream = self._quic_stream.raw
        # Other rooms' traffic on the connection excuses only a frame that is late.
        sharing_s = 0.0 if is_synced and self._reader.is_empty else SHARING_S
        stream.set_awaited(True)
        try:
            return await self._quic_stream.changed_within(self._idle_timer, sharing_s=sharing_s)
        finally:
            stream.set_awaited(False)

    def _restart_idle_timer(self) -> None:
        self._idle_timer = self._quic_stream.progress_timeout(IDLE_S if self.dialled else 1.5 * IDLE_S)
