"""A folder's safetensors, as GGUF tensors that are read and quantized one at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np
from numpy.typing import NDArray

from trunkline_inference.backends.llama_cpp.architecture import GgufArchitecture, refusal
from trunkline_runtime.errors import StartupError

# numpy has no bfloat16, and so neither has the safetensors package without torch.
_STORED_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
# Older checkpoints store these, which are no weights.
_CONSTANTS = ("rotary_emb.inv_freq", "embeddings.position_ids")
_UNQUANTIZED_IN_BERT = ("position_embd.weight", "token_types.weight")
_HEADER_SIZE_BYTES = 8
_VALUES_AT_ONCE = 2**20
_Q8_0, _F32 = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.F32


@dataclass(frozen=True)
class Tensor:
    """A GGUF tensor whose data `produce` reads and quantizes on demand."""

    name: str
    shape: tuple[int, ...]
    kind: gguf.GGMLQuantizationType
    produce: Callable[[], NDArray[Any]]

    @property
    def num_bytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))


class _Entry(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Index(msgspec.Struct, frozen=True):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class _Stored:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def rows(self, start: int, end: int) -> NDArray[np.float32]:
        """Reads those rows as FP32. A vector counts as one column."""
        stored_type, width = np.dtype(_STORED_TYPES[self.dtype]), math.prod(self.shape[1:])
        offset = self.offset + start * width * stored_type.itemsize
        values = np.fromfile(self.path, stored_type, (end - start) * width, offset=offset)
        if self.dtype == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(-1, width)

    def halves(self) -> tuple["_Stored", "_Stored"]:
        """The upper and the lower rows."""
        upper = replace(self, shape=(self.shape[0] // 2, *self.shape[1:]))
        upper_bytes = math.prod(upper.shape) * np.dtype(_STORED_TYPES[self.dtype]).itemsize
        return upper, replace(upper, offset=self.offset + upper_bytes)


def plan_tensors(folder: Path, architecture: GgufArchitecture) -> list[Tensor]:
    """Lists the GGUF's tensors, from the files' headers alone."""
    names = gguf.get_tensor_name_map(architecture.kind, architecture.sizes.num_hidden_layers)
    stored = _read_headers(folder)
    if architecture.sizes.tie_word_embeddings:
        stored.pop("lm_head.weight", None)
    elif "lm_head.weight" not in stored:
        # llama.cpp would take the embeddings in its place, without a word.
        raise refusal("it lacks the tensor `lm_head.weight`")
    tensors = []
    for source_name, source in _as_in_llama(stored):
        name, kind = _gguf_name(names, source_name), _kind(source)
        is_rotated = architecture.rotates_neighbours and name.split(".")[-2] in ("attn_q", "attn_k")
        head_size = architecture.head_size if is_rotated else None
        if head_size and source.shape[0] % head_size:
            raise refusal(f"`{source_name}` does not hold heads of size {head_size}")
        tensors.append(Tensor(name, source.shape, kind, partial(_convert, source, kind, head_size)))
    if (divisors := architecture.rope_divisors()) is not None:
        tensors.append(Tensor("rope_freqs.weight", divisors.shape, _F32, divisors.copy))
    return tensors


def plan_bert_tensors(folder: Path, num_layers: int) -> list[Tensor]:
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, num_layers), []
    for source_name, source in _read_headers(folder).items():
        if not source_name.startswith("pooler."):  # an embedding is made without it
            name = _gguf_name(names, source_name)
            kind = _F32 if name in _UNQUANTIZED_IN_BERT else _kind(source)
            tensors.append(Tensor(name, source.shape, kind, partial(_convert, source, kind, None)))
    return tensors


def _gguf_name(names: gguf.TensorNameMap, source_name: str) -> str:
    if name := names.get_name(source_name, try_suffixes=(".weight", ".bias")):
        return name
    raise refusal(f"it has an unknown tensor, `{source_name}`")


def _kind(source: _Stored) -> gguf.GGMLQuantizationType:
    is_blocks = len(source.shape) == 2 and source.shape[1] % gguf.GGML_QUANT_SIZES[_Q8_0][0] == 0
    return _Q8_0 if is_blocks else _F32


def _as_in_llama(stored: dict[str, _Stored]) -> Iterator[tuple[str, _Stored]]:
    """The tensors under Llama's names. Granite has its own for the MLP, and stacks the gate on `up_proj`."""
    for name, tensor in stored.items():
        if "shared_mlp.input_linear" in name:
            for part, half in zip(("mlp.gate_proj", "mlp.up_proj"), tensor.halves(), strict=True):
                yield name.replace("shared_mlp.input_linear", part), half
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), tensor


def _convert(source: _Stored, kind: gguf.GGMLQuantizationType, head_size: int | None) -> NDArray[np.uint8]:
    num_rows, width = source.shape[0], math.prod(source.shape[1:])
    result = np.empty(gguf.quant_shape_to_byte_shape((num_rows, width), kind), np.uint8)
    step = max(_VALUES_AT_ONCE // width, 1)
    for start in range(0, num_rows, step):
        end = min(start + step, num_rows)
        result[start:end] = gguf.quantize(source.rows(start, end), kind).view(np.uint8)
    if head_size is None:
        return result
    # transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours.
    return result.reshape(-1, 2, head_size // 2, result.shape[1]).swapaxes(1, 2).reshape(result.shape)


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    try:
        names = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values()
    except msgspec.DecodeError as error:
        raise _damaged(index) from error
    return [folder / name for name in sorted(set(names))]


def _read_headers(folder: Path) -> dict[str, _Stored]:
    return {name: tensor for path in _weight_files(folder) for name, tensor in _read_header(path).items()}


def _read_header(path: Path) -> dict[str, _Stored]:
    file_size = path.stat().st_size
    with path.open("rb") as file:
        data_start = _HEADER_SIZE_BYTES + int.from_bytes(file.read(_HEADER_SIZE_BYTES), "little")
        if data_start > file_size:
            raise _damaged(path)
        try:
            header = msgspec.json.decode(file.read(data_start - _HEADER_SIZE_BYTES), type=dict[str, Any])
            header.pop("__metadata__", None)
            weights = {name: entry for name, entry in header.items() if not name.endswith(_CONSTANTS)}
            entries = msgspec.convert(weights, dict[str, _Entry])
        except msgspec.DecodeError as error:
            raise _damaged(path) from error
    for name, entry in entries.items():
        if entry.dtype not in _STORED_TYPES:
            raise refusal(f"`{name}` is stored as {entry.dtype}, not {', '.join(_STORED_TYPES)}")
        start, end = entry.data_offsets
        num_bytes = math.prod(entry.shape) * np.dtype(_STORED_TYPES[entry.dtype]).itemsize
        if not entry.shape or not 0 < num_bytes == end - start or data_start + end > file_size:
            raise _damaged(path)
    return {
        name: _Stored(path, data_start + entry.data_offsets[0], entry.dtype, entry.shape)
        for name, entry in entries.items()
    }


def _damaged(path: Path) -> StartupError:
    return StartupError(f"{path} is damaged or cut short. Download it again.")
