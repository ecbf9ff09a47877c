"""The host's HTTP port: REST, events, MCP, the gateway to other agents, and the page."""
