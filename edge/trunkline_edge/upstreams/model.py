"""Sends a turn to an upstream model, and retries until the client has seen output."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, Callable, Sequence, Set
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import msgspec
from cachetools import LRUCache, TTLCache

from trunkline_edge.core.thread_offload import HEAVY_BYTES, HEAVY_ITEMS, off_loop_if
from trunkline_edge.telemetry.generations import Generation, metered
from trunkline_edge.telemetry.request_context import current_context
from trunkline_edge.upstreams import copilot, hosted_tools
from trunkline_edge.upstreams.access import Access, Authorization
from trunkline_edge.upstreams.chat_reader import ChatReader
from trunkline_edge.upstreams.chat_request import chat_request
from trunkline_edge.upstreams.completions import (
    CompletionReader,
    InfillReader,
    completion_request,
    infill_request,
)
from trunkline_edge.upstreams.embeddings import EmbeddingReader, embedding_request
from trunkline_edge.upstreams.failures import BrokenAnswer, Stalled, Unreachable, UpstreamError
from trunkline_edge.upstreams.listing import ModelFacts, server_root
from trunkline_edge.upstreams.messages_reader import MessagesReader
from trunkline_edge.upstreams.messages_request import LEAST_BUDGET, messages_request
from trunkline_edge.upstreams.ollama import OllamaReader, ollama_completion_request, ollama_request
from trunkline_edge.upstreams.quirks import (
    UpstreamQuirks,
    adapted,
    first_guess,
    lacks_reasoning,
    randomness_settings,
)
from trunkline_edge.upstreams.reader import Reader
from trunkline_edge.upstreams.responses_reader import ResponsesReader
from trunkline_edge.upstreams.responses_request import responses_request
from trunkline_edge.upstreams.stop_sequences import until_stop
from trunkline_edge.upstreams.tool_limit import advice_on_tools, with_a_tool
from trunkline_edge.upstreams.transport import Transport, joined_url
from trunkline_edge.upstreams.vendors import Vendor, vendor_of
from trunkline_edge.upstreams.wire import UpstreamRequest, UpstreamRequestSpec
from trunkline_protos.conversation_pb2 import Accepted, Conversation, Event, Finish, Item
from trunkline_protos.inference_pb2 import GenerateRequest

# The waits before the second and the third attempt, after a transient failure.
RETRY_DELAYS = (0.25, 1.0)
MAX_OWN_WAIT_SECONDS = 5
# A route with another model left allows the first retry, so that one slip does not cost the prompt's cache.
MAX_WAIT_BEFORE_FALLBACK_SECONDS = 0.5
# After the finish reason only the usage is still to come, so the wait is short.
USAGE_WAIT_SECONDS = 2

_MAX_ADAPTATIONS = 6
_STALE_REASONING = re.compile(
    r"encrypted.content|signature|reasoning_(content|text|opaque|details)|type .reasoning|reasoning item"
    r"|['`\"]reasoning['`\"]|thinking.{0,3}block|\.content.{0,5}array too long"
    r"|does not belong to this connection",
    re.IGNORECASE,
)
_OUTPUT_LIMIT = re.compile(r"max_(completion_|output_|new_)?tokens|(in|for) the completion|output tokens")
_LEAST_OUTPUT = re.compile(r"max_output_tokens.{0,80}>= (\d\d?)\b")
_SWITCHED_OFF = "This model is not enabled for the account. Enable it in Copilot's settings on GitHub."
_NO_RESPONSES = (
    "This model takes tools with reasoning only at /responses, which the upstream does not serve. Use one "
    'that does, or switch reasoning off with `extra_body = { reasoning_effort = "none" }`.'
)
# Each endpoint's request writer and stream reader.
_FORMATS: dict[str, tuple[Callable[[UpstreamRequestSpec], UpstreamRequest], type[Reader]]] = {
    "chat/completions": (chat_request, ChatReader),
    "responses": (responses_request, ResponsesReader),
    "v1/messages": (messages_request, MessagesReader),
    "api/chat": (ollama_request, OllamaReader),
    "completions": (completion_request, CompletionReader),
    "infill": (infill_request, InfillReader),
    "api/generate": (ollama_completion_request, OllamaReader),
    "embeddings": (embedding_request, EmbeddingReader),
}

logger = logging.getLogger(__name__)


class LearnedQuirks:
    """The quirks learned from one upstream's errors, so that each costs only one failed request."""

    def __init__(self) -> None:
        # Entries expire, as a server may load another model under the same name.
        self.quirks: TTLCache[str, UpstreamQuirks] = TTLCache(256, ttl=3600)
        self.refused_reasoning: LRUCache[int, None] = LRUCache(50_000)
        # Hashes of the extra fields and PDFs that were refused.
        self.refused_extras: TTLCache[int, None] = TTLCache(10_000, ttl=3600)


