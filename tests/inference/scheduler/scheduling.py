"""Drives a scheduler over a fake model, beside what plain sampling would give."""

import random
import zlib
from array import array
from collections import Counter

import numpy as np
import pytest

from trunkline_inference.core.backend import SampleRequest, SamplingSettings
from trunkline_inference.core.sampling import sample_token
from trunkline_inference.core.sequence import Outlook, SequenceState

VOCABULARY = 4


def chaotic(tokens):
    """Any difference in any earlier token gives other logits."""
    digest = zlib.crc32(bytes(tokens))
    return np.frombuffer(digest.to_bytes(VOCABULARY), np.uint8).astype(np.float32) / 64


class Endless:
    """Never ends its turn. It drafts from `propose`, a function of the number of output tokens."""

    def __init__(self, propose=lambda _: ()):
        self._propose = propose
        self._written = 0

    def masks(self, draft):
        return [None] * (len(draft) + 1)

    def accept(self, token):
        self._written += 1
        return True

    def propose_drafts(self, after=()):
        return iter(self._propose(self._written + len(after)))


def sequence(prompt, max_output=5, tenant="", seed=0, output_state=None, settings=None, **fields):
    stable_length = max(len(prompt) - 2, 0)
    return SequenceState(
        tenant,
        array("i", prompt),
        stable_length,
        settings or SamplingSettings(),
        seed,
        max_output,
        output_state or Endless(),
        **fields,
    )


def forecast(prefix, tenant="", conversation=None, **outlook):
    outlook = Outlook(conversation, is_forecast=True, **outlook)
    made = sequence([*prefix, 0], tenant=tenant, prefill_only=True, outlook=outlook)
    made.stable_length = len(prefix)
    return made


def tokens(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def alone(asked, length=None):
    """What plain sampling gives, with no cache and no batch."""
    text, settings = list(asked.tokens[: asked.num_prompt_tokens]), asked.settings
    for index in range(asked.num_output_tokens if length is None else length):
        logits = chaotic(text)
        for token, count in Counter(text[asked.num_prompt_tokens :]).items():
            logits[token] /= settings.repetition_penalty  # none of this model's logits is negative
            logits[token] -= settings.presence_penalty + count * settings.frequency_penalty
        text.append(sample_token(logits, SampleRequest(settings, None, asked.uniform(index))))
    return text


def half_right_drafts(asked, rng):
    truth = alone(asked, asked.max_output_tokens)[asked.num_prompt_tokens :]
    drafted_tokens = [token if rng.random() < 0.8 else 0 for token in truth] + [0] * 8
    return Endless(lambda written: [(token, 0.9) for token in drafted_tokens[written:]])


def step(scheduler, backend):
    scheduler.step()
    for entry in (*scheduler.cache.busy, *scheduler.cache.idle):
        assert backend.held(entry.slot) == list(entry.tokens[: entry.length])


def run(scheduler, backend, *sequences):
    for each in sequences:
        scheduler.submit(each)
    for _ in range(10_000):
        if not scheduler.has_work:
            return
        step(scheduler, backend)
    pytest.fail("The scheduler does not finish.")


def cached(scheduler, backend, prompt, **fields):
    """Runs one turn, checks its output, and says how much of its prompt was cached."""
    run(scheduler, backend, turn := sequence(prompt, **fields))
    assert list(turn.tokens) == alone(turn)
    return turn.num_cached_tokens


def seconds(backend):
    return sum(backend.cost(sum(len(span.tokens) for span in spans)) for spans in backend.passes)
