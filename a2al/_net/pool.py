"""The connections that we dialled: sharing them, and replacing those that are full, stalled or dead."""

import logging
from collections.abc import Callable
from copy import copy
from itertools import filterfalse

import anyio
from attrs import define

from a2al._base.concurrency import BackgroundTasks, Notifier
from a2al._base.environment import Environment
from a2al._base.errors import NodeClosed, PeerUnreachable
from a2al._net.dht import DhtDriver
from a2al._net.dialler import Dialler
from a2al._net.quic import QuicDriver
from a2al._net.stream import AsyncStream
from a2al.core.addresses import Address
from a2al.core.errors import A2ALError, InvalidIdentity
from a2al.core.identity.aid import AID
from a2al.core.identity.verifier import DelegationVerifier
from a2al.core.quic.connection import Connection, Phase
from a2al.core.quic.events import Closed, StreamsAvailable, Welcomed
from a2al.core.quic.pooling import PeerConnections

ATTEMPTS = 3
ANSWER_TIMEOUT_S = 10.0  # without progress, of the request or of the answer

logger = logging.getLogger("a2al.connections")


@define
class _Dialling:
    done: bool = False
    error: A2ALError | None = None


class _Pair(PeerConnections):
    """All callers share one dial."""

    def __init__(self) -> None:
        super().__init__()
        self.dialling: _Dialling | None = None
        self.changed = Notifier()


