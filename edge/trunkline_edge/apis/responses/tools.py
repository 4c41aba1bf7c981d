"""Decodes `tools` and `tool_choice`."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from trunkline_edge.apis import fields
from trunkline_edge.apis.responses import wire
from trunkline_edge.apis.responses.tool_search import SEARCH_TOOL, is_client_search
from trunkline_edge.core.errors import TooLarge, quoted
from trunkline_edge.core.json_body import WholeEntries, json_text
from trunkline_edge.core.limits import MAX_TOOL_BYTES, megabytes
from trunkline_edge.core.request import TurnRequest
from trunkline_protos.conversation_pb2 import (
    TOOL_KIND_CUSTOM,
    TOOL_KIND_SEARCH,
    Conversation,
    Tool,
    ToolChoice,
)
from trunkline_runtime.errors import InvalidRequest

_CALLABLE = ("function", "custom")
# A member of a namespace may have any name, but a valid answer can echo only these.
_MEMBER_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")


def add_tools(
    turn: TurnRequest, own: Sequence[wire.Tool], listed: Sequence[tuple[wire.Tool, bool]], whole: WholeEntries
) -> list[Any]:
    """Adds the request's own tools and those that its items list. Returns the echo of its own."""
    conversation = turn.conversation
    _check_limits([*own, *(tool for tool, _ in listed)])
    has_own_search = any(tool.name == SEARCH_TOOL for tool in own if tool.type in _CALLABLE)
    searches = not has_own_search and any(map(is_client_search, own))
    echoes = []
    for index, tool in enumerate(own):
        if tool.type in ("namespace", *_CALLABLE):
            echoes += _add_callable(turn, _without_deferred(tool) if searches else [tool])
        elif searches and is_client_search(tool):
            echoes.append(_add_search(conversation, tool))
        elif tool.type == SEARCH_TOOL:
            turn.left_out.add(tool.type)
        elif tool.type == "mcp":
            echoes.append(turn.server_tools.add(whole.tools[index]).echo())
        else:
            conversation.hosted_tools.add(type=tool.type, json=json_text(whole.tools[index], "A tool"))
    if listed:
        _add_listed(turn, listed)
    return echoes


def _add_callable(turn: TurnRequest, tools: Sequence[wire.Tool]) -> list[Any]:
    echoes = []
    for tool in tools:
        if tool.type == "namespace":
            echoes += _add_namespace(turn.conversation, tool, turn.left_out)
        elif _is_callable(tool, turn.left_out):
            echoes.append(_add_tool(turn.conversation, tool, None))
    return echoes


def _without_deferred(tool: wire.Tool) -> list[wire.Tool]:
    members = [member for member in tool.tools or () if not member.defer_loading]
    return [] if tool.defer_loading else [msgspec.structs.replace(tool, tools=members)]


def _add_search(conversation: Conversation, tool: wire.Tool) -> dict[str, Any]:
    _add_tool(conversation, wire.Tool("function", SEARCH_TOOL, tool.description, tool.parameters), None)
    conversation.tools[-1].kind = TOOL_KIND_SEARCH
    return {key: getattr(tool, key) for key in ("type", "execution", "description", "parameters")}


def _add_listed(turn: TurnRequest, listed: Sequence[tuple[wire.Tool, bool]]) -> None:
    """Adds the tools that input items list. Of duplicates, the one in `tools` wins, or else the last."""
    tools = turn.conversation.tools
    num_own = len(tools)
    for tool, is_found in listed:
        start = len(tools)
        _add_callable(turn, [tool])
        for added in tools[start:]:
            added.is_found = is_found
    latest = {(tool.name.namespace, tool.name.name): tool for tool in tools[num_own:]}
    for own in tools[:num_own]:
        latest.pop((own.name.namespace, own.name.name), None)
    del tools[num_own:]
    tools.extend(latest.values())


def _add_namespace(conversation: Conversation, namespace: wire.Tool, left_out: set[str]) -> list[Any]:
    members = [member for member in namespace.tools or () if _is_callable(member, left_out)]
    added = [_add_tool(conversation, member, namespace) for member in members]
    echoed = [echo for echo in added if _MEMBER_NAME.fullmatch(echo["name"])]
    echo = {"type": "namespace", "name": namespace.name, "description": namespace.description or ""}
    return [echo | {"tools": echoed}] if echoed else []


