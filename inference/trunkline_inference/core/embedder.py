"""What the worker needs of an embedding model."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# With no `context` set, an input may have this many tokens, or as many as the model was trained for.
# llama.cpp keeps a row of logits for each of them, which takes up to 1 MB.
DEFAULT_EMBEDDING_CONTEXT = 2048


class Embedder(Protocol):
    engine: str
    device: str
    # The most tokens in one input.
    context: int
    vocabulary_size: int
    # One call of `embed` takes this many inputs, with this many tokens together. One input may have more.
    max_batch_inputs: int
    max_batch_tokens: int

    def encode(self, text: str) -> list[int]:
        """Encodes plain text, between the special tokens that the model expects. Any thread may call it."""

    def embed(self, inputs: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """Returns a vector of length 1 for each input."""

    def close(self) -> None: ...
