"""The in-memory network's computers, NAT routers and links, and the way that a datagram takes through them.

Nothing here waits. A datagram's fate and its time of arrival are worked out as it is sent, and it is handed
to the receiving port at once, with that time.
"""

from collections.abc import Callable, Iterator
from ipaddress import IPv4Address
from itertools import count
from random import Random
from typing import Literal, Protocol

import anyio
from anyio.abc import ByteStream
from attrs import define

from a2al.core.addresses import Address

Nat = Literal["none", "full-cone", "restricted", "port-restricted", "symmetric", "udp-blocked"]

HEADER_BYTES = 28  # of IPv4 and UDP
QUEUE_MIN_BYTES = 16 * 1024
PINHOLE_S = 30.0  # how long a router lets replies in, after a datagram has gone out
FIRST_PUBLIC_HOST = IPv4Address("198.18.0.1")  # a range set aside for tests, which nodes treat as public


class LinkConditions(Protocol):
    """The loss, delay and duplication that apply to every datagram. `Network` has these attributes."""

    loss: float
    delay_s: float
    jitter_s: float
    duplicates: float


class Bottleneck:
    """One direction of a narrow link. It sends one packet at a time, from a queue of bounded length.

    It keeps no packets, only the time at which the last one will have been sent.
    """

    def __init__(self, kbit_s: float, queue_s: float) -> None:
        self._bytes_per_s = kbit_s * 1000 / 8
        self._queue_s = max(QUEUE_MIN_BYTES / self._bytes_per_s, queue_s)
        self._idle_at = 0.0

    @property
    def half_empty_at(self) -> float:
        return self._idle_at - self._queue_s / 2

    def is_full(self, now: float) -> bool:
        return self._idle_at - now >= self._queue_s

    def enqueue(self, size: int, now: float) -> float:
        """Queue a packet of this many bytes, and return the time at which it will have crossed."""
        self._idle_at = max(self._idle_at, now) + (size + HEADER_BYTES) / self._bytes_per_s
        return self._idle_at


class NatRouter:
    """A router that translates between the addresses of its LAN and one public address, `host`.

    It keeps a port's number if it can, unless it is symmetric. Every LAN uses the same private addresses.
    """

    def __init__(self, kind: Nat, host: str, random: Random) -> None:
        self.kind = kind
        self.lan_hosts: Iterator[str] = (f"192.168.{number // 256}.{number % 256}" for number in count(2))
        self._random = random
        self.renumber(host)

    def renumber(self, host: str) -> None:
        """Take a new public address, and forget every mapping."""
        self.host = host
        # By source and destination. Only a symmetric router tells destinations apart: the others put None.
        self._public_ports: dict[tuple[Address, Address | None], int] = {}
        self._lan_addresses: dict[int, Address] = {}  # by public port
        self._open_until: dict[tuple[int, str | Address], float] = {}  # by pinhole

    def translate_outbound(self, source: Address, destination: Address, now: float) -> Address | None:
        """Return the source address that a datagram has outside, or None if it is dropped."""
        if self.kind == "udp-blocked":
            return None
        mapping = (source, destination if self.kind == "symmetric" else None)
        port = self._public_ports.get(mapping)
        if port is None:
            port = self._choose_port(source)
            self._public_ports[mapping] = port
            self._lan_addresses[port] = source
        self._open_until[self._pinhole(port, destination)] = now + PINHOLE_S
        return self.host, port

    def translate_inbound(self, source: Address, port: int, now: float) -> Address | None:
        """Return where on the LAN a datagram to a public port goes, or None if it is dropped."""
        is_open = self.kind == "full-cone" or now < self._open_until.get(self._pinhole(port, source), now)
        return self._lan_addresses.get(port) if is_open else None

    def _choose_port(self, source: Address) -> int:
        _, port = source
        if self.kind == "symmetric":
            port = self._random.randrange(1024, 65536)
        while port in self._lan_addresses:
            port = self._random.randrange(1024, 65536)
        return port

    def _pinhole(self, port: int, remote: Address) -> tuple[int, str | Address]:
        """A public port, and who may send to it. A restricted router lets in any port of the remote host."""
        remote_host, _ = remote
        return port, remote_host if self.kind == "restricted" else remote


