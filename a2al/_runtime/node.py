"""The node: one port, one data folder, and any number of agents."""

import os
import re
import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from types import TracebackType
from typing import Literal, Self, final

from attrs import frozen

from a2al._base.concurrency import run_shielded, with_checkpoints
from a2al._base.environment import current_environment
from a2al._base.errors import NodeClosed, StorageFailed
from a2al._base.forks import EventLoopHandle, OwningProcess
from a2al._db.database import folder_of
from a2al._net.quic import SAME_NODE
from a2al._net.seeds import PUBLIC_NETWORK, Seeds, announced_addresses, chosen_hubs
from a2al._runtime.agent import Agent
from a2al._runtime.backup import back_up
from a2al._runtime.keys.identity import Identity
from a2al._runtime.objects.disk import user_path
from a2al._runtime.registry import AgentRegistry
from a2al._runtime.startup import NodeServices, Settings, start_services
from a2al.core.addresses import Scope, format_address, parse_address, scope
from a2al.core.identity.aid import AID
from a2al.core.nat.kinds import NatKind
from a2al.core.network_key import NetworkKey
from a2al.core.quic.connection import Connection
from a2al.transports import Transport, UDPTransport
from a2al.transports._turn_server import TurnServer, turn_servers


@final
@frozen
class ConnectionStatus:
    """One verified connection. Between two agents of this node, `path` is local and `address` is None."""

    agent: AID
    peer: AID
    address: str | None
    dialled: bool
    round_trip_s: float
    path: Literal["local", "direct", "relay"]


@final
@frozen
class Unreached:
    """A peer that the last dial did not reach. `reason` is the error's message, and `at` is Unix time."""

    peer: AID
    reason: str
    at: float


@final
@frozen
class NodeStatus:
    """A node at one moment. `peers` counts the DHT nodes that answer it; with none it is alone.

    `hubs` are those that it is registered at, and `relay` is the address that its TURN server gave it.
    `unreached` has the latest failure first. `clock_offset_s` is None unless peers say that this machine's
    clock is wrong by over five minutes, and is then what they would add to it.
    """

    aid: AID
    endpoints: list[str]
    peers: int
    records_held: int
    connections: list[ConnectionStatus]
    nat: NatKind
    hubs: list[str]
    relay: str | None
    unreached: list[Unreached]
    clock_offset_s: float | None


