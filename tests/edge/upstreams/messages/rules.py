"""What Anthropic refuses, after its documentation and its SDK's types, in the words of its errors."""

import base64
import functools
import json
import re
from dataclasses import dataclass

from anthropic import types
from jsonschema import Draft202012Validator

from tests.edge.upstreams.strictness import Refused

SAMPLING = {"temperature", "top_p", "top_k"}
EFFORTS = ("low", "medium", "high", "xhigh", "max")
_FIELDS = {*types.message_create_params.MessageCreateParamsStreaming.__annotations__, *SAMPLING}
_BLOCKS = {
    "text": types.TextBlockParam,
    "image": types.ImageBlockParam,
    "document": types.DocumentBlockParam,
    "tool_use": types.ToolUseBlockParam,
    "tool_result": types.ToolResultBlockParam,
    "tool_reference": types.ToolReferenceBlockParam,
    "thinking": types.ThinkingBlockParam,
    "redacted_thinking": types.RedactedThinkingBlockParam,
}
_BLOCKS_OF = {
    "system": {"text"},
    "user": {"text", "image", "document", "tool_result"},
    "assistant": {"text", "tool_use", "thinking", "redacted_thinking"},
    "result": {"text", "image", "document", "tool_reference"},
}
_CHOICES = {
    "auto": types.ToolChoiceAutoParam,
    "any": types.ToolChoiceAnyParam,
    "tool": types.ToolChoiceToolParam,
    "none": types.ToolChoiceNoneParam,
}
_THINKING = {
    "adaptive": types.ThinkingConfigAdaptiveParam,
    "enabled": types.ThinkingConfigEnabledParam,
    "disabled": types.ThinkingConfigDisabledParam,
}
_MAGIC = {
    "image/png": b"\x89PNG",
    "image/jpeg": b"\xff\xd8",
    "image/gif": b"GIF",
    "image/webp": b"RIFF",
    "application/pdf": b"%PDF",
}
_DRAFT = Draft202012Validator(Draft202012Validator.META_SCHEMA)
_UNENFORCED = {"minimum", "maximum", "multipleOf", "minLength", "maxLength", "maxItems", "oneOf"}


@dataclass(frozen=True)
class Claude:
    context: int
    max_tokens: int
    least_cached_tokens: int
    thinking: tuple
    efforts: tuple
    # Such a model takes no sampling and no forced tool, and binds its thinking to all that came before.
    is_newest: bool = False


NEWEST = Claude(1_000_000, 128_000, 512, ("adaptive",), EFFORTS, is_newest=True)
MIDDLE = Claude(
    1_000_000, 128_000, 1024, ("adaptive", "enabled", "disabled"), ("low", "medium", "high", "max")
)
OLDEST = Claude(200_000, 16_000, 4096, ("enabled", "disabled"), ())


def require(condition, message):
    if not condition:
        raise Refused("invalid_request_error", message)


def _check_fields(value, shape, place):
    for name in value.keys() - shape.__annotations__.keys():
        require(False, f"{place}.{name}: Extra inputs are not permitted")
    for name, annotation in shape.__annotations__.items():
        require(name in value or "Required[" not in str(annotation), f"{place}.{name}: Field required")


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def check_messages(body, headers, model):
    require(headers.get("anthropic-version") == "2023-06-01", "anthropic-version: header is required")
    for name in body.keys() - _FIELDS:
        require(False, f"{name}: Extra inputs are not permitted")
    require(body.get("max_tokens"), "max_tokens: Field required")
    require(
        body["max_tokens"] <= model.max_tokens,
        f"max_tokens: {body['max_tokens']} > {model.max_tokens}, which is the maximum allowed number of "
        f"output tokens for {body['model']}",
    )
    for stop in body.get("stop_sequences", ()):
        require(stop.strip(), "stop_sequences: each stop sequence must contain non-whitespace")
    _check_blocks(blocks_of(body.get("system", [])), "system", "system")
    _check_history(body["messages"])
    check_tools(body, model)
    _check_deferral(body)
    _check_thinking(body, model)
    _check_sampling(body, model)
    _check_output(body.get("output_config", {}), model)


