"""Anthropic's web search tool, and the blocks of a search that the edge runs."""

from trunkline_edge.apis.fields import Json
from trunkline_edge.apis.messages import wire
from trunkline_edge.apis.sealed_text import sealed, unsealed
from trunkline_edge.core.events import SearchResult
from trunkline_edge.core.json_body import arguments_text
from trunkline_edge.core.web_search import (
    NO_PAGE,
    SEARCH_ID_PREFIX,
    SEARCH_NAME,
    SearchLimits,
    SearchRequest,
    search_limits,
    unused_hints,
)
from trunkline_protos.conversation_pb2 import Conversation, Part, ToolCall, ToolResult

_ID_PREFIX = "srvtoolu_"


def search_request(entry: Json) -> SearchRequest:
    limits = search_limits({name: entry.get(name) for name in SearchLimits.__struct_fields__})
    return SearchRequest(entry["type"], limits, unused_hints(entry))


def call_block(call: ToolCall) -> Json:
    return {"type": "server_tool_use", "id": _ID_PREFIX + call.call_id, "name": SEARCH_NAME.name}


def result_block(result: SearchResult) -> Json:
    """The first page carries all the text that the model got."""
    block = {"type": "web_search_tool_result", "tool_use_id": _ID_PREFIX + result.call_id}
    if result.outcome.is_error:
        return block | {"content": {"type": "web_search_tool_result_error", "error_code": result.error_code}}
    pages = [
        {
            "type": "web_search_result",
            "url": source.url,
            "title": source.title,
            "encrypted_content": sealed("" if index else result.outcome.text),
            "page_age": None,
        }
        for index, source in enumerate(result.sources)
    ]
    return block | {"content": pages}


def is_own_block(block: wire.Block) -> bool:
    return (block.id or block.tool_use_id or "").startswith(f"{_ID_PREFIX}{SEARCH_ID_PREFIX}_")


def add_own_block(conversation: Conversation, block: wire.Block) -> None:
    call_id = (block.id or block.tool_use_id or "").removeprefix(_ID_PREFIX)
    if block.type == "server_tool_use":
        arguments = arguments_text(block.input)
        conversation.items.add(call=ToolCall(call_id=call_id, name=SEARCH_NAME, arguments=arguments))
        return
    if isinstance(block.content, list):
        text = "".join(unsealed(page.encrypted_content or "") for page in block.content)
    else:
        text = f"error: {block.content.error_code}" if isinstance(block.content, wire.Block) else ""
    parts = [Part(text=text or NO_PAGE)]
    conversation.items.add(result=ToolResult(call_id=call_id, parts=parts))
