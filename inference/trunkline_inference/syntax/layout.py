"""A reply's syntax as patterns: all that the parser and the grammar know of it."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from trunkline_inference.syntax.description import JSON, Enclosure, Envelope, Members
from trunkline_inference.syntax.literals import Literals
from trunkline_inference.syntax.patterns import Pattern, any_of
from trunkline_inference.syntax.phrases import Phrase


class Phase(enum.Enum):
    START = enum.auto()  # a marker may still say what follows
    REASONING = enum.auto()
    REASONED = enum.auto()  # the answer's own marker may still come
    ANSWER = enum.auto()
    OVER = enum.auto()


@dataclass(frozen=True)
class Switch:
    """A marker that ends one phase and starts another."""

    pattern: Pattern
    phase: Phase


class Trust(enum.Enum):
    """How much an opener says. A doubtful one is a call only if nothing but calls follows it."""

    # As the template writes it, with a marker. It names any tool.
    MARKED = enum.auto()
    # The model left out the first marker, and wrote the second.
    UNWRAPPED = enum.auto()
    # The syntax has no marker, so it is doubtful after text.
    UNMARKED = enum.auto()
    # A message's header, which is doubtful after text, and names any tool.
    HEADER = enum.auto()
    # The model left out the only opening marker. It is doubtful, and needs a marker further on.
    BARE = enum.auto()
    DOUBTFUL = enum.auto()
    # Another syntax's JSON, inside this one's wrapper. It is doubtful.
    STRAY = enum.auto()
    # The same without that wrapper, which counts only as the whole answer.
    ALONE = enum.auto()


CALL_START = Pattern().named("call")


@dataclass(frozen=True)
class Opener:
    """Its group `call` marks where the reader starts. With a group `name`, that must be an offered tool's."""

    pattern: Pattern
    trust: Trust


@dataclass(frozen=True)
class CallPatterns:
    openers: Sequence[Opener]
    # From the start of the first call to its name; the same for a later call of a section, if there are any.
    head: Pattern
    next_head: Pattern
    # The gap before a name, where there may be one, and the name.
    before_name: Pattern
    bare_name: Pattern
    # What shows that the name is over, and the characters with which that can start, if no name has them.
    name_stop: Pattern
    stop_characters: str
    after_name: Pattern
    # From the end of the name to the first thing that the tool's schema has a say in.
    follower: Pattern
    call_close: Phrase
    section_close: Phrase
    # From a call's end to where the reader of a section's next call starts. Empty if there are no sections.
    to_next_call: Pattern
    envelope: Envelope | None = None
    # From the start of the first call to its envelope, and from there to the name.
    before_envelope: Pattern = field(default_factory=Pattern)
    envelope_head: Pattern = field(default_factory=Pattern)
    members: Members | None = None
    is_encoded_twice: bool = False
    # Another way from the end of the name to the end of a call that has no arguments.
    without_arguments: Pattern | None = None
    # Arguments that are no JSON object are text, up to this.
    bare_text_end: Pattern | None = None
    # The template's own opener holds a line break.
    breaks_line: bool = False
    # The marker with which the calls of a turn start, if there is one.
    wrapper: str = ""

    @cached_property
    def closers(self) -> Phrase:
        return self.call_close + self.section_close

    @cached_property
    def continuation(self) -> Pattern:
        """As `to_next_call`, from the end of the arguments. Its group `next` is at the call's end."""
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


@dataclass(frozen=True)
class Layout:
    description: Sequence[str]
    calls: CallPatterns
    switches: Mapping[Phase, Sequence[Switch]]
    phase_after_call: Phase
    # Its `close` is also what ends reasoning by force.
    reasoning: Enclosure
    reasoning_start: Pattern
    reasoning_end: Pattern
    # Whether the template itself knows of reasoning.
    reasons: bool
    # What may stand before a call, and what stands around an answer.
    before_call: Pattern
    before_answer: Pattern
    after_answer: Pattern
    turn_ends: Sequence[str]
    # A marker that a model's files may list as an end token, though the turn goes on after it.
    inner_ends: Sequence[str] = ()

    def tags(self, phase: Phase, with_calls: bool) -> Pattern:
        """All that may interrupt reasoning or an answer."""
        return self._tags[phase, with_calls]

    @cached_property
    def _tags(self) -> dict[tuple[Phase, bool], Pattern]:
        return {
            (phase, with_calls): any_of(
                [switch.pattern for switch in self.switches[phase]] + [self.calls.any_opener] * with_calls
            )
            for phase in (Phase.REASONING, Phase.ANSWER)
            for with_calls in (False, True)
        }
