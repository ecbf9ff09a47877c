"""Monitoring HTTP requests: a span and a duration for each, and a line in the log for each that is served.

Nothing here records a query, a header or a body, since any of those may hold a secret.
"""

import logging
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import anyio

from a2al._base import metrics, telemetry
from a2al._base.concurrency import contain_cancellation
from a2al._net.stream import AsyncStream
from a2al._runtime.service.asgi_lifespan import App, AsgiMessage
from a2al.core.errors import A2ALError
from a2al.core.http.heads import Headers
from a2al.core.identity.aid import AID

if TYPE_CHECKING:
    import httpx2
    from opentelemetry.trace import Span

SHOWN_BYTES_MAX = 256  # of a method or a path

_KNOWN_METHODS = frozenset({"DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"})
_CONTEXT_HEADERS = [name.encode() for name in telemetry.CONTEXT_HEADERS]
_WEBSOCKET_STATUS = {"websocket.accept": 101, "websocket.close": 403}
_DOOR_CODE = re.compile(rb"(?<=/v1/door/)(?!join$).+")  # with which anyone can join a coalition

logger = logging.getLogger("a2al.requests")


class _Measurement:
    """The span and the duration of one request, at either end. `status` is set once a response begins."""

    def __init__(self, metric: metrics.Metric, method: str, failing_from_status: int) -> None:
        self.span: Span | None = None
        self.status: int | None = None
        self.has_ended = False
        self.duration_s = 0.0
        self.span_name = method if method in _KNOWN_METHODS else "HTTP"
        self.attributes: telemetry.Attributes = {
            "http.request.method": method if method in _KNOWN_METHODS else "_OTHER"
        }
        self._metric = metric
        self._failing_from_status = failing_from_status
        self._began_at = anyio.current_time()

    def end(self, error_type: str | None) -> None:
        self.has_ended = True
        self.duration_s = anyio.current_time() - self._began_at
        if self.status is not None:
            self.attributes["http.response.status_code"] = self.status
            if error_type is None and self.status >= self._failing_from_status:
                error_type = str(self.status)
        if error_type:
            self.attributes["error.type"] = error_type
        metrics.record(self._metric, self.duration_s, self.attributes)
        if self.span:
            self.span.set_attributes(self.attributes)
            telemetry.end_span(self.span, error_type)


class OutgoingCall:
    """The monitoring of one request that we make. `headers` are the ones to send, with the span's context."""

    def __init__(self, request: "httpx2.Request", peer: AID) -> None:
        self.headers = request.headers.raw
        self._measurement = measurement = _Measurement(metrics.CALLS_MADE, request.method, 400)
        if telemetry.tracer():
            attributes = measurement.attributes | {
                "url.full": f"a2al://{peer}{_shown_path(request.url.raw_path.partition(b'?')[0])}",
                "server.address": str(peer),
                "a2al.peer": str(peer),
            }
            # A context that the program has put in the headers itself comes before the current one.
            parent = telemetry.read_context(_context_in(self.headers), over_current=True)
            measurement.span = telemetry.start_span(measurement.span_name, "CLIENT", attributes, parent)
            self.headers = _with_context(self.headers, measurement.span)

    def handle_response(self, status: int, agent: AID) -> None:
        self._measurement.status = status
        if self._measurement.span:
            self._measurement.span.set_attribute("a2al.agent", str(agent))

    def end(self, error: BaseException | None = None) -> None:
        """End the call, unless it has ended. An httpx2 error goes by the name of ours that caused it."""
        if self._measurement.has_ended:
            return
        if error and not isinstance(error, A2ALError) and isinstance(error.__cause__, A2ALError):
            error = error.__cause__
        self._measurement.end(None if error is None else telemetry.name_error(error))

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)


def begin_call(request: "httpx2.Request", peer: AID) -> OutgoingCall | None:
    """Begin to monitor a request that we make, or return None if nothing would be recorded."""
    return OutgoingCall(request, peer) if telemetry.tracer() or metrics.is_on() else None


def monitored(app: App, stream: AsyncStream) -> App:
    """Return the app to run for one request on this stream: itself, if nothing would be recorded."""
    if telemetry.tracer() or metrics.is_on() or logger.isEnabledFor(logging.INFO):
        return _ServedRequest(app, stream)
    return app


