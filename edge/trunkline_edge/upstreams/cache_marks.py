"""Places the marks at which Claude caches a prompt. Without them it caches nothing.

A request may have four. Each looks back only 20 blocks for an earlier entry, and one turn with many calls
adds more than that. So the end of the previous request is marked too.
"""

from collections.abc import Sequence

from trunkline_edge.upstreams.wire import Json, UpstreamRequestSpec

CACHE_MARKS = "cache_marks"
_MARK = {"type": "ephemeral"}


def reminder(text: str) -> str:
    """Returns a later system message as a user's text. In its own role it would move ahead of the history."""
    return text if text.startswith("<system-reminder>") else f"<system-reminder>\n{text}\n</system-reminder>"


def mark_messages_request(body: Json) -> None:
    tools = [tool for tool in body.get("tools", ()) if "defer_loading" not in tool]
    lists = [tools, body.get("system"), *(each["content"] for each in _ends(body["messages"]))]
    for blocks in filter(None, lists):
        blocks[-1]["cache_control"] = _MARK


def takes_chat_marks(spec: UpstreamRequestSpec) -> bool:
    return bool(spec.vendor.chat_cache_mark) and CACHE_MARKS not in spec.quirks.refused_hints


def mark_chat_request(messages: Sequence[Json], field: str) -> None:
    """Anthropic's own field goes on a message's last text, and any other on the message."""
    instructions = [message for message in messages[:1] if message["role"] == "system"]
    for message in (*instructions, *_ends(messages)):
        if field != "cache_control":
            message[field] = _MARK
        elif content := message["content"]:
            parts: list[Json] = [{"type": "text", "text": content}] if isinstance(content, str) else content
            if texts := [part for part in parts if part.get("text", "").strip()]:
                texts[-1][field], message["content"] = _MARK, parts


def _ends(messages: Sequence[Json]) -> list[Json]:
    """Returns the last message, and the last one before the model's latest turn."""
    turns = (n for n in range(len(messages) - 1, 0, -1) if messages[n]["role"] == "assistant")
    previous = next(turns, None)
    return [*messages[-1:], *([] if previous is None else [messages[previous - 1]])]
