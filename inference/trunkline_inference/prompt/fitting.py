"""Reshapes messages into the form that a chat template requires.

A message's form never depends on later messages, so the prompt's prefix stays the same from turn to turn.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trunkline_inference.prompt.environment import ChatMessage, ChatTool
from trunkline_inference.prompt.messages import result_as_text, with_function
from trunkline_inference.prompt.quirks import AS_PART, AS_TAGS, AsideFrame, TemplateQuirks, TextBesideCall
from trunkline_inference.prompt.splices import Splices

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


class Fitted(NamedTuple):
    """The reshaped messages, and the text to splice into the prompt once they are rendered."""

    messages: list[ChatMessage]
    splices: Splices


def fitted_tools(tools: Sequence[ChatTool], quirks: TemplateQuirks) -> Sequence[ChatTool]:
    return [tool["function"] for tool in tools] if quirks.bare_tools else tools


def fitted(messages: Sequence[ChatMessage], quirks: TemplateQuirks) -> Fitted:
    splices = Splices()
    if quirks.id_form or quirks.needs_short_ids:
        messages = list(_with_ids(messages, quirks))
    if not quirks.takes_parallel_calls:
        messages = list(_one_call_a_turn(messages))
    shaped: list[ChatMessage] = []
    for message in messages:
        if message["role"] == "assistant":
            turns = _assistant_turn(message, quirks, splices)
            # An unchanged message stays the same object, which the next render recognizes at once.
            shaped += [message] if turns == [message] else turns
        else:
            shaped.append(message)
    if quirks.aside_frame:
        shaped = _with_asides(shaped, quirks.aside_frame, splices)
    shaped = _with_roles(shaped, quirks)
    if quirks.needs_reasoning:
        shaped = [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in shaped]
    if quirks.roles_with_parts:
        shaped = [_with_parts(m) if m["role"] in quirks.roles_with_parts else m for m in shaped]
    return Fitted(shaped, splices)


def _with_ids(messages: Sequence[ChatMessage], quirks: TemplateQuirks) -> Iterator[ChatMessage]:
    """Gives tool calls ids in the template's format. Results follow in call order, and pair by position."""
    count, waiting = 0, iter(list[str]())
    for message in messages:
        if calls := message.get("tool_calls"):
            ids = [_id(call, index, count + index, quirks) for index, call in enumerate(calls)]
            count, waiting = count + len(calls), iter(ids)
            yield message | {"tool_calls": [call | {"id": new} for call, new in zip(calls, ids, strict=True)]}
        elif message["role"] == "tool":
            yield message | {"tool_call_id": next(waiting)}
        else:
            yield message


def _id(call: dict[str, Any], index: int, count: int, quirks: TemplateQuirks) -> str:
    if quirks.id_form:
        return quirks.id_form.format(name=call["function"]["name"], index=index, count=count)
    given: str = call["id"]
    if _SHORT_ID.fullmatch(given):
        return given
    return hashlib.sha256(f"{count} {given}".encode(errors="surrogatepass")).hexdigest()[:9]


def _one_call_a_turn(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if len(calls := message.get("tool_calls", ())) > 1:
            waiting = calls[:0:-1]
            yield message | {"tool_calls": calls[:1]}
            continue
        yield message
        if waiting:
            yield {"role": "assistant", "content": "", "tool_calls": [waiting.pop()]}


def _assistant_turn(message: ChatMessage, quirks: TemplateQuirks, splices: Splices) -> list[ChatMessage]:
    """Reshapes one assistant message. Text beside a tool call may become a message of its own."""
    text, thought, calls = message["content"], message.get("reasoning_content"), message.get("tool_calls")
    if not calls:
        return [_with_reasoning(text or quirks.filler, thought, quirks.reasoning_field)]
    earlier = []
    if quirks.arguments_as_text:
        dumped = (json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls)
        calls = [with_function(call, arguments=dump) for call, dump in zip(calls, dumped, strict=True)]
    if text and quirks.text_beside_call is not TextBesideCall.IN_PLACE:
        if quirks.text_beside_call is TextBesideCall.AS_REASONING:
            thought = f"{thought}\n\n{text}" if thought else text
        elif quirks.text_beside_call is TextBesideCall.SPLICED:
            name = splices.before_call(
                calls[0]["function"]["name"], quirks.call_lead, text.join(quirks.text_frame)
            )
            calls = [with_function(calls[0], name=name), *calls[1:]]
        else:
            earlier, thought = [_with_reasoning(text, thought, quirks.reasoning_field)], None
        text = ""
    turn = _with_reasoning(text, thought, quirks.call_reasoning_field)
    turn["tool_calls"] = calls
    if not turn["content"]:
        turn["content"] = quirks.no_text
    return [*earlier, turn]


def _with_reasoning(text: str, thought: str | None, field: str | None) -> ChatMessage:
    """Builds an assistant message, with its reasoning where the template reads it."""
    if not (thought and field):
        return {"role": "assistant", "content": text}
    if field == AS_TAGS:
        return {"role": "assistant", "content": f"<think>\n{thought}\n</think>\n\n{text}"}
    if field == AS_PART:
        parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
        return {"role": "assistant", "content": parts}
    return {"role": "assistant", "content": text, field: thought}


def _with_asides(messages: Sequence[ChatMessage], frame: AsideFrame, splices: Splices) -> list[ChatMessage]:
    """Turns system messages that follow a tool result into splices after that result."""
    kept: list[ChatMessage] = []
    asides: dict[int, list[str]] = {}
    for message in messages:
        if message["role"] == "system" and kept and kept[-1]["role"] == "tool":
            asides.setdefault(len(kept) - 1, []).append(frame.opening + message["content"] + frame.closing)
        else:
            kept.append(message)
    for index, texts in asides.items():
        content = splices.after_result(kept[index]["content"], frame.result_closing, "".join(texts))
        kept[index] = kept[index] | {"content": content}
    return kept


def _with_roles(messages: Sequence[ChatMessage], quirks: TemplateQuirks) -> list[ChatMessage]:
    """Renames, merges and adds messages until the template accepts their roles and order."""
    result: list[ChatMessage] = []
    last_role = ""
    for message in messages:
        role = message["role"]
        if role == "system":
            role = quirks.system_role if quirks.takes_late_system or not result else None
            message = message | {"role": role or "user"}
        elif role == "tool" and quirks.result_role != "tool":
            role = quirks.result_role
            message = message | {"role": role} if role else _result_from_user(message)
        role = message["role"]
        if role == "user" and last_role == "user" and not quirks.takes_repeated_roles:
            result[-1] = message | {"content": f"{result[-1]['content']}\n\n{message['content']}"}
            continue
        if role == "user" and last_role == quirks.result_role and not quirks.takes_user_after_result:
            result.append({"role": "assistant", "content": quirks.filler})
        result.append(message)
        last_role = role
    first = 1 if result and result[0]["role"] == quirks.system_role else 0
    roles = (message["role"] for message in result[first : first + 1 if quirks.needs_user_first else None])
    if not result or ((quirks.needs_user or quirks.needs_user_first) and "user" not in roles):
        result.insert(first, {"role": "user", "content": quirks.filler})
    return result


def _result_from_user(message: ChatMessage) -> ChatMessage:
    return {"role": "user", "content": result_as_text(message)}


def _with_parts(message: ChatMessage) -> ChatMessage:
    text = message["content"]
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message
