"""`[models.NAME]`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from trunkline_runtime.config.tables import raise_all

MIN_CONTEXT = 256
_MAX_LAYERS = 9999

_SAMPLING_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]
_Name = Annotated[str, msgspec.Meta(min_length=1)]


class ModelConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    """A model that runs here (`source`), or on workers started elsewhere (`workers`)."""

    source: str | None = None
    workers: str | None = None
    aliases: tuple[_Name, ...] = ()
    context: Annotated[int, msgspec.Meta(ge=MIN_CONTEXT, lt=2**31)] | None = None
    cache_bits: Literal[16, 8, 4] = 16
    # By nvidia-smi's numbers or UUIDs.
    gpus: tuple[Annotated[int, msgspec.Meta(ge=0)] | _Name, ...] = ()
    # These three are for llama.cpp.
    gpu_layers: Annotated[int, msgspec.Meta(ge=0, le=_MAX_LAYERS)] | None = None
    expert_layers_in_ram: Annotated[int, msgspec.Meta(ge=0, le=_MAX_LAYERS)] | Literal["all"] | None = None
    # The vision projector: a path, a file beside the model, or true or false. By default, one if found.
    projector: _Name | bool | None = None
    # A DFlash drafter's source, or true or false for the recommended one. By default, that where it has room.
    draft: _Name | bool | None = None
    template_file: _Name | None = None
    template_variables: dict[str, Any] = {}
    # Codex's system prompt.
    instructions_file: _Name | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0, le=2)] | None = None

    @property
    def places_weights(self) -> bool:
        return self.gpu_layers is not None or self.expert_layers_in_ram is not None

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling keys that are set."""
        return {key: value for key in _SAMPLING_KEYS if (value := getattr(self, key)) is not None}


def complete_models(models: Mapping[str, ModelConfig], folder: Path) -> dict[str, ModelConfig]:
    """The models with their paths anchored at the folder. Raises ValueError."""
    raise_all(_errors(models))
    return {name: _anchored(model, folder) for name, model in models.items()}


def _errors(models: Mapping[str, ModelConfig]) -> Iterator[str]:
    owners = {name: name for name in models}
    for name, model in models.items():
        if not name:
            yield "A model needs a name, as in [models.coder]."
        if bool(model.source) == bool(model.workers):
            yield f"[models.{name}] needs either `source` or `workers`."
        for alias in model.aliases:
            if alias in owners:
                yield f"The alias {alias!r} in [models.{name}] already names {owners[alias]}."
            owners.setdefault(alias, name)


def _anchored(model: ModelConfig, folder: Path) -> ModelConfig:
    files = {"template_file": model.template_file, "instructions_file": model.instructions_file}
    # These two functions raise nothing for an unknown user or a name that is too long.
    paths = {key: folder / os.path.expanduser(path) for key, path in files.items() if path}  # noqa: PTH111
    if model.source and os.path.exists(folder / model.source):  # noqa: PTH110
        paths["source"] = folder / model.source
    for key, name in {"projector": model.projector, "draft": model.draft}.items():
        if isinstance(name, str) and os.path.exists(path := folder / os.path.expanduser(name)):  # noqa: PTH110, PTH111
            paths[key] = path.absolute()
    return msgspec.structs.replace(model, **{key: str(path) for key, path in paths.items()})
