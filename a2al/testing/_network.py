"""A network in memory, with loss, delay and partitions."""

import errno
import heapq
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from contextvars import copy_context
from ipaddress import IPv4Address
from itertools import count
from pathlib import Path
from random import Random
from typing import final
from weakref import WeakKeyDictionary

import anyio
from attrs import evolve

from a2al import Node
from a2al._system import current_system
from a2al._tasks import Alarm
from a2al.core.addresses import Address, format_address
from a2al.transports import Transport

PORT = 4121
SEEDS = 3
_FIRST_HOST = IPv4Address("198.18.0.1")  # a range set aside for tests, which nodes treat as public


@final
class Network:
    """Makes nodes that can reach only each other. Change `loss`, `delay_s` and `jitter_s` at any time.

    `loss` is each datagram's chance of being dropped. Each takes `delay_s` and up to `jitter_s` more, so
    jitter reorders them. Set `trace` to a list, and what each node's protocol does is added to it as text.
    """

    def __init__(
        self, *, seed: int = 0, loss: float = 0.0, delay_s: float = 0.001, jitter_s: float = 0.0
    ) -> None:
        self.loss = loss
        self.delay_s = delay_s
        self.jitter_s = jitter_s
        self.trace: list[str] | None = None
        self._random = Random(seed)
        self._hosts = (str(_FIRST_HOST + number) for number in count())
        self._homes: dict[Path, str] = {}
        self._node_hosts: WeakKeyDictionary[Node, str] = WeakKeyDictionary()
        self._seeds: list[str] = []
        self._listening: dict[Address, _MemoryTransport] = {}
        self._sides: dict[str, int] = {}
        self._cuts: set[tuple[str, str]] = set()

    def node(self, data_dir: str | os.PathLike[str] | None = None, *, port: int = PORT) -> Node:
        """A node that is seeded with the others. One with an earlier node's `data_dir` has its host too."""
        host = next(self._hosts)
        if data_dir is not None:
            host = self._homes.setdefault(Path(data_dir).expanduser().absolute(), host)
        address = format_address((host, port))
        running = [format_address(other) for other in self._listening][-SEEDS:]
        seeds = [seed for seed in [*self._seeds, *running] if seed != address]
        if len(self._seeds) < SEEDS and address not in self._seeds:
            self._seeds.append(address)

        def trace(output: object) -> None:
            if self.trace is not None:
                self.trace.append(f"{anyio.current_time():.6f} {host} {output!r}")

        context = copy_context()
        context.run(current_system.set, evolve(current_system.get(), trace=trace))
        node = context.run(Node, data_dir, bootstrap=seeds, listen=address, transport=_MemoryTransport(self))
        self._node_hosts[node] = host
        return node

    def partition(self, *groups: Node | Iterable[Node]) -> None:
        """Cut each group off from the others, and from all the nodes that are not named."""
        self._sides = {
            self._node_hosts[node]: side
            for side, group in enumerate(groups, 1)
            for node in ([group] if isinstance(group, Node) else group)
        }

    def cut(self, one: Node, other: Node) -> None:
        """Stop two nodes from reaching each other, while both still reach the rest."""
        hosts = self._node_hosts[one], self._node_hosts[other]
        self._cuts |= {hosts, hosts[::-1]}

    def heal(self) -> None:
        """End the partition and every cut."""
        self._sides, self._cuts = {}, set()

    def _carry(self, datagrams: list[bytes], source: Address, destination: Address) -> None:
        receiver = self._listening.get(destination)
        apart = self._sides.get(source[0]) != self._sides.get(destination[0])
        if receiver is None or apart or (source[0], destination[0]) in self._cuts:
            return
        due = anyio.current_time() + self.delay_s
        for datagram in datagrams:
            if self._random.random() >= self.loss:
                receiver.deliver(datagram, source, due + self._random.random() * self.jitter_s)


class _MemoryTransport(Transport):
    _address: Address

    def __init__(self, network: Network) -> None:
        self._network = network
        self._on_the_way: list[tuple[float, int, bytes, Address]] = []  # a heap
        self._order = count()
        self._alarm = Alarm()

    @asynccontextmanager
    async def open(self, address: Address) -> AsyncIterator[Address]:
        if address in self._network._listening:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
        self._address, self._on_the_way, self._alarm = address, [], Alarm()
        self._network._listening[address] = self
        try:
            yield address
        finally:
            del self._network._listening[address]

    def send(self, datagrams: list[bytes], address: Address) -> None:
        self._network._carry(datagrams, self._address, address)

    def deliver(self, datagram: bytes, source: Address, due: float) -> None:
        heapq.heappush(self._on_the_way, (due, next(self._order), datagram, source))
        self._alarm.ring_by(due)

    async def receive(self) -> list[tuple[list[bytes], Address]]:
        self._alarm.ring_by(self._on_the_way[0][0] if self._on_the_way else None)
        await self._alarm.wait()
        runs: list[tuple[list[bytes], Address]] = []
        now = anyio.current_time()
        while self._on_the_way and self._on_the_way[0][0] <= now:
            _, _, datagram, source = heapq.heappop(self._on_the_way)
            if not runs or runs[-1][1] != source:
                runs.append(([], source))
            runs[-1][0].append(datagram)
        return runs
