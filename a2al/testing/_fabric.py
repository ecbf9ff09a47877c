"""What lies between the in-memory machines: finding where a datagram or a stream leads, and spoiling it."""

import heapq
from collections.abc import Callable, Iterator
from ipaddress import IPv4Address
from itertools import count
from random import Random
from typing import Generic, Protocol, TypeVar

import anyio
from anyio.abc import ByteStream

from a2al._base.concurrency import WakeTimer
from a2al.core.addresses import Address
from a2al.testing._routers import Machine, Router

T = TypeVar("T")

Door = Callable[[Machine], ByteStream]
"""Takes a TCP connection from a machine, and gives that machine's end of it."""

_FIRST_HOST = IPv4Address("198.18.0.1")  # a range set aside for tests, which nodes treat as public


class Weather(Protocol):
    loss: float
    delay_s: float
    jitter_s: float
    duplicates: float


class Chute(Generic[T]):
    """Things on their way to one taker, each due at its time."""

    def __init__(self) -> None:
        self._on_the_way: list[tuple[float, int, T]] = []  # a heap
        self._order = count()
        self._timer = WakeTimer()

    def put(self, item: T, due: float) -> None:
        heapq.heappush(self._on_the_way, (due, next(self._order), item))
        self._timer.wake_by(due)

    async def take(self) -> list[T]:
        items: list[T] = []
        while not items:
            self._timer.wake_by(self._on_the_way[0][0] if self._on_the_way else None)
            await self._timer.wait()
            now = anyio.current_time()
            while self._on_the_way and self._on_the_way[0][0] <= now:
                items.append(heapq.heappop(self._on_the_way)[2])
        return items


class Fabric:
    def __init__(self, weather: Weather, random: Random) -> None:
        self.weather = weather
        self.hosts: Iterator[str] = (str(_FIRST_HOST + number) for number in count())
        self.ports: dict[tuple[Machine, int], Callable[[tuple[bytes, Address], float], None]] = {}
        self.doors: dict[tuple[Machine, int], Door] = {}
        self.sides: dict[Machine, int] = {}
        self.cuts: set[tuple[Machine, Machine]] = set()
        self._random = random
        self._machines: dict[tuple[Router | None, str], Machine] = {}
        self._routers: dict[str, Router] = {}

    def place(self, machine: Machine, router: Router | None) -> Machine:
        """Give a machine a new address, behind this router or on the public side."""
        self._machines.pop((machine.router, machine.host), None)
        machine.router, machine.host = router, next(router.lan if router else self.hosts)
        self._machines[router, machine.host] = machine
        if router:
            self._routers[router.host] = router
        return machine

    def renumber(self, router: Router) -> None:
        del self._routers[router.host]
        router.renumber(next(self.hosts))
        self._routers[router.host] = router

    def are_linked(self, one: Machine, other: Machine) -> bool:
        if one.is_off or other.is_off:
            return False
        return self.sides.get(one) == self.sides.get(other) and (one, other) not in self.cuts

    def find(self, seeker: Machine, host: str) -> Machine | None:
        """The machine that has this address itself: on the seeker's LAN, or else in public."""
        return self._machines.get((seeker.router, host)) or self._machines.get((None, host))

    def carry(self, datagrams: list[bytes], sender: Machine, port: int, destination: Address) -> None:
        now, source, receiver = anyio.current_time(), (sender.host, port), self.find(sender, destination[0])
        leaving = _cross_uplink(datagrams, sender, now)
        if sender.router and not (receiver and receiver.router):
            if (outside := sender.router.let_out(source, destination, now)) is None:
                return
            source = outside
        if router := self._routers.get(destination[0]):
            destination = router.let_in(source, destination[1], now) or destination
            receiver = self._machines.get((router, destination[0]))
        if (
            receiver
            and self.are_linked(sender, receiver)
            and (put := self.ports.get((receiver, destination[1])))
        ):
            weather = self.weather
            if weather.duplicates:
                leaving += [one for one in leaving if self._random.random() < weather.duplicates]
            for datagram, left_at in leaving:
                if self._random.random() >= weather.loss and receiver.fits(datagram):
                    delay_s = weather.delay_s + self._random.random() * weather.jitter_s
                    put((datagram, source), left_at + delay_s)


def _cross_uplink(datagrams: list[bytes], sender: Machine, now: float) -> list[tuple[bytes, float]]:
    """The datagrams that the sender's link does not drop, each with the time at which it has left."""
    leaving = []
    for datagram in filter(sender.fits, datagrams):
        if sender.uplink is None:
            leaving.append((datagram, now))
        elif not sender.uplink.is_full(now):
            leaving.append((datagram, sender.uplink.enqueue(len(datagram), now)))
    return leaving
