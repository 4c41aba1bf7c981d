"""What a model's files say about its cache, without loading it. Where they say little, it errs high."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline_inference.model_folder import find_chat_template, joined_templates, read_json
from trunkline_inference.models.formats import CONFIG_FILE
from trunkline_inference.models.gguf_header import read_metadata
from trunkline_runtime.errors import StartupError

_STATE_SIZES = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
_MAX_LAYERS = 4096
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv")


@dataclass(frozen=True)
class Shape:
    trained_context: int
    # The numbers that one token adds to the cache, in the layers that see all tokens and in those that slide.
    full_values: int
    sliding_values: int = 0
    window: int = 0
    chat_template: str | None = None
    state_values: int = 0  # in all recurrent layers, for one conversation


def read_shape(path: Path) -> Shape:
    """Of a folder of safetensors, or of a GGUF's first part."""
    try:
        if not path.is_dir():
            return _gguf_shape(read_metadata(path))
        config = read_json(path / CONFIG_FILE)
        return _config_shape(config | config.get("text_config", {}), find_chat_template(path))
    except KeyError as error:
        raise StartupError(f"{path} does not state the model's {error.args[0]}.") from error
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"{path} states sizes that no model has: {error}.") from error


def shows_images(projector: Path) -> bool:
    """Some are for sound alone."""
    return bool(read_metadata(projector).get("clip.has_vision_encoder"))


def _config_shape(config: Mapping[str, Any], template: str | None) -> Shape:
    heads, num_layers = config["num_attention_heads"], config["num_hidden_layers"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    values = 2 * (config.get("num_key_value_heads") or heads) * head_size
    kinds = config.get("layer_types")
    if not kinds:
        kinds = ["full_attention"] * (num_layers // config.get("full_attention_interval", 1))
    num_sliding = kinds.count("sliding_attention")
    num_full = sum(kind not in _RECURRENT_LAYERS for kind in kinds) - num_sliding
    context, window = int(config["max_position_embeddings"]), config.get("sliding_window") or 0
    state = math.prod(config.get(key, 0) for key in _STATE_SIZES) * (num_layers - num_full - num_sliding)
    return Shape(context, values * num_full, values * num_sliding, window, template, state)


def _gguf_shape(metadata: Mapping[str, Any]) -> Shape:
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
    full = sliding = state = 0
    for layer, cached_heads in enumerate(by_layer(given.get("head_count_kv", heads)), start=1):
        # A pattern is a flag for each layer, or a period whose last layer sees all tokens.
        if any(pattern[layer - 1 : layer]) if isinstance(pattern, list) else pattern and layer % pattern:
            sliding += cached_heads * sliding_size
        elif cached_heads and layer % interval == 0:
            full += cached_heads * (key_size + value_size)
        else:
            state += given.get("ssm.inner_size", 0) * given.get("ssm.state_size", 0)
    template = joined_templates(
        metadata.get("tokenizer.chat_template"), metadata.get("tokenizer.chat_template.tool_use")
    )
    return Shape(int(given["context_length"]), full, sliding, given.get("sliding_window", 0), template, state)
