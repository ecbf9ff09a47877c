"""Whole STUN messages to and from a TURN server, over UDP, TCP or TLS."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import ByteStream

from a2al._base.concurrency import open_tasks
from a2al._net.nat import tcp
from a2al.core.addresses import Address, Scope
from a2al.core.nat import stun
from a2al.transports import Transport
from a2al.transports._turn_server import Protocol
from a2al.transports._write_queue import WriteQueue

CONNECT_TIMEOUT_S = 4.0
BACKLOG_BYTES_MAX = 512 * 1024


class _DatagramLink:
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
    def __init__(self, stream: ByteStream) -> None:
        self.spout = WriteQueue(stream)
        self._stream = stream
        self._unread = b""

    @property
    def is_full(self) -> bool:
        return self.spout.backlog >= BACKLOG_BYTES_MAX

    def send(self, frames: list[bytes]) -> None:
        self.spout.put(b"".join(frames))

    async def flushed(self) -> None:
        await self.spout.emptied()

    async def receive(self) -> list[bytes]:
        frames, self._unread = stun.split(self._unread + await self._stream.receive())
        return frames


Link = _DatagramLink | _StreamLink


@asynccontextmanager
async def open_link(transport: Transport, protocol: Protocol, server: Address) -> AsyncIterator[Link]:
    """UDP has a port of its own: a server would take the node's for that of an allocation that it has."""
    if protocol == "udp":
        second = transport.another()
        place = (await tcp.locate(transport, server, Scope.MACHINE))[0]
        async with second.open(("::" if ":" in place[0] else "0.0.0.0", 0)):
            yield _DatagramLink(second, place)
        return
    with anyio.fail_after(CONNECT_TIMEOUT_S):
        stream, _ = await tcp.connect(transport, server, Scope.MACHINE, tls=protocol == "tls")
    try:
        async with open_tasks() as tasks:
            tasks.start((link := _StreamLink(stream)).spout.pour)
            yield link
    finally:
        await anyio.aclose_forcefully(stream)
