"""Adapts requests to one model: first from the upstream's model list, then from its errors."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace

from trunkline_edge.core.model_catalog import EFFORTS
from trunkline_edge.upstreams.failures import UpstreamError
from trunkline_edge.upstreams.listing import ModelFacts
from trunkline_edge.upstreams.tool_limit import stated_limit
from trunkline_edge.upstreams.vendors import Endpoint, Vendor
from trunkline_protos.conversation_pb2 import Conversation
from trunkline_runtime.config import UpstreamConfig

# A model of Copilot's is asked at the first of these that its entry lists.
COPILOT_ENDPOINTS: tuple[Endpoint, ...] = ("responses", "v1/messages", "chat/completions")
_ENDPOINTS: dict[str, Endpoint] = {
    "chat": "chat/completions",
    "responses": "responses",
    "messages": "v1/messages",
}
# These optional fields can be dropped without making the answer wrong.
_HINTS = ("stream_options", "parallel_tool_calls", "prompt_cache_key", "verbosity", "summary", "include")
# A model that has no such setting does without it. The edge applies the stop sequences itself.
RANDOMNESS = ("temperature", "top_p", "top_k")
_SETTINGS = (*RANDOMNESS, "stop")


def _wording(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_WRONG_ENDPOINT = _wording(r"unsupported_api_for_model")
_TOOLS_NEED_RESPONSES = _wording(r"function tools with reasoning.{0,200}use /v1/responses")
_NO_SUCH_SETTING = _wording(r"unsupported|not support|deprecated|only \S+ is allowed|cannot both")
_NEEDS_REASONING = _wording(r"reasoning_content.{0,40}(must be passed back|is missing)")
_EFFORT = _wording(r"reasoning[._ ]effort|support effort level|does not support thinking")
_COMPLETION_TOKENS = _wording(r"max_completion_tokens")
_UNKNOWN_FIELD = _wording(
    r"unsupported|not supported|unknown|unrecogni[sz]ed|not permitted|unexpected|instead"
)
_MOST_OUTPUT = _wording(r"max_tokens: \d+ > ([1-9]\d{0,8}), which is the maximum")
# The optional features of Messages and of Claude, each with the words that refuse it.
_FEATURES = {
    "sampling_with_thinking": _wording(r"(temperature|top_[pk])\b.{0,80}when thinking is enabled"),
    "top_p_with_temperature": _wording(r"top_p.{0,3}cannot both be specified"),
    "adaptive_thinking": _wording(r"adaptive thinking is not|(type|tag).{1,3}adaptive.{1,3}(is not|found)"),
    "thinking_budget": _wording(r"type.enabled.{1,3}is not|not support (extended )?thinking"),
    "disabled_thinking": _wording(r"type.disabled|thinking.{0,20}(cannot|can't) be disabled"),
    "interleaved_thinking": _wording(r"interleaved-thinking|invalid beta"),
    "display": _wording(r"thinking\S*\.display"),
    "output_effort": _wording(r"effort parameter|output_config(\.effort)?: extra inputs"),
    "forced_choice": _wording(r"tool_choice.{0,60}(not supported|forces tool use)"),
    "strict_tools": _wording(r"tools\.\d+\S*: for '|\bstrict\b|too complex|compiled grammar"),
    "deferred_tools": _wording(r"defer_loading|tool_reference|advanced-tool-use|invalid beta"),
    "hour_marks": _wording(r"cache_control\S*\.ttl"),
    "cache_marks": _wording(r"cache_control(?!\S*\.ttl)"),
}
_SWITCHES = {
    "text_only": _wording(
        r"image(s| inputs?|_url)? (is |are )?(not |only )supported|not a multi-?modal"
        r"|unknown variant `image_url`"
        r"|(not support|no endpoints found that support) (image|vision|multi-?modal)|not supported for vision"
    ),
    "system_first": _wording(
        r"system (message|role)s? (must|can only|should)|only one system|unexpected (message )?role"
        r"|roles must alternate"
    ),
    "alternates": _wording(r"roles must alternate|unexpected role 'user' after role 'tool'"),
    "short_ids": _wording(
        r"(call[ _]ids?|tool_use\.id|\]\.id)\b.{0,80}(length|too long|pattern|alphanumeric)"
    ),
    "needs_signatures": _wording(r"missing a.{0,3}thought_signature"),
    "needs_reasoning": _NEEDS_REASONING,
}


@dataclass(frozen=True)
class UpstreamQuirks:
    """The ways in which one model's server departs from the API."""

    endpoint: Endpoint
    # The endpoint for a request that has tools, if it differs.
    tools_endpoint: Endpoint | None = None
    # The reasoning efforts that the model takes. None means that any may be tried.
    efforts: tuple[str, ...] | None = None
    text_only: bool = False
    # The server reads `max_completion_tokens` in place of `max_tokens`.
    completion_tokens: bool = False
    # The chat template takes a system message only at the start.
    system_first: bool = False
    # The chat template needs user and assistant messages to alternate.
    alternates: bool = False
    short_ids: bool = False
    # Gemini refuses calls that another model wrote, unless they carry a placeholder signature.
    needs_signatures: bool = False
    needs_reasoning: bool = False
    max_tools: int | None = None
    # The highest output limit that the model takes, if a refusal has told it.
    max_output_tokens: int | None = None
    # The optional fields and features that are left out.
    refused_hints: frozenset[str] = frozenset()
    # The efforts that were refused with no alternative named. A request for one is sent without it.
    refused_efforts: frozenset[str] = frozenset()

    def endpoint_for(self, has_tools: bool) -> Endpoint:
        is_moved = has_tools and self.endpoint == "chat/completions"
        return self.tools_endpoint if is_moved and self.tools_endpoint else self.endpoint

    def effort(self, wanted: str) -> str | None:
        """Returns the nearest effort that the model takes. The higher one wins a tie."""
        nearest = wanted if self.efforts is None or wanted in self.efforts else _nearest(wanted, self.efforts)
        return None if nearest in self.refused_efforts else nearest or None


