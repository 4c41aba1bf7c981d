"""What an engine's `load` hands to the worker."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trunkline_inference.backend import Backend, SamplingSettings
from trunkline_inference.tokenizer import Tokenizer

# With no `context` set, a model gets this much, or less where its training or the memory allows no more.
DEFAULT_CONTEXT = 65536


@dataclass(frozen=True)
class LoadedModel:
    backend: Backend
    tokenizer: Tokenizer
    chat_template: str
    sampling: SamplingSettings  # the maker's defaults
    engine: str
    device: str
    # From the configuration, for every rendering of the template.
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    # From the configuration: Codex's system prompt. Empty for Trunkline's own.
    instructions: str = ""