def _fingerprint(model: str, item: Item) -> int:
    return hash((model, item.reasoning_state.encrypted_content or item.reasoning))


def _is_heavy(conversation: Conversation) -> bool:
    schema_size = sum([len(tool.parameters_json) for tool in conversation.tools])
    return len(conversation.items) > HEAVY_ITEMS or schema_size > HEAVY_BYTES


def _encoded(spec: UpstreamRequestSpec) -> tuple[UpstreamRequest, bytes]:
    write, _ = _FORMATS[spec.endpoint]
    request = write(spec)
    return request, msgspec.json.encode(_merged(request.body, spec.extra_body))


def _merged(own: Any, extra: Any) -> Any:
    if not isinstance(extra, dict):
        return extra
    own = msgspec.json.decode(own) if isinstance(own, msgspec.Raw) else own
    table = own if isinstance(own, dict) else {}
    return table | {key: _merged(table.get(key), value) for key, value in extra.items()}


def _reason(failure: UpstreamError | BrokenAnswer) -> str:
    """Returns the failure's label for metrics."""
    if isinstance(failure, UpstreamError):
        return (
            "rate_limited"
            if failure.is_rate_limit
            else "server_error"
            if failure.status >= 500
            else "refused"
        )
    return {Stalled: "stalled", Unreachable: "unreachable"}.get(type(failure), "broken")


