"""A backend that computes nothing, but keeps pages and quotes a GPU's costs."""

from collections.abc import Sequence

from trunkline_inference.backend import Choice, Span
from trunkline_inference.pages import PageTable

# Estimates for Qwen3-8B at 4 bits on an H100, at 16k tokens of context. A pass reads the weights (1.2 ms),
# the head (0.4) and the cache (0.8). On tensor cores, 200 rows add 2.3 ms.
PASS_SECONDS = 2.4e-3
ROW_SECONDS = 2.3e-3 / 200

_PAGE_SIZE = 256


class WeightlessBackend(PageTable):
    context = 1 << 20
    max_rows = 2048
    max_logits = 128
    rewinds = True
    idle_slots_cost_time = False
    token_bytes = 0

    def __init__(self) -> None:
        super().__init__(4 * self.context // _PAGE_SIZE, _PAGE_SIZE, lambda source, target: None)

    def cost(self, rows: int) -> float:
        return PASS_SECONDS + ROW_SECONDS * rows

    def checkpoint(self, slot: int) -> None:
        pass

    def forward(self, spans: Sequence[Span]) -> None:
        for span in spans:
            self.append(span.slot, len(span.tokens))

    def pick(self, choices: Sequence[Sequence[Choice]]) -> list[list[int]]:
        """It has no logits: the replay supplies every token."""
        return [[] for _ in choices]

    def close(self) -> None:
        pass
