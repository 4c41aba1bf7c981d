"""Estimates the memory that a model takes. Its engine decides when it loads, and finds at least this room."""

from dataclasses import dataclass, field

from trunkline_inference.core.embedder import DEFAULT_EMBEDDING_CONTEXT
from trunkline_inference.core.loaded_model import (
    DEFAULT_CONTEXT,
    DRAFTER_WORKING_BYTES,
    PROJECTOR_WORKING_BYTES,
)
from trunkline_inference.models.drafters import DRAFTER_CACHE_BITS, DrafterShape
from trunkline_inference.models.engines import Engine
from trunkline_inference.models.shapes import ModelShape

# A shorter context is no use to an agent, so no engine chooses one by default.
LEAST_CONTEXT = 4096
_CONTEXT_STEP = 1024
# Activations and logits.
_HOST_WORKING_BYTES = 512 * 2**20
# CUDA's own share of each GPU, which is gone before a loader asks what is free.
CUDA_BYTES = 512 * 2**20
# llama.cpp's KV cache beyond one context, and its attention mask for each cell.
_SPARE_CACHE_BYTES = 512 * 2**20
_MASK_BYTES = 2048
# A sliding window is kept with its checkpoints, and with room for one pass.
_WINDOW_COPIES, _PASS_TOKENS = 4, 2048
# A recurrent state, in FP32, is kept with its checkpoints and the copies that roll back draft tokens.
_STATE_COPIES = 8
# Whole layers go to a GPU, so each further one wastes up to one part in this many.
_SPLIT_WASTE = 16

# The rest repeats the loaders' constants, since those import torch or llama.cpp. Tests keep them equal.
_MAX_LOGITS, _SAMPLER_BYTES = 128, 4 * (2**16 + 16)
_V2_SPARE_BYTES, _V2_BATCH_TOKENS, _V2_PAGE = 640 * 2**20, 2048, 128
_V3_SPARE_BYTES, _V3_BATCH_TOKENS, _V3_PAGE = 2**30, 4096, 256
_V3_LANES, _V3_LANE_SHARE = 8, 6
# A lane (a recurrent state slot) has two states at 16 bits, and the inputs that replay draft tokens.
_V3_STATE_BYTES = 6
_LLAMA_MARGIN_BYTES, _LLAMA_BATCH_TOKENS, _LLAMA_SEQUENCES, _LLAMA_HEAD_DRAFT = 2**30, 512, 4, 3
# A state is at 32 bits, beside its convolution's inputs.
_LLAMA_STATE_BYTES = 4.5
# llama.cpp sizes its own graphs. This is a guess, for a batch token and each unit of the hidden size.
_LLAMA_TOKEN_BYTES = 128


def cache_bytes(cached_values: int, cache_bits: int) -> int:
    bits = 16 if cache_bits == 16 else cache_bits + 0.5  # with the scales
    return int(cached_values * bits / 8)


