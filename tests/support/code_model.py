"""A scripted model with the tokens for fill-in-the-middle."""

import dataclasses

import numpy as np

from tests.support.fake_backends import PagedBackend
from tests.support.scripted_model import END, ToyTokenizer, scripted_model

PREFIX, SUFFIX, MIDDLE, PAD = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"


def code_model(reply, markers=(PREFIX, SUFFIX, MIDDLE, PAD), backend=PagedBackend, end=END, **limits):
    """It writes `reply` byte by byte after the last MIDDLE, and then `end`. It has no chat template."""
    tokenizer = ToyTokenizer()
    known = tokenizer.vocabulary
    tokenizer.vocabulary = vocabulary = dataclasses.replace(
        known,
        pieces=[*known.pieces, *(marker.encode() for marker in markers)],
        markers=known.markers | {marker: token for token, marker in enumerate(markers, len(known.pieces))},
    )

    def logits(tokens):
        written = tokenizer.decode(tokens).rpartition(MIDDLE.encode())[2]
        rest = reply.encode()[len(written) :]
        return np.eye(1, len(vocabulary.pieces), rest[0] if rest else vocabulary.markers[end], np.float32)[0]

    return dataclasses.replace(
        scripted_model(None, ""), backend=backend(logits, **limits), tokenizer=tokenizer
    )
