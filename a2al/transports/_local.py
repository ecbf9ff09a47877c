"""Unix sockets between the processes of one user, which the processes of a shared node talk over."""

import errno
import os
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Self

import anyio

from a2al._base.forks import not_inherited
from a2al.transports._reader import SocketReader, open_reader

PATH_BYTES_MAX = 100  # a socket's address holds 104 on macOS, and 108 on Linux
READ_BYTES = 128 * 1024
_CREDENTIALS = struct.Struct("iII")  # a process, a user and a group


class LocalSocket:
    """A connected Unix socket. Only `wait_writable` and its reader wait."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self._socket = not_inherited(connected)

    @classmethod
    def connect(cls, path: Path) -> Self:
        """Connect to a listener of this user's, or raise `OSError`."""
        local = cls(socket.socket(socket.AF_UNIX))
        try:
            with _short_name(path) as name:
                local._socket.connect(name)
            if not local.is_own_user:
                raise PermissionError(errno.EACCES, "Another user listens there", str(path))
        except OSError:
            local.close()
            raise
        return local

    @property
    def is_own_user(self) -> bool:
        """Whether the other end is this user's. Elsewhere than on Linux, the folder's mode sees to that."""
        if sys.platform == "linux":
            credentials = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            _, user, _ = _CREDENTIALS.unpack(credentials)
            return bool(user == os.geteuid())
        return True

    def reader(self) -> AbstractContextManager[SocketReader[bytes]]:
        """Give what reads the socket. An empty piece is its end."""
        return open_reader(self._socket, self._read)

    def send_nowait(self, data: bytes | bytearray) -> int:
        """Send what fits, and return how many bytes that was. If the other end has gone, all is dropped."""
        try:
            return self._socket.send(data, getattr(socket, "MSG_NOSIGNAL", 0))
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)

    async def wait_writable(self) -> None:
        await anyio.wait_writable(self._socket)

    def close(self) -> None:
        self._socket.close()

    def _read(self) -> list[bytes]:
        try:
            return [self._socket.recv(READ_BYTES)]
        except BlockingIOError:
            return []
        except OSError:
            return [b""]


class LocalListener:
    """A Unix socket that accepts this user's processes. It replaces any that was left at its path."""

    def __init__(self, path: Path) -> None:
        self._socket = not_inherited(socket.socket(socket.AF_UNIX))
        try:
            path.unlink(missing_ok=True)
            with _short_name(path) as name:
                self._socket.bind(name)
            self._socket.listen(socket.SOMAXCONN)
            self._socket.setblocking(False)
        except OSError:
            self._socket.close()
            raise

    async def accept(self) -> LocalSocket:
        while True:
            await anyio.wait_readable(self._socket)
            try:
                connected, _ = self._socket.accept()
            except OSError:  # the other end has gone already, or we have no descriptor to spare
                await anyio.sleep(0.05)
                continue
            local = LocalSocket(connected)
            if local.is_own_user:
                return local
            local.close()

    def close(self) -> None:
        self._socket.close()


@contextmanager
def _short_name(path: Path) -> Iterator[str]:
    """Give a name for the path that fits a socket's address, however deep its folder is."""
    if len(os.fsencode(path)) <= PATH_BYTES_MAX:
        yield str(path)
    elif sys.platform == "linux":
        folder = os.open(path.parent, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{path.name}"
        finally:
            os.close(folder)
    else:
        with tempfile.TemporaryDirectory(dir="/tmp") as private:
            os.symlink(path.parent, f"{private}/f")
            yield f"{private}/f/{path.name}"
