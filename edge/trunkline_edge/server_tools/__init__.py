"""MCP tools that the toolbroker runs, for a request that asks for them."""
