"""`Node`, which has one port, one data folder and any number of agents, and the values that describe it."""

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
from a2al._runtime.startup import NodeServices, NodeSettings, start_services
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
    """One connection of a node's, on which the peer has proved its AID.

    Attributes:
        agent: The AID at our end, which is an agent's or the node's own.
        peer: The AID at the other end.
        address: The peer's `host:port`, or None if both ends are on this node.
        dialled: Whether our end opened the connection.
        round_trip_s: The estimated round-trip time, in seconds.
        path: `local` if both ends are on this node, `relay` if the connection goes through a TURN server,
            and otherwise `direct`.
    """

    agent: AID
    peer: AID
    address: str | None
    dialled: bool
    round_trip_s: float
    path: Literal["local", "direct", "relay"]


@final
@frozen
class Unreached:
    """A peer that the node's last attempt to connect did not reach.

    Attributes:
        peer: The peer's AID.
        reason: The error's message, which says what went wrong and what to do.
        at: The Unix time of the failure.
    """

    peer: AID
    reason: str
    at: float


@final
@frozen
class NodeStatus:
    """The state of a node at one moment, from `Node.status`.

    Attributes:
        aid: The node's own AID, with which it takes part in the network. It serves nothing.
        endpoints: The addresses that it publishes, as `quic://host:port`.
        peers: How many DHT nodes answer it. With none, it is alone.
        records_held: How many DHT records it holds.
        connections: The open connections of the node and all its agents.
        nat: The kind of NAT that it seems to be behind.
        hubs: The URLs of the hubs through which its agents can be called.
        relay: The `host:port` that its TURN server has given it, if any.
        unreached: The peers that it failed to reach, the latest first. One leaves the list once reached.
        clock_offset_s: None, unless peers say that this machine's clock is wrong by over five minutes. It is
            then the number of seconds that they would add to the clock.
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
    """A full A2AL node: one UDP port, one data folder, and any number of agents.

    The node runs for the length of its `async with` block, and leaves nothing running afterwards. Outside the
    block, its methods and its agents' raise `NodeClosed`. A block that ends normally gives open calls two
    seconds to end, and queued messages time to leave. An exception closes the node at once.

    Entering the block raises `DataDirInUse` if another node has the data folder open, `StorageFailed` if the
    folder cannot be used, and `OSError` if the node cannot listen on its address.

    Args:
        data_dir: The folder in which the node keeps all that it must remember. It is made if need be. With
            None, nothing outlives the block, and so agents get new AIDs on every run.
        bootstrap: One seed or several, through which the node joins a network. Each is `host:port`,
            `dns:NAME` or `PUBLIC_NETWORK`. With none, this is the first node of a network of your own.
        network_key: A secret of at least 32 characters, which makes the network private. Only nodes with the
            same key can join it or read its traffic.
        listen: The `host:port` to listen on. An empty host means every interface. Port 0 means the port that
            the data folder last used, if that is free, and otherwise any.
        announce: One `host:port` or several, to publish in place of the addresses that would be detected.
        transport: What carries the node's datagrams. The default is `UDPTransport()`.
        turn: One TURN server or several, to relay through where there is no direct path.
        port_mapping: Whether to ask the router to forward the port.
        hubs: The URLs of the hubs to be called through, in place of those that would be found.
        serve_hub: Whether the node is itself a hub for others, on TCP at its port's number. A server's
            `SSLContext` makes that hub `wss`.

    Raises:
        ValueError: An address, a URL or the key is not valid, `network_key` is given with `PUBLIC_NETWORK`,
            or `serve_hub` is a client's context.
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
        _check_serve_hub(serve_hub)
        if not isinstance(port_mapping, bool):
            raise TypeError(f"`port_mapping` is True or False, not {port_mapping!r:.80}.")
        if not isinstance(transport, Transport | None):
            raise TypeError(
                f"`transport` is an instance of a2al.transports.Transport, not {transport!r:.80}."
            )
        # `Node(":4121")` is an easy slip, and would otherwise make a folder of that name.
        if isinstance(data_dir, str) and re.fullmatch(r"|([\d.]*|localhost):\d+", data_dir):
            raise ValueError(f"`data_dir` is a folder or None, and {data_dir!r} is empty or an address.")
        seeds = Seeds(bootstrap)
        key = None if network_key is None else NetworkKey(network_key)
        if key and PUBLIC_NETWORK in seeds.given:
            raise ValueError(
                "The public network has no `network_key`. Leave it out, or give seeds of your own."
            )
        self._settings = NodeSettings(
            folder=folder_of(data_dir),
            seeds=seeds,
            listen=parse_address(listen),
            announce=announced_addresses(announce),
            transport=transport or UDPTransport(),
            environment=current_environment.get(),
            turn=turn_servers(turn),
            serve_hub=serve_hub,
            hubs=chosen_hubs(hubs),
            port_mapping=port_mapping,
            network_key=key,
        )
        self._process = OwningProcess()
        self._block: AbstractAsyncContextManager[None] | None = None  # `_run`, from when it is entered
        self._open_registry: AgentRegistry | None = None  # from when the node has finished opening

    async def __aenter__(self) -> Self:
        if self._block is not None:
            self._process.check()
            raise RuntimeError("This node is open already.")
        self._process = OwningProcess()  # afresh, since a node may be made before a fork and opened after it
        self._loop = EventLoopHandle()
        self._block = self._run()
        try:
            await self._block.__aenter__()
        finally:
            if self._open_registry is None:  # it failed to open, and may be tried again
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
            self._block = None
            self._open_registry = None

    @property
    def address(self) -> str:
        """The node's `host:port`, to give to another node as its `bootstrap`."""
        services = self._services
        host, port = services.bound
        listens_everywhere = scope(host) is Scope.NOWHERE  # and so its bound address cannot be dialled
        if self._settings.announce or listens_everywhere:
            published = services.dht.machine.endpoints
            return format_address(next(iter(published), ("127.0.0.1", port)))
        return format_address(services.bound)

    async def agent(self, name: str, *, identity: Identity | None = None) -> Agent:
        """Get the agent of this name, making it if the node has none.

        The node keeps the agent in its data folder, and keeps it published. If the seeds are up, others can
        call it as soon as this returns. Seeds that are down delay the return by two seconds at most.

        Args:
            name: What this node calls the agent, in 1 to 200 printable characters.
            identity: For a new agent, an existing identity to use in place of a new AID. For one that the
                node has, a newer key for the same AID, which it changes to as `Agent.rotate` would.

        Returns:
            The agent.

        Raises:
            ValueError: The name is empty, too long or not printable.
            InvalidIdentity: The identity has expired, is dated ahead or has been superseded. Or its AID is
                not this agent's, or is on the node under another name.
            StorageFailed: The agent or its master key could not be saved.
        """
        return await self._registry.get_or_add(name, identity)

    async def agents(self) -> list[Agent]:
        """List all of the node's agents, the oldest first."""
        return list(self._registry.agents.values())

    async def remove_agent(self, name: str) -> None:
        """Stop an agent's service, withdraw its listings, and delete it from the node.

        Its operational keys, access rules, messages, contacts, rooms and copies of objects go with it. The
        file of its master key stays, since that may be the only copy.

        Args:
            name: The agent's name on this node.

        Raises:
            LookupError: The node has no agent of this name.
            StorageFailed: The change could not be saved.
        """
        await self._registry.remove(name)

    async def backup(self, folder: str | os.PathLike[str]) -> None:
        """Copy the data folder as it is at one moment, while the node keeps running.

        A node can open the copy as its `data_dir`. It has the database, the master keys, and the node's own
        copies of objects. It lacks the files of yours that `objects` serves in place. Every key in it is
        unencrypted, so only its owner may read it.

        Args:
            folder: Where the copy goes, which is a new or empty folder. It appears only once it is whole.

        Raises:
            FileExistsError: `folder` exists, and is not an empty folder.
            ValueError: `folder` is inside the data folder.
            StorageFailed: The copy could not be written, or the node has no data folder.
        """
        await self._back_up(user_path(folder, "folder"), add_files=None)

    async def status(self) -> NodeStatus:
        """Report the node's addresses, peers and connections, and why any peer was not reached."""
        services = self._services
        dht = services.dht.machine
        relay = services.traversal.relay.address
        failures = reversed(services.dialler.failures.items())
        return NodeStatus(
            aid=services.aid,
            endpoints=[f"quic://{format_address(address)}" for address in dht.endpoints],
            peers=services.dht.peers,
            records_held=dht.records_held,
            connections=[_status_of(connection) for connection in services.quic.machine.connections],
            nat=dht.address_discovery.apparent_kind,
            hubs=[hub.url for hub in dht.address_discovery.hubs],
            relay=format_address(relay) if relay else None,
            unreached=[Unreached(peer, reason, at) for peer, (reason, at) in failures],
            clock_offset_s=services.clock.offset_s if services.clock.is_wrong else None,
        )

    async def _back_up(self, target: Path, add_files: Callable[[Path], object] | None) -> None:
        services = self._services
        if services.folder is None:
            raise StorageFailed("This node has no data folder to back up. Give it a `data_dir`.")
        await back_up(services.store, services.folder, target, services.environment, add_files)

    @property
    def _registry(self) -> AgentRegistry:
        """The node's agents. Every method gets at the node through here, and so checks that it is open."""
        if self._open_registry is None:
            raise NodeClosed("The node is not open. Use it inside `async with a2al.Node(...) as node`.")
        self._open_registry.node_services.tasks.check_open()
        return self._open_registry

    @property
    def _services(self) -> NodeServices:
        return self._registry.node_services

    @asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        """Open the node, run the user's block, and close the node."""
        with self._loop.not_inherited():
            async with start_services(self._settings) as services:
                registry = AgentRegistry(services)
                async with registry.closing():
                    await registry.load()
                    self._open_registry = registry
                    is_graceful = False
                    try:
                        yield
                        # A forked child has neither the sockets nor the disk to finish anything with.
                        is_graceful = not services.tasks.process.is_another
                    finally:
                        # The users' apps are shut down even after an exception or a cancellation.
                        await run_shielded(lambda: registry.stop_serving(gracefully=is_graceful))
                    if is_graceful:
                        await registry.flush_outgoing()
                        await services.handover.leave(services.quic)


def _check_serve_hub(serve_hub: object) -> None:
    if not isinstance(serve_hub, bool | ssl.SSLContext):
        raise TypeError(
            f"`serve_hub` is True, False or an SSLContext, not {serve_hub!r:.80}. "
            "A hub to use goes in `hubs`."
        )
    if isinstance(serve_hub, ssl.SSLContext) and serve_hub.protocol is ssl.PROTOCOL_TLS_CLIENT:
        raise ValueError(
            "`serve_hub` has a client's SSLContext. Use PROTOCOL_TLS_SERVER, and load a certificate."
        )


def _status_of(connection: Connection) -> ConnectionStatus:
    path: Literal["local", "direct", "relay"]
    if connection.address == SAME_NODE:
        address = None
        path = "local"
    else:
        address = format_address(connection.address)
        path = "direct" if connection.is_direct else "relay"
    return ConnectionStatus(
        agent=connection.local,
        peer=connection.peer.aid,
        address=address,
        dialled=connection.dialled,
        round_trip_s=connection.round_trip_s,
        path=path,
    )