def _check_limits(tools: Sequence[wire.Tool]) -> None:
    fields.check_tool_count(sum(len(tool.tools or ()) or 1 for tool in tools))
    # Each member of a namespace carries a copy of its name and description.
    copied = sum(
        (len(tool.name or "") + len(tool.description or "")) * len(tool.tools or ()) for tool in tools
    )
    if copied > MAX_TOOL_BYTES:
        raise TooLarge(f"The request's namespaces take more than {megabytes(MAX_TOOL_BYTES)}.")


def _is_callable(tool: wire.Tool, left_out: set[str]) -> bool:
    if tool.type == "namespace":
        raise InvalidRequest(f"The namespace {quoted(tool.name or '')} stands inside another namespace.")
    if tool.type not in _CALLABLE:
        left_out.add(tool.type)
    return tool.type in _CALLABLE


def _name_of(tool: wire.Tool | wire.ToolChoice) -> str:
    if not tool.name:
        where = "tools" if isinstance(tool, wire.Tool) else "tool_choice"
        raise InvalidRequest(f"In `{where}`, an entry of type `{tool.type}` has no `name`.")
    return tool.name


def _add_tool(conversation: Conversation, tool: wire.Tool, namespace: wire.Tool | None) -> dict[str, Any]:
    added = conversation.tools.add(description=tool.description)
    added.name.name = name = _name_of(tool)
    if namespace:
        added.name.namespace = _name_of(namespace)
        added.namespace_description = namespace.description or ""
    echo = {"type": tool.type, "name": name, "description": tool.description or ""}
    if tool.type == "custom":
        added.kind = TOOL_KIND_CUSTOM
        return echo | {"format": _set_format(added, tool.format)}
    added.strict = bool(tool.strict)
    added.parameters_json = schema = fields.parameters_json(name, tool.parameters)
    # A stream repeats the echo, so the schema is encoded only once.
    return echo | {"parameters": tool.parameters and msgspec.Raw(schema), "strict": added.strict}


def _set_format(tool: Tool, declared: wire.CustomFormat | None) -> Any:
    if declared is None or declared.type == "text":
        return {"type": "text"}
    if not declared.syntax or not declared.definition:
        raise InvalidRequest(f"The grammar of {quoted(tool.name.name)} needs a `syntax` and a `definition`.")
    setattr(tool, declared.syntax, declared.definition)
    return msgspec.to_builtins(declared)


def set_tool_choice(conversation: Conversation, request: wire.Request) -> Any:
    """Sets the choice among the conversation's tools, and returns it as the answer echoes it."""
    declared, choice = request.tool_choice or "auto", conversation.tool_choice
    choice.single_call = request.parallel_tool_calls is False
    if isinstance(declared, str):
        choice.mode = fields.MODES[declared]
        return declared
    if declared.type == "allowed_tools":
        return _set_allowed_tools(conversation, declared)
    choice.mode = ToolChoice.MODE_REQUIRED
    choice.single_call = True
    _choose(conversation, declared)
    return _echo_choice(declared)


def _set_allowed_tools(conversation: Conversation, declared: wire.ToolChoice) -> Any:
    choice, mode = conversation.tool_choice, declared.mode or "auto"
    fields.check_tool_count(len(declared.tools or ()))
    # Duplicates are dropped first, since each namespace expands to all of its members.
    for entry in {repr(entry): entry for entry in declared.tools or ()}.values():
        _choose(conversation, entry)
    fields.set_allowed_mode(choice, mode)
    return {"type": "allowed_tools", "mode": mode, "tools": list(map(_echo_choice, declared.tools or ()))}


def _choose(conversation: Conversation, entry: wire.ToolChoice) -> None:
    choice = conversation.tool_choice
    if entry.type in _CALLABLE:
        choice.among.add(namespace=entry.namespace, name=_name_of(entry))
    elif entry.type == SEARCH_TOOL:
        choice.among.add(name=SEARCH_TOOL)
    elif entry.type == "mcp":
        choice.among.add(namespace=entry.server_label, name=entry.name, server_side=True)
    elif entry.type == "namespace":
        namespace = _name_of(entry)
        members = [tool.name for tool in conversation.tools if tool.name.namespace == namespace]
        if not members:
            raise InvalidRequest(
                f"`tool_choice` names the namespace {quoted(namespace)}, which has no tools."
            )
        choice.among.extend(members)
    else:
        choice.hosted_types.append(entry.type)


def _echo_choice(entry: wire.ToolChoice) -> dict[str, Any]:
    given = {key: getattr(entry, key) for key in ("type", "name", "namespace", "server_label")}
    return {key: value for key, value in given.items() if value}
