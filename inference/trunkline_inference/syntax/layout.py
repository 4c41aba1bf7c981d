"""Holds a model's output syntax as patterns, which the parser and the grammar share."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from trunkline_inference.syntax.description import JSON, Enclosure, Envelope, Members
from trunkline_inference.syntax.literals import Literals
from trunkline_inference.syntax.patterns import GAP, OUTPUT_START, Pattern, any_of, exactly, run_without
from trunkline_inference.syntax.phrases import Phrase, is_enclosed, is_marker

# Shorter words, such as `</`, are common in ordinary text.
_SHORTEST_MARKER = 4
_FENCE = exactly("```") + run_without(" `<{[", 16, greed="+").optional() + GAP


class Phase(enum.Enum):
    """The part of the output that the parser is in."""

    START = enum.auto()  # a marker may still say what follows
    REASONING = enum.auto()
    REASONED = enum.auto()  # after reasoning or a call, where the answer's opening marker may still come
    ANSWER = enum.auto()
    OVER = enum.auto()


@dataclass(frozen=True)
class Switch:
    """A marker that ends one phase and starts another."""

    pattern: Pattern
    phase: Phase
    # The template would not write the marker here, so it counts only where it stands alone.
    is_stray: bool = False


class Trust(enum.Enum):
    """How strongly an opener signals a tool call. A doubtful one counts only if nothing but calls follows."""

    # The opener has its marker, as the template writes it. The call may name any tool.
    MARKED = enum.auto()
    # The model left out the first marker, and wrote the second.
    UNWRAPPED = enum.auto()
    # The syntax has no marker, so the opener is doubtful after text.
    UNMARKED = enum.auto()
    # The opener is a Harmony header. It is doubtful after text, and may name any tool.
    HEADER = enum.auto()
    # The model left out the only opening marker. The call is doubtful, and needs a marker further on.
    BARE = enum.auto()
    DOUBTFUL = enum.auto()
    # The call is another syntax's JSON inside this syntax's wrapper. It is doubtful.
    STRAY = enum.auto()
    # The call is such JSON without the wrapper, and counts only if it is the whole answer.
    ALONE = enum.auto()
    # The model copies a tool's entry from the prompt's list, and means that as a call. At the start of
    # the answer it fails the attempt at once, since the copy would run to hundreds of tokens.
    DECLARATION = enum.auto()

    @property
    def needs_whole_answer(self) -> bool:
        return self in (Trust.ALONE, Trust.DECLARATION)


CALL_START = Pattern().named("call")


@dataclass(frozen=True)
class Opener:
    """A pattern that starts a tool call.

    Its group `call` marks where the reader starts. If it has a group `name`, that must name an offered tool.
    """

    pattern: Pattern
    trust: Trust


@dataclass(frozen=True)
class CallPatterns:
    """The patterns for each part of a tool call."""

    openers: Sequence[Opener]
    # These match up to the name: in the first call, and in a later call of the same section.
    head: Pattern
    next_head: Pattern
    # These match the optional whitespace before a name, and the name.
    before_name: Pattern
    bare_name: Pattern
    # The text that ends a name, and its possible first characters if no name can contain them.
    name_stop: Pattern
    stop_characters: str
    after_name: Pattern
    # This matches from the end of the name to the first text that depends on the tool's schema.
    follower: Pattern
    call_close: Phrase
    section_close: Phrase
    # This matches from a call's end to the start of the section's next call. It is empty without sections.
    to_next_call: Pattern
    envelope: Envelope | None = None
    # These match from the first call's start to its envelope, and from there to the name.
    before_envelope: Pattern = field(default_factory=Pattern)
    envelope_head: Pattern = field(default_factory=Pattern)
    members: Members | None = None
    is_encoded_twice: bool = False
    # This matches from the name to the end, in a call that has a special form for no arguments.
    without_arguments: Pattern | None = None
    # Arguments that are not a JSON object are plain text, which ends at this pattern.
    bare_text_end: Pattern | None = None
    # The template's own opener holds a line break.
    breaks_line: bool = False
    # The marker with which the calls of a turn start, if there is one.
    wrapper: str = ""
    # The fixed text before the name and after it.
    outline: Phrase = field(default_factory=Phrase)
    call_open: Phrase = field(default_factory=Phrase)

    @cached_property
    def closers(self) -> Phrase:
        return self.call_close + self.section_close

    @cached_property
    def continuation(self) -> Pattern:
        """Like `to_next_call`, but from the end of the arguments. Its group `next` marks the call's end."""
        return self.to_next_call and self.call_close.spaced + Pattern().named("next") + self.to_next_call

    @cached_property
    def name(self) -> Pattern:
        return self.before_name + self.bare_name.named("name")

    @property
    def escapes_strings(self) -> bool:
        return self.members is None or self.members.text is None

    @cached_property
    def literals(self) -> Literals:
        return Literals(self.members.notation if self.members else JSON)

    @cached_property
    def any_opener(self) -> Pattern:
        return any_of([opener.pattern for opener in self.openers])

    @cached_property
    def fenced_opener(self) -> Pattern:
        return _FENCE + self.any_opener.ahead()

    @cached_property
    def last_marker(self) -> bytes:
        """The closing wrapper. It is empty if calls end with no marker."""
        return "".join(_markers(self.closers[-1:])).encode()

    @cached_property
    def closing_markers(self) -> list[str]:
        values = (self.members.value, self.members.text) if self.members else ()
        return _markers(self.closers, *(value.close for value in values if value))

    @cached_property
    def markers(self) -> list[str]:
        """Every tag that only calls have, with the longest first."""
        members = self.members
        leads = (members.key_open, members.value.open) if members else ()
        words = {*self.closing_markers, *_markers(self.outline, *leads)}
        return sorted(words, key=lambda word: (-len(word), word))

    @cached_property
    def any_marker(self) -> Pattern:
        return any_of(list(map(exactly, self.markers)))


