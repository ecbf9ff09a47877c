"""A transport over byte streams: TCP, a Unix socket, a subprocess's pipes, or any other that anyio has.

Each end first sends `HELLO` and its 16-byte address. Then each frame is a size in two bytes, the addresses
of its source and its destination, and a datagram of that size.
"""

import logging
import os
import secrets
import struct
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import final

import anyio
import anyio.lowlevel
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from a2al._base.concurrency import Notifier, WakeTimer, open_tasks
from a2al._base.forks import OwningProcess, not_inherited
from a2al.core import arguments
from a2al.core.addresses import Address, pack_host, unpack_host
from a2al.core.bounded import LruCache
from a2al.transports._interface import Transport
from a2al.transports._write_queue import BROKEN, WriteQueue

HELLO = b"a2al-datagrams-1"
PORT = 1  # of every made-up address
HELLO_TIMEOUT_S = 30.0
STREAMS_MAX = 1024
DATAGRAM_BYTES_MAX = 2048
BACKLOG_BYTES_MAX = 2**20  # for one stream
UNREAD_MAX = 4096  # datagrams
ROUTES_MAX = 4096
CLOSE_TIMEOUT_S = 0.5
_HEADER = struct.Struct(">H16s16s")

logger = logging.getLogger("a2al.connections")


@final
class StreamTransport(Transport):
    """A transport that joins a node to the nodes at the other ends of byte streams.

    The nodes find each other with no `bootstrap`, and their addresses are made up, so `listen` is ignored.
    A node passes datagrams on between its own streams, so two that share a neighbour reach each other too.
    The streams are closed with the node.

    Args:
        *streams: The streams to use from the start. Later ones are added with `carry`.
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
        # For each node that is not a neighbour, the neighbour that its datagrams came through.
        self._routes: LruCache[bytes, bytes] = LruCache(ROUTES_MAX)
        self._stream_scopes: set[anyio.CancelScope] = set()
        self._awaiting_hello = 0  # a count of streams
        self._arrived: list[tuple[bytes, bytes]] = []  # sources and their datagrams
        self._new_neighbours: dict[bytes, None] = {}
        self._arrival = WakeTimer()
        self._changed = Notifier()
        self._is_open = False
        self._was_opened = False
        self._process = OwningProcess()

    @asynccontextmanager
    async def open(self, address: Address) -> AsyncIterator[Address]:
        if self._is_open:
            raise OSError("this StreamTransport is in use by another node")
        async with open_tasks() as tasks:
            given, self._given = self._given, []
            self._is_open = True
            self._was_opened = True
            self._process = OwningProcess()
            self._changed.notify()
            try:
                self._awaiting_hello += len(given)
                for stream in given:
                    tasks.start(self._run_stream, stream)
                yield unpack_host(self._host), PORT
            finally:
                self._is_open = False
                await self._close_streams()

    async def carry(self, stream: ByteStream) -> None:
        """Use a stream until it ends or the node closes, and then close it. It suits `Listener.serve`.

        A stream that breaks, or whose other end is no `StreamTransport`, raises nothing. Before the
        node has opened, it waits for that.

        Args:
            stream: A stream to another node's `StreamTransport`.
        """
        arguments.instance(stream, "stream", ByteStream)
        try:
            while not self._was_opened:
                await self._changed.wait()
            if self._is_open:
                self._awaiting_hello += 1
                await self._run_stream(stream)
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
        host, port = address
        destination = pack_host(host)
        if len(destination) != 16 or port != PORT or self._process.is_another:
            return
        frames = b"".join(_HEADER.pack(len(data), self._host, destination) + data for data in datagrams)
        link = self._links.get(destination) or self._links.get(self._routes.get(destination) or b"")
        if link:
            _put(link, frames)
        else:  # any neighbour may have a stream to it
            for queue in self._links.values():
                _put(queue, frames)

    async def neighbours(self, *, wait: bool) -> list[Address]:
        while not self._new_neighbours and (wait or self._awaiting_hello):
            await self._changed.wait()
        hosts, self._new_neighbours = self._new_neighbours, {}
        return [(unpack_host(host), PORT) for host in hosts]

    async def _close_streams(self) -> None:
        """Let the node's last datagrams leave, so that its peers need not find out by silence."""
        for queue in self._links.values():
            queue.finish()
        with anyio.move_on_after(CLOSE_TIMEOUT_S, shield=True):
            while self._links:
                await self._changed.wait()
        for scope in self._stream_scopes:
            scope.cancel()

    async def _run_stream(self, stream: ByteStream) -> None:
        """Use a stream until it ends. The caller has counted it in `_awaiting_hello`."""
        reader = BufferedByteReceiveStream(not_inherited(stream))
        scope = anyio.CancelScope()
        self._stream_scopes.add(scope)
        try:
            with scope, suppress(*BROKEN, anyio.IncompleteRead):
                if neighbour := await self._exchange_hellos(stream, reader):
                    await self._run_link(neighbour, reader, WriteQueue(stream))
        finally:
            self._stream_scopes.remove(scope)
            await anyio.aclose_forcefully(stream)

    async def _exchange_hellos(self, stream: ByteStream, reader: BufferedByteReceiveStream) -> bytes | None:
        """Return the address of the node at the other end, or None if the stream is not to be used."""
        try:
            if len(self._stream_scopes) > STREAMS_MAX:
                return None
            with anyio.fail_after(HELLO_TIMEOUT_S):
                await stream.send(HELLO + self._host)
                hello = await reader.receive_exactly(len(HELLO))
                if hello == HELLO:
                    return await reader.receive_exactly(16)
            logger.info("A stream began with %r, so its other end is no StreamTransport", hello)
            return None
        finally:
            self._awaiting_hello -= 1
            self._changed.notify()

    async def _run_link(self, neighbour: bytes, reader: BufferedByteReceiveStream, queue: WriteQueue) -> None:
        """Read and write a neighbour's stream, in place of any earlier one, until either direction ends."""
        reading = anyio.CancelScope()

        async def write() -> None:
            await queue.run()
            reading.cancel()

        if earlier := self._links.get(neighbour):
            earlier.finish()
        self._links[neighbour] = queue
        self._new_neighbours[neighbour] = None
        self._changed.notify()
        try:
            async with open_tasks() as tasks:
                tasks.start(write)
                with reading:
                    await self._read(neighbour, reader)
        finally:
            if self._links.get(neighbour) is queue:
                del self._links[neighbour]
                self._new_neighbours.pop(neighbour, None)
            self._changed.notify()

    async def _read(self, neighbour: bytes, reader: BufferedByteReceiveStream) -> None:
        """Deliver the frames that are for us, and pass on those that are for another neighbour."""
        data = b""
        while True:
            data += await reader.receive()
            start = 0
            while len(data) >= (body := start + _HEADER.size):
                size, source, destination = _HEADER.unpack_from(data, start)
                if size > DATAGRAM_BYTES_MAX:
                    return
                end = body + size
                if len(data) < end:
                    break
                if destination == self._host:
                    self._deliver(neighbour, source, data[body:end])
                elif source == neighbour and destination in self._links:  # one hop, so no loops
                    _put(self._links[destination], data[start:end])
                start = end
            data = data[start:]
            await anyio.lowlevel.checkpoint()

    def _deliver(self, neighbour: bytes, source: bytes, datagram: bytes) -> None:
        if source != neighbour:
            self._routes.put(source, neighbour)
        if len(self._arrived) < UNREAD_MAX:
            self._arrived.append((source, datagram))
            self._arrival.wake()


