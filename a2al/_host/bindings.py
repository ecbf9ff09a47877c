"""Which TCP service stands behind each agent. The library forgets that at its close, and a host must not."""

import logging

import anyio

from a2al import Agent, AlreadyServing, Node
from a2al._host.settings import Settings
from a2al._runtime import network_admin
from a2al._runtime.service import service_admin

logger = logging.getLogger("a2al.host")


class Bindings:
    """`api_port` may not be bound, or an agent's callers could command the host."""

    def __init__(self, node: Node, settings: Settings) -> None:
        self.api_port = 0
        self._node = node
        self._settings = settings
        self._serving: dict[Agent, tuple[str, object]] = {}
        self._lock = anyio.Lock()

    def of(self, agent: Agent) -> str:
        """Empty also if the program has since stopped that service, or put its own there."""
        address, service = self._serving.get(agent, ("", None))
        return (
            address if service is service_admin.current_service(network_admin.service_server(agent)) else ""
        )

    def check(self, service: str) -> str:
        """Return it as `host:port`, or empty for none."""
        if not (address := service.strip().removeprefix("http://").removesuffix("/")):
            return ""
        if "/" in address:
            raise ValueError(f"`service_tcp` is a plain host:port, with no path or TLS, not {service!r:.80}.")
        host, port = network_admin.parse_address(address)
        if not port or port == self.api_port:
            raise ValueError(f"Port {port} cannot be a service{', since this API has it' * bool(port)}.")
        return address if host else f"127.0.0.1:{port}"

    async def restore(self) -> None:
        for agent in await self._node.agents():
            try:
                await self._serve(agent, self.check(self._settings.services.get(str(agent.aid), "")))
            except (AlreadyServing, ValueError) as error:
                logger.warning("The TCP service of %r is not put back. %s", agent.name, error)

    async def bind(self, agent: Agent, service: str) -> None:
        """An empty `service` unbinds. One that the program itself serves is never replaced."""
        address = self.check(service)
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if address != self.of(agent):
                    await self._stop(agent)
                    await self._serve(agent, address)
                services = self._settings.services | {str(agent.aid): address}
                self._settings.services = {aid: bound for aid, bound in services.items() if bound}
                await anyio.to_thread.run_sync(self._settings.save, network_admin.folder(self._node))

    async def save_settings(self) -> None:
        """For another change to the host's settings, which must not be written at the same time as ours."""
        async with self._lock:
            await anyio.to_thread.run_sync(self._settings.save, network_admin.folder(self._node))

    async def release(self) -> None:
        """Stop the services, and go on remembering them."""
        with anyio.CancelScope(shield=True):
            async with self._lock, anyio.create_task_group() as group:
                for agent in list(self._serving):
                    group.start_soon(self._stop, agent)

    async def _stop(self, agent: Agent) -> None:
        if self.of(agent):
            await agent.stop_serving()
        self._serving.pop(agent, None)

    async def _serve(self, agent: Agent, address: str) -> None:
        if address:
            await agent.serve_tcp(*network_admin.parse_address(address))
            self._serving[agent] = address, service_admin.current_service(network_admin.service_server(agent))
