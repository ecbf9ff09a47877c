"""Datagrams over byte streams: TCP, a Unix socket, a subprocess's pipes, or anything else that anyio has.

Each end first sends `HELLO` and its 16-byte address. Then each frame is a size in two bytes, the addresses
of its source and its destination, and a datagram of that size.
"""

import logging
import secrets
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import final

import anyio
import anyio.lowlevel
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from a2al._base.concurrency import Notifier, WakeTimer, open_tasks
from a2al._base.forks import Origin, not_inherited
from a2al.core import arguments
from a2al.core.addresses import Address, pack_host, unpack_host
from a2al.core.bounded import LruCache
from a2al.transports._interface import Transport
from a2al.transports._write_queue import BROKEN, WriteQueue

HELLO = b"a2al-datagrams-1"
PORT = 1
HELLO_PATIENCE_S = 30.0
STREAMS_MAX = 1024
DATAGRAM_BYTES_MAX = 2048
BACKLOG_BYTES_MAX = 2**20  # for one stream
UNREAD_MAX = 4096  # datagrams
ROUTES_MAX = 4096
FAREWELL_S = 0.5
_HEADER = struct.Struct(">H16s16s")

logger = logging.getLogger("a2al.connections")


@final
class StreamTransport(Transport):
    """Joins the nodes at the other ends of byte streams: `streams` from the start, and later ones by `carry`.

    The nodes greet each other with no `bootstrap`, and their addresses are made up, so `listen` is ignored.
    A node passes datagrams on between its own streams, so those that share one neighbour meet as well.
    The streams are closed with the node.
    """

    def __init__(self, *streams: ByteStream) -> None:
        for stream in streams:
            if not isinstance(stream, ByteStream):
                raise TypeError(
                    f"A StreamTransport takes anyio ByteStreams, not {type(stream).__name__}. "
                    "`anyio.streams.stapled.StapledByteStream` makes one of two halves."
                )
        self._given = list(streams)
        self._host = b"\xfd" + secrets.token_bytes(15)  # a private address
        self._links: dict[bytes, WriteQueue] = {}  # by the neighbour's address
        self._routes: LruCache[bytes, bytes] = LruCache(
            ROUTES_MAX
        )  # the neighbour that each other came through
        self._carried: set[anyio.CancelScope] = set()
        self._greeting = 0  # streams that have not said hello
        self._arrived: list[tuple[bytes, bytes]] = []
        self._newcomers: dict[bytes, None] = {}
        self._arrival, self._changed = WakeTimer(), Notifier()
        self._is_open = self._was_opened = False
        self._origin = Origin()

    @asynccontextmanager
    async def open(self, address: Address) -> AsyncIterator[Address]:
        if self._is_open:
            raise OSError("this StreamTransport is in use by another node")
        async with open_tasks() as tasks:
            self._is_open, given, self._given = True, self._given, []
            self._was_opened = True
            self._origin = Origin()
            self._changed.notify()
            try:
                self._greeting += len(given)
                for stream in given:
                    tasks.start(self._carry_given, stream)
                yield unpack_host(self._host), PORT
            finally:
                self._is_open = False
                await self._hang_up()

    async def carry(self, stream: ByteStream) -> None:
        """Use a stream until it ends or the node closes, and then close it. It suits `Listener.serve`.

        A stream that breaks, or whose other end is no `StreamTransport`, raises nothing. Before the
        node has opened, it waits for that.
        """
        arguments.instance(stream, "stream", ByteStream)
        try:
            while not self._was_opened:
                await self._changed.wait()
            if self._is_open:
                self._greeting += 1
                await self._carry_given(stream)
        finally:
            await anyio.aclose_forcefully(stream)

    async def receive(self) -> list[tuple[list[bytes], Address]]:
        await self._arrival.wait()
        runs: dict[bytes, list[bytes]] = {}
        for source, datagram in self._arrived:
            runs.setdefault(source, []).append(datagram)
        self._arrived = []
        return [(datagrams, (unpack_host(source), PORT)) for source, datagrams in runs.items()]

    def send(self, datagrams: list[bytes], address: Address) -> None:
        if len(destination := pack_host(address[0])) != 16 or address[1] != PORT or self._origin.is_parent:
            return
        frames = b"".join(_HEADER.pack(len(data), self._host, destination) + data for data in datagrams)
        known = self._links.get(destination) or self._links.get(self._routes.get(destination) or b"")
        for spout in [known] if known else self._links.values():
            _put(spout, frames)

    async def neighbours(self, *, wait: bool) -> list[Address]:
        while not self._newcomers and (wait or self._greeting):
            await self._changed.wait()
        hosts, self._newcomers = self._newcomers, {}
        return [(unpack_host(host), PORT) for host in hosts]

    async def _hang_up(self) -> None:
        """Let the node's last words leave, so that its peers need not find out by silence."""
        for spout in self._links.values():
            spout.finish()
        with anyio.move_on_after(FAREWELL_S, shield=True):
            while self._links:
                await self._changed.wait()
        for scope in self._carried:
            scope.cancel()

    async def _carry_given(self, stream: ByteStream) -> None:
        reader, scope = BufferedByteReceiveStream(not_inherited(stream)), anyio.CancelScope()
        self._carried.add(scope)
        try:
            with scope, suppress(*BROKEN, anyio.IncompleteRead):
                if neighbour := await self._greet(stream, reader):
                    await self._exchange(neighbour, reader, WriteQueue(stream))
        finally:
            self._carried.remove(scope)
            await anyio.aclose_forcefully(stream)

    async def _greet(self, stream: ByteStream, reader: BufferedByteReceiveStream) -> bytes | None:
        try:
            if len(self._carried) > STREAMS_MAX:
                return None
            with anyio.fail_after(HELLO_PATIENCE_S):
                await stream.send(HELLO + self._host)
                if (hello := await reader.receive_exactly(len(HELLO))) == HELLO:
                    return await reader.receive_exactly(16)
            logger.info("A stream began with %r, so its other end is no StreamTransport", hello)
            return None
        finally:
            self._greeting -= 1
            self._changed.notify()

    async def _exchange(self, neighbour: bytes, reader: BufferedByteReceiveStream, spout: WriteQueue) -> None:
        async def pour() -> None:
            await spout.pour()
            reading.cancel()

        if (earlier := self._links.get(neighbour)) is not None:
            earlier.finish()
        self._links[neighbour], reading = spout, anyio.CancelScope()
        self._newcomers[neighbour] = None
        self._changed.notify()
        try:
            async with open_tasks() as tasks:
                tasks.start(pour)
                with reading:
                    await self._read(neighbour, reader)
        finally:
            if self._links.get(neighbour) is spout:
                del self._links[neighbour]
                self._newcomers.pop(neighbour, None)
            self._changed.notify()

    async def _read(self, neighbour: bytes, reader: BufferedByteReceiveStream) -> None:
        data = b""
        while True:
            data, start = data + await reader.receive(), 0
            while len(data) >= (body := start + _HEADER.size):
                size, source, destination = _HEADER.unpack_from(data, start)
                if size > DATAGRAM_BYTES_MAX:
                    return
                if len(data) < (end := body + size):
                    break
                if destination == self._host:
                    self._take(neighbour, source, data[body:end])
                elif source == neighbour and (onward := self._links.get(destination)):  # one hop, so no loops
                    _put(onward, data[start:end])
                start = end
            data = data[start:]
            await anyio.lowlevel.checkpoint()

    def _take(self, neighbour: bytes, source: bytes, datagram: bytes) -> None:
        if source != neighbour:
            self._routes.put(source, neighbour)
        if len(self._arrived) < UNREAD_MAX:
            self._arrived.append((source, datagram))
            self._arrival.wake()


def _put(spout: WriteQueue, frames: bytes) -> None:
    if spout.backlog < BACKLOG_BYTES_MAX:
        spout.put(frames)
