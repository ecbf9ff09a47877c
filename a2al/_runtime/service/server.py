"""One agent's service: putting it in place, and admitting each stream to it."""

import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import anyio

from a2al._base import arguments
from a2al._base.concurrency import BackgroundTasks, Notifier, contain_cancellation
from a2al._base.errors import AlreadyServing, ConnectionLost, NodeClosed, StorageFailed
from a2al._net.stream import AsyncStream
from a2al._net.stream_router import OPENING_TIMEOUT_S, Handler
from a2al._runtime.context import AgentContext
from a2al._runtime.service.access import PolicyStore
from a2al._runtime.service.http.lifespan import App, Lifespan
from a2al._runtime.service.http.server import serve_http
from a2al._runtime.service.streams import PeerStream
from a2al._runtime.service.tcp_proxy import Meter, TcpProxy
from a2al.core.access import Guesses, Verdict, decide, is_known
from a2al.core.addresses import origin, parse_host
from a2al.core.bounded import FairSlots
from a2al.core.quic import control
from a2al.core.quic.control import Code
from a2al.transports._tcp import TcpSocket

TCP_CONNECT_TIMEOUT_S = 5.0
STOP_PATIENCE_S = 2.0

logger = logging.getLogger("a2al.serving")


class ServiceServer:
    def __init__(
        self,
        agent_context: AgentContext,
        policy_store: PolicyStore,
        tasks: BackgroundTasks,
        strangers: FairSlots,
    ) -> None:
        self.handlers: Mapping[bytes, Handler] = {
            control.SERVICE: self._admit,
            control.LEGACY: self._admit_legacy,
        }
        self.sessions: dict[int, tuple[AsyncStream, Meter]] = {}  # by the port that a TCP service sees
        self._agent_context = agent_context
        self._policy_store = policy_store
        self._tasks = tasks
        self._strangers = strangers
        self._guesses = Guesses()
        self._handler: Handler | None = None
        self._lifespan: Lifespan | None = None
        self._admitted: dict[
            AsyncStream, tuple[bytes, anyio.CancelScope]
        ] = {}  # with the token that each showed
        self._stream_ended = Notifier()
        policy_store.on_change = self._cut_those_now_denied

    async def serve_app(self, app: App, state: Mapping[str, Any] | None, *, lifespan: bool) -> None:
        arguments.function(app, "app", "scope", "receive", "send")
        shared = arguments.mapping(state, "state")
        if arguments.flag(lifespan, "lifespan"):
            Lifespan.check_outside(app)
        self._check_vacant()
        handler = partial(serve_http, app, shared)
        if not lifespan:
            self._handler = handler
            return
        self._lifespan = started = Lifespan(app, shared)
        try:
            await started.start(self._tasks)
        finally:  # an app that has started is served, even if we were cancelled in the same turn
            if self._lifespan is started:  # or it was stopped meanwhile
                self._handler, self._lifespan = (handler, started) if started.has_started else (None, None)

    def serve_streams(self, handler: Callable[[PeerStream], Awaitable[object]]) -> None:
        async def handle(channel: AsyncStream) -> None:
            with suppress(
                anyio.EndOfStream
            ):  # a handler that reads until the caller is done, or is only probed
                await handler(PeerStream(channel))

        arguments.function(handler, "handler", "stream")
        self._check_vacant()
        self._handler = handle

    def serve_tcp(self, host: str, port: int) -> None:
        async def handle(channel: AsyncStream) -> None:
            try:
                with anyio.fail_after(TCP_CONNECT_TIMEOUT_S):
                    tcp = await TcpSocket.connect(host, port)
            except OSError as error:
                logger.warning("The TCP service at %s port %d cannot be reached: %r", host, port, error)
                channel.abort(Code.SERVICE_DOWN)
            else:
                self.sessions[source := tcp.port] = _, meter = channel, Meter()
                try:
                    await TcpProxy(channel, tcp, meter).run()
                finally:
                    self.sessions.pop(source, None)

        host = parse_host(arguments.text(host, "host"))
        arguments.whole(port, "port", 1, 65535)
        self._check_vacant()
        self._handler = handle

    async def stop(self, *, patience_s: float = STOP_PATIENCE_S) -> None:
        """Admit no more, let open streams end for a moment, cut the rest, and end the app's lifespan."""
        self._handler, lifespan, self._lifespan = None, self._lifespan, None
        streams = dict(self._admitted)
        async with AsyncExitStack() as steps:  # each runs, in the reverse order, even if we are cancelled
            if lifespan:
                steps.push_async_callback(lifespan.stop)
            steps.push_async_callback(self._cancel, streams)
            with anyio.move_on_after(patience_s):
                await self._ended(streams)

    async def _cancel(self, streams: Mapping[AsyncStream, tuple[bytes, anyio.CancelScope]]) -> None:
        for channel, (_, scope) in streams.items():
            if channel in self._admitted:
                _cut(channel, Code.NOT_SERVING)
                scope.cancel()
        with anyio.move_on_after(STOP_PATIENCE_S):
            await self._ended(streams)

    async def _ended(self, streams: Collection[AsyncStream]) -> None:
        while not self._admitted.keys().isdisjoint(streams):
            await self._stream_ended.wait()

    def _check_vacant(self) -> None:
        self._agent_context.check_present()
        if self._tasks.closing:
            raise NodeClosed("The node is closing, so it takes no new service.")
        if self._handler or self._lifespan:
            raise AlreadyServing(
                f"{self._agent_context.name!r} has a service already. Call `stop_serving` first."
            )

    async def _admit(self, channel: AsyncStream) -> None:
        token = (await channel.parse(control.read_admission, OPENING_TIMEOUT_S)).token
        verdict, token = self._judge(channel, token)
        if verdict is Verdict.ENROLLED:
            with suppress(StorageFailed, NodeClosed):  # the token is right, whether or not that is remembered
                await self._policy_store.enrol(channel.peer)
            verdict, token = self._judge(channel, token)
        if verdict is Verdict.NOT_SERVING:
            channel.abort(Code.NOT_SERVING)
        elif verdict is Verdict.DENIED:
            channel.write(control.DENIED)
        else:
            await self._run(channel, token, control.ALLOWED)

    async def _admit_legacy(self, channel: AsyncStream) -> None:
        verdict, _ = self._judge(channel, b"")
        if verdict is Verdict.DENIED:
            channel.abort(Code.DENIED)
        elif verdict is not Verdict.NOT_SERVING:
            await self._run(channel, b"", b"")

    def _judge(self, channel: AsyncStream, token: bytes) -> tuple[Verdict, bytes]:
        """The verdict, and the token if it was looked at."""
        caller, serving = channel.peer, self._handler is not None
        if not token:
            verdict = decide(self._policy_store.policy, caller, b"", serving=serving)
        else:
            guesser = caller, origin(channel.connection.address), anyio.current_time()
            token = token if self._guesses.allows(*guesser) else b""
            verdict = decide(self._policy_store.policy, caller, token, serving=serving)
            if token and verdict is Verdict.DENIED:
                self._guesses.handle_wrong(*guesser)
        if verdict is Verdict.DENIED:
            channel.connection.is_vouched = False
            why = "its token is wrong" if token else "it is not allowed; see `access.allow`"
            why = "it is on the deny list" if caller in self._policy_store.policy.denied else why
            logger.info("%r denied %s: %s.", self._agent_context.name, caller, why)
        return verdict, token

    async def _run(self, channel: AsyncStream, token: bytes, admission: bytes) -> None:
        assert self._handler is not None
        connection, sender = channel.connection, origin(channel.connection.address)
        connection.is_vouched |= is_known(self._policy_store.policy, channel.peer, token)
        if not connection.is_vouched and not self._strangers.has_one_for(sender):
            return channel.abort(Code.OVERLOADED)
        channel.write(admission)
        place = nullcontext() if connection.is_vouched else self._strangers.taking(sender)
        try:
            with place, anyio.CancelScope() as scope, contain_cancellation():
                self._admitted[channel] = token, scope
                await self._handler(channel)
        except Exception as error:  # a handler's failure ends its stream and nothing else
            if not (channel.is_broken and isinstance(error, ConnectionLost)):
                logger.exception(
                    "The service of %r failed on a stream from %s", self._agent_context.name, channel.peer
                )
            channel.abort(Code.HANDLER_FAILED)
        finally:
            del self._admitted[channel]
            self._stream_ended.notify()

    def _cut_those_now_denied(self) -> None:
        for channel, (token, _) in list(self._admitted.items()):
            if decide(self._policy_store.policy, channel.peer, token, serving=True) is Verdict.DENIED:
                _cut(channel, Code.DENIED)


def _cut(channel: AsyncStream, code: Code) -> None:
    """A response that has all left is spared, though its app may still be at work."""
    if channel.stream.unsent or not channel.stream.closed:
        channel.cut(code)
