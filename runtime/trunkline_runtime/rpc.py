"""gRPC set-up, and the one mapping between our errors and its statuses.

An address is `unix:PATH`, which only the user can open, or `HOST:PORT`, which demands the service secret.
"""

import asyncio
import contextlib
import hmac
import logging
import os
import re
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from trunkline_runtime import errors, tls, versions
from trunkline_runtime.config.services import DEFAULT_SERVICES, ServicesConfig
from trunkline_runtime.credentials import SERVICE_SECRET

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
SECRET_HEADER = "trunkline-secret"
# The time after a drain for the last responses to be sent.
STOP_GRACE_SECONDS = 2
PING_SECONDS = 1

Metadata = tuple[tuple[str, str], ...]

_SIZE_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]
_SERVER_OPTIONS = [
    *_SIZE_OPTIONS,
    # Without this a second service would share a taken port, and get half of its calls.
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
    # The turns of a caller that has vanished would otherwise keep their places for hours.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
]
_STATUSES: dict[type[errors.TrunklineError], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.ContextOverflow: grpc.StatusCode.OUT_OF_RANGE,
    errors.UnknownToolSet: grpc.StatusCode.NOT_FOUND,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_DRAINING = "it is shutting down"
# gRPC's reports of a lost connection, in plain words. Others, as of a TLS handshake, name a cause to mend.
_PLAIN_REASONS = {
    "ping timeout": "it no longer answers",
    "^failed to connect to all addresses.*(Connection refused|No such file)": "it is not running",
    "^(Stream removed|Socket closed|recvmsg:|sendmsg:|Cancelling all calls)": "the connection to it was lost",
}
_ERRORS = {status: error for error, status in _STATUSES.items()}
# A status travels in a header, and gRPC drops headers past 8 KB. Non-ASCII text takes up to 12 bytes each.
_MAX_STATUS_CHARACTERS = 600
# The keys of the trailing metadata that carries each field of a ContextOverflow.
_OVERFLOW_KEYS = {
    "prompt_tokens": "trunkline-prompt-tokens",
    "context": "trunkline-context",
    "is_lower_bound": "trunkline-lower-bound",
}

logger = logging.getLogger(__name__)


def _socket_path(address: str) -> Path | None:
    return Path(address.removeprefix("unix:")) if address.startswith("unix:") else None


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def connect(
    address: str, settings: ServicesConfig = DEFAULT_SERVICES, host: str | None = None
) -> grpc.aio.Channel:
    """Opens a channel that finds a restarted service within a second, and fails its calls to a frozen one.

    gRPC's own threads answer pings, so a service whose Python is busy does not look frozen.
    `host` is the name by which the address was found.
    """
    frozen_ms = int(1000 * settings.frozen_seconds)
    options: list[tuple[str, int | str]] = [
        *_SIZE_OPTIONS,
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # Despite its name, this is the connect timeout. The kernel accepts connections for a frozen process.
        ("grpc.min_reconnect_backoff_ms", frozen_ms),
        ("grpc.keepalive_time_ms", 1000 * PING_SECONDS),
        ("grpc.keepalive_timeout_ms", frozen_ms),
        ("grpc.http2.ping_timeout_ms", frozen_ms),
        ("grpc.http2.max_pings_without_data", 0),
        # Otherwise a new channel would inherit an old one's connection, or its reconnect backoff.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.secondary_user_agent", versions.USER_AGENT),
    ]
    if _socket_path(address) or not settings.uses_tls:
        return grpc.aio.insecure_channel(address, options)
    options.append(("grpc.ssl_target_name_override", settings.tls_name or host or host_of(address)))
    return grpc.aio.secure_channel(address, tls.channel_credentials(settings), options)


def call_metadata(address: str, state_dir: Path) -> Metadata:
    """The metadata for each call to that address: the service secret over TCP, and none for a socket."""
    return () if _socket_path(address) else ((SECRET_HEADER, SERVICE_SECRET.ensure(state_dir)),)


def check_caller(address: str, state_dir: Path, settings: ServicesConfig) -> None:
    """Raises StartupError if the secret or certificate for calling that address cannot be loaded."""
    if call_metadata(address, state_dir) and settings.uses_tls:
        tls.channel_credentials(settings)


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
        if failure.code() is grpc.StatusCode.UNIMPLEMENTED:
            raise errors.Unavailable(versions.missing_call(service, failure.details())) from failure
        if failure.code() is _STATUSES[errors.ContextOverflow]:
            raise _overflow_from(failure) from failure
        if error := _ERRORS.get(failure.code()):
            raise error(failure.details()) from failure
        details = str(failure.details())
        reason = next(
            (plain for words, plain in _PLAIN_REASONS.items() if re.search(words, details)), details
        )
        kind = errors.Draining if reason == _DRAINING else errors.Unavailable
        raise kind(f"The {service} failed: {reason}") from failure


def _overflow_from(failure: grpc.aio.AioRpcError) -> errors.ContextOverflow:
    trailers = dict(tuple(failure.trailing_metadata() or ()))
    sizes = {field: int(trailers[key]) for field, key in _OVERFLOW_KEYS.items() if key in trailers}
    return errors.ContextOverflow(failure.details() or "", **sizes)


def _trailers_for(error: errors.TrunklineError) -> Metadata:
    sizes = {key: getattr(error, field, None) for field, key in _OVERFLOW_KEYS.items()}
    return tuple((key, str(int(size))) for key, size in sizes.items() if size)


@contextlib.asynccontextmanager
async def statuses_from_errors(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    """For servicers: ends the call with the status of a TrunklineError."""
    try:
        yield
    except errors.TrunklineError as error:
        status = _STATUSES.get(type(error), grpc.StatusCode.UNAVAILABLE)
        # Given a lone surrogate, gRPC sends no status at all, and the caller waits.
        details = str(error)[:_MAX_STATUS_CHARACTERS].encode(errors="replace").decode()
        await context.abort(status, details, _trailers_for(error))


class _AdmissionInterceptor(grpc.aio.ServerInterceptor):
    """Refuses callers without the secret, and all during a drain. Health stays open, for probes."""

    def __init__(self, secret: str | None) -> None:
        self._secret = secret
        self._is_draining = False
        self._calls: set[asyncio.Task[Any]] = set()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/"):
            return await continuation(handler_call_details)
        if self._secret:
            given = str(dict(handler_call_details.invocation_metadata).get(SECRET_HEADER, ""))
            if not hmac.compare_digest(given.encode(), self._secret.encode()):
                return _refusal(grpc.StatusCode.UNAUTHENTICATED, f"{SERVICE_SECRET.variable} does not match")
        if self._is_draining:
            return _refusal(grpc.StatusCode.UNAVAILABLE, _DRAINING)
        # gRPC runs a call's interceptors and its handler in one task.
        if call := asyncio.current_task():
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)
        return await continuation(handler_call_details)

    async def drain(self, seconds: float) -> bool:
        """Refuses new calls, and waits for the running ones. Returns whether all finished in time."""
        self._is_draining = True
        if not self._calls:
            return True
        logger.info("Running calls have %g s to finish.", seconds)
        _, unfinished = await asyncio.wait(self._calls, timeout=seconds)
        return not unfinished


def _refusal(status: grpc.StatusCode, reason: str) -> Any:
    async def refuse(_requests: Any, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        await context.abort(status, reason)

    return grpc.stream_stream_rpc_method_handler(refuse)


def _socket_obstacle(path: Path) -> str | None:
    """Why the path cannot be bound, or None. gRPC gives no cause, and would replace a live socket."""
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


def _bind(server: grpc.aio.Server, address: str, settings: ServicesConfig) -> None:
    # A socket takes connections from the moment it is bound, so it must be private from the start.
    umask = os.umask(0o077)
    try:
        if settings.uses_tls and not _socket_path(address):
            server.add_secure_port(address, tls.server_credentials(settings))
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        raise errors.StartupError(f"Cannot listen on {address}: it is taken, or no address here.") from error
    finally:
        os.umask(umask)


@contextlib.asynccontextmanager
async def listening(
    address: str,
    state_dir: Path,
    service_name: str,
    register: Callable[[grpc.aio.Server], None],
    settings: ServicesConfig = DEFAULT_SERVICES,
    observers: Sequence[grpc.aio.ServerInterceptor] = (),
) -> AsyncIterator[None]:
    """Serves one service, with standard health and reflection, for the block. Then it drains."""
    socket_path = _socket_path(address)
    admission = _AdmissionInterceptor(None if socket_path else SERVICE_SECRET.ensure(state_dir))
    server = grpc.aio.server(
        interceptors=[admission, versions.VersionInterceptor(), *observers], options=_SERVER_OPTIONS
    )
    register(server)
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    names = (service_name, versions.OPERATIONS, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    if socket_path and (obstacle := _socket_obstacle(socket_path)):
        raise errors.StartupError(f"Cannot listen on {address}: {obstacle}.")
    _bind(server, address, settings)
    if socket_path:
        socket_path.chmod(0o600)
    await health_service.set(service_name, health_pb2.HealthCheckResponse.SERVING)
    await server.start()
    try:
        yield
    finally:
        has_drained = False
        try:
            await health_service.enter_graceful_shutdown()
            has_drained = await admission.drain(settings.drain_seconds)
        finally:
            await server.stop(STOP_GRACE_SECONDS if has_drained else None)


def stop_signal() -> asyncio.Event:
    """An event that SIGINT and SIGTERM set. A SIGINT after that ends the process at once."""
    stop = asyncio.Event()

    def interrupt() -> None:
        if stop.is_set():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        stop.set()

    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupt)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    return stop
