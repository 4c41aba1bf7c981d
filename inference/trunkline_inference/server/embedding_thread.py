"""Runs an embedding model on a thread of its own. Requests take turns there, one batch at a time."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from trunkline_inference.core.embedder import Embedder
from trunkline_inference.core.interruption import interruption_point
from trunkline_inference.server.tenant_quotas import TenantQuotas
from trunkline_protos.conversation_pb2 import Accepted, Event, Finish, Input, Usage
from trunkline_protos.inference_pb2 import GenerateRequest, StatsResponse
from trunkline_runtime.errors import ContextOverflow, InvalidRequest, Unavailable
from trunkline_runtime.watchdog.heartbeats import watched

_Tokens = Sequence[int]

# A text with more characters than this for each token of the context is refused without tokenizing it.
_MAX_CHARACTERS_PER_TOKEN = 64
# Up to this size, tokenizing takes less time than handing it to a thread.
_INLINE_BYTES = 2048
_EVENTS_PER_MESSAGE = 32
# A slow CPU takes about this long, for the watchdog.
_SECONDS_PER_TOKEN = 0.01


class EmbeddingThread:
    """The counterpart of `SchedulerThread`. A query waits for one batch of an index's, and not for all."""

    def __init__(self, embedder: Embedder, max_requests: int) -> None:
        self._embedder = embedder
        self._quotas = TenantQuotas(max_requests)
        self._thread = ThreadPoolExecutor(1, "embedder")
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stats = StatsResponse()

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[list[Event]]:
        """Yields the vectors only once all are there, so that another worker can start the request again."""
        with self._quotas.queue_place(request.conversation.tenant):
            is_small = request.ByteSize() <= _INLINE_BYTES
            inputs = (
                self._encode(request) if is_small else await self._quotas.run_in_pool(self._encode, request)
            )
            self._stats.running += 1
            try:
                vectors = [vector for batch in self._batches(inputs) for vector in await self._embed(batch)]
            finally:
                self._stats.running -= 1
            num_tokens = sum(map(len, inputs))
            self._stats.input_tokens += num_tokens
            finish = Event(finish=Finish(usage=Usage(input_tokens=num_tokens)))
            events = [Event(accepted=Accepted()), *(Event(vector=each.tobytes()) for each in vectors), finish]
            for start in range(0, len(events), _EVENTS_PER_MESSAGE):
                yield events[start : start + _EVENTS_PER_MESSAGE]

    async def count_tokens(self, request: GenerateRequest) -> int:
        return sum(map(len, await self._quotas.run_in_pool(self._encode, request)))

    def stats(self) -> StatsResponse:
        stats = StatsResponse()
        stats.CopyFrom(self._stats)
        return stats

    @contextlib.asynccontextmanager
    async def scheduling(self) -> AsyncIterator[asyncio.Future[None]]:
        """Keeps the thread for the length of the block. If the engine fails, the future ends early."""
        with self._thread:
            yield self._failure
        if self._failure.done():
            await self._failure

    def _encode(self, request: GenerateRequest) -> list[_Tokens]:
        return [self._tokens(each, index) for index, each in enumerate(request.conversation.embedding.inputs)]

    def _tokens(self, given: Input, index: int) -> _Tokens:
        interruption_point()
        context = self._embedder.context
        if len(text := given.text) > context * _MAX_CHARACTERS_PER_TOKEN:
            raise _too_long(index, f"{len(text)} characters", context)
        tokens = list(given.tokens) or self._embedder.encode(text)
        if len(tokens) > context:
            raise _too_long(index, f"{len(tokens)} tokens", context)
        if not tokens:
            raise InvalidRequest(f"Input {index} is empty.")
        if max(tokens) >= self._embedder.vocabulary_size:
            raise InvalidRequest(f"Input {index} has token {max(tokens)}, which the model lacks. Send text.")
        return tokens

    def _batches(self, inputs: Sequence[_Tokens]) -> Iterator[list[_Tokens]]:
        embedder, batch, size = self._embedder, list[_Tokens](), 0
        for tokens in inputs:
            is_full = (
                len(batch) == embedder.max_batch_inputs or size + len(tokens) > embedder.max_batch_tokens
            )
            if batch and is_full:
                yield batch
                batch, size = [], 0
            batch.append(tokens)
            size += len(tokens)
        yield batch

    async def _embed(self, batch: Sequence[_Tokens]) -> NDArray[np.float32]:
        def work() -> NDArray[np.float32]:
            with watched("the engine", _SECONDS_PER_TOKEN * sum(map(len, batch))):
                return self._embedder.embed(batch)

        try:
            return await asyncio.wrap_future(self._thread.submit(work))
        except Exception as error:
            if not self._failure.done():
                self._failure.set_exception(error)
            raise Unavailable(f"The worker's engine failed: {error!r}") from error


def _too_long(index: int, size: str, context: int) -> ContextOverflow:
    return ContextOverflow(
        f"Input {index} has {size}, and the model's context holds {context} tokens. Split it."
    )
