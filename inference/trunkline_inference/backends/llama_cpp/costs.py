"""What a forward pass costs on this machine."""

import time
import timeit
from dataclasses import dataclass

import numpy as np

from trunkline_inference.backends.llama_cpp.context import MAX_ROWS, TILE_ROWS, Append, Context

# ggml multiplies up to four rows at a time, so each of the first has a price of its own.
_TRIAL_ROWS = (1, 2, 4, 3, 8, 32)
_ROUNDS = 3
# No trial is repeated, and no longer one follows, once one has taken this long.
_SLOW_SECONDS = 0.4
_MEMORY = 0.8  # for each pass
# Shorter passes always go row by row, so a price for that kernel which is too high gets corrected.
_MIN_PADDED_ROWS = 16


@dataclass
class _Attention:
    """The time that recent passes took beyond their weights', and the cached tokens that their rows read."""

    seconds: float = 0.0
    reads: float = 0.0

    def record(self, seconds: float, reads: float) -> None:
        self.seconds = self.seconds * _MEMORY + seconds
        self.reads = self.reads * _MEMORY + reads

    def seconds_for(self, reads: float) -> float:
        return max(self.seconds, 0) * reads / self.reads if self.reads else 0.0


class PassCosts:
    """The weights' time, measured at load, and attention's, learnt from real passes.

    Rows share the reading of the weights but not of the cache, so a draft gains less in a long conversation.
    A pass of a whole tile or more takes another attention kernel, whose price is learnt apart.
    """

    def __init__(self, seconds_by_rows: dict[int, float], logits_share: float) -> None:
        """The seconds are of passes in an empty cache, with logits for every row."""
        rows = sorted(seconds_by_rows)
        seconds = np.maximum.accumulate([seconds_by_rows[count] for count in rows])
        # Long passes are bound by arithmetic, so their time grows in proportion.
        self._weights: list[float] = np.interp(
            range(MAX_ROWS + 1), [*rows, MAX_ROWS], [*seconds, seconds[-1] * MAX_ROWS / rows[-1]]
        ).tolist()
        self._logits_share = logits_share
        self._scale = 1.0
        self._by_row, self._tiled = _Attention(), _Attention()

    def seconds(self, rows: int, num_logits: int, depth: float) -> float:
        """`depth` is how many cached tokens a row reads, on average."""
        return self._weight_seconds(rows, num_logits) + self._attention(rows).seconds_for(rows * depth)

    def cheapest_rows(self, rows: int, num_logits: int, depth: float) -> int:
        """Deep in a conversation, a whole tile takes less time than half of one."""
        if not _MIN_PADDED_ROWS <= rows < TILE_ROWS or not self._tiled.reads:
            return rows
        return min(rows, TILE_ROWS, key=lambda count: self.seconds(count, num_logits, depth))

    def record(self, rows: int, num_logits: int, depth: float, seconds: float) -> None:
        if rows < TILE_ROWS and (ratio := seconds / self._weight_seconds(rows, num_logits)) < 1:
            self._scale *= ratio ** (1 - _MEMORY)  # the machine was busier at load
        self._attention(rows).record(seconds - self._weight_seconds(rows, num_logits), rows * depth)

    def _weight_seconds(self, rows: int, num_logits: int) -> float:
        return self._scale * self._weights[rows] * (1 - self._logits_share * (1 - num_logits / rows))

    def _attention(self, rows: int) -> _Attention:
        return self._by_row if rows < TILE_ROWS else self._tiled


def measure_costs(context: Context) -> PassCosts:
    """Times a few passes in an empty context, and leaves it empty."""
    seconds_by_rows: dict[int, float] = {}
    # In rounds, so that a moment's disturbance cannot spoil every trial of one size.
    for _ in range(_ROUNDS):
        for rows in _TRIAL_ROWS:
            if seconds_by_rows.get(rows, 0) > _SLOW_SECONDS:
                break
            seconds = _time_pass(context, rows)
            seconds_by_rows[rows] = min(seconds, seconds_by_rows.get(rows, seconds))
            if rows >= 4 and seconds > _SLOW_SECONDS:
                break
    return PassCosts(seconds_by_rows, context.model.logits_share)


def _time_pass(context: Context, rows: int) -> float:
    # The tokens differ, as they do in a text, so that a mixture of experts uses several.
    tokens = [row % context.model.num_tokens for row in range(rows)]
    started = time.perf_counter()
    context.process([Append(0, 0, tokens, rows)])
    seconds = time.perf_counter() - started
    context.cut(0, 0)
    return seconds


def measure_snapshot_seconds(context: Context) -> float:
    """The time that it takes to save a recurrent state. Leaves the context empty."""
    context.process([Append(0, 0, [0], 1)])
    seconds = min(timeit.repeat(lambda: context.save(0, partial=True), number=1, repeat=_ROUNDS))
    context.cut(0, 0)
    return seconds
