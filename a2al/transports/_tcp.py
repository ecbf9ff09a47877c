"""TCP to programs beside the node, for tunnels and TCP services.

These are bare sockets because a cut stream must reach the program as a reset, and anyio's streams always
close with a FIN, which would make a cut transfer look whole.
"""

import errno
import logging
import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

import anyio

from a2al._base.forks import not_inherited
from a2al.core.bounded import RateLimiter
from a2al.transports._dns import resolve_host
from a2al.transports._socket_owner import is_own_user

ABANDONED_TIMEOUT_S = 300.0
ACCEPT_AGAIN_S = 0.1
_READ_BYTES = 256 * 1024

logger = logging.getLogger("a2al.calling")


class TcpSocket:
    """A TCP connection that can be closed with a reset. Its methods raise `OSError`."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = not_inherited(connected)
        connected.setblocking(False)
        with suppress(OSError):  # it may have been reset already
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def port(self) -> int:
        return int(self._socket.getsockname()[1])

    def close(self, *, reset: bool) -> None:
        """Close it. With `reset`, the program gets an error, and not the end of the stream."""
        if reset:
            with suppress(OSError):  # lingering for no time is how to ask for a reset
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.close()

    @classmethod
    async def connect(cls, host: str, port: int) -> Self:
        """Try each IP of the host in turn, and raise the last one's error if all fail."""
        *others, last = await resolve_host(host) or [host]
        for ip in others:
            with suppress(OSError):
                return await cls._connect_to(ip, port)
        return await cls._connect_to(last, port)

    @classmethod
    async def _connect_to(cls, ip: str, port: int) -> Self:
        with not_inherited(socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)) as attempt:
            attempt.setblocking(False)
            code = attempt.connect_ex((ip, port))
            if code in (errno.EINPROGRESS, errno.EWOULDBLOCK):
                await anyio.wait_writable(attempt)
                code = attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
            return cls(socket.socket(fileno=attempt.detach()))

    async def receive(self) -> bytes:
        """Wait for some bytes. At the end of the stream, return none."""
        while True:
            await anyio.wait_readable(self._socket)
            with suppress(BlockingIOError):
                return self._socket.recv(_READ_BYTES)

    async def send(self, data: bytes, *, abandoned: Callable[[], bool]) -> None:
        """Send it all, however slow the program is, unless it takes nothing for long and is `abandoned`."""
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:
                with anyio.move_on_after(ABANDONED_TIMEOUT_S) as waiting:
                    await anyio.wait_writable(self._socket)
                if waiting.cancelled_caught and abandoned():
                    raise TimeoutError("the program has stopped reading") from None

    def send_eof(self) -> None:
        with suppress(OSError):  # a program that has gone has had all that it wanted
            self._socket.shutdown(socket.SHUT_WR)


class TcpListener:
    """A tunnel's listening socket. It takes connections from this user's programs, and resets others."""

    def __init__(self, listening: socket.socket) -> None:
        self._socket = not_inherited(listening)
        self.port: int = listening.getsockname()[1]
        self._warning_limiter = RateLimiter(per_s=1 / 60, burst=10)

    async def accept(self) -> TcpSocket:
        while True:
            tcp = await self._accept_any()
            is_own = False
            try:
                is_own = await is_own_user(tcp._socket)
            finally:
                if not is_own:
                    tcp.close(reset=True)
            if is_own:
                return tcp
            logger.log(
                logging.WARNING
                if self._warning_limiter.try_acquire(None, anyio.current_time())
                else logging.DEBUG,
                "A connection to the tunnel's port %d was refused: it is another user's, or its program "
                "closed it before its user could be told.",
                self.port,
            )

    async def _accept_any(self) -> TcpSocket:
        while True:
            await anyio.wait_readable(self._socket)
            try:
                return TcpSocket(self._socket.accept()[0])
            except (BlockingIOError, ConnectionAbortedError):
                pass
            except OSError:  # out of descriptors, until some connection ends
                await anyio.sleep(ACCEPT_AGAIN_S)


@contextmanager
def listen_on_loopback(port: int) -> Iterator[TcpListener]:
    """Listen at 127.0.0.1 for the length of the block. Port 0 takes any that is free."""
    with socket.create_server(("127.0.0.1", port)) as listening:
        listening.setblocking(False)
        yield TcpListener(listening)
