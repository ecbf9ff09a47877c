"""Being registered at hubs: the driver of `HubRegistration`, and of each link that it asks for."""

import logging
from collections.abc import Callable

import anyio
from attrs import Factory, define

from a2al._base.concurrency import BackgroundTasks, Notifier, WakeTimer
from a2al._net.mux import DatagramMux
from a2al._net.nat import tcp
from a2al._net.nat.websocket import WebSocket, open_websocket
from a2al.core.addresses import Scope
from a2al.core.bounded import LruCache
from a2al.core.identity.aid import AID
from a2al.core.nat import signaling
from a2al.core.nat.registration import HubRegistration, Join
from a2al.core.nat.signaling import Hub, Incoming, Register, Registered
from a2al.transports._interface import Unsupported
from a2al.transports._write_queue import BROKEN

RENEWAL_S = 30.0  # a hub drops a link after 60 s with no message
ACK_TIMEOUT_S = 5.0
FAILURES_TOLD = 4
PATIENCE_S = 2.0  # that a new agent waits for its first hub

logger = logging.getLogger("a2al.nat")


@define
class _Link:
    scope: anyio.CancelScope = Factory(anyio.CancelScope)
    socket: WebSocket | None = None
    unacknowledged: int = 0


class HubClient:
    """`news` is rung when `step` should be called."""

    def __init__(
        self,
        port: DatagramMux,
        on_incoming: Callable[[Hub, Incoming], None],
        tasks: BackgroundTasks,
        news: WakeTimer,
    ) -> None:
        self.machine = HubRegistration()
        self.agents: set[AID] = set()
        self._port = port
        self._on_incoming = on_incoming
        self._tasks = tasks
        self._news = news
        self._links: dict[Hub, _Link] = {}
        self._stepped = Notifier()
        self._failures: LruCache[Hub, str] = LruCache(FAILURES_TOLD)
        self._has_warned = False

    def add(self, aid: AID) -> None:
        self.agents.add(aid)
        for link in self._links.values():
            self._register(link, {aid})
        self._news.wake()

    def remove(self, aid: AID) -> None:
        """A hub forgets a name only with its link, so until then its calls go unanswered."""
        self.agents.remove(aid)
        self._news.wake()

    def step(self) -> None:
        for output in self.machine.drain(anyio.current_time()):
            if link := self._links.pop(output.hub, None):
                link.scope.cancel()
            if isinstance(output, Join):
                self._links[output.hub] = link = _Link()
                self._tasks.start(self._hold, output.hub, link)
        self._news.wake_by(self.machine.deadline)
        self._stepped.notify()

    def warn_if_homeless(self) -> None:
        """Once for each spell with no hub."""
        if self.machine.held:
            self._has_warned = False
        elif (
            self.agents and not self._links and not self._has_warned and (failures := self._failures.items())
        ):
            self._has_warned = True
            reasons = "; ".join(f"{hub.url}: {reason}" for hub, reason in failures)
            logger.warning("No hub takes this node, so it cannot be called from beyond its NAT. %s", reasons)

    async def settled(self) -> None:
        """Wait a little for every agent to be registered at one hub, if hubs are wanted."""
        with anyio.move_on_after(PATIENCE_S):
            while self.machine.is_looking or (
                (held := self.machine.held) and all(self._links[hub].unacknowledged for hub in held)
            ):
                await self._stepped.wait()

    async def _hold(self, hub: Hub, link: _Link) -> None:
        with link.scope:
            try:
                transport, cipher = self._port.transport, self._port.cipher
                opening = open_websocket(transport, hub, Scope.MACHINE, "/signal", cipher=cipher)
                async with opening as (link.socket, _):
                    while True:
                        self._register(link, self.agents)
                        with anyio.move_on_after(RENEWAL_S):
                            await self._listen(hub, link, link.socket)
            except BROKEN as error:
                logger.info("There is no link to the hub %s: %s", hub.url, tcp.why(error))
                if not isinstance(error, Unsupported):
                    self._failures.put(hub, tcp.why(error))
            except Exception:  # a fault of ours that a hub can reach must cost no more than its link
                logger.exception("The link to %s failed", hub.url)
        if self._links.get(hub) is link:
            del self._links[hub]
            self.machine.handle_lost(hub, anyio.current_time())
            self.step()
            self._news.wake()

    async def _listen(self, hub: Hub, link: _Link, socket: WebSocket) -> None:
        while True:
            match word := signaling.decode(await socket.receive()):
                case Incoming():
                    self._on_incoming(hub, word)
                case Registered() if link.unacknowledged:
                    link.unacknowledged -= 1
                    if not link.unacknowledged:
                        link.scope.deadline = float("inf")
                        self.machine.handle_registered(hub, anyio.current_time())
                        self._news.wake()

    def _register(self, link: _Link, aids: set[AID]) -> None:
        if link.socket and aids:
            for aid in sorted(aids):
                link.socket.send(signaling.encode(Register(str(aid))))
            link.unacknowledged += len(aids)
            link.scope.deadline = min(link.scope.deadline, anyio.current_time() + ACK_TIMEOUT_S)
