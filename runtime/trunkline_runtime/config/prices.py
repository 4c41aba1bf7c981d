"""`[prices.MODEL]`: what a model's tokens cost, for usage and budgets."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated

import msgspec

_Dollars = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class Price(msgspec.Struct, frozen=True):
    """Dollars for a million tokens. Input that is read from a cache or written to one defaults to `input`."""

    input: _Dollars
    output: _Dollars
    cached: _Dollars | None = None
    cache_write: _Dollars | None = None

    def cost(self, input_tokens: int, cached_tokens: int, written_tokens: int, output_tokens: int) -> float:
        """The input includes the tokens that were cached or written."""
        return (
            max(input_tokens - cached_tokens - written_tokens, 0) * self.input
            + cached_tokens * (self.input if self.cached is None else self.cached)
            + written_tokens * (self.input if self.cache_write is None else self.cache_write)
            + output_tokens * self.output
        ) / 1e6


def price_of(model: str, prices: Mapping[str, Price]) -> Price | None:
    """The price under the model's own name, or else under the first pattern that matches it."""
    matching = (price for pattern, price in prices.items() if fnmatchcase(model, pattern))
    return prices.get(model) or next(matching, None)