def _check_blocks(blocks, holder, place):
    for number, block in enumerate(blocks):
        kind, here = block["type"], f"{place}.{number}"
        require(kind in _BLOCKS_OF[holder], f"{here}: `{kind}` blocks cannot be here")
        _check_fields(block, _BLOCKS[kind], f"{here}.{kind}")
        if kind == "text":
            require(block["text"].strip(), "messages: text content blocks must contain non-whitespace text")
        elif kind == "tool_use":
            require(isinstance(block["input"], dict), f"{here}.tool_use.input: Input should be a dictionary")
            require(re.fullmatch(r"[\w-]+", block["id"], re.A), f"{here}.tool_use.id: should match pattern")
        elif kind == "tool_result" and block.get("content"):
            if not isinstance(block["content"], str):
                _check_blocks(block["content"], "result", f"{here}.content")
        elif kind in ("image", "document") and (source := block["source"])["type"] == "base64":
            start = base64.b64decode(source["data"], validate=True)[:8]
            require(start.startswith(_MAGIC[source["media_type"]]), f"{here}: does not match its media type")
        elif kind == "image":
            require(block["source"]["url"].startswith("https://"), f"{here}: Only HTTPS URLs are supported.")


def _check_history(messages):
    require(messages, "messages: at least one message is required")
    require(messages[0]["role"] == "user", 'messages: first message must use the "user" role')
    require(messages[-1]["role"] == "user", "This model does not support assistant message prefill.")
    owed, ids = [], []
    for number, message in enumerate(messages):
        place, blocks = f"messages.{number}", blocks_of(message["content"])
        require(message["role"] in ("user", "assistant"), "role 'system' is not supported on this model")
        require(blocks, f"{place}: all messages must have non-empty content")
        _check_blocks(blocks, message["role"], f"{place}.content")
        require("thinking" not in blocks[-1]["type"], f"{place}: The final block cannot be `thinking`.")
        answered = [block.get("tool_use_id") for block in blocks]
        require(
            set(answered[: len(owed)]) == set(owed),
            f"{place}: `tool_use` ids were found without `tool_result` blocks immediately after",
        )
        require(not any(answered[len(owed) :]), f"{place}: unexpected `tool_use_id` found in `tool_result`")
        ids += (owed := [block["id"] for block in blocks if block["type"] == "tool_use"])
    require(len(set(ids)) == len(ids), "messages: `tool_use` ids must be unique")


@functools.cache
def _keeps_to_the_draft(schema_json):
    return _DRAFT.is_valid(json.loads(schema_json))


def check_tools(body, model):
    names = [tool["name"] for tool in body.get("tools", ())]
    require(len(set(names)) == len(names), "tools: Tool names must be unique.")
    for number, tool in enumerate(body.get("tools", ())):
        place, schema = f"tools.{number}.custom", tool["input_schema"]
        _check_fields(tool, types.ToolParam, place)
        require(re.fullmatch(r"[\w-]{1,128}", tool["name"], re.A), f"{place}.name: should match pattern")
        require(schema.get("type") == "object", f"{place}.input_schema.type: Input should be 'object'")
        require(
            not schema.keys() & {"oneOf", "allOf", "anyOf"},
            f"{place}.input_schema: input_schema does not support oneOf, allOf, or anyOf at the top level",
        )
        require(
            all(re.fullmatch(r"[\w.-]{1,64}", name, re.A) for name in schema.get("properties", ())),
            f"{place}.input_schema.properties: Property keys should match pattern '^[a-zA-Z0-9_.-]{{1,64}}$'",
        )
        require(
            _keeps_to_the_draft(json.dumps(schema)),
            f"{place}.input_schema: JSON schema is invalid. It must match JSON Schema draft 2020-12",
        )
        if tool.get("strict"):
            _check_enforceable(schema, place)
    if choice := body.get("tool_choice"):
        _check_fields(choice, _CHOICES[choice["type"]], "tool_choice")
        require(names, "tool_choice may only be specified while providing tools")
        require(choice.get("name", names[0]) in names, "Tool not found in provided tools")
        require(
            not (model.is_newest and choice["type"] in ("any", "tool")),
            'tool_choice: type "tool" and "any" are not supported for this model.',
        )


