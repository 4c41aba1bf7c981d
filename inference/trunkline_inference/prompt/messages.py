"""A conversation's items as chat messages in the common form, with users' text hidden.

In that form a turn of the model is one message, followed by one result for each of its calls, in order.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from trunkline_inference.prompt.environment import ChatMessage
from trunkline_inference.prompt.literal_text import LiteralText
from trunkline_protos.conversation_pb2 import ROLE_ASSISTANT, ROLE_SYSTEM, Item, Part, Tool, ToolCall

IMAGE_NOTE = "[An image was here. This model reads only text.]"
NO_RESULT_NOTE = "[This call gave no result.]"
LATE_RESULT_NOTE = "The result of an earlier tool call:\n"

_LENIENT_JSON = json.JSONDecoder(strict=False)


def chat_tool(tool: Tool, literal: LiteralText) -> dict[str, Any]:
    function = {
        "name": literal.hide_name(tool.name.name),
        "description": literal.hide(tool.description),
        "parameters": literal.hide_within(json.loads(tool.parameters_json or "{}")),
    }
    return {"type": "function", "function": function}


def rounds(items: Iterable[Item]) -> list[tuple[list[Item], list[Item]]]:
    """Each turn of the model, with all that follows up to its next. The first round has no turn."""
    found: list[tuple[list[Item], list[Item]]] = [([], [])]
    for item in items:
        kind = item.WhichOneof("kind")
        if kind == "result" or (kind == "message" and item.message.role != ROLE_ASSISTANT):
            found[-1][1].append(item)
        elif kind in ("message", "call") or item.reasoning:
            if found[-1][1] or len(found) == 1:
                found.append(([], []))
            found[-1][0].append(item)
    return found


def chat_messages(items: Iterable[Item], literal: LiteralText) -> list[ChatMessage]:
    return [message for turn, rest in rounds(items) for message in round_messages(turn, rest, literal)]


def round_messages(turn: Sequence[Item], rest: Sequence[Item], literal: LiteralText) -> list[ChatMessage]:
    opening = [_model_turn(turn, literal)] if turn else []
    # In the order of their calls: most templates show no ids, so only the order pairs them.
    results = [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"]}
        | {"content": literal.hide(NO_RESULT_NOTE)}
        for call in (opening[0].get("tool_calls", ()) if opening else ())
    ]
    unanswered: dict[str, list[ChatMessage]] = {}
    for result in reversed(results):
        unanswered.setdefault(result["tool_call_id"], []).append(result)
    others: list[ChatMessage] = []
    for item in rest:
        if item.HasField("result"):
            text = literal.hide(_text(item.result.parts))
            if waiting := unanswered.get(literal.hide(item.result.call_id)):
                waiting.pop()["content"] = text
            else:
                others.append({"role": "user", "content": LATE_RESULT_NOTE + text})
        else:
            role = "system" if item.message.role == ROLE_SYSTEM else "user"
            others.append({"role": role, "content": literal.hide(_text(item.message.parts))})
    return [*opening, *results, *others] if turn else _with_one_system(others)


def with_instructions(messages: Sequence[ChatMessage], instructions: str) -> list[ChatMessage]:
    """Adds to the system message, or makes one."""
    if messages and messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instructions}"}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def _with_one_system(messages: list[ChatMessage]) -> list[ChatMessage]:
    count = next((n for n, message in enumerate(messages) if message["role"] != "system"), len(messages))
    joined = "\n\n".join(message["content"] for message in messages[:count])
    return [{"role": "system", "content": joined}, *messages[count:]] if count else messages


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
    function = {"name": literal.hide_name(call.name.name), "arguments": _arguments(call.arguments, literal)}
    return {"id": literal.hide(call.call_id), "type": "function", "function": function}


def _arguments(text: str, literal: LiteralText) -> Any:
    """Templates loop over a mapping, and one malformed old call must not fail every later turn."""
    try:
        arguments = _LENIENT_JSON.decode(text or "{}")
        if isinstance(arguments, dict):
            return literal.hide_within(arguments)
    except (ValueError, RecursionError):
        pass
    return {"malformed_arguments": literal.hide(text)}
