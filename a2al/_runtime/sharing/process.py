"""One process's part in a shared node: staying linked to the owner, becoming it when it ends, and leaving."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from copy import copy
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel

from a2al._base.concurrency import BackgroundTasks, Notifier, open_tasks
from a2al._base.errors import DataDirInUse, NodeClosed
from a2al._net.stream import AsyncStream
from a2al._net.stream_router import Handler
from a2al._runtime.agent import Agent
from a2al._runtime.context import AgentContext
from a2al._runtime.running import RunningNode, winding_down
from a2al._runtime.service.service import stop_all
from a2al._runtime.sharing import link as frames
from a2al._runtime.sharing.calls import Calls, PendingCall
from a2al._runtime.sharing.folder import ProcessFolder
from a2al._runtime.sharing.link import Link
from a2al._runtime.sharing.owner import Owner, open_owner
from a2al._runtime.sharing.proxies import SharedAgent, make_proxy
from a2al._runtime.sharing.references import SESSION, Arguments, Function, Reference, load_result
from a2al._runtime.sharing.state import ClockCopy, NodeState, given_options, with_options
from a2al._runtime.sharing.streams import ForwardedStream
from a2al._runtime.startup import NodeSettings
from a2al.core.errors import A2ALError
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import DelegationVerifier
from a2al.transports._local import LocalSocket

OWNER_CHECK_S = 0.02  # while the owner is starting or ending
LEAVER_DELAY_S = 0.1  # so that a process which is staying takes over, if there is one
TAKEOVER_RETRY_S = 1.0
OWNER_TIMEOUT_S = 120.0  # for an owner that cannot be linked to
LEAVE_TIMEOUT_S = 10.0  # for an owner that does not answer a process which leaves

logger = logging.getLogger("a2al.sharing")


class SharedProcess:
    """This process as one of those that share a node. The proxies make their calls through it."""

    address: str
    _clock: ClockCopy

    def __init__(self, settings: NodeSettings, folder: ProcessFolder, tasks: BackgroundTasks) -> None:
        self.tasks = tasks
        self._settings = settings
        self._folder = folder
        self._calls = Calls()
        self._link: Link | None = None
        self._goodbye: frames.Goodbye | None = None
        self._owner: Owner | None = None  # while this process is it
        self._has_owners_lock = False
        self._inherited: dict[str, Any] = {}  # the options of the last owner
        self._agents: dict[AID, SharedAgent] = {}
        self._handlers: dict[AID, Handler] = {}
        self._last_handlers: dict[AID, Handler] = {}  # withdrawn or not, since a stream may be on its way
        self._streams: dict[int, ForwardedStream] = {}
        self._has_joined = False
        self._failure: Exception | None = None  # why it could not join
        self._changed = Notifier()
        self._is_ended = False
        # Apps that shut down after a cancellation may still use the node, so only `end` cancels this.
        self._scope = anyio.CancelScope(shield=True)

    # For the proxies.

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
        call = self._calls.begin(reference, function, Arguments(positional, named))
        return self._result(await self._calls.wait(call))

    def call_soon(self, reference: Reference, function: Function) -> Callable[[], Awaitable[Any]]:
        """Begin a call from a plain method. What is returned gives its result, as often as it is asked."""

        async def result(call: PendingCall) -> Any:
            while call.outcome is None:
                await call.changed.wait()
            return self._result(await self._calls.wait(call))

        return partial(result, self._calls.begin(reference, function, Arguments((), {})))

    def own_agent(self, reference: Reference) -> Agent | None:
        """Give the real agent, if this process is the owner."""
        self.check_present(reference)
        return self._owner.agents.get(reference.agent) if self._owner and reference.agent else None

    def set_handler(self, agent: AID, handler: Handler | None) -> None:
        if handler:
            self._handlers[agent] = handler
            self._last_handlers[agent] = handler
        else:
            self._handlers.pop(agent, None)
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

    # Joining and leaving.

    async def wait_until_joined(self) -> None:
        while not self._has_joined and not self._failure:
            with anyio.move_on_after(OWNER_TIMEOUT_S) as waiting:
                await self._changed.wait()
            if waiting.cancelled_caught and not self._has_owners_lock:
                raise DataDirInUse(
                    f"The processes that share {self._settings.folder} have not let this one join in "
                    f"{OWNER_TIMEOUT_S:.0f} s. They are stuck, or run another version of a2al-node or Python."
                )
        if self._failure:
            raise self._failure

    async def stop_serving(self, grace_s: float) -> None:
        """Stop this process's services, and let no new one start."""
        self.tasks.closing = True
        if self._owner and grace_s:
            self._owner.admission.begin_leaving(anyio.current_time() + grace_s)
        await stop_all([agent._services.service for agent in self._agents.values()], grace_s)

    async def leave(self, deadline: float) -> None:
        """Go once the owner has let us. If that is us, by now, hand over or close the node."""
        with anyio.move_on_after(LEAVE_TIMEOUT_S), suppress(A2ALError, OSError):
            await self.call(SESSION, "leave")
        if self._owner:
            await self._owner.leave(deadline)

    def end(self) -> None:
        self._scope.cancel()

    async def keep_linked(self) -> None:
        """Stay linked to the owner, and become it when there is none, until `end`."""
        try:
            with self._scope:
                while not self.tasks.process.is_another and not self._failure:
                    try:
                        await self._link_to_owner()
                    except _CannotJoin as failure:
                        await self._handle_failure(failure.error)
        finally:
            self._is_ended = True
            self._calls.fail_all(_closed)

    async def _link_to_owner(self) -> None:
        """Find the owner or become it, and return when the link has ended."""
        async with AsyncExitStack() as stack:
            try:
                socket = await self._find_owner(stack)
                stack.callback(socket.close)
                self._folder.enter()
            except (A2ALError, OSError) as error:
                raise _CannotJoin(error) from error
            await self._run_link(Link(socket))
            if not self._has_joined:
                self._folder.leave()

    async def _find_owner(self, stack: AsyncExitStack) -> LocalSocket:
        if self.tasks.closing:
            await anyio.sleep(LEAVER_DELAY_S)
        while True:
            # A newcomer does not know the node's options, so it leaves a takeover to those that do.
            may_own = self._has_joined or not self._folder.live_processes()
            if may_own and (lock := self._folder.try_to_own()):
                stack.callback(lock.release)
                await stack.enter_async_context(self._owning())
            with suppress(FileNotFoundError, ConnectionError, BlockingIOError):
                return LocalSocket.connect(self._folder.socket)
            await anyio.sleep(OWNER_CHECK_S)

    @asynccontextmanager
    async def _owning(self) -> AsyncIterator[None]:
        settings = with_options(self._settings, self._inherited)
        self._has_owners_lock = True
        try:
            async with open_owner(settings, self._folder, self._handlers) as self._owner:
                logger.info("This process now owns the node in %s.", settings.folder)
                yield
        finally:
            self._has_owners_lock = False
            self._owner = None

    async def _handle_failure(self, error: Exception) -> None:
        if not self._has_joined:
            self._failure = error
            self._changed.notify()
            return
        logger.error("The shared node has no owner, and this process cannot become it. %s", error)
        self._calls.fail_all(partial(copy, error))
        await anyio.sleep(TAKEOVER_RETRY_S)

    async def _run_link(self, link: Link) -> None:
        self._link = link
        self._goodbye = None
        self._calls.handle_linked(link, self._folder.process, list(self._handlers))
        try:
            await link.run(self._handle_frame)
        finally:
            self._link = None
            for stream in self._streams.values():
                stream.handle_owner_ended()
            self._streams = {}
        self._calls.handle_unlinked(self._goodbye)

    # What the owner says.

    def _handle_frame(self, frame: frames.FromOwner) -> None:
        match frame:
            case frames.Received() | frames.Sent() | frames.Failed():
                if stream := self._streams.get(frame.stream):
                    stream.handle_news(frame)
            case frames.Answer():
                self._calls.handle_outcome(frame.number, frame)
            case frames.Opened():
                self._handle_opened(frame)
            case frames.Callback():
                self._calls.handle_callback(frame)
            case frames.Cancelled():
                self._calls.handle_cancelled(frame.number)
            case frames.Welcome():
                self._handle_welcome(frame)
            case frames.Goodbye():
                self._goodbye = frame
            case NodeState():
                self._clock.update(frame.clock)
                self._handle_state(frame)

    def _handle_welcome(self, welcome: frames.Welcome) -> None:
        self._inherited = welcome.options
        if self._has_joined:
            self._clock.update(welcome.state.clock)
        else:
            self._clock = ClockCopy(welcome.state.clock, self._settings.environment)
            self._check_options(welcome.options)
        self._handle_state(welcome.state)
        self._has_joined = True
        self._changed.notify()

    def _check_options(self, in_force: dict[str, Any]) -> None:
        folder = self._settings.folder
        own = given_options(self._settings)
        different = sorted(name for name, value in own.items() if value != in_force.get(name))
        if "network_key" in different:
            self._failure = DataDirInUse(
                f"The node in {folder} is open without this `network_key`. Stop all its processes first."
            )
        elif different:
            logger.warning(
                "The node in %s is open with another `%s`. This process's applies only once it takes over.",
                folder,
                "` and `".join(different).replace("seeds", "bootstrap"),
            )

    def _handle_state(self, state: NodeState) -> None:
        self.address = state.address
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
                environment=self._settings.environment,
                clock=self._clock,
            )
            self._agents[aid] = SharedAgent(self, agent_context)

    def _handle_opened(self, opened: frames.Opened) -> None:
        assert self._link is not None
        streams = self._streams
        stream = ForwardedStream(self._link, opened, on_closed=partial(streams.pop, opened.stream, None))
        streams[opened.stream] = stream
        if stream.raw.is_ours:
            if not self._calls.handle_outcome(opened.stream, stream):
                stream.abort()
        elif not self.tasks.closed:
            self.tasks.start(self._serve, stream)

    async def _serve(self, stream: ForwardedStream) -> None:
        with stream:
            await self._last_handlers[stream.connection.local](stream)
            stream.close()


class _CannotJoin(Exception):
    """This process could neither link to an owner nor become one."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _closed() -> NodeClosed:
    return NodeClosed("The node has closed. Use it and its agents inside its `async with` block.")


@asynccontextmanager
async def run_shared_node(settings: NodeSettings) -> AsyncIterator[RunningNode]:
    """Join a shared node, and leave it gracefully if the block ends normally."""
    assert settings.folder is not None
    folder = ProcessFolder(settings.folder)
    async with AsyncExitStack() as stack:
        stack.callback(folder.leave)
        tasks = await stack.enter_async_context(open_tasks())
        shared = SharedProcess(settings, folder, tasks)
        stack.callback(shared.end)
        tasks.start(shared.keep_linked)
        await shared.wait_until_joined()
        async with winding_down(settings, shared.stop_serving, shared.leave):
            yield make_proxy(shared, Reference(RunningNode))
