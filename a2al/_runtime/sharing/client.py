"""A process's side of its dealings with the owner: its calls, its streams, and its view of the agents."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel

from a2al._base.concurrency import BackgroundTasks
from a2al._base.environment import Environment
from a2al._base.errors import NodeClosed
from a2al._net.stream import AsyncStream
from a2al._net.stream_router import Handler
from a2al._runtime.agent import Agent
from a2al._runtime.context import AgentContext
from a2al._runtime.messages.consumers import Consumers
from a2al._runtime.service.service import Service
from a2al._runtime.sharing import link as frames
from a2al._runtime.sharing.calls import Calls, PendingCall
from a2al._runtime.sharing.link import Link
from a2al._runtime.sharing.owner import Owner
from a2al._runtime.sharing.proxies import SharedAgent, make_proxy
from a2al._runtime.sharing.references import SESSION, Arguments, Function, Reference, load_result
from a2al._runtime.sharing.state import ClockCopy, NodeState
from a2al._runtime.sharing.streams import ForwardedStream
from a2al.core.errors import A2ALError
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import DelegationVerifier


class OwnerClient:
    """What the proxies of one process act through. It outlasts each link, and so each owner.

    Attributes:
        address: The node's address.
        owner: The `Owner`, while this process is it.
        handlers: The services that this process has in place, by their agents.
        consumers: This process's calls of `Inbox.consume`.
    """

    address: str

    def __init__(self, environment: Environment, tasks: BackgroundTasks) -> None:
        self.tasks = tasks
        self.calls = Calls()
        self.consumers = Consumers()
        self.owner: Owner | None = None
        self.handlers: dict[AID, Handler] = {}
        self._last_handlers: dict[AID, Handler] = {}  # withdrawn or not, since a stream may be on its way
        self._environment = environment
        self._clock = ClockCopy(environment)
        self._agents: dict[AID, SharedAgent] = {}
        self._link: Link | None = None
        self._goodbye: frames.Goodbye | None = None
        self._streams: dict[int, ForwardedStream] = {}
        self._is_ended = False

    @property
    def services(self) -> list[Service]:
        return [agent._services.service for agent in self._agents.values()]

    def check_present(self, reference: Reference) -> None:
        """Raise `NodeClosed` if the node has closed, or the object's agent has been removed."""
        self.tasks.check_open()
        if self._is_ended:
            raise _closed()
        if reference.agent is not None and reference.agent not in self._agents:
            raise NodeClosed(f"The agent {reference.agent} has been removed from its node.")

    async def call(
        self, reference: Reference, function: Function, /, *positional: object, **named: object
    ) -> Any:
        """Have the owner run an async method or function on one of its objects, and return the result."""
        self.check_present(reference)
        await anyio.lowlevel.checkpoint_if_cancelled()
        call = self.calls.begin(reference, function, Arguments(positional, named))
        return self._result(await self.calls.wait(call))

    def call_soon(self, reference: Reference, function: Function) -> Callable[[], Awaitable[Any]]:
        """Begin a call from a plain method. What is returned gives its result, as often as it is asked."""

        async def result(call: PendingCall) -> Any:
            while call.outcome is None:
                await call.changed.wait()
            return self._result(await self.calls.wait(call))

        return partial(result, self.calls.begin(reference, function, Arguments((), {})))

    def own_agent(self, reference: Reference) -> Agent | None:
        """Give the real agent, if this process is the owner."""
        self.check_present(reference)
        return self.owner.agents.get(reference.agent) if self.owner and reference.agent else None

    def set_handler(self, agent: AID, handler: Handler | None) -> None:
        if handler:
            self.handlers[agent] = handler
            self._last_handlers[agent] = handler
        else:
            self.handlers.pop(agent, None)
        if self._link:
            self._link.send_now(frames.Serving(agent, is_serving=handler is not None))

    async def ping(self) -> None:
        """Wait until the owner has acted on all that was sent to it."""
        with suppress(A2ALError, OSError):
            await self.call(SESSION, "ping")

    def _result(self, outcome: frames.Answer | AsyncStream) -> Any:
        if isinstance(outcome, AsyncStream):
            return outcome
        result = load_result(outcome.payload, self._proxy)
        if outcome.is_error:
            raise result
        return result

    def _proxy(self, reference: Reference) -> object:
        if reference.kind is Agent and reference.agent:
            self.check_present(reference)
            return self._agents[reference.agent]
        return make_proxy(self, reference)

    # The rest is for `SharedProcess`.

    def close(self) -> None:
        self._is_ended = True
        self.calls.fail_all(_closed)

    def handle_linked(self, link: Link, process: str) -> None:
        self._link = link
        self._goodbye = None
        self.calls.handle_linked(link, process, list(self.handlers))

    def handle_unlinked(self) -> None:
        self._link = None
        for stream in self._streams.values():
            stream.handle_owner_ended()
        self._streams = {}
        self.calls.handle_unlinked(self._goodbye)

    def handle_frame(self, frame: frames.FromOwner) -> None:
        match frame:
            case frames.Received() | frames.Sent() | frames.Failed():
                if stream := self._streams.get(frame.stream):
                    stream.handle_news(frame)
            case frames.Answer():
                self.calls.handle_outcome(frame.number, frame)
            case frames.Opened():
                self._handle_opened(frame)
            case frames.Callback():
                self.calls.handle_callback(frame)
            case frames.Cancelled():
                self.calls.handle_cancelled(frame.number)
            case frames.Goodbye():
                self._goodbye = frame
            case NodeState():
                self._handle_state(frame)

    def _handle_state(self, state: NodeState) -> None:
        self.address = state.address
        self._clock.update(state.clock)
        for aid, agent in list(self._agents.items()):
            if aid not in state.agents:
                del self._agents[aid]
                agent._services.agent_context.removed = True
                if not self.tasks.closed:
                    self.tasks.start(agent._services.service.stop)
        for aid, (name, signer) in state.agents.items():
            if known := self._agents.get(aid):
                known._services.agent_context.name = name
                known._services.agent_context.switch_to(signer)
                continue
            agent_context = AgentContext(
                name=name,
                signer=signer,
                retired_keys=(),
                verifier=DelegationVerifier(),
                tasks=self.tasks,
                environment=self._environment,
                clock=self._clock,
            )
            self._agents[aid] = SharedAgent(self, agent_context)

    def _handle_opened(self, opened: frames.Opened) -> None:
        assert self._link is not None
        streams = self._streams
        stream = ForwardedStream(self._link, opened, on_closed=partial(streams.pop, opened.stream, None))
        streams[opened.stream] = stream
        if stream.raw.is_ours:
            if not self.calls.handle_outcome(opened.stream, stream):
                stream.abort()
        elif not self.tasks.closed:
            self.tasks.start(self._serve, stream)

    async def _serve(self, stream: ForwardedStream) -> None:
        with stream:
            await self._last_handlers[stream.connection.local](stream)
            stream.close()


def _closed() -> NodeClosed:
    return NodeClosed("The node has closed. Use it and its agents inside its `async with` block.")
