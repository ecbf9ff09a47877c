"""The host is the `a2al run` process: a node with a REST API, an MCP server and a web page.

Start with `server.run`, and then read `api/operations.py`.

- `server`: opens the node and the HTTP port, and runs them until it is told to stop.
- `host`: `HostContext`, which every operation is given, with the host's TCP services and tunnels.
- `settings`: what host.json remembers, and how the flags of `a2al run` change it.
- `process`: how another process finds, starts and stops a data folder's host.
- `errors`: `Refusal`, the one error that the API's callers see.
- `cancellation`: ending a wait when its caller goes or the host stops.
- `audience`: the sentence that says who can reach an agent's service.
- `api`: the operations, each of which is a route, an MCP tool or both.
- `web`: the HTTP port that serves them.
- `cli`: the `a2al` command, which is a client of that port.

This package uses the library's public names. It reaches a node's insides only through the runtime's `*_admin`
modules and `a2ald_import`.
"""
