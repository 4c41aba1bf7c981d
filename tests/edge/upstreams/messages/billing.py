"""Anthropic's prompt cache, as it documents it. A token is four characters, and no entry expires.

The prompt is the tools, the system blocks, then the messages. An entry is written only at a mark, and only if
the prefix has the model's least length. Each of at most four marks looks at its own block and the 19 before
it. Another model, tool choice, thinking or effort makes another prefix. A deferred tool is no part of it.
"""

import hashlib
import json
from dataclasses import dataclass

from tests.edge.upstreams.messages.rules import blocks_of, require

MAX_MARKS = 4
LOOK_BACK_BLOCKS = 20


@dataclass(frozen=True)
class Bill:
    read: int
    written: int
    whole: int


@dataclass(frozen=True)
class Position:
    """The prompt up to the end of one block."""

    block: dict
    digest: str
    tokens: int


def share_read(bills):
    return sum(bill.read for bill in bills) / sum(bill.whole for bill in bills)


def positions(body, *settings):
    """`settings` are rendered before the first message."""
    head = [("tools", tool) for tool in body.get("tools", ()) if not tool.get("defer_loading")]
    head += [("system", block) for block in blocks_of(body.get("system", []))]
    tail = [(each["role"], block) for each in body["messages"] for block in blocks_of(each["content"])]
    digest, tokens, found = hashlib.sha256(body["model"].encode()), 0, []
    for number, (place, block) in enumerate(head + tail):
        text = json.dumps(sorted((key, value) for key, value in block.items() if key != "cache_control"))
        digest.update(f"{settings if number == len(head) else ''}{place}{text}".encode())
        tokens += len(text) // 4
        found.append(Position(block, digest.hexdigest(), tokens))
    return found


def billed_positions(body):
    effort = body.get("output_config", {}).get("effort")
    return positions(body, body.get("tool_choice"), body.get("thinking"), effort)


def as_messages(chat, field):
    """Translates a Chat request as a gateway to Claude does. Every system message moves to the front."""
    system, messages = [], []
    for message in chat["messages"]:
        blocks = [dict(part) for part in blocks_of(message["content"] or [])]
        blocks += [dict(call) for call in message.get("tool_calls", ())]
        if field != "cache_control":
            require(not any("cache_control" in block for block in blocks), "Unknown field: cache_control")
            blocks[-1] |= {"cache_control": message[field]} if field in message else {}
        if message["role"] == "system":
            system += blocks
        else:
            messages.append({"role": message["role"], "content": blocks})
    settings = {"tool_choice": chat.get("tool_choice"), "thinking": chat.get("reasoning_effort")}
    return {
        "model": chat["model"],
        "tools": chat.get("tools", ()),
        "system": system,
        "messages": messages,
        **settings,
    }


class PromptCache:
    def __init__(self):
        self.bills = []
        self._entries = set()

    def bill(self, prompt, least_tokens):
        marks = [number for number, position in enumerate(prompt) if "cache_control" in position.block]
        require(
            len(marks) <= MAX_MARKS,
            f"A maximum of {MAX_MARKS} blocks with cache_control may be provided. Found {len(marks)}.",
        )
        seen = [each for mark in marks for each in prompt[max(mark + 1 - LOOK_BACK_BLOCKS, 0) : mark + 1]]
        read = max((each.tokens for each in seen if each.digest in self._entries), default=0)
        kept = [prompt[mark] for mark in marks if prompt[mark].tokens >= least_tokens]
        self._entries.update(each.digest for each in kept)
        self.bills.append(Bill(read, max([read, *(each.tokens for each in kept)]) - read, prompt[-1].tokens))
        return self.bills[-1]
