"""The router for what peers begin: it welcomes their connections, and hands each stream to a handler."""

import logging
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from weakref import WeakSet

import anyio

from a2al._base.concurrency import BackgroundTasks
from a2al._base.environment import Environment
from a2al._base.errors import ConnectionLost, NodeClosed, StorageFailed
from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._net.quic import SAME_NODE, QuicDriver
from a2al._net.stream import AsyncStream
from a2al.core.bounded import FairSlots
from a2al.core.dht.messages import RECEIVED_BYTES_MAX
from a2al.core.errors import InvalidIdentity, Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.messages import letters
from a2al.core.quic import control, withdrawal
from a2al.core.quic.connection import Connection
from a2al.core.quic.events import Greeted, StreamOpened

OPENING_TIMEOUT_S = 5.0
# A user's handler may outlive its connection, and then the limits on connections no longer count it.
UNTRUSTED_HANDLERS_MAX = 5000

Handler = Callable[[AsyncStream], Awaitable[None]]

logger = logging.getLogger("a2al.serving")


class _SpareTask:
    """A task that has been started for the next stream, so that its caller need not wait for a start."""

    stream: AsyncStream

    def __init__(self) -> None:
        self.is_wanted = anyio.Event()


class StreamRouter:
    """Runs each stream that a peer opens in a task of its own, with the handler for the stream's magic.

    The magic is a stream's first four bytes. `handlers` has a table, by magic, for each AID of ours. A stream
    with no handler is closed with nothing written.
    """

    def __init__(
        self,
        node: AID,
        quic: QuicDriver,
        dht: DhtDriver,
        pool: Pool,
        verifier: DelegationVerifier,
        tasks: BackgroundTasks,
        environment: Environment,
    ) -> None:
        self.handlers: dict[AID, dict[bytes, Handler]] = {
            node: {control.SERVICE_MAGIC: _serve_nothing, control.NO_MAGIC: self._take_dht_message}
        }
        self.untrusted_slots = FairSlots(UNTRUSTED_HANDLERS_MAX)
        self._known_callers: WeakSet[Connection] = WeakSet()
        self._spare: _SpareTask | None = None
        self._quic = quic
        self._dht = dht
        self._pool = pool
        self._verifier = verifier
        self._tasks = tasks
        self._environment = environment
        # Any task may be the one to meet a new stream, and its context variables are not the handler's.
        self._context = copy_context()
        quic.on(Greeted, self._handle_greeting)
        quic.on(StreamOpened, self._handle_stream)
        self._start_spare()

    def _handle_greeting(self, event: Greeted) -> None:
        connection = event.connection
        takes_letters = letters.MAGIC in self.handlers.get(connection.local, ())
        connection.welcome(self._dht.machine.listings(connection.local), takes_letters=takes_letters)
        self._meet_caller(connection)

    def _meet_caller(self, connection: Connection) -> None:
        """Begin to serve a peer, which has dialled us or opens its first stream on our connection."""
        self._known_callers.add(connection)
        connection.set_trusted(connection.address == SAME_NODE)
        if connection.address == SAME_NODE or self._tasks.closed:
            return
        if self._dht.machine.is_rotation_check_due(connection.peer, self._environment.now()):
            self._pool.check_key(connection.peer.aid)

    def _handle_stream(self, event: StreamOpened) -> None:
        try:
            self._verifier.check_current(event.connection.peer, self._environment.wall())
        except InvalidIdentity as error:
            event.connection.close(str(error))
            return
        if not self._tasks.closed:
            if event.connection.dialled and event.connection not in self._known_callers:
                self._meet_caller(event.connection)
            stream = AsyncStream(self._quic, event.connection, event.stream)
            if self._spare is None:
                self._context.copy().run(self._tasks.start, self._run, stream)
            else:
                spare, self._spare = self._spare, None
                spare.stream = stream
                spare.is_wanted.set()

    async def _run(self, stream: AsyncStream) -> None:
        await self._serve(stream)
        if self._spare is None and not self._tasks.closed and not self._tasks.process.is_another:
            self._start_spare()

    def _start_spare(self) -> None:
        self._spare = _SpareTask()
        self._context.copy().run(self._tasks.start, self._run_when_wanted, self._spare)

    async def _run_when_wanted(self, spare: _SpareTask) -> None:
        await spare.is_wanted.wait()
        await self._run(spare.stream)

    async def _serve(self, stream: AsyncStream) -> None:
        try:
            with stream:
                magic = control.SERVICE_MAGIC
                if not stream.skip(magic):
                    magic = await stream.parse(control.read_magic, OPENING_TIMEOUT_S)
                if magic in (control.SERVICE_MAGIC, control.NO_MAGIC):
                    stream.connection.allow_busy_peer()
                if magic == withdrawal.MAGIC:
                    await self._withdraw(stream)
                elif handler := self.handlers.get(stream.connection.local, {}).get(magic):
                    await handler(stream)
                stream.close()
        except (ConnectionLost, Malformed, NodeClosed, TimeoutError) as error:
            logger.debug("A stream from %s ended early: %r", stream.peer, error)
        except StorageFailed as error:
            logger.error("What %s sent was not taken. %s", stream.peer, error)
        except Exception:  # a fault of ours that a peer can reach must cost no more than that stream
            logger.exception("A stream from %s failed", stream.peer)

    async def _withdraw(self, stream: AsyncStream) -> None:
        request = await stream.receive_all(withdrawal.REQUEST_BYTES, OPENING_TIMEOUT_S)
        stream.write(self._quic.machine.history.withdraw(request, self._environment.now()).encode())

    async def _take_dht_message(self, stream: AsyncStream) -> None:
        """Take a DHT message, which a2ald may send on a stream. The reply goes by datagram."""
        datagram = await stream.parse(_read_whole, OPENING_TIMEOUT_S)
        self._dht.handle_datagrams([([datagram], stream.connection.address)])


async def _serve_nothing(stream: AsyncStream) -> None:
    stream.abort(control.StreamErrorCode.NOT_SERVING)


def _read_whole(data: bytes, ended: bool) -> tuple[bytes, int] | None:
    if len(data) > RECEIVED_BYTES_MAX:
        raise Malformed("the DHT message is too large")
    return (data, len(data)) if ended else None
