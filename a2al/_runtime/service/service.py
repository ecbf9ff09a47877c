"""An agent's service in one process: putting it in place, running it on each stream, and stopping it."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, Protocol

import anyio

from a2al._base import arguments
from a2al._base.concurrency import BackgroundTasks, Notifier, contain_cancellation, run_shielded
from a2al._base.errors import AlreadyServing, ConnectionLost, NodeClosed
from a2al._net.busy_streams import BusyStreams, wait_while
from a2al._net.stream import AsyncStream
from a2al._net.stream_router import Handler
from a2al._runtime.context import AgentContext
from a2al._runtime.service.asgi_http import serve_http
from a2al._runtime.service.asgi_lifespan import App, Lifespan
from a2al._runtime.service.server import cut_admitted
from a2al._runtime.service.streams import PeerStream
from a2al._runtime.service.tcp_proxy import TcpProxy, TrafficMeter
from a2al.core.addresses import parse_host
from a2al.core.quic.control import StreamErrorCode
from a2al.transports._tcp import TcpSocket

TCP_CONNECT_TIMEOUT_S = 5.0
STOP_GRACE_S = 2.0  # for open streams to end by themselves, and again for their handlers once cancelled

logger = logging.getLogger("a2al.serving")


class Admitter(Protocol):
    """What gives a service its streams: the agent's `ServiceServer`, or the way to one in another process."""

    def add(self, handler: Handler) -> None: ...

    def remove(self, handler: Handler) -> None: ...

    async def settled(self) -> None:
        """Wait until the handlers that have been added or removed are known where streams are admitted."""


class Stoppable(Protocol):
    """What runs the user's code, and gets time to finish at a close: a `Service`, or `Consumers`."""

    def withdraw(self) -> None: ...

    async def wait_until_idle(self) -> None: ...

    async def stop(self, *, grace_s: float) -> None: ...


