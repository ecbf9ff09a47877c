"""`Network`, which makes nodes on an in-memory network and controls what goes wrong between them."""

import math
import os
from collections.abc import Iterable
from contextvars import Context, copy_context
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
from a2al.testing._topology import Bottleneck, Computer, Nat, NatRouter, Topology
from a2al.testing._transport import MemoryTransport
from a2al.testing._turn import TURN_PORT, MemoryTurnServer
from a2al.transports import Transport

PORT = 4121
SEEDS = 3  # a new node is given this many of the first public nodes, and as many of the latest
MTU_MIN = 68  # the least that IPv4 allows


@final
class Network:
    """An in-memory network, which makes nodes that can reach only each other.

    The nodes are real ones, each on a simulated computer. `run` gives you a network in virtual time. One
    that you make yourself works in real time, on asyncio or trio.

    `loss`, `delay_s`, `jitter_s` and `duplicates` are attributes too, and may be changed at any time. They
    apply to every datagram. TCP has only the delay.

    Args:
        seed: The random seed that picks what is lost, delayed or duplicated, and the routers' ports.
        loss: The chance that a datagram is dropped, from 0 to 1.
        delay_s: The time that a datagram takes one way, in seconds.
        jitter_s: The most that is added to the delay at random, in seconds. It reorders datagrams.
        duplicates: The chance that a datagram comes twice, from 0 to 1.

    Attributes:
        trace: None at first. Set it to a list, and that collects a line of text for each decoded message
            and connection event, with the time and the node's public IP address.

    Raises:
        ValueError: A chance is not from 0 to 1, or a time is negative or not finite. Setting the attribute
            raises it too.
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
        self._topology = Topology(self, Random(seed))
        self._computers: dict[Path, Computer] = {}  # by data folder
        self._transports: WeakKeyDictionary[Node, MemoryTransport] = WeakKeyDictionary()
        self._first_seeds: list[str] = []

    def __setattr__(self, name: str, value: Any) -> None:
        """Check an option as it is set, so that the error is not raised by some later datagram."""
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
        """Make a node on this network. Open it with `async with`, as any other.

        Its seeds are the network's public nodes, so open one of those first.

        Args:
            data_dir: The node's data folder, or None to keep its data in memory. An earlier node's folder
                means that node's computer restarting: it keeps its address and its router, whatever `nat` is.
            port: The port that the node listens on.
            nat: The kind of router that the node is behind: `"none"`, `"full-cone"`, `"restricted"`,
                `"port-restricted"`, `"symmetric"` or `"udp-blocked"`. Or a node, whose router it shares.
            turn: Whether the node may relay through the network's own TURN server.
            clock_offset_s: How many seconds its wall clock is ahead, or behind if this is negative.
            **options: Other options for `Node`. `bootstrap` replaces the network's seeds.

        Raises:
            TypeError: `options` has `transport` or `listen`, which the network sets.
            ValueError: `port` is out of range, `nat` is neither a kind of router nor a node of this network
                that has one, or the offset is not finite or sets the clock before 1970.
        """
        self._check_offset("clock_offset_s", clock_offset_s)
        if "transport" in options or "listen" in options:
            raise TypeError(
                "The network gives a node its `transport` and `listen`. Choose a port with `port=`."
            )
        arguments.whole(port, "port", 0, 65535)
        arguments.flag(turn, "turn")
        self._check_nat(nat)
        folder = folder_of(data_dir)
        if folder in self._computers:
            computer = self._computers[folder]
        else:
            computer = self._topology.add_computer(self._router_for(nat))
        address = format_address((computer.host, port))
        options.setdefault("bootstrap", [seed for seed in self._seeds() if seed != address])
        transport = MemoryTransport(self._topology, computer)
        relays = [self._turn.url] if turn else []
        context = self._context_for(computer)
        node = context.run(Node, data_dir, listen=f":{port}", transport=transport, turn=relays, **options)

        # These come last, so that a call whose options `Node` refuses does none of them.
        computer.clock_offset_s = clock_offset_s
        if folder:
            self._computers[folder] = computer
        if len(self._first_seeds) < SEEDS and address not in self._first_seeds and not computer.router:
            self._first_seeds.append(address)
        self._transports[node] = transport
        return node

    def transport(self, *, nat: Nat | Node = "none") -> Transport:
        """Make a new computer's transport, for a `Node` that you make yourself or a transport that wraps it.

        The methods that take a node do not know such a one.

        Args:
            nat: The computer's router, as for `node`.

        Raises:
            ValueError: `nat` is neither a kind of router nor a node of this network that has one.
        """
        return MemoryTransport(self._topology, self._topology.add_computer(self._router_for(nat)))

    def set_clock(self, node: Node, offset_s: float) -> None:
        """Step a node's wall clock. Its timers are not affected.

        Args:
            node: A node of this network.
            offset_s: How many seconds ahead of the true time the clock is to be, or behind if this is
                negative. 0 sets it right.

        Raises:
            ValueError: This network did not make the node, or the offset is not finite or sets the clock
                before 1970.
        """
        self._check_offset("offset_s", offset_s)
        self._computer(node).clock_offset_s = offset_s

    def shape(
        self,
        node: Node,
        *,
        up_kbit_s: float | None = None,
        down_kbit_s: float | None = None,
        mtu: int | None = None,
        queue_s: float = 0.1,
    ) -> None:
        """Narrow the link of a node's computer. Each call replaces the last.

        Each direction queues 16 KiB, or `queue_s` of traffic if that is more. A datagram is dropped if the
        queue is full, or if it is over the MTU. TCP waits instead.

        Args:
            node: A node of this network, open or not.
            up_kbit_s: The rate at which it can send, in kbit/s, or None for no limit.
            down_kbit_s: The rate at which it can receive, in kbit/s, or None for no limit.
            mtu: The largest packet in bytes, counting 28 of headers, or None for no limit. Connections over
                UDP need at least 1,308.
            queue_s: The length of each queue, in seconds of traffic.

        Raises:
            ValueError: This network did not make the node, a rate is not a finite number above 0, `mtu` is
                under 68, or `queue_s` is negative or not finite.
        """
        computer = self._computer(node)
        arguments.seconds(queue_s, "queue_s")
        uplink = _bottleneck("up_kbit_s", up_kbit_s, queue_s)
        downlink = _bottleneck("down_kbit_s", down_kbit_s, queue_s)
        if isinstance(mtu, bool) or not isinstance(mtu, int | None):
            raise TypeError(f"`mtu` is a whole number of bytes or None, not {arguments.quoted(mtu)}.")
        if mtu is not None and mtu < MTU_MIN:
            raise ValueError(f"`mtu` is at least {MTU_MIN} bytes, not {mtu}.")
        computer.uplink = uplink
        computer.downlink = downlink
        computer.mtu = mtu

    def kill(self, node: Node) -> None:
        """Make an open node vanish without telling its peers. Then leave its block as usual.

        It is gone for good, unless a node is opened on its `data_dir` again.

        Args:
            node: An open node of this network.

        Raises:
            ValueError: This network did not make the node, or it is not open.
        """
        computer = self._computer(node)
        if not self._transports[node].is_open:
            raise ValueError("That node is not open. Kill it inside its `async with` block.")
        computer.is_off = True

    def move(self, node: Node, *, nat: Nat | Node = "none") -> None:
        """Move a node's computer to another network. Its address changes, and the node is told so.

        Args:
            node: A node of this network.
            nat: Its new router, as for the method `node`.

        Raises:
            ValueError: This network did not make the node, or `nat` is neither a kind of router nor a node
                of this network that has one.
        """
        self._topology.move(self._computer(node), self._router_for(nat))
        self._transports[node].moved.wake()

    def renumber(self, node: Node) -> None:
        """Give a node's router a new public address. The router forgets its mappings, and tells nobody.

        Args:
            node: A node of this network that is behind a router.

        Raises:
            ValueError: This network did not make the node, or it is behind no router.
        """
        self._topology.renumber(self._router_of(node))

    def partition(self, *groups: Node | Iterable[Node]) -> None:
        """Cut each group off from the others, and from all the nodes that are not named.

        Each call replaces the last, and `heal` ends the partition.

        Args:
            *groups: Each is a node of this network, or several.

        Raises:
            ValueError: This network did not make one of the nodes.
        """
        sides = {}
        for side, group in enumerate(groups):
            nodes = group if isinstance(group, Iterable) else [group]
            for node in nodes:
                sides[self._computer(node)] = side
        self._topology.sides = sides

    def cut(self, one: Node, other: Node) -> None:
        """Stop two nodes from reaching each other until `heal`. Both still reach the rest.

        Args:
            one: A node of this network.
            other: Another.

        Raises:
            ValueError: This network did not make one of the nodes.
        """
        first = self._computer(one)
        second = self._computer(other)
        self._topology.cuts |= {(first, second), (second, first)}

    def heal(self) -> None:
        """End the partition and every cut."""
        self._topology.sides = {}
        self._topology.cuts = set()

    @cached_property
    def _turn(self) -> MemoryTurnServer:
        return MemoryTurnServer(self._topology)

    def _seeds(self) -> list[str]:
        """Return the first public nodes and, since those may be gone, the latest that are running."""
        running = [
            format_address((computer.host, port))
            for computer, port in self._topology.tcp_ports
            if not computer.router and not computer.is_off and port != TURN_PORT
        ]
        return self._first_seeds + running[-SEEDS:]

    def _context_for(self, computer: Computer) -> Context:
        """Return a context in which a new `Node` takes this computer's wall clock, and adds to `trace`."""
        environment = current_environment.get()

        def wall() -> float:
            return environment.wall() + computer.clock_offset_s

        def trace(output: object) -> None:
            if self.trace is not None:
                self.trace.append(f"{anyio.current_time():.6f} {computer.public_host} {output!r}")

        context = copy_context()
        context.run(current_environment.set, evolve(environment, wall=wall, trace=trace))
        return context

    def _check_offset(self, name: str, offset_s: float) -> None:
        _check_number(name, offset_s)
        if current_environment.get().wall() + offset_s < 0:
            raise ValueError(f"`{name}` is {offset_s}, which would set the clock before 1970.")

    def _computer(self, node: Node) -> Computer:
        if not isinstance(node, Node) or node not in self._transports:
            raise ValueError("That is not a node which this network's `node` made.")
        return self._transports[node].computer

    def _router_of(self, node: Node) -> NatRouter:
        router = self._computer(node).router
        if router is None:
            raise ValueError("That node is behind no router. Make it with `nat=`.")
        return router

    def _check_nat(self, nat: Nat | Node) -> None:
        if not isinstance(nat, Node) and nat not in get_args(Nat):
            kinds = ", ".join(get_args(Nat))
            raise ValueError(f"`nat` is a node or one of {kinds}, not {arguments.quoted(nat)}.")

    def _router_for(self, nat: Nat | Node) -> NatRouter | None:
        """Return the router that a `nat` argument asks for: none, a new one, or another node's."""
        self._check_nat(nat)
        if isinstance(nat, Node):
            return self._router_of(nat)
        return None if nat == "none" else self._topology.make_router(nat)


def _check_number(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"`{name}` is a number, not {arguments.quoted(value)}.")
    if not math.isfinite(value):
        raise ValueError(f"`{name}` is a finite number, not {value}.")


def _bottleneck(name: str, kbit_s: float | None, queue_s: float) -> Bottleneck | None:
    if kbit_s is None:
        return None
    _check_number(name, kbit_s)
    if kbit_s <= 0:
        raise ValueError(f"`{name}` is more than 0, or None for no limit, not {kbit_s}.")
    return Bottleneck(kbit_s, queue_s)
