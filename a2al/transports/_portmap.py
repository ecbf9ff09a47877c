"""Port mapping: asking the router to forward the node's UDP port, by NAT-PMP or else by UPnP.

`keep_mapped` finds a router, renews the lease, and gives the port back. `PmpRouter` and `UpnpRouter` speak
the two protocols, behind the same three methods.
"""

import logging
import re
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from html import escape, unescape
from pathlib import Path
from typing import NamedTuple, Self, TypeVar
from urllib.parse import urljoin

import anyio

from a2al._base.forks import OwningProcess, not_inherited
from a2al.core.addresses import Address, Scope, as_ip, format_address, may_follow, scope
from a2al.core.backoff import Backoff
from a2al.transports._http import request

T = TypeVar("T")

LIFETIME_S = 3600
RENEWAL_MIN_S = 30.0
RENEWAL_MAX_S = 300.0  # a router that restarts forgets its mappings
MAPPING_RETRY = Backoff(first_s=15.0, max_s=900.0)
INTERFACES_MAX = 4
UNMAP_TIMEOUT_S = 1.0

PMP_PORT = 5351
PMP_TIMEOUTS_S = [0.25, 0.5]
_PMP_ADDRESS = 0
_PMP_MAP_UDP = 1
_PMP_ANSWER = 128  # added to the operation of the request

SSDP_TIMEOUTS_S = [0.5, 1.0, 1.5]
PORTS_TRIED = 10
ANSWER_BYTES_MAX = 65_536
_SSDP_ADDRESS = "239.255.255.250", 1900
_SSDP_SEARCH = (
    b'M-SEARCH * HTTP/1.1\r\nHOST: 239.255.255.250:1900\r\nMAN: "ssdp:discover"\r\nMX: 1\r\n'
    b"ST: urn:schemas-upnp-org:device:InternetGatewayDevice:1\r\n\r\n"
)
_UPNP_SERVICE = re.compile(r"urn:schemas-upnp-org:service:WAN(IP|PPP)Connection:[12]")
_UPNP_PORT_TAKEN = "718"
_UPNP_ONLY_PERMANENT = "725"

logger = logging.getLogger("a2al.nat")


class _Lease(NamedTuple):
    """A mapping that a router has granted: its outside address, and how long it lasts."""

    outside: Address
    lifetime_s: float


async def keep_mapped(hosts: Sequence[str], port: int, report: Callable[[Address | None], None]) -> None:
    """Keep a port mapped until cancelled, and `report` each outside address, or None when it is lost.

    It returns at once if none of `hosts`, which are our IPs, is a private IPv4 one.
    """
    inside = [(host, port) for host in hosts if ":" not in host and scope(host) is Scope.PRIVATE]
    failed_rounds = 0
    while inside:
        began_at = anyio.current_time()
        for kind in (PmpRouter, UpnpRouter):
            for local in inside[:INTERFACES_MAX]:
                try:
                    await _keep_renewing(await kind.find(local), port, report)
                except OSError as error:
                    logger.info("%s has no mapping by %s: %s", format_address(local), kind.NAME, error)
        if anyio.current_time() - began_at > RENEWAL_MAX_S:  # so one was held
            failed_rounds = 0
        await anyio.sleep(MAPPING_RETRY.delay_s(failed_rounds))
        failed_rounds += 1


async def _keep_renewing(
    router: "PmpRouter | UpnpRouter", port: int, report: Callable[[Address | None], None]
) -> None:
    """Hold a mapping on one router until that fails with `OSError`, and then give the port back."""
    process = OwningProcess()
    outside, lifetime_s = await router.map(port, LIFETIME_S)
    try:
        while may_follow(outside, Scope.PUBLIC):
            report(outside)
            await anyio.sleep(min(max(lifetime_s / 2, RENEWAL_MIN_S), RENEWAL_MAX_S))
            outside, lifetime_s = await router.map(outside[1], LIFETIME_S)
        raise OSError(f"the router's own address, {outside[0]}, is behind another NAT")
    finally:
        report(None)
        if not process.is_another:  # in a forked child, the parent still needs the port
            with anyio.move_on_after(UNMAP_TIMEOUT_S, shield=True), suppress(OSError):
                await router.unmap(outside[1])


