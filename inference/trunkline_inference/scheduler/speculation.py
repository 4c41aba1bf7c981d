"""Speculative decoding: chooses each sequence's draft, from whichever sources should save the most time.

The grammar and the suffix drafter propose first, since that is nearly free. A learned drafter is asked for
the sequences where it promises more, if that pays for its time. The pass's price then sets the lengths. The
drafts are verified in `Scheduler._sample_and_verify_drafts`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trunkline_inference.core.backend import Backend, CacheFull, DraftHead, Rollback, abilities_of
from trunkline_inference.kv_cache.prefix_cache import PrefixCache
from trunkline_inference.scheduler.batch import BatchItem, RunningSequence
from trunkline_inference.speculative.acceptance import DraftToken, HitRate, forecast, merged
from trunkline_inference.speculative.backoff import Backoff
from trunkline_inference.speculative.draft_length import (
    MAX_DRAFT,
    Choice,
    choose_lengths,
    expected_tokens,
    length_with_rollback,
    likely_length,
    likely_start,
)
from trunkline_inference.speculative.prices import BatchPrice, Prices

# A learned drafter's hit rate in a sequence decays to its rate in all, and that to this one.
_PRIOR_HIT_RATE = 0.85
_SEQUENCE_DECAY, _OVERALL_DECAY = 0.95, 0.999
# A learned drafter skips a sequence unless it promises this many times the tokens.
_MIN_PROMISE = 1.05
# A draft may take this many even shares of the batch's room. Proposing more would only cost the host time.
_MAX_SHARES = 4


@dataclass(eq=False)
class _Drafter:
    """A learned drafter, with its hit rate over all sequences."""

    head: DraftHead
    overall: HitRate = field(default_factory=lambda: HitRate(_OVERALL_DECAY))

    def rate_in(self, running: RunningSequence) -> HitRate:
        if self not in running.hit_rates:
            running.hit_rates[self] = HitRate(_SEQUENCE_DECAY)
        return running.hit_rates[self]

    def probability(self, running: RunningSequence) -> float:
        return self.rate_in(running).probability(self.overall.probability(_PRIOR_HIT_RATE))


@dataclass
class _Candidate:
    """One sequence's draft, before the pass's price has cut it."""

    item: BatchItem
    limit: int
    draft: list[DraftToken] = field(default_factory=list)
    # What a learned drafter proposed, if one was asked.
    guesses: Sequence[int] = ()

    @property
    def probabilities(self) -> list[float]:
        return [probability for _, probability in self.draft]


@dataclass
class _Round:
    """The drafting for one pass."""

    candidates: list[_Candidate]
    price: BatchPrice
    rollback: Rollback
    spare_tokens: int
    drafter: _Drafter | None = None
    started: float = 0.0
    quote: tuple[int, float] | None = None

    def choose(self, drafts: Sequence[Sequence[float]], drafting_seconds: Sequence[float] = (0.0,)) -> Choice:
        spans = [candidate.item.num_tokens for candidate in self.candidates]
        return choose_lengths(drafts, spans, self.spare_tokens, self.price, drafting_seconds)

    def set_draft(self, candidate: _Candidate, proposals: Iterator[DraftToken]) -> None:
        candidate.draft = likely_start(proposals, candidate.limit)
        if (length := len(candidate.draft)) > self.rollback.exact_draft:
            span, price = candidate.item.num_tokens, self.price
            plain, drafted = price.without_drafts, price.seconds(length, price.padded(span + length))
            seconds = plain / len(self.candidates), (drafted - plain) / length
            del candidate.draft[
                length_with_rollback(candidate.probabilities, span, self.rollback, *seconds) :
            ]


class _Offer(NamedTuple):
    """The speed that a learned drafter promises, if it drafts that many tokens for those sequences."""

    log_speed: float
    drafter: _Drafter
    asked: list[_Candidate]
    length: int


class Speculator:
    """Adds drafts to each batch, and learns from its pass what drafts gain and what they cost."""

    def __init__(self, backend: Backend, cache: PrefixCache) -> None:
        abilities = abilities_of(backend)
        self._backend = backend
        self._cache = cache
        self._rollback = (
            Rollback(backend.max_logits, backend.max_logits) if backend.rewinds else abilities.rollback
        )
        self._drafters = [_Drafter(head) for head in (abilities.drafter, abilities.draft_head) if head]
        self._prices = Prices(backend)
        self._clock: Callable[[], float] = abilities.clock or (lambda: 0.0)
        self._backoff = Backoff()
        self._round: _Round | None = None

    def add_drafts(self, batch: Sequence[BatchItem]) -> None:
        """Sets `draft` on the items that gain from one, and reserves KV cache for it."""
        if self._backoff.skips(has_prefill=any(not item.running.has_sampled for item in batch)):
            return
        self._round = round_ = self._start_round(batch)
        if not round_:
            return
        choice = round_.choose([candidate.probabilities for candidate in round_.candidates])
        offers = [offer for drafter in self._drafters if (offer := self._offer(round_, drafter))]
        if offers and (best := max(offers, key=lambda offer: offer.log_speed)).log_speed > choice.log_speed:
            seconds = self._ask(round_, best)
            choice = round_.choose([candidate.probabilities for candidate in round_.candidates], [seconds])
        plain_seconds = round_.price.without_drafts
        self._backoff.record(plain_seconds, speedup=math.exp(choice.log_speed) * plain_seconds)
        num_drafted, longest = 0, 1
        for candidate, length in zip(round_.candidates, choice.lengths, strict=True):
            if length and self._reserve(item := candidate.item, length):
                item.draft = [token for token, _ in candidate.draft[:length]]
                num_drafted, longest = num_drafted + length, max(longest, item.num_tokens + length)
        if round_.price.is_timed:
            round_.quote = round_.price.quote(num_drafted, round_.price.padded(longest))
        round_.started = self._clock()

    def record(self, sampled: Sequence[Sequence[int]]) -> None:
        """Takes the pass's sampled tokens, as soon as it has ended."""
        round_, self._round = self._round, None
        if not round_:
            return
        if round_.quote and (seconds := self._clock() - round_.started):
            width, quoted = round_.quote
            round_.price.corrections.num_passes += 1
            round_.price.corrections.record(width, seconds / quoted)
        for candidate, tokens in zip(round_.candidates, filter(None, sampled), strict=True):
            running = candidate.item.running
            running.calibration.record(tokens)
            for rate in running.hit_rates.values():
                rate.age()
            if round_.drafter and candidate.guesses:
                round_.drafter.overall.record(candidate.guesses, tokens)
                round_.drafter.rate_in(running).record(candidate.guesses, tokens)
        for drafter in self._drafters:
            drafter.overall.age()

    def _start_round(self, batch: Sequence[BatchItem]) -> _Round | None:
        """Prices the batch, and collects the grammar's and the suffix drafter's proposals."""
        backend, spans = self._backend, [item.num_tokens for item in batch]
        sampling = [item for item in batch if item.needs_sampling]
        if not (self._rollback and sampling):
            return None
        rollback = self._rollback.among(len(batch))
        spare = min(backend.max_batch_tokens - sum(spans), backend.max_logits - len(batch))
        round_ = _Round([], self._prices.of_batch(spans, len(sampling)), rollback, spare)
        longest = min(MAX_DRAFT, rollback.max_draft, spare, -(-_MAX_SHARES * spare // len(sampling)))
        for item in sampling:
            left = item.running.sequence.num_tokens_left(backend.context) - 1
            limit = max(min(longest, left, round_.price.max_draft(item.num_tokens)), 0)
            round_.candidates.append(_Candidate(item, limit))
        for candidate in round_.candidates:
            running = candidate.item.running
            proposals = running.sequence.output_state.propose_drafts()
            round_.set_draft(candidate, running.calibration.calibrated(proposals))
        return round_

    def _offer(self, round_: _Round, drafter: _Drafter) -> _Offer | None:
        """Forecasts the pass with this drafter. It skips a long copy, whose tokens are surer than its own."""
        candidates, head = round_.candidates, drafter.head
        length = min(head.max_draft, round_.rollback.exact_draft, max(each.limit for each in candidates))
        drafts, asked = [candidate.probabilities for candidate in candidates], []
        for index, candidate in enumerate(candidates):
            if candidate.item.num_tokens == 1 and candidate.limit >= length:
                hoped = forecast(drafts[index], drafter.probability(candidate.item.running), length)
                del hoped[likely_length(hoped) :]
                if expected_tokens(hoped) > _MIN_PROMISE * expected_tokens(drafts[index]):
                    drafts[index] = hoped
                    asked.append(index)
        if not asked:
            return None
        factor = round_.price.corrections.factor(drafter)
        choice = round_.choose(drafts, [factor * head.cost(len(asked), max(n, 1)) for n in range(length + 1)])
        asked = [index for index in asked if choice.lengths[index]]
        if not asked:
            return None
        length = min(length, max(choice.lengths[index] for index in asked))
        return _Offer(choice.log_speed, drafter, [candidates[index] for index in asked], length)

    def _ask(self, round_: _Round, offer: _Offer) -> float:
        """Runs the learned drafter, merges its guesses into the drafts, and returns its price."""
        _, drafter, asked, length = offer
        if not (asked := [candidate for candidate in asked if self._reserve(candidate.item, length)]):
            return 0.0
        runnings = [candidate.item.running for candidate in asked]
        started, quoted = self._clock(), drafter.head.cost(len(asked), length)
        proposed = drafter.head.propose([(r.entry.slot, r.sequence.tokens[-1]) for r in runnings], length)
        if (seconds := self._clock() - started) and quoted:
            round_.price.corrections.record(drafter, seconds / quoted)
        round_.drafter = drafter
        for candidate, running, guesses in zip(asked, runnings, proposed, strict=True):
            candidate.guesses = guesses
            further = running.calibration.lowered(running.sequence.output_state.propose_drafts(guesses))
            round_.set_draft(
                candidate, merged(candidate.draft, guesses, drafter.probability(running), further)
            )
        return quoted * round_.price.corrections.factor(drafter)

    def _reserve(self, item: BatchItem, length: int) -> bool:
        try:
            self._cache.reserve(item.running.entry, len(item.running.sequence.tokens) + length)
        except CacheFull:
            return False
        return True
