"""Which models a command means."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from trunkline_inference.models import engines
from trunkline_inference.models.hardware import detect_hardware
from trunkline_inference.models.recommended import recommend
from trunkline_inference.models.sources import Source, default_name, parse_source
from trunkline_runtime.config import Config, ModelConfig
from trunkline_runtime.errors import StartupError

Say = Callable[[str], None]


@dataclass(frozen=True)
class WantedModel:
    name: str
    source: Source
    settings: ModelConfig


def wanted_models(config: Config, model: str | None, context: int | None, say: Say) -> list[WantedModel]:
    """The models to run here: the one named, else the configuration's, else a recommended one."""
    if not model and not config.models and not config.upstreams:
        model = _recommended_source(say)
    model = next((name for name, entry in config.models.items() if model in entry.aliases), model)
    if model and model not in config.models:
        source = parse_source(model)
        return [WantedModel(default_name(source), source, ModelConfig(context=context))]
    if model and config.models[model].source is None:
        raise StartupError(f"[models.{model}] runs on workers elsewhere, so it has no source to run here.")
    return [
        WantedModel(
            name, parse_source(entry.source), msgspec.structs.replace(entry, context=context or entry.context)
        )
        for name, entry in config.models.items()
        if entry.source is not None and (not model or name == model)
    ]


def _recommended_source(say: Say) -> str:
    device = detect_hardware().best
    choice = recommend(device)
    say(
        f"No model is named. For this machine: {choice.source} "
        f"(about {choice.download_gb} GB; engine: {choice.engine.value}; device: {device.name})."
    )
    engines.check_prerequisites(choice.engine, device)
    return choice.source