@final
@with_checkpoints
class Node:
    """A full A2AL node, open for the length of its `async with` block.

    With no `data_dir`, nothing outlives the block. `bootstrap` is one seed or several, each `host:port` or
    `dns:NAME`, or `PUBLIC_NETWORK`; with none, this is the first node of a network of your own. Port 0 in
    `listen` is the data folder's last port if that is free, and else any. `announce` replaces the
    addresses that would be detected and published.

    `network_key`, text of at least 32 characters, makes the network private: only nodes with the same key
    can join it or read its traffic.

    `turn` gives relays, for where there is no direct path. `port_mapping` asks the router to forward the
    port. `hubs` are the URLs of hubs to be called through, in place of those that would be found. The node
    is itself a hub, on TCP at its port's number, unless `serve_hub` is false; an `SSLContext` makes that
    `wss`.
    """

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        *,
        bootstrap: str | Iterable[str] = (),
        network_key: str | None = None,
        listen: str = ":0",
        announce: str | Iterable[str] = (),
        transport: Transport | None = None,
        turn: TurnServer | str | Iterable[TurnServer | str] | None = (),
        port_mapping: bool = False,
        hubs: str | Iterable[str] = (),
        serve_hub: bool | ssl.SSLContext = True,
    ) -> None:
        if not isinstance(serve_hub, bool | ssl.SSLContext):
            raise TypeError(
                f"`serve_hub` is True, False or an SSLContext, not {serve_hub!r:.80}. "
                "A hub to use goes in `hubs`."
            )
        if isinstance(serve_hub, ssl.SSLContext) and serve_hub.protocol is ssl.PROTOCOL_TLS_CLIENT:
            raise ValueError(
                "`serve_hub` has a client's SSLContext. Use PROTOCOL_TLS_SERVER, and load a certificate."
            )
        if not isinstance(port_mapping, bool):
            raise TypeError(f"`port_mapping` is True or False, not {port_mapping!r:.80}.")
        if not isinstance(transport, Transport | None):
            raise TypeError(
                f"`transport` is an instance of a2al.transports.Transport, not {transport!r:.80}."
            )
        if isinstance(data_dir, str) and re.fullmatch(r"|([\d.]*|localhost):\d+", data_dir):
            raise ValueError(f"`data_dir` is a folder or None, and {data_dir!r} is empty or an address.")
        seeds = Seeds(bootstrap)
        key = None if network_key is None else NetworkKey(network_key)
        if key and PUBLIC_NETWORK in seeds.given:
            raise ValueError(
                "The public network has no `network_key`. Leave it out, or give seeds of your own."
            )
        self._settings = Settings(
            folder_of(data_dir),
            seeds,
            parse_address(listen),
            announced_addresses(announce),
            transport or UDPTransport(),
            current_environment.get(),
            turn_servers(turn),
            serve_hub,
            chosen_hubs(hubs),
            port_mapping,
            key,
        )
        self._process = OwningProcess()
        self._block: AbstractAsyncContextManager[None] | None = None
        self._open: tuple[NodeServices, AgentRegistry] | None = None

    async def __aenter__(self) -> Self:
        if self._block is not None:
            self._process.check()
            raise RuntimeError("This node is open already.")
        self._process, self._loop = OwningProcess(), EventLoopHandle()
        self._block = self._run()
        try:
            await self._block.__aenter__()
        finally:
            if self._open is None:
                self._block = None
        return self

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        assert self._block is not None
        self._loop.resume_in_child()
        try:
            return await self._block.__aexit__(error_type, error, traceback)
        finally:
            self._block = self._open = None

    @property
    def address(self) -> str:
        """`host:port`, for another node's `bootstrap`."""
        services = self._services
        host, port = services.bound
        if self._settings.announce or scope(host) is Scope.NOWHERE:
            return format_address(next(iter(services.dht.machine.endpoints), ("127.0.0.1", port)))
        return format_address(services.bound)

    async def agent(self, name: str, *, identity: Identity | None = None) -> Agent:
        """The agent of this name: made the first time, and loaded ever after. It is kept published.

        `identity` brings in an existing AID, or a newer key for this agent's. With live seeds the agent
        can be called as soon as this returns; dead seeds delay it by two seconds at most.
        """
        return await self._registry.get(name, identity)

    async def agents(self) -> list[Agent]:
        """Every agent, oldest first."""
        return list(self._registry.agents.values())

    async def remove_agent(self, name: str) -> None:
        """Withdraw an agent's listings, and delete its keys and rules. Its master key's file stays."""
        await self._registry.remove(name)

    async def backup(self, folder: str | os.PathLike[str]) -> None:
        """Copy the data folder, as it is at one moment, to a new or empty folder. A node can open the copy.

        It has the master keys and the node's own copies of objects, but no file that was put where it lies.
        The folder appears only once it is whole. One that holds anything raises `FileExistsError`.
        """
        await self._back_up(user_path(folder, "folder"), None)

    async def status(self) -> NodeStatus:
        """Its addresses, peers and connections, and why any peer was not reached."""
        services = self._services
        dht = services.dht.machine
        relay = services.traversal.relay.address
        return NodeStatus(
            services.aid,
            [f"quic://{format_address(address)}" for address in dht.endpoints],
            services.dht.peers,
            dht.records_held,
            [_status_of(connection) for connection in services.quic.machine.connections],
            dht.address_discovery.apparent_kind,
            [hub.url for hub in dht.address_discovery.hubs],
            format_address(relay) if relay else None,
            [
                Unreached(peer, *failure)
                for peer, failure in reversed(services.delivery_network.dialler.failures.items())
            ],
            services.clock.offset_s if services.clock.is_wrong else None,
        )

    async def _back_up(self, target: Path, add_to: Callable[[Path], object] | None) -> None:
        if (services := self._services).folder is None:
            raise StorageFailed("This node has no data folder to back up. Give it a `data_dir`.")
        await back_up(services.store, services.folder, target, services.environment, add_to)

    @property
    def _services(self) -> NodeServices:
        return self._opened()[0]

    @property
    def _registry(self) -> AgentRegistry:
        return self._opened()[1]

    def _opened(self) -> tuple[NodeServices, AgentRegistry]:
        if self._open is None:
            raise NodeClosed("The node is not open. Use it inside `async with a2al.Node(...) as node`.")
        self._open[0].tasks.check_open()
        return self._open

    @asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        with self._loop.not_inherited():
            async with start_services(self._settings) as services:
                registry = AgentRegistry(services)
                async with registry.closing():
                    await registry.load()
                    self._open, clean = (services, registry), False
                    try:
                        yield
                        clean = not services.tasks.process.is_another
                    finally:
                        await run_shielded(lambda: registry.stop_serving(gently=clean))
                    if clean:
                        await registry.let_messages_leave()
                        await services.handover.leave(services.quic)


def _status_of(connection: Connection) -> ConnectionStatus:
    is_local = connection.address == SAME_NODE
    return ConnectionStatus(
        connection.local,
        connection.peer.aid,
        None if is_local else format_address(connection.address),
        connection.dialled,
        connection.round_trip_s,
        "local" if is_local else "direct" if connection.is_direct else "relay",
    )
