"""A WebSocket of binary messages, to a hub or from a hub's guest."""

import math
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import ByteStream
from wsproto import ConnectionType, WSConnection, events
from wsproto.connection import ConnectionState
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import ProtocolError

from a2al._base.concurrency import open_tasks
from a2al._net.nat import tcp
from a2al._net.nat.encrypted_link import EncryptedLink
from a2al.core.addresses import Address, Scope, format_address
from a2al.core.nat.signaling import MESSAGE_BYTES_MAX, SUBPROTOCOL, Hub
from a2al.core.network_key import NetworkCipher
from a2al.transports import Transport
from a2al.transports._write_queue import WriteQueue

BACKLOG_BYTES_MAX = 256 * 1024
REQUEST_BYTES_MAX = 4096  # wsproto reads its Host as IDNA, in quadratic time
FRAMES_MAX = 256  # that make up one message, or come between two
CONNECT_TIMEOUT_S = 5.0
_READ_BYTES = 8192


class WebSocket:
    """`receive` raises one of `BROKEN` at the end, whatever the cause. Sending never waits."""

    def __init__(self, stream: ByteStream, kind: ConnectionType) -> None:
        self.spout = WriteQueue(stream)
        self._stream = stream
        self._protocol = WSConnection(kind)
        self._events: deque[events.Event] = deque()

    async def request(self, host: str, target: str) -> None:
        self._put(events.Request(host, target, subprotocols=[SUBPROTOCOL]))
        if not isinstance(answer := await self._next_event(), events.AcceptConnection):
            raise ConnectionError(f"it is no hub, or is full: HTTP {getattr(answer, 'status_code', '')}")

    async def read_request(self) -> events.Request:
        if not isinstance(request := await self._next_event(REQUEST_BYTES_MAX), events.Request):
            raise ConnectionError("it asked for no WebSocket")
        return request

    def answer(self, request: events.Request, status: int) -> None:
        if status == 101:
            self._put(events.AcceptConnection(SUBPROTOCOL if SUBPROTOCOL in request.subprotocols else None))
        else:
            self._put(events.RejectConnection(status))
            self.spout.finish()

    def send(self, message: bytes) -> None:
        if self._protocol.state is ConnectionState.OPEN:
            self._put(events.BytesMessage(message))

    def close(self, code: int = CloseReason.NORMAL_CLOSURE) -> None:
        if self._protocol.state in (ConnectionState.OPEN, ConnectionState.REMOTE_CLOSING):
            self._put(events.CloseConnection(code))
        self.spout.finish()

    async def receive(self) -> bytes:
        message = b""
        for _ in range(FRAMES_MAX):
            match event := await self._next_event():
                case events.Ping() if self._protocol.state is ConnectionState.OPEN:
                    self._put(event.response())
                case events.CloseConnection():
                    raise anyio.EndOfStream
                case events.BytesMessage():
                    if len(message := message + event.data) > MESSAGE_BYTES_MAX:
                        self.close(CloseReason.MESSAGE_TOO_BIG)
                        raise ConnectionError("a message is too large")
                    if event.message_finished:
                        return message
        raise ConnectionError("too many frames came with no message")

    async def _next_event(self, bytes_max: float = math.inf) -> events.Event:
        try:
            while not self._events:
                if self.spout.backlog > BACKLOG_BYTES_MAX:
                    raise ConnectionError("it does not read")
                data = await self._stream.receive(_READ_BYTES)
                if (bytes_max := bytes_max - len(data)) < 0:
                    raise ConnectionError("its request is too large")
                self._protocol.receive_data(data)
                self._events.extend(self._protocol.events())
        except (ProtocolError, UnicodeError, ValueError) as error:
            raise ConnectionError("it does not speak WebSocket") from error
        return self._events.popleft()

    def _put(self, event: events.Event) -> None:
        if self.spout.backlog <= BACKLOG_BYTES_MAX:
            self.spout.put(self._protocol.send(event))


@asynccontextmanager
async def open_websocket(
    transport: Transport,
    hub: Hub,
    informant: Scope,
    target: str,
    *,
    cipher: NetworkCipher | None = None,
    may_be_public: bool = True,
) -> AsyncIterator[tuple[WebSocket, Address]]:
    """A socket to a hub, and the hub's IP address. No redirect is followed."""
    deadline = anyio.current_time() + CONNECT_TIMEOUT_S
    with anyio.fail_after(CONNECT_TIMEOUT_S):
        stream, place = await tcp.connect(
            transport, hub.address, informant, tls=hub.tls, may_be_public=may_be_public
        )
    try:
        if cipher:
            with anyio.fail_after(deadline - anyio.current_time()):
                stream = await EncryptedLink.to_hub(stream, cipher)
        async with open_tasks() as tasks:
            tasks.start((socket := WebSocket(stream, ConnectionType.CLIENT)).spout.pour)
            with anyio.fail_after(deadline - anyio.current_time()):
                await socket.request(format_address(hub.address), target)
            yield socket, place
    finally:
        await anyio.aclose_forcefully(stream)
