"""MCP servers over a node of your own. They need the `host` extra."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from a2al import Agent, Node
from a2al._base.extras import needing_extra

with needing_extra("host"):
    from mcp.server import Server

    from a2al._host.host import open_host
    from a2al._host.mcp_server import serve_tools
    from a2al._host.settings import Settings
    from a2al._host.toolbox import Toolbox
    from a2al._runtime import network_admin
    from a2al._runtime.objects.objects_admin import user_path

__all__ = ["open_server"]


@asynccontextmanager
async def open_server(
    node: Node, *, messaging: Agent | None = None, files: str | os.PathLike[str] | None = None
) -> AsyncIterator[Server[Any]]:
    """A server of the MCP SDK's, with a2ald's tools; or with the messaging tools, as the agent given.

    Tools take paths only inside `files`, and with none they take no paths. Tunnels, and the TCP
    services that tools have bound, end with the block. A data folder keeps those services for the next.
    """
    if not isinstance(node, Node):
        raise TypeError(f"`node` is an open a2al.Node, not {type(node).__name__}.")
    folder = None if files is None else user_path(files, "files")
    if messaging is not None and messaging not in await node.agents():
        raise ValueError(f"`messaging` is an Agent of this node, and this {type(messaging).__name__} is not.")
    settings = Settings.load(network_admin.folder(node)) if messaging is None else Settings()
    async with open_host(node, settings, folder) as host:
        yield await serve_tools(Toolbox(host, messaging))
