"""Decodes a request body to a turn."""

from collections.abc import Sequence
from dataclasses import dataclass

from trunkline_edge.apis import fields
from trunkline_edge.apis.messages import wire
from trunkline_edge.apis.messages.history import add_messages, add_system, answers_a_call
from trunkline_edge.apis.messages.tools import add_tools
from trunkline_edge.core.errors import Relayed, Report
from trunkline_edge.core.extra_fields import extra_fields, leave_out_fields
from trunkline_edge.core.json_body import WholeEntries, decode_body
from trunkline_edge.core.mcp_request import ServerToolsRequest
from trunkline_edge.core.request import TurnRequest
from trunkline_edge.http.error_responses import NO_THREADS
from trunkline_protos.conversation_pb2 import Conversation, Hints, Sampling
from trunkline_runtime.errors import InvalidRequest

REFUSED = {
    "mcp_servers": 'Put {"type": "mcp", "server_label": NAME} in `tools`.',
    "container": "Leave it out.",
    "compaction": "Ask the model for a summary in a message.",
}
_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required", "mcp": "required"}
# Models take an effort, not a token budget. A budget below a key gets its effort, and others `high`.
_EFFORTS_BY_BUDGET = {4096: "low", 16384: "medium"}


@dataclass(frozen=True)
class DecodedMessagesRequest:
    """A turn, and what else the route needs to know about its request."""

    turn: TurnRequest
    stream: bool
    ends_with_assistant: bool


def decode_request(body: bytes) -> DecodedMessagesRequest:
    """Raises a TrunklineError, naming the cause, for a body that is malformed or cannot be honoured."""
    request = decode_body(body, wire.Request)
    fields.refuse_if_set(request, REFUSED)
    if request.thread:
        raise Relayed("`thread` is not supported. Send the whole history.", Report(400, NO_THREADS))
    thinks = request.thinking is not None and request.thinking.type != "disabled"
    conversation = Conversation(
        sampling=_sampling(request),
        reasoning_effort=_effort(request),
        hints=Hints(
            is_automatic=answers_a_call(request.messages), reasoning_summary="auto" if thinks else ""
        ),
    )
    if b'"1h"' in body:
        _note_hour_marks(request, conversation.hints)
    server_tools = ServerToolsRequest(max_calls=request.max_tool_calls, can_ask=False)
    turn = TurnRequest(request.model, conversation, server_tools)
    leave_out_fields(extra_fields(body, request, turn.left_out), turn.left_out)
    add_system(turn, request.system)
    add_messages(turn, request.messages)
    if not (request.messages and conversation.items):
        raise InvalidRequest("The request has no `messages` with content.")
    add_tools(turn, request, WholeEntries(body))
    _set_tool_choice(turn, request.tool_choice or wire.ToolChoice("auto"))
    if output := (request.output_config or wire.OutputConfig()).format or request.output_format:
        fields.set_output_schema(conversation, output.schema, None, None, strict=True)
    last = request.messages[-1]
    return DecodedMessagesRequest(turn, bool(request.stream), last.role == "assistant" and bool(last.content))


def _note_hour_marks(request: wire.Request, hints: Hints) -> None:
    """The edge places Claude's cache marks itself, but keeps the lifetime that the client pays for."""

    def has_one(marked: str | Sequence[wire.Request | wire.Tool | wire.Block] | None) -> bool:
        listed = () if isinstance(marked, str) else marked or ()
        return any(each.cache_control and each.cache_control.ttl == "1h" for each in listed)

    history = has_one([request]) or any(has_one(message.content) for message in request.messages)
    hints.caches_history_for_an_hour = history
    hints.caches_instructions_for_an_hour = history or has_one(request.tools) or has_one(request.system)


def _sampling(request: wire.Request) -> Sampling:
    return Sampling(
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        max_output_tokens=request.max_tokens,
        stop=fields.stop_strings(request.stop_sequences),
    )


def _effort(request: wire.Request) -> str:
    thinking = request.thinking or wire.Thinking("")
    if thinking.type == "disabled":
        return "none"
    if request.output_config and request.output_config.effort:
        return request.output_config.effort
    if not (budget := thinking.budget_tokens):
        return ""
    return next((effort for limit, effort in _EFFORTS_BY_BUDGET.items() if budget < limit), "high")


def _set_tool_choice(turn: TurnRequest, declared: wire.ToolChoice) -> None:
    choice, search = turn.conversation.tool_choice, turn.server_tools.search
    choice.mode = fields.MODES[_MODES[declared.type]]
    choice.single_call = bool(declared.disable_parallel_tool_use) or declared.type in ("tool", "mcp")
    if declared.type == "mcp":
        choice.among.add(namespace=declared.server_label, name=declared.name, server_side=True)
    elif declared.type == "tool" and search and declared.name == "web_search":
        choice.hosted_types.append(search.type)
    elif declared.type == "tool":
        if not declared.name:
            raise InvalidRequest("A `tool_choice` of type `tool` needs a `name`.")
        choice.among.add(name=declared.name)
