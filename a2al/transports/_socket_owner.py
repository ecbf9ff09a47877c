"""Finding out whether the program at the other end of a loopback TCP connection is this user's.

Linux names a socket's owner in one query of some microseconds. Elsewhere psutil searches the sockets of all
processes, which takes milliseconds, and so runs in a thread.
"""

import os
import socket
import struct
import sys
from contextlib import suppress
from typing import NamedTuple, Protocol, Self

import anyio
from anyio.lowlevel import RunVar

from a2al.core.addresses import Address, as_ip

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_IS_REQUEST = 1
_ALL_STATES = 0xFFFFFFFF
_NO_COOKIE = b"\xff" * 8
_HEADER = struct.Struct("=IHH8x")  # length, type, flags
_QUERY = struct.Struct("=BB2xI")  # family, protocol, states; a socket's id follows
_SOCKET_ID = struct.Struct("!HH16s16s4x8s")  # its port, its peer's port, the two IPs, a cookie
_ANSWER = struct.Struct("=xB62xII")  # state, user id, inode
_CONNECTED_STATES = {1, 4, 5}  # ESTABLISHED, FIN_WAIT1 and FIN_WAIT2

_one_search = RunVar[anyio.CapacityLimiter]("a2al_socket_search")


class Connected(Protocol):
    """A socket that was accepted, or asyncio's wrapper of one."""

    def getsockname(self) -> tuple[str, int]: ...

    def getpeername(self) -> tuple[str, int]: ...


class _Ends(NamedTuple):
    """The two addresses of a connection, with their IPs in canonical text."""

    client: Address
    server: Address

    @classmethod
    def of(cls, client: tuple[str, int], server: tuple[str, int]) -> Self:
        return cls((as_ip(client[0]) or "", client[1]), (as_ip(server[0]) or "", server[1]))


async def is_own_user(accepted: Connected) -> bool:
    """Say whether an accepted connection was made by a program of this user's.

    It is false also where the owner cannot be told, as of a program that has already closed its socket.
    """
    try:
        ends = _Ends.of(accepted.getpeername(), accepted.getsockname())
        is_own = _ask_linux(ends)
        if is_own is None:
            is_own = await anyio.to_thread.run_sync(_search_processes, ends, limiter=_search_limiter())
        accepted.getpeername()  # which fails after a reset, when another socket may have taken the addresses
    except OSError:
        return False
    return is_own


def _ask_linux(ends: _Ends) -> bool | None:
    """Ask the kernel whether the client's socket is this user's. Return None if it cannot say.

    The kernel answers within `send`, so nothing waits.
    """
    if sys.platform != "linux":
        return None
    client_ip, client_port = ends.client
    server_ip, server_port = ends.server
    family = socket.AF_INET6 if ":" in client_ip else socket.AF_INET
    packed_client_ip = socket.inet_pton(family, client_ip)
    packed_server_ip = socket.inet_pton(family, server_ip)
    query = _QUERY.pack(family, socket.IPPROTO_TCP, _ALL_STATES)
    query += _SOCKET_ID.pack(client_port, server_port, packed_client_ip, packed_server_ip, _NO_COOKIE)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _IS_REQUEST) + query)
            answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    except OSError:
        return None
    _, answer_type, _ = _HEADER.unpack_from(answer)
    if answer_type != _SOCK_DIAG_BY_FAMILY:  # no such socket, or no module to find it
        return None
    state, user, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    is_ownerless = user == 0 and inode == 0  # a socket that its program has closed may read as root's
    return state in _CONNECTED_STATES and not is_ownerless and user == os.geteuid()


def _search_limiter() -> anyio.CapacityLimiter:
    """One search at a time, so that a flood of connections cannot take all the loop's threads."""
    try:
        return _one_search.get()
    except LookupError:
        _one_search.set(anyio.CapacityLimiter(1))
        return _one_search.get()


def _search_processes(ends: _Ends) -> bool:
    """Look for the client's socket among those of this user's processes. It blocks."""
    import psutil

    def is_sought(client: tuple[str, int] | tuple[()], server: tuple[str, int] | tuple[()]) -> bool:
        return bool(client and server and _Ends.of(client, server) == ends)

    processes = psutil.process_iter()
    with suppress(psutil.AccessDenied):  # macOS shows the whole table to root alone
        table = psutil.net_connections("tcp")
        owners = {one.pid for one in table if is_sought(one.laddr, one.raddr)}
        processes = (process for process in psutil.process_iter() if process.pid in owners)
    user = psutil.Process().username()
    for process in processes:
        with suppress(psutil.Error):  # it has ended, or is not ours to look into
            if process.username() != user:
                continue
            if any(is_sought(one.laddr, one.raddr) for one in process.net_connections("tcp")):
                return True
    return False
