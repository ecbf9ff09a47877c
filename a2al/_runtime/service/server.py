"""Admitting each stream to an agent's service, by the agent's access rules."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext, suppress

import anyio

from a2al._base import metrics
from a2al._base.errors import NodeClosed, StorageFailed
from a2al._net.stream import AsyncStream
from a2al._net.stream_router import OPENING_TIMEOUT_S, Handler
from a2al._runtime.context import AgentContext
from a2al._runtime.service.access import PolicyStore
from a2al.core.access import AccessVerdict, TokenGuessLimiter, decide, is_known
from a2al.core.addresses import origin
from a2al.core.bounded import FairSlots
from a2al.core.quic import control
from a2al.core.quic.control import StreamErrorCode

_AFTER_ADMISSION = {
    StreamErrorCode.DENIED: StreamErrorCode.ACCESS_WITHDRAWN,
    StreamErrorCode.NOT_SERVING: StreamErrorCode.STOPPED_SERVING,
}

logger = logging.getLogger("a2al.serving")


class ServiceServer:
    """Applies one agent's access rules to its callers, and passes those that it admits to a `Service`.

    A shared node has a service in each process that serves. A stream goes to the one that has the fewest.

    Attributes:
        handlers: Its entry points for the stream router.
        gate: If there is one, each stream waits in it before it is admitted or refused.
    """

    def __init__(
        self, agent_context: AgentContext, policy_store: PolicyStore, untrusted_slots: FairSlots
    ) -> None:
        self.handlers: Mapping[bytes, Handler] = {
            control.SERVICE_MAGIC: self._admit,
            control.NO_MAGIC: self._admit_without_request,
        }
        self.gate: Handler | None = None
        self._agent_context = agent_context
        self._policy_store = policy_store
        self._untrusted_slots = untrusted_slots
        self._guesses = TokenGuessLimiter()
        self._load: dict[Handler, int] = {}  # each service's open streams, the longest unchosen first
        self._admitted: dict[AsyncStream, bytes] = {}  # with the token that each caller showed
        policy_store.on_change.append(self._cut_those_now_denied)

    @property
    def is_serving(self) -> bool:
        return bool(self._load)

    def add(self, handler: Handler) -> None:
        self._load[handler] = 0

    def remove(self, handler: Handler) -> None:
        self._load.pop(handler, None)

    async def settled(self) -> None:
        """There is nothing to wait for, since `add` and `remove` take effect at once."""

    async def _admit(self, stream: AsyncStream) -> None:
        token = b""
        if not stream.skip(control.NO_TOKEN):
            token = (await stream.parse(control.read_admission_request, OPENING_TIMEOUT_S)).token
        if self.gate:
            await self.gate(stream)
        if stream.is_broken:  # its caller gave up while it waited, as when our event loop was blocked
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
        if self.gate:
            await self.gate(stream)
        if stream.raw.closed:
            return
        verdict, _ = self._decide(stream, b"")
        if verdict is AccessVerdict.DENIED:
            stream.abort(StreamErrorCode.DENIED)
        elif verdict is not AccessVerdict.NOT_SERVING:
            await self._run(stream, b"", b"")

    def _decide(self, stream: AsyncStream, token: bytes) -> tuple[AccessVerdict, bytes]:
        """Apply the access rules. Return the verdict, and the token unless it was ignored."""
        caller = stream.peer
        policy = self._policy_store.policy
        serving = bool(self._load)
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
            metrics.count(metrics.CALLS_DENIED)
        return verdict, token

    async def _run(self, stream: AsyncStream, token: bytes, admission: bytes) -> None:
        """Write `admission` to the stream, and run a service on it."""
        connection = stream.connection
        sender = origin(connection.address)
        if not connection.is_trusted and is_known(self._policy_store.policy, stream.peer, token):
            connection.set_trusted(True)
        if not connection.is_trusted and not self._untrusted_slots.has_slot_for(sender):
            stream.abort(StreamErrorCode.OVERLOADED)
            return
        stream.write(admission)
        load = self._load
        handler = min(load, key=load.__getitem__)
        load[handler] = load.pop(handler) + 1
        self._admitted[stream] = token
        try:
            with nullcontext() if connection.is_trusted else self._untrusted_slots.occupy(sender):
                await handler(stream)
        finally:
            del self._admitted[stream]
            if handler in load:
                load[handler] -= 1

    def _cut_those_now_denied(self) -> None:
        for stream, token in list(self._admitted.items()):
            if decide(self._policy_store.policy, stream.peer, token, serving=True) is AccessVerdict.DENIED:
                cut_admitted(stream, StreamErrorCode.DENIED)


def cut_admitted(stream: AsyncStream, code: StreamErrorCode) -> None:
    """Abort a stream, unless its whole response has left. Its app may still be at work in that case."""
    if stream.connection.is_two_way:
        # Its request may have run, so this must not pass for a refusal if the admission has been lost.
        code = _AFTER_ADMISSION[code]
    if stream.raw.unsent or not stream.raw.closed:
        stream.cut(code)
