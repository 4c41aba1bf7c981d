"""`[web_search]`."""

from collections.abc import Collection
from typing import Any

import msgspec


class WebSearchConfig(msgspec.Struct, frozen=True):
    """The MCP tool that serves the APIs' web search."""

    server: str
    tool: str
    query_argument: str = "query"
    # More arguments for each call, such as the number of results.
    arguments: dict[str, Any] = {}

    def check_server(self, servers: Collection[str]) -> None:
        if self.server not in servers:
            raise ValueError(
                f"[web_search] names the server {self.server!r}, which is not an enabled MCP server. "
                f"Those are: {', '.join(servers) or 'none'}."
            )
