"""The part of the process that has a shared node's folder: it accepts the others, and hands over to them."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from sqlite3 import Connection

import anyio
import anyio.lowlevel

from a2al._base.concurrency import BackgroundTasks, Notifier, WakeTimer, open_tasks
from a2al._base.errors import StorageFailed
from a2al._db.database import StoreJob
from a2al._net.busy_streams import wait_while
from a2al._net.silence import answers_delivered, until_silence
from a2al._net.stream import AsyncStream
from a2al._net.stream_router import Handler
from a2al._runtime import forwarded
from a2al._runtime.agent import Agent
from a2al._runtime.messages import inbox_sql
from a2al._runtime.registry import LINGER_MAX_S
from a2al._runtime.running import RunningNode, finish_outgoing, load_node
from a2al._runtime.sharing import link as frames
from a2al._runtime.sharing.admission import Admission
from a2al._runtime.sharing.folder import ProcessFolder
from a2al._runtime.sharing.link import Link
from a2al._runtime.sharing.session import Session
from a2al._runtime.sharing.state import NodeState, given_options
from a2al._runtime.startup import NodeSettings
from a2al.core.identity.aid import AID
from a2al.transports._local import LocalListener

STATE_CHECK_S = 1.0  # for the changes that no call has made, such as a new address
ABSENT_CHECK_S = 0.05  # while a process is alive and has no link
SETTLING_MAX_S = 1.0  # for which consumers wait for such a process, after a takeover
LAST_ANSWERS_S = 1.0  # for the answers to calls that have run past the deadline
GOODBYE_TIMEOUT_S = 2.0

logger = logging.getLogger("a2al.sharing")


class Owner:
    """Runs the node for all the processes that share it, this one included.

    `own_handlers` are this process's services, which get their streams without forwarding.

    Attributes:
        agents: The node's agents, by AID.
        settled: It is set once the processes that were alive have made their unanswered calls again.
        is_final: Whether the owner is leaving, and has no calls left to wait for.
    """

    def __init__(
        self,
        running: RunningNode,
        folder: ProcessFolder,
        settings: NodeSettings,
        own_handlers: dict[AID, Handler],
    ) -> None:
        self.running = running
        self.process = folder.process
        self.admission = Admission(settings.shutdown_timeout_s)
        self.agents: dict[AID, Agent] = {}
        self.settled = anyio.Event()
        self.is_final = False
        self._services = running.registry.node_services
        self._folder = folder
        self._options = given_options(settings)
        self._own_handlers = own_handlers
        self._sessions: list[Session] = []
        self._left: set[str] = set()  # the processes that have been let go
        self._sessions_changed = Notifier()
        self._tidy_timer = WakeTimer()
        self._find_agents()
        self._state = NodeState.of(running)

    def handler_in(self, process: str, agent: AID) -> Handler | None:
        """Give a service's own handler, if it is in this process."""

        async def run(stream: AsyncStream) -> None:
            with self.admission.in_progress(stream):
                await handler(stream)

        if process != self.process or agent not in self._own_handlers:
            return None
        handler = self._own_handlers[agent]
        return run

    def handle_hello(self, session: Session) -> None:
        self.publish_state()
        self._sessions.append(session)
        session.send(frames.Welcome(self._options, self._state))
        self._sessions_changed.notify()
        self._tidy_timer.wake()

    def handle_left(self, session: Session) -> None:
        self._left.add(session.process)

    def handle_ended(self, session: Session) -> None:
        if session in self._sessions:
            self._sessions.remove(session)
        self._left.discard(session.process)
        self._tidy_timer.wake()

    def publish_state(self) -> None:
        """Tell every process of the node's state, if it has changed."""
        self._find_agents()
        state = NodeState.of(self.running)
        if state != self._state:
            for session in self._sessions:
                session.send(state)
        self._state = state

    def submit(self, work: Callable[[Connection], object], then: Callable[[], object] | None = None) -> None:
        """Begin a transaction that nobody waits for."""

        def finish(job: StoreJob[object]) -> None:
            if isinstance(job.error, StorageFailed):
                logger.error("Messages may stay taken, and `inbox.list` has them. %s", job.error)
            if then:
                then()

        self._services.store.submit(StoreJob(work, finish))

    def give_back(self, keys: list[str], then: Callable[[], object] | None = None) -> None:
        """Make unread again the messages that were taken for these calls, which never got them."""

        def finish() -> None:
            self._wake_consumers()
            if then:
                then()

        self.submit(partial(inbox_sql.give_back, keys=keys), finish)

    async def keep_accepting(self, listener: LocalListener, tasks: BackgroundTasks) -> None:
        while True:
            tasks.start(Session(self, Link(await listener.accept())).run)

    async def keep_publishing(self) -> None:
        while True:
            await anyio.sleep(STATE_CHECK_S)
            self.publish_state()

    async def keep_tidying(self) -> None:
        """Whenever a process has ended, make the messages that it had taken unread again."""
        settle_by = anyio.current_time() + SETTLING_MAX_S
        known: set[str] | None = None
        while True:
            live = self._folder.live_processes()
            if known is None or known - live:
                self.submit(partial(_forget_others, processes=live), self._wake_consumers)
            linked = {session.process for session in self._sessions}
            known = live | linked
            absent = live - linked
            if not self.settled.is_set() and (not absent or anyio.current_time() >= settle_by):
                await self._settle()
            if absent:
                self._tidy_timer.wake_by(anyio.current_time() + ABSENT_CHECK_S)
            await self._tidy_timer.wait()

    async def leave(self, deadline: float) -> None:
        """Wait for the calls in progress. Then hand over to another process, or close as any node does."""
        self.admission.begin_leaving(deadline)
        with anyio.CancelScope(deadline=deadline):
            await self.running.registry.wait_for_transfers()
        await self.admission.wait_until_idle()
        self.is_final = True
        quic = self._services.quic
        with anyio.CancelScope(deadline=max(deadline, anyio.current_time() + LAST_ANSWERS_S)):
            await answers_delivered(quic)
        if not self._has_successor():
            async with anyio.create_task_group() as group:
                group.start_soon(self._cancel_for_successor, group.cancel_scope)
                await finish_outgoing(self.running.registry, deadline)
                group.cancel_scope.cancel()
        async with until_silence(quic, self._services.dht, LINGER_MAX_S):
            await quic.flushed()
        for session in self._sessions:
            session.say_goodbye()
        with anyio.move_on_after(GOODBYE_TIMEOUT_S):
            await wait_while(
                lambda: not all(session.link.is_flushed for session in self._sessions), self._sessions_changed
            )
        await quic.close_for_restart()

    def _has_successor(self) -> bool:
        return any(session.process not in (self.process, *self._left) for session in self._sessions)

    async def _cancel_for_successor(self, scope: anyio.CancelScope) -> None:
        while not self._has_successor():
            await self._sessions_changed.wait()
        scope.cancel()

    async def _settle(self) -> None:
        """A repeated `ask` reserves its answer after one job of the store, so wait for a later job."""
        await anyio.lowlevel.checkpoint()
        await anyio.lowlevel.checkpoint()
        await self._services.store.run_until_saved(lambda db: None)
        self.settled.set()

    def _find_agents(self) -> None:
        """Bring `agents` up to date, and put each new one's callers under `admission`."""
        self.agents = {agent.aid: agent for agent in self.running.registry.agents.values()}
        for agent in self.agents.values():
            server = agent._services.server
            server.gate = server.gate or partial(self.admission.wait_to_come_in, server)

    def _wake_consumers(self) -> None:
        for agent in self.agents.values():
            agent.inbox._dispatcher.wake()


def _forget_others(db: Connection, processes: set[str]) -> None:
    inbox_sql.recover(db, keeping=processes)
    forwarded.forget_results_of_others(db, processes)


@asynccontextmanager
async def open_owner(
    settings: NodeSettings, folder: ProcessFolder, own_handlers: dict[AID, Handler]
) -> AsyncIterator[Owner]:
    """Open the node, and listen for the processes that share it. The caller has the owner's lock."""
    async with load_node(settings) as running:
        owner = Owner(running, folder, settings, own_handlers)
        try:
            listener = LocalListener(folder.socket)
        except OSError as error:
            raise StorageFailed(
                f"{settings.folder} cannot hold the socket that `shared` needs: {error}."
            ) from error
        with closing(listener):
            async with open_tasks() as tasks:
                tasks.start(owner.keep_accepting, listener, tasks)
                tasks.start(owner.keep_publishing)
                tasks.start(owner.keep_tidying)
                yield owner
