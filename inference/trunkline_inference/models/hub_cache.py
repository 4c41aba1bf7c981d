"""What the hub's cache holds, whichever program put it there. Nothing here uses the network."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from trunkline_inference.models.folder import find_chat_template, read_json
from trunkline_inference.models.formats import (
    CONFIG_FILE,
    DEFAULT_QUANTIZATION,
    NGRAM_FILE,
    file_sizes,
    main_weights,
    quantizations,
    select_files,
    text_config,
    with_projector,
)
from trunkline_inference.models.sources import HubSource
from trunkline_runtime.errors import StartupError


def repo_folder(source: HubSource) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{source.repo.replace('/', '--')}")


def blob_folder(source: HubSource) -> Path:
    """Where the repository's files are, also while they arrive. A snapshot only links to them."""
    return repo_folder(source) / "blobs"


def snapshot_folder(source: HubSource) -> Path:
    """The hub cache's folder for that revision, which may not exist."""
    repo = repo_folder(source)
    revision = source.revision or constants.DEFAULT_REVISION
    branch = repo / "refs" / revision
    return repo / "snapshots" / (branch.read_text().strip() if branch.is_file() else revision)


def whole_model(source: HubSource, *, may_guess: bool = False) -> dict[str, int] | None:
    """The files that loading needs, with their sizes, if they themselves show that none is missing.

    A repository's only GGUF cannot be told from the only one that was downloaded: taking it is a guess.
    """
    folder = snapshot_folder(source)
    sizes = file_sizes(folder)
    try:
        names = select_files(sizes, source.quantization)
        if CONFIG_FILE in names and not _has_all_safetensors(folder, names):
            return None
        if CONFIG_FILE not in names and not (source.quantization or may_guess):
            names = select_files(sizes, DEFAULT_QUANTIZATION)
        names = with_projector(names, sizes, source.projector, is_repository=True)
    except StartupError:
        return None
    return {name: sizes[name] for name in names}


def cached_sources() -> Iterator[HubSource]:
    """A source for each branch, and for each GGUF on it, of which the cache has anything."""
    for refs in sorted(Path(constants.HF_HUB_CACHE).glob("models--*/refs")):
        repo = refs.parent.name.removeprefix("models--").replace("--", "/")
        with contextlib.suppress(OSError, ValueError):  # one that cannot be read must not hide the others
            for branch in sorted(file_sizes(refs)):
                revision = None if branch == constants.DEFAULT_REVISION else branch
                names = file_sizes(snapshot_folder(HubSource(repo, None, revision)))
                for quantization in quantizations(names) or [""]:
                    yield HubSource(repo, quantization or None, revision)


def _has_all_safetensors(folder: Path, names: list[str]) -> bool:
    shards = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    weights = main_weights(names)
    for name in weights:
        _, is_split, count = name.removesuffix(".safetensors").rpartition("-of-")
        if is_split and count.isdigit() and sum(f"-of-{count}." in each for each in weights) < int(count):
            return False
    if _has_ngram_file(read_json(folder / CONFIG_FILE)) and NGRAM_FILE not in names:
        return False
    # A quantizer may copy the original's index, which then names none of its files.
    has_shards = shards <= set(names) or shards.isdisjoint(weights)
    return has_shards and "tokenizer.json" in names and find_chat_template(folder) is not None


def _has_ngram_file(config: dict[str, Any]) -> bool:
    """EXL3 keeps an n-gram table out of its shards, and out of their index."""
    match text_config(config):
        case {"quantization_config": {"quant_method": "exl3"}, "ple_layer_ids": [_, *_]}:
            return True
    return False
