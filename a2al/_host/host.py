"""A node, with what a2ald's interface keeps beside one."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from attrs import Factory, define

from a2al import AID, Agent, InvalidAID, Node
from a2al._host.bindings import Bindings
from a2al._host.errors import Refusal
from a2al._host.settings import Settings
from a2al._host.tunnels import Tunnels
from a2al._host.waiting import until
from a2al._runtime import network_admin, node_admin
from a2al._runtime.lifetime_admin import open_task_group
from a2al._runtime.objects.objects_admin import path_text

FILES_FOLDER = "files"


@define
class Host:
    """`files` is the one folder whose files callers may name. `config` is what `a2al run` was given."""

    node: Node
    settings: Settings
    files: Path | None
    bindings: Bindings
    tunnels: Tunnels
    config: dict[str, object] = Factory(dict)
    began_at: float = Factory(anyio.current_time)
    stopping: anyio.Event = Factory(anyio.Event)

    async def agent(self, aid_or_name: str) -> Agent:
        """An AID means only itself, whatever another agent is named."""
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
        """A path inside `files`, with its links followed. A relative one starts there."""
        if self.files is None:
            raise Refusal(
                400, "files_root is not set", "This server was given no folder, so it takes no paths."
            )
        given = path_text(given or ".", "path")
        path, data = (
            Path(os.path.realpath(self.files / os.path.expanduser(given))),
            network_admin.folder(self.node),
        )
        has_links = any(map(os.path.islink, [path, *path.parents]))  # none is followed beyond one that loops
        is_private = data and _is_own(path, data.resolve())
        if has_links or is_private or not path.is_relative_to(self.files):
            detail = f"Files must be inside {self.files}, and none of the node's own."
            raise Refusal(403, "path outside files_root", detail)
        return path

    async def changed(self, since: int, patience_s: float) -> None:
        """Wait until the node has stored something since that count of `writes`, or the host is stopping."""
        async with until(self.stopping.wait):
            with anyio.move_on_after(patience_s):
                await node_admin.written(self.node, since)


def _is_own(path: Path, data: Path) -> bool:
    """The data folder is known by its identity, since some file systems take any case of a name."""
    places = filter(os.path.exists, [path, *path.parents])
    return any(map(data.samefile, places)) and not path.is_relative_to(data / FILES_FOLDER)


@asynccontextmanager
async def open_host(
    node: Node, settings: Settings, files: Path | None, api_port: int = 0
) -> AsyncIterator[Host]:
    if files:
        (files := files.expanduser().resolve()).mkdir(mode=0o700, parents=True, exist_ok=True)  # noqa: ASYNC240
    async with open_task_group() as tasks:
        host = Host(node, settings, files, Bindings(node, settings), Tunnels(tasks))
        host.bindings.api_port = api_port
        await host.bindings.restore()
        try:
            yield host
        finally:
            host.stopping.set()
            await host.bindings.release()
