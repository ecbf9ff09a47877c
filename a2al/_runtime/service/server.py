"""The serving side of an agent's service: putting the service in place, and admitting each stream to it."""

import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import anyio

from a2al._base import arguments
from a2al._base.concurrency import BackgroundTasks, Notifier, contain_cancellation
from a2al._base.errors import AlreadyServing, ConnectionLost, NodeClosed, StorageFailed
from a2al._net.stream import AsyncStream
from a2al._net.stream_router import OPENING_TIMEOUT_S, Handler
from a2al._runtime.context import AgentContext
from a2al._runtime.service.access import PolicyStore
from a2al._runtime.service.asgi_http import serve_http
from a2al._runtime.service.asgi_lifespan import App, Lifespan
from a2al._runtime.service.streams import PeerStream
from a2al._runtime.service.tcp_proxy import TcpProxy, TrafficMeter
from a2al.core.access import AccessVerdict, TokenGuessLimiter, decide, is_known
from a2al.core.addresses import origin, parse_host
from a2al.core.bounded import FairSlots
from a2al.core.quic import control
from a2al.core.quic.control import StreamErrorCode
from a2al.transports._tcp import TcpSocket

TCP_CONNECT_TIMEOUT_S = 5.0
STOP_GRACE_S = 2.0  # for open streams to end by themselves, and again for their handlers once cancelled
_AFTER_ADMISSION = {
    StreamErrorCode.DENIED: StreamErrorCode.ACCESS_WITHDRAWN,
    StreamErrorCode.NOT_SERVING: StreamErrorCode.STOPPED_SERVING,
}

logger = logging.getLogger("a2al.serving")


class _AdmittedStream(NamedTuple):
    """The token that a stream's caller showed, and the scope in which its handler runs."""

    token: bytes
    scope: anyio.CancelScope


