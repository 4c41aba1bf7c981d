"""The Switchboard gRPC service, through which the edge reaches the model switcher."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

import grpc

from trunkline_cli.models.launches import PreparedModel
from trunkline_cli.serve.supervisor import Commands
from trunkline_cli.serve.switching.finder import ModelFinder
from trunkline_cli.serve.switching.pulls import Puller
from trunkline_cli.serve.switching.switcher import ModelSwitcher, ReadyWorkers
from trunkline_cli.serve.switching.workers import ModelWorkers, reclaimable_bytes, worker_services
from trunkline_inference.models.host import free_host_bytes
from trunkline_inference.models.placement import DeviceSet
from trunkline_protos import pulls_pb2_grpc, switchboard_pb2, switchboard_pb2_grpc
from trunkline_protos.switchboard_pb2 import (
    FindRequest,
    FindResponse,
    HoldRequest,
    HoldResponse,
    UnloadRequest,
    UnloadResponse,
    WatchRequest,
    WatchResponse,
)
from trunkline_runtime import rpc
from trunkline_runtime.config import Config
from trunkline_runtime.errors import StartupError

SERVICE_NAME = switchboard_pb2.DESCRIPTOR.services_by_name["Switchboard"].full_name


class _Servicer(switchboard_pb2_grpc.SwitchboardServicer):
    def __init__(self, switcher: ModelSwitcher, finder: ModelFinder) -> None:
        self._switcher = switcher
        self._finder = finder

    async def Find(self, request: FindRequest, context: grpc.aio.ServicerContext[Any, Any]) -> FindResponse:
        refusals = await self._finder.find(request.model)
        return FindResponse(models=self._switcher.found_names, refusals=refusals)

    async def Watch(
        self, request: WatchRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[WatchResponse]:
        async for status in self._switcher.watch():
            yield status

    async def Hold(  # type: ignore[override]
        self, request: HoldRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        async with rpc.statuses_from_errors(context):
            try:
                async with self._switcher.hold(request.model) as workers:
                    await context.write(HoldResponse(workers=workers))
                    await asyncio.Future()
            except StartupError as error:
                await context.write(HoldResponse(failure=str(error)))

    async def Unload(
        self, request: UnloadRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> UnloadResponse:
        return UnloadResponse(models=await self._switcher.unload(request.models))


@contextlib.asynccontextmanager
async def listening(
    switcher: ModelSwitcher, finder: ModelFinder, puller: Puller, address: str, state_dir: Path
) -> AsyncIterator[None]:
    """Serves the switcher and the puller for the length of the block, and then stops all their processes."""

    def register(server: grpc.aio.Server) -> None:
        switchboard_pb2_grpc.add_SwitchboardServicer_to_server(_Servicer(switcher, finder), server)
        pulls_pb2_grpc.add_PullerServicer_to_server(puller, server)

    async with rpc.listening(address, state_dir, SERVICE_NAME, register):
        try:
            yield
        finally:
            await asyncio.gather(switcher.close(), finder.close(), puller.close())


def build_switcher(models: Sequence[PreparedModel], commands: Commands) -> ModelSwitcher:
    """Builds a switcher that runs each model's workers as supervised processes."""
    # A model keeps its sockets through reloads, since the edge knows a worker by its address.
    first_numbers: dict[str, int] = {}

    async def run(
        model: PreparedModel, device_sets: Sequence[DeviceSet], report: Callable[[ReadyWorkers], None]
    ) -> None:
        first = first_numbers.setdefault(model.launch.name, 1 + len(first_numbers) * model.demand.workers)
        services = worker_services(commands, model, device_sets, first)
        await ModelWorkers(services, report).run()

    def host_budget(loaded: Sequence[PreparedModel]) -> int:
        if not any(model.demand.host_bytes for model in loaded):
            return 0
        budget = free_host_bytes() + reclaimable_bytes(loaded)
        return min(budget, commands.config.memory_bytes or budget)

    return ModelSwitcher(models, run, host_budget, idle_seconds(commands.config))


def idle_seconds(config: Config) -> float | None:
    return 60 * config.idle_minutes if config.idle_minutes else None
