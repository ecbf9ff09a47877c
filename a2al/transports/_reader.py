"""Waiting for a socket to be readable, and reading it, on either event loop."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Generic, TypeVar

import anyio
import anyio.lowlevel

T = TypeVar("T")


class SocketReader(Generic[T]):
    """Calls `read`, which must not block, whenever a task asks and the socket is readable."""

    def __init__(self, readable: socket.socket, read: Callable[[], list[T]]) -> None:
        self._socket = readable
        self._read = read

    async def receive(self) -> list[T]:
        await anyio.wait_readable(self._socket)
        return self._read()

    def close(self) -> None:
        pass


class _AsyncioReader(SocketReader[T]):
    """A reader that leaves its socket registered with asyncio's selector.

    anyio registers it anew for each wait, which on asyncio costs more than all else that a datagram does.
    """

    def __init__(
        self, readable: socket.socket, read: Callable[[], list[T]], loop: asyncio.AbstractEventLoop
    ) -> None:
        super().__init__(readable, read)
        self._loop = loop
        self._descriptor = readable.fileno()
        self._arrived: list[T] = []
        self._waiter: asyncio.Future[None] | None = None
        self._is_registered = False
        self._register()

    async def receive(self) -> list[T]:
        if not self._is_registered:
            self._register()
        if self._arrived:
            await anyio.lowlevel.checkpoint()
        else:
            self._waiter = self._loop.create_future()
            await self._waiter
        arrived, self._arrived = self._arrived, []
        return arrived

    def close(self) -> None:
        if self._is_registered:
            self._is_registered = False
            self._loop.remove_reader(self._descriptor)

    def _register(self) -> None:
        self._loop.add_reader(self._descriptor, self._handle_readable)
        self._is_registered = True

    def _handle_readable(self) -> None:
        if self._arrived:  # nobody is taking them, so the rest can wait in the system's buffer
            self.close()
            return
        self._arrived = self._read()
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


@contextmanager
def open_reader(readable: socket.socket, read: Callable[[], list[T]]) -> Iterator[SocketReader[T]]:
    """Give the quickest reader for the running event loop. Leave the block before closing the socket."""
    reader = SocketReader(readable, read)
    loop = anyio.lowlevel.current_token().native_token
    if isinstance(loop, asyncio.AbstractEventLoop):
        with suppress(NotImplementedError):  # Windows's usual loop has no selector
            reader = _AsyncioReader(readable, read, loop)
    with closing(reader):
        yield reader
