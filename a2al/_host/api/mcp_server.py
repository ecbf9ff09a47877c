"""This module serves tools by MCP, with the official SDK, which speaks both generations of the protocol.

`make_server` is for any set of tools. `run_proxy` is `a2al mcp`: it serves, on standard input and output, the
tools of a host that other clients share.
"""

import json
import signal
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Protocol

import anyio
import httpx2
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from starlette.requests import Request

from a2al import __version__
from a2al._host.cancellation import cancel_when, wait_for_disconnect
from a2al._host.errors import BadCall, Refusal
from a2al._host.process import HostError, RunningHost
from a2al.core.json_depth import parse_json

Context = ServerRequestContext[Any]


class Tools(Protocol):
    """A set of tools that can be listed and called: a `Toolbox`, or another process's."""

    async def catalogue(self) -> dict[str, Any]: ...

    async def call(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]: ...


async def make_server(
    tools: Tools, choose: Callable[[Context], Awaitable[Tools]] | None = None
) -> Server[Any]:
    """Make an MCP server for `tools`. `choose` may put others in their place, for each request."""

    async def tools_for(context: Context) -> Tools:
        return await choose(context) if choose else tools

    async def list_tools(context: Context, _: object) -> types.ListToolsResult:
        try:
            chosen = await tools_for(context)
            catalogue = await chosen.catalogue()
        except Refusal as refusal:
            raise MCPError(types.INTERNAL_ERROR, str(refusal)) from refusal
        return types.ListToolsResult(tools=[*map(types.Tool.model_validate, catalogue["tools"])])

    async def call_tool(context: Context, call: types.CallToolRequestParams) -> types.CallToolResult:
        """Answer a call, and give up a waiting one if its HTTP connection is lost.

        In the older protocol a call outlives its connection, and would take a message for nobody.
        """
        if not (isinstance(context.request, Request) and (call.arguments or {}).get("wait_seconds")):
            return await answer(context, call)
        async with cancel_when(partial(wait_for_disconnect, context.request)):
            return await answer(context, call)
        raise MCPError(types.INTERNAL_ERROR, "The connection was lost, so the wait was given up.")

    async def answer(context: Context, call: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            chosen = await tools_for(context)
            result = await chosen.call(call.name, call.arguments or {})
        except BadCall as refusal:
            raise MCPError(types.INVALID_PARAMS, str(refusal)) from refusal
        except Refusal as refusal:
            return types.CallToolResult(content=[types.TextContent(text=str(refusal))], is_error=True)
        text = types.TextContent(text=json.dumps(result, ensure_ascii=False))
        return types.CallToolResult(content=[text], structured_content=result)

    return Server(
        "a2al",
        version=__version__,
        instructions=(await tools.catalogue())["instructions"],
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


class _RemoteTools:
    """The tools of a host in another process, called through its REST API.

    Cancelling a call closes its connection, which tells the host.
    """

    def __init__(self, client: httpx2.AsyncClient, find_host: Callable[[], RunningHost]) -> None:
        self._client = client
        self._find_host = find_host

    async def catalogue(self) -> dict[str, Any]:
        return await self._request("GET", "/host/tools", None)

    async def call(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return await self._request("POST", "/mcp/call", {"tool": name, "args": arguments})

    async def _request(self, method: str, path: str, body: object) -> dict[str, Any]:
        try:
            host = await anyio.to_thread.run_sync(self._find_host, abandon_on_cancel=True)
            headers = {"authorization": f"Bearer {host.token}"}
            response = await self._client.request(method, host.api + path, json=body, headers=headers)
            answer: dict[str, Any] = parse_json(response.content)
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


async def run_proxy(find_host: Callable[[], RunningHost], messaging: str | None) -> None:
    """Serve a host's tools on standard input and output, until the input ends. The host is not stopped.

    `find_host` finds or starts the host. It is asked before each call, since the host may have been replaced.
    `messaging` names the agent for the messaging tools, or is None for a2ald's tools.
    """
    params = {} if messaging is None else {"messaging": messaging}
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # we keep nothing, and a read of stdin cannot be cancelled
    limits = httpx2.Limits(max_keepalive_connections=0)  # the host may close an idle one just as it is used
    async with httpx2.AsyncClient(
        params=params, limits=limits, timeout=None, trust_env=False, verify=False
    ) as client:
        server = await make_server(_RemoteTools(client, find_host))
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
