"""The transport that gives a node UDP and TCP on the in-memory network."""

import errno
import heapq
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar

import anyio
import anyio.lowlevel
from anyio.abc import ByteStream, Listener, SocketAttribute, TaskGroup

from a2al._base.concurrency import WakeTimer
from a2al.core.addresses import Address
from a2al.testing._topology import Bottleneck, Computer, Topology
from a2al.transports import Transport

T = TypeVar("T")

CONNECT_TIMEOUT_S = 60.0
FIRST_EPHEMERAL_PORT = 49152


class DelayQueue(Generic[T]):
    """A queue for one reader, from which each item comes out at the time that it is due."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, T]] = []
        self._order = count()  # items that are due together keep their order, and are never compared
        self._timer = WakeTimer()

    def put(self, item: T, due: float) -> None:
        heapq.heappush(self._heap, (due, next(self._order), item))
        self._timer.wake_by(due)

    async def take(self) -> list[T]:
        """Wait until something is due, and return all that is."""
        items: list[T] = []
        while not items:
            self._timer.wake_by(self._next_due())
            await self._timer.wait()
            now = anyio.current_time()
            while self._heap:
                due, _, item = self._heap[0]
                if due > now:
                    break
                heapq.heappop(self._heap)
                items.append(item)
        return items

    def _next_due(self) -> float | None:
        if not self._heap:
            return None
        due, _, _ = self._heap[0]
        return due


class _Arrival(NamedTuple):
    """A datagram that has reached its computer's link, or has crossed that too."""

    datagram: bytes
    source: Address
    is_past_downlink: bool = False


class MemoryTransport(Transport):
    """One node's transport on the in-memory network.

    It listens on every address that its computer may come to have. Wake `moved` when that address changes.
    """

    def __init__(self, topology: Topology, computer: Computer) -> None:
        self.computer = computer
        self.moved = WakeTimer()
        self.is_open = False
        self._topology = topology
        self._port = 0
        self._arrivals: DelayQueue[_Arrival] = DelayQueue()

    @asynccontextmanager
    async def open(self, address: Address) -> AsyncIterator[Address]:
        ports = self._topology.udp_ports
        _, port = address
        if not port:
            port = next(free for free in count(FIRST_EPHEMERAL_PORT) if (self.computer, free) not in ports)
        if (self.computer, port) in ports:
            raise _os_error(errno.EADDRINUSE)
        self._port = port
        self._arrivals = DelayQueue()
        self.moved = WakeTimer()
        ports[self.computer, port] = self._handle_datagram
        self.computer.is_off = False
        self.is_open = True
        try:
            yield "0.0.0.0", port
        finally:
            self.is_open = False
            del ports[self.computer, port]

    def send(self, datagrams: list[bytes], address: Address) -> None:
        self._topology.send(datagrams, self.computer, self._port, address)

    async def receive(self) -> list[tuple[list[bytes], Address]]:
        batches: list[tuple[list[bytes], Address]] = []
        batch: list[bytes] = []
        batch_source = None
        while not batches:
            for datagram, source, is_past_downlink in await self._arrivals.take():
                if self.computer.is_off:
                    continue
                if self.computer.downlink and not is_past_downlink:
                    self._cross_downlink(self.computer.downlink, datagram, source)
                    continue
                if source != batch_source:
                    batch = []
                    batch_source = source
                    batches.append((batch, source))
                batch.append(datagram)
        return batches

    def local_hosts(self) -> list[str]:
        return [self.computer.host]

    async def changed(self) -> None:
        await self.moved.wait()

    async def connect_tcp(self, address: Address) -> ByteStream:
        await anyio.sleep(2 * self._topology.conditions.delay_s)  # the handshake's round trip
        host, port = address
        server = self._topology.find(self.computer, host)
        if server is None or not self._topology.are_linked(self.computer, server):
            await anyio.sleep(CONNECT_TIMEOUT_S)
            raise _os_error(errno.ETIMEDOUT)
        accept = self._topology.tcp_ports.get((server, port))
        if accept is None:
            raise _os_error(errno.ECONNREFUSED)
        return accept(self.computer)

    async def listen_tcp(self, address: Address) -> Listener[ByteStream]:
        _, port = address
        return MemoryListener(self._topology, self.computer, port)

    def _handle_datagram(self, datagram: bytes, source: Address, due: float) -> None:
        self._arrivals.put(_Arrival(datagram, source), due)

    def _cross_downlink(self, downlink: Bottleneck, datagram: bytes, source: Address) -> None:
        """Drop a datagram if the link's queue is full, or else have it arrive again once it has crossed.

        This cannot be worked out when it is sent, since datagrams may reach the link in another order.
        """
        now = anyio.current_time()
        if not downlink.is_full(now):
            crossed_at = downlink.enqueue(len(datagram), now)
            self._arrivals.put(_Arrival(datagram, source, is_past_downlink=True), crossed_at)


