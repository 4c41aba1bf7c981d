"""The `Backend` over a paged FP16 cache on one GPU."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trunkline_inference.backend import Choice, Span
from trunkline_inference.backends.exllamav2.attention import Extent
from trunkline_inference.backends.exllamav2.gpu import Gpu
from trunkline_inference.backends.exllamav2.runner import Limits, Runner
from trunkline_inference.backends.exllamav2.sampling import Sampler
from trunkline_inference.backends.exllamav2.transformer import Transformer
from trunkline_inference.pages import PageTable


class ExLlamaV2Backend:
    rewinds = True

    def __init__(
        self, model: Transformer, cache: Tensor, sampler: Sampler, context: int, limits: Limits, gpu: Gpu
    ) -> None:
        """`cache` has its pages on the first axis, so that each is one block of memory."""
        self.context = context
        self.max_rows = min(limits.max_rows, context)
        self.max_logits = min(limits.max_logits, self.max_rows)
        self.token_bytes = cache[0].nbytes // limits.page_size
        # Of the last `forward`, one row for each position with logits.
        self.logits: Tensor | None = None
        self._vocab_size = model.architecture.vocab_size
        self._cache = cache
        self._sampler = sampler
        self._gpu = gpu
        self._runner = Runner(model, cache, context, limits, gpu)
        self._table = PageTable(len(cache), limits.page_size, self._copy_page)
        self._parked: dict[int, Tensor] = {}
        self._spans: Sequence[Span] = ()
        sizes = {*limits.buckets, self.max_rows // 4, self.max_rows}
        self._timed_rows = sorted(rows for rows in sizes if 0 < rows <= self.max_rows)
        seconds = [gpu.seconds(functools.partial(self._trial, rows)) for rows in self._timed_rows]
        # Noise must not make more rows look cheaper.
        self._seconds = list(itertools.accumulate(seconds, max))

    def cost(self, rows: int) -> float:
        return float(np.interp(self._runner.padded(rows) or rows, self._timed_rows, self._seconds))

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
        pages = self._table.pages(slot)
        saved = torch.empty((len(pages), *self._cache.shape[1:]), dtype=self._cache.dtype, device="cpu")
        for index, page in enumerate(pages):
            saved[index].copy_(self._cache[page])
        self._table.park(slot)
        self._parked[slot] = saved
        return saved.nbytes

    def unpark(self, slot: int) -> None:
        self._table.unpark(slot)
        for page, saved in zip(self._table.pages(slot), self._parked.pop(slot), strict=True):
            self._cache[page].copy_(saved)

    def free(self, slot: int) -> None:
        self._parked.pop(slot, None)
        self._table.free(slot)

    def forward(self, spans: Sequence[Span]) -> None:
        tokens = [token for span in spans for token in span.tokens]
        num_logits = sum(span.num_logits for span in spans)
        # The kernels check no bounds.
        if not 0 < len(tokens) <= self.max_rows or max(len(spans), num_logits) > self.max_logits:
            raise ValueError(f"No step has {len(spans)} spans, {len(tokens)} rows and {num_logits} logits.")
        extents, logit_rows, end = [], list[int](), 0
        for span in spans:
            start = self._table.append(span.slot, len(span.tokens))
            extents.append(Extent(start, len(span.tokens), self._table.pages(span.slot)))
            end += len(span.tokens)
            logit_rows += range(end - span.num_logits, end)
        self._spans = spans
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
        del self._runner, self._cache, self._sampler

    def _copy_page(self, source: int, target: int) -> None:
        self._cache[target].copy_(self._cache[source])

    def _trial(self, rows: int) -> None:
        slot = self.open()
        self.reserve(slot, rows)
        # Unlike tokens, so that a mixture wakes as many experts as it would on text.
        tokens = [row % self._vocab_size for row in range(rows)]
        self.forward([Span(slot, tokens, min(rows, self.max_logits))])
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
