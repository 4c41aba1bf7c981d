"""Decodes a request body to a Conversation, and to what the answer must echo."""

from dataclasses import dataclass
from typing import Any

import msgspec

from trunkline_edge.apis import fields
from trunkline_edge.apis.responses import wire
from trunkline_edge.apis.responses.history import TOOL_LISTS, add_items
from trunkline_edge.apis.responses.tools import add_tools, set_tool_choice
from trunkline_edge.catalog import EFFORTS
from trunkline_edge.json_body import WholeEntries, decode_body
from trunkline_edge.server_tools.entries import ServerToolsRequest
from trunkline_edge.turn_request import TurnRequest
from trunkline_protos.conversation_pb2 import Conversation, Hints, Sampling
from trunkline_runtime.errors import InvalidRequest

_NOTHING_STORED = "Nothing is stored, so send everything in `input`."
_REFUSED = {
    "previous_response_id": _NOTHING_STORED,
    "conversation": _NOTHING_STORED,
    "prompt": _NOTHING_STORED,
    "background": "Use `stream` for a long turn.",
    **dict.fromkeys(
        ("moderation", "top_logprobs", "stop", "frequency_penalty", "presence_penalty"), "Leave it out."
    ),
}
_LOGPROBS = "message.output_text.logprobs"


@dataclass(frozen=True)
class DecodedRequest:
    turn: TurnRequest
    stream: bool
    # The fields of the response object that repeat the request.
    echo: dict[str, Any]


def decode_request(body: bytes) -> DecodedRequest:
    """Raises InvalidRequest, naming the cause, for a body that is malformed or cannot be honoured."""
    request, whole = decode_body(body, wire.Request), WholeEntries(body)
    _refuse_unsupported(request)
    conversation = Conversation(
        sampling=_sampling(request), reasoning_effort=_effort(request), hints=_hints(request)
    )
    turn = TurnRequest(request.model, conversation, ServerToolsRequest(max_calls=request.max_tool_calls))
    items = (
        [wire.Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input
    )
    if request.instructions:
        add_items(turn, [wire.Item(role="system", content=request.instructions)], whole)
    add_items(turn, items or (), whole)
    if not conversation.items:
        raise InvalidRequest("The request has no `input`.")
    listed = [tool for item in items or () if item.type in TOOL_LISTS for tool in item.tools or ()]
    echo = _echo_settings(request)
    echo["tools"] = add_tools(turn, request.tools or (), listed, whole)
    echo["tool_choice"] = set_tool_choice(conversation, request)
    echo["text"] = {"format": _set_output_format(conversation, request.text.format if request.text else None)}
    return DecodedRequest(turn, bool(request.stream), echo)


def _refuse_unsupported(request: wire.Request) -> None:
    fields.refuse_if_set(request, _REFUSED)
    if _LOGPROBS in (request.include or ()):
        raise InvalidRequest(f"`{_LOGPROBS}` in `include` is not supported. Leave it out.")


def _effort(request: wire.Request) -> str:
    return (request.reasoning or wire.Reasoning()).effort or ""


def _hints(request: wire.Request) -> Hints:
    return Hints(
        prompt_cache_key=request.prompt_cache_key or "",
        reasoning_summary=(request.reasoning or wire.Reasoning()).summary or "",
        verbosity=(request.text or wire.Text()).verbosity or "",
    )


def _sampling(request: wire.Request) -> Sampling:
    return Sampling(
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        min_p=request.min_p,
        seed=fields.seed_of(request.seed),
        max_output_tokens=request.max_output_tokens,
    )


def _set_output_format(conversation: Conversation, declared: wire.TextFormat | None) -> Any:
    if declared is None or declared.type == "text":
        return {"type": "text"}
    if declared.type == "json_object":
        conversation.output_format.schema_json = fields.ANY_OBJECT
        return {"type": "json_object"}
    fields.set_output_schema(
        conversation, declared.schema, declared.name, declared.description, bool(declared.strict)
    )
    return {"name": "output"} | msgspec.to_builtins(declared)


def _echo_settings(request: wire.Request) -> dict[str, Any]:
    effort = _effort(request)
    return {
        "model": request.model,
        "instructions": request.instructions,
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        # Any effort reaches the model, but an answer may name only those of the schema.
        "reasoning": {"effort": effort if effort in EFFORTS else None, "summary": None},
        "temperature": request.temperature,
        "top_p": request.top_p,
        "max_output_tokens": request.max_output_tokens,
        "max_tool_calls": request.max_tool_calls,
        "metadata": {key: value for key, value in (request.metadata or {}).items() if isinstance(value, str)},
        "prompt_cache_key": request.prompt_cache_key,
        # What is true here, whatever was asked for.
        "store": False,
        "truncation": "disabled",
    }
