"""Tests of the `a2al run` process: its command, REST API, MCP tools and web page."""
