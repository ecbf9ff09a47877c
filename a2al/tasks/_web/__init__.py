"""A seller's HTTP routes and MCP tools. Start at `app`, which puts them together.

- `app` also has the admin's routes, and turns errors into responses.
- `buying` has the buyer's routes, and works out who made a request.
- `tools` offers each service as an MCP tool.
- `catalogue` has the documents that describe the seller, and serves the page in `static`.
"""
