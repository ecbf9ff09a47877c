"""UPnP's Internet Gateway Device, versions 1 and 2."""

import re
from html import escape, unescape
from typing import Self
from urllib.parse import urljoin

from a2al.core.addresses import Address, Scope, as_ip, scope
from a2al.transports._http import request
from a2al.transports._portmap.request import ask

WAITS_S = [0.5, 1.0, 1.5]
PORTS_TRIED = 10
ANSWER_BYTES_MAX = 65_536
_SSDP = "239.255.255.250", 1900
_SEARCH = (
    b'M-SEARCH * HTTP/1.1\r\nHOST: 239.255.255.250:1900\r\nMAN: "ssdp:discover"\r\nMX: 1\r\n'
    b"ST: urn:schemas-upnp-org:device:InternetGatewayDevice:1\r\n\r\n"
)
_SERVICE = re.compile(r"urn:schemas-upnp-org:service:WAN(IP|PPP)Connection:[12]")
_CONFLICT, _ONLY_PERMANENT = "718", "725"


class _Fault(OSError):
    def __init__(self, code: str) -> None:
        super().__init__(f"the router refused, with error {code!r:.20}")
        self.code = code


class UpnpRouter:
    """It is spoken to only at the private address that answered, whatever its documents name."""

    NAME = "UPnP"

    def __init__(self, local: Address, service: str, url: str) -> None:
        self._local = local
        self._service = service
        self._url = url

    @classmethod
    async def find(cls, local: Address) -> Self:
        location, host = await ask(local[0], _SSDP, _SEARCH, _read_location, WAITS_S)
        description = (await request("GET", location, {}, b"", ANSWER_BYTES_MAX))[1]
        for text in description.decode(errors="replace").split("<service>")[1:]:
            if _SERVICE.fullmatch(service := _element(text, "serviceType")):
                try:
                    url = urljoin(location, _element(text, "controlURL"))
                    if _is_at(url, host) and await (router := cls(local, service, url))._outside_host():
                        return router
                except (ValueError, _Fault):  # a router may list lines that are not in use
                    continue
        raise OSError("the router offers no connection to map a port on")

    async def map(self, wanted_port: int, lifetime_s: int) -> tuple[Address, float]:
        if not (host := await self._outside_host()):
            raise OSError("the router has no outside address")
        port, lease_s = wanted_port, lifetime_s
        for _ in range(PORTS_TRIED):
            try:
                await self._call(
                    "AddPortMapping",
                    **_key(port),
                    NewInternalPort=self._local[1],
                    NewInternalClient=self._local[0],
                    NewEnabled=1,
                    NewPortMappingDescription="a2al",
                    NewLeaseDuration=lease_s,
                )
                return (host, port), lifetime_s
            except _Fault as fault:
                if fault.code == _CONFLICT:
                    port = port + 1 if port < 65535 else 1024
                elif fault.code == _ONLY_PERMANENT and lease_s:
                    lease_s = 0
                else:
                    raise
        raise OSError(f"other hosts have the {PORTS_TRIED} ports from {wanted_port}")

    async def unmap(self, port: int) -> None:
        await self._call("DeletePortMapping", **_key(port))

    async def _outside_host(self) -> str | None:
        host = as_ip(_element(await self._call("GetExternalIPAddress"), "NewExternalIPAddress"))
        return host if host and ":" not in host and scope(host) is not Scope.NOWHERE else None

    async def _call(self, action: str, **arguments: object) -> str:
        content = "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in arguments.items())
        envelope = (
            '<?xml version="1.0"?><s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/" '
            's:encodingStyle="http://schemas.xmlsoap.org/soap/encoding/"><s:Body>'
            f'<u:{action} xmlns:u="{self._service}">{content}</u:{action}></s:Body></s:Envelope>'
        )
        headers = {"Content-Type": 'text/xml; charset="utf-8"', "SOAPAction": f'"{self._service}#{action}"'}
        status, body = await request("POST", self._url, headers, envelope.encode(), ANSWER_BYTES_MAX)
        if status != 200:
            raise _Fault(_element(body.decode(errors="replace"), "errorCode") or f"HTTP {status}")
        return body.decode(errors="replace")


def _key(port: int) -> dict[str, object]:
    return {"NewRemoteHost": "", "NewExternalPort": port, "NewProtocol": "UDP"}


def _read_location(answer: bytes, source: Address) -> tuple[str, str] | None:
    found = re.search(r"^location: *(\S+)", answer.decode(errors="replace"), re.IGNORECASE | re.MULTILINE)
    is_gateway = b"InternetGatewayDevice" in answer and scope(source[0]) is Scope.PRIVATE
    return (found[1], source[0]) if found and is_gateway and _is_at(found[1], source[0]) else None


def _is_at(url: str, host: str) -> bool:
    return bool(re.match(rf"http://{re.escape(host)}(:[0-9]{{1,5}})?/", url))


def _element(text: str, name: str) -> str:
    """Routers' XML is often not well formed, and only flat text is wanted of it."""
    found = re.search(rf"<(?:\w{{1,20}}:)?{name}(?: [^<>]{{0,200}})?>([^<]{{0,500}})<", text)
    return unescape(found[1]).strip() if found else ""