async def ask(
    local: str,
    to: Address,
    question: bytes,
    read: Callable[[bytes, Address], T | None],
    timeouts_s: list[float],
) -> T:
    """Ask a router a question by UDP, from the interface with the IP `local`, once for each timeout.

    Return the first answer that `read` makes sense of, or raise `OSError`.
    """
    with not_inherited(socket.socket(type=socket.SOCK_DGRAM)) as udp:
        udp.bind((local, 0))
        udp.setblocking(False)
        udp.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(local))
        for timeout_s in timeouts_s:
            udp.sendto(question, to)
            with anyio.move_on_after(timeout_s):
                while True:
                    await anyio.wait_readable(udp)
                    data, source = udp.recvfrom(2048)
                    answer = read(data, source)
                    if answer is not None:
                        return answer
    raise OSError("no router answered")


class PmpRouter:
    """A router that speaks NAT-PMP (RFC 6886), and the inside address that it should forward to."""

    NAME = "NAT-PMP"

    def __init__(self, local: Address, gateway: str) -> None:
        self._local = local
        self._gateway = gateway, PMP_PORT

    @classmethod
    async def find(cls, local: Address) -> Self:
        """Return the gateway of this address's network if it answers, or raise `OSError`."""
        router = cls(local, _gateway(local[0]))
        await router._ask(_PMP_ADDRESS, b"", 4)
        return router

    async def map(self, wanted_port: int, lifetime_s: int) -> _Lease:
        """Make or renew a mapping. The router may grant another port or lifetime."""
        host = socket.inet_ntoa(await self._ask(_PMP_ADDRESS, b"", 4))
        content = struct.pack(">2xHHI", self._local[1], wanted_port, lifetime_s)
        _, port, granted_s = struct.unpack(">HHI", await self._ask(_PMP_MAP_UDP, content, 8))
        return _Lease((host, port), granted_s)

    async def unmap(self, port: int) -> None:
        """Remove the mapping. NAT-PMP knows it by the inside port, so the outside `port` is not sent."""
        await self._ask(_PMP_MAP_UDP, struct.pack(">2xHHI", self._local[1], 0, 0), 8)

    async def _ask(self, operation: int, content: bytes, answer_bytes: int) -> bytes:
        """Send a request, and return what follows the 8-byte header of its answer."""

        def read(data: bytes, source: Address) -> bytes | None:
            is_answer = source == self._gateway and data[:2] == bytes([0, _PMP_ANSWER + operation])
            return data if is_answer else None

        question = bytes([0, operation]) + content
        answer = await ask(self._local[0], self._gateway, question, read, PMP_TIMEOUTS_S)
        result = int.from_bytes(answer[2:4])
        if result or len(answer) != 8 + answer_bytes:
            raise OSError(f"the router refused, with result {result}")
        return answer[8:]


def _gateway(local: str) -> str:
    """Find the private gateway that shares the longest prefix with our IP, in Linux's routing table.

    Other systems show their table to no plain call, so there it is guessed.
    """
    if sys.platform != "linux":
        return f"{local.rpartition('.')[0]}.1"
    gateways = []
    for line in Path("/proc/thread-self/net/route").read_text().splitlines()[1:]:
        _, _, gateway_hex, *_ = line.split()
        gateway = socket.inet_ntoa(int(gateway_hex, 16).to_bytes(4, sys.byteorder))
        if scope(gateway) is Scope.PRIVATE:
            gateways.append(gateway)
    if not gateways:
        raise OSError("there is no private gateway")
    ours = int.from_bytes(socket.inet_aton(local))
    return min(gateways, key=lambda host: int.from_bytes(socket.inet_aton(host)) ^ ours)


class _UpnpError(OSError):
    """A router's refusal of a UPnP action, with its error code."""

    def __init__(self, code: str) -> None:
        super().__init__(f"the router refused, with error {code!r:.20}")
        self.code = code