@dataclass(frozen=True)
class MemoryEstimate:
    """The host and GPU memory that a model needs on one engine, as a function of its context."""

    engine: Engine
    weight_bytes: int
    shape: ModelShape
    cache_bits: int = 16
    context: int | None = None  # as configured
    projector_bytes: int = 0  # of the weights
    drafter: DrafterShape = field(default_factory=DrafterShape)

    def host_bytes(self, context: int, workers: int) -> int:
        """The host memory for that many workers. They map the same file, so the weights count once."""
        cells = context + _CONTEXT_STEP  # llama.cpp rounds down
        states = _STATE_COPIES * 4 * self.shape.state_values
        cache = states + self._llama_cpp_cache_bytes(cells)
        # llama.cpp gives one context no more than three quarters of what is free.
        worker = _HOST_WORKING_BYTES + cache + max(cache // 3, min(cache, _SPARE_CACHE_BYTES))
        if self.shape.embeds:  # llama.cpp keeps unused logits for each token of an input
            worker += 4 * context * self.shape.widths.vocabulary
        if self.projector_bytes:  # which is not mapped
            worker += self.projector_bytes + PROJECTOR_WORKING_BYTES
        worker += DRAFTER_WORKING_BYTES * bool(self.drafter.cached_values)
        return self.weight_bytes + self.drafter.weight_bytes - self.projector_bytes + workers * worker

    def gpu_bytes(self, context: int, num_gpus: int) -> int:
        """The free memory in which its loader grants that context, with no weights moved to RAM."""
        held = self.gpu_weight_bytes + self._gpu_cache_bytes(context)
        held += (num_gpus - 1) * held // _SPLIT_WASTE
        projector = PROJECTOR_WORKING_BYTES if self.projector_bytes else 0
        return held + projector + num_gpus * (CUDA_BYTES + self.working_bytes)

    @property
    def gpu_weight_bytes(self) -> int:
        """The weights' bytes on the GPU. Only ExLlamaV2 puts the embeddings there."""
        tensors = self.shape.tensors
        in_ram = 0 if self.engine is Engine.EXLLAMAV2 else tensors.lookup_bytes
        return max(self.weight_bytes - tensors.unloaded_bytes - in_ram, 0) + self.drafter.weight_bytes

    @property
    def working_bytes(self) -> int:
        """The working memory that the loader reserves on each GPU."""
        widths = self.shape.widths
        if self.engine is Engine.LLAMA_CPP:
            graph = _LLAMA_BATCH_TOKENS * _LLAMA_TOKEN_BYTES * widths.hidden
            head = graph if self.shape.draft_values else 0
            return (
                _LLAMA_MARGIN_BYTES + graph + (DRAFTER_WORKING_BYTES if self.drafter.cached_values else head)
            )
        if self.engine is Engine.EXLLAMAV3:
            logits = _MAX_LOGITS * (8 * widths.vocabulary + _SAMPLER_BYTES)
            per_token = (64 + 5 * self.drafter.num_taps) * widths.hidden
            return _V3_SPARE_BYTES + _V3_BATCH_TOKENS * per_token + logits
        per_token = 6 * widths.mlp + (20 + 12 * widths.experts_per_token) * widths.hidden
        per_token += 12 * widths.heads * widths.head_size
        logits = _MAX_LOGITS * (16 * widths.vocabulary + _SAMPLER_BYTES)
        # ExLlamaV2 also holds the largest matrix dequantized, and the RoPE tables.
        tables = 4 * widths.mlp * widths.hidden
        tables += 4 * widths.head_size * (self.context or self.shape.trained_context)
        return _V2_SPARE_BYTES + _V2_BATCH_TOKENS * per_token + logits + tables

    @property
    def contexts(self) -> list[int]:
        """The context lengths that the model may get, the longest first."""
        if self.context:
            return [self.context]
        if self.shape.embeds:
            return [min(self.shape.trained_context, DEFAULT_EMBEDDING_CONTEXT)]
        longest = min(self.shape.trained_context, DEFAULT_CONTEXT)
        shorter = range(LEAST_CONTEXT, longest, _CONTEXT_STEP)
        return [longest, *reversed(shorter)]

    def _gpu_cache_bytes(self, context: int) -> int:
        shape = self.shape
        if self.engine is Engine.EXLLAMAV3:
            return self._exllamav3_cache_bytes(context)
        if self.engine is Engine.EXLLAMAV2:  # its pages hold every layer
            return self._bytes((shape.full_values + shape.sliding_values) * (context + -context % _V2_PAGE))
        num_states = _LLAMA_SEQUENCES * (1 + _LLAMA_HEAD_DRAFT * bool(self._llama_cpp_draft_values))
        states = int(num_states * _LLAMA_STATE_BYTES * shape.state_values)
        return states + self._llama_cpp_cache_bytes(context)

    def _exllamav3_cache_bytes(self, context: int) -> int:
        shape = self.shape
        in_lanes = shape.sliding_values if shape.has_window_lanes else 0
        draft_values = 0 if self.drafter.cached_values else shape.draft_values  # it replaces the MTP head
        paged = shape.full_values + draft_values + shape.sliding_values - in_lanes
        tokens = context + -context % _V3_PAGE + _V3_PAGE  # one page is for padding
        pages = self._bytes(paged * tokens)
        pages += self._bytes(self.drafter.cached_values * tokens, DRAFTER_CACHE_BITS)
        ring = shape.window + -shape.window % _V3_PAGE + 2 * _V3_PAGE
        lane = _V3_STATE_BYTES * shape.state_values + 2 * in_lanes * ring
        if self.context:  # which comes before a second lane
            return pages + lane
        return min(pages + _V3_LANES * lane, (pages + lane) * _V3_LANE_SHARE // (_V3_LANE_SHARE - 1))

    @property
    def _llama_cpp_draft_values(self) -> int:
        return self.drafter.cached_values or self.shape.draft_values  # a drafter replaces the MTP head

    def _llama_cpp_cache_bytes(self, cells: int) -> int:
        shape = self.shape
        kept = min(cells, _WINDOW_COPIES * shape.window + _PASS_TOKENS)
        values = (shape.full_values + self._llama_cpp_draft_values) * cells + shape.sliding_values * kept
        return self._bytes(values) + cells * _MASK_BYTES

    def _bytes(self, cached_values: int, max_bits: int = 16) -> int:
        return cache_bytes(cached_values, min(self.cache_bits, max_bits))
