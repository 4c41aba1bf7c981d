"""`[models.NAME]`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import msgspec

MIN_CONTEXT = 256


class ModelConfig(msgspec.Struct, frozen=True):
    """A model that runs here (`source`), or on workers started elsewhere (`workers`)."""

    source: str | None = None
    workers: str | None = None
    context: Annotated[int, msgspec.Meta(ge=MIN_CONTEXT)] | None = None
    cache_bits: Literal[16, 8, 4] = 16


def complete_models(models: Mapping[str, ModelConfig], folder: Path) -> dict[str, ModelConfig]:
    """The models with their paths anchored at the folder. Raises ValueError."""
    for name, model in models.items():
        if bool(model.source) == bool(model.workers):
            raise ValueError(f"[models.{name}] needs either `source` or `workers`.")
    return {
        name: msgspec.structs.replace(model, source=str(folder / model.source))
        if model.source and (folder / model.source).exists()
        else model
        for name, model in models.items()
    }
