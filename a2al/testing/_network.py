"""A network in memory, with loss, delay, partitions, NAT, narrow links and wrong clocks."""

import math
import os
from collections.abc import Iterable
from contextvars import copy_context
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, final, get_args
from weakref import WeakKeyDictionary

import anyio
from attrs import evolve

from a2al import Node
from a2al._base import arguments
from a2al._base.environment import current_environment
from a2al._db.database import folder_of
from a2al.core.addresses import format_address
from a2al.testing._bottleneck import Bottleneck
from a2al.testing._fabric import Fabric
from a2al.testing._routers import Machine, Nat, Router
from a2al.testing._transport import MemoryTransport
from a2al.testing._turn import MemoryTurn
from a2al.transports import Transport

PORT = 4121
SEEDS = 3
MTU_MIN = 68  # the least that IPv4 allows


@final
class Network:
    """Makes nodes that can reach only each other. Its options may be changed at any time.

    `loss` is each datagram's chance of being dropped, and `duplicates` of coming twice. Each takes `delay_s`
    and up to `jitter_s` more, so jitter reorders them.

    Set `trace` to a list, and what each node's protocol does is added to it as text.
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        loss: float = 0.0,
        delay_s: float = 0.001,
        jitter_s: float = 0.0,
        duplicates: float = 0.0,
    ) -> None:
        self.loss = loss
        self.delay_s = delay_s
        self.jitter_s = jitter_s
        self.duplicates = duplicates
        self.trace: list[str] | None = None
        arguments.instance(seed, "seed", int)
        self._random = Random(seed)
        self._fabric = Fabric(self, self._random)
        self._homes: dict[Path, Machine] = {}
        self._transports: WeakKeyDictionary[Node, MemoryTransport] = WeakKeyDictionary()
        self._seeds: list[str] = []

    def __setattr__(self, name: str, value: Any) -> None:
        """An option is checked as it is set, and not when the next datagram meets it."""
        if name in ("delay_s", "jitter_s"):
            arguments.seconds(value, name)
        if name in ("loss", "duplicates"):
            _check_number(name, value)
            if not 0 <= value <= 1:
                raise ValueError(f"`{name}` is a chance from 0 to 1, not {value}.")
        super().__setattr__(name, value)

    def node(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        *,
        port: int = PORT,
        nat: Nat | Node = "none",
        turn: bool = False,
        clock_offset_s: float = 0,
        **options: Any,
    ) -> Node:
        """A node that is seeded with the public ones. An earlier node's `data_dir` gives it that machine.

        `nat` is the kind of router that it is behind, or a node whose router it shares. With `turn` it
        has the network's TURN server. Its wall clock is `clock_offset_s` ahead, or behind if that is
        negative. Other options go to `Node`.
        """
        self._check_offset("clock_offset_s", clock_offset_s)
        if "transport" in options or "listen" in options:
            raise TypeError(
                "The network gives a node its `transport` and `listen`. Choose a port with `port=`."
            )
        arguments.whole(port, "port", 0, 65535)
        arguments.flag(turn, "turn")
        self._check_nat(nat)
        home = folder_of(data_dir)
        machine = (home and self._homes.get(home)) or self._fabric.place(Machine(""), self._router(nat))
        address = format_address((machine.host, port))
        public = [
            (other.host, port) for other, port in self._fabric.doors if not (other.router or other.is_off)
        ]
        running = [format_address(other) for other in public if other[1] != MemoryTurn.PORT][-SEEDS:]
        seeds = [seed for seed in [*self._seeds, *running] if seed != address]

        def trace(output: object) -> None:
            if self.trace is not None:
                self.trace.append(f"{anyio.current_time():.6f} {machine.public_host} {output!r}")

        context, transport = copy_context(), MemoryTransport(self._fabric, machine)
        environment = current_environment.get()
        machines_own = evolve(
            environment, wall=lambda: environment.wall() + machine.clock_offset_s, trace=trace
        )
        context.run(current_environment.set, machines_own)
        relays = [self._turn.url] if turn else []
        options.setdefault("bootstrap", seeds)
        node = context.run(Node, data_dir, listen=f":{port}", transport=transport, turn=relays, **options)
        machine.clock_offset_s = clock_offset_s
        if home:
            self._homes[home] = machine
        if len(self._seeds) < SEEDS and address not in self._seeds and not machine.router:
            self._seeds.append(address)
        self._transports[node] = transport
        return node

    def transport(self, *, nat: Nat | Node = "none") -> Transport:
        """A new machine's transport, for a `Node` that you make yourself, or a transport that wraps it."""
        return MemoryTransport(self._fabric, self._fabric.place(Machine(""), self._router(nat)))

    def set_clock(self, node: Node, offset_s: float) -> None:
        """Step a node's wall clock to `offset_s` ahead of the true time. 0 sets it right."""
        self._check_offset("offset_s", offset_s)
        self._machine(node).clock_offset_s = offset_s

    def shape(
        self,
        node: Node,
        *,
        up_kbit_s: float | None = None,
        down_kbit_s: float | None = None,
        mtu: int | None = None,
    ) -> None:
        """Narrow the link of a node's machine. Each call replaces the last, and None is no limit.

        Each direction queues 16 KiB, or 0.1 s of traffic if that is more, and drops the datagrams that
        find the queue full. So it does those over `mtu` bytes, counting 28 of headers. TCP only waits.
        """
        machine = self._machine(node)
        uplink = _bottleneck("up_kbit_s", up_kbit_s)
        downlink = _bottleneck("down_kbit_s", down_kbit_s)
        if isinstance(mtu, bool) or not isinstance(mtu, int | None):
            raise TypeError(f"`mtu` is a whole number of bytes or None, not {arguments.quoted(mtu)}.")
        if mtu is not None and mtu < MTU_MIN:
            raise ValueError(f"`mtu` is at least {MTU_MIN} bytes, not {mtu}.")
        machine.uplink, machine.downlink, machine.mtu = uplink, downlink, mtu

    def kill(self, node: Node) -> None:
        """Make an open node vanish without a word to its peers. Then leave its block as usual.

        It is gone for good, unless a node is opened on its `data_dir` again.
        """
        machine = self._machine(node)
        if not self._transports[node].is_open:
            raise ValueError("That node is not open. Kill it inside its `async with` block.")
        machine.is_off = True

    def move(self, node: Node, *, nat: Nat | Node = "none") -> None:
        """Carry a node's machine to another network. Its address changes, and it can tell."""
        self._fabric.place(self._machine(node), self._router(nat))
        self._transports[node].moved.wake()

    def renumber(self, node: Node) -> None:
        """Give a node's router a new public address. It forgets its mappings, and tells nobody."""
        self._fabric.renumber(self._router_of(node))

    def partition(self, *groups: Node | Iterable[Node]) -> None:
        """Cut each group off from the others, and from all the nodes that are not named."""
        self._fabric.sides = {
            self._machine(node): side
            for side, group in enumerate(groups, 1)
            for node in ([group] if not isinstance(group, Iterable) else group)
        }

    def cut(self, one: Node, other: Node) -> None:
        """Stop two nodes from reaching each other, while both still reach the rest."""
        machines = self._machine(one), self._machine(other)
        self._fabric.cuts |= {machines, machines[::-1]}

    def heal(self) -> None:
        """End the partition and every cut."""
        self._fabric.sides, self._fabric.cuts = {}, set()

    @cached_property
    def _turn(self) -> MemoryTurn:
        return MemoryTurn(self._fabric)

    def _check_offset(self, name: str, offset_s: float) -> None:
        _check_number(name, offset_s)
        if current_environment.get().wall() + offset_s < 0:
            raise ValueError(f"`{name}` is {offset_s}, which would set the clock before 1970.")

    def _machine(self, node: Node) -> Machine:
        if not isinstance(node, Node) or node not in self._transports:
            raise ValueError("That is not a node which this network's `node` made.")
        return self._transports[node].machine

    def _router_of(self, node: Node) -> Router:
        if (router := self._machine(node).router) is None:
            raise ValueError("That node is behind no router. Make it with `nat=`.")
        return router

    def _check_nat(self, nat: Nat | Node) -> None:
        if not isinstance(nat, Node) and nat not in get_args(Nat):
            kinds = ", ".join(get_args(Nat))
            raise ValueError(f"`nat` is a node or one of {kinds}, not {arguments.quoted(nat)}.")

    def _router(self, nat: Nat | Node) -> Router | None:
        self._check_nat(nat)
        if isinstance(nat, Node):
            return self._router_of(nat)
        return None if nat == "none" else Router(nat, next(self._fabric.hosts), self._random)


def _check_number(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"`{name}` is a number, not {arguments.quoted(value)}.")
    if not math.isfinite(value):
        raise ValueError(f"`{name}` is a finite number, not {value}.")


def _bottleneck(name: str, kbit_s: float | None) -> Bottleneck | None:
    if kbit_s is None:
        return None
    _check_number(name, kbit_s)
    if kbit_s <= 0:
        raise ValueError(f"`{name}` is more than 0, or None for no limit, not {kbit_s}.")
    return Bottleneck(kbit_s)