def _check_deferral(body):
    tools = body.get("tools", ())
    deferred = [tool for tool in tools if tool.get("defer_loading")]
    require(not deferred or len(deferred) < len(tools), "At least one tool must have defer_loading=false.")
    for tool in deferred:
        require("cache_control" not in tool, "Tools with defer_loading cannot use prompt caching.")
    for block in (block for message in body["messages"] for block in blocks_of(message["content"])):
        names = [inner.get("tool_name") for inner in blocks_of(block.get("content", []))]
        require(all(names) or not any(names), "Tool definitions cannot be mixed with other content")
        require(
            {*names} <= {None, *(tool["name"] for tool in tools)},
            "Tool reference not found in available tools",
        )


def _check_enforceable(schema, place):
    for keyword in schema.keys() & _UNENFORCED:
        require(False, f"{place}: For '{schema.get('type')}' type, property '{keyword}' is not supported")
    require(
        schema.get("type") != "object" or schema.get("additionalProperties") is False,
        f"{place}: For 'object' type, 'additionalProperties' must be explicitly set to false",
    )
    named = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for inner in (*named, *schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        _check_enforceable(inner, place)


def _check_thinking(body, model):
    if not (thinking := body.get("thinking")):
        return
    kind = thinking["type"]
    _check_fields(thinking, _THINKING[kind], f"thinking.{kind}")
    require(kind in model.thinking or kind != "adaptive", "adaptive thinking is not supported on this model")
    require(
        kind in model.thinking,
        f'"thinking.type.{kind}" is not supported for this model. '
        'Use "thinking.type.adaptive" and "output_config.effort" to control thinking behavior.',
    )
    if kind != "enabled":
        return
    budget = thinking["budget_tokens"]
    require(budget >= 1024, "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024")
    require(budget < body["max_tokens"], "`max_tokens` must be greater than `thinking.budget_tokens`.")
    require(
        body.get("tool_choice", {}).get("type") not in ("any", "tool"),
        "Thinking may not be enabled when tool_choice forces tool use.",
    )
    starts = [blocks_of(message["content"])[0]["type"] for message in body["messages"]]
    asked = max(
        n for n, each in enumerate(body["messages"]) if each["role"] == "user" and starts[n] != "tool_result"
    )
    require(
        asked == len(starts) - 1 or "thinking" in starts[asked + 1],
        "When `thinking` is enabled, a final `assistant` message must start with a thinking block.",
    )


def _check_sampling(body, model):
    thinks = body.get("thinking", {}).get("type") in ("enabled", "adaptive")
    for name in sorted(body.keys() & SAMPLING):
        require(not model.is_newest, f"`{name}` is deprecated for this model.")
        require(not thinks or body[name] == 1, f"`{name}` may only be set to 1 when thinking is enabled.")
    require(0 <= body.get("temperature", 1) <= 1, "temperature: range: 0..1")
    require(
        not body.keys() >= {"temperature", "top_p"},
        "`temperature` and `top_p` cannot both be specified for this model. Please use only one.",
    )


def _check_output(config, model):
    _check_fields(config, types.OutputConfigParam, "output_config")
    if effort := config.get("effort"):
        require(model.efforts, "This model does not support the effort parameter.")
        levels = f"Supported levels: {', '.join(model.efforts)}."
        require(effort in model.efforts, f"This model does not support effort level '{effort}'. {levels}")
    if output := config.get("format"):
        _check_fields(output, types.JSONOutputFormatParam, "output_config.format")
        _check_enforceable(output["schema"], "output_config.format.schema")
