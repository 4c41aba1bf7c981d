"""What a forward pass costs on this machine."""

import time
import timeit
from dataclasses import dataclass, replace

import numpy as np

from trunkline_inference.backends.llama_cpp.context import MAX_BATCH_TOKENS, TILE_TOKENS, Append, Context

# ggml multiplies up to four tokens at a time, so each size up to four has a cost of its own.
_TRIAL_SIZES = (1, 2, 4, 3, 8, 32)
_ROUNDS = 3
# No trial is repeated, and no longer one follows, once one has taken this long.
_SLOW_SECONDS = 0.4
_DECAY = 0.8  # of the running sums, for each pass
# Smaller batches are never padded, so an overestimate of the untiled kernel gets corrected.
_MIN_PADDED_TOKENS = 16


@dataclass
class _Attention:
    """Decaying sums of recent passes' attention time, and of the cached tokens that they read."""

    seconds: float = 0.0
    reads: float = 0.0

    def record(self, seconds: float, reads: float) -> None:
        self.seconds = self.seconds * _DECAY + seconds
        self.reads = self.reads * _DECAY + reads

    def seconds_for(self, reads: float) -> float:
        return max(self.seconds, 0) * reads / self.reads if self.reads else 0.0


class PassCosts:
    """A pass's cost model: matmul time, measured at load, plus attention time, learnt from real passes.

    Every batch token attends to the whole KV cache, so draft tokens gain less in a long conversation.
    Attention's cost is learnt separately for a lone token, which pays for fetching that cache from memory,
    for small batches, which share the fetch, and for large ones, which use the tiled kernel.
    """

    def __init__(self, seconds_by_tokens: dict[int, float], logits_share: float) -> None:
        """The seconds are measured with an empty KV cache, and logits for every token."""
        num_tokens = sorted(seconds_by_tokens)
        seconds = np.maximum.accumulate([seconds_by_tokens[count] for count in num_tokens])
        # Long passes are bound by arithmetic, so their time grows in proportion.
        self._weights: list[float] = np.interp(
            range(MAX_BATCH_TOKENS + 1),
            [*num_tokens, MAX_BATCH_TOKENS],
            [*seconds, seconds[-1] * MAX_BATCH_TOKENS / num_tokens[-1]],
        ).tolist()
        self._logits_share = logits_share
        self._scale = 1.0
        self._lone, self._untiled, self._tiled = _Attention(), _Attention(), _Attention()

    def seconds(self, num_tokens: int, num_logits: int, depth: float) -> float:
        """Estimates a pass. `depth` is how many cached tokens a batch token attends to, on average."""
        return self._weight_seconds(num_tokens, num_logits) + self._attention(num_tokens).seconds_for(
            num_tokens * depth
        )

    def cheapest_size(self, num_tokens: int, num_logits: int, depth: float) -> int:
        """The batch size to pad to. At long contexts a whole tile is faster than half of one."""
        if not _MIN_PADDED_TOKENS <= num_tokens < TILE_TOKENS or not self._tiled.reads:
            return num_tokens
        return min(num_tokens, TILE_TOKENS, key=lambda count: self.seconds(count, num_logits, depth))

    def record(self, num_tokens: int, num_logits: int, depth: float, seconds: float) -> None:
        if num_tokens < TILE_TOKENS and (ratio := seconds / self._weight_seconds(num_tokens, num_logits)) < 1:
            self._scale *= ratio ** (1 - _DECAY)  # the machine was busier at load
        self._attention(num_tokens).record(
            seconds - self._weight_seconds(num_tokens, num_logits), num_tokens * depth
        )
        # A lone token's price bounds a batch's. Otherwise one disturbed pass could end drafting for good.
        if num_tokens == 1 and not 0 < self._untiled.seconds_for(1) < self._lone.seconds_for(1):
            self._untiled = replace(self._lone)

    def _weight_seconds(self, num_tokens: int, num_logits: int) -> float:
        return (
            self._scale * self._weights[num_tokens] * (1 - self._logits_share * (1 - num_logits / num_tokens))
        )

    def _attention(self, num_tokens: int) -> _Attention:
        if num_tokens == 1:
            return self._lone
        return self._untiled if num_tokens < TILE_TOKENS else self._tiled


def measure_costs(context: Context) -> PassCosts:
    """Times a few passes in an empty context, and leaves it empty."""
    seconds_by_tokens: dict[int, float] = {}
    # In rounds, so that a moment's disturbance cannot spoil every trial of one size.
    for _ in range(_ROUNDS):
        for num_tokens in _TRIAL_SIZES:
            if seconds_by_tokens.get(num_tokens, 0) > _SLOW_SECONDS:
                break
            seconds = _time_pass(context, num_tokens)
            seconds_by_tokens[num_tokens] = min(seconds, seconds_by_tokens.get(num_tokens, seconds))
            if num_tokens >= 4 and seconds > _SLOW_SECONDS:
                break
    return PassCosts(seconds_by_tokens, context.model.logits_share)


def _time_pass(context: Context, num_tokens: int) -> float:
    # The tokens differ, as they do in a text, so that a mixture of experts uses several.
    tokens = [index % context.model.num_tokens for index in range(num_tokens)]
    started = time.perf_counter()
    context.process([Append(0, 0, tokens, num_tokens)])
    seconds = time.perf_counter() - started
    context.cut(0, 0)
    return seconds


def measure_snapshot_seconds(context: Context) -> float:
    """The time that it takes to save a recurrent state. Leaves the context empty."""
    context.process([Append(0, 0, [0], 1)])
    seconds = min(timeit.repeat(lambda: context.save(0, partial=True), number=1, repeat=_ROUNDS))
    context.cut(0, 0)
    return seconds
