"""An embedding model whose vectors can be told from their inputs."""

import numpy as np


def vector_of(tokens):
    vector = np.array([len(tokens), tokens[0], tokens[-1], 1], np.float32)
    return vector / np.linalg.norm(vector)


class FakeEmbedder:
    """A token is a byte. `before_batch` is called on the engine's thread."""

    engine, device = "script", "CPU"
    context, vocabulary_size = 64, 256
    max_batch_inputs, max_batch_tokens = 4, 32

    def __init__(self):
        self.batches = []
        self.before_batch = lambda: None

    def encode(self, text):
        return list(text.encode())

    def embed(self, inputs):
        self.batches.append(inputs)
        self.before_batch()
        assert len(inputs) == 1 or (len(inputs) <= 4 and sum(map(len, inputs)) <= 32)
        return np.stack([vector_of(tokens) for tokens in inputs])

    def close(self):
        pass
