"""A GGUF file's weights and metadata."""

import os
from pathlib import Path

from trunkline_inference.backend import SamplingSettings
from trunkline_inference.backends.llama_cpp.library import Pointer, library
from trunkline_runtime.errors import StartupError

# llama.cpp's own defaults, for a file that names none.
_FALLBACK_SAMPLING = SamplingSettings(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)


class Model:
    def __init__(self, path: Path, vocabulary_only: bool = False, has_head: bool = False) -> None:
        self._library = library()
        c = self._library.c
        params = c.llama_model_default_params()
        params.vocab_only = vocabulary_only
        params.load_mtp = has_head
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
        for name in (self._library.ffi.NULL, b"tool_use"):
            if template := self._library.text(self._library.c.llama_model_chat_template(self.pointer, name)):
                return template
        raise StartupError(f"{self.path} has no chat template. Choose an instruct or chat model.")

    def sampling(self) -> SamplingSettings:
        """The maker's settings. Where the file names any, a filter that it leaves out is off."""
        keys = "temp", "top_k", "top_p", "min_p", "penalty_repeat"
        named = {key: self._number(f"general.sampling.{key}") for key in keys}
        values = {key: value for key, value in named.items() if value is not None}
        if not values:
            return _FALLBACK_SAMPLING
        top_k = int(values.get("top_k", 0))
        return SamplingSettings(
            temperature=max(values.get("temp", 1.0), 0.0),
            top_k=top_k if top_k > 0 else None,
            top_p=values.get("top_p", 1.0),
            min_p=values.get("min_p", 0.0),
            repetition_penalty=penalty if (penalty := values.get("penalty_repeat", 1.0)) > 0 else 1.0,
        )

    @property
    def num_weights(self) -> int:
        return int(self._library.c.llama_model_n_params(self.pointer))

    @property
    def logits_share(self) -> float:
        """About how much of a row's arithmetic is for its logits."""
        return int(self._library.c.llama_model_n_embd(self.pointer)) * self.num_tokens / self.num_weights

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
