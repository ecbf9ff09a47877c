"""Tools as a server of the official MCP SDK, which speaks both generations of the protocol."""

import json
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Protocol

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from starlette.requests import Request

from a2al import __version__
from a2al._host.errors import BadCall, Refusal
from a2al._host.waiting import disconnected, until

Context = ServerRequestContext[Any]


class Tools(Protocol):
    async def catalogue(self) -> dict[str, Any]: ...

    async def call(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]: ...


async def serve_tools(
    tools: Tools, choose: Callable[[Context], Awaitable[Tools]] | None = None
) -> Server[Any]:
    """`choose` may put others in the place of `tools`, for each request."""

    async def list_tools(context: Context, _: object) -> types.ListToolsResult:
        try:
            catalogue = await (await choose(context) if choose else tools).catalogue()
        except Refusal as refusal:
            raise MCPError(types.INTERNAL_ERROR, str(refusal)) from refusal
        return types.ListToolsResult(tools=[*map(types.Tool.model_validate, catalogue["tools"])])

    async def call_tool(context: Context, call: types.CallToolRequestParams) -> types.CallToolResult:
        """In the older protocol a call outlives its connection, and would take a message for nobody."""
        if not (isinstance(context.request, Request) and (call.arguments or {}).get("wait_seconds")):
            return await answer(context, call)
        async with until(partial(disconnected, context.request)):
            return await answer(context, call)
        raise MCPError(types.INTERNAL_ERROR, "The connection was lost, so the wait was given up.")

    async def answer(context: Context, call: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            result = await (await choose(context) if choose else tools).call(call.name, call.arguments or {})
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
