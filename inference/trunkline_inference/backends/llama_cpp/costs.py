"""What a forward pass costs on this machine."""

import time

import numpy as np

from trunkline_inference.backends.llama_cpp.context import MAX_ROWS, Append, Context

# Rows, and how many of them get logits: a decoding step, a draft, and a piece of a prompt.
_TRIALS = ((1, 1), (8, 8), (64, 1))
# No trial is repeated, and no longer one follows, once one has taken this long.
_SLOW_SECONDS = 0.4
_NEWEST_WEIGHT = 0.1


class PassCosts:
    """A curve measured at load, scaled by real passes, which slow down as conversations grow."""

    def __init__(self, seconds_by_rows: dict[int, float]) -> None:
        self._rows = list(seconds_by_rows)
        self._seconds = np.maximum.accumulate(list(seconds_by_rows.values())).tolist()
        # Long passes are bound by arithmetic, so their time grows in proportion.
        self._seconds.append(self._seconds[-1] * MAX_ROWS / self._rows[-1])
        self._rows.append(MAX_ROWS)
        self._scale = 1.0

    def seconds(self, rows: int) -> float:
        return self._scale * float(np.interp(rows, self._rows, self._seconds))

    def record(self, rows: int, seconds: float) -> None:
        self._scale *= (seconds / self.seconds(rows)) ** _NEWEST_WEIGHT


def measure_costs(context: Context) -> PassCosts:
    """Times a few passes in an empty context, and leaves it empty."""
    seconds_by_rows = {}
    for rows, num_logits in _TRIALS:
        seconds = _time_pass(context, rows, num_logits)
        if seconds < _SLOW_SECONDS:
            seconds = min(seconds, _time_pass(context, rows, num_logits))
        seconds_by_rows[rows] = seconds
        if rows > 1 and seconds > _SLOW_SECONDS:
            break
    return PassCosts(seconds_by_rows)


def _time_pass(context: Context, rows: int, num_logits: int) -> float:
    # The tokens differ, as they do in a text, so that a mixture of experts uses several.
    tokens = [row % context.model.num_tokens for row in range(rows)]
    started = time.perf_counter()
    context.process([Append(0, 0, tokens, num_logits)])
    seconds = time.perf_counter() - started
    context.cut(0, 0)
    return seconds
