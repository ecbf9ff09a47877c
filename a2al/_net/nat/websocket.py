"""The connection between a hub and its client: a WebSocket of binary messages.

From the bottom up it is TCP, TLS if the hub's URL is `wss`, an `EncryptedLink` on a private network, and then
the `WebSocket`.
"""

import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream
from wsproto import ConnectionType, WSConnection, events
from wsproto.connection import ConnectionState
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import ProtocolError

from a2al._base.concurrency import open_tasks
from a2al._net.nat import tcp
from a2al.core.addresses import Address, Scope, format_address
from a2al.core.errors import Malformed
from a2al.core.nat.signaling import MESSAGE_BYTES_MAX, SUBPROTOCOL, Hub
from a2al.core.network_key import HELLO_BYTES, LinkCipher, NetworkCipher
from a2al.transports import Transport
from a2al.transports._write_queue import WriteQueue

BACKLOG_BYTES_MAX = 256 * 1024
REQUEST_BYTES_MAX = 4096  # wsproto reads its Host as IDNA, in quadratic time
FRAMES_MAX = 256  # that make up one message, or come between two
CONNECT_TIMEOUT_S = 5.0
_READ_BYTES = 8192


class WebSocket:
    """Either end of a WebSocket, over any byte stream.

    Sending never waits: it adds to `write_queue`, which the owner must `run` in a task. `receive` raises one
    of `BROKEN` at the end, whatever the cause.
    """

    def __init__(self, stream: ByteStream, kind: ConnectionType) -> None:
        self.write_queue = WriteQueue(stream)
        self._stream = stream
        self._protocol = WSConnection(kind)
        self._events: deque[events.Event] = deque()

    async def request(self, host: str, target: str) -> None:
        """As the client, do the opening handshake."""
        self._put(events.Request(host, target, subprotocols=[SUBPROTOCOL]))
        answer = await self._next_event()
        if not isinstance(answer, events.AcceptConnection):
            raise ConnectionError(f"it is no hub, or is full: HTTP {getattr(answer, 'status_code', '')}")

    async def read_request(self) -> events.Request:
        """As the server, read the client's opening request."""
        request = await self._next_event(REQUEST_BYTES_MAX)
        if not isinstance(request, events.Request):
            raise ConnectionError("it asked for no WebSocket")
        return request

    def answer(self, request: events.Request, status: int) -> None:
        """Accept the request if `status` is 101, and otherwise refuse it with that status."""
        if status == 101:
            self._put(events.AcceptConnection(SUBPROTOCOL if SUBPROTOCOL in request.subprotocols else None))
        else:
            self._put(events.RejectConnection(status))
            self.write_queue.finish()

    def send(self, message: bytes) -> None:
        if self._protocol.state is ConnectionState.OPEN:
            self._put(events.BytesMessage(message))

    def close(self, code: int = CloseReason.NORMAL_CLOSURE) -> None:
        if self._protocol.state in (ConnectionState.OPEN, ConnectionState.REMOTE_CLOSING):
            self._put(events.CloseConnection(code))
        self.write_queue.finish()

    async def receive(self) -> bytes:
        """Wait for the next binary message, and answer pings meanwhile. Text messages are skipped."""
        message = b""
        for _ in range(FRAMES_MAX):
            event = await self._next_event()
            match event:
                case events.Ping() if self._protocol.state is ConnectionState.OPEN:
                    self._put(event.response())
                case events.CloseConnection():
                    raise anyio.EndOfStream
                case events.BytesMessage():
                    message += event.data
                    if len(message) > MESSAGE_BYTES_MAX:
                        self.close(CloseReason.MESSAGE_TOO_BIG)
                        raise ConnectionError("a message is too large")
                    if event.message_finished:
                        return message
        raise ConnectionError("too many frames came with no message")

    async def _next_event(self, bytes_max: float = math.inf) -> events.Event:
        try:
            while not self._events:
                if self.write_queue.backlog > BACKLOG_BYTES_MAX:
                    raise ConnectionError("it does not read")
                data = await self._stream.receive(_READ_BYTES)
                bytes_max -= len(data)
                if bytes_max < 0:
                    raise ConnectionError("its request is too large")
                self._protocol.receive_data(data)
                self._events.extend(self._protocol.events())
        except (ProtocolError, UnicodeError, ValueError) as error:
            raise ConnectionError("it does not speak WebSocket") from error
        return self._events.popleft()

    def _put(self, event: events.Event) -> None:
        """Queue an event, unless the other end has stopped reading. The next read then gives up on it."""
        if self.write_queue.backlog <= BACKLOG_BYTES_MAX:
            self.write_queue.put(self._protocol.send(event))


