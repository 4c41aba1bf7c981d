"""The streaming parser, which splits a model's output into reasoning, text and tool calls.

Its result does not depend on how the output is chunked.

A call is *certain* if it is in the answer, outside a code block, and placed as a call is placed. Constrained
decoding starts only there. Any other opener, also in reasoning, is *doubtful*: output is held from there on,
and counts as calls only if it is nothing but complete calls of offered tools. Any other marker of a call is a
*trace*, and is held likewise. Held text that is the remains of a call fails the attempt, and is never shown.
"""

import codecs
import contextlib
import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from trunkline_inference.syntax import repetition
from trunkline_inference.syntax.calls import CallReader, Calls, Opening
from trunkline_inference.syntax.event_buffer import EventBuffer
from trunkline_inference.syntax.held_text import HeldText, Repair
from trunkline_inference.syntax.layout import Layout, Phase, Switch, Trust
from trunkline_inference.syntax.patterns import Miss, as_text
from trunkline_inference.syntax.phrases import Phrase, is_enclosed
from trunkline_inference.syntax.segment import Segment
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_protos.conversation_pb2 import Event, Finish, WrittenCall

# After a call in its reasoning, a model that says no more than this has only announced that call.
_LONGEST_ANNOUNCEMENT = 300
_VISIBLE = re.compile(rb"\S")
_NOT_A_LINE_BREAK = re.compile(rb"[^\r\n]")
_IN_SEGMENT = (Phase.REASONING, Phase.ANSWER)


@dataclass(frozen=True)
class ReplyRules:
    """The request's settings that affect parsing."""

    single_call: bool = False
    stops: Sequence[str] = ()
    answers_in_json: bool = False


class _HeldReasoning(NamedTuple):
    """Held reasoning that ends with doubtful calls, or whose closing tag may be inside a call's argument."""

    sent: int
    end: int
    doubtful: tuple[int, ...]
    may_hold_marker: bool


