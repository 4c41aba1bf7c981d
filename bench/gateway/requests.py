"""Requests of Codex's shape: instructions, 16 tools, then calls and outputs, all of real Python code."""

import itertools
import json
import sysconfig
from pathlib import Path
from typing import Any

Json = dict[str, Any]

MODEL = "instant"
# The same model's name at each kind of upstream. Copilot lists it for its Messages API.
MODEL_OF_KIND = {
    "chat": MODEL,
    "responses": "instant-relayed",
    "messages": "claude-instant",
    "copilot": "claude-instant-copilot",
}
FEW_TOKENS = 4
CALL_NAME = "exec_command"
CALL_ARGUMENTS = {"cmd": "sed -n 1,200p src/main.py", "yield_time_ms": 1000}
INSTRUCTION_CHARACTERS = 20_000
OUTPUT_CHARACTERS = 2_000

_PATCH_GRAMMAR = 'start: "*** Begin Patch\\n" LINE+ "*** End Patch"\nLINE: /[^\\n]*\\n/'


class Requests:
    """Builds requests. No two texts are the same, so only a repeated part of a request can be cached."""

    def __init__(self) -> None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self._code = "".join(path.read_text(encoding="utf-8") for path in files)
        self._position = 0
        self._numbers = itertools.count()
        self._instructions = self.text(INSTRUCTION_CHARACTERS)
        patch = {"type": "grammar", "syntax": "lark", "definition": _PATCH_GRAMMAR}
        self._tools = [
            self.function(CALL_NAME),
            {"type": "custom", "name": "apply_patch", "description": self.text(200), "format": patch},
            *(self.function(f"tool_{n}") for n in range(6)),
            {
                "type": "namespace",
                "name": "mcp__files",
                "description": "Files.",
                "tools": [self.function(f"member_{n}") for n in range(8)],
            },
        ]

    def text(self, length: int) -> str:
        start = self._position % (len(self._code) - length)
        self._position += length
        return f"# {next(self._numbers)}\n{self._code[start : start + length]}"

    def function(self, name: str) -> Json:
        kinds = {"cmd": "string", "workdir": "string", "yield_time_ms": "number", "tty": "boolean"}
        properties = {key: {"type": kind, "description": self.text(50)} for key, kind in kinds.items()}
        schema = {"type": "object", "properties": properties, "required": ["cmd"]}
        return {"type": "function", "name": name, "description": self.text(200), "parameters": schema}

    def opening(self) -> Json:
        """A new conversation."""
        return {
            "model": MODEL,
            "stream": True,
            "store": False,
            "instructions": self._instructions,
            "tools": self._tools,
            "input": [self.user_message()],
        }

    def user_message(self, length: int = 200) -> Json:
        content = [{"type": "input_text", "text": self.text(length)}]
        return {"type": "message", "role": "user", "content": content}

    def output_of(self, call: Json, length: int = OUTPUT_CHARACTERS) -> Json:
        return {"type": "function_call_output", "call_id": call["call_id"], "output": self.text(length)}

    def turn(self, length: int = OUTPUT_CHARACTERS) -> list[Json]:
        number = next(self._numbers)
        arguments = json.dumps(CALL_ARGUMENTS | {"cmd": f"sed -n 1,60p src/module_{number}.py"})
        call = {"type": "function_call", "call_id": f"c{number}", "name": CALL_NAME, "arguments": arguments}
        return [call, self.output_of(call, length)]

    def conversation(self, num_bytes: int, result_length: int = OUTPUT_CHARACTERS) -> Json:
        """Builds the longest conversation that fits in that size."""
        request = self.opening()
        size = len(json.dumps(request))
        while (size := size + len(json.dumps(turn := self.turn(result_length)))) <= num_bytes:
            request["input"] += turn
        return request
