"""A GGUF file's weights and metadata."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline_inference.backends.llama_cpp import huge_pages
from trunkline_inference.backends.llama_cpp.library import Pointer, library
from trunkline_inference.core.backend import SamplingSettings
from trunkline_inference.models.folder import FALLBACK_SAMPLING, joined_templates, with_special_tokens
from trunkline_runtime.errors import StartupError

# Each special token's name in chat templates, and its name in GGUF metadata.
_SPECIAL_TOKENS = {"pad": "padding", "unk": "unknown", "sep": "seperator"} | {
    name: name for name in ("cls", "mask", "eot", "eom")
}
_LOAD_WITHOUT_MAPPING = 0


@dataclass(frozen=True)
class Placement:
    """Where the weights go. By default all go to the GPUs, if there are any, by their free memory."""

    gpu_layers: int | None = None  # the last ones
    shares: tuple[float, ...] = ()  # of those layers, for each GPU
    # Tensors whose names match go to that buffer type instead, or with None stay in RAM.
    overrides: tuple[tuple[str, Pointer | None], ...] = ()
    is_dry: bool = False  # nothing is loaded but the metadata
    is_copied: bool = False  # from the file, and not mapped

    @classmethod
    def of(cls, params: Any) -> "Placement":
        c, overrides = library().c, list[tuple[str, Pointer | None]]()
        while params.tensor_buft_overrides and (each := params.tensor_buft_overrides[len(overrides)]).pattern:
            is_ram = each.buffer_type == c.ggml_backend_cpu_buffer_type()
            overrides.append((library().text(each.pattern), None if is_ram else each.buffer_type))
        shares = tuple(params.tensor_split[0 : c.llama_max_devices()]) if params.tensor_split else ()
        return cls(params.n_gpu_layers if params.n_gpu_layers >= 0 else None, shares, tuple(overrides))

    def params(self, has_head: bool) -> tuple[Any, list[Pointer]]:
        """Returns llama.cpp's model parameters, and the buffers behind them, which must outlive the model."""
        ffi, c = library().ffi, library().c
        params, owned = c.llama_model_default_params(), []
        params.load_mtp, params.no_alloc = has_head, self.is_dry
        if self.is_dry or self.is_copied:
            params.load_mode = _LOAD_WITHOUT_MAPPING
        if self.gpu_layers is not None:
            params.n_gpu_layers = self.gpu_layers
        if self.gpu_layers == 0:  # an empty device list, or llama.cpp would still compute on a GPU
            owned.append(ffi.new("void *[1]"))
            params.devices = owned[-1]
            params.progress_callback = huge_pages.progress_callback()
        if self.shares:
            owned.append(ffi.new(f"float[{c.llama_max_devices()}]", self.shares))
            params.tensor_split = owned[-1]
        if self.overrides:
            ram = c.ggml_backend_cpu_buffer_type()
            pairs = [(ffi.new("char[]", pattern.encode()), to or ram) for pattern, to in self.overrides]
            owned += [pairs, ffi.new("struct tensor_override[]", [*pairs, (ffi.NULL, ffi.NULL)])]
            params.tensor_buft_overrides = owned[-1]
        return params, owned


