"""The server for an ASGI app's WebSocket routes, whose clients come through a tunnel or a raw stream."""

import logging
from contextlib import suppress
from typing import Any

import anyio.lowlevel
import h11
from wsproto import ConnectionType, WSConnection, events
from wsproto.connection import ConnectionState
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import RemoteProtocolError

from a2al._base.errors import ConnectionLost
from a2al._net.stream import AsyncStream
from a2al._runtime.service.asgi_lifespan import App, AsgiMessage
from a2al.core.http.heads import RequestHead
from a2al.core.http.writing import write_error

MESSAGE_SIZE_MAX = 16 * 2**20
HOST_BYTES_MAX = 300  # wsproto reads it as IDNA, in quadratic time

logger = logging.getLogger("a2al.serving")


class Disconnected(OSError):
    """What an app's `send` raises once the caller has gone, as ASGI asks."""


def is_disconnect(error: BaseException) -> bool:
    """Whether an app raised this only because its caller left. Frameworks name theirs `...Disconnect`."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_disconnect, error.exceptions))
    return isinstance(error, Disconnected) or type(error).__name__.endswith("Disconnect")


def wants_websocket(request: RequestHead) -> bool:
    return request.values.get(b"upgrade", b"").lower() == b"websocket"


async def serve_websocket(
    app: App, scope: dict[str, Any], request: RequestHead, stream: AsyncStream, trailing: bytes
) -> None:
    """Upgrade the stream and run the app on it. `trailing` is whatever came after the request's head."""
    socket = WSConnection(ConnectionType.SERVER)
    try:
        if len(request.values.get(b"host", b"")) > HOST_BYTES_MAX:
            raise RemoteProtocolError("not a host")
        socket.initiate_upgrade_connection(list(request.headers), request.target)
        if scope.pop("method") != "GET" or trailing:
            raise RemoteProtocolError("not a WebSocket handshake")
    except (RemoteProtocolError, h11.ProtocolError, UnicodeError):  # wsproto writes it anew, as HTTP/1.1
        stream.write(write_error(400))
        return
    offer = next(socket.events())
    assert isinstance(offer, events.Request)
    scope |= {"type": "websocket", "scheme": "ws", "subprotocols": offer.subprotocols}
    session = _WebSocketSession(socket, stream)
    try:
        await app(scope, session.receive, session.send)
    except Exception as error:  # an app's failure ends its stream and nothing else
        if not is_disconnect(error):
            logger.exception("The app failed on the WebSocket %r from %s", scope["path"], stream.peer)
        session.close(CloseReason.INTERNAL_ERROR, status=500)
    session.close(CloseReason.NORMAL_CLOSURE)


class _WebSocketSession:
    """One WebSocket, as the `receive` and `send` that an app is given.

    Frames are read, and pings are answered, only while the app is in `receive`.
    """

    def __init__(self, socket: WSConnection, stream: AsyncStream) -> None:
        self._socket = socket
        self._stream = stream
        self._announced = False
        self._bytes = bytearray()
        self._close_code: int | None = None

    async def receive(self) -> AsgiMessage:
        await anyio.lowlevel.checkpoint()
        if not self._announced:
            self._announced = True
            return {"type": "websocket.connect"}
        while self._close_code is None:
            if self._socket.state is ConnectionState.CONNECTING:
                await self._wait_for_acceptance()
                continue
            event = next(self._socket.events(), None)
            if event is None:
                await self._read()
            elif message := self._handle(event):
                return message
        return {"type": "websocket.disconnect", "code": int(self._close_code)}

    async def send(self, message: AsgiMessage) -> None:
        await anyio.lowlevel.checkpoint()
        if message["type"] == "websocket.close":
            self.close(message.get("code", CloseReason.NORMAL_CLOSURE), message.get("reason"))
            return
        if self._close_code is not None or self._stream.raw.write_fault:
            raise Disconnected(f"The WebSocket with {self._stream.peer} has closed.")
        if message["type"] == "websocket.accept":
            headers = list(message.get("headers") or ())
            self._write(events.AcceptConnection(message.get("subprotocol"), extra_headers=headers))
            self._stream.notify()
        elif message["type"] != "websocket.send":
            raise RuntimeError(f"The ASGI message {message['type']!r} is not expected here.")
        elif message.get("text") is not None:
            self._write(events.TextMessage(message["text"]))
        else:
            self._write(events.BytesMessage(message["bytes"]))
        with suppress(ConnectionLost):  # the next `send` says so
            await self._stream.drain()

    def close(self, code: int, reason: str | None = None, *, status: int = 403) -> None:
        """End the session; before it was accepted, with an HTTP status."""
        if self._close_code is None:
            self._close_code = code
            if self._socket.state is ConnectionState.CONNECTING:
                self._write(events.RejectConnection(status_code=status))
            elif self._socket.state is not ConnectionState.CLOSED:
                self._write(events.CloseConnection(code, reason))
            self._stream.close()

    def _write(self, event: events.Event) -> None:
        self._stream.write(self._socket.send(event))

    async def _wait_for_acceptance(self) -> None:
        if self._stream.is_broken:
            self._close_code = CloseReason.ABNORMAL_CLOSURE
        else:
            await self._stream.changed()

    async def _read(self) -> None:
        self._stream.raw.mark_handled(keeping=len(self._bytes))
        data = b""
        with suppress(ConnectionLost):
            await self._stream.drain()  # or a flood of pings would pile up pongs
            data = await self._stream.receive(65_536)
        if self._close_code is None:
            self._socket.receive_data(data or None)

    def _handle(self, event: events.Event) -> AsgiMessage | None:
        if isinstance(event, events.Ping) and self._socket.state is ConnectionState.OPEN:
            self._write(event.response())
        elif isinstance(event, events.CloseConnection):
            self.close(event.code)
        elif isinstance(event, events.TextMessage | events.BytesMessage):
            self._bytes += event.data.encode() if isinstance(event.data, str) else event.data
            if len(self._bytes) > MESSAGE_SIZE_MAX:
                self.close(CloseReason.MESSAGE_TOO_BIG)
            elif event.message_finished:
                data = bytes(self._bytes)
                self._bytes = bytearray()
                content = {"text": data.decode()} if isinstance(event.data, str) else {"bytes": data}
                return {"type": "websocket.receive", **content}
        return None
