"""Rewrites the conversation's text as a model would copy it into a tool call, for the drafter to match.

A copy has other tokens than the original: it lacks line numbers, and may be JSON-escaped or have a patch's
line prefixes.
"""

import json
import re
from collections.abc import Iterator

import msgspec

from trunkline_protos.conversation_pb2 import ROLE_USER, TOOL_KIND_CUSTOM, Conversation, Item

# Only the latest text is rewritten: tokenizing takes time, and old text is seldom copied.
_MAX_CHARACTERS = 128_000
_MAX_TEXTS = 256
# Matches line numbers as `cat -n`, `nl`, `grep -n` and agents' own file viewers print them.
_LINE_NUMBER = re.compile(r"^ *\d+[\t:|→]", re.MULTILINE)
_ADDED_LINE = re.compile(r"^\+(.*)", re.MULTILINE)


def copyable_texts(conversation: Conversation) -> list[str]:
    """The latest tool results, user messages and patches, oldest first."""
    texts, budget = [], _MAX_CHARACTERS
    for item in reversed(conversation.items):
        for text in _texts(item):
            texts.append(text[:_MAX_CHARACTERS])
            budget -= len(text)
        if budget <= 0 or len(texts) >= _MAX_TEXTS:
            break
    return texts[::-1]


def writes_patches(conversation: Conversation) -> bool:
    return any(tool.kind == TOOL_KIND_CUSTOM and "patch" in tool.name.name for tool in conversation.tools)


def rewritten(text: str, in_json_string: bool, as_patch: bool) -> str:
    """Returns the text as a call would quote it, or nothing if that equals the text in the prompt."""
    copy = _LINE_NUMBER.sub("", text.replace("\r\n", "\n"))
    if as_patch:
        copy = "".join(f"\n{copy}".replace("\n", f"\n{prefix}") for prefix in " -")
    if in_json_string:
        copy = json.dumps(copy, ensure_ascii=False)[1:-1]
    return "" if copy == text else copy


def _texts(item: Item) -> Iterator[str]:
    match item.WhichOneof("kind"):
        case "result":
            yield from (part.text for part in item.result.parts)
        case "message" if item.message.role == ROLE_USER:
            yield from (part.text for part in item.message.parts)
        case "call" if item.call.kind == TOOL_KIND_CUSTOM:
            # What a patch has added is in the file now, and the next patch quotes it.
            yield "\n".join(_ADDED_LINE.findall(_custom_text(item.call.arguments)))


def _custom_text(arguments: str) -> str:
    try:
        return "".join(msgspec.json.decode(arguments, type=dict[str, str]).values())
    except msgspec.DecodeError:
        return ""
