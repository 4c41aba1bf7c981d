"""Times ExLlamaV2's own dynamic generator.

It batches only through flash-attn, which has no wheel, so it gets our attention kernel in that place.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.gpu_check.speed import SAMPLING, Speed
from trunkline_inference.backends.exllamav2 import extension
from trunkline_inference.backends.exllamav2.attention import Extent, PagedAttention, Plan
from trunkline_inference.backends.exllamav2.gpu import Gpu
from trunkline_inference.backends.exllamav2.support import Heads, read_architecture
from trunkline_inference.model_folder import read_json

PAGE_SIZE = 256


class AttentionWithCache:
    """Answers to `flash_attn_with_kvcache`, as ExLlamaV2 calls it."""

    def __init__(self, heads: Heads, gpu: Gpu) -> None:
        self._attention = PagedAttention(heads, PAGE_SIZE, gpu)
        self._gpu = gpu
        self._planned: tuple[Tensor, Plan[Tensor], Tensor] | None = None

    def __call__(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        k_cache: Tensor,
        v_cache: Tensor,
        cache_seqlens: Tensor,
        block_table: Tensor,
        **_: object,
    ) -> Tensor:
        # All layers of a step pass the same tensor, and share one plan.
        if self._planned is None or self._planned[0] is not cache_seqlens:
            num_rows = q.shape[1]
            # Without keys, the new rows are stored and counted already.
            starts = [length - (num_rows if k is None else 0) for length in cache_seqlens.tolist()]
            extents = [
                Extent(s, num_rows, pages) for s, pages in zip(starts, block_table.tolist(), strict=True)
            ]
            self._planned = (cache_seqlens, *self._plan(extents))
        _, plan, places = self._planned
        if k is not None and v is not None:
            k_cache.flatten(0, 1).index_copy_(0, places, k.flatten(0, 1))
            v_cache.flatten(0, 1).index_copy_(0, places, v.flatten(0, 1))
        out = torch.empty_like(q)
        self._attention(q.flatten(0, 1), k_cache.transpose(1, 2), v_cache.transpose(1, 2), plan, None, out)
        return out

    def _plan(self, extents: Sequence[Extent]) -> tuple[Plan[Tensor], Tensor]:
        plan, upload = self._attention.plan(extents), self._gpu.upload
        places = np.concatenate([extent.places(PAGE_SIZE) for extent in extents], dtype=np.int64)
        return Plan(upload(plan.tasks), upload(plan.merges), upload(plan.table)), upload(places)


class StockEngine:
    def __init__(self, folder: Path, cache_tokens: int, gpu: Gpu) -> None:
        extension.activate()
        import exllamav2
        import exllamav2.generator

        heads = read_architecture(read_json(folder / "config.json")).heads
        exllamav2.attn.flash_attn_with_kvcache = AttentionWithCache(heads, gpu)
        exllamav2.attn.has_flash_attn_with_paged = True
        config = exllamav2.ExLlamaV2Config(str(folder))
        model = exllamav2.ExLlamaV2(config)
        model.load()
        cache = exllamav2.ExLlamaV2Cache(model, max_seq_len=cache_tokens + -cache_tokens % PAGE_SIZE)
        self._library = exllamav2.generator
        self.generator = self._library.ExLlamaV2DynamicGenerator(
            model, cache, exllamav2.ExLlamaV2Tokenizer(config)
        )

    def enqueue(self, prompt: Sequence[int], num_tokens: int) -> Any:
        settings = self._library.ExLlamaV2Sampler.Settings(
            temperature=SAMPLING.temperature,
            top_k=SAMPLING.top_k,
            top_p=SAMPLING.top_p,
            token_repetition_penalty=1.0,
        )
        job = self._library.ExLlamaV2DynamicJob(torch.tensor([prompt]), num_tokens, gen_settings=settings)
        self.generator.enqueue(job)
        return job

    def measure(self, prompts: Sequence[Sequence[int]], num_steps: int) -> Speed:
        start = time.perf_counter()
        jobs = [self.enqueue(prompt, num_steps + 1) for prompt in prompts]
        while not all(job.new_tokens > 0 for job in jobs):
            self.generator.iterate()
        prefilled, early = time.perf_counter(), sum(job.new_tokens for job in jobs)
        while self.generator.num_remaining_jobs():
            self.generator.iterate()
        decoded = sum(job.new_tokens for job in jobs) - early
        return Speed(
            sum(map(len, prompts)) / (prefilled - start), decoded / (time.perf_counter() - prefilled)
        )
