"""Runs the edge under uvicorn: listening, start-up and graceful shutdown."""

import asyncio
import contextlib
import functools
import os
import socket
from collections.abc import AsyncIterator, Iterator, Sequence

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from trunkline_edge.app import create_app, guarded
from trunkline_edge.auth.keyring import watched_keys
from trunkline_edge.core.limits import MAX_BODY_BYTES
from trunkline_edge.http.connection_limits import BoundedHttp, IdleConnections, raise_descriptor_limit
from trunkline_edge.http.shutdown import DrainGuard
from trunkline_edge.services import Services, connected
from trunkline_edge.telemetry.request_log import RequestLog
from trunkline_runtime.config import Config
from trunkline_runtime.errors import StartupError
from trunkline_runtime.memory import tune_for_requests
from trunkline_runtime.reloading import FollowReloads, Generations, never_reload
from trunkline_runtime.rpc import STOP_GRACE_SECONDS, stop_signal
from trunkline_runtime.tasks import in_background
from trunkline_runtime.watchdog import heartbeats

# Longer than clients keep an idle connection, so that none sends a request into one that is closing.
IDLE_CONNECTION_SECONDS = 120


async def serve(
    config: Config,
    host: str,
    port: int,
    toolbroker: str,
    workers: Sequence[str],
    switchboard: str | None = None,
    follow: FollowReloads = never_reload,
) -> None:
    """Serves until SIGINT or SIGTERM. The services at the three gRPC addresses may be down."""
    tune_for_requests()
    stop = stop_signal()
    heartbeats.watch_event_loop("edge", config.services)
    async with running(config, host, port, toolbroker, workers, switchboard, follow):
        await stop.wait()


@contextlib.asynccontextmanager
async def running(
    config: Config,
    host: str,
    port: int,
    toolbroker: str,
    workers: Sequence[str],
    switchboard: str | None = None,
    follow: FollowReloads = never_reload,
) -> AsyncIterator[int]:
    """Serves for the length of the block, and gives the port, which is a free one if `port` is 0."""
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        async with (
            watched_keys(config, address) as keys,
            connected(config, keys, toolbroker, workers, switchboard) as generations,
            in_background(follow(generations)),
        ):
            services = generations.current
            server = _Server(RequestLog(_CurrentApp(generations, host), services.telemetry, services.monitor))
            serving = asyncio.create_task(server.serve([listener]))
            try:
                yield port
            finally:
                await services.drain.run(config.services.drain_seconds)
                services.stopping.set_result(None)
                # uvicorn closes WebSockets at once, so their turns must have sent their errors by then.
                await services.drain.until_idle(STOP_GRACE_SECONDS)
                server.should_exit = True
                await serving


class _CurrentApp:
    """Gives each request to the app of the newest configuration, whose services stay open until it ends."""

    def __init__(self, generations: Generations[Services], host: str) -> None:
        self._generations = generations
        self._host = host
        self._build(generations.current)

    def _build(self, services: Services) -> None:
        app = DrainGuard(create_app(services), services.drain)
        self._services, self._app = services, guarded(app, self._host, services.config, services.keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._services is not self._generations.current:
            self._build(self._generations.current)
        # A WebSocket takes the services anew for each turn, so an idle one keeps no old ones open.
        with self._generations.leased() if scope["type"] == "http" else contextlib.nullcontext():
            await self._app(scope, receive, send)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host or None, None, type=socket.SOCK_STREAM))
        listener = socket.create_server((address[0], port), family=family)
    except (OSError, OverflowError, UnicodeError) as error:
        is_system_error = isinstance(error, OSError) and (error.errno or 0) > 0
        reason = os.strerror(error.args[0]) if is_system_error else error.args[-1]
        raise StartupError(
            f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host."
        ) from error
    # Connections inherit this. Without it a small event can wait 40 ms for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            http=functools.partial(BoundedHttp, IdleConnections(raise_descriptor_limit())),  # type: ignore[arg-type]
            ws="websockets-sansio",
            ws_max_size=MAX_BODY_BYTES,
            # A client that is running a tool may not answer a ping.
            ws_ping_timeout=None,
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=STOP_GRACE_SECONDS,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the caller. uvicorn would raise them again on exit, before the channels close."""
        yield
