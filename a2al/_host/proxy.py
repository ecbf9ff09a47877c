"""`a2al mcp`: MCP on standard input and output, for a host that other clients share. It never stops that
host.
"""

import signal
from collections.abc import Callable, Mapping
from typing import Any

import anyio
import httpx2
from mcp.server.stdio import stdio_server

from a2al._host.errors import BadCall, Refusal
from a2al._host.mcp_server import serve_tools
from a2al._host.process import Found, HostError


class _HostsTools:
    """Cancelling a call closes its connection, which tells the host."""

    def __init__(self, client: httpx2.AsyncClient, reach: Callable[[], Found]) -> None:
        self._client = client
        self._reach = reach

    async def catalogue(self) -> dict[str, Any]:
        return await self._ask("GET", "/host/tools", None)

    async def call(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return await self._ask("POST", "/mcp/call", {"tool": name, "args": arguments})

    async def _ask(self, method: str, path: str, body: object) -> dict[str, Any]:
        try:
            host = await anyio.to_thread.run_sync(self._reach, abandon_on_cancel=True)
            headers = {"authorization": f"Bearer {host.token}"}
            response = await self._client.request(method, host.api + path, json=body, headers=headers)
            answer: dict[str, Any] = response.json()
        except HostError as error:
            raise Refusal(502, "no host", str(error)) from error
        except (httpx2.HTTPError, ValueError) as error:
            raise Refusal(
                502, "host failed", "It stopped part way, so the call may or may not have run."
            ) from error
        if response.is_success:
            return answer
        kind = BadCall if response.status_code == 400 else Refusal
        raise kind(response.status_code, answer["error"], answer["detail"])


async def run(reach: Callable[[], Found], messaging: str | None) -> None:
    """`reach` finds or starts the host. It is asked before each call, since the host may have been
    replaced.
    """
    params = {} if messaging is None else {"messaging": messaging}
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # we keep nothing, and a read of stdin cannot be cancelled
    limits = httpx2.Limits(max_keepalive_connections=0)  # the host may close an idle one just as it is used
    async with httpx2.AsyncClient(
        params=params, limits=limits, timeout=None, trust_env=False, verify=False
    ) as client:
        server = await serve_tools(_HostsTools(client, reach))
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
