"""Tools that are not in `tools`: those that a search has found, and those that an item adds."""

from collections.abc import Sequence

from trunkline_edge.apis.responses import wire

SEARCH_TOOL = "tool_search"
_TOOL_LISTS = ("tool_search_output", "additional_tools")


def is_client_search(entry: wire.Tool | wire.Item) -> bool:
    """Whether the client runs this tool search. For OpenAI's hosted one, every tool is shown instead."""
    if isinstance(entry, wire.Tool):
        return entry.type == SEARCH_TOOL and entry.execution == "client"
    return entry.execution != "server" and bool(entry.call_id)


def lists_tools(item: wire.Item) -> bool:
    return item.type in _TOOL_LISTS


def listed_tools(items: Sequence[wire.Item]) -> list[tuple[wire.Tool, bool]]:
    """Returns the tools that input items list, each with whether a client's search found it."""
    return [
        (tool, item.type == "tool_search_output" and is_client_search(item))
        for item in items
        if lists_tools(item)
        for tool in item.tools or ()
    ]
