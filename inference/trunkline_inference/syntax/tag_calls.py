"""Qwen's tags: `<tool_call><function=read><parameter=path>a.py</parameter></function></tool_call>`."""

import json
from dataclasses import dataclass

from trunkline_inference.syntax.calls import Opening
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_inference.syntax.words import (
    CALL_CLOSE,
    CALL_OPEN,
    Miss,
    as_text,
    match_any,
    match_name,
    match_words,
)
from trunkline_protos.conversation_pb2 import Tool, WrittenCall

FUNCTION_OPEN = b"<function="
FUNCTION_CLOSE = b"</function>"
PARAMETER_OPEN = b"<parameter="
PARAMETER_CLOSE = b"</parameter>"
OPENER = (CALL_OPEN, FUNCTION_OPEN)


class TagCalls:
    description = "Qwen's tags"
    name_terminator = b">"

    def open(self, text: bytearray, position: int, tools: ToolLookup) -> Opening | Miss:
        match = match_any(text, position, OPENER, (FUNCTION_OPEN,))
        if isinstance(match, Miss):
            return match
        phrase, name_start = match
        if phrase == 0:
            return Opening(_Reader(name_start, tools), breaks_line=b"\n" in text[position:name_start])
        # Models often leave the wrapper out. Then the opener is a whole line that names an offered tool.
        name_end = match_name(text, name_start, b">")
        if isinstance(name_end, Miss):
            return name_end
        following = bytes(text[name_end + 1 : name_end + 2])
        if following not in (b"\n", b"<") or not tools.find(as_text(text[name_start:name_end])):
            return Miss.NEVER if following else Miss.NOT_YET
        return Opening(_Reader(name_start, tools), has_wrapper=False)


@dataclass
class _Reader:
    name_start: int
    tools: ToolLookup
    is_irregular: bool = False
    name: str | None = None
    tool: Tool | None = None
    # For each parameter, where its `<parameter=` ends; for each closed one, where its value ends.
    starts: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()
    searched: int = 0
    function_end: int | None = None

    def read(self, text: bytearray, ended: bool) -> tuple[WrittenCall, int] | Miss:
        if self.name is None:
            name_end = match_name(text, self.name_start, b">")
            if isinstance(name_end, Miss):
                return name_end
            self.name, self.searched = as_text(text[self.name_start : name_end]), name_end + 1
            self.tool = self.tools.find(self.name)
        while self.function_end is None:
            if miss := self._close_value(text) if self.starts else self._follow(text, self.searched):
                return miss
        end = match_words(text, self.function_end, (CALL_CLOSE,))
        if end is Miss.NOT_YET and not ended:
            return end
        values = {}
        for start, value_end in zip(self.starts, self.ends, strict=True):
            key, _, value = as_text(text[start:value_end]).partition(">")
            # The template puts one line break on each side. Any other whitespace belongs to the value.
            values[key] = value.removeprefix("\n").removesuffix("\n")
        call = WrittenCall(name=self.name, arguments=json.dumps(values, ensure_ascii=False), untyped=True)
        return call, self.function_end if isinstance(end, Miss) else end

    def _follow(self, text: bytearray, position: int) -> Miss | None:
        """Takes the next parameter's tag or the end of the function."""
        match = match_any(text, position, (PARAMETER_OPEN,), (FUNCTION_CLOSE,))
        if isinstance(match, Miss):
            return match
        phrase, self.searched = match
        if phrase == 0:
            self.starts += (self.searched,)
        else:
            self.function_end = self.searched
        return None

    def _close_value(self, text: bytearray) -> Miss | None:
        while (tag := text.find(b"<", self.searched)) >= 0:
            misses = []
            for close in (self._close_as_taught, self._close_despite_a_slip):
                if (miss := close(text, tag)) is None:
                    self.ends += (tag,)
                    return None
                misses.append(miss)
            if Miss.NOT_YET in misses:
                self.searched = tag
                return Miss.NOT_YET
            self.searched = tag + 1
        self.searched = len(text)
        return Miss.NOT_YET

    def _close_as_taught(self, text: bytearray, tag: int) -> Miss | None:
        """A closing tag counts only where the next parameter or the end of the function follows."""
        after = match_words(text, tag, (PARAMETER_CLOSE,))
        if isinstance(after, Miss):
            return after
        if self.tool and self.tool.WhichOneof("format") and self._is_on_its_own_lines(text):
            # A patch may quote these tags, but none of its lines starts with one.
            end = match_words(text, after, (FUNCTION_CLOSE,))
            if isinstance(end, Miss):
                return end
            if not (_starts_line(text, tag) or _starts_line(text, end - len(FUNCTION_CLOSE))):
                return Miss.NEVER
        return self._follow(text, after)

    def _close_despite_a_slip(self, text: bytearray, tag: int) -> Miss | None:
        """Models leave out a closing tag now and then. What follows it must not join the value."""
        if not _starts_line(text, tag):
            return Miss.NEVER
        endings = [(closer + b"\n" + CALL_CLOSE,) for closer in (PARAMETER_CLOSE, FUNCTION_CLOSE)]
        match = match_any(text, tag, *endings, *self._parameters_to_come(text))
        if isinstance(match, Miss):
            return match
        self.is_irregular = True
        if match[0] >= len(endings):
            return self._follow(text, tag)
        self.function_end = match[1] - len(CALL_CLOSE)
        return None

    def _is_on_its_own_lines(self, text: bytearray) -> bool:
        return text.startswith(b">\n", text.find(b">", self.starts[-1]))

    def _parameters_to_come(self, text: bytearray) -> list[tuple[bytes]]:
        keys = self.tools.keys_of(self.tool) if self.tool else ()
        lines = (f"{key}>".encode() for key in keys)
        return [
            (PARAMETER_OPEN + line + b"\n",)
            for line in lines
            if not any(text.startswith(line, start) for start in self.starts)
        ]


def _starts_line(text: bytearray, position: int) -> bool:
    return text[position - 1] == ord("\n")
