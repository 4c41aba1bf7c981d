"""Decodes a request body to a Conversation, and to what the answer must echo."""

from dataclasses import dataclass
from typing import Any

import msgspec

from trunkline_edge.apis import fields
from trunkline_edge.apis.responses import wire
from trunkline_edge.apis.responses.history import add_items
from trunkline_edge.apis.responses.input_cache import ParsedBody
from trunkline_edge.apis.responses.tools import add_tools, set_tool_choice
from trunkline_edge.core.errors import TooManyFields
from trunkline_edge.core.extra_fields import leave_out_fields, unread_fields
from trunkline_edge.core.json_body import WholeEntries, decode_body, raw_fields
from trunkline_edge.core.mcp_request import ServerToolsRequest
from trunkline_edge.core.model_catalog import EFFORTS
from trunkline_edge.core.request import Purpose, TurnRequest
from trunkline_protos.conversation_pb2 import Conversation, Hints, Sampling
from trunkline_runtime.errors import InvalidRequest

REFUSED = {
    "conversation": "Use `previous_response_id`.",
    "prompt": "Send it in `instructions` or `input`.",
    "background": "Use `stream` for a long turn.",
    "moderation": "Leave it out.",
}
_LOGPROBS = "message.output_text.logprobs"
_INCLUDED = (_LOGPROBS, "reasoning.encrypted_content")


@dataclass(frozen=True)
class DecodedResponsesRequest:
    """A turn, and what its response must echo."""

    turn: TurnRequest
    stream: bool
    # The fields of the response object that repeat the request.
    echo: dict[str, Any]


def decode_request(body: bytes) -> DecodedResponsesRequest:
    return decode_parsed(ParsedBody.whole(body))


def decode_parsed(parsed: ParsedBody) -> DecodedResponsesRequest:
    """Decodes a body whose `input` is the whole history. Raises InvalidRequest, naming the cause."""
    request, items, whole = parsed.request, parsed.items, WholeEntries(parsed.rest)
    fields.refuse_if_set(request, REFUSED)
    conversation = Conversation(
        sampling=_sampling(request), reasoning_effort=_effort(request), hints=_hints(request)
    )
    turn = TurnRequest(request.model, conversation, ServerToolsRequest(max_calls=request.max_tool_calls))
    _note_left_out(turn, parsed)
    if request.instructions:
        add_items(turn, [wire.Item(role="system", content=request.instructions)], whole)
    listed = parsed.add_input(turn)
    if request.generate is False or (request.prompt_cache_options or wire.CacheOptions()).prewarm:
        turn.purpose = Purpose.PREWARM
    elif not conversation.items:
        raise InvalidRequest("The request has no `input`.")
    elif items and items[-1].type == "compaction_trigger":
        turn.purpose = Purpose.COMPACT
    echo = _echo_settings(request)
    echo["metadata"] = _metadata(bytes(request.metadata), turn.left_out)
    echo["tools"] = add_tools(turn, request.tools or (), listed, whole)
    echo["tool_choice"] = set_tool_choice(conversation, request)
    echo["text"] = {"format": _set_output_format(conversation, request.text.format if request.text else None)}
    return DecodedResponsesRequest(turn, bool(request.stream), echo)


def _note_left_out(turn: TurnRequest, parsed: ParsedBody) -> None:
    request, given = parsed.request, parsed.fields or raw_fields(parsed.rest)
    leave_out_fields(unread_fields(given, request, turn.left_out), turn.left_out)
    if request.truncation not in (None, "disabled"):
        turn.left_out.add("truncation")
    if any(wanted not in _INCLUDED for wanted in request.include or ()):
        turn.left_out.add("include")


def _metadata(given: bytes, left_out: set[str]) -> dict[str, str]:
    """Returns the entries whose values are strings, which are all that an answer may hold."""
    try:
        entries = {} if given == b"null" else raw_fields(given)
    except TooManyFields:
        left_out.add("metadata")
        return {}
    except InvalidRequest as error:
        raise InvalidRequest("`metadata` must be an object.") from error
    values = {key: bytes(raw) for key, raw in entries.items()}
    return {key: decode_body(value, str) for key, value in values.items() if value.startswith(b'"')}


def _effort(request: wire.Request) -> str:
    return (request.reasoning or wire.Reasoning()).effort or ""


def _hints(request: wire.Request) -> Hints:
    return Hints(
        prompt_cache_key=request.prompt_cache_key or "",
        reasoning_summary=(request.reasoning or wire.Reasoning()).summary or "",
        verbosity=(request.text or wire.Text()).verbosity or "",
    )


def _sampling(request: wire.Request) -> Sampling:
    return request.sampling(
        top_k=request.top_k,
        max_output_tokens=request.max_output_tokens,
        top_logprobs=request.top_logprobs or (0 if _LOGPROBS in (request.include or ()) else None),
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
        "prompt_cache_key": request.prompt_cache_key,
        "previous_response_id": request.previous_response_id,
        "store": request.store is not False,
        # Input is never truncated, whatever the request asked for.
        "truncation": "disabled",
    }
