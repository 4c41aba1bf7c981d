"""Loads a model folder onto the GPU, and gives the rest of its memory to the cache."""

import logging
from pathlib import Path

import torch

from trunkline_inference.backends.exllamav2.backend import ExLlamaV2Backend
from trunkline_inference.backends.exllamav2.cache import CACHE_BITS, Cache, PageLayout
from trunkline_inference.backends.exllamav2.checkpoint import Checkpoint
from trunkline_inference.backends.exllamav2.gpu import Gpu
from trunkline_inference.backends.exllamav2.routing import route_products
from trunkline_inference.backends.exllamav2.runner import Limits
from trunkline_inference.backends.exllamav2.sampling import STATE_WIDTH, Sampler
from trunkline_inference.backends.exllamav2.support import Architecture, read_architecture
from trunkline_inference.backends.exllamav2.transformer import Transformer
from trunkline_inference.folder_tokenizer import load_tokenizer
from trunkline_inference.loaded_model import DEFAULT_CONTEXT, LoadedModel
from trunkline_inference.model_folder import read_chat_template, read_json, read_sampling
from trunkline_inference.scheduler import MAX_RUNNING
from trunkline_runtime.errors import StartupError

ENGINE = "ExLlamaV2"
# With room for less than this, a model does not fit in any useful sense.
MIN_CONTEXT = 4096
# For graphs, cuBLAS, the kernels' code and what the allocator cannot reuse.
_SPARE_BYTES = 640 << 20

log = logging.getLogger(__name__)


def load(folder: Path, context: int | None, cache_bits: int = 16) -> LoadedModel:
    """Raises StartupError with the cause if it cannot."""
    if not torch.cuda.is_available():
        raise StartupError(f"{ENGINE} needs an NVIDIA GPU, and torch {torch.__version__} finds none.")
    return load_onto(Gpu(), folder, context, Limits(), cache_bits)


def load_onto(
    gpu: Gpu, folder: Path, context: int | None, limits: Limits, cache_bits: int = 16
) -> LoadedModel:
    config = read_json(folder / "config.json")
    if not config:
        raise StartupError(f"The model in {folder} has no config.json.")
    architecture = read_architecture(config)
    if context is not None and context > architecture.rope.context:
        raise StartupError(
            f"context is {context}, but this model allows {architecture.rope.context} at most."
        )
    layout = PageLayout(len(architecture.windows), architecture.heads, limits.page_size, cache_bits)
    tokenizer, template, sampling = load_tokenizer(folder), read_chat_template(folder), read_sampling(folder)
    pieces = tokenizer.vocabulary.pieces
    if len(pieces) > architecture.vocab_size:
        raise StartupError(f"The tokenizer has {len(pieces)} tokens, the model {architecture.vocab_size}.")
    longest = context or min(DEFAULT_CONTEXT, architecture.rope.context)
    free_at_first = gpu.free_bytes()
    try:
        checkpoint = Checkpoint(folder, gpu.device, gptq_true_zeros=architecture.gptq_true_zeros)
        model = Transformer(checkpoint, architecture, longest)
        # A mixture runs outside graphs, where launching our kernels would cost more than they save.
        if limits.tensor_cores and not architecture.experts:
            route_products(checkpoint.quantized, limits.buckets, gpu)
        room = gpu.free_bytes() - _working_bytes(architecture, limits)
        # A small model on a large GPU stops at a full context for each sequence of the largest batch.
        useful = min(MAX_RUNNING, limits.max_logits) * -(-longest // limits.page_size)
        num_pages = min(useful, max(0, room) // layout.page_bytes)
        cache = _allocate_cache(gpu, layout, num_pages, context or min(MIN_CONTEXT, longest))
        capacity = num_pages * limits.page_size
        backend = ExLlamaV2Backend(model, cache, Sampler(pieces, gpu), min(longest, capacity), limits, gpu)
    except RuntimeError as error:
        # torch, CUDA and the extension each have their own type for it.
        if "out of memory" not in str(error):
            raise
        raise StartupError(
            f"The model does not fit the {free_at_first / 2**30:.1f} GiB free on the {gpu.name}. "
            "Choose a smaller one, or fewer bits."
        ) from error
    log.info("The cache holds %d tokens, and one conversation up to %d.", capacity, backend.context)
    return LoadedModel(backend, tokenizer, template, sampling, ENGINE, gpu.name)


def _allocate_cache(gpu: Gpu, layout: PageLayout, num_pages: int, needed: int) -> Cache:
    if (capacity := num_pages * layout.page_size) < needed:
        settings = "`context` or `cache_bits`" if layout.bits > min(CACHE_BITS) else "`context`"
        advice = f"Lower {settings}, or choose" if capacity else "Choose"
        raise StartupError(
            f"A context of {needed} does not fit: beside the model, the {gpu.name} has room for {capacity} "
            f"tokens. {advice} a smaller model."
        )
    return Cache(layout, num_pages, gpu)


def _working_bytes(architecture: Architecture, limits: Limits) -> int:
    """A generous count of what the largest step and its sampling hold at once."""
    hidden, heads, experts = architecture.hidden_size, architecture.heads, architecture.experts
    per_row = 6 * architecture.mlp_width + 12 * hidden + 12 * heads.num_query * heads.dim
    if experts:
        per_row += 12 * experts.per_token * hidden
    per_logit = 16 * architecture.vocab_size + 4 * STATE_WIDTH
    return _SPARE_BYTES + limits.max_rows * per_row + limits.max_logits * per_logit
