"""What a pass will cost: the backend's quote for its shape, corrected by the passes that have run."""

import bisect
import statistics
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from trunkline_inference.core.backend import Backend, abilities_of

_TIMINGS_KEPT = 5
# The passes without a timing after which a price has halved: at first, and once timings have confirmed it.
_LEAST_PATIENCE, _MOST_PATIENCE = 16, 1024
# A timing below this share of the price puts the price in doubt again.
_SURPRISE = 0.75
# Larger batches share their corrections in groups of this many sizes.
_EXACT_SIZES = 8


@dataclass
class _Timings:
    # Measured over quoted seconds. The quote has one vote, so a stall in the first pass changes nothing.
    ratios: deque[float] = field(default_factory=lambda: deque([1.0], _TIMINGS_KEPT))
    ratio: float = 1.0
    patience: int = _LEAST_PATIENCE
    last_pass: int = 0


class Corrections:
    """The factors that correct the quotes for one batch size's options, such as its widths.

    A factor is the median of the latest timings, so noise and stalls hardly move it. It sinks while its
    option goes unused. So an option that is priced too high is tried in the end, where that risks the least.
    """

    def __init__(self) -> None:
        self._timings: defaultdict[Hashable, _Timings] = defaultdict(_Timings)
        self.num_passes = 0

    def factor(self, option: Hashable, will_be_timed: bool = True) -> float:
        timings = self._timings[option]
        age = self.num_passes - timings.last_pass if will_be_timed else 0
        return timings.ratio / (1 + age / timings.patience)

    def record(self, option: Hashable, ratio: float) -> None:
        timings = self._timings[option]
        is_surprise = ratio < _SURPRISE * timings.ratio
        timings.patience = _LEAST_PATIENCE if is_surprise else min(4 * timings.patience, _MOST_PATIENCE)
        timings.ratios.append(ratio)
        timings.ratio, timings.last_pass = statistics.median_low(timings.ratios), self.num_passes


class Prices:
    """Holds a backend's corrections, by batch size."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._padding = abilities_of(backend).padding
        self._corrections: defaultdict[int, Corrections] = defaultdict(Corrections)

    def of_batch(self, spans: Sequence[int], num_sampling: int) -> "BatchPrice":
        """Takes the lengths of a batch's spans, without drafts."""
        size = num_sampling if num_sampling <= _EXACT_SIZES else num_sampling + -num_sampling % _EXACT_SIZES
        kind = _PaddedPrice if self._padding else BatchPrice
        return kind(self._backend, self._corrections[size], spans, num_sampling)


class BatchPrice:
    """The price of one batch as drafts are added to it, on an engine that pays by the token.

    It leaves out the batch's prefill, which has to be done anyway and would make any draft look cheap.
    """

    def __init__(
        self, backend: Backend, corrections: Corrections, spans: Sequence[int], num_sampling: int
    ) -> None:
        self.corrections = corrections
        # Whether the pass only decodes, so that its time can correct its quote.
        self.is_timed = sum(spans) == num_sampling
        self._backend = backend
        self._num_sampling = num_sampling
        self._num_tokens = sum(spans)
        self._plain_seconds = backend.cost(num_sampling)
        self._batch_seconds = self._plain_seconds if self.is_timed else backend.cost(self._num_tokens)

    def max_draft(self, span: int) -> int:
        """The longest draft that a span of that length has a price for."""
        return self._backend.max_logits

    def padded(self, span: int) -> int:
        """The width to which a span of that length pads the others, or 0 if it does not."""
        return 0

    def quote(self, num_drafted: int, padded: int) -> tuple[int, float]:
        """The width under which a pass is timed, and the backend's own price for it."""
        width = 1 << (-(-num_drafted // self._num_sampling)).bit_length()
        added = self._backend.cost(self._num_tokens + num_drafted) - self._batch_seconds if num_drafted else 0
        return width, self._plain_seconds + max(added, 0.0)

    def seconds(self, num_drafted: int, padded: int) -> float:
        width, seconds = self.quote(num_drafted, padded)
        return seconds * self.corrections.factor(width, self.is_timed)

    @property
    def without_drafts(self) -> float:
        return self.seconds(0, self.padded(1))


class _PaddedPrice(BatchPrice):
    """The price on an engine that pads every short span to the longest. It goes by sequences and width."""

    def __init__(
        self, backend: Backend, corrections: Corrections, spans: Sequence[int], num_sampling: int
    ) -> None:
        super().__init__(backend, corrections, spans, num_sampling)
        padding = abilities_of(backend).padding
        assert padding
        self._widths = padding.widths
        short = [span for span in spans if span <= self._widths[-1]] or [1]
        self._longest = max(short)
        self._quotes = {width: padding.cost(len(short), width) for width in self._widths}

    def max_draft(self, span: int) -> int:
        return self._widths[-1] - span

    def padded(self, span: int) -> int:
        return self._widths[bisect.bisect_left(self._widths, max(span, self._longest))]

    def quote(self, num_drafted: int, padded: int) -> tuple[int, float]:
        return padded, self._quotes[padded]
