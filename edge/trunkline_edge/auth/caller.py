"""One API key's state at the edge: its permissions, its rate limit and its revocation."""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from typing import TypeVar

from trunkline_edge.core.errors import Forbidden, Relayed, Report, Unauthorized, quoted
from trunkline_edge.core.mcp_request import ServerToolsRequest
from trunkline_edge.core.thread_offload import ThreadQuota
from trunkline_edge.telemetry.request_context import current_context
from trunkline_runtime.key_file import Grant

_T = TypeVar("_T")

REVOKED = "The API key has been revoked, or the server now needs one."
# `trunkline keys` gives no key this name.
OWNER = "(owner)"
_RATE_WINDOW_SECONDS = 60


class Caller:
    def __init__(
        self, tenant: str, grant: Grant, aliases: Mapping[str, str], name: str | None = None
    ) -> None:
        """The owner's key has no name."""
        self.is_owner = name is None
        self.name = OWNER if name is None else name
        self.tenant = tenant
        self.grant = grant
        self.quota = ThreadQuota()
        self._aliases = aliases
        self._starts: deque[float] = deque()
        self._is_revoked = False
        self._on_revocation: set[Callable[[], object]] = set()

    def may_use(self, model: str) -> bool:
        """Whether the key may use the model.

        An alias is resolved first, so patterns match real names only.
        """
        return self.grant.allows_model(self._aliases.get(model, model))

    def admit_turn(self, server_tools: ServerToolsRequest) -> None:
        """Checks the key's access to the MCP servers, and counts the request against its rate."""
        for entry in server_tools.entries.values():
            self.check_server(entry.server_label, entry.server_url)
        self.count_request()

    def check_owner(self, action: str) -> None:
        if not self.is_owner:
            raise Forbidden(f"Only the owner's API key may {action}, and this one is from `trunkline keys`.")

    def check_model(self, model: str) -> None:
        current_context().asked_model = model
        if not self.may_use(model):
            allowed = _listed(self.grant.models or ())
            raise Forbidden(f"This API key may not use the model {quoted(model)}. It may use: {allowed}.")

    def check_server(self, label: str, url: str | None = None) -> None:
        if not self.grant.allows_server(label, url):
            wanted = f"the `server_url` of {quoted(label)}" if url else f"the MCP server {quoted(label)}"
            allowed = _listed(self.grant.mcp_servers or ())
            raise Forbidden(f"This API key may not use {wanted}. It may use: {allowed}.")

    def count_request(self) -> None:
        """Applies the rate limit over a sliding minute. A refused request does not count."""
        if (limit := self.grant.requests_per_minute) is None:
            return
        now = time.monotonic()
        while self._starts and self._starts[0] <= now - _RATE_WINDOW_SECONDS:
            self._starts.popleft()
        if len(self._starts) >= limit:
            wait = math.ceil(self._starts[-limit] + _RATE_WINDOW_SECONDS - now)
            # Codex reads the time to wait from these words.
            message = f"This API key may make {limit} requests a minute. Please try again in {wait}s."
            code = "rate_limit_exceeded"
            raise Relayed(message, Report(429, code, code, {"retry-after": str(wait)}))
        self._starts.append(now)

    def revoke(self) -> None:
        self._is_revoked = True
        while self._on_revocation:
            self._on_revocation.pop()()

    @contextlib.contextmanager
    def unless_revoked(self) -> Iterator[None]:
        """Interrupts the block with Unauthorized if the key is revoked, even while the block awaits."""
        if self._is_revoked:
            raise Unauthorized(REVOKED)
        task = asyncio.current_task()
        assert task
        self._on_revocation.add(cancel := task.cancel)
        try:
            yield
        except asyncio.CancelledError:
            if self._is_revoked and not task.uncancel():
                raise Unauthorized(REVOKED) from None
            raise
        finally:
            self._on_revocation.discard(cancel)

    async def until_revoked(self, turn: AsyncGenerator[list[_T], None]) -> AsyncGenerator[list[_T], None]:
        """Passes the turn's events through, and raises Unauthorized as soon as the key is revoked."""
        async with contextlib.aclosing(turn):
            while True:
                with self.unless_revoked():
                    events = await anext(turn, None)
                if events is None:
                    return
                yield events


def _listed(entries: tuple[str, ...]) -> str:
    return ", ".join(entries) or "none"
