"""The driver of one sync stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from a2al._base.errors import NodeClosed, StorageFailed
from a2al._net.stream import AsyncStream
from a2al._runtime.rooms.replica import Replica
from a2al.core.errors import Malformed, TooLarge
from a2al.core.quic.patience import SHARING_S
from a2al.core.quic.stream import BACKLOG_BYTES
from a2al.core.rooms import frames
from a2al.core.rooms.authors import AuthorKey
from a2al.core.rooms.frames import Have, Type
from a2al.core.rooms.sessions import A2aldSession, LiveSession, Load, PeerSyncState, Session

IDLE_S = 20.0  # after which the dialler ends the stream; the acceptor waits half as long again


class Refused(Exception):
    """The peer has no such room, or does not count us in it."""


class SyncStream:
    """It ends when it has been idle, or once both sides are level if `is_brief` is set."""

    def __init__(self, replica: Replica, channel: AsyncStream, known: PeerSyncState, ours: Have) -> None:
        self.peer = bytes(channel.peer)
        self.dialled = channel.connection.dialled
        self.listens = ours.listens
        self.is_brief = False
        self._replica = replica
        self._channel = channel
        self._known = known
        self._ours = ours
        self._buffer = bytearray()
        self._touch()

    def end_soon(self) -> None:
        if not self.is_brief:
            self.is_brief = True
            self._channel.notify()

    async def greet(self) -> Session:
        """Read the peer's Have, after ours has been written."""
        while (frame := await self._read()) is None:
            if self._has_ended:
                raise Refused
            if not await self._wait(is_level=False):
                raise TimeoutError
        if frame[0] != Type.HAVE:
            raise Malformed("the stream does not begin with a Have")
        theirs, replica, grant = Have.read(frame[1]), self._replica, self._channel.connection.peer
        with self._unless_reloaded():
            await replica.learn([AuthorKey(self.peer, grant.key, grant.proof)])
        if theirs.landmarks is None:
            return A2aldSession(
                replica.history, self.peer, self._known, self._ours, theirs, dialled=self.dialled
            )
        return LiveSession(replica.history, replica.authors, self.peer, self._known, theirs)

    async def run(self, session: Session, on_progress: Callable[[], None]) -> None:
        self._replica.on_growth.append(self._channel.notify)
        try:
            with self._unless_reloaded():
                await self._exchange(session, on_progress)
        finally:
            self._replica.on_growth.remove(self._channel.notify)
        self._channel.close()
        if session.overflow:
            raise session.overflow

    async def _exchange(self, session: Session, on_progress: Callable[[], None]) -> None:
        while True:
            await self._write(session)
            on_progress()
            if session.is_over or (self.is_brief and session.is_level):
                return
            if frame := await self._read():
                await self._take(session, *frame)
            elif self._has_ended:
                session.handle_end()
                return
            elif not await self._wait(is_level=session.is_level):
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
        return self._channel.stream.ended and not self._channel.stream.unread

    async def _take(self, session: Session, type: int, payload: bytes) -> None:
        if take := session.handle_frame(type, payload):
            await self._replica.learn_pairs(take.pairs)
            try:
                ids = await self._replica.take(take.wires, session.overflow, more_follow=take.more_follow)
                session.handle_taken(ids)
            except TooLarge as error:
                session.handle_overflow(error)
            self._touch()
        self._channel.stream.settle()

    async def _write(self, session: Session) -> None:
        channel = self._channel
        self._replica.check_open()
        while channel.stream.unsent <= BACKLOG_BYTES and (step := session.drain()):
            if isinstance(step, Load):
                session.handle_loaded(await self._replica.wires(step.ids, step.bytes_max) if step.ids else [])
                continue
            channel.write(step.data)
            if step.fin:
                channel.finish()
            channel.push()

    async def _read(self) -> tuple[int, bytes] | None:
        """A frame, if a whole one has come. It never waits."""
        while True:
            type, size = (
                frames.read_header(self._buffer) if len(self._buffer) >= frames.HEADER_BYTES else (0, 0)
            )
            if not (lacking := frames.HEADER_BYTES + size - len(self._buffer)):
                payload, self._buffer = bytes(self._buffer[frames.HEADER_BYTES :]), bytearray()
                self._touch()
                return type, payload
            if not (self._channel.stream.readable and (data := await self._channel.receive(lacking))):
                return None
            self._buffer += data

    async def _wait(self, *, is_level: bool) -> bool:
        """False if the stream has been idle for too long. Other rooms' traffic excuses only a late frame."""
        stream = self._channel.stream
        sharing_s = 0.0 if is_level and not self._buffer else SHARING_S
        stream.awaited = True
        try:
            return await self._channel.changed_within(self._patience, sharing_s=sharing_s)
        finally:
            stream.awaited = False

    def _touch(self) -> None:
        self._patience = self._channel.patience(IDLE_S if self.dialled else 1.5 * IDLE_S)
