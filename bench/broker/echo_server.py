"""A stdio server made with the SDK: one tool answers at once, and one never does."""

import asyncio

from mcp.server.mcpserver import MCPServer

server = MCPServer("echo", log_level="ERROR")


@server.tool()
async def echo(message: str) -> str:
    return message


@server.tool()
async def hang() -> None:
    await asyncio.Event().wait()


if __name__ == "__main__":
    server.run()
