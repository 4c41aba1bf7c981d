"""What the mock upstreams refuse: all that Copilot is known to, and what strict servers check besides."""

import json
import re

_SHARED = {"model", "stream", "tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p"}
_CHAT = _SHARED | {
    *("messages", "stream_options", "max_tokens", "max_completion_tokens", "reasoning_effort", "verbosity"),
    *("response_format", "stop", "seed", "presence_penalty", "frequency_penalty", "logprobs", "top_logprobs"),
    *("top_k", "min_p", "repetition_penalty"),
}
_RESPONSES = _SHARED | {
    *("input", "instructions", "store", "include", "reasoning", "text", "max_output_tokens"),
    *("prompt_cache_key", "top_logprobs"),
}
_ITEM_FIELDS = {
    "message": {"role", "content", "phase"},
    "reasoning": {"summary", "content", "encrypted_content"},
    "function_call": {"call_id", "name", "arguments"},
    "function_call_output": {"call_id", "output"},
    "custom_tool_call": {"call_id", "name", "input"},
    "custom_tool_call_output": {"call_id", "output"},
    "web_search_call": {"status", "action"},
}


class Refused(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


def _require(condition, message, code="invalid_request_body"):
    if not condition:
        raise Refused(code, message)


def _check_name(name):
    _require(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name), f"Invalid name {name}")


def _check_tools(body, known_fields, tool_types):
    _require(body.keys() <= known_fields, f"Unknown: {body.keys() - known_fields}", "unsupported_value")
    _require(
        body.get("tools") or not {"tools", "tool_choice", "parallel_tool_calls"} & body.keys(), "No tools"
    )
    _require(
        (count := len(body.get("tools", ()))) <= 128 or "gpt" not in body["model"],
        "Invalid 'tools': array too long. Expected an array with maximum length 128, "
        f"but got an array with length {count} instead.",
        "array_above_max_length",
    )
    names = []
    for tool in body.get("tools", ()):
        _require(tool["type"] in tool_types, f"No tool of type {tool['type']}", "unsupported_value")
        if tool["type"] in ("function", "custom"):
            fields = tool.get("function", tool)
            _check_name(fields["name"])
            _require(fields["description"], "Empty description")
            names.append(fields["name"])
        elif tool["type"] == "web_search_preview":
            _require(tool.keys() <= {"type", "user_location", "search_context_size"}, "Unknown search field")
    _require(len(set(names)) == len(names), "Tool names repeat")
    if isinstance(choice := body.get("tool_choice"), dict):
        _require(choice.get("function", choice)["name"] in names, "The chosen tool is not declared")


def _has_union(schema):
    if not isinstance(schema, dict):
        return False
    inner = [schema.get("items"), *schema.get("anyOf", ()), *schema.get("properties", {}).values()]
    return isinstance(schema.get("type"), list) or any(map(_has_union, inner))


def _check_vendors_chat(body):
    """A model's name says whose rules apply."""
    model, tools = body["model"], body.get("tools", ())
    if "deepseek" in model:
        _require(
            all("reasoning_content" in each for each in body["messages"] if each["role"] == "assistant"),
            "The `reasoning_content` in the thinking mode must be passed back to the API.",
        )
    if "gpt-6" in model:
        _require(
            not tools or body.get("reasoning_effort") == "none",
            f"Function tools with reasoning_effort are not supported for {model} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
        )
    if "gemini" in model:
        _require(not any(_has_union(tool["function"]["parameters"]) for tool in tools), "Bad Request")


def check_chat(body, known_fields=frozenset()):
    _check_tools(body, _CHAT | known_fields, {"function"})
    _check_vendors_chat(body)
    _require("max_tokens" not in body or not body["model"].startswith("gpt-5"), "Use max_completion_tokens")
    owed, ids, last_role = [], [], None
    for message in body["messages"]:
        role = message["role"]
        _require(role in ("system", "user", "assistant", "tool"), f"No role {role}")
        _require(not (role == last_role == "assistant"), "One turn in two assistant messages")
        if role == "tool":
            _require(owed and owed.pop(0) == message["tool_call_id"], "A result is not in call order")
            is_text = isinstance(content := message["content"], str) or all(
                "text" in part for part in content
            )
            _require(is_text, "A result holds only text")
        else:
            _require(not owed, "A call has no result")
            _require(message["content"] is not None or message.get("tool_calls"), "Empty message")
        for call in message.get("tool_calls", ()):
            _check_name(call["function"]["name"])
            _require(isinstance(json.loads(call["function"]["arguments"]), dict), "Bad arguments")
            owed.append(call["id"])
            ids.append(call["id"])
        last_role = role
    _require(not owed, "A call has no result")
    _require(all(ids) and len(set(ids)) == len(ids), "Call ids repeat")


def check_responses(body, tool_types):
    _check_tools(body, _RESPONSES, tool_types)
    _require(body["store"] is False, "Nothing is stored", "unsupported_value")
    owed = []
    for item in body["input"]:
        kind = item["type"]
        _require("id" not in item, "input item ID does not belong to this connection")
        _require(item.keys() - {"type"} <= _ITEM_FIELDS.get(kind, set()), f"Unknown field in {kind}")
        _require(not kind.startswith("custom") or "custom" in tool_types, "No custom tools")
        if kind.endswith("_output"):
            _require(owed and owed.pop(0) == (kind.removesuffix("_output"), item["call_id"]), "No such call")
        elif "call_id" in item:
            _check_name(item["name"])
            owed.append((kind, item["call_id"]))
    _require(not owed, "A call has no result")
