"""`trunkline login mcp NAME`."""

import asyncio

from trunkline_runtime.config import Config, default_config_file
from trunkline_runtime.errors import StartupError
from trunkline_toolbroker.servers.endpoint import Login
from trunkline_toolbroker.servers.login import sign_in


def login(config: Config, name: str) -> None:
    if name not in config.mcp_servers:
        names = ", ".join(sorted(config.mcp_servers))
        advice = f"The servers are {names}." if names else f"Add it to {default_config_file()}."
        raise StartupError(f"There is no MCP server {name!r}. {advice}")
    if asyncio.run(sign_in(name, config.mcp_servers[name], config.state_path, Login())):
        print(f"Signed in to {name}. A running Trunkline takes this up by itself.")
    else:
        print(f"{name} works without a login.")