def _nearest(wanted: str, efforts: Container[str]) -> str | None:
    if wanted not in EFFORTS:
        return None
    known = [effort for effort in reversed(EFFORTS) if effort in efforts]
    return min(known, key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(wanted)), default=None)


def first_guess(config: UpstreamConfig, vendor: Vendor, facts: ModelFacts) -> UpstreamQuirks:
    """Returns the quirks to assume before any request has failed."""
    listed = (each for each in COPILOT_ENDPOINTS if f"/{each}" in (facts.endpoints or ()))
    endpoint = _ENDPOINTS.get(config.kind) or next(listed, "chat/completions")
    return UpstreamQuirks(
        vendor.endpoint or endpoint,
        vendor.tools_endpoint,
        efforts=facts.efforts,
        refused_hints=facts.lacks,
        text_only=facts.sees is False,
        completion_tokens=vendor.completion_tokens,
        needs_reasoning=vendor.needs_reasoning,
        max_tools=vendor.max_tools,
    )


def adapted(
    quirks: UpstreamQuirks, refusal: UpstreamError, sent: Container[str], effort: str | None
) -> UpstreamQuirks:
    """Returns the quirks updated from an error. `sent` and `effort` are the request's fields and effort."""
    if refusal.says(_WRONG_ENDPOINT):
        return replace(
            quirks, endpoint="responses" if quirks.endpoint == "chat/completions" else "chat/completions"
        )
    if refusal.says(_TOOLS_NEED_RESPONSES):
        return replace(quirks, tools_endpoint="responses")
    if max_tools := stated_limit(refusal):
        return replace(quirks, max_tools=max_tools)
    if features := {name for name, words in _FEATURES.items() if name in sent and refusal.says(words)}:
        return replace(quirks, refused_hints=quirks.refused_hints | features)
    if most := _MOST_OUTPUT.search(refusal.message):
        return replace(quirks, max_output_tokens=int(most[1]))
    if effort in EFFORTS and refusal.says(_EFFORT):
        named = set(re.findall(r"\w+", refusal.message)) - {effort}
        if others := tuple(other for other in EFFORTS if other in named):
            return replace(quirks, efforts=others)
        return replace(quirks, refused_efforts=quirks.refused_efforts | {effort})
    if refusal.says(_COMPLETION_TOKENS) and refusal.says(_UNKNOWN_FIELD):
        return replace(quirks, completion_tokens=not quirks.completion_tokens)
    hints = {hint for hint in _HINTS if hint in sent and _names_field(refusal, hint)}
    if refusal.says(_NO_SUCH_SETTING):
        hints |= {name for name in _SETTINGS if name in sent and re.search(rf"\b{name}\b", refusal.message)}
    switched = {name: getattr(quirks, name) or refusal.says(words) for name, words in _SWITCHES.items()}
    return replace(quirks, refused_hints=quirks.refused_hints | hints, **switched)  # type: ignore[arg-type]


def randomness_settings(conversation: Conversation) -> set[str]:
    """Returns the names of those that are set. Some models have none, and are asked without."""
    return {field.name for field, _ in conversation.sampling.ListFields()}.intersection(RANDOMNESS)


def lacks_reasoning(refusal: UpstreamError) -> bool:
    return refusal.says(_NEEDS_REASONING)


def _names_field(refusal: UpstreamError, name: str) -> bool:
    # A name such as `include` is also a plain word, so it counts only after a quote, dot or colon.
    before = r"\b" if "_" in name else r"(['\"`.]|: )"
    return name in refusal.labels.split() or refusal.says(_wording(rf"{before}{name}\b"))
