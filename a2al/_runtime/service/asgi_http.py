"""The HTTP/1.1 server that runs an ASGI app on one stream, with back-pressure in both directions."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import anyio
import anyio.lowlevel
import h11

from a2al._base.concurrency import contain_cancellation
from a2al._base.errors import ConnectionLost
from a2al._net.stream import AsyncStream
from a2al._runtime.service.asgi_lifespan import App, AsgiMessage
from a2al._runtime.service.asgi_websocket import Disconnected, is_disconnect, serve_websocket, wants_websocket
from a2al.core.identity.aid import AID
from a2al.core.quic.control import StreamErrorCode

HEAD_BYTES_MAX = 65_536
HEAD_TIMEOUT_S = 30.0  # without progress; also how long an idle stream is kept, since a connection has few
_BODY_PIECE_BYTES = 2**20
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}

logger = logging.getLogger("a2al.serving")


async def serve_http(app: App, state: Mapping[str, Any], stream: AsyncStream) -> None:
    """Serve the stream's requests one at a time, until it ends or cannot carry another."""
    parser = h11.Connection(h11.SERVER, HEAD_BYTES_MAX)
    while request := await _next_request(parser, stream):
        if request.method == b"CONNECT":  # ASGI has no tunnels, and any 2xx from the app would open one
            _send_error(parser, stream, 501)
            return
        await stream.pushed()  # the admission, which tells the caller to wait even if the app blocks
        scope = _make_scope(request, stream, state)
        if wants_websocket(request):
            trailing, _ = parser.trailing_data
            await serve_websocket(app, scope, request, stream, trailing)
            return
        await _RequestCycle(parser, stream, request).run(app, scope)
        if parser.our_state is not h11.DONE or not _has_whole_request(parser):
            return
        parser.start_next_cycle()
        stream.raw.mark_handled()


