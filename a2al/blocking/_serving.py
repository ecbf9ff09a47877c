"""Serving plain functions and WSGI apps, each call on a thread of its own.

The threads are not a pool's, which the interpreter would wait for at exit, and which nothing here could join.
"""

import io
import logging
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote_to_bytes

import anyio

from a2al._base import telemetry
from a2al._runtime.service.app_types import AsgiApp, WsgiApp
from a2al.blocking._portal import Portal

THREADS_MAX = 64
JOIN_TIMEOUT_S = 1.0

logger = logging.getLogger("a2al.serving")

Event = dict[str, Any]


class HandlerThreads:
    """The threads on which one service's plain handlers run, no more than `count_max` at a time."""

    def __init__(self, portal: Portal, count_max: int = THREADS_MAX) -> None:
        self._portal = portal
        self._slots = anyio.Semaphore(count_max)

    async def run(self, handler: Callable[[], object]) -> None:
        """Run a handler, and raise what it raises. If this is cancelled, it is left to end by itself."""

        def work() -> None:
            try:
                handler()
            except Exception as error:  # noqa: BLE001, because it is raised again below
                failures.append(error)
            else:
                returned.set()
            finally:
                self._portal.post(ended.set)

        failures: list[Exception] = []
        returned = threading.Event()
        ended = anyio.Event()
        async with self._slots:
            _HandlerThread(self._portal, telemetry.carried(work)).start()
            await ended.wait()
        if failures:
            raise failures[0]
        if not returned.is_set():
            raise RuntimeError("The handler ended its thread, as by `sys.exit`.")


class _HandlerThread(threading.Thread):
    """A thread that runs one handler, and knows its node's portal so that it can be joined."""

    def __init__(self, portal: Portal, work: Callable[[], None]) -> None:
        super().__init__(target=work, name="a2al-handler", daemon=True)
        self.portal = portal


def join_handlers(portal: Portal) -> None:
    """Wait briefly for a closed node's handlers. Only one that is busy with something else can be left."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    handlers = [thread for thread in others if isinstance(thread, _HandlerThread) and thread.portal is portal]
    deadline = time.monotonic() + JOIN_TIMEOUT_S
    for thread in handlers:
        thread.join(max(deadline - time.monotonic(), 0))
    if count := sum(thread.is_alive() for thread in handlers):
        logger.warning(
            "The node closed with %d of its handlers still running. A thread cannot be stopped.", count
        )


def as_asgi(app: WsgiApp, portal: Portal) -> AsgiApp:
    """A WSGI app as an ASGI one. Each request has a thread, and its bodies stream with back-pressure."""

    async def serve(
        scope: Event, receive: Callable[[], Awaitable[Event]], send: Callable[[Event], Awaitable[None]]
    ) -> None:
        if scope["type"] == "http":
            environ = _environ(scope, io.BufferedReader(_Input(lambda: portal.call(receive))))
            response = _Response(lambda event: portal.call(lambda: send(event)))
            await threads.run(lambda: response.run(app, environ))
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})

    threads = HandlerThreads(portal)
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
            key = name.decode("latin-1").upper().replace("-", "_")
            if key not in ("CONTENT_TYPE", "CONTENT_LENGTH"):
                key = f"HTTP_{key}"
            value = raw.decode("latin-1")
            separator = "; " if key == "HTTP_COOKIE" else ","
            environ[key] = f"{environ[key]}{separator}{value}" if key in environ else value
    return environ


class ClientDisconnect(ConnectionResetError):
    """The caller has left. By this name the server knows that the app is not at fault, and logs nothing."""


class _Input(io.RawIOBase):
    """A request's body as the file `wsgi.input`."""

    def __init__(self, receive: Callable[[], Event]) -> None:
        self._receive = receive
        self._piece = io.BytesIO()
        self._has_more = True

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._piece.readinto(buffer)
        while not count and self._has_more:
            event = self._receive()
            if event["type"] == "http.disconnect":
                raise ClientDisconnect("The caller left before its request was whole.")
            self._piece = io.BytesIO(event["body"])
            self._has_more = event["more_body"]
            count = self._piece.readinto(buffer)
        return count


class _Response:
    """A WSGI app's response. Its head waits for the body's first bytes, so the app can still change it."""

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
