"""Serving an ASGI app on one stream, a request at a time, with back-pressure both ways."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import anyio
import anyio.lowlevel
import h11

from a2al._base.concurrency import contain_cancellation
from a2al._base.errors import ConnectionLost
from a2al._net.stream import AsyncStream
from a2al._runtime.service.http.lifespan import App, Message
from a2al._runtime.service.http.scope import make_scope
from a2al._runtime.service.http.websocket import Disconnected, is_disconnect, serve_websocket, wants_websocket
from a2al.core.quic.control import Code

HEAD_BYTES_MAX = 65_536
HEAD_TIMEOUT_S = 30.0  # without progress; also how long an idle stream is kept, since a connection has few
_BODY_PIECE_BYTES = 2**20
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}

logger = logging.getLogger("a2al.serving")


async def serve_http(app: App, state: Mapping[str, Any], channel: AsyncStream) -> None:
    parser = h11.Connection(h11.SERVER, HEAD_BYTES_MAX)
    while request := await _next_request(parser, channel):
        if request.method == b"CONNECT":  # ASGI has no tunnels, and any 2xx from the app would open one
            _send_error(parser, channel, 501)
            return
        await channel.pushed()  # the admission, which tells the caller to wait even if the app blocks
        scope = make_scope(request, channel, state)
        if wants_websocket(request):
            await serve_websocket(app, scope, request, channel, parser.trailing_data[0])
            return
        await _Exchange(parser, channel, request).run(app, scope)
        if parser.our_state is not h11.DONE or not _has_whole_request(parser):
            return
        parser.start_next_cycle()
        channel.stream.settle()


async def _next_request(parser: h11.Connection, channel: AsyncStream) -> h11.Request | None:
    patience = None
    try:
        while (event := parser.next_event()) is h11.NEED_DATA:
            if not channel.stream.readable:
                patience = patience or channel.patience(HEAD_TIMEOUT_S)
                await channel.wait_readable_within(patience)
            parser.receive_data(await channel.receive(HEAD_BYTES_MAX // 4))
    except TimeoutError:
        return None
    except h11.RemoteProtocolError as error:
        _send_error(parser, channel, error.error_status_hint)
        return None
    return event if isinstance(event, h11.Request) else None


def _has_whole_request(parser: h11.Connection) -> bool:
    """Skip what has come of a body that the app did not read, and say whether that was all of it."""
    with suppress(h11.RemoteProtocolError):
        while parser.their_state is h11.SEND_BODY and parser.next_event() is not h11.NEED_DATA:
            pass
    return parser.their_state is h11.DONE


def _send_error(parser: h11.Connection, channel: AsyncStream, status: int) -> None:
    headers = [("content-length", "0"), ("connection", "close")]
    channel.write(parser.send(h11.Response(status_code=status, headers=headers, reason=_PHRASES[status])))
    channel.write(parser.send(h11.EndOfMessage()))


class _Exchange:
    """One request and its response, as the `receive` and `send` that an app is given."""

    def __init__(self, parser: h11.Connection, channel: AsyncStream, request: h11.Request) -> None:
        self._parser = parser
        self._channel = channel
        self._bodyless = request.method == b"HEAD"
        self._request_ended = self._started = self._ended = False

    async def run(self, app: App, scope: dict[str, Any]) -> None:
        try:
            with contain_cancellation():
                await app(scope, self.receive, self.send)
            if not self._ended and not self._is_abandoned:
                raise RuntimeError("The app returned without finishing its response.")
        except Exception as error:  # an app's failure ends its request and nothing else
            if not (self._is_abandoned and is_disconnect(error)):
                logger.exception(
                    "The app failed on %s %r from %s", scope["method"], scope["path"], self._channel.peer
                )
        if self._ended:
            return
        self._ended = True
        if self._parser.our_state is h11.SEND_RESPONSE and not self._channel.is_broken:
            _send_error(self._parser, self._channel, 400 if self._is_abandoned else 500)
        else:
            self._channel.abort(Code.HANDLER_FAILED)

    @property
    def _is_abandoned(self) -> bool:
        return self._channel.is_broken or self._parser.their_state is h11.ERROR

    async def receive(self) -> Message:
        parser, pieces = self._parser, []
        with suppress(ConnectionLost, h11.RemoteProtocolError):
            while not (self._request_ended or self._ended):
                event = parser.next_event()
                if type(event) is h11.Data:
                    pieces.append(event.data)
                elif type(event) is h11.EndOfMessage or pieces:
                    self._request_ended = type(event) is h11.EndOfMessage
                    self._channel.stream.settle()
                    return {
                        "type": "http.request",
                        "body": b"".join(pieces),
                        "more_body": not self._request_ended,
                    }
                elif parser.they_are_waiting_for_100_continue:
                    self._channel.write(parser.send(h11.InformationalResponse(status_code=100, headers=[])))
                elif self._channel.stream.readable:
                    parser.receive_data(await self._channel.receive(_BODY_PIECE_BYTES))
                else:
                    await self._channel.wait_readable(or_until=lambda: self._ended or self._request_ended)
        # A caller's FIN is no disconnect: it may have said all it has to say, and be waiting.
        while not (self._ended or self._is_abandoned):
            await self._channel.changed()
        await anyio.lowlevel.checkpoint()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        kind, channel = message["type"], self._channel
        if self._ended or kind != ("http.response.body" if self._started else "http.response.start"):
            raise RuntimeError(f"The ASGI message {kind!r} is not expected here.")
        if channel.stream.write_fault:
            raise Disconnected(f"{channel.peer} is no longer waiting for the response.")
        if not self._started:
            self._start(message["status"], list(message.get("headers", ())))
            return
        if (body := message.get("body")) and not self._bodyless:
            for piece in self._parser.send_with_data_passthrough(h11.Data(data=bytes(body))) or ():
                channel.write(piece)
        if message.get("more_body"):
            await anyio.lowlevel.checkpoint()
        else:
            self._end()
        with suppress(ConnectionLost):  # the next `send` says so, if there is one
            await channel.drain()

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        response = h11.Response(status_code=status, headers=headers, reason=_PHRASES.get(status, b""))
        self._channel.write(self._parser.send(response))
        self._started = True
        self._bodyless = self._bodyless or status in (204, 304)

    def _end(self) -> None:
        self._channel.write(self._parser.send(h11.EndOfMessage()))
        self._ended = True
        self._channel.notify()
        if self._parser.our_state is h11.MUST_CLOSE:
            self._channel.close()  # now, because the app may go on with background work
        self._channel.push()
