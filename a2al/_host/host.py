"""A `HostContext` is a node with what the host keeps beside it: settings, TCP services and tunnels."""

import logging
import os
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup, TaskStatus
from attrs import Factory, define

from a2al import AID, Agent, AlreadyServing, InvalidAID, Node, Tunnel
from a2al._host.cancellation import cancel_when
from a2al._host.errors import Refusal
from a2al._host.settings import FILES_FOLDER, HostSettings
from a2al._runtime import network_admin, node_admin
from a2al._runtime.node_admin import open_task_group
from a2al._runtime.objects.objects_admin import path_text
from a2al._runtime.service import service_admin
from a2al._runtime.service.service_admin import TrafficMeter

logger = logging.getLogger("a2al.host")

TUNNELS_MAX = 256
IDLE_CHECK_INTERVAL_S = 1.0


class _Binding(NamedTuple):
    """An address, and the service that the library made for it, by which a replacement is noticed."""

    address: str
    service: object


class ServiceBindings:
    """The TCP service that stands behind each agent, saved in the host's settings.

    The library forgets a service when its node closes, and a host must not. `api_port` may not be bound, or
    an agent's callers could command the host.
    """

    def __init__(self, node: Node, settings: HostSettings, api_port: int) -> None:
        self._api_port = api_port
        self._node = node
        self._settings = settings
        self._serving: dict[Agent, _Binding] = {}
        self._lock = anyio.Lock()

    def address_of(self, agent: Agent) -> str:
        """Return the address of the agent's TCP service, or "" for none.

        It is also empty if the program has since stopped that service, or put its own there.
        """
        binding = self._serving.get(agent)
        current = _current_service(agent)
        return binding.address if binding and binding.service is current else ""

    def check(self, service: str) -> str:
        """Return a service's address as `host:port`, or "" for none. Raise `ValueError` if it is unfit."""
        address = service.strip().removeprefix("http://").removesuffix("/")
        if not address:
            return ""
        if "/" in address:
            raise ValueError(f"`service_tcp` is a plain host:port, with no path or TLS, not {service!r:.80}.")
        host, port = network_admin.parse_address(address)
        if not port:
            raise ValueError("Port 0 cannot be a service.")
        if port == self._api_port:
            raise ValueError(f"Port {port} cannot be a service, since this API has it.")
        return address if host else f"127.0.0.1:{port}"

    async def restore(self) -> None:
        """Bind the services that the settings remember."""
        for agent in await self._node.agents():
            try:
                await self._serve(agent, self.check(self._settings.services.get(str(agent.aid), "")))
            except (AlreadyServing, ValueError) as error:
                logger.warning("The TCP service of %r is not put back. %s", agent.name, error)

    async def bind(self, agent: Agent, service: str) -> None:
        """Put a TCP service behind an agent, and save that. An empty `service` unbinds.

        A service that the program itself serves is never replaced.
        """
        address = self.check(service)
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if address != self.address_of(agent):
                    await self._stop(agent)
                    await self._serve(agent, address)
                services = self._settings.services | {str(agent.aid): address}
                self._settings.services = {aid: bound for aid, bound in services.items() if bound}
                await anyio.to_thread.run_sync(self._settings.save, network_admin.folder(self._node))

    async def save_settings(self) -> None:
        """Save another change to the host's settings, which must not be written at the same time as ours."""
        async with self._lock:
            await anyio.to_thread.run_sync(self._settings.save, network_admin.folder(self._node))

    async def release(self) -> None:
        """Stop the services, and go on remembering them."""
        with anyio.CancelScope(shield=True):
            async with self._lock, anyio.create_task_group() as group:
                for agent in list(self._serving):
                    group.start_soon(self._stop, agent)

    async def _stop(self, agent: Agent) -> None:
        if self.address_of(agent):
            await agent.stop_serving()
        self._serving.pop(agent, None)

    async def _serve(self, agent: Agent, address: str) -> None:
        if address:
            await agent.serve_tcp(*network_admin.parse_address(address))
            self._serving[agent] = _Binding(address, _current_service(agent))


def _current_service(agent: Agent) -> object:
    return service_admin.current_service(network_admin.service(agent))


@define
class HostTunnel:
    """A local port that leads to a peer's service, and outlasts the call that opened it.

    `port` is 0 until it is open. One that is for `one_session` is not listed, and ends with that session.
    """

    local: AID
    peer: AID
    idle_max_s: float
    one_session: bool
    id: str = Factory(lambda: secrets.token_hex(8))
    port: int = 0
    meter: TrafficMeter = Factory(TrafficMeter)
    scope: anyio.CancelScope = Factory(anyio.CancelScope)
    closed: anyio.Event = Factory(anyio.Event)

    @property
    def active_at(self) -> float:
        return self.meter.moved_at or self.meter.began_at

    @property
    def is_finished(self) -> bool:
        """Whether it has no connection, and has either been idle too long or had its one session."""
        if self.meter.begun != self.meter.ended:
            return False
        if self.one_session and self.meter.ended > 0:
            return True
        return anyio.current_time() - self.active_at > self.idle_max_s


