"""A network in memory, with loss, delay, partitions and NAT."""

import os
from collections.abc import Iterable
from contextvars import copy_context
from functools import cached_property
from pathlib import Path
from random import Random
from typing import final, get_args
from weakref import WeakKeyDictionary

import anyio
from attrs import evolve

from a2al import Node
from a2al._system import current_system
from a2al.core.addresses import format_address
from a2al.testing._fabric import Fabric
from a2al.testing._routers import Machine, Nat, Router
from a2al.testing._transport import MemoryTransport
from a2al.testing._turn import MemoryTurn
from a2al.transports import Transport

PORT = 4121
SEEDS = 3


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
        self._random = Random(seed)
        self._fabric = Fabric(self, self._random)
        self._homes: dict[Path, Machine] = {}
        self._transports: WeakKeyDictionary[Node, MemoryTransport] = WeakKeyDictionary()
        self._seeds: list[str] = []

    def node(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        *,
        port: int = PORT,
        nat: Nat | Node = "none",
        turn: bool = False,
    ) -> Node:
        """A node that is seeded with the public ones. An earlier node's `data_dir` gives it that machine.

        `nat` is the kind of router that it is behind, or a node whose router it shares. With `turn` it
        has the network's TURN server.
        """
        home = None if data_dir is None else Path(data_dir).expanduser().absolute()
        machine = (home and self._homes.get(home)) or self._fabric.place(Machine(""), self._router(nat))
        if home:
            self._homes[home] = machine
        address = format_address((machine.host, port))
        public = [(other.host, port) for other, port in self._fabric.doors if not other.router]
        running = [format_address(other) for other in public if other[1] != MemoryTurn.PORT][-SEEDS:]
        seeds = [seed for seed in [*self._seeds, *running] if seed != address]
        if len(self._seeds) < SEEDS and address not in self._seeds and not machine.router:
            self._seeds.append(address)

        def trace(output: object) -> None:
            if self.trace is not None:
                self.trace.append(f"{anyio.current_time():.6f} {machine.public_host} {output!r}")

        context, transport = copy_context(), MemoryTransport(self._fabric, machine)
        context.run(current_system.set, evolve(current_system.get(), trace=trace))
        relays = [self._turn.url] if turn else []
        node = context.run(
            Node, data_dir, bootstrap=seeds, listen=f":{port}", transport=transport, turn=relays
        )
        self._transports[node] = transport
        return node

    def transport(self, *, nat: Nat | Node = "none") -> Transport:
        """A new machine's transport, for a `Node` that needs other options than `node` gives."""
        return MemoryTransport(self._fabric, self._fabric.place(Machine(""), self._router(nat)))

    def move(self, node: Node, *, nat: Nat | Node = "none") -> None:
        """Carry a node's machine to another network. Its address changes, and it can tell."""
        self._fabric.place(self._machine(node), self._router(nat))
        self._transports[node].moved.ring()

    def renumber(self, node: Node) -> None:
        """Give a node's router a new public address. It forgets its mappings, and tells nobody."""
        self._fabric.renumber(self._router_of(node))

    def partition(self, *groups: Node | Iterable[Node]) -> None:
        """Cut each group off from the others, and from all the nodes that are not named."""
        self._fabric.sides = {
            self._machine(node): side
            for side, group in enumerate(groups, 1)
            for node in ([group] if isinstance(group, Node) else group)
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

    def _machine(self, node: Node) -> Machine:
        if node not in self._transports:
            raise ValueError("That is not a node which this network's `node` made.")
        return self._transports[node].machine

    def _router_of(self, node: Node) -> Router:
        if (router := self._machine(node).router) is None:
            raise ValueError("That node is behind no router. Make it with `nat=`.")
        return router

    def _router(self, nat: Nat | Node) -> Router | None:
        if isinstance(nat, Node):
            return self._router_of(nat)
        if nat not in get_args(Nat):
            raise ValueError(f"`nat` is a node or one of {', '.join(get_args(Nat))}, not {nat!r:.80}.")
        return None if nat == "none" else Router(nat, next(self._fabric.hosts), self._random)