def _put(queue: WriteQueue, frames: bytes) -> None:
    """Queue frames, or drop them if the stream is far behind, as a full network would."""
    if queue.backlog < BACKLOG_BYTES_MAX:
        queue.put(frames)


def take_stdio() -> ByteStream:
    """Take this process's standard input and output as one byte stream, for a `StreamTransport`.

    It is for a child process whose parent holds its pipes, on POSIX. After this, what the process prints goes
    to standard error, and its standard input is empty, so nothing else can disturb the stream.
    """
    sys.stdout.flush()
    stream = _Pipes(os.dup(0), os.dup(1))
    os.dup2(2, 1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return stream


class _Pipes(ByteStream):
    """Two file descriptors as one byte stream."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming = open(incoming, "rb", buffering=0)  # noqa: SIM115
        self._outgoing = open(outgoing, "wb", buffering=0)  # noqa: SIM115
        for descriptor in (incoming, outgoing):
            os.set_blocking(descriptor, False)

    async def receive(self, max_bytes: int = 65_536) -> bytes:
        data = None
        while data is None:
            await anyio.wait_readable(self._incoming)
            data = self._incoming.read(max_bytes)
        if not data:
            raise anyio.EndOfStream
        return data

    async def send(self, item: bytes) -> None:
        while item:
            await anyio.wait_writable(self._outgoing)
            written = self._outgoing.write(item) or 0  # None if the pipe is full after all
            item = item[written:]

    async def send_eof(self) -> None:
        self._outgoing.close()

    async def aclose(self) -> None:
        for pipe in (self._incoming, self._outgoing):
            with suppress(ValueError):  # it is closed already
                anyio.notify_closing(pipe)
            pipe.close()
        await anyio.lowlevel.checkpoint()
