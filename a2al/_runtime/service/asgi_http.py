"""The HTTP/1.1 server that runs an ASGI app on one stream, with back-pressure in both directions."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import anyio
import anyio.lowlevel

from a2al._base.concurrency import contain_cancellation
from a2al._base.errors import ConnectionLost
from a2al._net.stream import AsyncStream
from a2al._runtime.service.asgi_lifespan import App, AsgiMessage
from a2al._runtime.service.asgi_websocket import Disconnected, is_disconnect, serve_websocket, wants_websocket
from a2al._runtime.service.caller import caller_scope
from a2al._runtime.service.http_monitoring import monitored
from a2al.core.http.heads import BadMessage, RequestHead
from a2al.core.http.reading import MessageReader
from a2al.core.http.writing import CONTINUE, BodyWriter, write_error, write_response
from a2al.core.quic.control import StreamErrorCode

HEAD_TIMEOUT_S = 30.0  # without progress; also how long an idle stream is kept, since a connection has few
_HEAD_PIECE_BYTES = 16_384
_BODY_PIECE_BYTES = 2**20

logger = logging.getLogger("a2al.serving")


async def serve_http(app: App, state: Mapping[str, Any], stream: AsyncStream) -> None:
    """Serve the stream's requests one at a time, until it ends or cannot carry another."""
    reader = MessageReader()
    stream.set_has_request(None)
    while request := await _next_request(reader, stream):
        stream.set_has_request(True)
        if request.method == b"CONNECT":  # ASGI has no tunnels, and any 2xx from the app would open one
            stream.write(write_error(501))
            return
        await stream.pushed()  # the admission, which tells the caller to wait even if the app blocks
        scope = _make_scope(request, stream, state)
        if wants_websocket(request):
            stream.set_has_request(None)
            await serve_websocket(monitored(app, stream), scope, request, stream, reader.unread)
            return
        cycle = _RequestCycle(reader, stream, request)
        await cycle.run(monitored(app, stream), scope)
        if not cycle.keeps_alive or not _has_whole_request(reader):
            return
        stream.raw.mark_handled()
        stream.set_has_request(False)


async def _next_request(reader: MessageReader, stream: AsyncStream) -> RequestHead | None:
    timeout = None
    try:
        while (request := reader.read_request()) is None and not reader.has_ended:
            if not stream.raw.readable:
                timeout = timeout or stream.progress_timeout(HEAD_TIMEOUT_S)
                await stream.wait_readable_within(timeout)
            reader.feed(stream.read(_HEAD_PIECE_BYTES))
    except TimeoutError:
        return None
    except BadMessage as error:
        stream.write(write_error(error.status))
        return None
    return request


def _has_whole_request(reader: MessageReader) -> bool:
    """Skip what has come of a body that the app did not read, and say whether that was all of it."""
    with suppress(BadMessage):
        reader.read_body()
    return reader.is_whole


class _RequestCycle:
    """One request and its response, as the `receive` and `send` that an app is given.

    `keeps_alive` says whether a response has been finished in such a way that another may follow.
    """

    def __init__(self, reader: MessageReader, stream: AsyncStream, request: RequestHead) -> None:
        self.keeps_alive = False
        self._reader = reader
        self._stream = stream
        self._request = request
        self._request_ended = False
        self._request_is_bad = False
        self._may_ask_for_body = True
        self._body: BodyWriter | None = None
        self._allows_another = False
        self._started = False  # the response
        self._ended = False

    async def run(self, app: App, scope: dict[str, Any]) -> None:
        try:
            with contain_cancellation():
                await app(scope, self.receive, self.send)
            if not self._ended and not self._is_abandoned:
                raise RuntimeError("The app returned without finishing its response.")
        except Exception as error:  # an app's failure ends its request and nothing else
            if not (self._is_abandoned and is_disconnect(error)):
                logger.exception(
                    "The app failed on %s %r from %s", scope["method"], scope["path"], self._stream.peer
                )
        if self._ended:
            return
        self._ended = True
        if not self._started and not self._stream.is_broken:
            self._stream.write(write_error(400 if self._is_abandoned else 500))
        else:
            self._stream.abort(StreamErrorCode.HANDLER_FAILED)

    @property
    def _is_abandoned(self) -> bool:
        return self._stream.is_broken or self._request_is_bad

    async def receive(self) -> AsgiMessage:
        try:
            if message := await self._read_body():
                return message
        except BadMessage:
            self._request_is_bad = True
        except ConnectionLost:
            pass
        # A caller's FIN is no disconnect: it may have said all it has to say, and be waiting.
        while not (self._ended or self._is_abandoned):
            await self._stream.changed()
        await anyio.lowlevel.checkpoint()
        return {"type": "http.disconnect"}

    async def _read_body(self) -> AsgiMessage | None:
        """Wait for the next piece of the request's body. Return None if there will be no more."""
        reader = self._reader
        stream = self._stream
        while not (self._request_ended or self._ended or self._request_is_bad):
            body = reader.read_body()
            if body or reader.is_whole:
                self._request_ended = reader.is_whole
                self._may_ask_for_body = False
                stream.raw.mark_handled()
                return {"type": "http.request", "body": body, "more_body": not reader.is_whole}
            if self._may_ask_for_body and not self._started and self._request.expects_continue:
                stream.write(CONTINUE)
            self._may_ask_for_body = False
            if stream.raw.readable:
                reader.feed(stream.read(_BODY_PIECE_BYTES))
            else:
                await stream.wait_readable(or_until=lambda: self._ended or self._request_ended)
        return None

    async def send(self, message: AsgiMessage) -> None:
        kind = message["type"]
        stream = self._stream
        expected = "http.response.body" if self._started else "http.response.start"
        if self._ended or kind != expected:
            raise RuntimeError(f"The ASGI message {kind!r} is not expected here.")
        if stream.raw.write_fault:
            raise Disconnected(f"{stream.peer} is no longer waiting for the response.")
        if not self._started:
            headers = message.get("headers", ())
            head, self._body, self._allows_another = write_response(message["status"], headers, self._request)
            stream.write(head)
            self._started = True
            return
        body = message.get("body")
        if body and self._body:
            stream.write_all(self._body.write(bytes(body)))
        if message.get("more_body"):
            await anyio.lowlevel.checkpoint()
        else:
            self._end()
        if stream.is_behind:
            with suppress(ConnectionLost):  # the next `send` says so, if there is one
                await stream.drain()

    def _end(self) -> None:
        stream = self._stream
        if self._body:
            stream.write_all(self._body.end())
        self._ended = True
        self.keeps_alive = self._allows_another and not self._request_is_bad
        if self.keeps_alive:
            stream.notify()
        else:
            stream.close()  # now, because the app may go on with background work
        stream.push()


def _make_scope(request: RequestHead, stream: AsyncStream, state: Mapping[str, Any]) -> dict[str, Any]:
    path, _, query = request.target.partition(b"?")
    if not path.startswith((b"/", b"*")):  # the absolute form, which a client of a tunnel may use
        path = b"/" + path.partition(b"://")[2].partition(b"/")[2]
    return {
        "type": "http",
        # Under 2.4 frameworks stop watching for a disconnect, and an idle event stream would never end.
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": request.version.decode(),
        "method": request.method.decode(),
        "scheme": "http",
        "path": unquote(path.decode("latin-1")),
        "raw_path": path,
        "query_string": query,
        "root_path": "",
        "headers": list(request.headers),
        "server": None,
        "state": dict(state),
        **caller_scope(stream.peer, stream.connection.local),
    }
