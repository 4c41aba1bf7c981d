"""Small conversations of telltale words, and a way to see which of them a template shows."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trunkline_inference.prompt.environment import ChatMessage, ChatTool, Program
from trunkline_inference.syntax.phrases import num_shared
from trunkline_runtime.errors import InvalidRequest

# No template says these by itself.
RULES, QUESTION, ANSWER, FOLLOW_UP = "Zrules", "Zquestion", "Zanswer", "Zfollowup"
THOUGHT, REMARK, PURPOSE, KEY = "Zthought", "Zremark", "Zpurpose", "zkey"
NAMES, VALUES, RESULTS = ("zfirst", "zsecond"), ("Zone", "Ztwo"), ("Zearly", "Zlate")
IDS = ("zprobeida", "zprobeidb")


def says(role: str, content: str) -> ChatMessage:
    return {"role": role, "content": content}


def tool(index: int = 0, schema: Any = None) -> ChatTool:
    properties = {KEY: {"type": "string", "description": "Text."} if schema is None else schema}
    parameters = {"type": "object", "properties": properties, "required": [KEY]}
    function = {"name": NAMES[index], "description": PURPOSE, "parameters": parameters}
    return {"type": "function", "function": function}


def exchange(count: int = 1, ids: Sequence[str] = IDS, **fields: str) -> list[ChatMessage]:
    """A turn of the model with that many calls, and their results."""
    functions = [{"name": NAMES[n], "arguments": {KEY: VALUES[n]}} for n in range(count)]
    calls = [{"id": ids[n], "type": "function", "function": functions[n]} for n in range(count)]
    results = [says("tool", RESULTS[n]) | {"tool_call_id": ids[n], "name": NAMES[n]} for n in range(count)]
    return [says("assistant", "") | {"tool_calls": calls} | fields, *results]


def in_order(text: str, *words: str) -> bool:
    return re.search(".*".join(map(re.escape, words)), text, re.DOTALL) is not None


def shared_start(first: str, second: str) -> str:
    """Where they part inside a tag, it ends before that tag."""
    shared = first[: num_shared(first, second)]
    return shared if shared in (first, second) else re.sub(r"[<\[][^>\]\s]*$", "", shared)


@dataclasses.dataclass(frozen=True)
class Probe:
    program: Program
    variables: Mapping[str, Any]

    def __call__(
        self, messages: Sequence[ChatMessage], tools: Sequence[ChatTool] = (), add_header: bool = True
    ) -> str:
        """Empty where the template refuses."""
        try:
            return self.program.run(messages, tools, self.variables, add_header)
        except InvalidRequest:
            return ""

    def given(self, variables: Mapping[str, Any]) -> "Probe":
        return Probe(self.program, {**self.variables, **variables})
