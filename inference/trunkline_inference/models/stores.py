"""The models that are on disk already: in the hub's cache, in Ollama's store and in LM Studio's folder."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from trunkline_inference.models import formats
from trunkline_runtime.config import ModelConfig
from trunkline_runtime.errors import StartupError

HUB, OLLAMA, LM_STUDIO = "Hugging Face", "Ollama", "LM Studio"

# The stores of the service that Ollama's installer makes on Linux, and of the one in Arch's package.
_OLLAMA_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama")
# Newer versions write the first folder, whose names win.
_OLLAMA_MANIFESTS = ("manifests-v2", "manifests")
_OLLAMA_HOSTS = ("registry.ollama.ai", "ollama.com")
_OLLAMA_LAYER = "application/vnd.ollama.image."
_OLLAMA_PARAMETERS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "repeat_penalty": "repetition_penalty",
}
# One entry that cannot be read must not hide the others.
_UNREADABLE = (OSError, ValueError, RecursionError, msgspec.MsgspecError, StartupError)


@dataclass(frozen=True)
class StoredModel:
    name: str
    store: str
    path: Path  # a GGUF's first part, or a folder of safetensors
    size: int
    settings: ModelConfig = field(hash=False)  # the projector, and any sampling that the store has for it


class _Layer(msgspec.Struct, rename="camel"):
    """Ollama's manifest, an entry of a list of manifests, or a layer."""

    media_type: str = ""
    # The pattern keeps a blob's path within the store.
    digest: Annotated[str, msgspec.Meta(pattern=r"\Asha256[:-][0-9a-fA-F]{64}\Z")] | None = None
    layers: "list[_Layer] | None" = None
    manifests: "list[_Layer] | None" = None


def stored_models() -> dict[str, StoredModel]:
    """Each model whose files are all there, by name. Of two with one name, the hub cache's wins."""
    found: dict[str, StoredModel] = {}
    for model in (*_in_hub_cache(), *_in_other_stores()):
        if model.name.isprintable():
            found.setdefault(model.name, model)
    return found


def in_other_store(name: str) -> StoredModel | None:
    """The model of that name that Ollama or LM Studio has, unless the hub's cache has it too."""
    for model in _in_other_stores():
        if model.name in (name, f"{name}:latest", f"{name}:{formats.DEFAULT_QUANTIZATION}"):
            return model if stored_models().get(model.name) == model else None
    return None


def is_within_stores(file: Path) -> bool:
    """Whether a file lies in one of the stores, once its links are followed."""
    from huggingface_hub import constants

    roots = [Path(constants.HF_HUB_CACHE), _lm_studio_folder(), *(s / "blobs" for s in _ollama_stores())]
    return any(file.resolve().is_relative_to(root.resolve()) for root in roots)


def _in_hub_cache() -> Iterator[StoredModel]:
    from trunkline_inference.models import hub, hub_cache

    for source, files in hub.cached_models():
        yield _from_files(str(source), HUB, hub_cache.snapshot_folder(source), files)


def _from_files(name: str, store: str, folder: Path, files: dict[str, int]) -> StoredModel:
    first, size = next(iter(files)), sum(files.values())
    if not formats.is_gguf(first):
        return StoredModel(name, store, folder, size, ModelConfig())
    projector = next((str(folder / file) for file in files if formats.is_projector(file)), None)
    return StoredModel(name, store, folder / first, size, ModelConfig(projector=projector))


def _in_other_stores() -> Iterator[StoredModel]:
    for store in _ollama_stores():
        for manifest in (path for top in _OLLAMA_MANIFESTS for path in _glob(store / top, "*/*/*/*")):
            with contextlib.suppress(*_UNREADABLE):
                yield from _from_manifest(store, manifest)
    for repository in _glob(_lm_studio_folder(), "*/*"):
        with contextlib.suppress(*_UNREADABLE):
            yield from _from_lm_studio(repository)


def _glob(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []


def _ollama_stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip("\"' "):
        return [Path(chosen).absolute()]
    return [Path.home() / ".ollama/models", *map(Path, _OLLAMA_SERVICE_STORES)]


def _from_manifest(store: Path, path: Path) -> Iterator[StoredModel]:
    """Yields nothing for a cloud model, or one that needs more than a GGUF and its projector."""

    def blob(layer: _Layer) -> Path:
        return store / "blobs" / str(layer.digest).replace(":", "-")

    def read(file: Path) -> _Layer:
        return msgspec.json.decode(file.read_bytes(), type=_Layer)

    host, namespace, model, tag = path.parts[-4:]
    owner = [host.replace("%3A", ":"), namespace]
    if host in _OLLAMA_HOSTS:
        owner = [] if namespace == "library" else [namespace]
    whole = read(path)
    # A list has a manifest for each of Ollama's engines, of which only some may be downloaded.
    for manifest in whole.manifests or [whole]:
        if manifest.digest and blob(manifest).exists():
            manifest = read(blob(manifest))
        layers = [(each.media_type.removeprefix(_OLLAMA_LAYER), blob(each)) for each in manifest.layers or ()]
        weights, files = [file for kind, file in layers if kind in ("model", "adapter")], dict(layers)
        if weights == [files.get("model")]:
            projector = files.get("projector")
            size = sum(file.stat().st_size for file in (weights[0], projector) if file)
            sampling = _ollama_sampling(files.get("params"))
            settings = ModelConfig(projector=str(projector) if projector else None, **sampling)
            name = "/".join([*owner, f"{model}:{tag}"])
            yield StoredModel(name, OLLAMA, weights[0], size, settings)


def _ollama_sampling(parameters: Path | None) -> dict[str, Any]:
    given = msgspec.json.decode(parameters.read_bytes(), type=dict[str, Any]) if parameters else {}
    sampling: dict[str, Any] = {}
    for key, setting in _OLLAMA_PARAMETERS.items():
        with contextlib.suppress(msgspec.ValidationError):  # Ollama takes wider ranges
            sampling |= msgspec.convert({setting: given.get(key)}, ModelConfig).sampling
    return sampling


def _lm_studio_folder() -> Path:
    """The folder in LM Studio's settings, or else the one in its home."""
    home = _lm_studio_home()
    with contextlib.suppress(*_UNREADABLE):
        match msgspec.json.decode((home / "settings.json").read_bytes()):
            case {"downloadsFolder": str(folder)} if folder.startswith("/"):
                return Path(folder)
    return home / "models"


def _lm_studio_home() -> Path:
    if chosen := os.environ.get("LMSTUDIO_HOME"):
        return Path(chosen).absolute()
    with contextlib.suppress(*_UNREADABLE):
        if (pointed := Path((Path.home() / ".lmstudio-home-pointer").read_text().strip())).is_absolute():
            return pointed
    older = Path.home() / ".cache/lm-studio"
    return older if os.path.lexists(older) else Path.home() / ".lmstudio"


def _from_lm_studio(folder: Path) -> Iterator[StoredModel]:
    """LM Studio keeps each of the hub's repositories as `publisher/model`, so the names are the hub's."""
    sizes = formats.file_sizes(folder)
    for quantization in formats.quantizations(sizes):
        with contextlib.suppress(StartupError):  # a part is still missing
            names = formats.select_files(sizes, quantization)
            files = {name: sizes[name] for name in formats.with_projector(names, sizes, None, True)}
            yield _from_files(f"{folder.parent.name}/{folder.name}:{quantization}", LM_STUDIO, folder, files)