def _markers(*phrases: Phrase) -> list[str]:
    words = (word for phrase in phrases for word in phrase.words if not word.startswith("`"))
    return [
        word for word in words if is_enclosed(word) or (is_marker(word) and len(word) >= _SHORTEST_MARKER)
    ]


@dataclass(frozen=True)
class Layout:
    """The patterns for a model's whole output: reasoning, answer and tool calls."""

    description: Sequence[str]
    calls: CallPatterns
    switches: Mapping[Phase, Sequence[Switch]]
    phase_after_call: Phase
    # The reasoning tags. `close` is also the text that is forced to end reasoning early.
    reasoning: Enclosure
    reasoning_start: Pattern
    reasoning_end: Pattern
    # Whether the template itself knows of reasoning.
    reasons: bool
    # These match the optional text before a call, and around an answer.
    before_call: Pattern
    before_answer: Pattern
    after_answer: Pattern
    turn_ends: Sequence[str]
    # A marker that a model's files may list as an end token, though the turn goes on after it.
    inner_ends: Sequence[str] = ()

    def tags(self, phase: Phase, with_calls: bool) -> Pattern:
        """Returns a pattern for every tag that may interrupt reasoning or an answer."""
        return self._tags[phase, with_calls]

    def switches_in(self, phase: Phase, with_calls: bool) -> Sequence[Switch]:
        """Returns the template's own switches, and then those for markers that are out of place."""
        return self._switches[phase, with_calls]

    @cached_property
    def _switches(self) -> dict[tuple[Phase, bool], list[Switch]]:
        return {
            (phase, with_calls): [*switches, *self._strays(phase, with_calls)]
            for phase, switches in self.switches.items()
            for with_calls in (False, True)
        }

    def _strays(self, phase: Phase, with_calls: bool) -> Iterator[Switch]:
        opening, close, last = self.reasoning.open, self.reasoning.close, self.calls.closers[-1:]
        # Of an opener such as `<|channel>thought`, a model may write only one part.
        has_parts = len(opening) > 1 and is_enclosed(opening.words[0]) and bool(opening.trailing_space)
        if phase is Phase.START and has_parts:
            after = exactly(opening.trailing_space) | close.pattern.ahead()
            yield Switch(OUTPUT_START + opening[1:].pattern + after, Phase.REASONING)
        if phase is Phase.ANSWER:
            yield Switch(opening.pattern, Phase.REASONING, is_stray=True)
            if has_parts:
                yield Switch(opening[:1].pattern, Phase.ANSWER, is_stray=True)
            yield Switch(close.pattern, self.phase_after_call, is_stray=True)
            if with_calls and self.calls.last_marker:
                yield Switch(last.pattern, self.phase_after_call, is_stray=True)

    @cached_property
    def _tags(self) -> dict[tuple[Phase, bool], Pattern]:
        calls = self.calls
        of_calls = {
            Phase.REASONING: [calls.any_opener],
            Phase.ANSWER: [calls.any_opener, calls.any_marker, calls.fenced_opener],
        }
        return {
            (phase, with_calls): any_of(
                [switch.pattern for switch in self.switches_in(phase, with_calls)] + tags * with_calls
            )
            for phase, tags in of_calls.items()
            for with_calls in (False, True)
        }
