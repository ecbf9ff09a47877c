"""A seller's HTTP and MCP surfaces."""
