"""Tools for a template that has none: our own instructions, with calls in Qwen's JSON."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from trunkline_inference.prompt.messages import with_instructions
from trunkline_inference.prompt.template import ChatMessage

_INSTRUCTIONS = """\
You can call these tools, one per line:
<tools>
{tools}
</tools>

To call a tool, write this on lines of its own, once for each call, and then end your turn:
<tool_call>
{{"name": "TOOL_NAME", "arguments": {{"ARGUMENT_NAME": "VALUE"}}}}
</tool_call>
Each result comes back inside <tool_response> tags."""


def with_tools_as_text(
    messages: Sequence[ChatMessage], tools: Sequence[Mapping[str, Any]]
) -> list[ChatMessage]:
    plain: list[ChatMessage] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_as_text, run)
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return with_instructions(plain, _INSTRUCTIONS.format(tools=listing)) if tools else plain


def _with_calls_as_text(message: ChatMessage) -> ChatMessage:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    lines = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, lines))}
