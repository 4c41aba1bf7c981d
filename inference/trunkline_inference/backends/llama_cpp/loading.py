"""Turns a GGUF file into a model that the worker can run."""

import contextlib
import glob
import importlib.metadata
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trunkline_inference.backends.llama_cpp.backend import LlamaCppBackend
from trunkline_inference.backends.llama_cpp.hardware import find_hardware
from trunkline_inference.backends.llama_cpp.head import has_draft_head, open_context
from trunkline_inference.backends.llama_cpp.model import Model
from trunkline_inference.backends.llama_cpp.sizing import (
    WORKING_BYTES,
    gigabytes,
    measure_footprint,
    plan_cache,
    plan_rows,
)
from trunkline_inference.backends.llama_cpp.tokenizer import GgufTokenizer
from trunkline_inference.disk_cache import files_fingerprint
from trunkline_inference.loaded_model import LoadedModel
from trunkline_runtime.errors import StartupError

_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")


def load(gguf: Path, context: int | None, cache_bits: int = 16) -> LoadedModel:
    """Loads the file, or the first part of a split one. Raises StartupError."""
    # OpenMP keeps a team of threads for each thread that has computed, and waits more slowly once they
    # outnumber the cores. This thread's team ends with it, which leaves the scheduler's alone.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_load, gguf, context, cache_bits).result()


def _load(gguf: Path, context: int | None, cache_bits: int) -> LoadedModel:
    hardware = find_hardware()
    parts = _all_parts(gguf)
    weight_bytes = _size(parts)
    if weight_bytes + WORKING_BYTES > hardware.free_bytes:
        raise StartupError(
            f"{gguf.name} needs at least {gigabytes(weight_bytes + WORKING_BYTES)} of memory, and "
            f"{gigabytes(hardware.free_bytes)} are free. Choose a smaller model or quantization."
        )
    with contextlib.ExitStack() as on_failure:
        model = on_failure.enter_context(contextlib.closing(Model(gguf, has_head=has_draft_head(parts))))
        chat_template, sampling = model.chat_template(), model.sampling()
        tokenizer = GgufTokenizer(model, chat_template)
        footprint = measure_footprint(model, hardware.num_threads, cache_bits)
        plan = plan_cache(footprint, hardware.free_bytes - weight_bytes, model.trained_context, context)
        native = open_context(model, plan.num_cells, plan.num_sequences, hardware.num_threads, cache_bits)
        on_failure.callback(native.close)
        unused_tokens = [token for token, piece in enumerate(tokenizer.vocabulary.pieces) if not piece]
        max_rows = plan_rows(hardware, model.num_weights, model.has_experts())
        # A GPU may lay the cache out otherwise.
        build = importlib.metadata.version("xllamacpp"), hardware.is_gpu, cache_bits, model.has_head
        fingerprint = f"llama.cpp {build} {files_fingerprint(parts)}"
        backend = LlamaCppBackend(native, plan, max_rows, footprint.per_cell, unused_tokens, fingerprint)
        on_failure.pop_all()
    return LoadedModel(backend, tokenizer, chat_template, sampling, "llama.cpp", hardware.description)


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
