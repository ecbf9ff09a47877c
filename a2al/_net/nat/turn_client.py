"""The node's relay: the driver of its TURN `Allocation`, and the links to a server over UDP, TCP or TLS."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

import anyio
from anyio.abc import ByteStream

from a2al._base.concurrency import WakeTimer, open_tasks
from a2al._base.environment import Environment
from a2al._net.nat import tcp
from a2al.core.addresses import Address, Scope, may_relay
from a2al.core.backoff import Backoff
from a2al.core.nat import stun
from a2al.core.nat.turn import TIMEOUT_S, Allocation
from a2al.transports import Transport
from a2al.transports._turn_server import TurnEndpoint, TurnServer, credentials, endpoints
from a2al.transports._write_queue import BROKEN, WriteQueue

# The delay after each round in which every server failed. It is also how long UDP is given in that round
# before TCP is tried, so that a firewall costs little time and a slow server still gets its chance.
ALLOCATION_RETRY = Backoff(first_s=0.5, max_s=60.0)
STEADY_S = 5.0  # an allocation that lasted this long is replaced at once
PROBE_TIMEOUT_S = 2.0
FLUSH_TIMEOUT_S = 0.2
CONNECT_TIMEOUT_S = 4.0
BACKLOG_BYTES_MAX = 512 * 1024

logger = logging.getLogger("a2al.nat")


class _DatagramLink:
    """A link to a TURN server over UDP, where each frame is one datagram."""

    is_full = False

    def __init__(self, transport: Transport, server: Address) -> None:
        self._transport = transport
        self._server = server

    def send(self, frames: list[bytes]) -> None:
        self._transport.send(frames, self._server)

    async def flushed(self) -> None:
        pass

    async def receive(self) -> list[bytes]:
        runs = await self._transport.receive()
        return [frame for frames, source in runs if source == self._server for frame in frames]


class _StreamLink:
    """A link to a TURN server over TCP or TLS, where frames follow one another in a byte stream."""

    def __init__(self, stream: ByteStream) -> None:
        self.write_queue = WriteQueue(stream)
        self._stream = stream
        self._unread = b""

    @property
    def is_full(self) -> bool:
        return self.write_queue.backlog >= BACKLOG_BYTES_MAX

    def send(self, frames: list[bytes]) -> None:
        self.write_queue.put(b"".join(frames))

    async def flushed(self) -> None:
        await self.write_queue.emptied()

    async def receive(self) -> list[bytes]:
        frames, self._unread = stun.split(self._unread + await self._stream.receive())
        return frames


_Link = _DatagramLink | _StreamLink


@asynccontextmanager
async def _open_link(transport: Transport, endpoint: TurnEndpoint) -> AsyncIterator[_Link]:
    if endpoint.protocol == "udp":
        # It has a port of its own: a server would take the node's for that of an allocation that it has.
        second = transport.another()
        server = (await tcp.locate(transport, endpoint.address, Scope.MACHINE))[0]
        async with second.open(("::" if ":" in server[0] else "0.0.0.0", 0)):
            yield _DatagramLink(second, server)
        return
    with anyio.fail_after(CONNECT_TIMEOUT_S):
        stream, _ = await tcp.connect(
            transport, endpoint.address, Scope.MACHINE, tls=endpoint.protocol == "tls"
        )
    try:
        async with open_tasks() as tasks:
            link = _StreamLink(stream)
            tasks.start(link.write_queue.run)
            yield link
    finally:
        await anyio.aclose_forcefully(stream)


class _Current(NamedTuple):
    """The allocation that is held or being asked for, and the link to its server."""

    allocation: Allocation
    link: _Link


class TurnClient:
    """Holds one allocation, on the first of the node's TURN servers that will give one, and relays by it.

    `address` is the relay's, and `failure` says why there is none. When `address` changes, `on_address` is
    called and `reachability_timer` is woken. `on_datagrams` is given what peers send to the relay.
    """

    def __init__(
        self,
        servers: Sequence[TurnServer],
        transport: Transport,
        environment: Environment,
        reachability_timer: WakeTimer,
    ) -> None:
        self.is_configured = bool(servers)
        self.address: Address | None = None
        self.failure = "it has not answered yet"
        self.on_address: Callable[[Address | None], None] = lambda address: None
        self.on_datagrams: Callable[[list[tuple[list[bytes], Address]]], None] = lambda runs: None
        self._servers = servers
        self._transport = transport
        self._environment = environment
        self._reachability_timer = reachability_timer
        self._timer = WakeTimer()
        self._current: _Current | None = None
        self._allocated_at: float | None = None

    def send(self, datagrams: list[bytes], address: Address) -> None:
        """Send datagrams through the relay. They are dropped if there is none, or if its link is full."""
        if self._current is None or not may_relay(address, self.address):
            return
        allocation, link = self._current
        frames = [] if link.is_full else allocation.wrap(datagrams, address, self._environment.now())
        if frames:
            link.send(frames)
        else:
            self._timer.wake()  # there may be a request for a permission to send

    def probe(self) -> None:
        """Find out soon whether the allocation has survived a change of network, or try for one now."""
        if self._current:
            self._current.allocation.refresh(self._environment.now(), PROBE_TIMEOUT_S)
        self._timer.wake()

    async def flush(self) -> None:
        """Give what has been sent a moment to leave."""
        if self._current:
            with anyio.move_on_after(FLUSH_TIMEOUT_S, shield=True):
                await self._current.link.flushed()

    async def keep_allocated(self) -> None:
        """Hold an allocation, and replace it whenever it is lost, until cancelled."""
        failed_rounds = 0
        while self._servers:
            delay_s = ALLOCATION_RETRY.delay_s(failed_rounds)
            failures = await self._try_all_servers(udp_timeout_s=min(delay_s, TIMEOUT_S))
            if not failures:
                failed_rounds = 0
                continue
            self.failure = "; ".join(failures)
            if failed_rounds == 0:
                logger.warning("No TURN server gives this node a relay. %s", self.failure)
            failed_rounds += 1
            self._timer.wake_by(anyio.current_time() + delay_s)
            await self._timer.wait()

    async def _try_all_servers(self, udp_timeout_s: float) -> list[str]:
        """Return why each server failed, or nothing if one gave an allocation that lasted."""
        failures = []
        for server in self._servers:
            for endpoint in endpoints(server):
                self._allocated_at = None
                reason = await self._allocate(server, endpoint, udp_timeout_s)
                failure = f"{server.url} by {endpoint.protocol}: {reason}"
                logger.info("There is no relay at %s", failure)
                if self._allocated_at is not None and anyio.current_time() - self._allocated_at >= STEADY_S:
                    return []
                failures.append(failure)
        return failures

    async def _allocate(self, server: TurnServer, endpoint: TurnEndpoint, udp_timeout_s: float) -> str:
        """Ask for an allocation, use it for as long as it lasts, and return why it ended or was not given."""
        reliable = endpoint.protocol != "udp"
        try:
            username, password = await credentials(server, self._environment.wall())
            async with _open_link(self._transport, endpoint) as link:
                allocation = Allocation(
                    username,
                    password,
                    self._environment.random,
                    self._environment.now(),
                    reliable=reliable,
                    first_timeout_s=TIMEOUT_S if reliable else udp_timeout_s,
                )
                return await self._drive(allocation, link)
        except BROKEN as error:
            return tcp.describe_failure(error)

    async def _drive(self, allocation: Allocation, link: _Link) -> str:
        """Drive an allocation until it fails. This is no `MachineLoop`, since frames leave in batches."""
        self._current = _Current(allocation, link)
        try:
            async with open_tasks() as tasks:
                tasks.start(self._keep_reading, allocation, link)
                while True:
                    if frames := allocation.drain(self._environment.now()):
                        link.send(frames)
                    if allocation.failure:
                        return allocation.failure
                    if allocation.address != self.address:
                        self._allocated_at = anyio.current_time()
                        self._set_address(allocation.address)
                    self._timer.wake_by(allocation.deadline)
                    await self._timer.wait()
        finally:
            if self.address:
                link.send([allocation.release()])
            self._current = None
            self._timer = WakeTimer()  # or a wake-up meant for this allocation would cut the next delay short
            self._set_address(None)

    def _set_address(self, address: Address | None) -> None:
        self.address = address
        self.on_address(address)
        self._reachability_timer.wake()

    async def _keep_reading(self, allocation: Allocation, link: _Link) -> None:
        try:
            while True:
                self._handle_frames(allocation, await link.receive())
        except BROKEN as error:
            allocation.handle_link_lost(tcp.describe_failure(error))
            self._timer.wake()

    def _handle_frames(self, allocation: Allocation, frames: list[bytes]) -> None:
        runs: dict[Address, list[bytes]] = {}
        now = self._environment.now()
        for frame in frames:
            if carried := allocation.handle_frame(frame, now):
                datagram, source = carried
                runs.setdefault(source, []).append(datagram)
            else:
                self._timer.wake()
        if runs:
            self.on_datagrams([(datagrams, source) for source, datagrams in runs.items()])
