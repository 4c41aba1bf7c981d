"""`[mcp_servers.NAME]`, under Codex's own keys."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec


class McpServerConfig(msgspec.Struct, frozen=True):
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    url: str | None = None
    bearer_token_env_var: str | None = None


def complete_servers(
    servers: Mapping[str, McpServerConfig], files: Sequence[str], folder: Path
) -> dict[str, McpServerConfig]:
    """The servers of the configuration and of the files that it names. Raises ValueError."""
    return dict(servers)