class GgufModel:
    """Wraps a `llama_model`."""

    def __init__(
        self,
        path: Path,
        vocabulary_only: bool = False,
        has_head: bool = False,
        placement: Placement | None = None,
    ) -> None:
        self._library = library()
        c = self._library.c
        params, self._owned = (placement or Placement()).params(has_head)
        params.vocab_only = vocabulary_only
        pointer = c.llama_model_load_from_file(os.fsencode(path), params)
        if not pointer:
            raise StartupError(f"Cannot load {path}: {self._library.failure()}.")
        self.path = path
        self.pointer: Pointer = self._library.ffi.gc(pointer, c.llama_model_free)
        self.vocab: Pointer = c.llama_model_get_vocab(pointer)
        self.num_tokens: int = c.llama_vocab_n_tokens(self.vocab)
        self.trained_context: int = c.llama_model_n_ctx_train(pointer)
        self.sliding_window: int = c.llama_model_n_swa(pointer)  # 0 where every layer sees all tokens
        self.is_recurrent: bool = c.llama_model_is_recurrent(pointer) or c.llama_model_is_hybrid(pointer)
        self.rewinds = not (self.is_recurrent or self.sliding_window)
        self.has_head = has_head
        self.hidden_width: int = c.llama_model_n_embd_out(pointer)
        self.has_encoder: bool = c.llama_model_has_encoder(pointer)

    def chat_template(self) -> str:
        """The model's chat template, or an empty string."""
        text, c = self._library.text, self._library.c
        default, tool_use = (
            text(c.llama_model_chat_template(self.pointer, name))
            for name in (self._library.ffi.NULL, b"tool_use")
        )
        ids = {name: self._number(f"tokenizer.ggml.{key}_token_id") for name, key in _SPECIAL_TOKENS.items()}
        tokens = {
            f"{name}_token": text(c.llama_vocab_get_text(self.vocab, int(token)))
            for name, token in ids.items()
            if token is not None and 0 <= token < self.num_tokens
        }
        return with_special_tokens(joined_templates(default, tool_use) or "", tokens)

    def sampling(self) -> SamplingSettings:
        """The maker's settings. Where the file names any, a filter that it leaves out is off."""
        keys = "temp", "top_k", "top_p", "min_p", "penalty_repeat"
        named = {key: self._number(f"general.sampling.{key}") for key in keys}
        values = {key: value for key, value in named.items() if value is not None}
        if not values:
            return FALLBACK_SAMPLING
        top_k = int(values.get("top_k", 0))
        return SamplingSettings(
            temperature=max(values.get("temp", 1.0), 0.0),
            top_k=top_k if top_k > 0 else None,
            top_p=values.get("top_p", 1.0),
            min_p=values.get("min_p", 0.0),
            repetition_penalty=penalty if (penalty := values.get("penalty_repeat", 1.0)) > 0 else 1.0,
        )

    @property
    def num_layers(self) -> int:
        """The number of layers, an MTP head's included."""
        return int(self._number(f"{self._metadata('general.architecture')}.block_count") or 0)

    @property
    def num_weights(self) -> int:
        return int(self._library.c.llama_model_n_params(self.pointer))

    @property
    def logits_share(self) -> float:
        """The approximate fraction of a token's arithmetic that the LM head takes."""
        return int(self._library.c.llama_model_n_embd(self.pointer)) * self.num_tokens / self.num_weights

    @property
    def pooling_type(self) -> int:
        return int(self._number(f"{self._metadata('general.architecture')}.pooling_type") or 0)

    @property
    def is_causal(self) -> bool:
        return self._metadata(f"{self._metadata('general.architecture')}.attention.causal") != "false"

    @property
    def strips_accents(self) -> bool:
        """Whether its tokenizer is an uncased WordPiece."""
        switches = (
            self._metadata(f"tokenizer.ggml.normalizer.{key}") for key in ("lowercase", "strip_accents")
        )
        return self._metadata("tokenizer.ggml.model") == "bert" and "false" not in switches

    def has_experts(self) -> bool:
        return bool(self._number(f"{self._metadata('general.architecture')}.expert_count"))

    def _metadata(self, key: str) -> str:
        """A short value as text; empty where the key is absent."""
        buffer = self._library.ffi.new("char[64]")
        self._library.c.llama_model_meta_val_str(self.pointer, key.encode(), buffer, len(buffer))
        return self._library.text(buffer)

    def _number(self, key: str) -> float | None:
        try:
            return float(text) if (text := self._metadata(key)) else None
        except ValueError as error:
            raise StartupError(f"{self.path} is damaged: its {key} is not a number.") from error

    def close(self) -> None:
        self._library.ffi.release(self.pointer)
