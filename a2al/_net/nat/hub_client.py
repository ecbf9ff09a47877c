"""The driver of `HubRegistration`: the links on which a node's agents are registered at hubs."""

import logging
import math
from collections.abc import Sequence

import anyio
from attrs import Factory, define

from a2al._base.concurrency import BackgroundTasks, Notifier, WakeTimer
from a2al._net.nat import tcp
from a2al._net.nat.traversal import TraversalManager
from a2al._net.nat.websocket import WebSocket, open_websocket
from a2al._net.net_stack import NetStack
from a2al.core.addresses import Scope, scope
from a2al.core.bounded import LruCache
from a2al.core.identity.aid import AID
from a2al.core.nat import signaling
from a2al.core.nat.reachability import HubRegistration, JoinHub
from a2al.core.nat.signaling import Hub, Incoming, PunchRequest, Register, Registered
from a2al.transports._interface import Unsupported
from a2al.transports._write_queue import BROKEN

RENEWAL_S = 30.0  # a hub drops a link after 60 s with no message
ACK_TIMEOUT_S = 5.0
FIRST_HUB_TIMEOUT_S = 2.0  # for which a new agent waits to be registered
FAILURES_REPORTED = 4  # in the warning that there is no hub

logger = logging.getLogger("a2al.nat")


@define
class _Link:
    """One WebSocket to a hub. While registrations are unacknowledged, `scope` has a deadline."""

    scope: anyio.CancelScope = Factory(anyio.CancelScope)
    socket: WebSocket | None = None
    unacknowledged: int = 0


class HubClient:
    """Keeps `agents` registered at hubs, and hands each call that a hub announces to `traversal`.

    It has no loop of its own. It wakes `reachability_timer`, and the `ReachabilityMonitor` then calls `use`.
    """

    def __init__(
        self,
        net: NetStack,
        traversal: TraversalManager,
        tasks: BackgroundTasks,
        reachability_timer: WakeTimer,
    ) -> None:
        self.agents: set[AID] = set()
        self._machine = HubRegistration()
        self._port = net.port
        self._environment = net.environment
        self._traversal = traversal
        self._tasks = tasks
        self._reachability_timer = reachability_timer
        self._links: dict[Hub, _Link] = {}
        self._drained = Notifier()
        self._failures: LruCache[Hub, str] = LruCache(FAILURES_REPORTED)
        self._has_warned = False

    @property
    def held(self) -> list[Hub]:
        """The hubs that the node is registered at."""
        return self._machine.held

    def add(self, aid: AID) -> None:
        """Register an agent, on the links that are open and on all later ones."""
        self.agents.add(aid)
        for link in self._links.values():
            self._register(link, {aid})
        self._reachability_timer.wake()

    def remove(self, aid: AID) -> None:
        """Stop registering an agent. A hub forgets it only with the link; till then calls go unanswered."""
        self.agents.remove(aid)
        self._reachability_timer.wake()

    def use(self, candidates: Sequence[Hub]) -> None:
        """Choose among these hubs, and open or close whichever links are due."""
        self._machine.handle_candidates(candidates)
        self._drain()

    def handle_moved(self) -> None:
        """Our address has changed, so the next `use` opens every link again."""
        self._machine.handle_moved(self._environment.now())

    def warn_if_no_hub(self) -> None:
        """Log why every hub has failed, if so, once for each period with no hub."""
        if self.held:
            self._has_warned = False
            return
        if self._has_warned or self._links or not self.agents:
            return
        if failures := self._failures.items():
            self._has_warned = True
            reasons = "; ".join(f"{hub.url}: {reason}" for hub, reason in failures)
            logger.warning("No hub takes this node, so it cannot be called from beyond its NAT. %s", reasons)

    async def settled(self) -> None:
        """Wait a little for every agent to be registered at one hub, if hubs are wanted."""
        with anyio.move_on_after(FIRST_HUB_TIMEOUT_S):
            while self._is_registering():
                await self._drained.wait()

    def _is_registering(self) -> bool:
        if held := self.held:
            return all(self._links[hub].unacknowledged for hub in held)
        return self._machine.is_looking

    def _drain(self) -> None:
        for output in self._machine.drain(self._environment.now()):
            if old_link := self._links.pop(output.hub, None):
                old_link.scope.cancel()
            if isinstance(output, JoinHub):
                link = _Link()
                self._links[output.hub] = link
                self._tasks.start(self._run_link, output.hub, link)
        self._reachability_timer.wake_by(self._machine.deadline)
        self._drained.notify()

    async def _run_link(self, hub: Hub, link: _Link) -> None:
        """Open a link and keep the agents registered on it. Report its end, unless we closed it ourselves."""
        with link.scope:
            try:
                async with open_websocket(
                    self._port.transport, hub, Scope.MACHINE, "/signal", cipher=self._port.cipher
                ) as (socket, (hub_host, _)):
                    link.socket = socket
                    while True:
                        self._register(link, self.agents)
                        with anyio.move_on_after(RENEWAL_S):
                            await self._keep_reading(hub, scope(hub_host), link, socket)
            except BROKEN as error:
                reason = tcp.describe_failure(error)
                logger.info("There is no link to the hub %s: %s", hub.url, reason)
                if not isinstance(error, Unsupported):
                    self._failures.put(hub, reason)
            except Exception:  # a fault of ours that a hub can reach must cost no more than its link
                logger.exception("The link to %s failed", hub.url)
        if self._links.get(hub) is link:
            del self._links[hub]
            self._machine.handle_lost(hub, self._environment.now())
            self._drain()
            self._reachability_timer.wake()

    async def _keep_reading(self, hub: Hub, hub_scope: Scope, link: _Link, socket: WebSocket) -> None:
        while True:
            signal = signaling.decode(await socket.receive())
            if isinstance(signal, Incoming):
                self._traversal.handle_incoming(hub, signal)
            elif isinstance(signal, PunchRequest):
                self._traversal.handle_punch_request(hub, hub_scope, signal)
            elif isinstance(signal, Registered) and link.unacknowledged:
                # An acknowledgement does not say which agent it is for, so they are only counted.
                link.unacknowledged -= 1
                if not link.unacknowledged:
                    link.scope.deadline = math.inf
                    self._machine.handle_registered(hub, self._environment.now())
                    self._reachability_timer.wake()

    def _register(self, link: _Link, aids: set[AID]) -> None:
        if link.socket and aids:
            for aid in sorted(aids):
                link.socket.send(signaling.encode(Register(str(aid))))
            link.unacknowledged += len(aids)
            link.scope.deadline = min(link.scope.deadline, anyio.current_time() + ACK_TIMEOUT_S)
