"""Meters each call of a model, local or upstream. Usage, budgets, speeds and captures all start here.

A turn has several generations if the model is asked again, runs server-side tools or falls back on another.
"""

import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing

from trunkline_edge.core.thread_offload import HEAVY_BYTES, off_loop_if
from trunkline_edge.core.token_estimate import estimate_tokens, tokens_in
from trunkline_edge.telemetry.cache_misses import costly_miss
from trunkline_edge.telemetry.captures import CapturedGeneration, CapturedRequest
from trunkline_edge.telemetry.credentials import without_credentials
from trunkline_edge.telemetry.request_context import TurnRecord, current_context, shortened
from trunkline_protos.conversation_pb2 import Conversation, Event, Finish, Progress, Usage
from trunkline_protos.inference_pb2 import GenerateRequest

_Batches = AsyncGenerator[Sequence[Event], None]
# Output that comes in a shorter time was held back somewhere, and says nothing of the model's speed.
_MIN_DECODE_SECONDS = 0.05


class Generation:
    """What one call of a model has used so far. The turn's record follows it."""

    def __init__(self, record: TurnRecord, captured: CapturedRequest | None) -> None:
        self.usage = Usage()
        self._record = record
        self._is_upstream = bool(record.upstream)
        self._has_final_count = False
        self._output_bytes = 0
        self._has_reasoned = False
        self._prefill_seconds: float | None = None
        self._asked = time.monotonic()
        self._is_sent = False
        self._first_payload: float | None = None
        # When output was first seen, and how many tokens there were by then.
        self._first_output: tuple[float, int] | None = None
        self._earlier_decoding = record.decoded_tokens, record.decode_seconds
        self._request = captured
        self._text = CapturedGeneration(record.model, record.upstream)
        if self._request:
            self._request.generations.append(self._text)

    async def note_sent(self, body: bytes, hide: Callable[[bytes], bytes]) -> None:
        """Notes an upstream's request. `hide` removes that upstream's own secrets from a text."""
        self._asked, self._is_sent, self._first_payload = time.monotonic(), True, None
        if self._request:
            self._keep_prompt(hide(await off_loop_if(len(body) > HEAVY_BYTES, without_credentials, body)))

    def note_received(self, payloads: Iterable[bytes], hide: Callable[[bytes], bytes]) -> None:
        self._first_payload = self._first_payload or time.monotonic()
        if self._request:
            self._text.reply += self._request.fitted(b"".join(hide(data) + b"\n" for data in payloads))

    def _keep_prompt(self, prompt: bytes) -> None:
        """A second prompt is another try, whose reply starts afresh."""
        if self._request:
            self._text.prompt, self._text.reply = self._request.fitted(prompt), bytearray()

    def read(self, batch: Sequence[Event], conversation: Conversation) -> list[Event]:
        """Takes note of a batch, and returns the events that are for the turn."""
        events = []
        for event in batch:
            kind = event.WhichOneof("kind")
            if kind == "progress":
                self._note_progress(event.progress)
                continue
            events.append(event)
            if kind in ("text", "reasoning"):
                self._output_bytes += len(getattr(event, kind).encode())
                self._has_reasoned |= kind == "reasoning"
                self._first_output = self._first_output or (time.monotonic(), 1)
            elif kind == "call":
                self._output_bytes += event.call.ByteSize()
            elif kind == "accepted" and not self._is_upstream:
                self._asked = time.monotonic()
            elif kind == "finish":
                self._has_final_count = bool(event.finish.usage.input_tokens)
                if event.finish.usage.ListFields():
                    self.count(event.finish.usage)
                self._note_speed()
                self._judge_cache(conversation, event.finish)
        return events

    def _note_progress(self, progress: Progress) -> None:
        if progress.prompt:
            self._keep_prompt(progress.prompt)
        if self._request:
            self._text.reply += self._request.fitted(progress.reply)
        if progress.HasField("usage"):
            self._first_output = self._first_output or (time.monotonic(), progress.usage.output_tokens)
            if self._prefill_seconds is None:
                self._prefill_seconds = progress.prefill_seconds
            self.count(progress.usage)
            self._note_speed()

    def count(self, usage: Usage) -> None:
        """Takes the usage so far, in place of the last."""
        record, last = self._record, self.usage
        record.input_tokens += usage.input_tokens - last.input_tokens
        record.cached_tokens += usage.cached_tokens - last.cached_tokens
        record.output_tokens += usage.output_tokens - last.output_tokens
        last.CopyFrom(usage)

    def _unseen_tokens(self) -> int:
        """The tokens of reasoning that an upstream did not stream. They came before any output."""
        return self.usage.reasoning_tokens if self._is_upstream and not self._has_reasoned else 0

    def _note_speed(self) -> None:
        # An upstream's call is an event only once it is whole, so its stream's start stands in.
        start, num_earlier = self._first_output or (self._first_payload or time.monotonic(), 1)
        tokens = self.usage.output_tokens - self._unseen_tokens() - num_earlier
        if tokens > 0 and (seconds := time.monotonic() - start) >= _MIN_DECODE_SECONDS:
            self._record.decoded_tokens = self._earlier_decoding[0] + tokens
            self._record.decode_seconds = self._earlier_decoding[1] + seconds

    def _judge_cache(self, conversation: Conversation, finish: Finish) -> None:
        self._record.cache_break = self._record.cache_break or finish.cache_break
        if (seconds := self._prefill_seconds) is None:
            first = self._first_output[0] if self._first_output and not self._unseen_tokens() else None
            seconds = (first or self._first_payload or time.monotonic()) - self._asked
        miss, worst = costly_miss(conversation, finish, seconds, self._is_upstream), self._record.cache_miss
        if miss and (worst is None or miss.seconds > worst.seconds):
            self._record.cache_miss = miss

    def estimate_the_rest(self, conversation: Conversation, has_failed: bool) -> bool:
        """Fills in the counts that never came, and says whether it had to."""
        known = self.usage
        if self._has_final_count or (known.input_tokens and not self._is_upstream):
            return False
        # An upstream charges nothing for a refusal, but does for a request that is cancelled while it works.
        if not (known.input_tokens or self._output_bytes or (self._is_sent and not has_failed)):
            return False
        usage = Usage()
        usage.CopyFrom(known)
        usage.input_tokens = known.input_tokens or estimate_tokens(conversation)
        usage.output_tokens = max(known.output_tokens, tokens_in(self._output_bytes))
        self.count(usage)
        return True


async def metered(
    model: str,
    request: GenerateRequest,
    generate: Callable[[Generation], _Batches],
    upstream: str = "",
) -> _Batches:
    """Runs a model's `generate` within the key's budget, and counts what it used, however it ends."""
    context, conversation = current_context(), request.conversation
    monitor, key = context.monitor, context.key
    # Work that no request asked for, such as a prefill in idle time, is nobody's usage.
    record = context.turn or TurnRecord()
    record.model, record.upstream, record.worker = shortened(model), upstream, upstream or record.worker
    if monitor and key:
        await monitor.ledger.admit(key, record.model, is_upstream=bool(upstream))
    generation, has_failed = Generation(record, context.captured), False
    request.reports_progress, request.reports_text = True, context.captured is not None
    try:
        async with aclosing(generate(generation)) as batches:
            async for batch in batches:
                if events := generation.read(batch, conversation):
                    yield events
    except Exception:
        has_failed = True
        raise
    finally:
        is_estimate = generation.estimate_the_rest(conversation, has_failed)
        if monitor and key and generation.usage.ListFields():
            monitor.count_generation(key, record, generation.usage, is_estimate)
