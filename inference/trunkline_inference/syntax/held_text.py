"""Judges text that the parser held back: is it whole calls, the remains of one, or only about calls?"""

import enum
import re
from dataclasses import dataclass
from typing import NamedTuple

from trunkline_inference.syntax.calls import CallReader, Calls
from trunkline_inference.syntax.layout import Trust
from trunkline_inference.syntax.patterns import Miss, as_text
from trunkline_inference.syntax.segment import Segment
from trunkline_inference.syntax.strays import stray_calls
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_protos.conversation_pb2 import WrittenCall

_VISIBLE = re.compile(rb"\S")
_WORD = re.compile(rb"[\w-]+")
# A name may be stuck to a bent marker in capitals.
_LOWERCASE_WORD = re.compile(rb"[a-z][\w-]*")
_FENCED = re.compile(rb"(?s)(`{3,})[^\n]*\n(.*)\1\s*")
# A tool's name stands at most this far from its call's first marker.
_NAME_REACH = 256


class Repair(enum.StrEnum):
    """The kinds of slip that the parser repairs, as `Finish.repairs` names them."""

    CALL_SYNTAX = enum.auto()
    CALL_PLACE = enum.auto()
    STRAY_MARKER = enum.auto()


class Remains(NamedTuple):
    """The end of an answer's text that must not be shown: a broken call, or else stray markers."""

    start: int
    is_call: bool


@dataclass(frozen=True)
class HeldText:
    """Reads held text under one syntax, with one request's tools."""

    calls: Calls
    tools: ToolLookup

    def read_calls(self, text: bytearray, position: int) -> tuple[list[WrittenCall], bool | None]:
        """Returns the calls from `position` on, and whether nothing else follows (None if one is open)."""
        calls: list[WrittenCall] = []
        while visible := _VISIBLE.search(text, position):
            opening = self.calls.open(text, visible.start(), self.tools, ended=True)
            if isinstance(opening, Miss) or opening.trust is Trust.STRAY or opening.trust.needs_whole_answer:
                return calls, False
            reader: CallReader | None = opening.reader
            while reader:
                whole = reader.read(text, ended=True)
                if isinstance(whole, Miss):
                    return calls, None if whole is Miss.NOT_YET else False
                call, position, following = whole
                if opening.trust is Trust.BARE and not following and not reader.shows_marker(text, position):
                    return calls, False
                calls.append(call)
                reader = following
        return calls, True

    def own_calls(self, text: bytearray, position: int, any_name: bool = False) -> list[WrittenCall]:
        """Returns the calls from `position` on, if they are in the model's syntax and nothing follows."""
        calls, is_whole = self.read_calls(text, position)
        return calls if is_whole and (any_name or all(self.tools.find(c.name) for c in calls)) else []

    def any_calls(self, text: bytearray, position: int, is_whole_answer: bool) -> list[WrittenCall]:
        """Like `own_calls`, but also takes the common JSON format."""
        # With no marker to go by, only a whole answer can be the call of an unknown tool.
        own = self.own_calls(text, position, any_name=is_whole_answer)
        return own or stray_calls(text, position, self.calls.patterns, self.tools, is_whole_answer) or []

    def remains(self, segment: Segment, end: int, before_call: bool) -> Remains | None:
        """Judges an answer's held text up to `end`, where a whole call starts or the segment ends."""
        text, trace, attempt = segment.output[:end], segment.trace, segment.attempt
        if attempt is not None and attempt < end:
            return Remains(attempt, is_call=not (before_call and self._is_only_markers(text[attempt:])))
        if trace is not None and trace < end:
            rest, closers = text[trace:].rstrip(), self.calls.patterns.closers
            has_closers = len(closers) > 1 and rest.endswith(closers.text.strip().encode())
            if has_closers and self._is_only_markers(rest) and not self._names_tool(text, segment, trace):
                return Remains(trace, is_call=False)
            if self._is_broken_call(text, segment, trace) or self._is_fenced_call(rest):
                return Remains(trace, is_call=True)
        return None if before_call else self._call_in_open_fence(text, segment)

    def _is_broken_call(self, text: bytearray, segment: Segment, trace: int) -> bool:
        """Whether the text ends as a call does, or inside one. An example has prose after it."""
        patterns, whole = self.calls.patterns, text.rstrip()
        last = patterns.last_marker
        # A call's last marker after another one needs no name to be known.
        is_closed = last and whole.endswith(last)
        if is_closed and whole.removesuffix(last).rstrip().endswith((b"}", b">")):
            return True
        closers = (b"}", b"}]", *(word.encode() for word in patterns.closing_markers))
        ends_as_call = whole.endswith(closers) or self.read_calls(text, trace)[1] is None
        is_first = not text[segment.start : trace].strip()
        return ends_as_call and (is_first or self._names_tool(text, segment, trace))

    def _is_fenced_call(self, text: bytearray) -> bool:
        """Whether the text is one code block with nothing but calls of offered tools."""
        block = _FENCED.fullmatch(text)
        calls = self.any_calls(bytearray(block[2]), 0, is_whole_answer=True) if block else []
        return bool(calls) and all(self.tools.find(call.name) for call in calls)

    def _call_in_open_fence(self, text: bytearray, segment: Segment) -> Remains | None:
        """Finds a call in a code block that never closes. Nested fences make a call seem to be in one."""
        fences = segment.fences.advanced(text, len(text))
        for start in segment.doubtful if fences.open_fence else ():
            calls = self.read_calls(text, start)[0] if start > fences.opened_at else []
            if calls and self.tools.find(calls[0].name):
                return Remains(start, is_call=True)
        return None

    def _is_only_markers(self, text: bytearray) -> bool:
        for marker in self.calls.patterns.markers:
            text = text.replace(marker.encode(), b"")
        return not text.strip()

    def _names_tool(self, text: bytearray, segment: Segment, marker: int) -> bool:
        """Whether an offered tool is named just before the marker, or soon after it."""
        before = (
            text[max(segment.start, marker - _NAME_REACH) : marker].removesuffix(b"\n").rpartition(b"\n")[2]
        )
        near = before + b" " + text[marker : marker + _NAME_REACH]
        words = [*_WORD.findall(near), *_LOWERCASE_WORD.findall(near)]
        return any(self.tools.find(as_text(word)) for word in words)