class Service:
    """Runs one agent's service, which is an ASGI app, a handler of raw streams or a TCP address."""

    def __init__(self, agent_context: AgentContext, admitter: Admitter, tasks: BackgroundTasks) -> None:
        self.tcp_proxies: dict[int, TcpProxy] = {}  # by the port that a TCP service sees
        self._agent_context = agent_context
        self._admitter = admitter
        self._tasks = tasks
        self._handler: Handler | None = None
        self._withdrawn: Handler | None = None  # which still runs the streams that were on their way to it
        self._lifespan: Lifespan | None = None
        self._running: dict[AsyncStream, tuple[Handler, anyio.CancelScope]] = {}
        self._stream_ended = Notifier()

    async def serve_app(self, app: App, state: Mapping[str, Any] | None, *, lifespan: bool) -> None:
        arguments.function(app, "app", "scope", "receive", "send")
        shared = arguments.mapping(state, "state")
        if arguments.flag(lifespan, "lifespan"):
            Lifespan.check_outside(app)
        self._check_can_serve()
        handler = partial(serve_http, app, shared)
        if not lifespan:
            self._set_handler(handler)
            await self._admitter.settled()
            return
        self._lifespan = starting = Lifespan(app, shared)
        try:
            await starting.start(self._tasks)
        finally:  # an app that has started is served, even if we were cancelled in the same turn
            if self._lifespan is starting:  # or it was stopped meanwhile
                if not starting.has_started:
                    self._lifespan = None
                elif not self._tasks.closing:
                    self._set_handler(handler)
        await self._admitter.settled()

    async def serve_streams(self, handler: Callable[[PeerStream], Awaitable[object]]) -> None:
        async def handle(stream: AsyncStream) -> None:
            stream.set_has_request(None)
            # A handler may read until the caller is done, or the caller may only have been probing.
            with suppress(anyio.EndOfStream):
                await handler(PeerStream(stream))

        arguments.function(handler, "handler", "stream")
        self._check_can_serve()
        self._set_handler(handle)
        await self._admitter.settled()

    async def serve_tcp(self, host: str, port: int) -> None:
        async def handle(stream: AsyncStream) -> None:
            stream.set_has_request(True)  # we cannot tell a pause in its answer from the end
            try:
                with anyio.fail_after(TCP_CONNECT_TIMEOUT_S):
                    tcp = await TcpSocket.connect(host, port)
            except OSError as error:
                logger.warning("The TCP service at %s port %d cannot be reached: %r", host, port, error)
                stream.abort(StreamErrorCode.SERVICE_DOWN)
            else:
                source_port = tcp.port
                self.tcp_proxies[source_port] = proxy = TcpProxy(stream, tcp, TrafficMeter())
                try:
                    await proxy.run()
                finally:
                    self.tcp_proxies.pop(source_port, None)

        host = parse_host(arguments.text(host, "host"))
        arguments.whole(port, "port", 1, 65535)
        self._check_can_serve()
        self._set_handler(handle)
        await self._admitter.settled()

    async def stop(self, *, grace_s: float = STOP_GRACE_S) -> None:
        """Take no more streams, wait for the busy ones, cut the rest, and end the app's lifespan."""
        lifespan = self._lifespan
        self._lifespan = None
        self.withdraw()
        async with AsyncExitStack() as steps:  # each runs, in the reverse order, even if we are cancelled
            if lifespan:
                steps.push_async_callback(lifespan.stop)
            steps.push_async_callback(self._cancel_old_streams)
            if grace_s:
                with anyio.move_on_after(grace_s):
                    await self.wait_until_idle()

    def withdraw(self) -> None:
        """Take no more streams."""
        if self._handler:
            self._admitter.remove(self._handler)
            self._withdrawn = self._handler
        self._handler = None

    async def wait_until_idle(self) -> None:
        """Wait, after `withdraw`, until none of the streams that were taken is busy."""
        if self._withdrawn:
            await self._admitter.settled()
        busy = BusyStreams()
        await wait_while(lambda: busy.among(self._old_streams()), self._stream_ended)

    def _old_streams(self) -> list[AsyncStream]:
        """The streams that are still open, of a service that is no longer in place."""
        return [stream for stream, (handler, _) in self._running.items() if handler is not self._handler]

    async def _cancel_old_streams(self) -> None:
        self._withdrawn = None
        for stream in self._old_streams():
            if stream.has_request is False and not stream.raw.unsent:
                stream.close()  # its last response is whole, and may not have arrived yet
            cut_admitted(stream, StreamErrorCode.NOT_SERVING)
            _, scope = self._running[stream]
            scope.cancel()
        with anyio.move_on_after(STOP_GRACE_S):
            while self._old_streams():
                await self._stream_ended.wait()

    def _check_can_serve(self) -> None:
        self._agent_context.check_present()
        if self._tasks.closing:
            raise NodeClosed("The node is closing, so it takes no new service.")
        if self._handler or self._lifespan:
            raise AlreadyServing(
                f"{self._agent_context.name!r} has a service already. Call `stop_serving` first."
            )

    def _set_handler(self, handler: Handler) -> None:
        async def run(stream: AsyncStream) -> None:
            if run is not self._handler and run is not self._withdrawn:
                cut_admitted(stream, StreamErrorCode.NOT_SERVING)
                return
            try:
                with anyio.CancelScope() as scope, contain_cancellation():
                    self._running[stream] = (run, scope)
                    await handler(stream)
            except Exception as error:  # a handler's failure ends its stream and nothing else
                if not (stream.is_broken and isinstance(error, ConnectionLost)):
                    name = self._agent_context.name
                    logger.exception("The service of %r failed on a stream from %s", name, stream.peer)
                stream.abort(StreamErrorCode.HANDLER_FAILED)
            finally:
                del self._running[stream]
                self._stream_ended.notify()

        self._handler = run
        self._admitter.add(run)


async def stop_all(services: Sequence[Stoppable], grace_s: float) -> None:
    """Stop a closing node's services together. Their apps shut down even if this is cancelled."""

    async def stop() -> None:
        async with anyio.create_task_group() as group:
            for service in services:
                group.start_soon(partial(service.stop, grace_s=0))

    try:
        if grace_s:
            for service in services:
                service.withdraw()
            with anyio.move_on_after(grace_s):
                async with anyio.create_task_group() as group:
                    for service in services:
                        group.start_soon(service.wait_until_idle)
    finally:
        await run_shielded(stop)