@asynccontextmanager
async def open_websocket(
    transport: Transport,
    hub: Hub,
    source_scope: Scope,
    target: str,
    *,
    cipher: NetworkCipher | None = None,
    may_be_public: bool = True,
) -> AsyncIterator[tuple[WebSocket, Address]]:
    """Connect to a hub, and give the socket and the hub's IP address.

    `source_scope` and `may_be_public` limit where the hub may be, as for `tcp.locate`. No redirect is
    followed. One timeout covers all the handshakes, but not the block.
    """
    deadline = anyio.current_time() + CONNECT_TIMEOUT_S
    with anyio.fail_after(CONNECT_TIMEOUT_S):
        stream, hub_address = await tcp.connect(
            transport, hub.address, source_scope, tls=hub.tls, may_be_public=may_be_public
        )
    try:
        if cipher:
            with anyio.fail_after(deadline - anyio.current_time()):
                stream = await EncryptedLink.to_hub(stream, cipher)
        async with open_tasks() as tasks:
            socket = WebSocket(stream, ConnectionType.CLIENT)
            tasks.start(socket.write_queue.run)
            with anyio.fail_after(deadline - anyio.current_time()):
                await socket.request(format_address(hub.address), target)
            yield socket, hub_address
    finally:
        await anyio.aclose_forcefully(stream)


class EncryptedLink(ByteStream):
    """A byte stream to or from a hub, encrypted with the key of a private network.

    It wraps a stream as `TLSStream` does. Data that fails its check raises `ConnectionError`.
    """

    def __init__(self, stream: ByteStream, reader: BufferedByteReceiveStream, cipher: LinkCipher) -> None:
        self._stream = stream
        self._reader = reader
        self._cipher = cipher
        self._decrypted = b""

    @classmethod
    async def to_hub(cls, stream: ByteStream, cipher: NetworkCipher) -> Self:
        """Do the client's half of the handshake."""
        reader = BufferedByteReceiveStream(stream)
        salt, hello = cipher.begin_link()
        await stream.send(hello)
        try:
            answer = await reader.receive_exactly(HELLO_BYTES)
            return cls(stream, reader, cipher.finish_link(salt, answer))
        except (Malformed, anyio.IncompleteRead):
            raise ConnectionError("it has another `network_key`, or none") from None

    @classmethod
    async def at_hub(cls, stream: ByteStream, cipher: NetworkCipher) -> Self:
        """Do the hub's half of the handshake.

        A client that lacks the key is sent nothing, until this is cancelled. Hanging up would show how long a
        hello is.
        """
        reader = BufferedByteReceiveStream(stream)
        try:
            answer, link = cipher.accept_link(await reader.receive_exactly(HELLO_BYTES))
        except anyio.IncompleteRead:
            raise anyio.EndOfStream from None
        except Malformed:
            while True:
                await stream.receive()
        await stream.send(answer)
        return cls(stream, reader, link)

    async def send(self, item: bytes) -> None:
        await self._stream.send(self._cipher.encrypt(item))

    async def receive(self, max_bytes: int = 65_536) -> bytes:
        while not self._decrypted:
            try:
                self._decrypted = self._cipher.decrypt(await self._reader.receive())
            except Malformed as error:
                raise ConnectionError(str(error)) from None
        data, self._decrypted = self._decrypted[:max_bytes], self._decrypted[max_bytes:]
        return data

    async def send_eof(self) -> None:
        await self._stream.send_eof()

    async def aclose(self) -> None:
        await self._stream.aclose()

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return self._stream.extra_attributes
