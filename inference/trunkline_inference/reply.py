"""A model's reply as it grows, token by token."""

from typing import Self

from trunkline_inference.backend import TokenMask
from trunkline_inference.grammar.guide import Guide
from trunkline_inference.syntax.parser import Phase, ReplyParser
from trunkline_inference.tokenizer import Vocabulary


class Reply:
    def __init__(self, vocabulary: Vocabulary, parser: ReplyParser, guide: Guide) -> None:
        self._vocabulary = vocabulary
        self._guide = guide
        self.parser = parser
        self.num_reasoning_tokens = 0

    def copy(self) -> Self:
        return type(self)(self._vocabulary, self.parser.copy(), self._guide.copy())

    def mask(self) -> TokenMask | None:
        return self._guide.mask()

    def accept(self, token: int) -> bool:
        """Takes the next token, and says whether the turn goes on."""
        if token in self._vocabulary.end_tokens:
            return False
        was_reasoning = self.parser.phase is Phase.REASONING
        self.parser.feed(self._vocabulary.pieces[token])
        self.num_reasoning_tokens += was_reasoning or self.parser.phase is Phase.REASONING
        self._guide.advance(token, self.parser)
        return not self.parser.stopped
