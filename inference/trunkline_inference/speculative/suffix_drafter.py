"""Suffix-match drafting: proposes the tokens that followed earlier occurrences of the output's ending.

Every such occurrence votes for its next token. A vote weighs more for a longer match, for more agreement
before the point where the match breaks, and for a source that the model tends to copy from. The constants are
fitted by maximum likelihood to recorded agent runs, so the votes also give each token's acceptance
probability.
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]


class DraftSource(enum.IntEnum):
    """Where a token of the searched text came from. This sets the weight of its vote."""

    PROMPT = 0
    REWRITTEN = 1  # the prompt's text, as it would stand inside a call
    OTHER_PROSE = 2  # the model's output in other conversations
    OTHER_CALL = 3
    OWN_PROSE = 4  # and in this one
    OWN_CALL = 5


@dataclass(frozen=True)
class Passage:
    """A run of tokens to search, with one source for all of them or one for each."""

    tokens: Tokens
    sources: DraftSource | NDArray[np.uint8]


_WINDOW = 32  # how many tokens are compared at each occurrence
_VOTERS_PER_LENGTH = 16  # of the occurrences that match equally far, this many of the latest vote
_MAX_MATCH = 128
_MAX_DEPTH = 256  # of a draft
_MATCH_WEIGHTS = [float(min(match, _MAX_MATCH) ** 2) for match in range(_WINDOW + _MAX_DEPTH)]
# The log of each source's weight: while the model writes prose, and while it writes a call.
_SOURCE_WEIGHTS = np.exp([(0.0, -0.9, 0.5, -1.2, 1.4, -2.1), (0.6, 1.5, -2.0, 1.0, 1.1, 2.7)])
_AGREEMENT_WEIGHTS = np.exp(0.64 * np.sqrt(np.arange(_WINDOW + 1)))
_BACK = np.arange(_WINDOW)
_AGREEMENT_WINDOW = 16
_SEPARATOR = -1
_SPARE_CAPACITY = 4096

# An occurrence: the index of its next token, its match length, and the rest of its weight.
_Voter = tuple[int, int, float]


def _copy_probability(total_votes: float, num_voters: int, depth: int) -> float:
    """The probability that the next token is any of those voted for, `depth` tokens into a draft."""
    odds = 0.2 * total_votes**0.42 * num_voters**0.11 * (depth + 1) ** 0.29
    return float(odds / (1 + odds))


class SuffixDrafter:
    """Proposes draft tokens for one sequence. The last passage is that sequence, which `extend` lengthens.

    The passages `for_calls` are fetched when the first tool call opens, so the first token does not wait for
    them.
    """

    def __init__(
        self, passages: Sequence[Passage], for_calls: Callable[[], Sequence[Passage]] | None = None
    ) -> None:
        self._for_calls = for_calls
        self._fill(passages)
        self._output_start = self._length

    def _fill(self, passages: Sequence[Passage]) -> None:
        self._tokens = np.full(_WINDOW, _SEPARATOR, np.int32)
        self._sources = np.zeros(_WINDOW, np.uint8)
        self._length = _WINDOW
        self._grow(sum(len(passage.tokens) + 1 for passage in passages))
        for passage in passages:
            self._append([_SEPARATOR], DraftSource.PROMPT)
            self._append(passage.tokens, passage.sources)

    def _add_earlier(self, passages: Sequence[Passage]) -> None:
        known = slice(_WINDOW, self._length)
        num_output = self._length - self._output_start
        self._fill([*passages, Passage(self._tokens[known], self._sources[known])])
        self._output_start = self._length - num_output

    @property
    def output_sources(self) -> NDArray[np.uint8]:
        return self._sources[self._output_start : self._length]

    def extend(self, token: int, in_call: bool) -> None:
        self._grow(1)
        self._token_at[self._length] = token
        self._source_at[self._length] = DraftSource.OWN_CALL if in_call else DraftSource.OWN_PROSE
        self._length += 1

    def propose_drafts(self, in_call: bool, after: Sequence[int] = ()) -> Iterator[tuple[int, float]]:
        """Yields draft tokens with their acceptance probabilities, as if `after` had just been generated."""
        if in_call and self._for_calls:
            self._add_earlier(self._for_calls())
            self._for_calls = None
        end = self._length
        if after:
            self._append(after, DraftSource.OWN_CALL)
        end, self._length = self._length, end
        if not (voters := self._voters(end, in_call)):
            return
        for depth in range(_MAX_DEPTH):
            votes: dict[int, float] = {}
            token_at = self._token_at
            for position, match, weight in voters:
                token = token_at[position + depth]
                votes[token] = votes.get(token, 0) + weight * _MATCH_WEIGHTS[match + depth]
            best = max(votes, key=votes.__getitem__)
            if best == _SEPARATOR:
                return
            total = sum(votes.values())
            yield best, votes[best] / total * _copy_probability(total, len(voters), depth)
            if len(votes) > 1:
                voters = [voter for voter in voters if token_at[voter[0] + depth] == best]
            # The draft joins the text, so that a match may run on into it, as a repeating pattern does.
            self._grow(end + depth + 1 - self._length)
            self._token_at[end + depth] = best

    def _voters(self, end: int, in_call: bool) -> list[_Voter]:
        """Finds earlier occurrences of the text that ends at `end`, and weighs each."""
        tokens = self._tokens
        ending = tokens[end - 1 : end - 1 - _WINDOW : -1]
        positions = (tokens[: end - 1] == ending[0]).nonzero()[0]
        if not len(positions):
            return []
        chosen = []
        for back in range(1, _WINDOW):
            if len(positions) <= _VOTERS_PER_LENGTH:
                break
            still_matches = tokens[positions - back] == ending[back]
            chosen.append(positions[~still_matches][-_VOTERS_PER_LENGTH:])
            positions = positions[still_matches]
        positions = np.concatenate([*chosen, positions[-2 * _VOTERS_PER_LENGTH :]])
        same = tokens[positions[:, None] - _BACK] == ending
        matches = np.logical_and.accumulate(same, axis=1).sum(axis=1)
        agreement = np.maximum(same[:, :_AGREEMENT_WINDOW].sum(axis=1) - matches, 0)
        positions += 1
        weights = _SOURCE_WEIGHTS[int(in_call)][self._sources[positions]] * _AGREEMENT_WEIGHTS[agreement]
        return list(zip(positions.tolist(), matches.tolist(), weights.tolist(), strict=True))

    def _append(self, tokens: Tokens | Sequence[int], sources: DraftSource | NDArray[np.uint8]) -> None:
        self._grow(len(tokens))
        start, self._length = self._length, self._length + len(tokens)
        self._tokens[start : self._length] = tokens
        self._sources[start : self._length] = sources

    def _grow(self, more: int) -> None:
        if self._length + more > len(self._tokens):
            extra = more + self._length // 4 + _SPARE_CAPACITY
            self._tokens = np.concatenate([self._tokens, np.empty(extra, np.int32)])
            self._sources = np.concatenate([self._sources, np.empty(extra, np.uint8)])
            # These views read and write single items far more quickly than NumPy does.
            self._token_at, self._source_at = self._tokens.data, self._sources.data
