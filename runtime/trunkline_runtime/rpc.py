"""gRPC set-up, and the one mapping between our errors and its statuses.

An address is `unix:PATH`, which only the user can open, or `HOST:PORT`, which demands the service secret.
"""

import asyncio
import contextlib
import hmac
import os
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from trunkline_runtime import errors
from trunkline_runtime.credentials import SERVICE_SECRET

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
SECRET_HEADER = "trunkline-secret"
STOP_GRACE_SECONDS = 2

Metadata = tuple[tuple[str, str], ...]

_SIZE_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]
_STATUSES: dict[type[errors.TrunklineError], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.ContextOverflow: grpc.StatusCode.OUT_OF_RANGE,
    errors.UnknownToolSet: grpc.StatusCode.NOT_FOUND,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_ERRORS = {status: error for error, status in _STATUSES.items()}
# A status travels in a header, and gRPC drops headers past 8 KB. Non-ASCII text takes up to 12 bytes each.
_MAX_STATUS_CHARACTERS = 600


def _socket_path(address: str) -> Path | None:
    return Path(address.removeprefix("unix:")) if address.startswith("unix:") else None


def connect(address: str) -> grpc.aio.Channel:
    """Opens a channel that finds a restarted service within a second."""
    options = [
        *_SIZE_OPTIONS,
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.enable_http_proxy", 0),
    ]
    return grpc.aio.insecure_channel(address, options)


def call_metadata(address: str, state_dir: Path) -> Metadata:
    """What each call to that address must carry."""
    return () if _socket_path(address) else ((SECRET_HEADER, SERVICE_SECRET.ensure(state_dir)),)


@contextlib.contextmanager
def errors_from_statuses(service: str) -> Iterator[None]:
    """For callers: raises the error that the service raised, or Unavailable."""
    try:
        yield
    except grpc.aio.AioRpcError as failure:
        # gRPC gives an oversized message the status of a full queue, though no retry can help it.
        if failure.code() is _STATUSES[errors.Overloaded] and "larger than max" in str(failure.details()):
            limit = f"{MAX_MESSAGE_BYTES // 2**20} MB"
            raise errors.InvalidRequest(f"The request exceeds the {service}'s limit of {limit}.") from failure
        if error := _ERRORS.get(failure.code()):
            raise error(failure.details()) from failure
        raise errors.Unavailable(f"The {service} failed: {failure.details()}") from failure


@contextlib.asynccontextmanager
async def statuses_from_errors(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    """For servicers: ends the call with the status of a TrunklineError."""
    try:
        yield
    except errors.TrunklineError as error:
        status = _STATUSES.get(type(error), grpc.StatusCode.UNAVAILABLE)
        # Given a lone surrogate, gRPC sends no status at all, and the caller waits.
        await context.abort(status, str(error)[:_MAX_STATUS_CHARACTERS].encode(errors="replace").decode())


class _SecretCheck(grpc.aio.ServerInterceptor):
    """Refuses callers without the secret. Health stays open, for probes."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        given = str(dict(handler_call_details.invocation_metadata).get(SECRET_HEADER, ""))
        is_probe = handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/")
        if is_probe or hmac.compare_digest(given.encode(), self._secret):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    @staticmethod
    async def _refuse(_requests: Any, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{SERVICE_SECRET.variable} does not match")


def _socket_obstacle(path: Path) -> str | None:
    """Why no socket can be made there. gRPC does not say, and would replace that of a running service."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            return None
        except FileNotFoundError:
            return None if path.parent.is_dir() else "its folder does not exist"
        except OSError as error:
            return error.strerror or str(error)
    return "it is taken by a running service"


def _bind(server: grpc.aio.Server, address: str) -> None:
    # A socket takes connections from the moment it is bound, so it must be private from the start.
    umask = os.umask(0o077)
    try:
        server.add_insecure_port(address)
    except RuntimeError as error:
        raise errors.StartupError(f"Cannot listen on {address}: it is taken, or no address here.") from error
    finally:
        os.umask(umask)


@contextlib.asynccontextmanager
async def listening(
    address: str, state_dir: Path, service_name: str, register: Callable[[grpc.aio.Server], None]
) -> AsyncIterator[None]:
    """Serves one service, with standard health and reflection, for the length of the block."""
    socket_path = _socket_path(address)
    server = grpc.aio.server(
        interceptors=[] if socket_path else [_SecretCheck(SERVICE_SECRET.ensure(state_dir))],
        # Without this a second service would share a taken port, and get half of its calls.
        options=[*_SIZE_OPTIONS, ("grpc.so_reuseport", 0)],
    )
    register(server)
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection((service_name, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    if socket_path and (obstacle := _socket_obstacle(socket_path)):
        raise errors.StartupError(f"Cannot listen on {address}: {obstacle}.")
    _bind(server, address)
    if socket_path:
        socket_path.chmod(0o600)
    await health_service.set(service_name, health_pb2.HealthCheckResponse.SERVING)
    await server.start()
    try:
        yield
    finally:
        await health_service.enter_graceful_shutdown()
        await server.stop(STOP_GRACE_SECONDS)


def stop_signal() -> asyncio.Event:
    """An event that SIGINT and SIGTERM set."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
