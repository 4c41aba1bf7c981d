"""Chooses draft lengths, by weighing acceptance probability against the price of a larger pass."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trunkline_inference.core.backend import Rollback
from trunkline_inference.speculative.acceptance import DraftToken
from trunkline_inference.speculative.prices import BatchPrice

MAX_DRAFT = 63
# What a draft token costs the host, in drafting, masks and sampling.
_HOST_SECONDS_PER_TOKEN = 4e-5
# Below this probability a draft token costs as much as it gains, even where batch tokens are nearly free.
_MIN_PROBABILITY = 0.08
# A span longer than this gets no draft whose rejection would recompute it, so recomputation cannot pile up.
_MAX_TOKENS_AT_RISK = 64


class Choice(NamedTuple):
    # The log of the sequences' speed, in tokens a second.
    log_speed: float
    lengths: list[int]


def likely_start(proposals: Iterator[DraftToken], limit: int) -> list[DraftToken]:
    """The first tokens of a proposal, while they have a fair chance of being accepted."""
    draft, reach = [], 1.0
    for token, probability in itertools.islice(proposals, limit):
        reach *= probability
        # A token is negative where a match in the prompt has run into an image's placeholders.
        if reach < _MIN_PROBABILITY or token < 0:
            break
        draft.append((token, probability))
    return draft


def likely_length(probabilities: Sequence[float]) -> int:
    """The length to which `likely_start` would cut a draft with these probabilities."""
    return sum(reach >= _MIN_PROBABILITY for reach in itertools.accumulate(probabilities, operator.mul))


def expected_tokens(probabilities: Sequence[float]) -> float:
    """The tokens that a pass should give with such a draft: the accepted ones, and one that is sampled."""
    return 1 + sum(itertools.accumulate(probabilities, operator.mul))


def choose_lengths(
    drafts: Sequence[Sequence[float]],
    spans: Sequence[int],
    spare_tokens: int,
    price: BatchPrice,
    drafting_seconds: Sequence[float] = (0.0,),
) -> Choice:
    """Cuts drafts, given as probabilities, so that their sequences are fastest. No draft at all is an option.

    The speed is the geometric mean over the sequences, so one long copy cannot slow all the others for its
    own gain. `drafting_seconds` is a learned drafter's time by the longest draft; its last entry holds on.
    """
    steps = []
    for index, (probabilities, span) in enumerate(zip(drafts, spans, strict=True)):
        expected = 1.0
        for length, reach in enumerate(itertools.accumulate(probabilities, operator.mul), 1):
            steps.append((price.padded(span + length), -math.log1p(reach / expected), length, index))
            expected += reach
    # The tokens that fit a narrower pass go first, and of those the most useful.
    steps.sort()
    best, best_count = -math.log(price.without_drafts + drafting_seconds[0]), 0
    gain, longest = 0.0, 0
    # The price rises in steps, so a token that does not pay may be followed by some that do.
    for count, (width, loss, length, _) in enumerate(steps[:spare_tokens], 1):
        gain -= loss / len(drafts)
        if longest < length < len(drafting_seconds):
            longest = length
        seconds = price.seconds(count, width) + drafting_seconds[longest] + _HOST_SECONDS_PER_TOKEN * count
        if (log_speed := gain - math.log(seconds)) > best:
            best, best_count = log_speed, count
    lengths = [0] * len(drafts)
    for *_, index in steps[:best_count]:
        lengths[index] += 1
    return Choice(best, lengths)


def length_with_rollback(
    probabilities: Sequence[float], span: int, rollback: Rollback, output_seconds: float, row_seconds: float
) -> int:
    """The draft length that saves most time, where a rejection means recomputing the accepted tokens.

    `output_seconds` is what an output token takes without drafts, and `row_seconds` what a batch token adds.
    """
    if span > _MAX_TOKENS_AT_RISK:
        return rollback.exact_draft
    gains, reach, gain, loss = [0.0], 1.0, 0.0, rollback.snapshot_seconds
    for num_accepted, probability in enumerate(probabilities):
        loss += reach * (1 - probability) * (rollback.snapshot_seconds + (span + num_accepted) * row_seconds)
        reach *= probability
        gain += reach * output_seconds - row_seconds
        gains.append(gain if num_accepted < rollback.exact_draft else gain - loss)
    return gains.index(max(gains))