class TunnelManager:
    """The host's open tunnels. Each has a task, which runs until it is closed or goes unused."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._open: dict[str, HostTunnel] = {}

    def listed(self) -> list[HostTunnel]:
        return [tunnel for tunnel in self._open.values() if tunnel.port and not tunnel.one_session]

    def get(self, id: str) -> HostTunnel:
        if id not in self._open:
            raise Refusal(404, "tunnel not found", "It has been closed, or went unused for too long.")
        return self._open[id]

    async def open(
        self, tunnel: HostTunnel, make: Callable[[TrafficMeter], AbstractAsyncContextManager[Tunnel]]
    ) -> None:
        """Start a tunnel's task, and return once its port is open. `make` opens the library's tunnel."""

        async def run(task_status: TaskStatus[None]) -> None:
            try:
                with tunnel.scope:
                    async with make(tunnel.meter) as opened:
                        tunnel.port = opened.port
                        task_status.started()
                        while not tunnel.is_finished:  # noqa: ASYNC110, because idleness gives no signal
                            await anyio.sleep(IDLE_CHECK_INTERVAL_S)
            finally:
                del self._open[tunnel.id]
                tunnel.closed.set()

        if len(self._open) >= TUNNELS_MAX:
            raise Refusal(409, "too many tunnels", f"{TUNNELS_MAX} are open. Close some.", limit=TUNNELS_MAX)
        self._open[tunnel.id] = tunnel
        await self._tasks.start(run)

    def cancel_those_of(self, local: AID) -> None:
        """Close a local agent's tunnels, without waiting for them."""
        for tunnel in self._open.values():
            if tunnel.local == local and tunnel.port:
                tunnel.scope.cancel()

    async def close(self, id: str) -> None:
        tunnel = self.get(id)
        tunnel.scope.cancel()
        await tunnel.closed.wait()


@define
class HostContext:
    """A node and what the host keeps beside it. Every operation is given this as `host`.

    `files` is the one folder whose files callers may name. `config` is what `a2al run` was given.
    """

    node: Node
    settings: HostSettings
    files: Path | None
    bindings: ServiceBindings
    tunnels: TunnelManager
    config: dict[str, object] = Factory(dict)
    began_at: float = Factory(anyio.current_time)
    stopping: anyio.Event = Factory(anyio.Event)

    async def agent(self, aid_or_name: str) -> Agent:
        """Return the local agent with that AID or name.

        An AID means only itself, whatever another agent is named.
        """
        agents = await self.node.agents()
        try:
            aid = AID(aid_or_name)
        except InvalidAID:
            if named := [agent for agent in agents if agent.name == aid_or_name]:
                return named[0]
            raise
        if found := [agent for agent in agents if agent.aid == aid]:
            return found[0]
        raise Refusal(404, "not found", f"{aid} is not one of this node's agents.", code="agent_not_found")

    def path(self, given: str) -> Path:
        """Return a caller's path with its links followed, or refuse it if it is outside `files`.

        A relative path starts in `files`.
        """
        if self.files is None:
            raise Refusal(
                400, "files_root is not set", "This server was given no folder, so it takes no paths."
            )
        given = path_text(given or ".", "path")
        path = Path(os.path.realpath(self.files / os.path.expanduser(given)))
        data = network_admin.folder(self.node)
        has_links = any(map(os.path.islink, [path, *path.parents]))  # none is followed beyond one that loops
        is_private = data is not None and _is_node_file(path, data.resolve())
        if has_links or is_private or not path.is_relative_to(self.files):
            detail = f"Files must be inside {self.files}, and none of the node's own."
            raise Refusal(403, "path outside files_root", detail)
        return path

    async def wait_for_write(self, since: int, timeout_s: float) -> None:
        """Wait until the node has stored something since that count of `writes`, or the host is stopping."""
        async with cancel_when(self.stopping.wait):
            with anyio.move_on_after(timeout_s):
                await node_admin.written(self.node, since)


def _is_node_file(path: Path, data: Path) -> bool:
    """Return whether a path is in the data folder, and outside its `files`.

    The folder is known by its identity, since some file systems take any case of a name.
    """
    places = filter(os.path.exists, [path, *path.parents])
    return any(map(data.samefile, places)) and not path.is_relative_to(data / FILES_FOLDER)


@asynccontextmanager
async def open_host(
    node: Node, settings: HostSettings, files: Path | None, api_port: int = 0
) -> AsyncIterator[HostContext]:
    """Bind the TCP services that `settings` remembers. They and all tunnels end with the block."""
    if files:
        files = files.expanduser().resolve()  # noqa: ASYNC240
        files.mkdir(mode=0o700, parents=True, exist_ok=True)
    async with open_task_group() as tasks:
        host = HostContext(
            node, settings, files, ServiceBindings(node, settings, api_port), TunnelManager(tasks)
        )
        await host.bindings.restore()
        try:
            yield host
        finally:
            host.stopping.set()
            await host.bindings.release()
