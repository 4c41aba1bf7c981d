"""Quantizes plain safetensors to a Q8_0 GGUF, once."""

import contextlib
import glob
import hashlib
import logging
import os
import shutil
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from trunkline_inference.backends.llama_cpp.architecture import read_architecture
from trunkline_inference.backends.llama_cpp.bert import describe_bert, is_bert, read_bert_config
from trunkline_inference.backends.llama_cpp.vocabulary import describe_vocabulary
from trunkline_inference.backends.llama_cpp.weights import Tensor, plan_tensors
from trunkline_inference.core.backend import SamplingSettings
from trunkline_inference.models.folder import find_chat_template, read_json, read_sampling
from trunkline_inference.models.formats import POOLING_FILE
from trunkline_inference.models.hf_tokenizer import load_tokenizer
from trunkline_inference.models.sizes import format_size
from trunkline_runtime.errors import StartupError
from trunkline_runtime.locks import locked

# Increase this whenever the same folder would convert to a different file.
_CONVERTER_VERSION = 3
_SOURCE_PATTERNS = ("*.json", "*.safetensors", "*.jinja", "*/*.jinja", POOLING_FILE)

_log = logging.getLogger(__name__)


def check_config(config: dict[str, Any]) -> None:
    """Raises StartupError, naming the cause, where config.json alone shows that conversion would fail."""
    (read_bert_config if is_bert(config) else read_architecture)(config)


def quantized(folder: Path, cache_dir: Path) -> Path:
    """Gives the folder's GGUF, which is made on first use, and again when it or the folder has changed."""
    folder = folder.resolve()
    stem = _stem(folder)
    try:
        source = _identity(folder)
        if target := _find_intact(cache_dir, stem, source):
            return target
        with locked(cache_dir / f"{stem}.lock"):
            return _find_intact(cache_dir, stem, source) or _make(folder, cache_dir, stem, source)
    except OSError as error:
        # numpy reports a short write with no error number.
        cause = error.strerror or f"the disk is probably full ({error})"
        where = f" ({error.filename})" if error.filename else ""
        raise StartupError(f"Cannot quantize {folder} into {cache_dir}: {cause}{where}.") from error


def forget(folder: Path, cache_dir: Path) -> int:
    """Deletes the folder's GGUF, and returns the bytes that this frees."""
    sizes = {file: file.stat().st_size for file in _versions(cache_dir, _stem(folder.resolve()))}
    for file in sizes:
        file.unlink()
    return sum(sizes.values())


def _stem(folder: Path) -> str:
    return f"{folder.name}-{_digest(str(folder))}"


def _name(file: Path, stem: str, source: str) -> str:
    """A GGUF's name covers its own size and time, so that a file that was cut or written to has another."""
    status = file.stat()
    return f"{stem}-{_digest(f'{source} {status.st_size} {status.st_mtime_ns}')}.gguf"


def _versions(cache_dir: Path, stem: str) -> list[Path]:
    return list(cache_dir.glob(f"{glob.escape(stem)}-*"))


def _find_intact(cache_dir: Path, stem: str, source: str) -> Path | None:
    for file in _versions(cache_dir, stem):
        with contextlib.suppress(FileNotFoundError):  # whoever holds the lock may remove it
            if file.name == _name(file, stem, source):
                return file
    return None


def _make(folder: Path, cache_dir: Path, stem: str, source: str) -> Path:
    # These are damaged, made from earlier states of the folder, or left by a killed conversion.
    for stale in _versions(cache_dir, stem):
        stale.unlink()
    draft = cache_dir / f"{stem}-draft.partial"
    try:
        _convert(folder, draft)
        return draft.replace(cache_dir / _name(draft, stem, source))
    finally:
        draft.unlink(missing_ok=True)


def _identity(folder: Path) -> str:
    files = sorted(path for pattern in _SOURCE_PATTERNS for path in folder.glob(pattern))
    return repr([_CONVERTER_VERSION, *((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files)])


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def _convert(folder: Path, target: Path) -> None:
    config = read_json(folder / "config.json")
    writer, tensors = (describe_bert if is_bert(config) else _describe_decoder)(folder, config)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    needed, free = sum(tensor.num_bytes for tensor in tensors), shutil.disk_usage(target.parent).free
    if needed > free:
        raise StartupError(
            f"The disk is full: quantizing this model takes {format_size(needed)} in {target.parent}, "
            f"where {format_size(free)} are free."
        )
    _log.info("Quantizing the model to Q8_0 (%s); this happens once.", format_size(needed))
    _write(writer, tensors, target)


def _describe_decoder(folder: Path, config: dict[str, Any]) -> tuple[gguf.GGUFWriter, list[Tensor]]:
    architecture = read_architecture(config)
    tensors = plan_tensors(folder, architecture)
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture.kind])
    architecture.describe(writer)
    vocabulary = load_tokenizer(folder).vocabulary
    describe_vocabulary(
        writer, read_json(folder / "tokenizer.json"), vocabulary, architecture.sizes.vocab_size
    )
    if template := find_chat_template(folder):
        writer.add_chat_template(template)
    _describe_sampling(writer, read_sampling(folder))
    return writer, tensors


def _describe_sampling(writer: gguf.GGUFWriter, sampling: SamplingSettings) -> None:
    writer.add_sampling_temp(sampling.temperature)
    writer.add_sampling_top_k(sampling.top_k or 0)
    writer.add_sampling_top_p(sampling.top_p)
    writer.add_sampling_min_p(sampling.min_p)
    writer.add_sampling_penalty_repeat(sampling.repetition_penalty)


def _write(writer: gguf.GGUFWriter, tensors: list[Tensor], path: Path) -> None:
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.num_bytes, tensor.kind)
    with contextlib.closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            writer.write_tensor_data(tensor.produce())
    with path.open("rb") as file:
        os.fsync(file.fileno())
