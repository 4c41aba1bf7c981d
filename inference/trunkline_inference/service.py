"""The worker's gRPC service."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from trunkline_inference.loaded_model import LoadedModel
from trunkline_inference.runner import MAX_REQUESTS, Runner
from trunkline_inference.turns import Turns
from trunkline_protos import inference_pb2, inference_pb2_grpc
from trunkline_protos.inference_pb2 import (
    DescribeRequest,
    DescribeResponse,
    GenerateRequest,
    GenerateResponse,
)
from trunkline_runtime import rpc

SERVICE_NAME = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name


class _Servicer(inference_pb2_grpc.InferenceServicer):
    def __init__(self, description: DescribeResponse, runner: Runner) -> None:
        self._description = description
        self._runner = runner

    async def Describe(
        self, request: DescribeRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> DescribeResponse:
        return self._description

    async def Generate(  # type: ignore[override]
        self, request: GenerateRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        async with (
            rpc.statuses_from_errors(context),
            contextlib.aclosing(self._runner.generate(request)) as turn,
        ):
            async for events in turn:
                await context.write(GenerateResponse(events=events))


@contextlib.asynccontextmanager
async def running(
    model: LoadedModel, name: str, address: str, state_dir: Path, max_requests: int = MAX_REQUESTS
) -> AsyncIterator[asyncio.Future[None]]:
    """Serves for the length of the block. The future that it gives ends early if the engine fails."""
    turns = Turns(model)
    description = DescribeResponse(
        model=name,
        context=model.backend.context,
        reasons=turns.format.template.reasons,
        engine=model.engine,
        device=model.device,
    )
    runner = Runner(model.backend, turns, max_requests)
    register = functools.partial(
        inference_pb2_grpc.add_InferenceServicer_to_server, _Servicer(description, runner)
    )
    with ThreadPoolExecutor(1, "scheduler") as thread:
        scheduling = asyncio.get_running_loop().run_in_executor(thread, runner.run)
        try:
            async with rpc.listening(address, state_dir, SERVICE_NAME, register):
                yield scheduling
        finally:
            runner.stop()
            await scheduling


async def serve(model: LoadedModel, name: str, address: str, state_dir: Path) -> None:
    """Serves until SIGINT or SIGTERM. A failed engine ends the process, so that it is started afresh."""
    stop = rpc.stop_signal()
    with contextlib.closing(model.backend):
        async with running(model, name, address, state_dir) as scheduling:
            scheduling.add_done_callback(lambda _: stop.set())
            await stop.wait()
