"""Qwen's tags: `<tool_call><function=read><parameter=path>a.py</parameter></function></tool_call>`."""

import json
from dataclasses import dataclass

from trunkline_inference.syntax.calls import Opening
from trunkline_inference.syntax.words import (
    CALL_CLOSE,
    CALL_OPEN,
    Miss,
    as_text,
    match_any,
    match_name,
    match_words,
)
from trunkline_protos.conversation_pb2 import WrittenCall

FUNCTION_OPEN = b"<function="
FUNCTION_CLOSE = b"</function>"
PARAMETER_OPEN = b"<parameter="
PARAMETER_CLOSE = b"</parameter>"
OPENER = (CALL_OPEN, FUNCTION_OPEN)


class TagCalls:
    description = "Qwen's tags"
    name_terminator = b">"

    def open(self, text: bytearray, position: int) -> Opening | Miss:
        match = match_any(text, position, OPENER, (FUNCTION_OPEN,))
        if isinstance(match, Miss):
            return match
        phrase, name_start = match
        if phrase == 0:
            return Opening(_Reader(name_start), breaks_line=b"\n" in text[position:name_start])
        # Models often leave the wrapper out. Then the opener is the whole first line.
        name_end = match_name(text, name_start, b">")
        if isinstance(name_end, Miss):
            return name_end
        following = bytes(text[name_end + 1 : name_end + 2])
        if following not in (b"\n", b"<"):
            return Miss.NEVER if following else Miss.NOT_YET
        return Opening(_Reader(name_start), bare_name=as_text(text[name_start:name_end]))


@dataclass
class _Reader:
    name_start: int
    # For each parameter, where its `<parameter=` ends; for each closed one, where its value ends.
    starts: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()
    searched: int = 0
    function_end: int | None = None

    def read(self, text: bytearray, ended: bool) -> tuple[WrittenCall, int] | Miss:
        name_end = match_name(text, self.name_start, b">")
        if isinstance(name_end, Miss):
            return name_end
        while self.function_end is None:
            if miss := self._close_value(text) if self.starts else self._follow(text, name_end + 1):
                return miss
        end = match_words(text, self.function_end, (CALL_CLOSE,))
        if end is Miss.NOT_YET and not ended:
            return end
        values = {}
        for start, value_end in zip(self.starts, self.ends, strict=True):
            key, _, value = as_text(text[start:value_end]).partition(">")
            # The template puts one line break on each side. Any other whitespace belongs to the value.
            values[key] = value.removeprefix("\n").removesuffix("\n")
        name = as_text(text[self.name_start : name_end])
        call = WrittenCall(name=name, arguments=json.dumps(values, ensure_ascii=False), untyped=True)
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
        """A closing tag counts only where the next parameter or the end of the function follows."""
        while (tag := text.find(PARAMETER_CLOSE, self.searched)) >= 0:
            miss = self._follow(text, tag + len(PARAMETER_CLOSE))
            if miss is None:
                self.ends += (tag,)
                return None
            if miss is Miss.NOT_YET:
                self.searched = tag
                return miss
            self.searched = tag + 1
        self.searched = max(self.searched, len(text) - len(PARAMETER_CLOSE))
        return Miss.NOT_YET
