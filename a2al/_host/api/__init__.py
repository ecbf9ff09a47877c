"""This package is the host's API: a2ald's routes and tools, under its names and with its shapes.

Start with `operations`, which says how one function becomes a route and a tool. Each of these modules has the
operations of one subject: `node`, `agents`, `access`, `directory`, `calling`, `messages`, `rooms`, `objects`
and `importing`.

- `messaging_tools`: a smaller set of tools, which act as one agent.
- `toolbox`: gathers the operations, and lists and calls either set of tools.
- `mcp_server`: serves a set of tools by MCP.

Nothing is imported here, so that `a2al mcp` can load `mcp_server` without the operations.
"""