class _ServedRequest:
    """ASGI middleware that monitors one request, until its response ends or its WebSocket is answered.

    The app may go on working after that, and stays in the request's trace.
    """

    def __init__(self, app: App, stream: AsyncStream) -> None:
        self._app = app
        self._stream = stream
        self._agents = {"a2al.peer": str(stream.peer), "a2al.agent": str(stream.connection.local)}
        self._has_disconnected = False
        self._unsent_bytes = math.inf  # of the response's body

    async def __call__(
        self,
        scope: dict[str, Any],
        receive: Callable[[], Awaitable[AsgiMessage]],
        send: Callable[[AsgiMessage], Awaitable[None]],
    ) -> None:
        self._scope = scope
        self._receive_from_caller = receive
        self._send_to_caller = send
        self._method = scope.get("method", "GET")  # a WebSocket's scope has none
        self._path = _shown_path(scope["raw_path"])
        self._measurement = measurement = _Measurement(metrics.CALLS_SERVED, self._method, 500)
        context = telemetry.NOT_TRACED
        if telemetry.tracer() and not _makes_server_spans(self._app):
            attributes = measurement.attributes | self._agents
            attributes |= {
                "url.path": self._path,
                "url.scheme": "a2al",
                "client.address": str(self._stream.peer),
            }
            parent = telemetry.read_context(_context_in(scope["headers"]))
            measurement.span = telemetry.start_span(measurement.span_name, "SERVER", attributes, parent)
            context = telemetry.inside(measurement.span, parent)
            # Instrumentation in the app reads these, and so puts its spans under ours and not beside it.
            scope["headers"] = _with_context(scope["headers"], measurement.span)
        with context:
            try:
                with contain_cancellation():
                    await self._app(scope, self._receive, self._send)
            except BaseException as error:
                self._end_unanswered(error)
                raise
            self._end_unanswered(None)

    async def _receive(self) -> AsgiMessage:
        message = await self._receive_from_caller()
        self._has_disconnected |= message["type"] == "http.disconnect"
        return message

    async def _send(self, message: AsgiMessage) -> None:
        kind = message["type"]
        if kind == "http.response.start":  # whose headers may be an iterator, and are read twice
            message = {**message, "headers": list(message.get("headers", ()))}
        await self._send_to_caller(message)
        if self._measurement.has_ended:
            return
        if kind == "http.response.start":
            self._measurement.status = int(message["status"])
            self._unsent_bytes = _body_size(self._method, message)
            if self._measurement.span is None and telemetry.tracer():
                self._name_agents_in_apps_span()
        elif kind in _WEBSOCKET_STATUS:
            self._measurement.status = _WEBSOCKET_STATUS[kind]
            self._end(None)
        elif kind == "http.response.body":
            self._unsent_bytes -= len(message.get("body") or b"")
            if not message.get("more_body"):
                self._unsent_bytes = 0
        # A caller that has the whole response may leave before the app says that there is no more.
        if self._unsent_bytes <= 0:
            self._end(telemetry.CANCELLED if self._stream.raw.write_fault else None)

    def _name_agents_in_apps_span(self) -> None:
        from opentelemetry import trace

        trace.get_current_span().set_attributes(self._agents)

    def _end_unanswered(self, error: BaseException | None) -> None:
        """End a request that the app has left unfinished, with the status that the server sends for it."""
        if self._measurement.has_ended:
            return
        error_type = None if error is None else telemetry.name_error(error)
        status = None
        if self._stream.is_broken:
            error_type = telemetry.CANCELLED
        elif self._has_disconnected:  # which on a sound stream means that the request was not valid HTTP
            status = 400
            error_type = telemetry.CANCELLED
        elif error is None and self._scope["type"] == "websocket":
            status = 403
        elif error_type != telemetry.CANCELLED:
            status = 500
            error_type = error_type or "unfinished"
        self._measurement.status = self._measurement.status or status
        self._end(error_type)

    def _end(self, error_type: str | None) -> None:
        measurement = self._measurement
        route = getattr(self._scope.get("route"), "path_format", None)  # where Starlette leaves it
        # The route of an app that is mounted in another lacks its prefix, which may have a peer's text.
        if measurement.span and isinstance(route, str) and not self._scope.get("root_path"):
            measurement.span.update_name(f"{measurement.span_name} {route}")
            measurement.span.set_attribute("http.route", route)
        measurement.end(error_type)
        logger.info(
            "%s %s %s %s %s %.1f ms",
            self._stream.peer,
            self._stream.connection.local,
            _shown(self._method.encode()),
            self._path,
            measurement.status or "-",
            measurement.duration_s * 1000,
        )


def _makes_server_spans(app: App) -> bool:
    """Whether this is a FastAPI app with its own tracing on. If that cannot be told, our span holds its."""
    settings = getattr(app, "_telemetry", None)
    return isinstance(settings, Mapping) and settings.get("tracing") is True


def _body_size(method: str, start: AsgiMessage) -> float:
    """Return how many bytes of body follow a valid start of a response, or infinity if it does not say."""
    if method == "HEAD" or start["status"] in (204, 304):
        return 0
    for name, value in start["headers"]:
        if name.lower() in (b"content-length", "content-length"):
            return int(value)
    return math.inf


def _shown_path(path: bytes) -> str:
    """Return a path as `_shown` does, without the one secret that a protocol of ours puts in a path."""
    return _shown(_DOOR_CODE.sub(b"REDACTED", path))


def _shown(data: bytes) -> str:
    """Return a peer's text as one word of printable ASCII, so that it cannot forge a line or a field."""
    return quote(data[:SHOWN_BYTES_MAX], safe="/%:@!$&'()*+,;=")


def _context_in(headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    context: dict[str, str] = {}
    for name, value in headers:
        if name.lower() in _CONTEXT_HEADERS:
            key = name.lower().decode()
            text = value.decode("latin-1")
            context[key] = f"{context[key]},{text}" if key in context else text
    return context


def _with_context(headers: Iterable[tuple[bytes, bytes]], span: "Span") -> Headers:
    others = [(name, value) for name, value in headers if name.lower() not in _CONTEXT_HEADERS]
    return others + [(name.encode(), value.encode()) for name, value in telemetry.headers_of(span).items()]
