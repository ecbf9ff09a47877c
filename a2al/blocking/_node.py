"""The blocking `Agent` and `Node`. A method is written out only where it needs more than `sync_method`."""

import atexit
import inspect
import logging
import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast, final

import a2al
from a2al import AID, Event, Identity, Tunnel
from a2al._base import arguments
from a2al._runtime.service.app_types import AsgiApp, WsgiApp, is_wsgi
from a2al.blocking._features import (
    Access,
    Chat,
    Contacts,
    Delivery,
    Inbox,
    Notes,
    Objects,
    PeerStream,
    Records,
    Rooms,
)
from a2al.blocking._portal import CallerQueue, Portal, SyncContext, SyncIterator, SyncUpload, check_may_block
from a2al.blocking._serving import HandlerThreads, as_asgi, join_handlers
from a2al.blocking._wrapper import SyncWrapper, parameters_of, sync_method

if TYPE_CHECKING:
    import httpx2  # slow to import, so it is loaded at the first call that needs it


URGENT_TIMEOUT_S = 1.0

logger = logging.getLogger("a2al.serving")

_left_open: dict["Node", None] = {}


@final
class Agent(SyncWrapper[a2al.Agent]):
    """The blocking form of `a2al.Agent`."""

    aid: AID
    name: str
    identity: Identity
    access: Access
    records: Records
    notes: Notes
    contacts: Contacts
    inbox: Inbox
    rooms: Rooms
    objects: Objects

    delivery = sync_method(a2al.Agent.delivery, Delivery)
    outbox = sync_method(a2al.Agent.outbox, list[Delivery])
    rotate = sync_method(a2al.Agent.rotate)
    advertise = sync_method(a2al.Agent.advertise)
    withdraw = sync_method(a2al.Agent.withdraw)
    discover = sync_method(a2al.Agent.discover)
    resolve = sync_method(a2al.Agent.resolve)
    wait_for = sync_method(a2al.Agent.wait_for)
    connect = sync_method(a2al.Agent.connect, PeerStream)
    serve_tcp = sync_method(a2al.Agent.serve_tcp)
    stop_serving = sync_method(a2al.Agent.stop_serving)

    def chat(self, peer: AID | str) -> Chat:
        return Chat(self._portal, self._inner.chat(peer))

    def events(self, after: int | None = None) -> Iterator[Event]:
        return SyncIterator(self._portal, lambda: self._inner.events(after))

    @parameters_of(a2al.Agent.tunnel)
    def tunnel(self, *args: Any, **options: Any) -> AbstractContextManager[Tunnel, None]:
        return SyncContext(self._portal, self._inner.tunnel(*args, **options))

    @parameters_of(a2al.Agent.http_client)
    def http_client(self, **options: Any) -> "httpx2.Client":
        from a2al.blocking._http import blocking_client

        return blocking_client(self._portal, self._inner.http_client(**options))

    def fetch(
        self,
        peer: AID | str,
        path: str,
        *,
        method: str | None = None,
        headers: Mapping[str, str] | Iterable[tuple[str, str]] | None = None,
        params: Mapping[str, Any] | Iterable[tuple[str, Any]] | str | None = None,
        content: str | bytes | Iterable[bytes] | None = None,
        json: Any = None,
        token: str | None = None,
        timeout: float | None = 60,
        max_bytes: int | None = 64 * 2**20,
    ) -> "httpx2.Response":
        caller_queue = CallerQueue()
        body = (
            content
            if isinstance(content, str | bytes | None)
            else SyncUpload(self._portal, content, caller_queue)
        )
        return self._portal.call(
            lambda: self._inner.fetch(
                peer,
                path,
                method=method,
                headers=headers,
                params=params,
                content=body,
                json=json,
                token=token,
                timeout=timeout,
                max_bytes=max_bytes,
            ),
            caller_queue=caller_queue,
        )

    def serve(
        self, app: AsgiApp | WsgiApp, *, lifespan: bool = True, state: Mapping[str, Any] | None = None
    ) -> None:
        async def begin() -> None:
            served = as_asgi(app, self._portal) if is_wsgi(app) else cast(AsgiApp, app)
            await self._inner.serve(served, lifespan=lifespan, state=state)

        self._portal.call(begin)

    def serve_streams(self, handler: Callable[[PeerStream], object]) -> None:
        async def begin() -> None:
            threads = HandlerThreads(self._portal)
            await self._inner.serve_streams(
                lambda stream: threads.run(lambda: handler(PeerStream(self._portal, stream)))
            )

        arguments.function(handler, "handler", "stream")
        if inspect.iscoroutinefunction(handler):
            raise TypeError("A stream handler is a plain function here, not an async one.")
        self._portal.call(begin)


