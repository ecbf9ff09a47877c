"""The driver of the node's TURN allocation, which it holds on the first of its servers that will give one."""

import logging
from collections.abc import Callable, Sequence

import anyio

from a2al._base.concurrency import WakeTimer, open_tasks
from a2al._base.environment import Environment
from a2al._net.nat import tcp
from a2al._net.nat.turn_transports import Link, open_link
from a2al.core.addresses import Address, may_relay
from a2al.core.nat.turn import TIMEOUT_S, Allocation
from a2al.transports import Transport
from a2al.transports._turn_server import Protocol, TurnServer, credentials, ways
from a2al.transports._write_queue import BROKEN

FIRST_PATIENCE_S = 0.5  # for UDP, before TCP is tried; it doubles with each round of failures
PAUSE_MAX_S = 60.0
STEADY_S = 5.0
PROBE_TIMEOUT_S = 2.0
FAREWELL_S = 0.2

logger = logging.getLogger("a2al.nat")


class TurnClient:
    """`news` is rung as `address` changes. `failure` says why there is none."""

    def __init__(
        self, servers: Sequence[TurnServer], transport: Transport, environment: Environment, news: WakeTimer
    ) -> None:
        self.is_configured = bool(servers)
        self.address: Address | None = None
        self.failure = "it has not answered yet"
        self.on_datagrams: Callable[[list[tuple[list[bytes], Address]]], None] = lambda runs: None
        self._servers = servers
        self._transport = transport
        self._environment = environment
        self._news = news
        self._timer = WakeTimer()
        self._held: tuple[Allocation, Link] | None = None
        self._since: float | None = None

    def send(self, datagrams: list[bytes], address: Address) -> None:
        if self._held and may_relay(address, self.address):
            allocation, link = self._held
            if not link.is_full and (frames := allocation.wrap(datagrams, address, anyio.current_time())):
                link.send(frames)
            else:
                self._timer.wake()

    def probe(self) -> None:
        """The network has changed. Find out soon whether the allocation has gone with it."""
        if self._held:
            self._held[0].probe(anyio.current_time(), PROBE_TIMEOUT_S)
        self._timer.wake()

    async def flush(self) -> None:
        """Give what has been sent a moment to leave."""
        if self._held:
            with anyio.move_on_after(FAREWELL_S, shield=True):
                await self._held[1].flushed()

    async def keep_allocated(self) -> None:
        patience_s, warned = FIRST_PATIENCE_S, False
        while self._servers:
            failures = []
            for server, (protocol, address) in [(s, way) for s in self._servers for way in ways(s)]:
                held_s, reason = await self._try(server, protocol, address, patience_s)
                failures.append(f"{server.url} by {protocol}: {reason}")
                logger.info("There is no relay at %s", failures[-1])
                if held_s >= STEADY_S:
                    patience_s, warned = FIRST_PATIENCE_S, False
                    break
            else:
                self.failure = "; ".join(failures)
                if not warned:
                    logger.warning("No TURN server gives this node a relay. %s", self.failure)
                self._timer.wake_by(anyio.current_time() + patience_s)
                patience_s, warned = min(2 * patience_s, PAUSE_MAX_S), True
                await self._timer.wait()

    async def _try(
        self, server: TurnServer, protocol: Protocol, address: Address, patience_s: float
    ) -> tuple[float, str]:
        """How long an allocation lasted, and why it ended."""
        self._since, reliable = None, protocol != "udp"
        try:
            user = await credentials(server, self._environment.wall())
            async with open_link(self._transport, protocol, address) as link:
                patience_s = TIMEOUT_S if reliable else min(patience_s, TIMEOUT_S)
                now, random = anyio.current_time(), self._environment.random
                allocation = Allocation(*user, random, now, reliable=reliable, patience_s=patience_s)
                reason = await self._hold(allocation, link)
        except BROKEN as error:
            reason = tcp.why(error)
        return 0 if self._since is None else anyio.current_time() - self._since, reason

    async def _hold(self, allocation: Allocation, link: Link) -> str:
        async def keep_reading() -> None:
            try:
                while True:
                    self._take(allocation, await link.receive())
            except BROKEN as error:
                allocation.failure = tcp.why(error)
                self._timer.wake()

        self._held = allocation, link
        try:
            async with open_tasks() as tasks:
                tasks.start(keep_reading)
                while True:
                    if frames := allocation.drain(anyio.current_time()):
                        link.send(frames)
                    if allocation.failure:
                        return allocation.failure
                    if allocation.address != self.address:
                        self.address, self._since = allocation.address, anyio.current_time()
                        self._news.wake()
                    self._timer.wake_by(allocation.deadline)
                    await self._timer.wait()
        finally:
            if self.address:
                link.send([allocation.farewell()])
            self._held = self.address = None
            self._timer = WakeTimer()
            self._news.wake()

    def _take(self, allocation: Allocation, frames: list[bytes]) -> None:
        runs: dict[Address, list[bytes]] = {}
        now = anyio.current_time()
        for frame in frames:
            if carried := allocation.handle_frame(frame, now):
                runs.setdefault(carried[1], []).append(carried[0])
            else:
                self._timer.wake()
        if runs:
            self.on_datagrams([(datagrams, source) for source, datagrams in runs.items()])
