"""Which of a repository's or folder's files make up the model, and what format they have."""

import enum
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from trunkline_runtime.errors import StartupError

CONFIG_FILE = "config.json"
DEFAULT_QUANTIZATION = "Q4_K_M"
# ExLlamaV3 reads this table's rows from the disk as it needs them.
NGRAM_FILE = "ngram_embedding.safetensors"

# These say how a sentence-transformers model makes its embeddings.
MODULES_FILE, POOLING_FILE = "modules.json", "1_Pooling/config.json"

_MODELOPT_FILE = "hf_quant_config.json"
_SIDE_FILES = (
    CONFIG_FILE,
    MODULES_FILE,
    POOLING_FILE,
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    _MODELOPT_FILE,
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
)
# Tensor files that add to a model, and those that are no part of one: calibration data and adapters.
_ADDITION = re.compile(r"ngram_embedding|mtp|vision")
_UNREAD = re.compile(r"cal_(trace|data)|adapter_model")
# Some makers add a second copy of the weights for their own runtime.
_SECOND_COPY = "consolidated"
_GGUF_ENDING = re.compile(r"(-\d{5}-of-(?P<parts>\d{5}))?\.gguf$", re.IGNORECASE)
_GGUF_COMPANION = re.compile(r"mmproj|^imatrix|^mtp-", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(?<![^-._/])((UD-)?([IT]?Q\d\w*|B?F16|F32|MXFP4\w*))$", re.IGNORECASE)

_PROJECTOR = re.compile(r"[-._]?mmproj[-._]?(model)?", re.IGNORECASE)
_PROJECTOR_PRECISIONS = ("F16", "BF16", "Q8_0", "F32")


class Format(enum.Enum):
    GGUF = "GGUF"
    EXL2 = "EXL2"
    EXL3 = "EXL3"
    GPTQ = "GPTQ"
    PLAIN = "safetensors"


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def file_sizes(folder: Path) -> dict[str, int]:
    """The size of each file in a folder or below it, by its relative path."""
    return {
        str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()
    }


def gguf_parts(name: str, names: Collection[str]) -> list[str]:
    """All parts of the GGUF that `name` belongs to, the first one first."""
    ending = _GGUF_ENDING.search(name)
    if not ending or not ending["parts"]:
        return [name]
    stem, count = name[: ending.start()], int(ending["parts"])
    parts = [f"{stem}-{part:05}-of-{count:05}.gguf" for part in range(1, count + 1)]
    if absent := [part for part in parts if part not in names]:
        raise StartupError(f"The model's part {absent[0]} is missing.")
    return parts or [name]


def select_files(names: Collection[str], quantization: str | None) -> list[str]:
    """The files that loading needs: one GGUF's parts, or the safetensors with their side files."""
    tensors = _tensor_files(names)
    if main_weights(tensors) and CONFIG_FILE in names and not quantization:
        return [*tensors, *(name for name in _SIDE_FILES if name in names)]
    if ggufs := _ggufs(names):
        return gguf_parts(ggufs[_choose_gguf(ggufs, quantization)], names)
    if quantization:
        raise StartupError(f"It has no GGUF files for `:{quantization}` to pick from. `@` names a branch.")
    raise StartupError(
        f"It has neither a GGUF file nor safetensors with a {CONFIG_FILE}. "
        "An EXL2 or EXL3 repository keeps each size on a branch: name one, as in org/repo@4.0bpw."
    )


def _tensor_files(names: Collection[str]) -> list[str]:
    """The ExLlamas look for tensors in every such file of the folder, whatever an index says."""
    found = sorted(
        name
        for name in names
        if name.endswith(".safetensors") and "/" not in name and not _UNREAD.match(name)
    )
    first_copy = [name for name in found if not name.startswith(_SECOND_COPY)]
    return first_copy if main_weights(first_copy) else found


def main_weights(names: Collection[str]) -> list[str]:
    """Of a model's files, those that hold its layers."""
    return [name for name in names if name.endswith(".safetensors") and not _ADDITION.match(name)]


def is_projector(name: str) -> bool:
    return is_gguf(name) and bool(_PROJECTOR.search(PurePosixPath(name).name))


def with_projector(
    files: list[str], names: Collection[str], choice: str | bool | None, is_repository: bool
) -> list[str]:
    """Appends a GGUF's vision projector to its files. `choice` is the model's `projector` setting."""
    if choice is False or CONFIG_FILE in files:
        return files
    if isinstance(choice, str):
        if choice not in names:
            raise StartupError(f"`projector` names {choice}, which is no file here or beside the model.")
        return [*files, choice]
    model = _model_name(files[0])
    projectors = {name: _model_name(name) for name in sorted(filter(is_projector, names))}
    found = [name for name, own in projectors.items() if own == model]
    # In a folder of many models, another model's projector may load and produce garbage.
    if not found and is_repository:
        found = list(projectors)
    elif not found and {_model_name(name) for name in _ggufs(names).values()} == {model}:
        found = [name for name, own in projectors.items() if model.startswith(own)]
    if choice and not found:
        raise StartupError("It has no projector (mmproj) beside it. Set `projector` to one's path.")
    ranks = {label: rank for rank, label in enumerate(_PROJECTOR_PRECISIONS)}
    found.sort(key=lambda name: ranks.get(_label(_GGUF_ENDING.sub("", name)).upper(), len(ranks)))
    return [*files, *found[:1]]


def _model_name(name: str) -> str:
    """What the files of one model have in common, whatever their quantization."""
    stem = _PROJECTOR.sub("-", _GGUF_ENDING.sub("", PurePosixPath(name).name)).strip("-._")
    return _QUANTIZATION.sub("", stem).strip("-._").lower()


def quantizations(names: Collection[str]) -> list[str]:
    """What can follow a `:` to pick each of these GGUFs."""
    return sorted(set(map(_label, _ggufs(names))))


def _ggufs(names: Collection[str]) -> dict[str, str]:
    """One file of each model, by the name that its parts share."""
    return {
        _GGUF_ENDING.sub("", name): name
        for name in sorted(names)
        if is_gguf(name) and not _GGUF_COMPANION.search(PurePosixPath(name).name)
    }


def _label(stem: str) -> str:
    return found[1] if (found := _QUANTIZATION.search(stem)) else stem


def _choose_gguf(stems: Collection[str], quantization: str | None) -> str:
    if len(stems) == 1 and not quantization:
        return next(iter(stems))
    labels = {stem: _label(stem) for stem in stems}
    wanted = _GGUF_ENDING.sub("", quantization or DEFAULT_QUANTIZATION).lower()
    for spelling in (wanted, f"ud-{wanted}"):
        matches = [stem for stem in stems if spelling in (labels[stem].lower(), stem.lower())]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise StartupError(f"It has several such GGUF files. Name one of: {', '.join(matches)}.")
    raise StartupError(
        f"It has no {quantization or DEFAULT_QUANTIZATION} GGUF. "
        f"Name one of: {', '.join(sorted(set(labels.values())))}."
    )


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens config.json, in which a multimodal model nests its text model's settings."""
    inner = config.get("text_config")
    return {**config, **(inner if isinstance(inner, dict) else {})}


def is_mlx(config: Mapping[str, Any]) -> bool:
    return "quantization" in config


def safetensors_format(config: Mapping[str, Any], names: Collection[str]) -> Format:
    """Reads the format from config.json, and refuses by name those that no engine here loads."""
    quantization = config.get("quantization_config") or text_config(config).get("quantization_config")
    stated = quantization if isinstance(quantization, dict) else {}
    method = stated.get("quant_method")
    if method == "exl2":
        return Format.EXL2
    if method == "exl3":
        return Format.EXL3
    if method == "gptq" or (method is None and "quantize_config.json" in names):
        return Format.GPTQ
    if method is None and is_mlx(config):
        method = "MLX"
    if method is None and _MODELOPT_FILE in names:
        method = "modelopt"
    if method or quantization:
        name = str(method).upper() if method else "an unnamed format"
        # ModelOpt and compressed-tensors each hold several formats.
        if kind := stated.get("quant_algo") or stated.get("format"):
            name += f" ({kind})"
        raise StartupError(f"Its weights are quantized as {name}, which Trunkline cannot load.")
    # Early EXL2 conversions left config.json as it was, and only their file names tell.
    return Format.EXL2 if any(name.startswith("output") for name in names) else Format.PLAIN