class UpnpRouter:
    """A UPnP Internet Gateway Device, of version 1 or 2, and the inside address that it should forward to.

    It is spoken to only at the private address that answered our search, whatever its documents name. Or any
    device on the LAN could point our requests anywhere.
    """

    NAME = "UPnP"

    def __init__(self, local: Address, service: str, url: str) -> None:
        self._local = local
        self._service = service
        self._url = url

    @classmethod
    async def find(cls, local: Address) -> Self:
        """Search the LAN for a router with a working connection to the outside, or raise `OSError`."""
        location, host = await ask(local[0], _SSDP_ADDRESS, _SSDP_SEARCH, _read_location, SSDP_TIMEOUTS_S)
        _, description = await request("GET", location, {}, b"", ANSWER_BYTES_MAX)
        for text in description.decode(errors="replace").split("<service>")[1:]:
            service = _element(text, "serviceType")
            if not _UPNP_SERVICE.fullmatch(service):
                continue
            with suppress(ValueError, _UpnpError):  # a router may list connections that are not in use
                url = urljoin(location, _element(text, "controlURL"))
                router = cls(local, service, url)
                if _is_at(url, host) and await router._outside_host():
                    return router
        raise OSError("the router offers no connection to map a port on")

    async def map(self, wanted_port: int, lifetime_s: int) -> _Lease:
        """Make or renew a mapping. If another host has the port, the next few are tried."""
        host = await self._outside_host()
        if not host:
            raise OSError("the router has no outside address")
        port = wanted_port
        lease_s = lifetime_s
        for _ in range(PORTS_TRIED):
            try:
                await self._call(
                    "AddPortMapping",
                    **_mapping_key(port),
                    NewInternalPort=self._local[1],
                    NewInternalClient=self._local[0],
                    NewEnabled=1,
                    NewPortMappingDescription="a2al",
                    NewLeaseDuration=lease_s,
                )
                return _Lease((host, port), lifetime_s)
            except _UpnpError as error:
                if error.code == _UPNP_PORT_TAKEN:
                    port = port + 1 if port < 65535 else 1024
                elif error.code == _UPNP_ONLY_PERMANENT and lease_s:
                    lease_s = 0
                else:
                    raise
        raise OSError(f"other hosts have the {PORTS_TRIED} ports from {wanted_port}")

    async def unmap(self, port: int) -> None:
        await self._call("DeletePortMapping", **_mapping_key(port))

    async def _outside_host(self) -> str | None:
        host = as_ip(_element(await self._call("GetExternalIPAddress"), "NewExternalIPAddress"))
        return host if host and ":" not in host and scope(host) is not Scope.NOWHERE else None

    async def _call(self, action: str, **arguments: object) -> str:
        """Invoke a SOAP action, and return the text of the answer."""
        content = "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in arguments.items())
        envelope = (
            '<?xml version="1.0"?><s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/" '
            's:encodingStyle="http://schemas.xmlsoap.org/soap/encoding/"><s:Body>'
            f'<u:{action} xmlns:u="{self._service}">{content}</u:{action}></s:Body></s:Envelope>'
        )
        headers = {"Content-Type": 'text/xml; charset="utf-8"', "SOAPAction": f'"{self._service}#{action}"'}
        status, body = await request("POST", self._url, headers, envelope.encode(), ANSWER_BYTES_MAX)
        if status != 200:
            raise _UpnpError(_element(body.decode(errors="replace"), "errorCode") or f"HTTP {status}")
        return body.decode(errors="replace")


def _mapping_key(port: int) -> dict[str, object]:
    """The arguments by which UPnP identifies a mapping."""
    return {"NewRemoteHost": "", "NewExternalPort": port, "NewProtocol": "UDP"}


def _read_location(answer: bytes, source: Address) -> tuple[str, str] | None:
    """Read the URL of a gateway's description from its answer to a search, and return that and its IP."""
    found = re.search(r"^location: *(\S+)", answer.decode(errors="replace"), re.IGNORECASE | re.MULTILINE)
    is_gateway = b"InternetGatewayDevice" in answer and scope(source[0]) is Scope.PRIVATE
    if found and is_gateway and _is_at(found[1], source[0]):
        return found[1], source[0]
    return None


def _is_at(url: str, host: str) -> bool:
    return bool(re.match(rf"http://{re.escape(host)}(:[0-9]{{1,5}})?/", url))


def _element(text: str, name: str) -> str:
    """Find the text of an XML element. No parser is used, since routers' XML is often not well formed."""
    found = re.search(rf"<(?:\w{{1,20}}:)?{name}(?: [^<>]{{0,200}})?>([^<]{{0,500}})<", text)
    return unescape(found[1]).strip() if found else ""
