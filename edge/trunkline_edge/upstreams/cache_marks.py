"""Places the marks at which Claude caches a prompt. Without them it caches nothing.

A request may have four. Each looks back only 20 blocks for an earlier entry, and one turn with many calls
adds more than that. So the end of the previous request is marked too.
"""

from collections.abc import Sequence

from trunkline_edge.upstreams.wire import Json, UpstreamRequestSpec

CACHE_MARKS = "cache_marks"
HOUR_MARKS = "hour_marks"
_MARK = {"type": "ephemeral"}


def reminder(text: str) -> str:
    """Returns a later system message as a user's text. In its own role it would move ahead of the history."""
    return text if text.startswith("<system-reminder>") else f"<system-reminder>\n{text}\n</system-reminder>"


def _marks(spec: UpstreamRequestSpec) -> list[Json]:
    """Returns the mark for the tools and the instructions, and the one for the history."""
    hints, takes_hour = spec.conversation.hints, HOUR_MARKS not in spec.quirks.refused_hints
    asked = hints.caches_instructions_for_an_hour, hints.caches_history_for_an_hour
    return [_MARK | {"ttl": "1h"} if is_asked and takes_hour else _MARK for is_asked in asked]


def mark_messages_request(body: Json, spec: UpstreamRequestSpec) -> None:
    head_mark, history_mark = _marks(spec)
    tools = [tool for tool in body.get("tools", ()) if "defer_loading" not in tool]
    for blocks in filter(None, (tools, body.get("system"))):
        blocks[-1]["cache_control"] = head_mark
    for message in _ends(body["messages"]):
        message["content"][-1]["cache_control"] = history_mark


def takes_chat_marks(spec: UpstreamRequestSpec) -> bool:
    return bool(spec.vendor.chat_cache_mark) and CACHE_MARKS not in spec.quirks.refused_hints


def mark_chat_request(messages: Sequence[Json], spec: UpstreamRequestSpec) -> None:
    """Anthropic's own field goes on a message's last text, and any other on the message."""
    field, (head_mark, history_mark) = spec.vendor.chat_cache_mark, _marks(spec)
    instructions = [message for message in messages[:1] if message["role"] == "system"]
    for message in (*instructions, *_ends(messages)):
        if field != "cache_control":
            message[field] = _MARK
        elif content := message["content"]:
            parts: list[Json] = [{"type": "text", "text": content}] if isinstance(content, str) else content
            if texts := [part for part in parts if part.get("text", "").strip()]:
                texts[-1][field] = head_mark if message["role"] == "system" else history_mark
                message["content"] = parts


def _ends(messages: Sequence[Json]) -> list[Json]:
    """Returns the last message, and the last one before the model's latest turn."""
    turns = (n for n in range(len(messages) - 1, 0, -1) if messages[n]["role"] == "assistant")
    previous = next(turns, None)
    return [*messages[-1:], *([] if previous is None else [messages[previous - 1]])]
