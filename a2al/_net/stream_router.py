"""Connections that peers dial: welcoming them, and handing each stream to the handler for its magic."""

import logging
from collections.abc import Awaitable, Callable
from contextvars import copy_context

from a2al._base.concurrency import BackgroundTasks
from a2al._base.environment import Environment
from a2al._base.errors import ConnectionLost, NodeClosed, StorageFailed
from a2al._net.dht import DhtDriver
from a2al._net.quic import SAME_NODE, QuicDriver
from a2al._net.stream import AsyncStream
from a2al.core.bounded import FairSlots
from a2al.core.dht.messages import RECEIVED_BYTES_MAX
from a2al.core.errors import InvalidIdentity, Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.verifier import DelegationVerifier
from a2al.core.messages import letters
from a2al.core.quic import control
from a2al.core.quic.events import Greeted, StreamOpened

OPENING_TIMEOUT_S = 5.0
STRANGERS_HANDLERS_MAX = 5000  # a user's handler may outlive its connection, and then weighs on nobody

Handler = Callable[[AsyncStream], Awaitable[None]]

logger = logging.getLogger("a2al.serving")


class StreamRouter:
    """`handlers` has a table, by magic, for each AID of ours. A stream with no handler gets a bare FIN."""

    def __init__(
        self,
        node: AID,
        quic: QuicDriver,
        dht: DhtDriver,
        authority: DelegationVerifier,
        tasks: BackgroundTasks,
        environment: Environment,
    ) -> None:
        self.handlers: dict[AID, dict[bytes, Handler]] = {
            node: {control.SERVICE: _serve_nothing, control.LEGACY: self._take_dht_message}
        }
        self.strangers = FairSlots(STRANGERS_HANDLERS_MAX)
        self._quic = quic
        self._dht = dht
        self._authority = authority
        self._tasks = tasks
        self._environment = environment
        # Any task may be the one to meet a new stream, and its context variables are not the handler's.
        self._context = copy_context()
        quic.on(Greeted, self._handle_greeting)
        quic.on(StreamOpened, self._handle_stream)

    def _handle_greeting(self, event: Greeted) -> None:
        connection = event.connection
        takes_letters = letters.MAGIC in self.handlers.get(connection.local, ())
        connection.welcome(self._dht.machine.listings(connection.local), takes_letters=takes_letters)
        connection.is_vouched = connection.address == SAME_NODE
        if connection.address != SAME_NODE:
            with self._dht.act() as now:
                self._dht.machine.check_rotation(connection.peer, now)

    def _handle_stream(self, event: StreamOpened) -> None:
        try:
            self._authority.check_current(event.connection.peer, self._environment.wall())
        except InvalidIdentity as error:
            event.connection.close(str(error))
            return
        if not self._tasks.closed:
            self._context.copy().run(
                self._tasks.start, self._run, AsyncStream(self._quic, event.connection, event.stream)
            )

    async def _run(self, channel: AsyncStream) -> None:
        try:
            with channel:
                magic = await channel.parse(control.read_magic, OPENING_TIMEOUT_S)
                channel.connection.carries_calls |= magic in (control.SERVICE, control.LEGACY)
                if handler := self.handlers.get(channel.connection.local, {}).get(magic):
                    await handler(channel)
                channel.close()
        except (ConnectionLost, Malformed, NodeClosed, TimeoutError) as error:
            logger.debug("A stream from %s ended early: %r", channel.peer, error)
        except StorageFailed as error:
            logger.error("What %s sent was not taken. %s", channel.peer, error)
        except Exception:  # a fault of ours that a peer can reach must cost no more than that stream
            logger.exception("A stream from %s failed", channel.peer)

    async def _take_dht_message(self, channel: AsyncStream) -> None:
        """a2ald may send its node's DHT messages this way. The reply goes by datagram."""
        datagram = await channel.parse(_read_whole, OPENING_TIMEOUT_S)
        self._dht.handle_datagrams([([datagram], channel.connection.address)])


async def _serve_nothing(channel: AsyncStream) -> None:
    channel.abort(control.Code.NOT_SERVING)


def _read_whole(data: bytes, ended: bool) -> tuple[bytes, int] | None:
    if len(data) > RECEIVED_BYTES_MAX:
        raise Malformed("the DHT message is too large")
    return (data, len(data)) if ended else None
