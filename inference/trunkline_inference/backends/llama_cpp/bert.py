"""Describes a sentence-transformers BERT model in GGUF's terms."""

from pathlib import Path
from typing import Annotated, Any, Literal

import gguf
import msgspec
from gguf import TokenType

from trunkline_inference.backends.llama_cpp.architecture import refusal
from trunkline_inference.backends.llama_cpp.weights import Tensor, plan_bert_tensors
from trunkline_inference.models.folder import read_json
from trunkline_inference.models.formats import MODULES_FILE, POOLING_FILE

_Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_POOLINGS = {
    "pooling_mode_mean_tokens": gguf.PoolingType.MEAN,
    "pooling_mode_cls_token": gguf.PoolingType.CLS,
}
_KNOWN_MODULES = {"Transformer", "Pooling", "Normalize"}


class _Config(msgspec.Struct, frozen=True):
    architectures: tuple[Literal["BertModel"]]
    vocab_size: _Count
    hidden_size: _Count
    intermediate_size: _Count
    num_hidden_layers: _Count
    num_attention_heads: _Count
    max_position_embeddings: _Count
    type_vocab_size: _Count = 2
    layer_norm_eps: float = 1e-12
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"


class _Module(msgspec.Struct, frozen=True):
    type: str


def is_bert(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "bert"


def read_bert_config(config: dict[str, Any]) -> _Config:
    try:
        return msgspec.convert(config, _Config)
    except msgspec.ValidationError as error:
        raise refusal(f"its config.json is not that of a BERT embedding model ({error})") from error


def describe_bert(folder: Path, config: dict[str, Any]) -> tuple[gguf.GGUFWriter, list[Tensor]]:
    sizes = read_bert_config(config)
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.BERT])
    writer.add_context_length(sizes.max_position_embeddings)
    writer.add_embedding_length(sizes.hidden_size)
    writer.add_feed_forward_length(sizes.intermediate_size)
    writer.add_block_count(sizes.num_hidden_layers)
    writer.add_head_count(sizes.num_attention_heads)
    writer.add_layer_norm_eps(sizes.layer_norm_eps)
    writer.add_token_type_count(sizes.type_vocab_size)
    writer.add_causal_attention(False)
    writer.add_pooling_type(_pooling(folder))
    _describe_word_pieces(writer, read_json(folder / "tokenizer.json"), sizes.vocab_size)
    return writer, plan_bert_tensors(folder, sizes.num_hidden_layers)


def _pooling(folder: Path) -> gguf.PoolingType:
    modes = [
        key for key, is_on in read_json(folder / POOLING_FILE).items() if is_on is True and "mode" in key
    ]
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise refusal(f"its {POOLING_FILE} is missing, or asks for neither mean nor CLS pooling")
    try:
        modules = msgspec.json.decode((folder / MODULES_FILE).read_bytes(), type=list[_Module])
    except (FileNotFoundError, msgspec.DecodeError) as error:
        raise refusal(f"its {MODULES_FILE} is missing or damaged") from error
    if unknown := {module.type.rpartition(".")[2] for module in modules} - _KNOWN_MODULES:
        raise refusal(f"it has a module of the type {min(unknown)}")
    return _POOLINGS[modes[0]]


def _describe_word_pieces(writer: gguf.GGUFWriter, spec: dict[str, Any], num_embeddings: int) -> None:
    match spec:
        case {
            "model": {"vocab": dict(ids), "continuing_subword_prefix": "##"},
            "normalizer": {"type": "BertNormalizer", "lowercase": True, "strip_accents": None | True},
        } if {"[CLS]", "[SEP]", "[UNK]"} <= ids.keys() and sorted(ids.values()) == list(
            range(num_embeddings)
        ):
            texts = sorted(ids, key=ids.__getitem__)
        case _:
            raise refusal("its tokenizer.json is not an uncased WordPiece with a token for each embedding")
    special = {token["content"] for token in spec.get("added_tokens", []) if token.get("special")}
    writer.add_tokenizer_model("bert")
    # WordPiece marks the pieces that continue a word, and llama.cpp those that start one.
    writer.add_token_list(
        [text if text in special else text[2:] if text.startswith("##") else f"▁{text}" for text in texts]
    )
    writer.add_token_types([TokenType.CONTROL if text in special else TokenType.NORMAL for text in texts])
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_sep_token_id(ids["[SEP]"])
    writer.add_unk_token_id(ids["[UNK]"])
