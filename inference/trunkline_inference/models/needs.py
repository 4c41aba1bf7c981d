"""Estimates the memory that a model takes. Its engine decides when it loads, and finds at least this room."""

from dataclasses import dataclass

from trunkline_inference.loaded_model import DEFAULT_CONTEXT, PROJECTOR_WORKING_BYTES
from trunkline_inference.models.engines import Engine
from trunkline_inference.models.shapes import Shape

# Less than this is no use to an agent, so no engine chooses it unasked.
LEAST_CONTEXT = 4096
_CONTEXT_STEP = 1024
# Activations and logits; on a GPU also CUDA itself, its graphs and its kernels.
_HOST_WORKING_BYTES = 512 * 2**20
_GPU_WORKING_BYTES = 3584 * 2**20
# llama.cpp's cells beyond one context, and its attention mask for each cell.
_SPARE_CACHE_BYTES = 512 * 2**20
_MASK_BYTES = 2048
# A window is kept with its checkpoints, and with room for one pass.
_WINDOW_COPIES, _PASS_TOKENS = 4, 2048
# A recurrent state, in 32-bit numbers, is kept with its checkpoints and what undoes a draft.
_STATE_COPIES = 8


@dataclass(frozen=True)
class Needs:
    engine: Engine
    weight_bytes: int
    shape: Shape
    cache_bits: int = 16
    context: int | None = None  # as configured
    projector_bytes: int = 0  # of the weights

    def host_bytes(self, context: int, workers: int) -> int:
        """A model's workers map the same file, so its weights count once."""
        cells = context + _CONTEXT_STEP  # llama.cpp rounds down
        cache = self._cache_bytes(cells) + cells * _MASK_BYTES
        # llama.cpp gives one context no more than three quarters of what is free.
        worker = _HOST_WORKING_BYTES + cache + max(cache // 3, min(cache, _SPARE_CACHE_BYTES))
        if self.projector_bytes:  # which is not mapped
            worker += self.projector_bytes + PROJECTOR_WORKING_BYTES
        return self.weight_bytes - self.projector_bytes + workers * worker

    def gpu_bytes(self, context: int, num_gpus: int) -> int:
        working = num_gpus * _GPU_WORKING_BYTES + bool(self.projector_bytes) * PROJECTOR_WORKING_BYTES
        # A quarter more, for other conversations' states and a draft head's cache.
        return self.weight_bytes + working + self._cache_bytes(context) * 5 // 4

    @property
    def contexts(self) -> list[int]:
        """Those that the model may get, the longest first."""
        if self.context:
            return [self.context]
        longest = min(self.shape.trained_context, DEFAULT_CONTEXT)
        shorter = range(LEAST_CONTEXT, longest, _CONTEXT_STEP)
        return [longest, *reversed(shorter)]

    def _cache_bytes(self, context: int) -> int:
        shape = self.shape
        kept = min(context, _WINDOW_COPIES * shape.window + _PASS_TOKENS)
        if self.engine is Engine.EXLLAMAV2:  # its pages hold every layer
            kept = context
        bits = 16 if self.cache_bits == 16 else self.cache_bits + 0.5  # with the scales
        states = _STATE_COPIES * 4 * shape.state_values
        return states + int((shape.full_values * context + shape.sliding_values * kept) * bits / 8)
