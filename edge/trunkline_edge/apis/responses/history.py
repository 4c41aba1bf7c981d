"""Decodes `input` to the conversation's items."""

from collections.abc import Sequence

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from trunkline_edge.apis import fields
from trunkline_edge.apis.responses import wire
from trunkline_edge.apis.responses.mcp_history import MCP_ITEMS, McpHistory
from trunkline_edge.apis.responses.tool_search import SEARCH_TOOL, is_client_search
from trunkline_edge.apis.responses.web_search import carried_search, is_own_search
from trunkline_edge.core.errors import quoted
from trunkline_edge.core.json_body import WholeEntries, arguments_text, json_text
from trunkline_edge.core.request import TurnRequest
from trunkline_edge.turn.compaction import summary_message
from trunkline_edge.turn.transcript import reasoning_item
from trunkline_protos.conversation_pb2 import (
    TOOL_KIND_CUSTOM,
    TOOL_KIND_SEARCH,
    Conversation,
    Part,
)
from trunkline_runtime.errors import InvalidRequest

# The item types that an upstream's hosted tools leave in an agent's history.
_HOSTED = frozenset(
    {
        *("web_search_call", "file_search_call", "image_generation_call", "code_interpreter_call"),
        *("local_shell_call", "shell_call", "apply_patch_call", "computer_call"),
        *("local_shell_call_output", "shell_call_output", "apply_patch_call_output", "computer_call_output"),
    }
)
_AWAITING = ("mcp_approval_request", "mcp_approval_response")
_ENDS_A_ROUND = ("message", "function_call_output", "custom_tool_call_output")


def add_items(turn: TurnRequest, items: Sequence[wire.Item], whole: WholeEntries, start: int = 0) -> None:
    """Adds the items of `input` from the position `start` on."""
    conversation = turn.conversation
    mcp = McpHistory(conversation, items, turn.server_tools.answers)
    replaced = start + _replaced_by_a_summary(items)
    for index, item in enumerate(items, start):
        if (index < replaced and item.role in (None, "assistant")) or is_own_search(item):
            continue
        try:
            if step := item if item.type in MCP_ITEMS else carried_search(item):
                mcp.add(step)
                continue
            mcp.end_round()
            if item.type in _HOSTED:
                turn.has_hosted_items = True
                conversation.items.add(hosted_json=json_text(whole.item(index), "the item"))
            else:
                _add_item(turn, item)
        except InvalidRequest as error:
            raise InvalidRequest(f"`input[{index}]`: {error}") from error
    mcp.end_round()


def num_settled(items: Sequence[wire.Item]) -> int:
    """Returns how many leading items decode alike whatever follows, unless that `replaces_earlier`."""
    count = 0
    for end, item in enumerate(items, 1):
        # An approval is answered later, and a call without an id is named after all that comes before it.
        if item.type in _AWAITING or (item.type == "mcp_call" and (item.approval_request_id or not item.id)):
            break
        # Any other item may be a server-side call, whose result waits for the end of its round.
        if item.kind in _ENDS_A_ROUND and not item.encrypted_content:
            count = end
    return count


def replaces_earlier(items: Sequence[wire.Item]) -> bool:
    return any(item.type == "compaction_trigger" for item in items[:-1])


def _replaced_by_a_summary(items: Sequence[wire.Item]) -> int:
    """Returns how many leading items the last compaction replaces in a chain of responses."""
    triggers = [index for index, item in enumerate(items[:-1]) if item.type == "compaction_trigger"]
    return max((index for index in triggers if items[index + 1].type == "compaction"), default=0)


