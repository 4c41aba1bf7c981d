"""Turns a GGUF file into a model that the worker can run."""

import contextlib
import dataclasses
import glob
import importlib.metadata
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trunkline_inference.backends.llama_cpp import huge_pages
from trunkline_inference.backends.llama_cpp.backend import LlamaCppBackend
from trunkline_inference.backends.llama_cpp.drafter import DrafterModel, open_context
from trunkline_inference.backends.llama_cpp.hardware import ComputeDevice, find_hardware
from trunkline_inference.backends.llama_cpp.head import has_draft_head
from trunkline_inference.backends.llama_cpp.model import GgufModel, Placement
from trunkline_inference.backends.llama_cpp.offload import (
    Offload,
    configured_placement,
    describe,
    plan_offload,
)
from trunkline_inference.backends.llama_cpp.projector import Projector
from trunkline_inference.backends.llama_cpp.sizing import (
    WORKING_BYTES,
    CachePlan,
    Footprint,
    gpu_checkpoints,
    measure_footprint,
    plan_batch_tokens,
    plan_cache,
)
from trunkline_inference.backends.llama_cpp.tokenizer import GgufTokenizer
from trunkline_inference.core.loaded_model import (
    DRAFTER_WORKING_BYTES,
    PROJECTOR_WORKING_BYTES,
    DrafterOptions,
    GgufOptions,
    LoadedModel,
)
from trunkline_inference.models.folder import files_fingerprint
from trunkline_inference.models.gguf_drafters import GgufDrafter, read_gguf_drafter
from trunkline_inference.models.host import free_host_bytes
from trunkline_inference.models.sizes import format_size
from trunkline_runtime.errors import StartupError

log = logging.getLogger(__name__)

_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")
_STATE_FORMAT = 2


def load(
    gguf: Path,
    context: int | None,
    cache_bits: int = 16,
    options: GgufOptions | None = None,
    drafter: DrafterOptions | None = None,
) -> LoadedModel:
    """Loads the file, or the first part of a split one. Raises StartupError."""
    settings = read_gguf_drafter(drafter.path, gguf) if drafter else None
    # OpenMP keeps a team of threads for each thread that has computed, and waits more slowly once they
    # outnumber the cores. This thread's team ends with it, which leaves the scheduler's alone.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(
            _load_with_optional_projector, gguf, context, cache_bits, options or GgufOptions(), settings
        ).result()


def _load_with_optional_projector(
    gguf: Path, context: int | None, cache_bits: int, options: GgufOptions, draft: GgufDrafter | None
) -> LoadedModel:
    """Loads the model, and retries without the projector if that was found and not asked for."""
    try:
        return _load(gguf, context, cache_bits, options, draft)
    except StartupError as error:
        if options.needs_projector or not options.projector:
            raise
        reason = str(error)
    model = _load(gguf, context, cache_bits, dataclasses.replace(options, projector=None), draft)
    log.warning(
        "The model takes no images, since it does not load with %s. %s", options.projector.name, reason
    )
    return model


def _load(
    gguf: Path, context: int | None, cache_bits: int, options: GgufOptions, draft: GgufDrafter | None
) -> LoadedModel:
    hardware = find_hardware(may_use_gpu=options.gpu_layers != 0)
    parts = _all_parts(gguf)
    has_head = not draft and has_draft_head(parts)  # a drafter takes its place
    projector_files = {options.projector} if options.projector else set()
    drafter_files = _all_parts(draft.path) if draft else set()
    beside_bytes = _size(projector_files | drafter_files) + PROJECTOR_WORKING_BYTES * bool(projector_files)
    beside_bytes += DRAFTER_WORKING_BYTES * bool(draft)
    weight_bytes, offload = _size(parts) + beside_bytes, None
    if hardware.is_discrete:
        drafter_values = draft.cached_values if draft else 0
        offload = plan_offload(gguf, has_head, context, cache_bits, options, beside_bytes, drafter_values)
    else:
        _check_room(gguf, weight_bytes, hardware)
    if hardware.is_gpu:
        placement = offload.placement if offload else configured_placement(options)
    else:
        placement = Placement(gpu_layers=0, is_copied=huge_pages.is_worth_copying(_size(parts)))
    with contextlib.ExitStack() as on_failure:
        model = on_failure.enter_context(
            contextlib.closing(GgufModel(gguf, has_head=has_head, placement=placement))
        )
        chat_template, sampling = model.chat_template(), model.sampling()
        tokenizer = GgufTokenizer(model, chat_template)
        projector = drafter = None
        if draft:
            drafter = DrafterModel(draft, model, hardware.is_gpu)
            on_failure.callback(drafter.close)
        if options.projector:
            projector = Projector(options.projector, model, hardware.num_threads, hardware.is_gpu)
            on_failure.callback(projector.close)
        footprint = measure_footprint(model, hardware.num_threads, cache_bits, drafter)
        if offload:
            plan = _gpu_plan(offload, footprint)
        else:
            plan = plan_cache(footprint, hardware.free_bytes - weight_bytes, model.trained_context, context)
        native = open_context(
            model, plan.num_cells, plan.num_sequences, hardware.num_threads, cache_bits, drafter
        )
        on_failure.callback(native.close)
        unused_tokens = [token for token, piece in enumerate(tokenizer.vocabulary.pieces) if not piece]
        max_batch_tokens = plan_batch_tokens(hardware, model.num_weights, model.has_experts())
        # A GPU may use another KV cache layout.
        build = _STATE_FORMAT, importlib.metadata.version("xllamacpp"), hardware.is_gpu, cache_bits, has_head
        fingerprint = f"llama.cpp {build} {files_fingerprint(parts | projector_files | drafter_files)}"
        backend = LlamaCppBackend(
            native, plan, max_batch_tokens, footprint.per_cell, unused_tokens, fingerprint, projector
        )
        on_failure.pop_all()
    device = hardware.description + (describe(placement, model) if hardware.is_gpu else "")
    return LoadedModel(backend, tokenizer, chat_template, sampling, "llama.cpp", device)


def _check_room(gguf: Path, weight_bytes: int, hardware: ComputeDevice) -> None:
    if weight_bytes + WORKING_BYTES > hardware.free_bytes:
        raise StartupError(
            f"{gguf.name} needs at least {format_size(weight_bytes + WORKING_BYTES)} of memory, and "
            f"{format_size(max(hardware.free_bytes, 0))} are free. Choose a smaller model or quantization."
        )


def _gpu_plan(offload: Offload, footprint: Footprint) -> CachePlan:
    num_checkpoints = gpu_checkpoints(footprint, offload.num_sequences, free_host_bytes())
    return CachePlan(offload.context, offload.num_cells, offload.num_sequences, num_checkpoints)


def _all_parts(gguf: Path) -> set[Path]:
    parts = {gguf}
    if split := _FIRST_PART.fullmatch(gguf.name):
        parts.update(gguf.parent.glob(f"{glob.escape(split[1])}-?????-of-{split[2]}.gguf"))
    return parts


def _size(parts: set[Path]) -> int:
    try:
        return sum(part.stat().st_size for part in parts)
    except OSError as error:
        raise StartupError(f"Cannot read {error.filename}: {error.strerror}.") from error
