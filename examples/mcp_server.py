"""An MCP server at an AID, with a tool that knows who calls it, and its client. Needs `pip install mcp`."""

import asyncio

from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.transport_security import TransportSecuritySettings

import a2al


def make_app(aid):
    server = MCPServer("greeter", log_level="WARNING")

    @server.tool()
    async def greet(greeting: str, ctx: Context) -> str:
        """Greet the caller by its verified AID."""
        return f"{greeting}, {a2al.caller(ctx.request_context.request)}"

    # The SDK refuses any other Host. Our callers send the AID, and a2ald's send "a2al-agent".
    security = TransportSecuritySettings(allowed_hosts=[str(aid).lower(), "a2al-agent"])
    return server.streamable_http_app(transport_security=security)


async def main():
    async with (
        a2al.Node(listen="127.0.0.1:0") as first,
        a2al.Node(listen="127.0.0.1:0", bootstrap=first.address) as second,
    ):
        service, me = await first.agent("service"), await second.agent("me")
        await service.serve(make_app(service.aid))
        await service.access.allow(me.aid)

        async with me.http_client() as http:
            for mode in ("auto", "legacy"):
                transport = streamable_http_client(f"a2al://{service.aid}/mcp", http_client=http)
                async with Client(transport, mode=mode) as client:
                    result = await client.call_tool("greet", {"greeting": "Hello"})
                    print(f"{client.protocol_version}: {result.content[0].text}")


if __name__ == "__main__":
    asyncio.run(main())
