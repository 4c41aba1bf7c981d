"""Keeps a request within an upstream's limits on tools, or says what to switch off."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

from trunkline_edge.upstreams.failures import UpstreamError
from trunkline_protos.conversation_pb2 import Conversation, Tool, ToolChoice, ToolName

_STATED_LIMIT = re.compile(
    r"(?:'tools'.{0,60}maximum (?:length|number of items is)"  # OpenAI and Copilot, Groq
    r"|tools have been provided but the maximum is) (\d{1,6})\b"  # xAI
)
_SERVER = re.compile(r"(?:mcp__)?(.+?)__")
_MAX_NAMED_SERVERS = 8
_UNUSED = Tool(name=ToolName(name="unused"), description="No tool can be called now.")


def with_a_tool(conversation: Conversation) -> Conversation:
    """Declares a tool that may not be called, if the history has calls and the request has no tools."""
    has_tools = conversation.tools or conversation.hosted_tools
    if has_tools or not any(item.HasField("call") for item in conversation.items):
        return conversation
    (padded := Conversation()).CopyFrom(conversation)
    padded.tools.append(_UNUSED)
    padded.tool_choice.mode = ToolChoice.MODE_NONE
    return padded


def stated_limit(refusal: UpstreamError) -> int | None:
    stated = _STATED_LIMIT.search(refusal.message)
    return int(stated[1]) if stated else None


def tools_within(limit: int | None, conversation: Conversation) -> Sequence[Tool]:
    """Leaves out as many found tools as needed, the longest unused first. A search can find them again."""
    tools = conversation.tools
    if limit is None or (excess := len(tools) + len(conversation.hosted_tools) - limit) <= 0:
        return tools
    last_use = {
        name.name: position
        for position, item in enumerate(conversation.items)
        for name in (item.call.name, *item.result.found)
    }
    chosen = {name.name for name in conversation.tool_choice.among}
    found = [tool.name.name for tool in tools if tool.is_found and tool.name.name not in chosen]
    dropped = set(sorted(found, key=lambda name: last_use.get(name, 0))[:excess])
    return [tool for tool in tools if tool.name.name not in dropped]


def advice_on_tools(limit: int | None, conversation: Conversation) -> str:
    """Says how to get below the limit. It is empty for a request that is within it."""
    tools = tools_within(limit, conversation)
    if limit is None or (count := len(tools) + len(conversation.hosted_tools)) <= limit:
        return ""
    servers = Counter(server[1] for tool in tools if (server := _SERVER.match(tool.name.name)))
    sizes = ", ".join(itertools.starmap("{} has {}".format, servers.most_common(_MAX_NAMED_SERVERS)))
    return (
        f"This model takes {limit} tools, and the request has {count}. Switch off MCP servers"
        f"{f' ({sizes})' if sizes else ''}, or have the agent search for their tools, as "
        "`trunkline codex --tool-search` and `trunkline claude` do."
    )
