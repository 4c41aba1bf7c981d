"""A model's reply as it grows, token by token."""

from collections.abc import Iterator, Sequence

from trunkline_inference.backend import TokenMask
from trunkline_inference.drafts.suffix import SuffixDrafter
from trunkline_inference.grammar.guide import Guide
from trunkline_inference.syntax.parser import Phase, ReplyParser
from trunkline_inference.tokenizer import Vocabulary

# The grammar fixes their text, but the model may cut it otherwise.
_FORCED_CHANCE = 0.98


class Reply:
    def __init__(
        self, vocabulary: Vocabulary, parser: ReplyParser, guide: Guide, drafter: SuffixDrafter
    ) -> None:
        self._vocabulary = vocabulary
        self._guide = guide
        self.parser = parser
        self.drafter = drafter
        self.num_reasoning_tokens = 0

    def accept(self, token: int) -> bool:
        self.drafter.extend(token, in_call=self.parser.open_call is not None)
        was_reasoning = self.parser.phase is Phase.REASONING
        goes_on = self._read(token, self.parser, self._guide)
        self.num_reasoning_tokens += was_reasoning or self.parser.phase is Phase.REASONING
        return goes_on

    def guesses(self) -> Iterator[tuple[int, float]]:
        forced = self._guide.forced_tokens()
        yield from ((token, _FORCED_CHANCE) for token in forced)
        for token, chance in self.drafter.guesses(self.parser.open_call is not None, after=forced):
            # The pass that accepts all before the end token picks that one anyway.
            if token in self._vocabulary.end_tokens:
                return
            yield token, chance

    def masks(self, draft: Sequence[int]) -> list[TokenMask | None]:
        masks = [self._guide.mask()]
        if draft:
            parser, guide = self.parser.copy(), self._guide.copy()
            for token in draft:
                if not (_allows(masks[-1], token) and self._read(token, parser, guide)):
                    break
                masks.append(guide.mask())
        # What is picked behind a token that cannot be accepted is never used.
        return masks + [None] * (len(draft) + 1 - len(masks))

    def _read(self, token: int, parser: ReplyParser, guide: Guide) -> bool:
        if token in self._vocabulary.end_tokens:
            return False
        parser.feed(self._vocabulary.pieces[token])
        guide.advance(token, parser)
        return not parser.stopped


def _allows(mask: TokenMask | None, token: int) -> bool:
    return mask is None or bool(int(mask[token // 32]) >> token % 32 & 1)
