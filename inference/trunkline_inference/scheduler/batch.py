"""Builds the batch for the next forward pass: decode tokens first, then chunked prefill."""

import bisect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from trunkline_inference.core.backend import Backend, Span
from trunkline_inference.core.sequence import PlacedTile, SequenceState
from trunkline_inference.kv_cache.prefix import CheckpointPositions
from trunkline_inference.kv_cache.prefix_cache import CacheEntry
from trunkline_inference.speculative.acceptance import Calibration, HitRate

# While sequences are decoding, prefill may lengthen a step to the greater of this many seconds and this many
# times the decode-only step.
_STALL_SECONDS = 0.1
_STALL_FACTOR = 8
_MIN_PREFILL_TOKENS = 16


@dataclass(eq=False)
class RunningSequence:
    """An admitted sequence, with its slot in the KV cache."""

    sequence: SequenceState
    entry: CacheEntry
    # The checkpoints still to be taken, on a backend that cannot rewind.
    pending_checkpoints: CheckpointPositions
    calibration: Calibration = field(default_factory=Calibration)
    hit_rates: dict[Hashable, HitRate] = field(default_factory=dict)  # by learned drafter
    # The lengths of the prefixes that waiting sequences will reuse once this one has prefilled them.
    awaited_lengths: set[int] = field(default_factory=set)
    has_sampled: bool = False

    @property
    def num_uncomputed(self) -> int:
        return len(self.sequence.tokens) - self.entry.length

    @property
    def is_decoding(self) -> bool:
        """Whether prefill is over. A model that cannot rewind may still have tokens to recompute."""
        return self.has_sampled or self.num_uncomputed == 1

    @property
    def max_chunk(self) -> int:
        """The longest next prefill chunk. It stops at a pending checkpoint or an image."""
        ahead = (at - self.entry.length for at in self.pending_checkpoints if at > self.entry.length)
        before_tile = [tile.start - self.entry.length] if (tile := self._next_tile()) else []
        remaining = self.num_uncomputed - self.sequence.prefill_only
        # A short last chunk would cost nearly as much as a whole one, so it joins the one before.
        if (usual := self.sequence.usual_chunk) and remaining > 1.5 * usual:
            remaining = usual
        return min([remaining, *ahead, *before_tile])

    @property
    def tile(self) -> PlacedTile | None:
        """The image tile to prefill next, or None if ordinary tokens come next."""
        tile = self._next_tile()
        return tile if tile and tile.start <= self.entry.length else None

    def _next_tile(self) -> PlacedTile | None:
        tiles = self.sequence.tiles
        if not tiles or tiles[-1].end <= self.entry.length:
            return None
        return tiles[bisect.bisect_right(tiles, self.entry.length, key=lambda tile: tile.end)]


@dataclass(eq=False)
class BatchItem:
    """One sequence's share of a batch: some of its uncomputed tokens, followed by any draft tokens."""

    running: RunningSequence
    num_tokens: int
    draft: list[int] = field(default_factory=list)

    @property
    def needs_sampling(self) -> bool:
        """Whether the item reaches the sequence's last token, so that a new token is sampled."""
        return self.num_tokens == self.running.num_uncomputed

    def span(self) -> Span:
        entry = self.running.entry
        tokens = entry.tokens[entry.length : entry.length + self.num_tokens].tolist() + self.draft
        return Span(entry.slot, tokens, len(self.draft) + 1 if self.needs_sampling else 0)


def plan_batch(backend: Backend, sequences: Sequence[RunningSequence]) -> list[BatchItem]:
    """Schedules every decoding sequence, and divides the prefill budget among the others."""
    batch = [BatchItem(running, 1) for running in sequences if running.is_decoding]
    num_decode_tokens = len(batch)
    for item in batch:
        item.num_tokens += min(item.running.num_uncomputed - 1, backend.max_batch_tokens - num_decode_tokens)
        num_decode_tokens += item.num_tokens - 1
    prefilling = sorted(
        (r for r in sequences if not (r.is_decoding or r.tile)), key=lambda r: r.num_uncomputed
    )
    budget = prefill_budget(backend, num_decode_tokens) if prefilling else 0
    # Chunks are equal, and longer prompts get what a short one leaves, so no prompt waits for another.
    for index, running in enumerate(prefilling):
        if chunk := min(budget, max(budget // (len(prefilling) - index), 1), running.max_chunk):
            batch.append(BatchItem(running, chunk))
            budget -= chunk
    return batch


def prefill_budget(backend: Backend, num_decode_tokens: int) -> int:
    """How many prefill tokens fit beside the decode tokens, leaving room for drafts and without a stall."""
    budget = backend.max_batch_tokens
    if num_decode_tokens:
        budget -= max(num_decode_tokens, min(backend.max_logits, budget // 4))
        allowed = max(_STALL_SECONDS, _STALL_FACTOR * backend.cost(num_decode_tokens))
        while budget >= 2 * _MIN_PREFILL_TOKENS and backend.cost(num_decode_tokens + budget) > allowed:
            budget //= 2
    return budget