def _add_item(turn: TurnRequest, item: wire.Item) -> None:
    conversation, kind = turn.conversation, item.kind
    if kind in ("function_call", "custom_tool_call"):
        _add_call(conversation, item)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        _add_result(turn, item)
    elif kind == "message":
        _add_message(turn, item)
    elif kind == "reasoning":
        text = "".join(_texts(item.content))
        if reasoning := reasoning_item(text, _texts(item.summary), item.encrypted_content or ""):
            conversation.items.append(reasoning)
    elif kind in ("tool_search_call", "tool_search_output"):
        _add_search(conversation, item, turn.left_out)
    elif kind == "agent_message":
        _add_agent_message(conversation, item)
    elif kind == "compaction" or (kind == "context_compaction" and item.encrypted_content):
        conversation.items.add(message=summary_message(item.encrypted_content or ""))
    elif kind == "configuration_update":
        if item.reasoning and item.reasoning.effort:
            conversation.reasoning_effort = item.reasoning.effort
    elif kind not in ("additional_tools", "compaction_trigger", "context_compaction"):
        raise InvalidRequest(f"items of type {quoted(kind)} are not supported.")


def _add_call(conversation: Conversation, item: wire.Item) -> None:
    if item.name is None:
        raise InvalidRequest("a call needs a `name`.")
    call = conversation.items.add().call
    call.call_id = item.call_id or item.id or ""
    call.name.name = item.name
    if item.namespace:
        call.name.namespace = item.namespace
    if item.type == "custom_tool_call":
        call.kind = TOOL_KIND_CUSTOM
        call.arguments = item.input or ""
    else:
        call.arguments = arguments_text(item.arguments)


def _add_search(conversation: Conversation, item: wire.Item, left_out: set[str]) -> None:
    if not is_client_search(item):
        left_out.add("tool_search_call")
    elif item.type == "tool_search_call":
        call = conversation.items.add().call
        call.call_id, call.kind = item.call_id or "", TOOL_KIND_SEARCH
        call.name.name, call.arguments = SEARCH_TOOL, arguments_text(item.arguments)
    else:
        result = conversation.items.add().result
        result.call_id = item.call_id or ""
        for tool in item.tools or ():
            namespace, members = (tool.name, tool.tools) if tool.type == "namespace" else ("", [tool])
            for member in members or ():
                result.found.add(namespace=namespace, name=member.name)
        if not result.found:
            result.parts.add(text="No tool was found.")


def _add_result(turn: TurnRequest, item: wire.Item) -> None:
    result = turn.conversation.items.add().result
    result.call_id = item.call_id or ""
    if isinstance(item.output, str):
        result.parts.add().text = item.output
        return
    for part in _parts(item.output):
        if not _add_part(turn, result.parts, part):
            turn.left_out.add(part.type)
            result.parts.add(text=fields.unshown_note(part.type))


def _add_message(turn: TurnRequest, item: wire.Item) -> None:
    if item.role not in fields.ROLES:
        raise InvalidRequest(f"a message's `role` must be one of {', '.join(fields.ROLES)}.")
    if not (parts := _parts(item.content)):
        return
    message = turn.conversation.items.add().message
    message.role = fields.ROLES[item.role]
    if item.phase:
        message.phase = item.phase
    for part in parts:
        if not _add_part(turn, message.parts, part):
            raise InvalidRequest(
                f"a part of type {quoted(part.type)} is not supported; only text, images and files are."
            )


def _add_agent_message(conversation: Conversation, item: wire.Item) -> None:
    """Adds a message between Codex's agents. Its `encrypted_content` is plain text from the model."""
    text = "".join(part.text or part.encrypted_content or "" for part in _parts(item.content))
    conversation.items.add().message.parts.add(text=text)


def _add_part(turn: TurnRequest, parts: RepeatedCompositeFieldContainer[Part], part: wire.Part) -> bool:
    text = part.refusal if part.text is None else part.text
    url = part.image_url.get("url") if isinstance(part.image_url, dict) else part.image_url
    if text is not None:
        parts.add(text=text)
    elif isinstance(url, str):
        parts.add(image_url=url, image_detail=part.detail)
    elif part.type == "input_file":
        parts.append(fields.file_part(turn, part.type, part.filename, part.file_data))
    else:
        return False
    return True


def _parts(content: str | list[wire.Part] | wire.Part | None) -> list[wire.Part]:
    if isinstance(content, str):
        return [wire.Part(text=content)]
    return [content] if isinstance(content, wire.Part) else content or []


def _texts(content: str | list[wire.Part] | None) -> list[str]:
    return [part.text for part in _parts(content) if part.text]
