"""The broker behind gRPC."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import grpc

from trunkline_protos import toolbroker_pb2, toolbroker_pb2_grpc
from trunkline_protos.toolbroker_pb2 import OfferRequest, OfferResponse, ResolveRequest, ResolveResponse
from trunkline_runtime import rpc
from trunkline_runtime.config import Config
from trunkline_runtime.errors import UnknownToolSet
from trunkline_toolbroker.broker import Broker

SERVICE_NAME = toolbroker_pb2.DESCRIPTOR.services_by_name["Toolbroker"].full_name

# An offer within these takes some milliseconds.
MAX_SMALL_BYTES = 256 * 1024
MAX_SMALL_NAMES = 128
_SMALL_CAPACITY_BYTES = 4 * 1024 * 1024

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")

_log = logging.getLogger(__name__)


class _Servicer(toolbroker_pb2_grpc.ToolbrokerServicer):
    """Large tool sets have a broker of their own on one thread, so that they hold up no other's calls."""

    def __init__(self, thread: Executor) -> None:
        self._small = Broker(_SMALL_CAPACITY_BYTES)
        self._large = Broker()
        self._thread = thread

    async def _on_thread(self, method: Callable[[_Request], _Response], request: _Request) -> _Response:
        return await asyncio.get_running_loop().run_in_executor(self._thread, method, request)

    async def Offer(
        self, request: OfferRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> OfferResponse:
        async with rpc.statuses_from_errors(context):
            num_names = len(request.tools) + len(request.mentions)
            if num_names > MAX_SMALL_NAMES or request.ByteSize() > MAX_SMALL_BYTES:
                return await self._on_thread(self._large.offer, request)
            return self._small.offer(request)

    async def Resolve(
        self, request: ResolveRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> ResolveResponse:
        async with rpc.statuses_from_errors(context):
            try:
                response = self._small.resolve(request)
            except UnknownToolSet:
                response = await self._on_thread(self._large.resolve, request)
        if not response.resolved:
            _log.info("The model called %.100r, which names no single tool.", request.call.name)
        return response


@contextlib.asynccontextmanager
async def running(address: str, state_dir: Path) -> AsyncIterator[None]:
    """Serves a new broker for the length of the block."""
    with ThreadPoolExecutor(1, "large tool sets") as thread:
        register = functools.partial(toolbroker_pb2_grpc.add_ToolbrokerServicer_to_server, _Servicer(thread))
        async with rpc.listening(address, state_dir, SERVICE_NAME, register):
            yield


async def serve(config: Config, address: str) -> None:
    """Serves until SIGINT or SIGTERM."""
    stop = rpc.stop_signal()
    async with running(address, config.state_path):
        await stop.wait()
