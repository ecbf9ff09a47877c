"""A WSGI app as an ASGI one. Each request has a thread, and its bodies stream with back-pressure."""

import inspect
import io
import sys
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeGuard
from urllib.parse import unquote_to_bytes

from a2al.blocking._crew import Crew
from a2al.blocking._loop import Loop

AsgiApp = Callable[[Any, Any, Any], Awaitable[None]]
WsgiApp = Callable[[Any, Any], Iterable[bytes]]
Event = dict[str, Any]

_signature = inspect.signature
if sys.version_info >= (3, 14):
    import annotationlib

    # An app's annotations may name what is imported only for a type checker.
    _signature = partial(inspect.signature, annotation_format=annotationlib.Format.FORWARDREF)


def is_wsgi(app: AsgiApp | WsgiApp) -> TypeGuard[WsgiApp]:
    """Whether it is a plain callable that takes two arguments. An ASGI app needs three."""
    try:
        _signature(app).bind("environ", "start_response")
    except (TypeError, ValueError):
        return False
    return not any(map(inspect.iscoroutinefunction, (app, type(app).__call__)))


def as_asgi(app: WsgiApp, loop: Loop) -> AsgiApp:
    async def serve(
        scope: Event, receive: Callable[[], Awaitable[Event]], send: Callable[[Event], Awaitable[None]]
    ) -> None:
        if scope["type"] == "http":
            environ = _environ(scope, io.BufferedReader(_Input(lambda: loop.call(receive))))
            response = _Response(lambda event: loop.call(lambda: send(event)))
            await crew.run(lambda: response.run(app, environ))
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})

    crew = Crew(loop)
    return serve


def _environ(scope: Event, body: io.BufferedIOBase) -> dict[str, Any]:
    environ = {
        "REQUEST_METHOD": scope["method"],
        "SCRIPT_NAME": "",
        "PATH_INFO": unquote_to_bytes(scope["raw_path"]).decode("latin-1"),
        "QUERY_STRING": scope["query_string"].decode("latin-1"),
        "SERVER_NAME": str(scope["extensions"]["a2al"]["agent"]).lower(),
        "SERVER_PORT": "80",
        "SERVER_PROTOCOL": f"HTTP/{scope['http_version']}",
        "REMOTE_ADDR": scope["client"][0],
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": scope["scheme"],
        "wsgi.input": body,
        "wsgi.input_terminated": True,
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": False,
        "wsgi.run_once": False,
        "asgi.scope": scope,  # where `a2al.caller` looks
    }
    for name, raw in scope["headers"]:
        if b"_" not in name:  # which could pass for the same name with a dash
            key, value = name.decode("latin-1").upper().replace("-", "_"), raw.decode("latin-1")
            key = key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"
            joint = "; " if key == "HTTP_COOKIE" else ","
            environ[key] = f"{environ[key]}{joint}{value}" if key in environ else value
    return environ


class ClientDisconnect(ConnectionResetError):
    """By its name the server knows that this is not the app's fault, and logs nothing."""


class _Input(io.RawIOBase):
    def __init__(self, receive: Callable[[], Event]) -> None:
        self._receive = receive
        self._piece = io.BytesIO()
        self._has_more = True

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._piece.readinto(buffer)) and self._has_more:
            if (event := self._receive())["type"] == "http.disconnect":
                raise ClientDisconnect("The caller left before its request was whole.")
            self._piece, self._has_more = io.BytesIO(event["body"]), event["more_body"]
        return count


class _Response:
    """The head waits for the first bytes of the body, so that until then the app can change it."""

    def __init__(self, send: Callable[[Event], None]) -> None:
        self._send = send
        self._head: Event | None = None
        self._has_begun = False

    def run(self, app: WsgiApp, environ: dict[str, Any]) -> None:
        pieces = app(environ, self._start)
        try:
            for piece in filter(None, pieces):
                self._write(piece)
            self._write(b"", more=False)
        finally:
            if hasattr(pieces, "close"):
                pieces.close()

    def _start(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], None]:
        if exc_info and self._has_begun:
            raise exc_info[1]
        raw = [(name.encode("latin-1"), value.strip().encode("latin-1")) for name, value in headers]
        self._head = {"type": "http.response.start", "status": int(status[:3]), "headers": raw}
        return self._write

    def _write(self, piece: bytes, *, more: bool = True) -> None:
        if self._head is None:
            raise RuntimeError("The WSGI app did not call `start_response`.")
        if not self._has_begun:
            self._has_begun = True
            self._send(self._head)
        self._send({"type": "http.response.body", "body": piece, "more_body": more})
