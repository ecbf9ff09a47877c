"""An MCP server over a node of your own. It needs the `host` extra."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from a2al import Agent, Node
from a2al._base.extras import needing_extra

with needing_extra("host"):
    from mcp.server import Server

    from a2al._host.api.mcp_server import make_server
    from a2al._host.api.toolbox import Toolbox
    from a2al._host.host import open_host
    from a2al._host.settings import HostSettings
    from a2al._runtime import network_admin
    from a2al._runtime.objects.objects_admin import user_path

__all__ = ["open_server"]


@asynccontextmanager
async def open_server(
    node: Node, *, messaging: Agent | None = None, files: str | os.PathLike[str] | None = None
) -> AsyncIterator[Server[Any]]:
    """Make an MCP server whose tools act on a node of your own. Use it in `async with`.

    The server has a2ald's tools, or only the messaging tools if `messaging` is given. Tunnels, and the TCP
    services that tools have bound, end with the block. A node's data folder remembers those services, and the
    next server with a2ald's tools binds them again.

    Args:
        node: An open node.
        messaging: One of the node's agents. The server then has the messaging tools, which act as that agent.
        files: The one folder in which tools may read and write files. It is made if it is missing. With None,
            tools take no paths.

    Yields:
        A low-level `Server` of the MCP SDK, to run on any of the SDK's transports.

    Raises:
        ValueError: `messaging` is not an agent of this node.
        StorageFailed: The data folder's `host.json` cannot be read.
        OSError: The `files` folder cannot be made.
    """
    if not isinstance(node, Node):
        raise TypeError(f"`node` is an open a2al.Node, not {type(node).__name__}.")
    folder = None if files is None else user_path(files, "files")
    if messaging is not None and messaging not in await node.agents():
        raise ValueError(f"`messaging` is an Agent of this node, and this {type(messaging).__name__} is not.")
    settings = HostSettings.load(network_admin.folder(node)) if messaging is None else HostSettings()
    async with open_host(node, settings, folder) as host:
        yield await make_server(Toolbox(host, messaging))