class ServiceServer:
    """Runs one agent's service, which is an ASGI app, a handler of raw streams or a TCP address.

    `handlers` are its entry points for the stream router. Each applies the access rules first.
    """

    def __init__(
        self,
        agent_context: AgentContext,
        policy_store: PolicyStore,
        tasks: BackgroundTasks,
        untrusted_slots: FairSlots,
    ) -> None:
        self.handlers: Mapping[bytes, Handler] = {
            control.SERVICE_MAGIC: self._admit,
            control.NO_MAGIC: self._admit_without_request,
        }
        self.tcp_proxies: dict[int, TcpProxy] = {}  # by the port that a TCP service sees
        self._agent_context = agent_context
        self._policy_store = policy_store
        self._tasks = tasks
        self._untrusted_slots = untrusted_slots
        self._guesses = TokenGuessLimiter()
        self._handler: Handler | None = None
        self._lifespan: Lifespan | None = None
        self._admitted: dict[AsyncStream, _AdmittedStream] = {}
        self._stream_ended = Notifier()
        policy_store.on_change = self._cut_those_now_denied

    async def serve_app(self, app: App, state: Mapping[str, Any] | None, *, lifespan: bool) -> None:
        arguments.function(app, "app", "scope", "receive", "send")
        shared = arguments.mapping(state, "state")
        if arguments.flag(lifespan, "lifespan"):
            Lifespan.check_outside(app)
        self._check_can_serve()
        handler = partial(serve_http, app, shared)
        if not lifespan:
            self._handler = handler
            return
        self._lifespan = starting = Lifespan(app, shared)
        try:
            await starting.start(self._tasks)
        finally:  # an app that has started is served, even if we were cancelled in the same turn
            if self._lifespan is starting:  # or it was stopped meanwhile
                if starting.has_started:
                    self._handler = handler
                else:
                    self._lifespan = None

    def serve_streams(self, handler: Callable[[PeerStream], Awaitable[object]]) -> None:
        async def handle(stream: AsyncStream) -> None:
            # A handler may read until the caller is done, or the caller may only have been probing.
            with suppress(anyio.EndOfStream):
                await handler(PeerStream(stream))

        arguments.function(handler, "handler", "stream")
        self._check_can_serve()
        self._handler = handle

    def serve_tcp(self, host: str, port: int) -> None:
        async def handle(stream: AsyncStream) -> None:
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
        self._handler = handle

    async def stop(self, *, grace_s: float = STOP_GRACE_S) -> None:
        """Admit no more, let open streams end for a moment, cut the rest, and end the app's lifespan."""
        lifespan = self._lifespan
        self._lifespan = None
        self._handler = None
        streams = dict(self._admitted)
        async with AsyncExitStack() as steps:  # each runs, in the reverse order, even if we are cancelled
            if lifespan:
                steps.push_async_callback(lifespan.stop)
            steps.push_async_callback(self._cancel, streams)
            with anyio.move_on_after(grace_s):
                await self._wait_until_ended(streams)

    async def _cancel(self, streams: Mapping[AsyncStream, _AdmittedStream]) -> None:
        for stream, admitted in streams.items():
            if stream in self._admitted:
                _cut(stream, StreamErrorCode.NOT_SERVING)
                admitted.scope.cancel()
        with anyio.move_on_after(STOP_GRACE_S):
            await self._wait_until_ended(streams)

    async def _wait_until_ended(self, streams: Collection[AsyncStream]) -> None:
        while not self._admitted.keys().isdisjoint(streams):
            await self._stream_ended.wait()

    def _check_can_serve(self) -> None:
        self._agent_context.check_present()
        if self._tasks.closing:
            raise NodeClosed("The node is closing, so it takes no new service.")
        if self._handler or self._lifespan:
            raise AlreadyServing(
                f"{self._agent_context.name!r} has a service already. Call `stop_serving` first."
            )

    async def _admit(self, stream: AsyncStream) -> None:
        token = b""
        if not stream.skip(control.NO_TOKEN):
            token = (await stream.parse(control.read_admission_request, OPENING_TIMEOUT_S)).token
        if stream.is_broken:  # its caller gave up while our event loop was blocked
            return
        verdict, token = self._decide(stream, token)
        if verdict is AccessVerdict.ENROLLED:
            with suppress(StorageFailed, NodeClosed):  # the token is right, whether or not that is remembered
                await self._policy_store.enrol(stream.peer)
            verdict, token = self._decide(stream, token)
        if verdict is AccessVerdict.NOT_SERVING:
            stream.abort(StreamErrorCode.NOT_SERVING)
        elif verdict is AccessVerdict.DENIED:
            stream.write(control.ADMISSION_DENIED)
        else:
            await self._run(stream, token, control.ADMISSION_ALLOWED)

    async def _admit_without_request(self, stream: AsyncStream) -> None:
        """Admit a stream that has no magic. Its caller sends no token and expects no answer."""
        verdict, _ = self._decide(stream, b"")
        if verdict is AccessVerdict.DENIED:
            stream.abort(StreamErrorCode.DENIED)
        elif verdict is not AccessVerdict.NOT_SERVING:
            await self._run(stream, b"", b"")

    def _decide(self, stream: AsyncStream, token: bytes) -> tuple[AccessVerdict, bytes]:
        """Apply the access rules. Return the verdict, and the token unless it was ignored."""
        caller = stream.peer
        policy = self._policy_store.policy
        serving = self._handler is not None
        if not token:
            verdict = decide(policy, caller, b"", serving=serving)
        else:
            sender = origin(stream.connection.address)
            now = anyio.current_time()
            if not self._guesses.allows(caller, sender, now):
                token = b""  # after too many wrong ones, even the right one is not looked at
            verdict = decide(policy, caller, token, serving=serving)
            if token and verdict is AccessVerdict.DENIED:
                self._guesses.handle_wrong(caller, sender, now)
        if verdict is AccessVerdict.DENIED:
            stream.connection.set_trusted(False)
            if caller in policy.denied:
                why = "it is on the deny list"
            elif token:
                why = "its token is wrong"
            else:
                why = "it is not allowed; see `access.allow`"
            logger.info("%r denied %s: %s.", self._agent_context.name, caller, why)
        return verdict, token

    async def _run(self, stream: AsyncStream, token: bytes, admission: bytes) -> None:
        """Write `admission` to the stream, and run the service on it."""
        assert self._handler is not None
        connection = stream.connection
        sender = origin(connection.address)
        if not connection.is_trusted and is_known(self._policy_store.policy, stream.peer, token):
            connection.set_trusted(True)
        if not connection.is_trusted and not self._untrusted_slots.has_slot_for(sender):
            stream.abort(StreamErrorCode.OVERLOADED)
            return
        stream.write(admission)
        slot = nullcontext() if connection.is_trusted else self._untrusted_slots.occupy(sender)
        try:
            with slot, anyio.CancelScope() as scope, contain_cancellation():
                self._admitted[stream] = _AdmittedStream(token, scope)
                await self._handler(stream)
        except Exception as error:  # a handler's failure ends its stream and nothing else
            if not (stream.is_broken and isinstance(error, ConnectionLost)):
                logger.exception(
                    "The service of %r failed on a stream from %s", self._agent_context.name, stream.peer
                )
            stream.abort(StreamErrorCode.HANDLER_FAILED)
        finally:
            del self._admitted[stream]
            self._stream_ended.notify()

    def _cut_those_now_denied(self) -> None:
        for stream, admitted in list(self._admitted.items()):
            if (
                decide(self._policy_store.policy, stream.peer, admitted.token, serving=True)
                is AccessVerdict.DENIED
            ):
                _cut(stream, StreamErrorCode.DENIED)


def _cut(stream: AsyncStream, code: StreamErrorCode) -> None:
    """Abort a stream, unless its whole response has left. Its app may still be at work in that case."""
    if stream.connection.is_two_way:
        # Its request may have run, so this must not pass for a refusal if the admission has been lost.
        code = _AFTER_ADMISSION[code]
    if stream.raw.unsent or not stream.raw.closed:
        stream.cut(code)
