"""Pauses drafting while it gains nothing, since planning drafts is a good part of a quick pass."""

# About what planning one pass's drafts costs the host, with the cold caches that a pass on a CPU leaves.
_PLANNING_SECONDS = 2e-4
_PATIENCE = 16  # plans in a row that do not repay that
# A copy that starts in a pause is found only after it, so a slow pass is never skipped.
_MAX_PAUSE_SECONDS, _MAX_PAUSE_PASSES = 0.04, 4


class Backoff:
    """Decides which passes go without a plan. Between two pauses there is always one with a plan."""

    def __init__(self) -> None:
        self._num_fruitless = 0
        self._pause = 0

    def skips(self, has_prefill: bool) -> bool:
        """Call it once for each pass. A prefill ends the pause, since it brings new text to copy."""
        is_paused = self._pause > 0 and not has_prefill
        self._pause = self._pause - 1 if is_paused else 0
        return is_paused

    def record(self, pass_seconds: float, speedup: float) -> None:
        """Takes the price of a pass without drafts, and how many times faster the plan should make it."""
        is_fruitless = (speedup - 1) * pass_seconds < _PLANNING_SECONDS
        self._num_fruitless = self._num_fruitless + 1 if is_fruitless else 0
        if self._num_fruitless >= _PATIENCE:
            self._pause = int(min(_MAX_PAUSE_SECONDS / pass_seconds, _MAX_PAUSE_PASSES))
