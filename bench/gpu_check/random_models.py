"""Writes model folders with random weights, and gives transformers' model of the same weights."""

import itertools
import json
import string
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from bench.gpu_check.random_weights import FORMATS, random_tensors

Config = Mapping[str, Any]

_SPECIAL = ["<|im_start|>", "<|im_end|>"]
_TAGS = ["<tool_call>", "</tool_call>"]
_TEMPLATE = """\
{% if tools %}<|im_start|>system
Call a tool as <tool_call>
{"name": NAME, "arguments": OBJECT}
</tool_call>
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}
"""


def write_model(folder: Path, config: Config, weights: str, dense_folder: Path | None = None) -> None:
    """With `dense_folder`, the same model is also written there unquantized."""
    stored, dense = random_tensors(_shapes(config), weights, with_dense=bool(dense_folder))
    _, quantization = FORMATS[weights]
    ends = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": write_tokenizer(folder, config)}
    save(folder, {**config, **ends} | ({"quantization_config": quantization} if quantization else {}), stored)
    if dense_folder:
        save(dense_folder, {**config, **ends}, dense)


def load_reference(dense_folder: Path) -> Any:
    transformers.logging.disable_progress_bar()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        dense_folder,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        use_kernels=False,  # which it would fetch from the hub
    )
    if any(report.values()):
        raise RuntimeError(f"transformers did not load the weights as they are: {report}")
    return model.requires_grad_(False)


def meta_model(config: Config) -> Any:
    """transformers' model, with shapes and no weights."""
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**json.loads(json.dumps(config)), pad_token_id=None)
        )


def _shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The tensors of transformers' model, as the hub names them: it stacks experts, and the hub does not."""
    model = meta_model(config)
    mixtral = config["model_type"] == "mixtral"
    gate, up, down = ("w1", "w3", "w2") if mixtral else ("gate_proj", "up_proj", "down_proj")
    for key, tensor in model.named_parameters():
        key = key.replace(".mlp.", ".block_sparse_moe.") if mixtral else key
        prefix = key.rpartition(".")[0]
        if key.endswith("experts.down_proj"):
            count, hidden, width = tensor.shape
            for index in range(count):
                yield f"{prefix}.{index}.{gate}.weight", (width, hidden)
                yield f"{prefix}.{index}.{up}.weight", (width, hidden)
                yield f"{prefix}.{index}.{down}.weight", (hidden, width)
        elif not key.endswith("experts.gate_up_proj"):
            yield key, tuple(tensor.shape)


def save(folder: Path, config: Config, tensors: dict[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def write_tokenizer(folder: Path, config: Config) -> int:
    """Single bytes, then made-up words up to the model's vocabulary, then markers. Gives the end token."""
    words = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    texts = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    size = config["vocab_size"] - len(_SPECIAL + _TAGS)
    tokenizer = Tokenizer(models.BPE(dict(zip(texts, range(size), strict=False)), merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens(_TAGS)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|im_end|>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return int(tokenizer.token_to_id("<|im_end|>"))
