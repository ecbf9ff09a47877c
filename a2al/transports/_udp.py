"""The default transport: UDP, with many datagrams to a system call where Linux offers that (GSO and GRO)."""

import errno
import socket
import struct
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import groupby
from typing import Any, final

import anyio
from anyio.abc import ByteStream, Listener, SocketListener, TaskGroup

from a2al._base.forks import OwningProcess, not_inherited
from a2al.core import arguments
from a2al.core.addresses import Address, Scope, as_ip, parse_address, scope
from a2al.transports import _dns
from a2al.transports._interface import Transport
from a2al.transports._reader import SocketReader, open_reader

_POLL_S = 1.0  # between checks of the interfaces
_SLEPT_S = 5.0  # a sleep this much longer than was asked for means that the machine slept
_BUFFER_BYTES = 4 * 2**20  # asked for; the system may allow less
_READS_MAX = 64  # before other tasks get a turn
_READ_BYTES_MAX = 512 * 1024
# From linux/udp.h. With GSO the kernel splits one send into equal datagrams, and with GRO it joins them.
_UDP_SEGMENT = 103
_UDP_GRO = 104
_SEGMENTS_MAX = 64
_SEGMENTED_BYTES_MAX = 65_000
_NO_OFFLOAD = (errno.EIO, errno.EINVAL, errno.EMSGSIZE, errno.ENOPROTOOPT, errno.EOPNOTSUPP)


