"""Follows the parser, and holds the model to the grammar of the place where it is writing."""

import copy
import logging
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from trunkline_inference.backend import TokenMask
from trunkline_inference.grammar.compiler import TurnGrammars
from trunkline_inference.syntax.calls import CallSyntax
from trunkline_inference.syntax.parser import ReplyParser
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_inference.syntax.words import as_text, match_name
from trunkline_runtime.errors import InvalidRequest

log = logging.getLogger(__name__)

# A grammar, and where in the output it starts.
_Place = tuple[LLMatcher | None, int]


class Guide:
    """Only the parser decides what is a call, so the grammar cannot turn prose into one.

    A tool's grammar is chosen once the model has written the name, so it cannot change the tool either.
    """

    def __init__(
        self, grammars: TurnGrammars, tokenizer: LLTokenizer, syntax: CallSyntax, tools: ToolLookup
    ) -> None:
        self._grammars = grammars
        self._tokenizer = tokenizer
        self._syntax = syntax
        self._tools = tools
        self._place: _Place = (grammars.opening, 0)
        self._matcher = grammars.opening.deep_copy() if grammars.opening else None
        self._named_call_start: int | None = None

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy() if self._matcher else None
        return twin

    def mask(self) -> TokenMask | None:
        """The tokens that may come next; None for all."""
        if self._matcher is None:
            return None
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        if not self._matcher.is_error():
            return mask
        reason = self._matcher.get_error().partition("\n")[0]
        if self._place[0] in (self._grammars.opening, self._grammars.between_calls):
            raise InvalidRequest(f"The output schema or tool_choice cannot be enforced: {reason}")
        log.warning("The rest of a call is written without its grammar: %r", reason)
        self._matcher = None
        return None

    def forced_tokens(self) -> list[int]:
        """The usual tokens of the text that the grammar leaves no choice about."""
        forced = self._matcher.compute_ff_bytes() if self._matcher else b""
        # Its last token might join with what follows.
        return self._tokenizer.tokenize_bytes(forced)[:-1] if len(forced) > 1 else []

    def advance(self, token: int, parser: ReplyParser) -> None:
        """Takes a token that the parser has just read."""
        place = self._find_place(parser)
        if place == self._place:
            if self._matcher:
                self._matcher.consume_token(token)
            return
        grammar, start = self._place = place
        self._matcher = grammar.deep_copy() if grammar else None
        if self._matcher and start < len(parser.output):
            # The token reached into the new place.
            self._matcher.consume_tokens(self._tokenizer.tokenize_bytes(bytes(parser.output[start:])))

    def _find_place(self, parser: ReplyParser) -> _Place:
        grammars = self._grammars
        outside = (grammars.opening, 0)
        if parser.last_call_end is not None:
            outside = (grammars.between_calls, parser.last_call_end)
        name_start = parser.open_call.name_start if parser.open_call else None
        if name_start is None:
            return outside
        if parser.open_call and parser.open_call.is_irregular:
            return None, name_start
        if name_start == self._named_call_start:
            return self._place
        name_end = match_name(parser.output, name_start, self._syntax.name_terminator)
        if not isinstance(name_end, int):
            return outside if outside[0] else (grammars.any_name, name_start)
        self._named_call_start = name_start
        tool = self._tools.find(as_text(parser.output[name_start:name_end]))
        return grammars.tools[tool.name.name] if tool else grammars.unknown_tool, name_end
