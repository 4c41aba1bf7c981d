"""The toolbroker's gRPC service."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import grpc
import msgspec

from trunkline_protos import toolbroker_pb2, toolbroker_pb2_grpc
from trunkline_protos.toolbroker_pb2 import (
    AskApprovalRequest,
    AskApprovalResponse,
    CallRequest,
    CallResponse,
    ListToolsRequest,
    ListToolsResponse,
    OfferRequest,
    OfferResponse,
    ReconnectRequest,
    ResolveRequest,
    ResolveResponse,
    ServersRequest,
    ServersResponse,
    SettleApprovalsRequest,
    SettleApprovalsResponse,
)
from trunkline_runtime import rpc
from trunkline_runtime.calls import CallObserver
from trunkline_runtime.config import Config
from trunkline_runtime.errors import UnknownToolSet
from trunkline_runtime.reloading import FollowReloads, Generations, never_reload
from trunkline_runtime.tasks import in_background
from trunkline_runtime.telemetry import Telemetry
from trunkline_runtime.watchdog import heartbeats
from trunkline_toolbroker.broker import NameBroker
from trunkline_toolbroker.metrics import REQUEST_METHODS, BrokerMetrics
from trunkline_toolbroker.servers.registry import Registry, running_servers

SERVICE_NAME = toolbroker_pb2.DESCRIPTOR.services_by_name["Toolbroker"].full_name

# An offer within these limits takes a few milliseconds, so it runs on the event loop.
MAX_SMALL_BYTES = 256 * 1024
MAX_SMALL_NAMES = 128
_SMALL_CAPACITY_BYTES = 4 * 1024 * 1024

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")
_Context = grpc.aio.ServicerContext[Any, Any]

_log = logging.getLogger(__name__)


class _Servicer(toolbroker_pb2_grpc.ToolbrokerServicer):
    """The gRPC methods. Large tool sets have their own broker and thread, so they delay no other calls."""

    def __init__(self, thread: Executor, servers: Generations[Registry], metrics: BrokerMetrics) -> None:
        self._small = NameBroker(_SMALL_CAPACITY_BYTES)
        self._large = NameBroker()
        self._thread = thread
        self._servers = servers
        self._metrics = metrics

    async def _on_thread(self, method: Callable[[_Request], _Response], request: _Request) -> _Response:
        return await asyncio.get_running_loop().run_in_executor(self._thread, method, request)

    async def Offer(self, request: OfferRequest, context: _Context) -> OfferResponse:
        async with rpc.statuses_from_errors(context):
            num_names = len(request.tools) + len(request.mentions)
            if num_names > MAX_SMALL_NAMES or request.ByteSize() > MAX_SMALL_BYTES:
                return await self._on_thread(self._large.offer, request)
            return self._small.offer(request)

    async def Resolve(self, request: ResolveRequest, context: _Context) -> ResolveResponse:
        async with rpc.statuses_from_errors(context):
            try:
                response = self._small.resolve(request)
            except UnknownToolSet:
                response = await self._on_thread(self._large.resolve, request)
        if not response.resolved:
            self._metrics.unresolved_calls.inc()
            _log.info("The model called %.100r, which names no single tool.", request.call.name)
        return response

    async def ListTools(self, request: ListToolsRequest, context: _Context) -> ListToolsResponse:
        with self._servers.leased() as servers:
            return await servers.list_tools(request.server)

    async def Call(self, request: CallRequest, context: _Context) -> CallResponse:
        return await self._metrics.counted_call(request)

    async def AskApproval(self, request: AskApprovalRequest, context: _Context) -> AskApprovalResponse:
        async with rpc.statuses_from_errors(context):
            return AskApprovalResponse(approval_id=await self._servers.current.ask_approval(request.call))

    async def SettleApprovals(
        self, request: SettleApprovalsRequest, context: _Context
    ) -> SettleApprovalsResponse:
        async with rpc.statuses_from_errors(context):
            return SettleApprovalsResponse(may_have_run=await self._servers.current.settle_approvals(request))

    async def Servers(self, request: ServersRequest, context: _Context) -> ServersResponse:
        return ServersResponse(servers=self._servers.current.statuses())

    async def Reconnect(self, request: ReconnectRequest, context: _Context) -> ServersResponse:
        async with rpc.statuses_from_errors(context):
            self._servers.current.reconnect(request.label)
        return ServersResponse(servers=self._servers.current.statuses())


@contextlib.asynccontextmanager
async def running(
    address: str,
    state_dir: Path,
    config: Config | None = None,
    telemetry: Telemetry | None = None,
    follow: FollowReloads = never_reload,
) -> AsyncIterator[None]:
    """Serves a new broker, with the configuration's MCP servers, for the length of the block."""
    config = msgspec.structs.replace(config or Config(), state_dir=str(state_dir))
    telemetry = telemetry or Telemetry("toolbroker")
    observer = CallObserver(telemetry, SERVICE_NAME, REQUEST_METHODS)
    with ThreadPoolExecutor(1, "large tool sets") as thread:
        async with running_servers(config) as servers, in_background(follow(servers)):
            servicer = _Servicer(thread, servers, BrokerMetrics(telemetry, servers))
            register = functools.partial(toolbroker_pb2_grpc.add_ToolbrokerServicer_to_server, servicer)
            async with rpc.listening(address, state_dir, SERVICE_NAME, register, config.services, [observer]):
                yield


async def serve(
    config: Config, address: str, telemetry: Telemetry | None = None, follow: FollowReloads = never_reload
) -> None:
    """Serves until SIGINT or SIGTERM."""
    stop = rpc.stop_signal()
    heartbeats.watch_event_loop("toolbroker", config.services)
    async with running(address, config.state_path, config, telemetry, follow):
        await stop.wait()
