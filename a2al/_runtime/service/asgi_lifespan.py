"""The ASGI lifespan protocol, which starts an app before any request and shuts it down after the last."""

import logging
from collections.abc import Awaitable, Callable, MutableMapping
from contextvars import ContextVar
from typing import Any

import anyio

from a2al._base.concurrency import BackgroundTasks, Notifier, contain_cancellation, is_cancelled_by_asyncio
from a2al._base.errors import AppStartupFailed

AsgiMessage = MutableMapping[str, Any]
# Each framework has types of its own for the three arguments, and all must be accepted.
App = Callable[[Any, Any, Any], Awaitable[None]]

SHUTDOWN_TIMEOUT_S = 10.0
NESTING_MAX = 2  # an app's start-up may serve another app, whose start-up may not
_ADVICE = "If you call `serve` from inside the app's own lifespan, pass `lifespan=False`."
_enclosing: ContextVar[tuple["Lifespan", ...]] = ContextVar("a2al_lifespans", default=())

logger = logging.getLogger("a2al.serving")


class Lifespan:
    """Runs one app's lifespan in a task of its own.

    The task is shielded from the node's cancellation, so that the app is always told to shut down.
    """

    def __init__(self, app: App, state: dict[str, Any]) -> None:
        self.has_started = False
        self._app = app
        self._state = state
        self._changed = Notifier()
        self._scope = anyio.CancelScope(shield=True)
        self._told_to_start = False
        self._stopping = False
        self._told_to_stop = False
        self._ended = False
        self._failure: str | None = None
        self._error: Exception | None = None

    @staticmethod
    def check_outside(app: App) -> None:
        """Refuse to start a lifespan from inside its own start-up, which would never end."""
        starting = [lifespan for lifespan in _enclosing.get() if not lifespan.has_started]
        if len(starting) >= NESTING_MAX or any(lifespan._app is app for lifespan in starting):
            raise AppStartupFailed(f"The app is being served from inside its own lifespan. {_ADVICE}")

    async def start(self, tasks: BackgroundTasks) -> None:
        """Wait for the app's start-up. One that ends without any message has no lifespan, and is served."""
        tasks.start(self._run)
        try:
            while not (self.has_started or self._ended):
                await self._changed.wait()
            if self._failure is not None:
                last_line = self._failure.strip().rpartition("\n")[2]
                if isinstance(self._error, AppStartupFailed):
                    raise self._error
                raise AppStartupFailed(f"The app's start-up failed: {last_line} ({_ADVICE})") from self._error
            self.has_started = True
        finally:
            if not self.has_started:
                self._scope.cancel()

    async def stop(self) -> None:
        """Tell the app to shut down, and wait for that unless we are called from inside its lifespan."""
        self._stopping = True
        self._changed.notify()
        self._scope.deadline = anyio.current_time() + (SHUTDOWN_TIMEOUT_S if self.has_started else 0)
        while not self._ended and self not in _enclosing.get():
            await self._changed.wait()

    async def _run(self) -> None:
        _enclosing.set((*_enclosing.get(), self))
        scope = {"type": "lifespan", "asgi": {"version": "3.0", "spec_version": "2.0"}, "state": self._state}
        try:
            with self._scope, contain_cancellation():
                await self._app(scope, self._receive, self._send)
        except Exception as error:  # the app's own, which its owner is told of
            self._error = error
            if self.has_started and not is_cancelled_by_asyncio():
                logger.exception("The app's lifespan failed")
        finally:
            self._ended = True
            self._changed.notify()

    async def _receive(self) -> AsgiMessage:
        if not self._told_to_start:
            self._told_to_start = True
            return {"type": "lifespan.startup"}
        while self._told_to_stop or not self._stopping:
            await self._changed.wait()
        self._told_to_stop = True
        return {"type": "lifespan.shutdown"}

    async def _send(self, message: AsgiMessage) -> None:
        match message["type"]:
            case "lifespan.startup.complete":
                self.has_started = True
                self._changed.notify()
            case "lifespan.startup.failed":
                self._failure = str(message.get("message", ""))
                self._scope.deadline = anyio.current_time() + 1  # time to raise the exception behind it
            case "lifespan.shutdown.complete":
                self._scope.deadline = anyio.current_time() + 1
            case "lifespan.shutdown.failed":
                logger.error("The app's shutdown failed: %s", message.get("message", ""))
                self._scope.deadline = anyio.current_time() + 1
            case other:
                raise RuntimeError(f"{other!r} is not a lifespan message.")
