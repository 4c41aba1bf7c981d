"""Qwen's JSON calls: `<tool_call>{"name": "read", "arguments": {"path": "a.py"}}</tool_call>`."""

import json
import re
from dataclasses import dataclass

from trunkline_inference.syntax.calls import Opening
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_inference.syntax.words import CALL_CLOSE, CALL_OPEN, Miss, as_text, match_any, match_words
from trunkline_protos.conversation_pb2 import WrittenCall

OPENER = (CALL_OPEN, b"{", b'"name"', b":", b'"')
_ARGUMENTS_FIRST = (CALL_OPEN, b"{", b'"arguments"', b":")

_STRUCTURE = re.compile(rb'["{}<]')
_STRING_END_OR_ESCAPE = re.compile(rb'["\\]')
_MEMBER = re.compile(r'\s*,?\s*"(\w+)"\s*:\s*')
_LENIENT_JSON = json.JSONDecoder(strict=False)


class JsonCalls:
    description = "Qwen's JSON"
    name_terminator = b'"'

    def open(self, text: bytearray, position: int, tools: ToolLookup) -> Opening | Miss:
        match = match_any(text, position, OPENER, _ARGUMENTS_FIRST)
        if isinstance(match, Miss):
            return match
        phrase, end = match
        brace = text.index(b"{", position)
        reader = _Reader(name_start=end if phrase == 0 else None, start=brace, position=brace)
        return Opening(reader, breaks_line=b"\n" in text[position:brace])


@dataclass
class _Reader:
    name_start: int | None
    start: int
    position: int
    is_irregular: bool = False
    depth: int = 0
    in_string: bool = False
    closed: bool = False

    def read(self, text: bytearray, ended: bool) -> tuple[WrittenCall, int] | Miss:
        if miss := self._find_object_end(text):
            return miss
        end = match_words(text, self.position, (CALL_CLOSE,))
        if end is Miss.NOT_YET and not ended:
            return end
        members = _members(as_text(text[self.start : self.position]))
        name = members.get("name", "")
        if not name.startswith('"'):
            return Miss.NEVER
        arguments = members.get("arguments") or members.get("parameters", "{}")
        call = WrittenCall(name=name[1:-1], arguments=arguments)
        # The object is whole, so a missing closing tag costs nothing.
        return call, self.position if isinstance(end, Miss) else end

    def _find_object_end(self, text: bytearray) -> Miss | None:
        while not self.closed:
            found = (_STRING_END_OR_ESCAPE if self.in_string else _STRUCTURE).search(text, self.position)
            if found is None:
                self.position = max(self.position, len(text))  # an escape may have stepped past the end
                return Miss.NOT_YET
            self.position = found.end()
            match bytes(found[0]):
                case b"\\":
                    self.position += 1
                case b'"':
                    self.in_string = not self.in_string
                case b"{":
                    self.depth += 1
                case b"}":
                    self.depth -= 1
                    self.closed = self.depth == 0
                case _:
                    return Miss.NEVER
        return None


def _members(written: str) -> dict[str, str]:
    """The text of each value, untouched. A malformed one takes the rest: the toolbroker may repair it."""
    members = {}
    position = 1
    while key := _MEMBER.match(written, position):
        try:
            position = _LENIENT_JSON.raw_decode(written, key.end())[1]
        except (ValueError, RecursionError):
            position = len(written) - 1
        members[key[1]] = written[key.end() : position]
    return members
