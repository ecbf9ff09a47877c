"""A node from when it has opened in this process until it closes. `Node` passes its calls to it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import anyio

from a2al._base.errors import StorageFailed
from a2al._base.forks import OwningProcess
from a2al._net.silence import answers_delivered
from a2al._runtime.agent import Agent
from a2al._runtime.backup import back_up
from a2al._runtime.keys.identity import Identity
from a2al._runtime.registry import AgentRegistry
from a2al._runtime.startup import NodeSettings, start_services
from a2al._runtime.status import NodeStatus, read_status
from a2al.core.addresses import Scope, format_address, scope


class RunningNode:
    """What lies behind the methods of `Node`, which document it."""

    def __init__(self, settings: NodeSettings, registry: AgentRegistry) -> None:
        self._settings = settings
        self._registry = registry

    @property
    def registry(self) -> AgentRegistry:
        """The node's agents. Every method gets at the node through here, and so checks that it is open."""
        self._registry.node_services.tasks.check_open()
        return self._registry

    @property
    def address(self) -> str:
        services = self.registry.node_services
        host, port = services.bound
        listens_everywhere = scope(host) is Scope.NOWHERE  # and so its bound address cannot be dialled
        if self._settings.announce or listens_everywhere:
            published = services.dht.machine.endpoints
            return format_address(next(iter(published), ("127.0.0.1", port)))
        return format_address(services.bound)

    async def agent(self, name: str, identity: Identity | None) -> Agent:
        return await self.registry.get_or_add(name, identity)

    async def agents(self) -> list[Agent]:
        return list(self.registry.agents.values())

    async def remove_agent(self, name: str) -> None:
        await self.registry.remove(name)

    async def back_up(self, target: Path, add_files: Callable[[Path], object] | None = None) -> None:
        services = self.registry.node_services
        if services.folder is None:
            raise StorageFailed("This node has no data folder to back up. Give it a `data_dir`.")
        await back_up(services.store, services.folder, target, services.environment, add_files)

    async def status(self) -> NodeStatus:
        watchers = [agent._services.duplicate_watcher for agent in self.registry.agents.values()]
        duplicates = [watcher.duplicate for watcher in watchers if watcher.duplicate]
        return await read_status(self.registry.node_services, duplicates)


async def finish_outgoing(registry: AgentRegistry, deadline: float) -> None:
    """Let what a closing node has sent leave, and hand on what it holds for others.

    Uploads to mailboxes, and the fetches that its last messages cause, have until the `deadline`.
    """
    services = registry.node_services
    registry.hurry_uploads(deadline)
    await registry.flush_outgoing()
    with anyio.CancelScope(deadline=deadline):
        await registry.wait_for_uploads()
        await registry.wait_for_recipients()
    await services.handover.leave(services.quic)


@asynccontextmanager
async def load_node(settings: NodeSettings) -> AsyncIterator[RunningNode]:
    """Open a node with its stored agents. It closes at once when the block ends."""
    async with start_services(settings) as services:
        registry = AgentRegistry(services)
        async with registry.closing():
            await registry.load(is_shared=settings.is_shared)
            services.start_receiving()
            yield RunningNode(settings, registry)


@asynccontextmanager
async def run_node(settings: NodeSettings) -> AsyncIterator[RunningNode]:
    """Open a node that is not shared, and close it gracefully if the block ends normally."""
    async with load_node(settings) as running:
        registry = running.registry
        async with winding_down(settings, registry.stop_serving, partial(_finish, registry)):
            yield running


@asynccontextmanager
async def winding_down(
    settings: NodeSettings,
    stop_serving: Callable[[float], Awaitable[None]],
    finish: Callable[[float], Awaitable[None]],
) -> AsyncIterator[None]:
    """When the block ends, stop the services, with the seconds of grace that they have.

    If it has ended normally, then `finish`, with the deadline for whatever else is in progress.
    """
    process = OwningProcess()
    is_graceful = False
    try:
        yield
        # A forked child has neither the sockets nor the disk to finish anything with.
        is_graceful = not process.is_another
    finally:
        # The users' apps are shut down even after an exception or a cancellation.
        grace_s = settings.shutdown_timeout_s if is_graceful else 0
        deadline = anyio.current_time() + grace_s
        await stop_serving(grace_s)
    if is_graceful:
        await finish(deadline)


async def _finish(registry: AgentRegistry, deadline: float) -> None:
    registry.hurry_uploads(deadline)
    with anyio.CancelScope(deadline=deadline):
        await registry.wait_for_transfers()
        await answers_delivered(registry.node_services.quic)
    await finish_outgoing(registry, deadline)
