"""The `Backend` over a paged cache on one GPU."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from trunkline_inference.backend import Choice, SamplingSettings, Span
from trunkline_inference.backends.exllamav2.attention import Extent, Ints
from trunkline_inference.backends.exllamav2.cache import Cache
from trunkline_inference.backends.exllamav2.gpu import Gpu
from trunkline_inference.backends.exllamav2.runner import Limits, Runner
from trunkline_inference.backends.exllamav2.sampling import Sampler
from trunkline_inference.backends.exllamav2.transformer import Transformer
from trunkline_inference.pages import PageTable

_TRIAL_CHOICE = Choice(SamplingSettings(top_k=20, top_p=0.95), None, 0.5)
# The context at which the cost of reading the cache is timed, in steps of the most rows.
_TRIAL_CHUNKS = 8


class ExLlamaV2Backend:
    rewinds = True
    idle_slots_cost_time = False

    def __init__(
        self, model: Transformer, cache: Cache, sampler: Sampler, context: int, limits: Limits, gpu: Gpu
    ) -> None:
        self.context = context
        self.max_rows = min(limits.max_rows, context)
        self.max_logits = min(limits.max_logits, self.max_rows)
        self.token_bytes = cache.layout.page_bytes // limits.page_size
        self.cache_bytes = cache.pages.nbytes
        # Of the last `forward`, one row for each position with logits.
        self.logits: Tensor | None = None
        self._vocab_size = model.architecture.vocab_size
        self._cache = cache
        self._sampler = sampler
        self._gpu = gpu
        self._runner = Runner(model, cache, context, limits, gpu)
        self._table = PageTable(len(cache.pages), limits.page_size, cache.copy)
        self._parked: dict[int, list[Tensor]] = {}
        # By slot, its pages as of its last step. Converting them all anew would slow long contexts.
        self._pages: dict[int, Ints] = {}
        self._spans: Sequence[Span] = ()
        self._num_keys = 0  # that the last step read
        self._row_seconds, self._key_seconds = self._measure_costs(limits.buckets)

    def cost(self, rows: int) -> float:
        """At the last step's contexts: drafts share the reading of those, so long ones make them cheaper."""
        return self._row_seconds[min(rows, self.max_rows)] + self._num_keys * self._key_seconds

    def open(self) -> int:
        return self._table.open()

    def fork(self, source: int, length: int) -> tuple[int, int]:
        return self._table.fork(source, length)

    def truncate(self, slot: int, length: int) -> int:
        return self._table.truncate(slot, length)

    def checkpoint(self, slot: int) -> None:
        """A slot can return to any length."""

    def reserve(self, slot: int, length: int) -> None:
        if length > self.context:
            raise ValueError(f"{length} tokens are more than the context of {self.context}.")
        self._table.reserve(slot, length)

    def park(self, slot: int) -> int:
        saved = self._parked[slot] = self._cache.save(self._table.pages(slot))
        self._table.park(slot)
        self._pages.pop(slot, None)
        return len(saved) * self._cache.layout.page_bytes

    def unpark(self, slot: int) -> None:
        self._table.unpark(slot)
        self._cache.restore(self._parked[slot], self._table.pages(slot))
        self._cache.discard(self._parked.pop(slot))

    def free(self, slot: int) -> None:
        self._cache.discard(self._parked.pop(slot, ()))
        self._pages.pop(slot, None)
        self._table.free(slot)

    def forward(self, spans: Sequence[Span]) -> None:
        tokens = [token for span in spans for token in span.tokens]
        num_logits = sum(span.num_logits for span in spans)
        # The kernels check no bounds.
        if not 0 < len(tokens) <= self.max_rows or max(len(spans), num_logits) > self.max_logits:
            raise ValueError(f"No step has {len(spans)} spans, {len(tokens)} rows and {num_logits} logits.")
        extents, logit_rows, end = [], list[int](), 0
        for span in spans:
            extents.append(self._append(span))
            end += len(span.tokens)
            logit_rows += range(end - span.num_logits, end)
        self._spans = spans
        self._num_keys = sum(extent.start for extent in extents)
        self.logits = self._runner.run(tokens, extents, logit_rows)

    def pick(self, choices: Sequence[Sequence[Choice]]) -> list[list[int]]:
        if [len(each) for each in choices] != [span.num_logits for span in self._spans]:
            raise ValueError("There must be one choice for each position with logits.")
        if self.logits is None:
            return [[] for _ in choices]
        tokens = iter(self._sampler(self.logits, [choice for each in choices for choice in each]))
        return [_accepted(span, list(itertools.islice(tokens, span.num_logits))) for span in self._spans]

    def close(self) -> None:
        """Lets go of the device's memory."""
        self._gpu.synchronize()
        self._parked.clear()
        self.logits = None
        del self._runner, self._cache, self._table, self._sampler

    def _append(self, span: Span) -> Extent:
        start = self._table.append(span.slot, len(span.tokens))
        # A slot's pages change only from where it writes.
        known = self._pages.get(span.slot, np.empty(0, np.int32))[: start // self._table.page_size]
        new = np.array(self._table.pages(span.slot)[len(known) :], np.int32)
        pages = self._pages[span.slot] = np.concatenate([known, new])
        return Extent(start, len(span.tokens), pages)

    def _measure_costs(self, buckets: Sequence[int]) -> tuple[list[float], float]:
        """The seconds of a step by its rows, and what each token of context adds."""
        sizes = sorted(n for n in {*buckets, self.max_rows // 4, self.max_rows} if 0 < n <= self.max_rows)
        seconds = [self._gpu.seconds(functools.partial(self._trial, rows)) for rows in sizes]
        length = min(self.context, _TRIAL_CHUNKS * self.max_rows)
        reading = self._gpu.seconds(functools.partial(self._trial, 1, length - 1)) - seconds[0]
        padded = [self._runner.padded(rows) or rows for rows in range(self.max_rows + 1)]
        # Noise must not make more rows look cheaper.
        return np.interp(padded, sizes, np.maximum.accumulate(seconds)).tolist(), max(reading, 0.0) / length

    def _trial(self, rows: int, start: int = 0) -> None:
        """A whole step, which also compiles its kernels. The cache before `start` is read as it lies."""
        slot = self.open()
        self.reserve(slot, start + rows)
        self._table.append(slot, start)
        # Unlike tokens, so that a mixture wakes as many experts as it would on text.
        tokens = [row % self._vocab_size for row in range(rows)]
        self.forward([Span(slot, tokens, min(rows, self.max_logits))])
        assert self.logits is not None
        self._sampler(self.logits, [_TRIAL_CHOICE] * len(self.logits))
        self.free(slot)


def _accepted(span: Span, picks: Sequence[int | None]) -> list[int]:
    drafts = span.tokens[len(span.tokens) - span.num_logits + 1 :]
    accepted = []
    for token, draft in itertools.zip_longest(picks, drafts):
        if token is None:
            raise ValueError("No allowed token has a finite logit. The model may overflow FP16.")
        accepted.append(token)
        if token != draft:
            break
    return accepted
