"""The edge's gRPC client for one inference worker."""

from collections.abc import AsyncGenerator, Sequence
from pathlib import Path

import grpc

from trunkline_edge.core.errors import TooLarge
from trunkline_edge.core.grpc_channel import ServiceChannel
from trunkline_edge.core.limits import megabytes
from trunkline_edge.core.thread_offload import off_loop_if
from trunkline_edge.workers.multiplex import Feed
from trunkline_edge.workers.router import Load, hashed
from trunkline_protos.conversation_pb2 import Event
from trunkline_protos.inference_pb2 import (
    DescribeRequest,
    DescribeResponse,
    FeedRequest,
    FeedResponse,
    GenerateRequest,
    GenerateResponse,
    StatsRequest,
    StatsResponse,
)
from trunkline_protos.inference_pb2_grpc import InferenceStub
from trunkline_runtime.config import Config
from trunkline_runtime.model_tasks import check_task
from trunkline_runtime.rpc import MAX_MESSAGE_BYTES, errors_from_statuses

STATS_TIMEOUT_SECONDS = 1


class Worker:
    """One worker. `name` and `context`, from the config, replace its own name and lower its context."""

    def __init__(
        self,
        address: str,
        config: Config,
        name: str | None = None,
        context: int | None = None,
        host: str | None = None,
    ) -> None:
        self.connection = ServiceChannel("inference worker", address, config, host)
        self.seed = hashed(address.encode())
        self.load = Load()
        # The worker's latest description, which is kept while it restarts.
        self.description: DescribeResponse | None = None
        # It grows when the worker restarts, and so loses its KV cache.
        self.num_connections = 0
        self._name = name
        self._context = context
        self._stub = InferenceStub(self.connection.channel)
        # This call takes bytes, so that checking a request's size does not serialize it twice.
        self._generate: grpc.aio.UnaryStreamMultiCallable[bytes, GenerateResponse] = (
            self.connection.channel.unary_stream(
                "/trunkline.v1.Inference/Generate", response_deserializer=GenerateResponse.FromString
            )
        )
        self._feed = Feed(self._feed_messages)

    @property
    def name(self) -> str | None:
        return self.description.model if self.description else self._name

    @property
    def is_up(self) -> bool:
        return self.connection.problem is None

    @property
    def label(self) -> str:
        """The display name. It leaves out a socket's folder, which is private."""
        return f"{self.name} on {Path(self.connection.address).name.removesuffix('.sock')}"

    async def stats(self) -> StatsResponse:
        with errors_from_statuses(self.connection.service):
            return await self._stub.Stats(
                StatsRequest(), metadata=self.connection.metadata, timeout=STATS_TIMEOUT_SECONDS
            )

    async def count_tokens(self, request: GenerateRequest) -> int:
        with errors_from_statuses(self.connection.service):
            return (await self._stub.CountTokens(request, metadata=self.connection.metadata)).input_tokens

    async def prefill_while_idle(self, request: GenerateRequest) -> None:
        with errors_from_statuses(self.connection.service):
            await self._stub.PrefillWhileIdle(request, metadata=self.connection.metadata)

    async def close(self) -> None:
        await self.connection.channel.close()

    async def watch(self) -> None:
        await self.connection.watch(self._describe)

    async def _describe(self) -> None:
        with errors_from_statuses(self.connection.service):
            description = await self._stub.Describe(DescribeRequest(), metadata=self.connection.metadata)
        description.model = self._name or description.model
        description.context = min(description.context, self._context or description.context)
        self.description = description
        self.num_connections += 1

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Sequence[Event], None]:
        if self.description:  # an older worker would take any request for a chat
            check_task(self.description, request.conversation)
        if self._feed.is_closed:
            self._feed = Feed(self._feed_messages)
        with self._feed.joined() as inbox, errors_from_statuses(self.connection.service):
            request.feed_id, request.turn_number = self._feed.id, inbox.turn_number
            serialized = await off_loop_if(False, _serialized, request)
            call = self._generate(serialized, metadata=self.connection.metadata)
            try:
                async for response in call:
                    if response.events and response.events[0].HasField("accepted"):
                        response.events[0].accepted.worker = self.label
                    yield response.events
                    while response.moves_to_feed and (batches := await inbox.take()) is not None:
                        for batch in batches:
                            yield batch
            finally:
                call.cancel()

    async def _feed_messages(self, feed_id: str) -> AsyncGenerator[FeedResponse, None]:
        call = self._stub.Feed(FeedRequest(feed_id=feed_id), metadata=self.connection.metadata)
        try:
            with errors_from_statuses(self.connection.service):
                async for message in call:
                    yield message
        finally:
            call.cancel()


def _serialized(request: GenerateRequest) -> bytes:
    serialized = request.SerializeToString()
    # gRPC would refuse it under the status that means a full queue, and the client would retry.
    if len(serialized) > MAX_MESSAGE_BYTES:
        raise TooLarge(f"With its tools offered, the request is larger than {megabytes(MAX_MESSAGE_BYTES)}.")
    return serialized