class ReplyParser:
    """Parses one turn: `feed` it bytes, `take_events` as they become ready, and then call `end`."""

    def __init__(
        self, layout: Layout, calls: Calls, tools: ToolLookup, starts_in_reasoning: bool, rules: ReplyRules
    ) -> None:
        self._layout = layout
        self._calls = calls
        self._tools = tools
        self._held = HeldText(calls, tools)
        self._rules = rules
        self._starts_in_reasoning = starts_in_reasoning
        self._events = EventBuffer(rules.stops)
        self.output = bytearray()
        self.phase = Phase.START
        self.open_call: CallReader | None = None
        self.last_call_end: int | None = None
        self.repairs: tuple[Repair, ...] = ()
        self._broken_call = False
        self._halted_for: Finish.Reason.ValueType | None = None
        self._segment = Segment(self.output, calls.patterns, 0, rules.answers_in_json)
        self._unclosed: _HeldReasoning | None = None
        self._reasoned_call_end: int | None = None
        # The whitespace that joins the answer's text across a stray marker.
        self._joint = ""

    @property
    def stopped(self) -> bool:
        """Whether further output would be ignored."""
        return (
            self._broken_call
            or self._halted_for is not None
            or self.phase is Phase.OVER
            or bool(self._events.stop_sequence)
            or (self._rules.single_call and self.last_call_end is not None)
        )

    @property
    def stop_sequence(self) -> str:
        return self._events.stop_sequence

    @contextlib.contextmanager
    def lookahead(self) -> Iterator[Self]:
        """Yields a temporary copy of the parser. It shares the output buffer, so copying is cheap."""
        clone, length = copy.copy(self), len(self.output)
        clone.open_call = self.open_call.copy() if self.open_call else None
        clone._events, clone._segment = self._events.copy(), copy.copy(self._segment)
        try:
            yield clone
        finally:
            del self.output[length:]

    def feed(self, piece: bytes) -> None:
        self.output += piece
        self._advance(ended=False)
        if self._rules.stops:
            self._send_settled()

    def halt(self, reason: "Finish.Reason.ValueType") -> None:
        """Cuts the output off here. `end` reports this reason."""
        self._halted_for = reason

    def forget_doubtful_calls(self) -> None:
        """Treats doubtful calls as text, so that tokens about to be forced cannot end up in an argument."""
        self._segment.doubtful = ()

    def is_looping(self) -> bool:
        segment = self._segment
        spans: Sequence[int] = (
            repetition.IN_REASONING if self.phase is Phase.REASONING else repetition.IN_TEXT
        )
        if self.open_call or segment.doubtful or self._unclosed:
            spans = repetition.IN_FILE
        elif self.phase is Phase.ANSWER and repetition.is_looping(self.output, spans):
            is_code = segment.fences.advanced(self.output, segment.searched).open_fence
            spans = repetition.IN_FILE if is_code else spans
        return repetition.is_looping(self.output, spans)

    def pending_name_start(self) -> int | None:
        """Returns where the name would start, if the output ends in what may become a certain call."""
        segment = self._segment
        if self.phase is not Phase.ANSWER or segment.searched == len(self.output):
            return None
        head = self._calls.patterns.head.match(self.output, segment.searched, ended=True)
        if isinstance(head, Miss) or not segment.is_placed_as_call(segment.searched, head.end()):
            return None
        return head.end()

    def pending_call_start(self) -> int | None:
        """Returns where the call marker is, if the output ends in an opener that has got that far."""
        wrapper, start = self._calls.patterns.wrapper.encode(), self._segment.searched
        if not (wrapper and self.output.startswith(wrapper, start) and self._tools.tools):
            return None
        if self.open_call or self.phase is not Phase.ANSWER:
            return None
        return start if self._segment.stands_alone(start, start + len(wrapper), ended=False) else None

    def may_end_call(self) -> bool:
        """Whether the model has written a call's last marker inside a value, and so may mean to stop."""
        last = self._calls.patterns.last_marker
        return self.open_call is not None and last != b"" and self.output.endswith(last)

    def end(self, reason: "Finish.Reason.ValueType") -> "Finish.Reason.ValueType":
        """Flushes held output, and returns the finish reason to report, given why generation stopped."""
        self._settle(cut_off=reason != Finish.REASON_STOP or self._halted_for is not None)
        reason = reason if self._halted_for is None else self._halted_for
        # A loop that fills the context is reported as a loop, so that the client does not compact.
        if reason == Finish.REASON_CONTEXT_FULL and repetition.is_looping(
            self.output, repetition.IN_REASONING
        ):
            reason = Finish.REASON_REPETITION
        if reason != Finish.REASON_REPETITION:
            self._events.release_calls(with_repeats=reason == Finish.REASON_STOP)
        if self.stop_sequence:
            return Finish.REASON_STOP
        return Finish.REASON_BROKEN_CALL if self._broken_call and reason == Finish.REASON_STOP else reason

    def take_events(self) -> list[Event]:
        """Returns the events that became final since the last call, with adjacent deltas merged."""
        self._send_settled()
        return self._events.take()

    def _send_settled(self) -> None:
        segment = self._segment
        if self._unclosed and not self._unclosed.may_hold_marker and not segment.is_blank:
            self._release_reasoning()
        if self.phase in _IN_SEGMENT and not self.open_call and not self._unclosed:
            held = segment.held_from
            self._send(segment.visible_end if held is None else segment.visible_before(held))

    def _settle(self, cut_off: bool) -> None:
        """Resolves all pending output. If it was cut off, a call without its closing tag is dropped."""
        if not cut_off:
            self._advance(ended=True)
        self._broken_call |= self.open_call is not None
        if self.open_call or (self.stopped and self._halted_for is None):
            return
        if self.phase not in _IN_SEGMENT:
            self._begin_unannounced()
        segment = self._segment
        # What is not settled yet may be the start of an opener.
        unsettled = Phrase(as_text(self.output[segment.searched :])) if cut_off else None
        end = segment.visible_end if unsettled and is_enclosed(unsettled.words[0]) else len(self.output)
        if cut_off and segment.attempt is not None:
            end = segment.visible_before(segment.attempt)
        if not cut_off and self._take_unclosed_calls():
            return
        self._release_reasoning()
        if cut_off or not self._resolve_held(end):
            has_content = segment.sent > segment.start or _VISIBLE.search(self.output, segment.sent)
            self._send(end if has_content else segment.sent, final=True)
        if self._reasoned_call_end is not None and self.last_call_end is None:
            self._broken_call |= len(self.output) - self._reasoned_call_end <= _LONGEST_ANNOUNCEMENT

    def _advance(self, ended: bool) -> None:
        progress = True
        while progress and not self.stopped:
            if self.open_call:
                progress = self._read_call(self.open_call, ended)
            elif self.phase in _IN_SEGMENT:
                progress = self._read_segment(ended)
            else:
                progress = self._read_start(ended)

    def _switch_at(self, position: int, ended: bool) -> tuple[Switch, int] | Miss:
        for switch in self._layout.switches_in(self.phase, bool(self._tools.tools)):
            found = switch.pattern.match(self.output, position, ended)
            if found is Miss.NOT_YET:
                return found
            # Held reasoning may end in a call that is still open.
            if isinstance(found, Miss) or (
                switch.is_stray and self._unclosed and self._unclosed.may_hold_marker
            ):
                continue
            if counts := not switch.is_stray or self._segment.is_stray(position, found.end(), ended):
                return counts if isinstance(counts, Miss) else (switch, found.end())
        return Miss.NEVER

    def _read_start(self, ended: bool) -> bool:
        found = self._switch_at(self._segment.start, ended)
        if found is Miss.NEVER:
            self._begin_unannounced()
        elif not isinstance(found, Miss):
            self._begin(found[0].phase, found[1])
        return found is not Miss.NOT_YET

    def _begin_unannounced(self) -> None:
        """Starts the segment that the prompt implies, for output that opens with no tag."""
        is_reasoning = self._starts_in_reasoning and self._segment.start == 0
        self._begin(Phase.REASONING if is_reasoning else Phase.ANSWER, self._segment.start)

    def _read_call(self, reader: CallReader, ended: bool) -> bool:
        segment = self._segment
        whole = reader.read(self.output, ended)
        if isinstance(whole, Miss):
            self._broken_call = whole is Miss.NEVER
            return False
        if segment.unwrapped_end is None:
            self.repairs += (Repair.CALL_SYNTAX,) if reader.is_irregular or not reader.is_wrapped else ()
            self._add_calls([whole.call], whole.end)
        else:
            segment.skip_to(whole.end)
            segment.unwrapped_end = segment.visible_end
            # The closing wrapper shows that it was no example.
            last = self._calls.patterns.closers[1:][-1:].text.strip().encode()
            if last and self.output.endswith(last, 0, whole.end):
                self._resolve_held(whole.end)
        self.open_call = None if self.stopped else whole.following
        return True

    def _add_calls(self, calls: list[WrittenCall], end: int) -> None:
        if self.stop_sequence:
            return
        for call in calls[:1] if self._rules.single_call else calls:
            self._events.add_call(call)
        if self._events.is_looping:
            self.halt(Finish.REASON_REPETITION)
        self.last_call_end, self._joint = end, ""
        self._begin(self._layout.phase_after_call, end)

    def _read_segment(self, ended: bool) -> bool:
        """Advances to the next tag. Returns False when more output is needed."""
        segment = self._segment
        has_tools, is_answer = bool(self._tools.tools), self.phase is Phase.ANSWER
        tag = self._layout.tags(self.phase, has_tools).candidate(self.output, segment.searched)
        segment.skip_to(tag)
        if tag == len(self.output):
            return False
        switch = self._switch_at(tag, ended)
        if not isinstance(switch, Miss):
            self._switch(tag, *switch)
            return True
        opening = self._calls.open(self.output, tag, self._tools, ended) if has_tools else Miss.NEVER
        if Miss.NOT_YET in (switch, opening):
            return False
        if isinstance(opening, Opening) and opening.trust.needs_whole_answer:
            if not self._is_whole_answer(tag):
                opening = Miss.NEVER
            elif opening.trust is Trust.DECLARATION:
                self._broken_call = True
                return False
        if isinstance(opening, Opening) and is_answer and segment.is_certain(opening, tag):
            self._open_call(opening, tag)
            return True
        if has_tools and is_answer and segment.note_trace(tag, opening, ended):
            return False
        if isinstance(opening, Opening):
            segment.note_doubtful(tag)
        # Skip the rest of the opener, so that it cannot match as another one.
        segment.skip_to(max(tag + 1, opening.reader.start) if isinstance(opening, Opening) else tag + 1)
        return True

    def _switch(self, tag: int, switch: Switch, end: int) -> None:
        if switch.is_stray:
            self.repairs += (Repair.STRAY_MARKER,)
        self._end_segment(tag)
        if switch.is_stray and self.phase is Phase.ANSWER and not self._segment.is_blank:
            self._joint = as_text(self.output[self._segment.visible_end : tag]) or "\n"
        self._begin(switch.phase, end)

    def _open_call(self, opening: Opening, tag: int) -> None:
        segment = self._segment
        self._release_reasoning()
        if opening.trust is Trust.UNWRAPPED and not segment.is_blank:
            self._send_settled()
            segment.note_unwrapped(tag)
        else:
            if not self._resolve_held(tag, before_call=True):
                self._send(segment.visible_end, final=True)
            self._segment.unwrapped_end = None
        self.open_call = None if self.stopped else opening.reader

    def _end_segment(self, tag: int) -> None:
        segment = self._segment
        self._release_reasoning()
        if self.phase is not Phase.REASONING:
            if not self._resolve_held(tag):
                self._send(segment.visible_end, final=True)
            return
        text = self.output[:tag] if segment.doubtful else self.output
        endings = {start: self._held.read_calls(text, start)[1] for start in segment.doubtful}
        last_line = b"\n" + self._calls.patterns.last_marker
        is_bent = bool(self._tools.tools) and self.output.endswith(
            last_line, segment.start, segment.visible_end
        )
        if is_bent or any(
            self._held.own_calls(text, start) for start, is_whole in endings.items() if is_whole
        ):
            self._reasoned_call_end = tag
        if last := tuple(start for start, is_whole in endings.items() if is_whole is not False):
            self._send(segment.visible_before(last[0]))
            self._unclosed = _HeldReasoning(segment.sent, segment.visible_end, last, None in endings.values())
        else:
            self._send(segment.visible_end, final=True)

    def _resolve_held(self, end: int, before_call: bool = False) -> bool:
        """Emits the held text up to `end` as calls, or drops it as a call's remains. False if it is text."""
        segment, is_answer = self._segment, self.phase is Phase.ANSWER
        if segment.held_from is None:
            return False
        text = self.output[:end]
        found = ((s, self._held.any_calls(text, s, self._is_whole_answer(s))) for s in segment.doubtful)
        start, calls = next(((start, calls) for start, calls in found if calls), (end, []))
        remains = self._held.remains(segment, start, before_call or bool(calls)) if is_answer else None
        if not (remains or calls):
            return False
        self._send(segment.visible_before(remains.start if remains else start), final=True)
        if remains and remains.is_call:
            self._broken_call = True
            return True
        self.repairs += (Repair.STRAY_MARKER,) if remains else ()
        if calls:
            self.repairs += (Repair.CALL_SYNTAX if is_answer else Repair.CALL_PLACE,)
            self._add_calls(calls, end)
        return True

    def _is_whole_answer(self, start: int) -> bool:
        is_first = self._segment.visible_before(start) == self._segment.start
        return is_first and self.phase is Phase.ANSWER and not self._rules.answers_in_json

    def _take_unclosed_calls(self) -> bool:
        """Emits the tool calls that began inside held reasoning, if any. Returns whether it did."""
        if (unclosed := self._unclosed) is None:
            return False
        # A model that says nothing after its reasoning meant the calls with which that ends.
        is_silent = not _VISIBLE.search(self.output, self._segment.start)
        for start in unclosed.doubtful:
            calls = self._held.own_calls(self.output, start)
            if is_silent and not calls:
                calls = self._held.own_calls(self.output[: unclosed.end], start)
            if calls:
                self._unclosed = None
                self.repairs += (Repair.CALL_PLACE,)
                self._events.add_reasoning(as_text(self.output[unclosed.sent : start].rstrip()))
                self._add_calls(calls, len(self.output))
                return True
        return False

    def _release_reasoning(self) -> None:
        """Emits held reasoning, now that its closing tag is known to have ended it."""
        if unclosed := self._unclosed:
            self._unclosed = None
            held = self.output[unclosed.sent : unclosed.end]
            is_first = not self.output[unclosed.sent - 1 : unclosed.sent].strip()
            self._events.add_reasoning(as_text(held.lstrip(b"\r\n") if is_first else held))

    def _begin(self, phase: Phase, position: int) -> None:
        self.phase = phase
        self._segment = Segment(self.output, self._calls.patterns, position, self._rules.answers_in_json)

    def _send(self, end: int, final: bool = False) -> None:
        """Emits the segment up to `end`. Line breaks after a tag belong to the syntax, and are dropped."""
        segment = self._segment
        if end <= segment.sent and not final:
            return
        follows_tag = segment.start > 0 or self.phase is Phase.REASONING
        if segment.sent == segment.start and follows_tag and end > segment.sent:
            content = _NOT_A_LINE_BREAK.search(self.output, segment.sent, end)
            segment.sent = content.start() if content else end
        text, length = codecs.utf_8_decode(self.output[segment.sent : end], "replace", final)
        segment.sent += length
        if self.phase is Phase.REASONING:
            self._events.add_reasoning(text)
            return
        if text:
            text, self._joint = self._joint + text, ""
        self._events.add_text(text, final)