class Pool:
    """A node has one each for calls, letters, rooms and objects, so that none can stall another."""

    def __init__(
        self,
        quic: QuicDriver,
        dht: DhtDriver,
        dialler: Dialler,
        authority: DelegationVerifier,
        tasks: BackgroundTasks,
        environment: Environment,
    ) -> None:
        self._quic = quic
        self._dht = dht
        self._dialler = dialler
        self._authority = authority
        self._tasks = tasks
        self._environment = environment
        self._pairs: dict[tuple[AID, AID], _Pair] = {}
        quic.on(StreamsAvailable, self._handle_freed)
        quic.on(Closed, self._handle_closed)

    async def ask(
        self, local: AID, peer: AID, opening: Callable[[AsyncStream], object], at: Address | None = None
    ) -> AsyncStream:
        """A new stream, once the peer has answered what `opening` writes on it. It may write nothing.

        If the connection proves to be dead, as after the peer's restart, another stream is opened. So what
        is written must be safe to deliver twice.
        """
        for _ in range(ATTEMPTS):
            channel, is_answered = await self.open(local, peer, at), False
            try:
                opening(channel)
                is_due = channel.stream.unsent > 0
                channel.push()
                if is_answered := not is_due or await self._answered(channel, at):
                    return channel
            finally:
                if not is_answered:
                    channel.abort()
        reason = channel.connection.engine.failure or "it was silent"
        raise PeerUnreachable(f"{peer} took {ATTEMPTS} streams and answered none: {reason}. Try later.", peer)

    async def open(self, local: AID, peer: AID, at: Address | None = None) -> AsyncStream:
        """A new stream, on a connection that is free or else on a new one."""
        dialling = None
        while True:
            pair = self._pairs.get((local, peer)) or _Pair()
            connection = pair.choose(has_dialled=dialling is not None)
            in_question = [connection] if connection else pair.connections
            if superseded := next(filterfalse(self._is_current, in_question), None):
                self._retire(superseded)
            elif connection is None:
                if dialling and dialling.error:
                    raise copy(dialling.error)
                if not pair.is_full:
                    dialling = self._dial(local, peer, at)
                await self._pairs[local, peer].changed.wait()
            else:
                if pair.wants_better(connection, anyio.current_time()):
                    self._dial(local, peer, at)
                return AsyncStream(self._quic, connection, connection.open_stream())

    async def reach(self, local: AID, peer: AID) -> None:
        """Show that the peer answers now, by a new connection, which then replaces any unused ones."""
        dialling = self._dial(local, peer)
        while not dialling.done:
            await self._pairs[local, peer].changed.wait()
        if dialling.error:
            raise copy(dialling.error)

    def retire_all(self, local: AID) -> None:
        """Make an agent's next calls dial afresh. Calls in progress go on."""
        for pair in [pair for (owner, _), pair in self._pairs.items() if owner == local]:
            for connection in pair.connections[:]:
                self._retire(connection)

    async def _answered(self, channel: AsyncStream, at: Address | None) -> bool:
        """Wait for the peer's first word on a new stream. False means that it is worth asking on another.

        Silence may only mean a busy peer, so the stream is given up just when a new connection succeeds
        and this one is silent still: the peer is there, and no longer knows it.
        """
        connection, stream, dialling = channel.connection, channel.stream, None
        patience = channel.patience(ANSWER_TIMEOUT_S)
        stream.awaited = True
        try:
            while not stream.readable:
                if not connection.is_silent:
                    dialling = None
                elif dialling is None:
                    dialling = self._dial(connection.local, channel.peer, at)
                elif dialling.error:
                    raise copy(dialling.error)
                elif dialling.done:
                    return False
                if not await channel.changed_within(patience):
                    self._retire(connection)
                    return False
        finally:
            stream.awaited = False
        return bool(stream.received or stream.ended or connection.phase is Phase.OPEN)

    def _is_current(self, connection: Connection) -> bool:
        try:
            self._authority.check_current(connection.peer, self._environment.wall())
        except InvalidIdentity:
            return False
        return True

    def _dial(self, local: AID, peer: AID, at: Address | None = None) -> _Dialling:
        self._tasks.check_open()
        pair = self._pairs.setdefault((local, peer), _Pair())
        if pair.dialling is None:
            pair.dialling, pair.dialled_at = _Dialling(), anyio.current_time()
            self._tasks.start(self._run_dial, local, peer, at, pair, pair.dialling)
        return pair.dialling

    async def _run_dial(
        self, local: AID, peer: AID, at: Address | None, pair: _Pair, dialling: _Dialling
    ) -> None:
        try:
            self._add(pair, await self._dialler.dial(local, peer, at))
        except A2ALError as error:
            logger.info("%s", error)
            dialling.error = error
        except anyio.get_cancelled_exc_class():
            dialling.error = NodeClosed(f"The node closed while it was dialling {peer}.")
            raise
        finally:
            dialling.done, pair.dialling = True, None
            for connection in pair.connections:
                connection.wake_streams()
            self._quic.flush_soon()
            self._settle((local, peer))

    def _add(self, pair: _Pair, welcomed: Welcomed) -> None:
        connection, peer = welcomed.connection, welcomed.connection.peer.aid
        if not connection.is_free:
            connection.close("the connection takes no streams")
            raise PeerUnreachable(f"{peer} answered, but {connection.engine.failure}. Try again later.", peer)
        for surplus in pair.add(connection, self._pairs.values()):
            surplus.close("the connection is unused")
        if self._dialler.is_introduced(peer):
            return  # it may be of another network, whose listings are not for ours
        with self._dht.act() as now:
            self._dht.machine.handle_listings(peer, welcomed.welcome.listings, connection.address, now)

    def _retire(self, connection: Connection) -> None:
        """Take a connection out of the pool. It closes itself once it has been unused for long enough."""
        key = connection.local, connection.peer.aid
        if (pair := self._pairs.get(key)) and connection in pair.connections:
            pair.connections.remove(connection)
            self._settle(key)

    def _settle(self, key: tuple[AID, AID]) -> None:
        pair = self._pairs[key]
        pair.changed.notify()
        if not pair.connections and pair.dialling is None:
            del self._pairs[key]

    def _handle_freed(self, event: StreamsAvailable) -> None:
        if pair := self._pairs.get((event.connection.local, event.connection.peer.aid)):
            pair.changed.notify()

    def _handle_closed(self, event: Closed) -> None:
        if event.connection.dialled and event.connection.is_verified:
            self._retire(event.connection)
