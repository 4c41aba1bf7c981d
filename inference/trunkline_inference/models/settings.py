"""A model's settings from the configuration, laid over its maker's."""

import dataclasses
from pathlib import Path

from trunkline_inference.loaded_model import LoadedModel
from trunkline_runtime.config import ModelConfig
from trunkline_runtime.files import read_text


def configured_template(settings: ModelConfig) -> str | None:
    return read_text(Path(settings.template_file)) if settings.template_file else None


def configured_instructions(settings: ModelConfig) -> str:
    return read_text(Path(settings.instructions_file)) if settings.instructions_file else ""


def configured(model: LoadedModel, settings: ModelConfig) -> LoadedModel:
    sampling = settings.sampling
    if sampling.get("top_k") == 0:
        sampling["top_k"] = None
    return dataclasses.replace(
        model,
        sampling=dataclasses.replace(model.sampling, **sampling),
        chat_template=configured_template(settings) or model.chat_template,
        template_variables=settings.template_variables,
        instructions=configured_instructions(settings),
    )
