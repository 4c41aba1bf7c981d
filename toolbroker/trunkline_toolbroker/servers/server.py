"""Supervises one MCP server: tracks its state, and reconnects whenever a connection ends."""

import asyncio
import contextlib
import importlib
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trunkline_protos.toolbroker_pb2 import CallResponse, ServerStatus
from trunkline_toolbroker.servers.endpoint import (
    Endpoint,
    LoginNeeded,
    ServerError,
    SessionLost,
    StartTimedOut,
)

if TYPE_CHECKING:
    from trunkline_toolbroker.servers.connection import McpConnection

FIRST_RETRY_SECONDS = 0.5
LONGEST_RETRY_SECONDS = 30.0
# A connection that lasted this long was healthy, so the back-off starts over.
STEADY_SECONDS = 10
_LOGIN_CHECK_SECONDS = 0.25

_log = logging.getLogger(__name__)


async def _connection_type() -> type["McpConnection"]:
    """Imports the SDK lazily and on a thread, because that takes over a second."""
    module = await asyncio.to_thread(importlib.import_module, "trunkline_toolbroker.servers.connection")
    # The SDK logs tracebacks, with URLs and headers, for failures that are reported here anyway.
    logging.getLogger("mcp").setLevel(logging.CRITICAL)
    kind: type[McpConnection] = module.McpConnection
    return kind


class Server:
    """One MCP server, which starts at once. Without `retries`, only a request restarts a failed one."""

    def __init__(self, endpoint: Endpoint, *, retries: bool = True) -> None:
        self.endpoint = endpoint
        self._retries = retries
        self._transport = endpoint.transports()[0]
        self._ready: McpConnection | None = None
        self._failure: ServerError | None = None
        self._failed_at = 0.0
        self._drops = 0
        self._drop_reason = ""
        # This is clear during a start. A background retry leaves it set, so no request waits for one.
        self._settled = asyncio.Event()
        self._wake = asyncio.Event()
        self._restart = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self._fail(ServerError("The server was stopped."))

    def restart(self) -> None:
        self._start_now()
        self._restart.set()

    def _start_now(self) -> None:
        if self._task.done():
            return
        self._ready = None
        self._settled.clear()
        self._wake.set()

    def status(self) -> ServerStatus:
        status = ServerStatus(
            label=self.endpoint.label,
            transport=self._transport,
            drops=self._drops,
            drop_reason=self._drop_reason,
        )
        if self._ready:
            status.state = ServerStatus.STATE_READY
            status.tools.extend(self._ready.tools.values())
        elif self._settled.is_set():
            status.state = ServerStatus.STATE_FAILED
            status.reason = str(self._failure)
        return status

    async def settled(self) -> ServerStatus:
        await self._settled.wait()
        return self.status()

    async def ready(self) -> "McpConnection":
        """Returns the connection, after waiting for a start that is under way. Raises ServerError."""
        if self._ready:
            await self._ready.follow_changes()
        if (self._ready and self._ready.ended.done()) or self._is_worth_another_try():
            self._start_now()
        await self._settled.wait()
        if self._ready is None:
            raise ServerError(f"The MCP server {self.endpoint.label!r:.100} is not ready. {self._failure}")
        return self._ready

    def _is_worth_another_try(self) -> bool:
        """Whether a request should retry a failed server. That is cheap for a URL, unless it timed out."""
        if self._ready or not self._settled.is_set() or self._transport == "stdio":
            return False
        if not self._retries:
            return True
        is_recent = time.monotonic() - self._failed_at < FIRST_RETRY_SECONDS
        return not (is_recent or isinstance(self._failure, StartTimedOut))

    async def call(self, connection: "McpConnection", name: str, arguments: dict[str, Any]) -> CallResponse:
        """Calls a tool, and repeats the call once if the session was lost. Raises ServerError."""
        try:
            return await connection.call(name, arguments)
        except SessionLost:
            if self._ready is connection or not self._ready:
                self._start_now()
            return await (await self.ready()).call(name, arguments)

    async def _run(self) -> None:
        try:
            await self._keep_connected()
        except Exception as error:
            _log.exception("The MCP server %.100r cannot be kept running.", self.endpoint.label)
            self._fail(ServerError(f"The toolbroker's log has the cause: {type(error).__name__}."))

    async def _keep_connected(self) -> None:
        delay, probes = 0.0, True
        while True:
            self._wake.clear()
            self._restart.clear()
            started, tokens = time.monotonic(), self._token_stamp()
            if obstacle := self.endpoint.config.obstacle:
                self._fail(ServerError(obstacle))
                await self._wake.wait()
                continue
            connection = (await _connection_type())(self.endpoint, self._became_ready, probes=probes)
            async with connection.held():
                await self._until_restart(connection)
                is_steady = connection.was_ready and time.monotonic() - started > STEADY_SECONDS
                if self._restart.is_set() or is_steady:
                    delay = 0.0
                if not self._restart.is_set():
                    self._ended(connection, at_once=connection.was_ready and not delay)
            # The probe itself can be what hangs an old server.
            probes ^= isinstance(connection.ended.result(), StartTimedOut)
            delay = min(max(2 * delay, FIRST_RETRY_SECONDS), LONGEST_RETRY_SECONDS)
            await self._pause(delay, lambda: self._token_stamp() != tokens)  # noqa: B023

    async def _until_restart(self, connection: "McpConnection") -> None:
        """Waits until a restart is requested, or the connection ends."""
        restart: asyncio.Future[Any] = asyncio.create_task(self._restart.wait())
        try:
            await asyncio.wait([restart, connection.ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            restart.cancel()

    def _became_ready(self, connection: "McpConnection") -> None:
        if self._restart.is_set():
            return
        self._ready, self._failure, self._transport = connection, None, connection.transport
        self._wake.clear()
        self._settled.set()
        _log.info(
            "The MCP server %.100r is ready, with %d tools.", self.endpoint.label, len(connection.tools)
        )

    def _ended(self, connection: "McpConnection", *, at_once: bool) -> None:
        failure = connection.ended.result()
        if connection.was_ready:
            self._drops, self._drop_reason = self._drops + 1, str(failure)
        if str(failure) != str(self._failure):
            # The rest is the server's own words, which after a call may hold its arguments.
            reason = str(failure).partition(". ")[0] if connection.was_ready else str(failure)
            _log.warning("The MCP server %.100r failed: %r", self.endpoint.label, reason)
        if connection.was_ready and (at_once or self._wake.is_set()):
            self._start_now()
        else:
            self._fail(failure)

    def _fail(self, failure: ServerError) -> None:
        self._ready, self._failure, self._failed_at = None, failure, time.monotonic()
        self._wake.clear()
        self._settled.set()

    async def _pause(self, seconds: float, tokens_changed: Callable[[], bool]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds if self._retries else None):
                while isinstance(self._failure, LoginNeeded) and not self._wake.is_set():
                    await asyncio.sleep(_LOGIN_CHECK_SECONDS)
                    if tokens_changed():
                        return
                await self._wake.wait()

    def _token_stamp(self) -> list[int]:
        """Returns the token files' times, which change when `trunkline login mcp` stores tokens."""
        folder = self.endpoint.token_folder
        with contextlib.suppress(OSError):
            return [path.stat().st_mtime_ns for path in folder.glob("*.sqlite3")] if folder else []
        return []
