"""Writes a conversation as a request to Anthropic's Messages API."""

from collections.abc import Sequence

from trunkline_edge.core.extra_fields import leave_out_fields
from trunkline_edge.upstreams.access import ANTHROPIC_VERSION
from trunkline_edge.upstreams.cache_marks import CACHE_MARKS, HOUR_MARKS, mark_messages_request
from trunkline_edge.upstreams.history import arrange
from trunkline_edge.upstreams.messages_history import MessagesHistory, text_blocks
from trunkline_edge.upstreams.messages_schemas import enforced_schema
from trunkline_edge.upstreams.quirks import RANDOMNESS, randomness_settings
from trunkline_edge.upstreams.wire import Json, UpstreamRequest, UpstreamRequestSpec, function_fields
from trunkline_protos.conversation_pb2 import Tool, ToolChoice

# The API needs an output limit. This is the one for a model whose list states none.
ASSUMED_OUTPUT_TOKENS = 32_000
LEAST_BUDGET = 1024

# Older models take a budget of thinking tokens. Each of these decodes to its own effort again.
_BUDGETS = {"minimal": LEAST_BUDGET, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 32_000}
# Without the first, a model with a budget does not think between its calls. Copilot needs the second.
_BETAS = {
    "interleaved_thinking": "interleaved-thinking-2025-05-14",
    "deferred_tools": "advanced-tool-use-2025-11-20",
}
_JSON_IN_WORDS = "Give your final answer as JSON alone, with no code fence. It must match this schema: "


def messages_request(spec: UpstreamRequestSpec) -> UpstreamRequest:
    return _Writer(spec).write()


class _Writer:
    def __init__(self, spec: UpstreamRequestSpec) -> None:
        self._spec = spec
        self._conversation = spec.conversation
        self._features: set[str] = set()

    def write(self) -> UpstreamRequest:
        spec, conversation = self._spec, self._conversation
        leave_out_fields(conversation.extra_fields, set())
        arranged = arrange(conversation, spec.quirks.short_ids)
        body: Json = {"model": spec.model, "max_tokens": self._limit(), "stream": True, **self._tools()}
        history = MessagesHistory(spec, arranged.entries, self._deferrable(tools := body.get("tools", ())))
        for tool in tools:
            if tool["name"] in history.referred_tools:
                tool["defer_loading"] = True
        thinking = self._thinking(body, history)
        system, output_config = text_blocks(arranged.instructions), self._effort(thinking)
        if conversation.HasField("output_format"):
            if (schema := enforced_schema(conversation.output_format)) is None:
                system += text_blocks(_JSON_IN_WORDS + conversation.output_format.schema_json)
            else:
                output_config["format"] = {"type": "json_schema", "schema": schema}
        optional = {"system": system, "thinking": thinking, "output_config": output_config}
        body |= {name: value for name, value in optional.items() if value}
        body |= {**self._sampling(thinking), "messages": history.messages}
        if self._uses(CACHE_MARKS):
            self._uses(HOUR_MARKS)
            mark_messages_request(body, spec)
        if "budget_tokens" in thinking:
            self._uses("interleaved_thinking")
        betas = ",".join(beta for feature, beta in _BETAS.items() if feature in self._features)
        headers = ANTHROPIC_VERSION | ({"anthropic-beta": betas} if betas else {})
        left_out = randomness_settings(conversation) - body.keys()
        return UpstreamRequest(
            body, history.has_images, history.has_reasoning, self._features, headers, left_out
        )

    def _uses(self, feature: str) -> bool:
        """Whether the model may have an optional feature. If so, the request is noted as using it."""
        if feature in self._spec.quirks.refused_hints:
            return False
        self._features.add(feature)
        return True

    def _limit(self) -> int:
        facts = self._spec.facts
        # Some servers reserve the limit in the context.
        assumed = min(ASSUMED_OUTPUT_TOKENS, facts.context // 4) if facts.context else ASSUMED_OUTPUT_TOKENS
        limit = self._spec.max_output_tokens or facts.max_output_tokens or assumed
        return min(limit, self._spec.quirks.max_output_tokens or limit)

    def _tools(self) -> Json:
        choice = self._conversation.tool_choice
        if not self._conversation.tools:
            return {}
        # A model that cannot be forced is asked again by the turn loop.
        is_forced = choice.mode == ToolChoice.MODE_REQUIRED and self._uses("forced_choice")
        is_named = is_forced and len(choice.among) == 1 and self._spec.vendor.takes_named_choice
        fields: Json = {"tools": [self._tool(tool) for tool in self._spec.chosen_tools(keep_all=is_named)]}
        if choice.mode == ToolChoice.MODE_NONE:
            fields["tool_choice"] = {"type": "none"}
        elif is_forced or choice.single_call:
            kind = "any" if is_forced else "auto"
            mode = {"type": "tool", "name": choice.among[0].name} if is_named else {"type": kind}
            fields["tool_choice"] = mode | ({"disable_parallel_tool_use": True} if choice.single_call else {})
        return fields

    def _tool(self, tool: Tool) -> Json:
        fields = function_fields(tool)
        fields["input_schema"] = fields.pop("parameters")
        if tool.strict and self._uses("strict_tools"):
            fields["strict"] = True
        return fields

    def _deferrable(self, sent: Sequence[Json]) -> set[str]:
        """Returns the found tools that need not come before the history. At least one tool must."""
        found = {tool.name.name for tool in self._conversation.tools if tool.is_found}
        found &= {tool["name"] for tool in sent}
        may_defer = self._spec.vendor.defers_tools and 0 < len(found) < len(sent)
        return found if may_defer and self._uses("deferred_tools") else set()

    def _thinking(self, body: Json, history: MessagesHistory) -> Json:
        """Returns the `thinking` field, which is empty for the model's default."""
        effort = self._conversation.reasoning_effort
        if effort == "none":
            return {"type": "disabled"} if self._uses("disabled_thinking") else {}
        if not (effort or self._conversation.hints.reasoning_summary):
            return {}
        if self._spec.quirks.efforts != () and self._uses("adaptive_thinking"):
            # Newer models hide their thinking unless asked.
            return {"type": "adaptive"} | ({"display": "summarized"} if self._uses("display") else {})
        # Half of the limit is left for the answer.
        budget = min(_BUDGETS.get(effort or "medium", _BUDGETS["xhigh"]), body["max_tokens"] // 2)
        is_forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
        if budget < LEAST_BUDGET or is_forced or history.is_in_loop_without_thinking():
            return {}
        return {"type": "enabled", "budget_tokens": budget} if self._uses("thinking_budget") else {}

    def _effort(self, thinking: Json) -> Json:
        effort = self._spec.effort
        if not effort or thinking.get("type") == "disabled" or not self._uses("output_effort"):
            return {}
        return {"effort": "low" if effort in ("none", "minimal") else effort}

    def _sampling(self, thinking: Json) -> Json:
        settings = self._spec.sampling((*RANDOMNESS, "stop"))
        if "stop" in settings:
            settings["stop_sequences"] = settings.pop("stop")
        if settings.keys() >= {"temperature", "top_p"} and not self._uses("top_p_with_temperature"):
            del settings["top_p"]
        thinks = thinking.get("type") in ("adaptive", "enabled")
        if thinks and settings.keys() & RANDOMNESS and not self._uses("sampling_with_thinking"):
            return {name: value for name, value in settings.items() if name not in RANDOMNESS}
        return settings