async def _next_request(parser: h11.Connection, stream: AsyncStream) -> h11.Request | None:
    timeout = None
    try:
        while (event := parser.next_event()) is h11.NEED_DATA:
            if not stream.raw.readable:
                timeout = timeout or stream.progress_timeout(HEAD_TIMEOUT_S)
                await stream.wait_readable_within(timeout)
            parser.receive_data(await stream.receive(HEAD_BYTES_MAX // 4))
    except TimeoutError:
        return None
    except h11.RemoteProtocolError as error:
        _send_error(parser, stream, error.error_status_hint)
        return None
    return event if isinstance(event, h11.Request) else None


def _has_whole_request(parser: h11.Connection) -> bool:
    """Skip what has come of a body that the app did not read, and say whether that was all of it."""
    with suppress(h11.RemoteProtocolError):
        while parser.their_state is h11.SEND_BODY and parser.next_event() is not h11.NEED_DATA:
            pass
    return parser.their_state is h11.DONE


def _send_error(parser: h11.Connection, stream: AsyncStream, status: int) -> None:
    headers = [("content-length", "0"), ("connection", "close")]
    stream.write(parser.send(h11.Response(status_code=status, headers=headers, reason=_PHRASES[status])))
    stream.write(parser.send(h11.EndOfMessage()))


class _RequestCycle:
    """One request and its response, as the `receive` and `send` that an app is given."""

    def __init__(self, parser: h11.Connection, stream: AsyncStream, request: h11.Request) -> None:
        self._parser = parser
        self._stream = stream
        self._bodyless = request.method == b"HEAD"
        self._request_ended = False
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
        if self._parser.our_state is h11.SEND_RESPONSE and not self._stream.is_broken:
            _send_error(self._parser, self._stream, 400 if self._is_abandoned else 500)
        else:
            self._stream.abort(StreamErrorCode.HANDLER_FAILED)

    @property
    def _is_abandoned(self) -> bool:
        return self._stream.is_broken or self._parser.their_state is h11.ERROR

    async def receive(self) -> AsgiMessage:
        parser = self._parser
        pieces = []
        with suppress(ConnectionLost, h11.RemoteProtocolError):
            while not (self._request_ended or self._ended):
                event = parser.next_event()
                if type(event) is h11.Data:
                    pieces.append(event.data)
                elif type(event) is h11.EndOfMessage or pieces:
                    self._request_ended = type(event) is h11.EndOfMessage
                    self._stream.raw.mark_handled()
                    return {
                        "type": "http.request",
                        "body": b"".join(pieces),
                        "more_body": not self._request_ended,
                    }
                elif parser.they_are_waiting_for_100_continue:
                    self._stream.write(parser.send(h11.InformationalResponse(status_code=100, headers=[])))
                elif self._stream.raw.readable:
                    parser.receive_data(await self._stream.receive(_BODY_PIECE_BYTES))
                else:
                    await self._stream.wait_readable(or_until=lambda: self._ended or self._request_ended)
        # A caller's FIN is no disconnect: it may have said all it has to say, and be waiting.
        while not (self._ended or self._is_abandoned):
            await self._stream.changed()
        await anyio.lowlevel.checkpoint()
        return {"type": "http.disconnect"}

    async def send(self, message: AsgiMessage) -> None:
        kind = message["type"]
        stream = self._stream
        expected = "http.response.body" if self._started else "http.response.start"
        if self._ended or kind != expected:
            raise RuntimeError(f"The ASGI message {kind!r} is not expected here.")
        if stream.raw.write_fault:
            raise Disconnected(f"{stream.peer} is no longer waiting for the response.")
        if not self._started:
            self._start(message["status"], list(message.get("headers", ())))
            return
        body = message.get("body")
        if body and not self._bodyless:
            for piece in self._parser.send_with_data_passthrough(h11.Data(data=bytes(body))) or ():
                stream.write(piece)
        if message.get("more_body"):
            await anyio.lowlevel.checkpoint()
        else:
            self._end()
        with suppress(ConnectionLost):  # the next `send` says so, if there is one
            await stream.drain()

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        response = h11.Response(status_code=status, headers=headers, reason=_PHRASES.get(status, b""))
        self._stream.write(self._parser.send(response))
        self._started = True
        self._bodyless = self._bodyless or status in (204, 304)

    def _end(self) -> None:
        self._stream.write(self._parser.send(h11.EndOfMessage()))
        self._ended = True
        self._stream.notify()
        if self._parser.our_state is h11.MUST_CLOSE:
            self._stream.close()  # now, because the app may go on with background work
        self._stream.push()


def caller(request_or_scope: object, /) -> AID:
    """Return the AID that made a request, as its certificate proved. No header can change it.

    Args:
        request_or_scope: An ASGI scope, or anything with a `.scope`, such as Starlette's requests; or a WSGI
            environ, or anything with an `.environ`, such as Flask's requests.

    Raises:
        LookupError: The request did not come over A2AL.
    """
    scope = getattr(request_or_scope, "scope", getattr(request_or_scope, "environ", request_or_scope))
    if not isinstance(scope, Mapping):
        raise TypeError(f"`caller` takes an ASGI scope or a request, not {type(request_or_scope).__name__}.")
    extensions = scope.get("asgi.scope", scope).get("extensions") or {}
    aid = extensions.get("a2al", {}).get("caller")
    if not isinstance(aid, AID):
        raise LookupError("This request did not come over A2AL, so it has no verified caller.")
    return aid


def _make_scope(request: h11.Request, stream: AsyncStream, state: Mapping[str, Any]) -> dict[str, Any]:
    path, _, query = request.target.partition(b"?")
    if not path.startswith((b"/", b"*")):  # the absolute form, which a client of a tunnel may use
        path = b"/" + path.partition(b"://")[2].partition(b"/")[2]
    return {
        "type": "http",
        # Under 2.4 frameworks stop watching for a disconnect, and an idle event stream would never end.
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": request.http_version.decode(),
        "method": request.method.decode(),
        "scheme": "http",
        "path": unquote(path.decode("latin-1")),
        "raw_path": path,
        "query_string": query,
        "root_path": "",
        "headers": list(request.headers),
        "client": (str(stream.peer), 0),
        "server": None,
        "state": dict(state),
        "extensions": {"a2al": {"caller": stream.peer, "agent": stream.connection.local}},
    }
