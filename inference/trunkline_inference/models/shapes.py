"""Reads the sizes that decide a model's memory use, without loading it. Where unsure, it errs high."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trunkline_inference.models.folder import find_chat_template, joined_templates, read_json
from trunkline_inference.models.formats import CONFIG_FILE, text_config
from trunkline_inference.models.gguf_header import read_metadata
from trunkline_inference.models.tensors import Tensors, read_tensors
from trunkline_runtime.errors import StartupError

_STATE_SIZES = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
# On ExLlamaV3 these keep their sliding windows in a lane (a recurrent state slot), and not in pages.
WINDOWS_IN_LANES = ("Afmoe", "Gemma4", "GptOss", "Laguna", "Step3p5")
_MAX_LAYERS = 4096
# GGUF's numbers for mean, CLS and last-token pooling. A reranker has another.
_POOLING_TYPES = (1, 2, 3)
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv")


@dataclass(frozen=True)
class Widths:
    """The sizes that a forward pass's working memory grows with. A GGUF gives only the first two."""

    hidden: int = 0
    vocabulary: int = 0
    mlp: int = 0
    heads: int = 0
    head_size: int = 0
    experts_per_token: int = 0


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a model's KV cache, recurrent state and activations."""

    trained_context: int
    # The values that one token adds to the KV cache, in full-attention and in sliding-window layers.
    full_values: int
    sliding_values: int = 0
    window: int = 0
    chat_template: str | None = None
    state_values: int = 0  # in all recurrent layers, for one conversation
    draft_values: int = 0  # that one token adds to an MTP head's KV cache
    has_window_lanes: bool = False  # on ExLlamaV3
    widths: Widths = field(default_factory=Widths)
    tensors: Tensors = field(default_factory=Tensors)
    embeds: bool = False  # it is an embedding model


def read_shape(path: Path) -> ModelShape:
    """Reads the shape from a folder of safetensors, or from a GGUF's first part."""
    try:
        if path.is_dir():
            shape = _config_shape(text_config(read_json(path / CONFIG_FILE)), find_chat_template(path))
        else:
            shape = _gguf_shape(read_metadata(path))
    except KeyError as error:
        raise StartupError(f"{path} does not state the model's {error.args[0]}.") from error
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"{path} states sizes that no model has: {error}.") from error
    tensors = read_tensors(path)
    # Many files declare an MTP head and omit its weights.
    return replace(shape, tensors=tensors, draft_values=shape.draft_values * tensors.has_draft_head)


def is_embedding_model(metadata: Mapping[str, Any]) -> bool:
    return metadata.get(f"{metadata.get('general.architecture')}.pooling_type") in _POOLING_TYPES


def shows_images(projector: Path) -> bool:
    """Whether the projector has a vision encoder. Some are for audio alone."""
    return bool(read_metadata(projector).get("clip.has_vision_encoder"))


def _config_shape(config: Mapping[str, Any], template: str | None) -> ModelShape:
    heads, num_layers = config["num_attention_heads"], config["num_hidden_layers"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    cached_heads = config.get("num_key_value_heads") or heads
    values = 2 * cached_heads * head_size
    full_heads = config.get("num_global_key_value_heads") or cached_heads
    full_values = 2 * full_heads * (config.get("global_head_dim") or head_size)
    kinds = config.get("layer_types")
    if not kinds:
        kinds = ["full_attention"] * (num_layers // config.get("full_attention_interval", 1))
    num_sliding = kinds.count("sliding_attention")
    num_full = sum(kind not in _RECURRENT_LAYERS for kind in kinds) - num_sliding
    context, window = int(config["max_position_embeddings"]), config.get("sliding_window") or 0
    state = math.prod(config.get(key, 0) for key in _STATE_SIZES) * (num_layers - num_full - num_sliding)

    def size(key: str) -> int:
        return given if isinstance(given := config.get(key), int) else 0

    hidden, vocabulary, mlp = map(size, ("hidden_size", "vocab_size", "intermediate_size"))
    widths = Widths(hidden, vocabulary, mlp, heads, head_size, size("num_experts_per_tok"))
    draft = values * (size("mtp_num_hidden_layers") or 1)
    has_lanes = any(name in str(config.get("architectures")) for name in WINDOWS_IN_LANES)
    full, sliding = full_values * num_full, values * num_sliding
    return ModelShape(context, full, sliding, window, template, state, draft, has_lanes, widths)


def _gguf_shape(metadata: Mapping[str, Any]) -> ModelShape:
    prefix = f"{metadata['general.architecture']}."
    given = {key.removeprefix(prefix).removeprefix("attention."): value for key, value in metadata.items()}
    num_layers = given["block_count"]
    if num_layers > _MAX_LAYERS:
        raise ValueError(f"{num_layers} layers")

    def by_layer(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value] * num_layers

    heads = given.get("head_count", 0)
    head_size = given["embedding_length"] // max(*by_layer(heads), 1)
    key_size, value_size = given.get("key_length", head_size), given.get("value_length", head_size)
    sliding_size = given.get("key_length_swa", key_size) + given.get("value_length_swa", value_size)
    pattern, interval = given.get("sliding_window_pattern"), given.get("full_attention_interval", 1)
    last_layer = num_layers - given.get("nextn_predict_layers", 0)
    full = sliding = state = draft = 0
    for layer, cached_heads in enumerate(by_layer(given.get("head_count_kv", heads)), start=1):
        if layer > last_layer:
            draft += cached_heads * (key_size + value_size)
        # A pattern is a flag for each layer, or a period whose last layer sees all tokens.
        elif any(pattern[layer - 1 : layer]) if isinstance(pattern, list) else pattern and layer % pattern:
            sliding += cached_heads * sliding_size
        elif cached_heads and layer % interval == 0:
            full += cached_heads * (key_size + value_size)
        else:
            state += given.get("ssm.inner_size", 0) * given.get("ssm.state_size", 0)
    template = joined_templates(
        metadata.get("tokenizer.chat_template"), metadata.get("tokenizer.chat_template.tool_use")
    )
    context, window = int(given["context_length"]), given.get("sliding_window", 0)
    widths = Widths(given["embedding_length"], len(metadata.get("tokenizer.ggml.tokens", ())))
    embeds = is_embedding_model(metadata)
    return ModelShape(context, full, sliding, window, template, state, draft, widths=widths, embeds=embeds)