@define(eq=False)
class Computer:
    """A computer on the in-memory network, with its address, its link and the error of its wall clock."""

    host: str = ""
    router: NatRouter | None = None
    is_off: bool = False
    clock_offset_s: float = 0.0
    uplink: Bottleneck | None = None
    downlink: Bottleneck | None = None
    mtu: int | None = None

    @property
    def public_host(self) -> str:
        return self.router.host if self.router else self.host

    def fits_mtu(self, datagram: bytes) -> bool:
        return self.mtu is None or len(datagram) + HEADER_BYTES <= self.mtu


DatagramHandler = Callable[[bytes, Address, float], None]
"""Takes a datagram for a UDP port, with its source and the time at which it is due."""

ConnectionHandler = Callable[[Computer], ByteStream]
"""Accepts a TCP connection from a computer, and returns that computer's end of it."""


class Topology:
    """All the computers and routers of one network, their open ports, and which can reach which."""

    def __init__(self, conditions: LinkConditions, random: Random) -> None:
        self.conditions = conditions
        self.udp_ports: dict[tuple[Computer, int], DatagramHandler] = {}
        self.tcp_ports: dict[tuple[Computer, int], ConnectionHandler] = {}
        self.sides: dict[Computer, int] = {}  # of a partition. Those not named make up one more side
        self.cuts: set[tuple[Computer, Computer]] = set()  # each in both orders
        self._random = random
        self._public_hosts = (str(FIRST_PUBLIC_HOST + number) for number in count())
        self._computers: dict[tuple[NatRouter | None, str], Computer] = {}  # by router and host
        self._routers: dict[str, NatRouter] = {}  # by public host

    def make_router(self, kind: Nat) -> NatRouter:
        return NatRouter(kind, next(self._public_hosts), self._random)

    def add_computer(self, router: NatRouter | None) -> Computer:
        computer = Computer()
        self.move(computer, router)
        return computer

    def move(self, computer: Computer, router: NatRouter | None) -> None:
        """Give a computer a new address: behind this router, or a public one."""
        self._computers.pop((computer.router, computer.host), None)
        computer.router = router
        computer.host = next(router.lan_hosts if router else self._public_hosts)
        self._computers[router, computer.host] = computer
        if router:
            self._routers[router.host] = router

    def renumber(self, router: NatRouter) -> None:
        """Give a router a new public address."""
        del self._routers[router.host]
        router.renumber(next(self._public_hosts))
        self._routers[router.host] = router

    def are_linked(self, one: Computer, other: Computer) -> bool:
        """Whether both are on, with no partition or cut between them."""
        if one.is_off or other.is_off:
            return False
        return self.sides.get(one) == self.sides.get(other) and (one, other) not in self.cuts

    def find(self, sender: Computer, host: str) -> Computer | None:
        """Return the computer whose own address this is: on the sender's LAN, or else in public."""
        return self._computers.get((sender.router, host)) or self._computers.get((None, host))

    def send(self, datagrams: list[bytes], sender: Computer, port: int, destination: Address) -> None:
        """Take datagrams from a port, across the sender's link and any routers, to their destination."""
        now = anyio.current_time()
        source = (sender.host, port)
        destination_host, destination_port = destination
        departures = _cross_uplink(datagrams, sender, now)

        receiver = self.find(sender, destination_host)
        stays_on_lan = receiver is not None and receiver.router is not None
        if sender.router and not stays_on_lan:
            public_source = sender.router.translate_outbound(source, destination, now)
            if public_source is None:
                return
            source = public_source
        if router := self._routers.get(destination_host):
            lan_address = router.translate_inbound(source, destination_port, now)
            if lan_address is None:
                return
            destination_host, destination_port = lan_address
            receiver = self._computers.get((router, destination_host))

        if receiver is None or not self.are_linked(sender, receiver):
            return
        deliver = self.udp_ports.get((receiver, destination_port))
        if deliver is None:
            return
        conditions = self.conditions
        if conditions.duplicates:
            departures += [one for one in departures if self._random.random() < conditions.duplicates]
        for datagram, left_at in departures:
            if self._random.random() >= conditions.loss and receiver.fits_mtu(datagram):
                delay_s = conditions.delay_s + self._random.random() * conditions.jitter_s
                deliver(datagram, source, left_at + delay_s)


def _cross_uplink(datagrams: list[bytes], sender: Computer, now: float) -> list[tuple[bytes, float]]:
    """Return the datagrams that the sender's link does not drop, each with the time at which it has left."""
    departures = []
    for datagram in filter(sender.fits_mtu, datagrams):
        if sender.uplink is None:
            departures.append((datagram, now))
        elif not sender.uplink.is_full(now):
            departures.append((datagram, sender.uplink.enqueue(len(datagram), now)))
    return departures
