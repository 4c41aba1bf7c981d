"""Inference workers over gRPC, and the choice of one for a conversation."""

import hashlib
import itertools
from collections.abc import AsyncGenerator, Sequence, Set
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path

import grpc

from trunkline_edge.errors import TooLarge
from trunkline_edge.feed import Feed
from trunkline_edge.hosted import hosted_types
from trunkline_edge.limits import megabytes
from trunkline_edge.link import Link
from trunkline_protos.conversation_pb2 import ROLE_ASSISTANT, Conversation, Event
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
from trunkline_runtime.errors import Unavailable
from trunkline_runtime.rpc import MAX_MESSAGE_BYTES, errors_from_statuses

STATS_TIMEOUT_SECONDS = 1


class Worker:
    """One worker. `name` and `context`, from the config, replace its own name and lower its context."""

    def __init__(
        self, address: str, state_dir: Path, name: str | None = None, context: int | None = None
    ) -> None:
        self.link = Link("inference worker", address, state_dir)
        # Its latest, kept while it restarts.
        self.description: DescribeResponse | None = None
        self._name = name
        self._context = context
        self._stub = InferenceStub(self.link.channel)
        # It takes bytes: measuring a message for the stub would serialize it a second time.
        self._generate: grpc.aio.UnaryStreamMultiCallable[bytes, GenerateResponse] = (
            self.link.channel.unary_stream(
                "/trunkline.v1.Inference/Generate", response_deserializer=GenerateResponse.FromString
            )
        )
        self._feed = Feed(self._feed_messages)

    @property
    def name(self) -> str | None:
        return self.description.model if self.description else self._name

    @property
    def label(self) -> str:
        """For people: a socket's file name says enough, and its folder is private."""
        return f"{self.name} on {Path(self.link.address).name.removesuffix('.sock')}"

    async def stats(self) -> StatsResponse:
        return await self._stub.Stats(
            StatsRequest(), metadata=self.link.metadata, timeout=STATS_TIMEOUT_SECONDS
        )

    async def count_tokens(self, request: GenerateRequest) -> int:
        with errors_from_statuses(self.link.service):
            return (await self._stub.CountTokens(request, metadata=self.link.metadata)).input_tokens

    async def close(self) -> None:
        await self.link.channel.close()

    async def watch(self) -> None:
        await self.link.watch(self._describe)

    async def _describe(self) -> None:
        with errors_from_statuses(self.link.service):
            description = await self._stub.Describe(DescribeRequest(), metadata=self.link.metadata)
        description.model = self._name or description.model
        description.context = min(description.context, self._context or description.context)
        self.description = description

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Sequence[Event], None]:
        if self._feed.is_closed:
            self._feed = Feed(self._feed_messages)
        with self._feed.joined() as inbox, errors_from_statuses(self.link.service):
            request.feed_id, request.turn_number = self._feed.id, inbox.turn_number
            call = self._generate(_serialized(request), metadata=self.link.metadata)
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
        call = self._stub.Feed(FeedRequest(feed_id=feed_id), metadata=self.link.metadata)
        try:
            with errors_from_statuses(self.link.service):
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


@dataclass(frozen=True)
class Replicas:
    """The workers of one model. A conversation sticks to one, which holds its prefix, while that is up."""

    workers: Sequence[Worker]
    affinity: str | None

    def left_out(self, conversation: Conversation) -> Set[str]:
        return hosted_types(conversation)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Sequence[Event], None]:
        ranked = self._ranked(request.conversation)
        for worker in ranked:
            has_answered = False
            try:
                async with aclosing(worker.generate(request)) as batches:
                    async for batch in batches:
                        has_answered = True
                        yield batch
                return
            except Unavailable:
                if has_answered or worker is ranked[-1]:
                    raise

    async def count_tokens(self, request: GenerateRequest) -> int:
        *preferred, last = self._ranked(request.conversation)
        for worker in preferred:
            with suppress(Unavailable):
                return await worker.count_tokens(request)
        return await last.count_tokens(request)

    def _ranked(self, conversation: Conversation) -> Sequence[Worker]:
        """Rendezvous hashing: a worker that comes or goes moves only its own conversations."""
        if len(self.workers) == 1:
            return self.workers
        key = hashlib.sha256(self.affinity.encode() if self.affinity else _opening(conversation)).digest()
        return sorted(
            self.workers,
            key=lambda worker: (
                worker.link.problem is not None,
                hashlib.sha256(key + worker.link.address.encode()).digest(),
            ),
        )


def _opening(conversation: Conversation) -> bytes:
    """What came before the model's first turn, which is the same on every turn."""
    items = itertools.takewhile(
        lambda item: item.HasField("message") and item.message.role != ROLE_ASSISTANT, conversation.items
    )
    return b"".join(item.SerializeToString() for item in items)
