"""Machines, and the NAT routers that some of them are behind."""

from collections.abc import Iterator
from itertools import count
from random import Random
from typing import Literal

from attrs import define

from a2al.core.addresses import Address
from a2al.testing._bottleneck import HEADER_BYTES, Bottleneck

Nat = Literal["none", "full-cone", "restricted", "port-restricted", "symmetric", "udp-blocked"]

HOLE_S = 30.0  # that a way back stays open after a datagram


class Router:
    """It keeps a port's number if it can, unless it is symmetric. Every LAN has the same numbers."""

    def __init__(self, kind: Nat, host: str, random: Random) -> None:
        self.kind = kind
        self.lan: Iterator[str] = (f"192.168.{number // 256}.{number % 256}" for number in count(2))
        self._random = random
        self.renumber(host)

    def renumber(self, host: str) -> None:
        self.host = host
        self._outer: dict[tuple[Address, Address | None], int] = {}
        self._inner: dict[int, Address] = {}
        self._holes: dict[tuple[int, object], float] = {}

    def let_out(self, source: Address, destination: Address, now: float) -> Address | None:
        """The address that the datagram bears outside."""
        if self.kind == "udp-blocked":
            return None
        key = source, destination if self.kind == "symmetric" else None
        if (port := self._outer.get(key)) is None:
            port = source[1] if self.kind != "symmetric" else self._random.randrange(1024, 65536)
            while port in self._inner:
                port = self._random.randrange(1024, 65536)
            self._outer[key], self._inner[port] = port, source
        self._holes[self._hole(port, destination)] = now + HOLE_S
        return self.host, port

    def let_in(self, source: Address, port: int, now: float) -> Address | None:
        """Where on the LAN the datagram goes."""
        is_open = self.kind == "full-cone" or now < self._holes.get(self._hole(port, source), now)
        return self._inner.get(port) if is_open else None

    def _hole(self, port: int, remote: Address) -> tuple[int, object]:
        return port, remote[0] if self.kind == "restricted" else remote


@define(eq=False)
class Machine:
    """A computer on the in-memory network: its address, its link and its wall clock."""

    host: str
    router: Router | None = None
    is_off: bool = False
    clock_offset_s: float = 0.0
    uplink: Bottleneck | None = None
    downlink: Bottleneck | None = None
    mtu: int | None = None

    @property
    def public_host(self) -> str:
        return self.router.host if self.router else self.host

    def fits(self, datagram: bytes) -> bool:
        return self.mtu is None or len(datagram) + HEADER_BYTES <= self.mtu
