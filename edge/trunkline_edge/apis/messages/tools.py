"""Decodes `tools`, with those that are deferred until a search or a later message brings them in."""

from collections.abc import Iterator, Sequence

from trunkline_edge.apis import fields
from trunkline_edge.apis.messages import wire
from trunkline_edge.apis.messages.web_search import search_request
from trunkline_edge.core.json_body import WholeEntries
from trunkline_edge.core.request import TurnRequest
from trunkline_protos.conversation_pb2 import Conversation
from trunkline_runtime.errors import InvalidRequest

# Anthropic's hosted tool search is not available, so the model is shown every tool instead.
_HOSTED_SEARCH = "tool_search_tool"


def add_tools(turn: TurnRequest, request: wire.Request, whole: WholeEntries) -> None:
    """Adds the tools. Call it after decoding the history, which says what searches have found."""
    conversation, tools = turn.conversation, request.tools or []
    additions = list(_additions(request.messages))
    defined = [change.definition for change in additions if change.definition]
    fields.check_tool_count(len(tools) + len(defined))
    found = {name.name for item in conversation.items for name in item.result.found}
    wanted = {change.name for change in additions} | {request.tool_choice and request.tool_choice.name}
    shows_all = any((tool.type or "").startswith(_HOSTED_SEARCH) for tool in tools)
    latest = {tool.name: tool for tool in defined if tool.name and _is_callable(tool)}
    for index, tool in enumerate(tools):
        if tool.type == "mcp":
            turn.server_tools.add(whole.tools[index])
        elif (tool.type or "").startswith("web_search"):
            if turn.server_tools.search:
                raise InvalidRequest("`tools` has more than one web search.")
            turn.server_tools.search = search_request(whole.tools[index])
        elif not _is_callable(tool):
            turn.left_out.add(tool.type or "")
        elif not tool.name:
            raise InvalidRequest(f"`tools[{index}]` has no `name`.")
        elif tool.name in latest or shows_all or not tool.defer_loading:
            _add_tool(conversation, latest.pop(tool.name, tool))
        elif tool.name in found or tool.name in wanted:
            _add_tool(conversation, tool, is_found=tool.name in found)
    for tool in latest.values():
        _add_tool(conversation, tool)
    turn.left_out.update(tool.type or "" for tool in defined if not _is_callable(tool))


def _additions(messages: Sequence[wire.Message]) -> Iterator[wire.ToolChange]:
    for message in messages:
        if isinstance(message.content, list):
            yield from (
                block.tool for block in message.content if block.type == "tool_addition" and block.tool
            )


def _is_callable(tool: wire.Tool) -> bool:
    return tool.type in (None, "", "custom")


def _add_tool(conversation: Conversation, tool: wire.Tool, is_found: bool = False) -> None:
    added = conversation.tools.add(description=tool.description, strict=tool.strict, is_found=is_found)
    added.name.name = tool.name or ""
    added.parameters_json = fields.parameters_json(added.name.name, tool.input_schema)
