"""The servers that requests name by URL. They get no configured credentials, and close when idle."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from trunkline_protos.toolbroker_pb2 import ServerChoice
from trunkline_runtime.allowed_urls import is_allowed
from trunkline_runtime.config import Config, McpServerConfig
from trunkline_toolbroker.servers.endpoint import Endpoint, ServerError
from trunkline_toolbroker.servers.server import Server

MAX_CONNECTIONS = 64
MAX_CONNECTIONS_PER_TENANT = 16
IDLE_SECONDS = 300.0
MAX_HEADER_CHARACTERS = 32 * 1024
# With these a request could reach another site at the same address, or another's session.
_OWN_HEADERS = ("host", "connection", "content-length", "transfer-encoding", "upgrade", "mcp-session-id")


class _Key(NamedTuple):
    tenant: str
    label: str
    url: str
    headers: frozenset[tuple[str, str]]


@dataclass
class _Entry:
    server: Server
    num_users: int = 0
    idle_timer: asyncio.TimerHandle | None = None


class RequestedServers:
    """A bounded pool of connections, keyed by tenant, label, URL and headers."""

    def __init__(self, config: Config) -> None:
        self._config = config
        # The least recently used entry comes first.
        self._entries: dict[_Key, _Entry] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def using(self, choice: ServerChoice) -> Iterator[Server]:
        """Lends the chosen server for the block, and connects to it if needed. Raises ServerError."""
        key = _Key(choice.tenant, choice.label, choice.url, frozenset(choice.headers.items()))
        entry = self._entries.pop(key) if key in self._entries else self._open(key)
        self._entries[key] = entry
        entry.num_users += 1
        if entry.idle_timer:
            entry.idle_timer.cancel()
        try:
            yield entry.server
        finally:
            entry.num_users -= 1
            if not entry.num_users and key in self._entries:
                entry.idle_timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close, key)

    async def close(self) -> None:
        for key in list(self._entries):
            self._close(key)
        await asyncio.gather(*self._closing)

    def _open(self, key: _Key) -> _Entry:
        endpoint = self._endpoint(key)
        self._make_room(
            [other for other in self._entries if other.tenant == key.tenant], MAX_CONNECTIONS_PER_TENANT
        )
        self._make_room(list(self._entries), MAX_CONNECTIONS)
        return _Entry(Server(endpoint, retries=False))

    def _endpoint(self, key: _Key) -> Endpoint:
        allowed = self._config.allowed_mcp_urls
        config = self._config.mcp_servers.get(key.label)
        if config and config.enabled and config.url == key.url:
            allowed += (key.url,)
        elif is_allowed(allowed, key.url):
            config = McpServerConfig(url=key.url)
        else:
            raise ServerError("This `server_url` is not allowed. To allow it, add it to `allowed_mcp_urls`.")
        if name := next((name for name, _ in key.headers if name.lower() in _OWN_HEADERS), None):
            raise ServerError(f"A request cannot set the header {name!r}.")
        if sum(len(name) + len(value) for name, value in key.headers) > MAX_HEADER_CHARACTERS:
            raise ServerError(f"The headers are over the limit of {MAX_HEADER_CHARACTERS} characters.")
        # A configured server's limits still hold, but none of its credentials go along.
        config = msgspec.structs.replace(
            config, http_headers=dict(key.headers), env_http_headers={}, bearer_token_env_var=None
        )
        return Endpoint(key.label, config, may_redirect_to=functools.partial(is_allowed, allowed))

    def _make_room(self, keys: list[_Key], limit: int) -> None:
        if len(keys) < limit:
            return
        idle = next((key for key in keys if not self._entries[key].num_users), None)
        if idle is None:
            raise ServerError(f"All {limit} connections to a `server_url` are in use. Try again soon.")
        self._close(idle)

    def _close(self, key: _Key) -> None:
        entry = self._entries.pop(key)
        if entry.idle_timer:
            entry.idle_timer.cancel()
        task = asyncio.create_task(entry.server.stop())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
