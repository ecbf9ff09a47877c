"""Network addresses: their text and wire forms, and which of them a peer may send us to."""

import re
import unicodedata
from enum import IntEnum
from functools import lru_cache
from ipaddress import IPv6Address, ip_address, ip_network
from typing import NamedTuple, final

from a2al.core.arguments import quoted
from a2al.core.errors import Malformed

Address = tuple[str, int]
"""A host and a port, such as `("192.0.2.7", 4121)`.

In a datagram's address the host is an IP address in canonical text. An IPv4 address is never written in its
IPv6-mapped form.
"""

_HOST_PORT = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]{2,45})\]|(?P<host>[\w.-]{0,253})):(?P<port>[0-9]{1,5})")
_NAME = re.compile(r"[\w.-]{1,253}")
_FOUR_NUMBERS = re.compile(r"[0-9]{1,3}(\.[0-9]{1,3}){3}")
_ENDS_IN_NUMBER = re.compile(r"(^|\.)([0-9]+|0x[0-9a-f]*)\.?$", re.IGNORECASE)


class Path(NamedTuple):
    """A route to a peer's UDP port: straight from ours, or through our relay."""

    address: Address
    relayed: bool = False


@final
class Scope(IntEnum):
    """How widely an IP address means the same machine. A wider scope compares as greater.

    Attributes:
        NOWHERE: It names no one machine, as an unspecified or a multicast address.
        MACHINE: Loopback.
        LINK: Link-local.
        PRIVATE: Within a private network, carrier-grade NAT, or an IPv6 transition tunnel.
        PUBLIC: The whole internet.
    """

    NOWHERE = 0
    MACHINE = 1
    LINK = 2
    PRIVATE = 3
    PUBLIC = 4


# The first match counts: ::1 is also within ::/64.
_NETWORKS = {
    Scope.MACHINE: "127.0.0.0/8 ::1/128",
    Scope.NOWHERE: "0.0.0.0/8 224.0.0.0/3 ::/64 ff00::/8",
    Scope.LINK: "169.254.0.0/16 fe80::/10",
    Scope.PRIVATE: "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7 2001::/32 2002::/16",
}
_RANGES = [
    (ip_network(network), scope) for scope, networks in _NETWORKS.items() for network in networks.split()
]


@lru_cache(4096)
def scope(host: str) -> Scope:
    """Classify an IP address. A name raises `ValueError`."""
    ip = ip_address(host)
    return next((found for network, found in _RANGES if ip in network), Scope.PUBLIC)


def may_follow(address: Address, source_scope: Scope) -> bool:
    """Whether to send to an address that we learned from a peer of this scope.

    A public peer must not be able to make us send into our own network or machine.
    """
    host, port = address
    found = scope(host)
    if port == 0 or found is Scope.NOWHERE:
        return False
    if found is Scope.LINK:
        return source_scope is Scope.LINK
    return found is Scope.PUBLIC or source_scope is not Scope.PUBLIC


def may_relay(address: Address, relay: Address | None) -> bool:
    """Whether to send there through our relay. A server may end an allocation that sends where it cannot."""
    return relay is not None and ":" not in address[0] and may_follow(address, scope(relay[0]))


def origin(address: Address) -> str:
    """Name the party that traffic from this address counts against, in every rate limit and quota.

    That is the IP, or the /64 that one IPv6 customer holds. Nodes on this machine count separately.
    """
    host, port = address
    if scope(host) is Scope.MACHINE:
        return f"{host}:{port}"
    return IPv6Address(host).packed[:8].hex() if ":" in host else host


def as_ip(host: str | bytes) -> str | None:
    """Give the canonical text of an IP address, or None for a name."""
    try:
        ip = ip_address(host)
    except ValueError:
        return None
    return str(getattr(ip, "ipv4_mapped", None) or ip)


def check_ip_address(address: Address, name: str) -> None:
    """Check that an argument is an IP address with a port. The core cannot resolve a host's name."""
    match address:
        case (str(host), int(port)) if isinstance(address, tuple):
            if as_ip(host) is None or not 0 <= port <= 65535:
                raise ValueError(f"`{name}` takes an IP address and a port, not {quoted(host)} and {port}.")
        case _:
            raise TypeError(f"`{name}` takes a tuple of an IP address and a port, not {quoted(address)}.")


def parse_host(text: str) -> str:
    """Read a name or an IP address. The numbers of an IPv4 address are decimal, however they are padded.

    No other number is left for the system's resolver, which takes 010 for 8 and 10.1 for 10.0.0.1.
    """
    host = text.strip()
    plain = unicodedata.normalize("NFKC", host)  # as the resolver would, so full-width digits are digits
    if _FOUR_NUMBERS.fullmatch(plain):
        plain = ".".join(str(int(number)) for number in plain.split("."))
    if ip := as_ip(plain):
        return ip
    if not _NAME.fullmatch(host) or _ENDS_IN_NUMBER.search(plain):
        raise ValueError(
            f"The host {quoted(text)} is neither a name nor an IP address. "
            "An IPv4 address is four numbers from 0 to 255, like 192.0.2.7."
        )
    return host


def parse_address(text: str) -> Address:
    """Read `host:port`. The host may be a name, an IPv4 address, a bracketed IPv6 address, or empty."""
    if not isinstance(text, str):
        raise TypeError(f"An address is text, like '192.0.2.7:4121' or ':4121', not {quoted(text)}.")
    found = _HOST_PORT.fullmatch(text.strip())
    if not found or int(found["port"]) > 65535 or (found["ipv6"] and not as_ip(found["ipv6"])):
        raise ValueError(
            f"{quoted(text)} is not host:port. Write it like 192.0.2.7:4121 or [2001:db8::7]:4121."
        )
    host = found["ipv6"] or found["host"]
    if host:
        host = parse_host(host)
    return host, int(found["port"])


def format_address(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@lru_cache(4096)
def pack_host(host: str) -> bytes:
    return ip_address(host).packed


@lru_cache(4096)
def unpack_host(data: bytes) -> str:
    host = as_ip(data)
    if host is None:
        raise Malformed(f"an IP address of {len(data)} bytes")
    return host


def pack_address(address: Address) -> bytes:
    """Give an address's wire form: 4 or 16 bytes of IP address, and 2 of port."""
    host, port = address
    return pack_host(host) + port.to_bytes(2)


def unpack_address(data: bytes) -> Address:
    return unpack_host(data[:-2]), int.from_bytes(data[-2:])
