"""The node: one port, one data folder, and any number of agents."""

import os
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from types import TracebackType
from typing import Self, final

import anyio
from attrs import frozen

from a2al._agent import Agent
from a2al._errors import NodeClosed
from a2al._household import Household
from a2al._identity import Identity
from a2al._net.quic import SAME_NODE
from a2al._net.seeds import Seeds, announced_addresses
from a2al._system import current_system
from a2al._wiring import Settings, Wiring, wire_up
from a2al.core.addresses import Scope, format_address, parse_address, scope
from a2al.core.identity.aid import AID
from a2al.transports import Transport, UDPTransport

LINGER_S = 2.0


@final
@frozen
class ConnectionStatus:
    """One verified connection. `address` is None between two agents of this node."""

    agent: AID
    peer: AID
    address: str | None
    dialled: bool
    round_trip_s: float


@final
@frozen
class NodeStatus:
    """A node at one moment. `peers` counts the DHT nodes that answer it; with none it is alone."""

    aid: AID
    endpoints: list[str]
    peers: int
    records_held: int
    connections: list[ConnectionStatus]


@final
class Node:
    """A full A2AL node, open for the length of its `async with` block.

    With no `data_dir`, nothing outlives the block. `bootstrap` is one seed or several, each `host:port` or
    `dns:NAME`, or `PUBLIC_NETWORK`; with none, this is the first node of a private network. Port 0 in
    `listen` is the data folder's last port if that is free, and else any. `announce` replaces the
    addresses that would be detected and published.
    """

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        *,
        bootstrap: str | Iterable[str] = (),
        listen: str = ":0",
        announce: str | Iterable[str] = (),
        transport: Transport | None = None,
    ) -> None:
        if isinstance(data_dir, str) and re.fullmatch(r"|([\d.]*|localhost):\d+", data_dir):
            raise ValueError(f"`data_dir` is a folder or None, and {data_dir!r} is empty or an address.")
        self._settings = Settings(
            None if data_dir is None else Path(data_dir).expanduser().absolute(),
            Seeds(bootstrap),
            parse_address(listen),
            announced_addresses(announce),
            transport or UDPTransport(),
            current_system.get(),
        )
        self._block: AbstractAsyncContextManager[None] | None = None
        self._open: tuple[Wiring, Household] | None = None

    async def __aenter__(self) -> Self:
        if self._block is not None:
            raise RuntimeError("This node is open already.")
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
        try:
            return await self._block.__aexit__(error_type, error, traceback)
        finally:
            self._block = self._open = None

    @property
    def address(self) -> str:
        """`host:port`, for another node's `bootstrap`."""
        wiring = self._wiring
        host, port = wiring.bound
        if self._settings.announce or scope(host) is Scope.NOWHERE:
            return format_address(next(iter(wiring.dht.machine.endpoints), ("127.0.0.1", port)))
        return format_address(wiring.bound)

    async def agent(self, name: str, *, identity: Identity | None = None) -> Agent:
        """The agent of this name: made the first time, and loaded ever after. It is kept published.

        `identity` brings in an existing AID, or a newer key for this agent's. With live seeds the agent
        can be called as soon as this returns; dead seeds delay it by two seconds at most.
        """
        return await self._household.get(name, identity)

    async def agents(self) -> list[Agent]:
        """Every agent, oldest first."""
        return list(self._household.agents.values())

    async def remove_agent(self, name: str) -> None:
        """Withdraw an agent's listings, and delete its keys and rules. Its master key's file stays."""
        await self._household.remove(name)

    async def status(self) -> NodeStatus:
        wiring = self._wiring
        dht = wiring.dht.machine
        connections = [
            ConnectionStatus(
                connection.local,
                connection.peer.aid,
                None if connection.address == SAME_NODE else format_address(connection.address),
                connection.dialled,
                connection.engine.round_trip_s,
            )
            for connection in wiring.quic.machine.connections
        ]
        endpoints = [f"quic://{format_address(address)}" for address in dht.endpoints]
        return NodeStatus(wiring.aid, endpoints, len(dht.contacts), dht.records_held, connections)

    @property
    def _wiring(self) -> Wiring:
        return self._opened()[0]

    @property
    def _household(self) -> Household:
        return self._opened()[1]

    def _opened(self) -> tuple[Wiring, Household]:
        if self._open is None:
            raise NodeClosed("The node is not open. Use it inside `async with a2al.Node(...) as node`.")
        self._open[0].tasks.check_open()
        return self._open

    @asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        async with wire_up(self._settings) as wiring:
            household = Household(wiring)
            async with household.closing():
                await household.load()
                self._open, clean = (wiring, household), False
                try:
                    yield
                    clean = True
                finally:
                    with anyio.CancelScope(shield=True):
                        await household.stop_serving(gently=clean)
                with anyio.move_on_after(LINGER_S):
                    await household.let_messages_leave()
                    await wiring.quic.flushed()
