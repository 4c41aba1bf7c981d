"""A conversation's items as the chat messages that templates expect, with users' text hidden."""

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from trunkline_inference.prompt.literal_text import LiteralText
from trunkline_inference.prompt.template import ChatMessage, ChatTemplate
from trunkline_protos.conversation_pb2 import (
    ROLE_ASSISTANT,
    ROLE_SYSTEM,
    ROLE_USER,
    Item,
    Part,
    Tool,
    ToolCall,
)

IMAGE_NOTE = "[An image was here. This model reads only text.]"

_ROLES = {ROLE_SYSTEM: "system", ROLE_USER: "user", ROLE_ASSISTANT: "assistant"}
_ITEM_ROLES = {"reasoning": "assistant", "call": "assistant", "result": "tool"}
_LENIENT_JSON = json.JSONDecoder(strict=False)


def chat_tool(tool: Tool, literal: LiteralText) -> dict[str, Any]:
    schema = tool.parameters_json
    function = {
        "name": literal.hide(tool.name.name),
        "description": literal.hide(tool.description),
        "parameters": literal.hide_decoded(json.loads(schema), schema),
    }
    return {"type": "function", "function": function}


def chat_messages(items: Iterable[Item], literal: LiteralText) -> list[ChatMessage]:
    """One message for the leading system messages, and one for each turn of the model."""
    messages: list[ChatMessage] = []
    for role, group in itertools.groupby(items, _role):
        run = list(group)
        if role == "assistant":
            messages.append(_model_turn(run, literal))
        elif role == "tool":
            messages += _results(run, messages[-1].get("tool_calls", []) if messages else [], literal)
        else:
            texts = [literal.hide(_text(item.message.parts)) for item in run]
            if role == "system" and not messages:
                texts = ["\n\n".join(texts)]
            messages += [{"role": role, "content": text} for text in texts]
    return messages


def with_instructions(messages: Sequence[ChatMessage], instructions: str) -> list[ChatMessage]:
    """Adds to the system message, or makes one."""
    if messages and messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instructions}"}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def fitted(messages: Sequence[ChatMessage], template: ChatTemplate) -> list[ChatMessage]:
    """Meets the template's demands on roles. Nothing moves, so earlier text stays as it was."""
    result: list[ChatMessage] = []
    for message in messages:
        if message["role"] == "system" and not (
            template.takes_late_system if result else template.takes_system
        ):
            message = message | {"role": "user"}
        if not template.takes_repeated_roles and result and result[-1]["role"] == message["role"] == "user":
            result[-1] = message | {"content": f"{result[-1]['content']}\n\n{message['content']}"}
        else:
            result.append(message)
    if not result or (template.needs_user and not any(message["role"] == "user" for message in result)):
        result.insert(1 if result and result[0]["role"] == "system" else 0, {"role": "user", "content": ""})
    return result


def _role(item: Item) -> str:
    return _ITEM_ROLES.get(item.WhichOneof("kind") or "") or _ROLES[item.message.role]


def _text(parts: Sequence[Part]) -> str:
    # A slice, since iterating over a repeated field ends with an exception, which takes longer than the rest.
    return "\n".join([IMAGE_NOTE if part.HasField("image_url") else part.text for part in parts[:]])


def _model_turn(run: Sequence[Item], literal: LiteralText) -> ChatMessage:
    texts, thoughts, calls = [], [], []
    for item in run:
        if item.HasField("call"):
            calls.append(_call(item.call, literal))
        elif item.reasoning:
            thoughts.append(item.reasoning)
        elif text := _text(item.message.parts):
            texts.append(text)
    turn: ChatMessage = {"role": "assistant", "content": literal.hide("\n\n".join(texts))}
    if thoughts:
        turn["reasoning_content"] = literal.hide("\n\n".join(thoughts))
    if calls:
        turn["tool_calls"] = calls
    return turn


def _call(call: ToolCall, literal: LiteralText) -> dict[str, Any]:
    function = {"name": literal.hide(call.name.name), "arguments": _arguments(call.arguments, literal)}
    return {"id": literal.hide(call.call_id), "type": "function", "function": function}


def _arguments(text: str, literal: LiteralText) -> Any:
    """Templates loop over a mapping, and one malformed old call must not fail every later turn."""
    try:
        arguments = _LENIENT_JSON.decode(text or "{}")
        if isinstance(arguments, dict):
            return literal.hide_decoded(arguments, text)
    except (ValueError, RecursionError):
        pass
    return {"malformed_arguments": literal.hide(text)}


def _results(run: Sequence[Item], calls: Sequence[dict[str, Any]], literal: LiteralText) -> list[ChatMessage]:
    """In the order of their calls: most templates show no ids, so only the order pairs them."""
    order = {call["id"]: index for index, call in enumerate(calls)}
    names = {call["id"]: call["function"]["name"] for call in calls}
    results = [(literal.hide(item.result.call_id), literal.hide(_text(item.result.parts))) for item in run]
    results.sort(key=lambda result: order.get(result[0], len(order)))
    return [
        {"role": "tool", "tool_call_id": call_id, "name": names.get(call_id, ""), "content": content}
        for call_id, content in results
    ]
