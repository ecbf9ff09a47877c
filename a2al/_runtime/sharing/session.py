"""The owner's dealings with one process: running its calls, and forwarding its streams."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import anyio

from a2al._base import telemetry
from a2al._base.concurrency import BackgroundTasks, open_tasks
from a2al._base.errors import NodeClosed
from a2al._net.stream import AsyncStream
from a2al._net.stream_router import Handler
from a2al._runtime import forwarded
from a2al._runtime.agent import Agent
from a2al._runtime.forwarded import ForwardedCall, call_key, current_call
from a2al._runtime.running import RunningNode
from a2al._runtime.service.server import cut_admitted
from a2al._runtime.sharing import link as frames
from a2al._runtime.sharing import methods
from a2al._runtime.sharing.forwarder import StreamForwarder
from a2al._runtime.sharing.link import Link
from a2al._runtime.sharing.references import SESSION, Reference, dump_error, dump_result, load_call
from a2al.core.identity.aid import AID
from a2al.core.quic.control import StreamErrorCode

if TYPE_CHECKING:
    from a2al._runtime.sharing.owner import Owner


class Session:
    """One process as the owner sees it, for as long as their link lasts.

    Attributes:
        process: The process's name, which is empty until its `Hello`.
    """

    _tasks: BackgroundTasks

    def __init__(self, owner: "Owner", link: Link) -> None:
        self.process = ""
        self.link = link
        self._owner = owner
        self._running: dict[int, anyio.CancelScope] = {}  # the calls that have not ended
        self._begun: set[int] = set()  # those of them that are `WAITED_FOR`, and have been let begin
        self._forwarders: dict[int, StreamForwarder] = {}
        self._incoming_numbers = count(-1, -1)
        self._handlers: dict[AID, Handler] = {}
        self._is_over = False

    async def run(self) -> None:
        try:
            async with open_tasks() as self._tasks:
                try:
                    await self.link.run(self._handle_frame)
                finally:
                    self._is_over = True
                    for agent in list(self._handlers):
                        self._stop_serving(agent)
                    for forwarder in self._forwarders.values():
                        if forwarder.stream.raw.is_ours:
                            forwarder.stream.abort()
                        elif not forwarder.stream.raw.closed:
                            cut_admitted(forwarder.stream, StreamErrorCode.NOT_SERVING)
        finally:
            self._owner.handle_ended(self)

    def send(self, frame: frames.FromOwner) -> None:
        if not self._is_over:
            self.link.send_now(frame)

    def say_goodbye(self) -> None:
        """Have the process make its unanswered calls again at the next owner, and take no more of them."""
        self.send(frames.Goodbye(list(self._begun)))
        self._is_over = True

    # These two are what a process calls on its session.

    async def ping(self) -> None:
        """Answer, which shows that all earlier frames have been acted on."""

    async def leave(self) -> None:
        """Let the process go, unless we are going ourselves. It must then take over, to send what waits."""
        if self._owner.is_final and self.process != self._owner.process:
            await anyio.sleep_forever()
        self._owner.handle_left(self)

    def _handle_frame(self, frame: frames.ToOwner) -> None:
        if self._is_over:
            return
        match frame:
            case frames.Call():
                self._running[frame.number] = scope = anyio.CancelScope()
                self._tasks.start(self._run_call, frame, scope)
            case frames.Hello():
                self._handle_hello(frame)
            case frames.Cancel():
                if running := self._running.get(frame.number):
                    running.cancel()
                else:
                    self._undo(frame.number)
            case frames.Forget():
                work = partial(forwarded.forget_results, process=self.process, **frame._asdict())
                self._owner.submit(work)
            case frames.Serving(is_serving=True):
                self._serve(frame.agent)
            case frames.Serving():
                self._stop_serving(frame.agent)
            case _:
                if forwarder := self._forwarders.get(frame.stream):
                    forwarder.handle_command(frame)

    def _handle_hello(self, hello: frames.Hello) -> None:
        self.process = hello.process
        self._owner.handle_hello(self)
        if hello.unanswered:
            self._owner.give_back([call_key(self.process, number) for number in hello.unanswered])
        for agent in hello.serving:
            self._serve(agent)
        for call in hello.calls:
            self._handle_frame(call)

    def _serve(self, aid: AID) -> None:
        if agent := self._owner.agents.get(aid):
            # Each service is a new object, since the server counts its streams by it.
            self._handlers[aid] = self._owner.handler_in(self.process, aid) or partial(self._forward_incoming)
            agent._services.server.add(self._handlers[aid])
            self._owner.admission.handle_service_added()

    def _stop_serving(self, aid: AID) -> None:
        handler = self._handlers.pop(aid, None)
        if handler and (agent := self._owner.agents.get(aid)):
            agent._services.server.remove(handler)
            self._owner.admission.expect_service()

    async def _forward_incoming(self, stream: AsyncStream) -> None:
        stream.set_has_request(True)  # until the process, which may be busy, says otherwise
        await self._forward(next(self._incoming_numbers), stream)

    async def _forward(self, number: int, stream: AsyncStream) -> None:
        self._forwarders[number] = forwarder = StreamForwarder(self.link, number, stream)
        try:
            with stream, self._owner.admission.in_progress(stream):
                await forwarder.run()
        finally:
            del self._forwarders[number]

    async def _run_call(self, call: frames.Call, scope: anyio.CancelScope) -> None:
        current_call.set(ForwardedCall(call_key(self.process, call.number), call.is_repeat, call.directory))
        with scope, telemetry.use_context(call.trace):
            try:
                result = await self._invoke(call)
                if isinstance(result, AsyncStream):
                    await self._forward(call.number, result)
                else:
                    self._answer(call, dump_result(result, call.target.agent), is_error=False)
            except Exception as error:  # noqa: BLE001, because it is raised again in the calling process
                # If the owner is being cancelled, the error may be of that. The next owner answers.
                if anyio.current_effective_deadline() > -math.inf:
                    self._answer(call, dump_error(error), is_error=True)
        del self._running[call.number]
        if scope.cancel_called:
            self._undo(call.number)

    async def _invoke(self, call: frames.Call) -> object:
        function, positional, named = load_call(call.payload, partial(self._callback, call.number))
        method = (call.target.kind, function)
        if methods.takes_any_message(method, named):
            await self._owner.settled.wait()
        with ExitStack() as stack:
            if call.is_repeat and method in methods.ERRORS_IF_DONE:
                stack.enter_context(suppress(methods.ERRORS_IF_DONE[method]))
            if method in methods.WAITED_FOR:
                await self._owner.admission.wait_to_go_out()
                stack.enter_context(self._owner.admission.opening())
                self._begun.add(call.number)
                stack.callback(self._begun.remove, call.number)
            target = await self._find(call.target)
            run = getattr(target, function) if isinstance(function, str) else partial(function, target)
            return await run(*positional, **named)
        return None

    async def _find(self, target: Reference) -> object:
        if target.agent is None:
            return self if target == SESSION else self._owner.running
        if target.agent not in self._owner.agents:
            raise NodeClosed(f"The agent {target.agent} has been removed from its node.")
        return await target.find_in(self._owner.agents[target.agent])

    def _answer(self, call: frames.Call, payload: bytes, *, is_error: bool) -> None:
        if call.target.kind in (RunningNode, Agent):  # it may have added an agent, or changed a key
            self._owner.publish_state()
        self.send(frames.Answer(call.number, payload, is_error))

    def _callback(self, number: int, position: int) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            self.send(frames.Callback(number, position, arguments))

        return call

    def _undo(self, number: int) -> None:
        done = partial(self.send, frames.Cancelled(number))
        self._owner.give_back([call_key(self.process, number)], then=done)