@dataclass(frozen=True)
class UpstreamModel:
    """One model of an upstream. It yields the same events as a local worker."""

    name: str
    facts: ModelFacts
    transport: Transport
    access: Access
    learned: LearnedQuirks
    delta_interval_ms: float

    @cached_property
    def vendor(self) -> Vendor:
        return vendor_of(self.transport.config, self.facts.server, self.name)

    def endpoint(self, has_tools: bool) -> str:
        return self._quirks().endpoint_for(has_tools)

    def left_out(self, conversation: Conversation) -> Set[str]:
        takes_hosted = self.endpoint(bool(conversation.tools)) == "responses"
        accepted = self.transport.config.accepted_tool_types if takes_hosted else ()
        return hosted_tools.left_out(conversation, accepted)

    def generate(
        self, request: GenerateRequest, left_out: set[str] | None = None
    ) -> AsyncGenerator[Sequence[Event], None]:
        """`left_out` gets the sampling settings that were not sent, before the first event."""
        unsent = set() if left_out is None else left_out
        return metered(self.name, request, partial(self._generate, request, unsent), self.transport.name)

    async def _generate(
        self, request: GenerateRequest, left_out: set[str], generation: Generation
    ) -> AsyncGenerator[Sequence[Event], None]:
        accepted = Event(accepted=Accepted(worker=self.transport.name))
        if request.prefill_only:
            yield [accepted, Event(finish=Finish())]
            return
        retries = _RetryPolicy(self._request_spec(request.conversation), self.access)
        has_output = False
        while True:
            sent, body = await off_loop_if(_is_heavy(request.conversation), _encoded, retries.spec)
            authorization = await self.access.authorize()
            batches = self._exchange(retries.spec, sent, body, authorization, generation)
            if (stops := request.conversation.sampling.stop) and not retries.spec.sends_stop:
                batches = until_stop(batches, stops)
            try:
                async with aclosing(batches):
                    async for batch in batches:
                        if not has_output:
                            has_output, batch = True, [accepted, *batch]
                            self._learn(retries)
                            refused_hints = retries.spec.quirks.refused_hints
                            left_out.update(
                                sent.left_out, randomness_settings(request.conversation) & refused_hints
                            )
                        yield batch
                return
            except (UpstreamError, BrokenAnswer) as failure:
                current_context().upstream_failures.append((self.transport.name, _reason(failure)))
                if not has_output and await retries.should_retry(failure, sent, authorization):
                    continue
                if isinstance(failure, UpstreamError):
                    retries.add_advice(failure)
                error = self.transport.explain(failure)
                # A refusal may quote the prompt, so only the client gets its words.
                refused = (
                    isinstance(failure, UpstreamError) and f"{self.name!r} was refused with {failure.status}."
                )
            logger.warning("%s", refused or error)
            raise error

    def _quirks(self) -> UpstreamQuirks:
        return self.learned.quirks.get(self.name) or first_guess(
            self.transport.config, self.vendor, self.facts
        )

    def _request_spec(self, conversation: Conversation) -> UpstreamRequestSpec:
        config, refused = self.transport.config, self.learned.refused_reasoning
        limit = conversation.sampling.max_output_tokens or None
        return UpstreamRequestSpec(
            upstream=self.transport.name,
            model=self.name,
            vendor=self.vendor,
            tool_types=config.accepted_tool_types,
            conversation=with_a_tool(conversation) if self.vendor.needs_a_tool else conversation,
            facts=self.facts,
            quirks=self._quirks(),
            max_output_tokens=limit and min(limit, self.facts.max_output_tokens or limit),
            keeps=lambda item: not refused or _fingerprint(self.name, item) not in refused,
            extra_body=config.extra_body,
        )

    def _learn(self, retries: "_RetryPolicy") -> None:
        """Remembers the adaptations that led to an answer."""
        if (quirks := retries.spec.quirks) != retries.first_quirks:
            self.learned.quirks[self.name] = quirks
            logger.info("Requests for %r are now fitted to what it refused: %s", self.name, quirks)
        if retries.drops_reasoning:
            logger.info("%r refused earlier reasoning, which is now left out.", self.name)
            for item in retries.spec.conversation.items:
                if item.HasField("reasoning"):
                    self.learned.refused_reasoning[_fingerprint(self.name, item)] = None

    async def _exchange(
        self,
        spec: UpstreamRequestSpec,
        sent: UpstreamRequest,
        body: bytes,
        authorization: Authorization,
        generation: Generation,
    ) -> AsyncGenerator[list[Event], None]:
        headers = {"accept": "text/event-stream", **authorization.headers, **sent.headers}
        if spec.vendor.server == "copilot":
            headers |= copilot.turn_headers(spec.conversation, sent.has_images)
        endpoint = spec.endpoint
        _, reader_type = _FORMATS[endpoint]
        reader = reader_type(spec, merges_deltas=self.delta_interval_ms > 0)
        is_ollama = reader_type is OllamaReader
        is_from_root = is_ollama or endpoint in ("v1/messages", "infill")
        base_url = server_root(authorization.base_url) if is_from_root else authorization.base_url
        await generation.note_sent(body, self.transport.without_secrets)
        try:
            async with (
                self.transport.post(joined_url(base_url, endpoint), headers, body) as answer,
                aclosing(answer.payloads(are_lines=is_ollama)) as batches,
            ):
                async for payloads in batches:
                    generation.note_received(payloads, self.transport.without_secrets)
                    reader.read(payloads)
                    if reader.has_ended:
                        await answer.drain()
                        break
                    if reader.has_stopped:
                        answer.gather_seconds = 0
                        answer.shorten_stall_timeout(USAGE_WAIT_SECONDS)
                    if events := reader.take():
                        answer.gather_seconds = 0 if reader.has_stopped else self.delta_interval_ms / 1000
                        yield events
        except (UpstreamError, BrokenAnswer) as failure:
            if isinstance(failure, UpstreamError) or not reader.has_stopped:
                if events := reader.take():
                    yield events
                raise
        finally:
            generation.count(reader.usage)
        finish = reader.finish()
        yield [*reader.take(), Event(finish=finish)]


