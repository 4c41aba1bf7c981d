"""The broker behind gRPC."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import grpc

from trunkline_protos import toolbroker_pb2, toolbroker_pb2_grpc
from trunkline_protos.toolbroker_pb2 import OfferRequest, OfferResponse, ResolveRequest, ResolveResponse
from trunkline_runtime import rpc
from trunkline_runtime.config import Config
from trunkline_toolbroker.broker import Broker

SERVICE_NAME = toolbroker_pb2.DESCRIPTOR.services_by_name["Toolbroker"].full_name

_log = logging.getLogger(__name__)


class _Servicer(toolbroker_pb2_grpc.ToolbrokerServicer):
    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    async def Offer(
        self, request: OfferRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> OfferResponse:
        async with rpc.statuses_from_errors(context):
            return self._broker.offer(request)

    async def Resolve(
        self, request: ResolveRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> ResolveResponse:
        async with rpc.statuses_from_errors(context):
            response = self._broker.resolve(request)
        if not response.resolved:
            _log.info("The model called %.100r, which names no single tool.", request.call.name)
        return response


def running(address: str, state_dir: Path) -> contextlib.AbstractAsyncContextManager[None]:
    """Serves a new broker for the length of the block."""
    servicer = _Servicer(Broker())
    return rpc.listening(
        address,
        state_dir,
        SERVICE_NAME,
        lambda server: toolbroker_pb2_grpc.add_ToolbrokerServicer_to_server(servicer, server),
    )


async def serve(config: Config, address: str) -> None:
    """Serves until SIGINT or SIGTERM."""
    stop = rpc.stop_signal()
    async with running(address, config.state_path):
        await stop.wait()