@final
class UDPTransport(Transport):
    """The default transport, which is one UDP socket.

    When it listens on every interface, that socket serves IPv4 and IPv6 together.

    Args:
        nameservers: DNS servers to use in place of the system's resolver, each as `ip:port`.
        offload: Whether to pass many datagrams in one system call, which only Linux offers. If false, they
            are sent and received one at a time.
        large_datagrams: Whether to send larger datagrams to a node on this machine, on Linux. If false,
            they keep to the internet's size.

    Raises:
        ValueError: One of `nameservers` is not an IP address and a port.
    """

    _socket: socket.socket
    _bound: Address
    _reader: SocketReader[tuple[list[bytes], Address]]

    def __init__(
        self, *, nameservers: Sequence[str] = (), offload: bool = True, large_datagrams: bool = True
    ) -> None:
        arguments.instance(nameservers, "nameservers", Iterable)
        arguments.flag(offload, "offload")
        arguments.flag(large_datagrams, "large_datagrams")
        servers = [nameservers] if isinstance(nameservers, str) else nameservers
        self._nameservers = [parse_address(server) for server in servers]
        if not all(as_ip(host) for host, _ in self._nameservers):
            raise ValueError("Each of the nameservers must be an IP address and a port.")
        self._offload = offload and sys.platform == "linux"
        self._large = large_datagrams and sys.platform == "linux"  # macOS refuses any over 9,216 bytes
        self._gso = False
        self._gro = False
        self._ipv6 = False
        self._ipv4 = True
        self._adapters: list[Any] = []
        self._hosts: set[str] = set()  # as they were at the last check
        self._process = OwningProcess()

    @asynccontextmanager
    async def open(self, address: Address) -> AsyncIterator[Address]:
        host, port = address
        if host:  # which may be a name, whose IPv4 address is preferred
            host = min(await self.resolve_host(host), key=lambda ip: ":" in ip, default=host)
        self._ipv6 = ":" in host or (not host and socket.has_dualstack_ipv6())
        self._ipv4 = host == "::" or ":" not in host
        self._process = OwningProcess()
        family = socket.AF_INET6 if self._ipv6 else socket.AF_INET
        with not_inherited(socket.socket(family, socket.SOCK_DGRAM)) as self._socket:
            if self._ipv6:
                self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, not self._ipv4)
            self._socket.bind((host, port))
            self._bound = self._socket.getsockname()[:2]
            self._socket.setblocking(False)
            self._tune()
            self._hosts = set(self._served_hosts())
            with open_reader(self._socket, self._read_runs) as self._reader:
                yield self._bound

    async def receive(self) -> list[tuple[list[bytes], Address]]:
        return await self._reader.receive()

    def send(self, datagrams: list[bytes], address: Address) -> None:
        if self._ipv6 and ":" not in address[0]:
            address = "::ffff:" + address[0], address[1]
        if not self._gso or len(datagrams) == 1:
            self._send_singly(datagrams, address)
            return
        for size, equals in groupby(datagrams, len):
            run = list(equals)
            step = min(_SEGMENTS_MAX, _SEGMENTED_BYTES_MAX // size)
            if step < 3:  # joining them would cost more than it saves
                self._send_singly(run, address)
                continue
            for start in range(0, len(run), step):
                self._send_segments(run[start : start + step], size, address)

    def local_hosts(self) -> list[str]:
        import ifaddr

        with suppress(OSError):  # the process is out of descriptors for now
            self._adapters = list(ifaddr.get_adapters())
        hosts = []
        for adapter in self._adapters:
            for ip in adapter.ips:
                host = as_ip(ip.ip if isinstance(ip.ip, str) else ip.ip[0])  # ifaddr gives IPv6 as a tuple
                if host and self._serves_family_of(host):
                    hosts.append(host)
        return hosts

    def carries_large(self, address: Address) -> bool:
        return self._large and (scope(address[0]) is Scope.MACHINE or address[0] in self._hosts)

    async def changed(self) -> None:
        while True:
            before = self._hosts
            wall = time.time()  # the monotonic clock may stop while the machine sleeps
            await anyio.sleep(_POLL_S)
            self._hosts = set(self._served_hosts())
            if self._hosts != before or time.time() - wall > _POLL_S + _SLEPT_S:
                return

    async def connect_tcp(self, address: Address) -> ByteStream:
        self._process.check()
        return not_inherited(await anyio.connect_tcp(*address))

    async def listen_tcp(self, address: Address) -> Listener[ByteStream]:
        is_dual_stack = self._ipv4 and self._ipv6
        listening = socket.create_server(address, family=self._socket.family, dualstack_ipv6=is_dual_stack)
        return _Listener(await SocketListener.from_socket(not_inherited(listening)))

    def another(self) -> Transport:
        self._process.check()
        return UDPTransport(offload=self._offload)

    async def keep_port_mapped(self, report: Callable[[Address | None], None]) -> None:
        from a2al.transports._portmap import keep_mapped  # only now, since it loads an HTTP client

        await keep_mapped(self._served_hosts(), self._bound[1], report)

    async def resolve_host(self, name: str) -> list[str]:
        return await _dns.resolve_host(name, self._nameservers)

    async def resolve_txt(self, name: str) -> list[str]:
        return await _dns.resolve_txt(name, self._nameservers)

    def _serves_family_of(self, host: str) -> bool:
        return self._ipv6 if ":" in host else self._ipv4

    def _served_hosts(self) -> list[str]:
        """List the IPs that the socket is bound to.

        Link-local ones are left out. They come and go with containers, and say nothing of where we are.
        """
        host = self._bound[0].partition("%")[0]
        hosts = self.local_hosts() if scope(host) is Scope.NOWHERE else [host]
        return [host for host in hosts if scope(host) is not Scope.LINK]

    def _tune(self) -> None:
        """Ask for large buffers and for offloading, as far as the system allows."""
        for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            with suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
        if self._offload:
            with suppress(OSError):  # an older kernel has only the first, or neither
                self._socket.setsockopt(socket.IPPROTO_UDP, _UDP_SEGMENT, 0)
                self._gso = True
                self._socket.setsockopt(socket.IPPROTO_UDP, _UDP_GRO, 1)
                self._gro = True

    def _read_runs(self) -> list[tuple[list[bytes], Address]]:
        runs: list[tuple[list[bytes], Address]] = []
        total = 0
        last_sender = None
        run: list[bytes] = []
        for _ in range(_READS_MAX):
            try:
                data, size, sender = self._read()
            except BlockingIOError:
                break
            except OSError:  # some systems report an earlier send's failure here
                continue
            if sender != last_sender:
                last_sender = sender
                host = sender[0].removeprefix("::ffff:").partition("%")[0]  # with no IPv6 mapping or zone
                run = []
                runs.append((run, (host, sender[1])))
            run += [data[start : start + size] for start in range(0, len(data), size or 1)]
            total += len(data)
            if total >= _READ_BYTES_MAX:
                break
        return runs

    def _read(self) -> tuple[bytes, int, Any]:
        """Read once. Return some datagrams joined, the size of each but the last, and their sender."""
        if not self._gro:
            data, sender = self._socket.recvfrom(65_535)
            return data, len(data), sender
        data, ancillary, _, sender = self._socket.recvmsg(65_535, 32)
        if not ancillary:
            return data, len(data), sender
        _, _, segment_size = ancillary[0]
        return data, int.from_bytes(segment_size, sys.byteorder), sender

    def _send_singly(self, datagrams: list[bytes], address: Address) -> None:
        for datagram in datagrams:
            try:  # noqa: SIM105, because `suppress` is slow for every datagram
                self._socket.sendto(datagram, address)
            except OSError:
                pass

    def _send_segments(self, datagrams: list[bytes], size: int, address: Address) -> None:
        segment_size = [(socket.IPPROTO_UDP, _UDP_SEGMENT, struct.pack("H", size))]
        try:
            self._socket.sendmsg([b"".join(datagrams)], segment_size, 0, address)
        except OSError as error:
            if error.errno in _NO_OFFLOAD:  # on this route, which says nothing about the others
                self._send_singly(datagrams, address)


class _Listener(Listener[ByteStream]):
    """A TCP listener whose connections a forked child does not inherit."""

    def __init__(self, inner: SocketListener) -> None:
        self._inner = inner

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return self._inner.extra_attributes

    async def serve(self, handler: Callable[[ByteStream], Any], task_group: TaskGroup | None = None) -> None:
        await self._inner.serve(lambda stream: handler(not_inherited(stream)), task_group)

    async def aclose(self) -> None:
        await self._inner.aclose()
