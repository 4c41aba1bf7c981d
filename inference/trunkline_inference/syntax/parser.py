"""Splits a model's output into reasoning, text and calls, with the same result however it is cut.

A call is *certain* where a call can stand: in the answer, outside a code block, at the start of a line.
The grammar engages there, and nowhere else. Any other opener, in reasoning too, is *doubtful*: output is
held from there on, and counts as calls only if it is nothing but whole calls of offered tools.
"""

import codecs
import copy
import enum
import re
from typing import Self

from trunkline_inference.syntax.calls import CallReader, CallSyntax, Opening
from trunkline_inference.syntax.fences import Fences
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_inference.syntax.words import CALL_OPEN, THINK_CLOSE, THINK_OPEN, Miss, match_words
from trunkline_protos.conversation_pb2 import Event, Finish, WrittenCall

# Each doubtful opener costs one more reading of what follows it, so only the latest are kept.
_MAX_DOUBTFUL = 32
_CODE_INDENT = 4  # in Markdown
_VISIBLE = re.compile(rb"\S")
_NOT_A_LINE_BREAK = re.compile(rb"[^\r\n]")


class Phase(enum.Enum):
    START = enum.auto()  # `<think>` may still come
    REASONING = enum.auto()
    ANSWER = enum.auto()


class ReplyParser:
    def __init__(
        self, syntax: CallSyntax, tools: ToolLookup, starts_in_reasoning: bool, single_call: bool = False
    ) -> None:
        self._syntax = syntax
        self._tools = tools
        self._single_call = single_call
        self._starts_in_reasoning = starts_in_reasoning
        self.output = bytearray()
        self.phase = Phase.START
        self.open_call: CallReader | None = None
        self.last_call_end: int | None = None
        self._broken_call = False
        # A stretch is the reasoning or text since the last tag or call.
        self._stretch_start = 0
        self._sent = 0
        self._searched = 0
        self._visible_end = 0
        self._fences = Fences(0)
        self._doubtful: tuple[int, ...] = ()
        self._events: list[Event] = []

    @property
    def stopped(self) -> bool:
        """Whether further output would be ignored."""
        return self._broken_call or (self._single_call and self.last_call_end is not None)

    def copy(self) -> Self:
        """An independent parser in the same state, to look ahead with."""
        twin = copy.copy(self)
        twin.output = self.output.copy()
        twin.open_call = copy.copy(self.open_call)
        twin._events = []
        return twin

    def feed(self, piece: bytes) -> None:
        self.output += piece
        self._advance(ended=False)

    def end(self, reason: "Finish.Reason.ValueType") -> "Finish.Reason.ValueType":
        """Settles what was held, and gives the reason to report for an output that ended for this one."""
        self._settle(cut_off=reason != Finish.REASON_STOP)
        return Finish.REASON_BROKEN_CALL if self._broken_call and reason == Finish.REASON_STOP else reason

    def _settle(self, cut_off: bool) -> None:
        """Output that was cut off yields no call that lacks its closing tag."""
        if not cut_off:
            self._advance(ended=True)
        self._broken_call = self.open_call is not None
        if self.stopped:
            return
        if self.phase is Phase.START:
            self._begin(Phase.REASONING if self._starts_in_reasoning else Phase.ANSWER, 0)
        # What is not settled yet may be the start of an opener.
        is_opening = cut_off and self.output.startswith(CALL_OPEN, self._searched)
        end = self._visible_end if is_opening else len(self.output)
        if cut_off or not self._take_doubtful_calls(end):
            has_content = self._sent > self._stretch_start or _VISIBLE.search(self.output, self._sent)
            self._send(end if has_content else self._sent, final=True)

    def take_events(self) -> list[Event]:
        """What has been settled since the last take, neighbouring deltas merged."""
        if self.phase is not Phase.START and not self.open_call:
            self._send(self._visible_before(self._doubtful[0]) if self._doubtful else self._visible_end)
        events, self._events = self._events, []
        return events

    def _advance(self, ended: bool) -> None:
        progress = True
        while progress and not self.stopped:
            if self.open_call:
                progress = self._read_call(self.open_call, ended)
            elif self.phase is Phase.START:
                progress = self._read_start(ended)
            else:
                progress = self._read_stretch(ended)

    def _read_start(self, ended: bool) -> bool:
        end = match_words(self.output, 0, (THINK_OPEN,))
        if isinstance(end, int):
            self._begin(Phase.REASONING, end)
        elif end is Miss.NEVER or ended:
            self._begin(Phase.REASONING if self._starts_in_reasoning else Phase.ANSWER, 0)
        return self.phase is not Phase.START

    def _read_call(self, reader: CallReader, ended: bool) -> bool:
        result = reader.read(self.output, ended)
        if isinstance(result, Miss):
            self._broken_call = result is Miss.NEVER
            return False
        call, end = result
        self.open_call = None
        self._add_calls([call], end)
        return True

    def _add_calls(self, calls: list[WrittenCall], end: int) -> None:
        self._events += [Event(call=call) for call in (calls[:1] if self._single_call else calls)]
        self.last_call_end = end
        self._begin(Phase.ANSWER, end)

    def _read_stretch(self, ended: bool) -> bool:
        """Moves on to the next tag. False when more output is needed."""
        tag = self.output.find(b"<", self._searched)
        self._pass(len(self.output) if tag < 0 else tag)
        if tag < 0:
            return False
        closed = match_words(self.output, tag, (THINK_CLOSE,)) if self.phase is Phase.REASONING else None
        if isinstance(closed, int):
            self._send(self._visible_end, final=True)
            self._begin(Phase.ANSWER, closed)
            return True
        opening = self._syntax.open(self.output, tag, self._tools) if self._tools.tools else Miss.NEVER
        if Miss.NOT_YET in (closed, opening) and not ended:
            return False
        if isinstance(opening, Opening) and self._can_stand(opening, tag):
            if not self._take_doubtful_calls(tag):
                self._send(self._visible_end, final=True)
            self.open_call = None if self.stopped else opening.reader
            return True
        if isinstance(opening, Opening):
            self._doubtful = (*self._doubtful[1 - _MAX_DOUBTFUL :], tag)
        self._pass(tag + 1)
        return True

    def _can_stand(self, opening: Opening, position: int) -> bool:
        self._fences = self._fences.advanced(self.output, position)
        # Inside a doubtful call, a tag without its wrapper is that call's own.
        if (
            self.phase is not Phase.ANSWER
            or self._fences.open_fence
            or (self._doubtful and not opening.has_wrapper)
        ):
            return False
        if self._visible_end == self._stretch_start:
            return True
        _, line_break, indent = self.output[self._visible_end : position].rpartition(b"\n")
        return len(indent.expandtabs()) < _CODE_INDENT if line_break else opening.breaks_line

    def _take_doubtful_calls(self, end: int) -> bool:
        text = self.output[:end] if self._doubtful else self.output
        for start in self._doubtful:
            if calls := self._only_calls(text, start):
                self._send(self._visible_before(start), final=True)
                self._add_calls(calls, end)
                return True
        return False

    def _only_calls(self, text: bytearray, position: int) -> list[WrittenCall] | None:
        calls = []
        while visible := _VISIBLE.search(text, position):
            opening = self._syntax.open(text, visible.start(), self._tools)
            result = opening if isinstance(opening, Miss) else opening.reader.read(text, ended=True)
            if isinstance(result, Miss) or not self._tools.find(result[0].name):
                return None
            call, position = result
            calls.append(call)
        return calls

    def _begin(self, phase: Phase, position: int) -> None:
        self.phase = phase
        self._stretch_start = self._sent = self._searched = self._visible_end = position
        self._fences = Fences(position)
        self._doubtful = ()

    def _pass(self, position: int) -> None:
        """Settles that no tag starts before that position."""
        if visible := len(self.output[self._searched : position].rstrip()):
            self._visible_end = self._searched + visible
        self._searched = position

    def _visible_before(self, position: int) -> int:
        return self._sent + len(self.output[self._sent : position].rstrip())

    def _send(self, end: int, final: bool = False) -> None:
        """Whitespace is sent only with what follows it, since that around a tag belongs to the syntax."""
        if end <= self._sent:
            return
        follows_tag = self._stretch_start > 0 or self.phase is Phase.REASONING
        if self._sent == self._stretch_start and follows_tag:
            content = _NOT_A_LINE_BREAK.search(self.output, self._sent, end)
            self._sent = content.start() if content else end
        text, length = codecs.utf_8_decode(self.output[self._sent : end], "replace", final)
        self._sent += length
        if text:
            self._events.append(Event(reasoning=text) if self.phase is Phase.REASONING else Event(text=text))
