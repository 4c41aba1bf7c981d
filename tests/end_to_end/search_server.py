"""An MCP server over streamable HTTP, by the official SDK: `python search_server.py PORT`."""

import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("websearch")


@server.tool()
def web_search(query: str) -> str:
    """Searches the web."""
    return f"Found: {query[::-1]}"


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
