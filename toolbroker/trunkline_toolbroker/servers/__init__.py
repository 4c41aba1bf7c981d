"""Connections to MCP servers. `registry` is the way in, and imports the SDK only once a server starts."""
