"""The worker's gRPC service."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import Any

import grpc

from trunkline_inference.core.embedder import Embedder
from trunkline_inference.core.loaded_model import LoadedModel
from trunkline_inference.kv_cache import disk_folder
from trunkline_inference.server.embedding_thread import EmbeddingThread
from trunkline_inference.server.metrics import observe_worker
from trunkline_inference.server.multiplex import Feeds
from trunkline_inference.server.recent_conversations import RecentConversations
from trunkline_inference.server.scheduler_thread import SchedulerThread, WorkerLimits
from trunkline_inference.turn.processor import TurnProcessor
from trunkline_protos import inference_pb2, inference_pb2_grpc
from trunkline_protos.conversation_pb2 import Event
from trunkline_protos.inference_pb2 import (
    TASK_EMBEDDING,
    CountTokensResponse,
    DescribeRequest,
    DescribeResponse,
    FeedRequest,
    GenerateRequest,
    PrefillWhileIdleResponse,
    StatsRequest,
    StatsResponse,
)
from trunkline_runtime import rpc
from trunkline_runtime.config.services import DEFAULT_SERVICES, ServicesConfig
from trunkline_runtime.memory import tune_for_requests
from trunkline_runtime.model_tasks import check_task, text_tasks
from trunkline_runtime.telemetry import Telemetry
from trunkline_runtime.watchdog import heartbeats

SERVICE_NAME = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name


class _Servicer(inference_pb2_grpc.InferenceServicer):
    def __init__(
        self, description: DescribeResponse, scheduler_thread: SchedulerThread | EmbeddingThread
    ) -> None:
        self._description = description
        self._scheduler_thread = scheduler_thread
        self._feeds = Feeds()
        self._recent = RecentConversations()

    async def Describe(
        self, request: DescribeRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> DescribeResponse:
        return self._description

    async def Stats(
        self, request: StatsRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> StatsResponse:
        stats = self._scheduler_thread.stats()
        stats.conversations.update(self._recent.seconds_ago())
        return stats

    async def CountTokens(
        self, request: GenerateRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> CountTokensResponse:
        async with rpc.statuses_from_errors(context):
            check_task(self._description, request.conversation)
            return CountTokensResponse(input_tokens=await self._scheduler_thread.count_tokens(request))

    async def PrefillWhileIdle(
        self, request: GenerateRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> PrefillWhileIdleResponse:
        async with rpc.statuses_from_errors(context):
            check_task(self._description, request.conversation)
            if isinstance(self._scheduler_thread, SchedulerThread):
                await self._scheduler_thread.prefill_while_idle(request)
            return PrefillWhileIdleResponse()

    async def Generate(  # type: ignore[override]
        self, request: GenerateRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        async with (
            rpc.statuses_from_errors(context),
            contextlib.aclosing(self._turn(request)) as turn,
        ):
            await self._feeds.deliver(request, turn, context.write)

    async def _turn(self, request: GenerateRequest) -> AsyncGenerator[list[Event]]:
        check_task(self._description, request.conversation)
        async with contextlib.aclosing(self._scheduler_thread.generate(request)) as batches:
            accepted = await anext(batches)
            # The conversation is listed only once accepted, since a refused turn leaves no KV cache here.
            with self._recent.running(request.conversation_key):
                yield accepted
                async for batch in batches:
                    yield batch

    async def Feed(  # type: ignore[override]
        self, request: FeedRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        async with rpc.statuses_from_errors(context):
            await self._feeds.serve(request.feed_id, context.write)


def _abilities(model: LoadedModel, processor: TurnProcessor) -> DescribeResponse:
    return DescribeResponse(
        context=model.backend.context,
        reasons=processor.format.template.reasons,
        sees=processor.sees,
        efforts=processor.format.template.efforts,
        instructions=model.instructions,
        tasks=text_tasks(has_template=bool(model.chat_template)),
    )


@contextlib.asynccontextmanager
async def running(
    model: LoadedModel | Embedder,
    name: str,
    address: str,
    state_dir: Path,
    limits: WorkerLimits | None = None,
    settings: ServicesConfig = DEFAULT_SERVICES,
    telemetry: Telemetry | None = None,
) -> AsyncIterator[asyncio.Future[None]]:
    """Serves for the length of the block. The future that it yields ends early if the engine fails."""
    limits = limits or WorkerLimits()
    description = DescribeResponse(model=name, engine=model.engine, device=model.device)
    scheduler_thread: SchedulerThread | EmbeddingThread
    if isinstance(model, LoadedModel):
        processor = TurnProcessor(model)
        description.MergeFrom(_abilities(model, processor))
        disk_folder_path = state_dir / disk_folder.FOLDER_NAME
        scheduler_thread = SchedulerThread(
            model.backend, processor, limits, disk_folder_path, settings.delta_interval_ms
        )
    else:
        description.MergeFrom(DescribeResponse(context=model.context, tasks=[TASK_EMBEDDING]))
        scheduler_thread = EmbeddingThread(model, limits.max_requests)
    register = functools.partial(
        inference_pb2_grpc.add_InferenceServicer_to_server, _Servicer(description, scheduler_thread)
    )
    observer = observe_worker(telemetry, SERVICE_NAME, name, scheduler_thread.stats)
    async with (
        scheduler_thread.scheduling() as scheduling,
        rpc.listening(address, state_dir, SERVICE_NAME, register, settings, [observer]),
    ):
        yield scheduling


async def serve(
    model: LoadedModel | Embedder,
    name: str,
    address: str,
    state_dir: Path,
    limits: WorkerLimits | None = None,
    settings: ServicesConfig = DEFAULT_SERVICES,
    telemetry: Telemetry | None = None,
) -> None:
    """Serves until SIGINT or SIGTERM. A failed or stuck engine ends the process, to be started afresh."""
    stop = rpc.stop_signal()
    heartbeats.watch_event_loop("worker", settings)
    tune_for_requests()
    with contextlib.closing(model.backend if isinstance(model, LoadedModel) else model):
        async with running(model, name, address, state_dir, limits, settings, telemetry) as scheduling:
            scheduling.add_done_callback(lambda _: stop.set())
            await stop.wait()
