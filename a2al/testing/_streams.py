"""TCP in memory. It has delay and bottlenecks but no loss, and goes silent for good when its way is cut."""

from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any

import anyio
import anyio.lowlevel
from anyio.abc import ByteStream, Listener, SocketAttribute, TaskGroup

from a2al.testing._bottleneck import Bottleneck
from a2al.testing._fabric import Chute, Fabric
from a2al.testing._routers import Machine


class StreamEnd(ByteStream):
    """What it sends is given to `deliver`, with the time at which it is due. Empty bytes are the end."""

    deliver: Callable[[bytes, float], None]

    def __init__(self, fabric: Fabric, here: Machine, there: Machine) -> None:
        self.arriving: Chute[bytes] = Chute()
        self._fabric = fabric
        self._ends = here, there
        self._hosts = self._present_hosts()
        self._unread = b""
        self._due = 0.0
        self._is_cut = self._has_ended = self._is_closed = False

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return {SocketAttribute.remote_address: lambda: (self._ends[1].public_host, 49152)}

    def write(self, data: bytes) -> None:
        self._is_cut |= not self._fabric.are_linked(*self._ends) or self._present_hosts() != self._hosts
        if not self._is_cut:
            now = anyio.current_time()
            crossed_at = max((link.enqueue(len(data), now) for link in self._bottlenecks()), default=now)
            self._due = max(self._due, crossed_at + self._fabric.weather.delay_s)
            self.deliver(data, self._due)

    async def send(self, item: bytes) -> None:
        await anyio.lowlevel.checkpoint()
        for link in self._bottlenecks():
            await anyio.sleep_until(link.half_empty_at)
        if self._is_closed:
            raise anyio.ClosedResourceError
        if item:
            self.write(item)

    async def receive(self, max_bytes: int = 65_536) -> bytes:
        await anyio.lowlevel.checkpoint()
        if not self._unread and not self._has_ended:
            pieces = await self.arriving.take()
            self._unread, self._has_ended = b"".join(pieces), b"" in pieces
        if not self._unread:
            raise anyio.EndOfStream
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        return data

    async def send_eof(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.write(b"")

    async def aclose(self) -> None:
        await self.send_eof()

    def _bottlenecks(self) -> list[Bottleneck]:
        here, there = self._ends
        return [link for link in (here.uplink, there.downlink) if link]

    def _present_hosts(self) -> list[str]:
        return [host for machine in self._ends for host in (machine.host, machine.public_host)]


def stream_pair(fabric: Fabric, client: Machine, server: Machine) -> tuple[StreamEnd, StreamEnd]:
    near, far = StreamEnd(fabric, client, server), StreamEnd(fabric, server, client)
    near.deliver, far.deliver = far.arriving.put, near.arriving.put
    return near, far


class MemoryListener(Listener[ByteStream]):
    def __init__(self, fabric: Fabric, machine: Machine, port: int) -> None:
        self._fabric = fabric
        self._place = machine, port
        self._arriving: Chute[StreamEnd] = Chute()
        fabric.doors[self._place] = self._admit

    async def serve(self, handler: Callable[[ByteStream], Any], task_group: TaskGroup | None = None) -> None:
        async with AsyncExitStack() as stack:
            group = task_group or await stack.enter_async_context(anyio.create_task_group())
            while True:
                for stream in await self._arriving.take():
                    group.start_soon(handler, stream)

    async def aclose(self) -> None:
        self._fabric.doors.pop(self._place, None)

    def _admit(self, client: Machine) -> ByteStream:
        near, far = stream_pair(self._fabric, client, self._place[0])
        self._arriving.put(far, anyio.current_time())
        return near
