"""Tiny GGUF files with random weights: one for each kind of cache that llama.cpp has."""

import gguf
import numpy as np
from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel

WIDTH, HEADS, HEAD_SIZE, LAYERS = 64, 2, 32, 4
WINDOW, EXPERTS = 48, 2
TEMPLATE = "{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}"

MERGES = ["< t", "o o", "Ġ Ġ"]
TOKENS = {
    **dict.fromkeys(sorted(ByteLevel.alphabet()), TokenType.NORMAL),
    **{merge.replace(" ", ""): TokenType.NORMAL for merge in MERGES},
    "<|im_end|>": TokenType.CONTROL,
    "<tool_call>": TokenType.USER_DEFINED,
    "<|channel|>": TokenType.CONTROL,  # llama.cpp retypes this one by its text
    "\t\t": TokenType.USER_DEFINED,
    "\t\t\t": TokenType.USER_DEFINED,
    "[PAD0]": TokenType.UNUSED,
    "[PAD1]": TokenType.UNUSED,
}
IDS = {text: token for token, text in enumerate(TOKENS)}

_FEED_FORWARD = {"ffn_gate": (WIDTH, WIDTH), "ffn_up": (WIDTH, WIDTH), "ffn_down": (WIDTH, WIDTH)}
_ATTENTION = {
    "attn_norm": (WIDTH,),
    **dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH)),
}
_HEAD_NORMS = {"attn_q_norm": (HEAD_SIZE,), "attn_k_norm": (HEAD_SIZE,)}


def _llama(_writer):
    return [_ATTENTION | _FEED_FORWARD | {"ffn_norm": (WIDTH,)}] * LAYERS


def _gemma3(writer):
    writer.add_sliding_window(WINDOW)
    writer.add_sliding_window_pattern(2)
    norms = dict.fromkeys(["post_attention_norm", "ffn_norm", "post_ffw_norm"], (WIDTH,))
    return [_ATTENTION | _HEAD_NORMS | _FEED_FORWARD | norms] * LAYERS


def _qwen3vl(writer):
    writer.add_rope_dimension_sections([6, 5, 5, 0])
    return [layer | _HEAD_NORMS for layer in _llama(writer)]


def _qwen35(writer):
    writer.add_rope_dimension_sections([6, 5, 5, 0])
    writer.add_full_attention_interval(2)
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(WIDTH)
    writer.add_ssm_state_size(HEAD_SIZE)
    writer.add_ssm_time_step_rank(HEADS)
    writer.add_ssm_group_count(HEADS)
    common = _FEED_FORWARD | {"attn_norm": (WIDTH,), "post_attention_norm": (WIDTH,)}
    recurrent = {
        "attn_qkv": (3 * WIDTH, WIDTH),
        "attn_gate": (WIDTH, WIDTH),
        "ssm_conv1d": (3 * WIDTH, 4),
        "ssm_dt.bias": (HEADS,),
        "ssm_a": np.full(HEADS, -0.02, np.float32),  # a slow decay, so that a wrong state shows
        "ssm_beta": (HEADS, WIDTH),
        "ssm_alpha": (HEADS, WIDTH),
        "ssm_norm": (HEAD_SIZE,),
        "ssm_out": (WIDTH, WIDTH),
    }
    return [common | recurrent, common | _ATTENTION | _HEAD_NORMS | {"attn_q": (2 * WIDTH, WIDTH)}] * 2


def _experts(writer):
    """All are used for every token, since a choice between them would turn on rounding."""
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(EXPERTS)
    writer.add_expert_feed_forward_length(WIDTH)
    return {"ffn_gate_inp": (EXPERTS, WIDTH)} | {
        f"{name}_exps": (EXPERTS, WIDTH, WIDTH) for name in _FEED_FORWARD
    }


def _gpt_oss(writer):
    writer.add_sliding_window(WINDOW)
    layer = _ATTENTION | _experts(writer)
    biases = {f"{name}.bias": shape[:-1] for name, shape in layer.items() if len(shape) > 1}
    return [layer | biases | {"post_attention_norm": (WIDTH,), "attn_sinks": (HEADS,)}] * LAYERS


def _qwen35moe(writer):
    writer.add_expert_shared_feed_forward_length(WIDTH)
    shared = {f"{name}_shexp": shape for name, shape in _FEED_FORWARD.items()} | {
        "ffn_gate_inp_shexp": (WIDTH,)
    }
    mixture = _experts(writer) | shared
    return [
        {name: layer[name] for name in layer if name not in _FEED_FORWARD} | mixture
        for layer in _qwen35(writer)
    ]


def _mamba(writer):
    inner, state, rank = 2 * WIDTH, 16, 4
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    layer = {
        "attn_norm": (WIDTH,),
        "ssm_in": (2 * inner, WIDTH),
        "ssm_conv1d": (inner, 4),
        "ssm_conv1d.bias": (inner,),
        "ssm_x": (rank + 2 * state, inner),
        "ssm_dt": (inner, rank),
        "ssm_dt.bias": (inner,),
        "ssm_a": np.full((inner, state), -0.02, np.float32),
        "ssm_d": (inner,),
        "ssm_out": (WIDTH, inner),
    }
    return [layer] * LAYERS


ARCHITECTURES = {
    "llama": _llama,
    "gemma3": _gemma3,
    "gpt-oss": _gpt_oss,
    "qwen3vl": _qwen3vl,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35moe,
    "mamba": _mamba,
}
_DRAFT_HEAD = {
    "nextn.eh_proj": (WIDTH, 2 * WIDTH),
    **dict.fromkeys(["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"], (WIDTH,)),
}


def write_tiny_gguf(
    path, architecture="llama", context=512, metadata=None, split_tensors=0, head=False, weights=None
):
    """`metadata` adds keys, changes them, or with None removes them. So does `weights` for tensors."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split_tensors)
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(LAYERS + head)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(list(TOKENS))
    writer.add_token_types(list(TOKENS.values()))
    writer.add_token_merges(MERGES)
    writer.add_eos_token_id(IDS["<|im_end|>"])
    writer.add_chat_template(TEMPLATE)
    shapes = {"token_embd": (len(TOKENS), WIDTH), "output": (len(TOKENS), WIDTH), "output_norm": (WIDTH,)}
    layers = ARCHITECTURES[architecture](writer)
    if head:
        writer.add_nextn_predict_layers(1)
        layers.append(layers[-1] | _DRAFT_HEAD)
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    for key, value in (metadata or {}).items():
        writer.kv_data[0].pop(key, None)
        if type(value) is int and key.endswith(("_count", "_id", "_type")):
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        suffix = "" if name.endswith((".bias", "ssm_a", "ssm_d")) else ".weight"
        values = _values(shape, random)
        if (values := weights(name, values) if weights else values) is not None:
            writer.add_tensor(name + suffix, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _values(shape, random):
    if isinstance(shape, np.ndarray):
        return shape
    if len(shape) == 1:
        return np.ones(shape, np.float32)
    return random.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)
