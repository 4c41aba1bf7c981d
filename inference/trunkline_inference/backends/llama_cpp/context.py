"""A llama.cpp context: one unified KV cache, numbered sequences in it, and the forward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trunkline_inference.backends.llama_cpp.library import Pointer, library
from trunkline_inference.backends.llama_cpp.model import GgufModel
from trunkline_inference.core.backend import Bytes, UnusableState
from trunkline_runtime.errors import StartupError

MAX_BATCH_TOKENS = 512
MAX_LOGITS = 64
# From this many batch tokens on, CPU attention uses a tiled kernel that is much faster for each token.
TILE_TOKENS = 64
# llama.cpp reserves logits for a drafter's whole batch, so that is kept small.
DRAFTER_BATCH_TOKENS = 128

State = tuple[Bytes, ...]
# A state's first buffer starts with a magic number and a sequence id.
PREAMBLE_BYTES = 8
Hidden = NDArray[np.float32]

_CACHE_TYPES = {16: 1, 8: 8, 4: 2}  # ggml's numbers for F16, Q8_0 and Q4_0
_CONTEXT_TYPE_HEAD = 1
PROCESS_DECODE = 1
_TO_THE_END = -1


class Append(NamedTuple):
    """Tokens for one sequence, from position `start` on. The last `num_logits` of them get logits."""

    sequence: int
    start: int
    tokens: Sequence[int]
    num_logits: int
    hidden: Hidden | None = None  # for an MTP head: one hidden state for each token


def context_params(
    num_cells: int,
    num_sequences: int,
    num_threads: int,
    cache_bits: int,
    num_undoable: int = 0,
    is_head: bool = False,
) -> Any:
    params = library().c.llama_context_default_params()
    params.n_ctx = num_cells
    params.n_seq_max = num_sequences
    params.n_batch = params.n_ubatch = MAX_BATCH_TOKENS
    params.n_outputs_max = params.n_outputs_max_per_seq = MAX_LOGITS
    params.n_threads = params.n_threads_batch = num_threads
    params.kv_unified = True  # without it, copying part of a sequence aborts the process
    params.swa_full = False
    params.type_k = params.type_v = _CACHE_TYPES[cache_bits]
    params.n_rs_seq = num_undoable
    if is_head:
        params.ctx_type = _CONTEXT_TYPE_HEAD
    return params


class Context:
    """Wraps a `llama_context`. A row is a token's index in the last batch."""

    def __init__(
        self,
        model: GgufModel,
        num_cells: int,
        num_sequences: int,
        num_threads: int,
        cache_bits: int,
        num_undoable: int = 0,
        head_of: "Context | None" = None,
        drafter_of: "Context | None" = None,
    ) -> None:
        """`num_undoable` is how many tokens of its last pass a recurrent state can roll back."""
        self._library = library()
        c = self._library.c
        params = context_params(
            num_cells, num_sequences, num_threads, cache_bits, num_undoable, bool(head_of)
        )
        if head_of:
            params.ctx_other = head_of._pointer
        if drafter_of:
            params.ctx_other = drafter_of._pointer  # for the model's embeddings and LM head
            params.n_batch = params.n_ubatch = DRAFTER_BATCH_TOKENS
            params.swa_full = True  # so that forks can share the cells of its sliding windows
        pointer = c.llama_init_from_model(model.pointer, params)
        if not pointer:
            raise StartupError(
                f"Cannot make a cache of {num_cells:,} tokens for {model.path}: {self._library.failure()}."
            )
        self.model = model
        self.num_cells = num_cells
        self.num_sequences = num_sequences
        self.num_undoable: int = c.llama_n_rs_seq(pointer)
        self._pointer: Pointer = pointer
        self._memory = c.llama_get_memory(pointer)
        self._batch = c.llama_batch_ext_init(pointer)
        # By address. Passes write their logits to the same few, and making a view is slow.
        self._logit_views: dict[Pointer, NDArray[np.float32]] = {}
        if (model.has_encoder and not drafter_of) or not self._memory:
            Context.close(self)
            raise StartupError(f"{model.path} is not a model that writes text token by token.")

    def process(self, appends: Sequence[Append]) -> None:
        """Runs one forward pass to its end. Its rows are the tokens of all appends, in order."""
        c, batch = self._library.c, self._batch
        c.llama_batch_ext_clear(batch)
        for append in appends:
            first_with_logits = len(append.tokens) - append.num_logits
            for offset, token in enumerate(append.tokens):
                row = c.llama_batch_ext_add_token(batch, append.sequence, token)
                if row < 0:
                    raise ValueError(f"llama.cpp refused token {token}: the batch is full, or no such token.")
                c.llama_batch_ext_set_pos(batch, row, [append.start + offset])
                if append.hidden is not None:
                    state = self._library.ffi.from_buffer("float[]", append.hidden[offset])
                    if not c.llama_batch_ext_set_embd_state(batch, row, [state, 1, len(state)]):
                        raise ValueError(f"llama.cpp refused a hidden state: {self._library.failure()}.")
                if offset >= first_with_logits:
                    c.llama_batch_ext_set_output_logits(batch, row, True)
        self._run()

    def process_image(
        self, sequence: int, rows: NDArray[np.float32], positions: NDArray[np.int32], is_causal: bool
    ) -> None:
        """Prefills image embeddings in a pass of their own."""
        self.set_causal(is_causal)
        try:
            self.process_embeddings([sequence] * len(rows), rows, positions)
        finally:
            self.set_causal(True)

    def set_causal(self, is_causal: bool) -> None:
        self._library.c.llama_set_causal_attn(self._pointer, is_causal)

    def process_embeddings(
        self, sequences: Sequence[int], rows: NDArray[np.float32], positions: NDArray[np.int32]
    ) -> None:
        """Runs a pass over embeddings. Each has a sequence, and four position coordinates."""
        ffi, c, batch = self._library.ffi, self._library.c, self._batch
        c.llama_batch_ext_clear(batch)
        for sequence, values, position in zip(sequences, rows, positions.tolist(), strict=True):
            row = c.llama_batch_ext_add_embd(
                batch, sequence, [ffi.from_buffer("float[]", values), 1, len(values)]
            )
            if row < 0:
                raise ValueError(f"llama.cpp refused an embedding: {self._library.failure()}.")
            c.llama_batch_ext_set_pos(batch, row, position)
        self._run()

    def _run(self) -> None:
        c = self._library.c
        if status := c.llama_process(self._pointer, PROCESS_DECODE, self._batch):
            raise RuntimeError(f"The forward pass failed with status {status}: {self._library.failure()}.")
        c.llama_synchronize(self._pointer)

    def logits(self, row: int) -> NDArray[np.float32]:
        """That token's logits, as a view that the next pass overwrites."""
        pointer = self._library.c.llama_get_logits_ith(self._pointer, row)
        if not pointer:
            raise ValueError(f"Row {row} has no logits: {self._library.failure()}.")
        if pointer not in self._logit_views:
            values = self._library.ffi.buffer(pointer, 4 * self.model.num_tokens)
            self._logit_views[pointer] = np.frombuffer(values, np.float32)
        return self._logit_views[pointer]

    def keep_hidden(self, only_with_logits: bool) -> None:
        self._library.c._Z26llama_set_embeddings_nextnP13llama_contextbb(
            self._pointer, True, only_with_logits
        )

    def hidden(self, row: int) -> Hidden:
        """That token's hidden state, or its row of DFlash2's lattice. The next pass overwrites the view."""
        pointer = self._library.c._Z30llama_get_embeddings_nextn_ithP13llama_contexti(self._pointer, row)
        if not pointer:
            raise ValueError(f"Row {row} has no hidden state: {self._library.failure()}.")
        return np.frombuffer(self._library.ffi.buffer(pointer, 4 * self.model.hidden_width), np.float32)

    def keep_layer_inputs(self, layer: int) -> None:
        self._library.c._Z30llama_set_embeddings_layer_inpP13llama_contextjb(self._pointer, layer, True)

    def layer_inputs(self, layer: int, num_rows: int) -> Hidden:
        """The hidden states that entered that layer, as a view that the next pass overwrites."""
        pointer = self._library.c._Z30llama_get_embeddings_layer_inpP13llama_contextj(self._pointer, layer)
        values = self._library.ffi.buffer(pointer, 4 * num_rows * self.model.hidden_width)
        return np.frombuffer(values, np.float32).reshape(num_rows, -1)

    def next_position(self, sequence: int) -> int:
        """The position after the sequence's last cell, or 0 if it has none."""
        return int(self._library.c.llama_memory_seq_pos_max(self._memory, sequence)) + 1

    def cut(self, sequence: int, length: int) -> None:
        """Drops the tokens from position `length` on. A recurrent state must be able to return there."""
        if not self._library.c.llama_memory_seq_rm(self._memory, sequence, length, _TO_THE_END):
            raise RuntimeError(f"llama.cpp cannot return this model to token {length}.")

    def share(self, source: int, target: int, length: int) -> None:
        """Gives an empty sequence the source's first cells, without a copy."""
        self._library.c.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def save(self, sequence: int, partial: bool) -> State:
        """Copies a sequence's state to host memory. `partial` takes only recurrent layers and windows."""
        state = np.empty(
            self._library.c.llama_state_seq_get_size_ext(self._pointer, sequence, partial), np.uint8
        )
        buffer = self._library.ffi.from_buffer(state)
        if not self._library.c.llama_state_seq_get_data_ext(
            self._pointer, buffer, state.size, sequence, partial
        ):
            raise RuntimeError(f"Cannot save a sequence: {self._library.failure()}.")
        return (state,)

    def partial_bytes(self, sequence: int) -> int:
        """How many bytes at the end of a full state's first buffer are recurrent layers and windows."""
        if self.model.rewinds:
            return 0
        return (
            int(self._library.c.llama_state_seq_get_size_ext(self._pointer, sequence, True)) - PREAMBLE_BYTES
        )

    def restore(self, sequence: int, state: State, partial: bool) -> None:
        buffer = self._library.ffi.from_buffer(state[0])
        if not self._library.c.llama_state_seq_set_data_ext(
            self._pointer, buffer, len(buffer), sequence, partial
        ):
            raise UnusableState(f"Cannot restore a sequence: {self._library.failure()}.")

    def close(self) -> None:
        self._library.c.llama_batch_ext_free(self._batch)
        self._library.c.llama_free(self._pointer)
        # A later close does nothing, as freeing a null pointer does nothing.
        self._batch = self._pointer = self._memory = self._library.ffi.NULL
