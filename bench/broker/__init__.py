"""What the toolbroker adds to an MCP call."""