class _RetryPolicy:
    """Decides after each failure whether to retry, and how to adapt the request first."""

    def __init__(self, spec: UpstreamRequestSpec, access: Access) -> None:
        self.spec = spec
        self.first_quirks = spec.quirks
        self.drops_reasoning = False
        self._access = access
        self._tried = {spec.quirks}
        self._delays = list(RETRY_DELAYS)
        has_fallback = current_context().has_fallback
        self._longest_wait = MAX_WAIT_BEFORE_FALLBACK_SECONDS if has_fallback else MAX_OWN_WAIT_SECONDS
        self._has_renewed = False

    async def should_retry(
        self, failure: UpstreamError | BrokenAnswer, sent: UpstreamRequest, authorization: Authorization
    ) -> bool:
        if isinstance(failure, BrokenAnswer):
            return isinstance(failure, Unreachable) and await self._wait(0)
        if failure.is_overflow:
            return self._lift_limit(failure, sent)
        if self._raise_limit(failure):
            return True
        # llama.cpp answers 500 for what its template refuses, and OpenRouter 404 for an image.
        is_about_the_request = failure.status in (400, 401, 404, 422, 500)
        if is_about_the_request and (self._adapt(failure, sent) or self._drop_reasoning(failure, sent)):
            return True
        if failure.status in (401, 403) and not self._has_renewed:
            self._has_renewed = True
            return self._access.revoke(authorization)
        return failure.is_transient and await self._wait(failure.wait_seconds or 0)

    def add_advice(self, refusal: UpstreamError) -> None:
        """Names what is known to be wrong with the request, since many refusals say only "Bad Request"."""
        spec = self.spec
        if refusal.lacks_endpoint and spec.quirks.tools_endpoint != self.first_quirks.tools_endpoint:
            refusal.advice = _NO_RESPONSES
        elif refusal.status in (400, 403) and spec.facts.is_switched_off:
            refusal.advice, refusal.is_switched_off = _SWITCHED_OFF, True
        elif refusal.status in (400, 403):
            refusal.advice = advice_on_tools(spec.quirks.max_tools, spec.conversation)

    async def _wait(self, asked_seconds: float) -> bool:
        if not self._delays or max(self._delays[0], asked_seconds) > self._longest_wait:
            return False
        await asyncio.sleep(max(self._delays.pop(0), asked_seconds))
        return True

    def _lift_limit(self, refusal: UpstreamError, sent: UpstreamRequest) -> bool:
        """Drops an output limit beyond the context, which vLLM refuses. The context then limits it."""
        if self.spec.endpoint == "v1/messages":  # It needs a limit, so that is halved instead.
            self.spec = replace(self.spec, max_output_tokens=(half := sent.body["max_tokens"] // 2))
            return half >= LEAST_BUDGET and refusal.says(_OUTPUT_LIMIT)
        if self.spec.max_output_tokens is None or not refusal.says(_OUTPUT_LIMIT):
            return False
        self.spec = replace(self.spec, max_output_tokens=None)
        return True

    def _raise_limit(self, refusal: UpstreamError) -> bool:
        """Raises a tiny output limit to OpenAI's minimum. Agents' probes and last rounds can have one."""
        least, limit = _LEAST_OUTPUT.search(refusal.message), self.spec.max_output_tokens
        if not (least and limit) or limit >= int(least[1]):
            return False
        self.spec = replace(self.spec, max_output_tokens=int(least[1]))
        return True

    def _adapt(self, refusal: UpstreamError, sent: UpstreamRequest) -> bool:
        body = sent.body
        fields = {*body, *sent.features, *body.get("reasoning", ()), *body.get("text", ())}
        quirks = adapted(self.spec.quirks, refusal, fields, self.spec.effort)
        if quirks in self._tried or len(self._tried) > _MAX_ADAPTATIONS:
            return False
        self._tried.add(quirks)
        self.spec = replace(self.spec, quirks=quirks)
        return True

    def _drop_reasoning(self, refusal: UpstreamError, sent: UpstreamRequest) -> bool:
        if not (sent.has_reasoning and refusal.says(_STALE_REASONING)) or lacks_reasoning(refusal):
            return False
        self.drops_reasoning = True
        self.spec = replace(self.spec, keeps=lambda _item: False)
        return True
