"""The model's weights, and the loop over its layers.

ExLlamaV2 multiplies by the quantized matrices; the rest is ours, and the same for every weight format. Its
own layers would centre Qwen3's queries and keys, misplace YaRN's ramp and ignore Mistral's window.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trunkline_inference.backends.exllamav2.attention import PagedAttention, Plan
from trunkline_inference.backends.exllamav2.cache import Cache
from trunkline_inference.backends.exllamav2.checkpoint import Checkpoint, Projections
from trunkline_inference.backends.exllamav2.linears import DenseLinear, Linear
from trunkline_inference.backends.exllamav2.mlp import load_mlp
from trunkline_inference.backends.exllamav2.row_kernels import Rotation, add_and_norm, rotate_and_store
from trunkline_inference.backends.exllamav2.support import Architecture


@dataclass(frozen=True)
class Batch:
    """One step's rows, on the device."""

    tokens: Tensor
    positions: Tensor
    places: Tensor  # see `rotate_and_store`
    plan: Plan[Tensor]


@dataclass(frozen=True)
class _Layer:
    mlp: Linear
    qkv: Projections
    output: Linear
    window: int | None
    # The weights of its norms.
    qk_norms: tuple[Tensor, Tensor] | None
    before_attention: Tensor
    after_attention: Tensor | None
    before_mlp: Tensor
    after_mlp: Tensor | None


class Transformer:
    def __init__(self, checkpoint: Checkpoint, architecture: Architecture, context: int) -> None:
        self.architecture = architecture
        hidden, vocab_size = architecture.hidden_size, architecture.vocab_size
        self._embeddings = checkpoint.embeddings("model.embed_tokens", vocab_size, hidden)
        self._layers: Sequence[_Layer] = [
            _load_layer(checkpoint, architecture, index) for index in range(len(architecture.windows))
        ]
        self._final_norm = checkpoint.norm("model.norm", hidden, architecture.family.norm_offset)
        self._head: Linear = DenseLinear(self._embeddings)
        if checkpoint.has("lm_head") or not architecture.tied_embeddings:
            # Expanded, the head would need over a gigabyte of scratch.
            self._head = checkpoint.linear("lm_head", hidden, vocab_size, expands=False)
        self._rotation = _rotation(architecture, context, self._embeddings.device)

    def states(self, batch: Batch, cache: Cache, attention: PagedAttention) -> Tensor:
        """Stores the rows in the cache, and gives their last states.

        Unless the model is a mixture, it never waits for the device.
        """
        architecture, epsilon = self.architecture, self.architecture.norm_epsilon
        update, update_norm = self._embeddings.index_select(0, batch.tokens), None
        if architecture.family.scales_embeddings:
            update *= architecture.hidden_size**0.5
        residual = torch.zeros_like(update, dtype=torch.float32)
        attended = update.new_zeros((len(update), architecture.heads.num_query * architecture.heads.dim))
        for layer, (keys, values) in zip(self._layers, cache.layers, strict=True):
            q, k, v = layer.qkv(add_and_norm(residual, update, update_norm, layer.before_attention, epsilon))
            queries = rotate_and_store(
                (q, k, v),
                layer.qk_norms,
                epsilon,
                self._rotation,
                batch.positions,
                batch.places,
                keys,
                values,
            )
            attention(queries, keys, values, batch.plan, layer.window, attended)
            update = layer.output(attended)
            update = layer.mlp(
                add_and_norm(residual, update, layer.after_attention, layer.before_mlp, epsilon)
            )
            update_norm = layer.after_mlp
        return add_and_norm(residual, update, update_norm, self._final_norm, epsilon)

    def logits(self, states: Tensor) -> Tensor:
        logits = self._head(states)[:, : self.architecture.vocab_size]
        if cap := self.architecture.logit_softcap:
            return (torch.tanh(logits.float() / cap) * cap).half()
        return logits


def _load_layer(checkpoint: Checkpoint, architecture: Architecture, index: int) -> _Layer:
    family, heads, hidden = architecture.family, architecture.heads, architecture.hidden_size
    layer = f"model.layers.{index}"
    q_width, kv_width = heads.num_query * heads.dim, heads.num_kv * heads.dim
    widths = {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width}

    def norm(name: str) -> Tensor:
        return checkpoint.norm(f"{layer}.{name}", hidden, family.norm_offset)

    def head_norm(name: str, num_heads: int) -> Tensor:
        return checkpoint.head_norm(f"{layer}.self_attn.{name}", num_heads, heads.dim, family.norm_offset)

    qk_norms = None
    if family.qk_norm:
        qk_norms = head_norm("q_norm", heads.num_query), head_norm("k_norm", heads.num_kv)
    return _Layer(
        # First, as the largest: the other matrices then share its scratch.
        mlp=load_mlp(checkpoint, architecture, layer),
        qkv=checkpoint.projections({f"{layer}.self_attn.{name}": w for name, w in widths.items()}, hidden),
        output=checkpoint.linear(f"{layer}.self_attn.o_proj", q_width, hidden),
        window=architecture.windows[index],
        qk_norms=qk_norms,
        before_attention=norm("input_layernorm"),
        after_attention=norm(family.after_attention) if family.after_attention else None,
        before_mlp=norm(family.before_mlp),
        after_mlp=norm(family.after_mlp) if family.after_mlp else None,
    )


def _rotation(architecture: Architecture, context: int, device: torch.device) -> Rotation:
    rope = architecture.rope
    angles = np.outer(np.arange(context), rope.frequencies)
    cos, sin = (torch.from_numpy(f(angles) * rope.amplitude).float().to(device) for f in (np.cos, np.sin))
    return Rotation(cos, sin, architecture.family.interleaved_rope)
