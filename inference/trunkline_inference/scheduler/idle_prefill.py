"""The queue of forecasts: prefixes of prompts to come, which are prefilled while no request is there."""

from collections.abc import Sequence

from trunkline_inference.core.backend import Backend
from trunkline_inference.core.sequence import SequenceState
from trunkline_inference.kv_cache.prefix import MIN_WORTHWHILE_TOKENS
from trunkline_inference.kv_cache.prefix_cache import EXPENDABLE_TOKENS, PrefixMatch

MAX_FORECASTS = 32
# A request waits for the step that is under way, so that is kept to about this long.
_STEP_SECONDS = 0.25
# A chunk is halved only if that cuts its time to this share, since an engine may pad it to a whole tile.
_HALVED_SHARE = 0.75


class Forecasts:
    """The newest goes first, since its user is the likeliest to come back."""

    def __init__(self) -> None:
        self._stack: list[SequenceState] = []

    @property
    def next(self) -> SequenceState | None:
        return self._stack[-1] if self._stack else None

    def add(self, sequences: Sequence[SequenceState]) -> None:
        """Takes one conversation's forecasts, the likeliest first, in place of its earlier ones."""
        for sequence in sequences:
            self.drop_conversation(sequence)
        self._stack = [*self._stack, *reversed(sequences)][-MAX_FORECASTS:]

    def drop_conversation(self, sequence: SequenceState) -> None:
        self._stack = [each for each in self._stack if not each.outlook.continues(sequence.outlook)]

    def remove(self, sequence: SequenceState) -> None:
        self._stack = [each for each in self._stack if each is not sequence]

    def clear(self) -> None:
        self._stack.clear()


def is_worth_prefilling(forecast: SequenceState, match: PrefixMatch) -> bool:
    """False if the prompt can go on from a turn's own KV cache with little prefill. That spares a copy."""
    source, num_new_tokens = match.source, forecast.num_input_tokens - match.num_reusable_tokens
    if source is None:
        return num_new_tokens > 0
    if source.outlook.is_forecast:
        return True
    goes_on = source.length - match.num_reusable_tokens <= EXPENDABLE_TOKENS
    return num_new_tokens >= (MIN_WORTHWHILE_TOKENS if goes_on else 1)


def idle_chunk_tokens(backend: Backend) -> int:
    size = backend.max_batch_tokens
    while size > 1 and (seconds := backend.cost(size)) > _STEP_SECONDS:
        if backend.cost(size // 2) > _HALVED_SHARE * seconds:
            break
        size //= 2
    return size
