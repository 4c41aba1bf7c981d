"""Which hosted tools, and which of their items in history, an upstream gets."""

from collections.abc import Container

import msgspec

from trunkline_edge.core.hosted_tools import item_type
from trunkline_edge.core.web_search import is_live
from trunkline_edge.upstreams.wire import Json
from trunkline_protos.conversation_pb2 import Conversation, HostedTool

_SEARCH_TYPES = ("web_search", "web_search_preview")
_SHARED_SEARCH_FIELDS = ("search_context_size", "user_location")
# The tools whose items are not called TYPE_call.
_TOOLS_OF_ITEM = {"web_search_call": _SEARCH_TYPES, "computer_call": ("computer", "computer_use_preview")}


def tool_entry(tool: HostedTool, accepted: Container[str]) -> Json | None:
    """Returns a hosted tool as the upstream accepts it, or None.

    One kind of web search may replace another, unless that would drop a filter or a ban on the live web.
    """
    entry: Json = msgspec.json.decode(tool.json)
    if tool.type in accepted:
        return entry
    is_limited = entry.get("filters") or not is_live(entry)
    if not tool.type.startswith("web_search") or is_limited:
        return None
    fields = {key: entry[key] for key in _SHARED_SEARCH_FIELDS if entry.get(key)}
    return next(({"type": kind, **fields} for kind in _SEARCH_TYPES if kind in accepted), None)


def _accepts_item(kind: str, accepted: Container[str]) -> bool:
    call = kind.removesuffix("_output")
    return any(tool in accepted for tool in _TOOLS_OF_ITEM.get(call, (call.removesuffix("_call"),)))


def item_entry(hosted_json: str, accepted: Container[str]) -> Json | None:
    """Returns a hosted tool's history item as the upstream accepts it, or None."""
    entry: Json = msgspec.json.decode(hosted_json)
    if not _accepts_item(entry["type"], accepted):
        return None
    if entry["type"] == "web_search_call":
        # Copilot refuses an id from an earlier connection, and any field that it does not know.
        return {key: entry[key] for key in ("type", "status", "action") if key in entry}
    return {key: value for key, value in entry.items() if not key.startswith("internal_")}


def left_out(conversation: Conversation, accepted: Container[str]) -> set[str]:
    """Returns the types of the hosted tools and items that the upstream will not get."""
    items = {item_type(item.hosted_json) for item in conversation.items if item.hosted_json}
    tools = {tool.type for tool in conversation.hosted_tools if tool_entry(tool, accepted) is None}
    return tools | {kind for kind in items if not _accepts_item(kind, accepted)}
