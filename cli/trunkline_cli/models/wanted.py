"""Works out which models a command should run, from its arguments and the configuration."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from trunkline_cli.printing import Say
from trunkline_inference.models import stores
from trunkline_inference.models.hardware import Device, detect_hardware
from trunkline_inference.models.sources import Source, default_name, parse_source
from trunkline_runtime.config import Config, ModelConfig
from trunkline_runtime.errors import StartupError, map_naming_all_errors

if TYPE_CHECKING:
    from trunkline_cli.models.engine_choice import Failures


@dataclass(frozen=True)
class WantedModel:
    name: str
    source: Source
    settings: ModelConfig
    is_default: bool = False  # the user did not name it, so another may replace it


def wanted_models(config: Config, model: str | None, context: int | None, say: Say) -> list[WantedModel]:
    """The models to run here: the one named, else the configuration's, else a recommended one."""
    if not model and not config.models and not config.upstreams:
        return [wanted_by_default(detect_hardware().best, ModelConfig(context=context), say)]
    model = next((name for name, entry in config.models.items() if model in entry.aliases), model)
    if model and model not in config.models:
        return [named_model(None, model, ModelConfig(context=context))]
    if model and config.models[model].source is None:
        raise StartupError(f"[models.{model}] runs on workers elsewhere, so it has no source to run here.")
    entries = {
        name: entry for name, entry in config.models.items() if entry.source and (not model or name == model)
    }

    def configured(name: str) -> WantedModel:
        settings = msgspec.structs.replace(entry := entries[name], context=context or entry.context)
        return named_model(name, str(entry.source), settings)

    return map_naming_all_errors(configured, entries)


def named_model(name: str | None, source: str, settings: ModelConfig) -> WantedModel:
    """A model that Ollama or LM Studio has is not downloaded again. The user's settings win over theirs."""
    stored = None if os.path.lexists(source) else stores.in_other_store(source)
    if stored is None:
        parsed = parse_source(source)
        return WantedModel(name or default_name(parsed), parsed, settings)
    theirs = msgspec.to_builtins(stored.settings)
    unset = {key: value for key, value in theirs.items() if getattr(settings, key) is None}
    if settings.projector is True:
        unset["projector"] = stored.settings.projector or True
    return WantedModel(name or source, stored.path, msgspec.structs.replace(settings, **unset))


def wanted_by_default(
    device: Device, settings: ModelConfig, say: Say, failures: "Failures | None" = None
) -> WantedModel:
    # This imports the hub's client, which a server with only upstreams never needs.
    from trunkline_cli.models.engine_choice import default_model

    choice = default_model(device, say, failures or {})
    say(
        f"No model is named. For this machine: {choice.source} "
        f"(about {choice.download_gb} GB; engine: {choice.engine.value}; device: {device.name})."
    )
    settings = msgspec.structs.replace(settings, projector=choice.projector)
    return WantedModel(choice.source, parse_source(choice.source), settings, is_default=True)
