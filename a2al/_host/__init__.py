"""The optional surfaces over a node: MCP, REST, the web page and the command line."""
