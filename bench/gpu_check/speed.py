"""Times our backend on prompts of random tokens, with no drafts."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from trunkline_inference.backend import Backend, Choice, SamplingSettings, Span

# Qwen3's own defaults.
SAMPLING = SamplingSettings(temperature=0.6, top_k=20, top_p=0.95)


@dataclass(frozen=True)
class Workload:
    num_sequences: int
    prompt_length: int
    num_steps: int

    def prompts(self, seed: str, vocab_size: int) -> list[list[int]]:
        """Each workload and seed has its own, so that no engine finds them in its cache."""
        chance = random.Random(f"{self} {seed}")
        return [chance.choices(range(vocab_size), k=self.prompt_length) for _ in range(self.num_sequences)]


@dataclass(frozen=True)
class Speed:
    """Tokens per second, over all sequences."""

    prefill: float
    decode: float


def measure(backend: Backend, prompts: Sequence[Sequence[int]], num_steps: int) -> Speed:
    slots = [backend.open() for _ in prompts]
    start = time.perf_counter()
    tokens = [_prefill(backend, slot, prompt) for slot, prompt in zip(slots, prompts, strict=True)]
    prefilled = time.perf_counter()
    for step in range(1, num_steps + 1):
        for slot, prompt in zip(slots, prompts, strict=True):
            backend.reserve(slot, len(prompt) + step)
        tokens = _step(backend, [Span(slot, last, 1) for slot, last in zip(slots, tokens, strict=True)])
    end = time.perf_counter()
    for slot in slots:
        backend.free(slot)
    return Speed(sum(map(len, prompts)) / (prefilled - start), len(slots) * num_steps / (end - prefilled))


def _prefill(backend: Backend, slot: int, prompt: Sequence[int]) -> list[int]:
    backend.reserve(slot, len(prompt))
    for start in range(0, len(prompt), backend.max_rows):
        end = start + backend.max_rows
        [picked] = _step(backend, [Span(slot, prompt[start:end], int(end >= len(prompt)))])
    return picked


def _step(backend: Backend, spans: Sequence[Span]) -> list[list[int]]:
    backend.forward(spans)
    return backend.pick([[Choice(SAMPLING, None, random.random())] * span.num_logits for span in spans])