class MemoryStream(ByteStream):
    """One end of an in-memory TCP connection. `stream_pair` makes both.

    It has delay and bottlenecks, but no loss. It goes silent for good if it is written to while the two
    computers are cut off from each other, or after either has changed its address.
    """

    deliver: Callable[[bytes, float], None]
    """Is given what this end sends, with the time at which it is due. Empty bytes end the stream."""

    def __init__(self, topology: Topology, local: Computer, remote: Computer) -> None:
        self.arrivals: DelayQueue[bytes] = DelayQueue()
        self._topology = topology
        self._local = local
        self._remote = remote
        self._first_hosts = self._current_hosts()
        self._unread = b""
        self._last_due = 0.0
        self._is_cut = False
        self._has_received_eof = False
        self._has_sent_eof = False

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return {SocketAttribute.remote_address: lambda: (self._remote.public_host, FIRST_EPHEMERAL_PORT)}

    def write(self, data: bytes) -> None:
        """Send at once, however full the links' queues are."""
        has_moved = self._current_hosts() != self._first_hosts
        if has_moved or not self._topology.are_linked(self._local, self._remote):
            self._is_cut = True
        if self._is_cut:
            return
        now = anyio.current_time()
        crossed_at = max((link.enqueue(len(data), now) for link in self._bottlenecks()), default=now)
        # Bytes stay in order, even if the delay has just been shortened.
        self._last_due = max(self._last_due, crossed_at + self._topology.conditions.delay_s)
        self.deliver(data, self._last_due)

    async def send(self, item: bytes) -> None:
        await anyio.lowlevel.checkpoint()
        for link in self._bottlenecks():
            await anyio.sleep_until(link.half_empty_at)
        if self._has_sent_eof:
            raise anyio.ClosedResourceError
        if item:
            self.write(item)

    async def receive(self, max_bytes: int = 65_536) -> bytes:
        await anyio.lowlevel.checkpoint()
        if not self._unread and not self._has_received_eof:
            pieces = await self.arrivals.take()
            self._unread = b"".join(pieces)
            self._has_received_eof = b"" in pieces
        if not self._unread:
            raise anyio.EndOfStream
        data = self._unread[:max_bytes]
        self._unread = self._unread[max_bytes:]
        return data

    async def send_eof(self) -> None:
        if not self._has_sent_eof:
            self._has_sent_eof = True
            self.write(b"")

    async def aclose(self) -> None:
        await self.send_eof()

    def _bottlenecks(self) -> list[Bottleneck]:
        return [link for link in (self._local.uplink, self._remote.downlink) if link]

    def _current_hosts(self) -> list[str]:
        return [self._local.host, self._local.public_host, self._remote.host, self._remote.public_host]


def stream_pair(topology: Topology, client: Computer, server: Computer) -> tuple[MemoryStream, MemoryStream]:
    """Make a TCP connection, and return the client's end and the server's."""
    client_end = MemoryStream(topology, client, server)
    server_end = MemoryStream(topology, server, client)
    client_end.deliver = server_end.arrivals.put
    server_end.deliver = client_end.arrivals.put
    return client_end, server_end


class MemoryListener(Listener[ByteStream]):
    """A TCP port that listens on the in-memory network."""

    def __init__(self, topology: Topology, computer: Computer, port: int) -> None:
        self._topology = topology
        self._computer = computer
        self._port = port
        self._accepted: DelayQueue[MemoryStream] = DelayQueue()
        topology.tcp_ports[computer, port] = self._accept

    async def serve(self, handler: Callable[[ByteStream], Any], task_group: TaskGroup | None = None) -> None:
        async with AsyncExitStack() as stack:
            group = task_group or await stack.enter_async_context(anyio.create_task_group())
            while True:
                for stream in await self._accepted.take():
                    group.start_soon(handler, stream)

    async def aclose(self) -> None:
        self._topology.tcp_ports.pop((self._computer, self._port), None)

    def _accept(self, client: Computer) -> ByteStream:
        client_end, server_end = stream_pair(self._topology, client, self._computer)
        self._accepted.put(server_end, anyio.current_time())
        return client_end


def _os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
