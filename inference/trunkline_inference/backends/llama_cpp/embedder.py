"""A GGUF embedding model: its tokenizer, and a llama.cpp context that pools each input's hidden states."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trunkline_inference.backends.llama_cpp.context import MAX_BATCH_TOKENS, PROCESS_DECODE
from trunkline_inference.backends.llama_cpp.hardware import find_hardware
from trunkline_inference.backends.llama_cpp.library import library
from trunkline_inference.backends.llama_cpp.model import GgufModel, Placement
from trunkline_inference.backends.llama_cpp.sizing import check_trained, rounded_cells
from trunkline_inference.backends.llama_cpp.tokenizer import stretches_of
from trunkline_inference.core.embedder import DEFAULT_EMBEDDING_CONTEXT
from trunkline_runtime.errors import StartupError

_POOLING_LAST = 3
_MAX_BATCH_INPUTS = 64
# Attention spans all of a pass's tokens, whichever inputs they belong to. So a CPU is quickest with few.
_CPU_BATCH_TOKENS = 128


class GgufEmbedder:
    """Implements `Embedder`."""

    engine = "llama.cpp"
    max_batch_inputs = _MAX_BATCH_INPUTS

    def __init__(self, gguf: Path, context: int | None, gpu_layers: int | None = None) -> None:
        hardware = find_hardware(may_use_gpu=gpu_layers != 0)
        self._ffi, self._c = library().ffi, library().c
        self._model = model = GgufModel(gguf, placement=Placement(gpu_layers if hardware.is_gpu else 0))
        check_trained(context, model.trained_context)
        self.device = hardware.description
        self.context = context or min(model.trained_context, DEFAULT_EMBEDDING_CONTEXT)
        self.vocabulary_size = model.num_tokens
        self.max_batch_tokens = min(MAX_BATCH_TOKENS if hardware.is_gpu else _CPU_BATCH_TOKENS, self.context)
        # A causal model that pools its last token takes an input in chunks. Others must see it all at once.
        takes_chunks = model.is_causal and model.pooling_type == _POOLING_LAST
        self._chunk_tokens = min(MAX_BATCH_TOKENS, self.context) if takes_chunks else self.context
        params = self._c.llama_context_default_params()
        params.embeddings = params.kv_unified = True
        params.n_ctx, params.n_seq_max = rounded_cells(self.context), _MAX_BATCH_INPUTS
        params.n_batch = params.n_ubatch = self._chunk_tokens
        params.n_threads = params.n_threads_batch = hardware.num_threads
        self._pointer = self._c.llama_init_from_model(model.pointer, params)
        if not self._pointer:
            raise StartupError(
                f"Cannot make a context of {self.context:,} for {gguf}: {library().failure()}."
            )
        self._memory = self._c.llama_get_memory(self._pointer)
        self._batch = self._c.llama_batch_ext_init(self._pointer)
        self._strips_accents = model.strips_accents
        bare, framed = self._tokenize("a"), self._tokenize("a", adds_special=True)
        start = framed.index(bare[0])
        self._opening, self._closing = framed[:start], framed[start + len(bare) :]

    def encode(self, text: str) -> list[int]:
        if self._strips_accents:
            # llama.cpp keeps only the first part of a decomposed character, which loses most of Korean.
            text = unicodedata.normalize("NFD", text)
        tokens = [
            token for stretch in stretches_of(text, self._model.vocab) for token in self._tokenize(stretch)
        ]
        return self._opening + tokens + self._closing

    def embed(self, inputs: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        if self._memory:
            self._c.llama_memory_clear(self._memory, False)
        for start in range(0, max(map(len, inputs)), self._chunk_tokens):
            self._process([tokens[start : start + self._chunk_tokens] for tokens in inputs], start)
        vectors = np.stack([self._pooled(sequence) for sequence in range(len(inputs))])
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.finfo(np.float32).tiny)
        return vectors

    def close(self) -> None:
        self._c.llama_batch_ext_free(self._batch)
        self._c.llama_free(self._pointer)
        self._model.close()

    def _tokenize(self, text: str, adds_special: bool = False) -> list[int]:
        encoded = text.encode()
        capacity = len(encoded)
        while True:
            tokens = self._ffi.new("int32_t[]", capacity)
            count = self._c.llama_tokenize(
                self._model.vocab, encoded, len(encoded), tokens, capacity, adds_special, False
            )
            if count >= 0:
                return list(self._ffi.unpack(tokens, count))
            capacity = -count

    def _process(self, chunks: Sequence[Sequence[int]], start: int) -> None:
        c, batch = self._c, self._batch
        c.llama_batch_ext_clear(batch)
        for sequence, tokens in enumerate(chunks):
            for position, token in enumerate(tokens, start):
                row = c.llama_batch_ext_add_token(batch, sequence, token)
                c.llama_batch_ext_set_pos(batch, row, [position])
                c.llama_batch_ext_set_output_embd(batch, row, True)
        if status := c.llama_process(self._pointer, PROCESS_DECODE, batch):
            raise RuntimeError(f"The forward pass failed with status {status}: {library().failure()}.")

    def _pooled(self, sequence: int) -> NDArray[np.float32]:
        pointer = self._c.llama_get_embeddings_seq(self._pointer, sequence)
        if not pointer:
            raise RuntimeError(f"Sequence {sequence} has no embedding: {library().failure()}.")
        return np.frombuffer(self._ffi.buffer(pointer, 4 * self._model.hidden_width), np.float32)