@final
class Node(SyncWrapper[a2al.Node]):
    """The blocking form of `a2al.Node`."""

    agent = sync_method(a2al.Node.agent, Agent)
    agents = sync_method(a2al.Node.agents, list[Agent])
    remove_agent = sync_method(a2al.Node.remove_agent)
    backup = sync_method(a2al.Node.backup)
    status = sync_method(a2al.Node.status)

    @parameters_of(a2al.Node.__init__)
    def __init__(self, *args: Any, **options: Any) -> None:
        inner = a2al.Node(*args, **options)
        super().__init__(Portal(lambda: inner.address), inner)
        self._block: SyncContext[a2al.Node] | None = None
        self._lock = threading.RLock()

    @property
    def address(self) -> str:
        async def read() -> str:
            return self._inner.address

        return self._portal.call(read)

    def open(self) -> Self:
        """Open the node without a `with` block, until `close` or the end of the program's main thread."""
        _left_open[self.__enter__()] = None
        return self

    def close(self) -> None:
        """Close the node, as the end of its block does. One that is not open is no error."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        if self._block:
            self._portal.process.check()
        check_may_block()
        with self._lock:
            if self._block:
                raise RuntimeError("This node is open already.")
            self._portal = Portal(self._portal.check_node)
            try:
                self._portal.start()
                block = SyncContext(self._portal, self._inner)
                block.__enter__()
                self._block = block
            finally:
                if not self._block:
                    self._portal.stop(URGENT_TIMEOUT_S)
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None = None, *_: object
    ) -> None:
        self._close(error_type, is_urgent=_is_second_interrupt(error))

    def _close(self, error_type: type[BaseException] | None, *, is_urgent: bool) -> None:
        """Close the node. After a second Ctrl-C, or one during the close, a blocked loop is left behind."""
        if self._portal.process.is_another:
            return
        check_may_block()
        with self._lock:
            block = self._block
            portal = self._portal
            if not block:
                return
            try:
                if not is_urgent:
                    block.__exit__(error_type)
            except KeyboardInterrupt:
                is_urgent = True
                raise
            finally:
                self._block = None
                _left_open.pop(self, None)
                if not portal.stop(URGENT_TIMEOUT_S if is_urgent else math.inf):
                    logger.warning("The node was left to close by itself, since its event loop is busy.")
        if not is_urgent:
            join_handlers(portal)


def _is_second_interrupt(error: BaseException | None) -> bool:
    return isinstance(error, KeyboardInterrupt) and isinstance(error.__context__, KeyboardInterrupt)


def _close_those_left_open() -> None:
    def close(node: Node, error_type: type[BaseException] | None, *_: object) -> None:
        node._close(None, is_urgent=was_interrupted_twice or error_type is KeyboardInterrupt)

    was_interrupted_twice = _is_second_interrupt(getattr(sys, "last_value", None))
    with ExitStack() as closing:
        for node in list(_left_open):
            closing.push(partial(close, node))


# `atexit` would be too late: by then Python has waited for the threads that wait on a node. This is the
# earlier hook that `concurrent.futures` uses.
getattr(threading, "_register_atexit", atexit.register)(_close_those_left_open)
