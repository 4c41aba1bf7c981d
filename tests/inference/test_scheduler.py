import random
import zlib
from array import array
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fake_backends import CheckpointBackend, PagedBackend
from trunkline_inference.backend import Choice, SamplingSettings
from trunkline_inference.generation import Generation
from trunkline_inference.sampling import pick_token
from trunkline_inference.scheduler import Scheduler
from trunkline_protos.conversation_pb2 import Finish
from trunkline_runtime.errors import InvalidRequest

VOCABULARY = 4
both_backends = pytest.mark.parametrize("kind", [PagedBackend, CheckpointBackend])


def chaotic(tokens):
    """Any difference in any earlier token gives other logits."""
    digest = zlib.crc32(bytes(tokens))
    return np.frombuffer(digest.to_bytes(VOCABULARY), np.uint8).astype(np.float32) / 64


@dataclass
class Endless:
    def mask(self):
        return None

    def accept(self, token):
        return True

    def copy(self):
        return self


def generation(prompt, max_output=5, tenant="", seed=0, writing=None):
    stable_length = max(len(prompt) - 2, 0)
    return Generation(
        tenant, array("i", prompt), stable_length, SamplingSettings(), seed, max_output, writing or Endless()
    )


def tokens(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def alone(asked):
    """What plain sampling gives, with no cache and no batch."""
    text = list(asked.tokens[: asked.num_prompt_tokens])
    for index in range(asked.num_output_tokens):
        text.append(pick_token(chaotic(text), Choice(asked.settings, None, asked.noise(index))))
    return text


def step(scheduler, backend):
    scheduler.step()
    for entry in (*scheduler.cache.busy, *scheduler.cache.idle):
        assert backend.held(entry.slot) == list(entry.tokens[: entry.length])


def run(scheduler, backend, *generations):
    for each in generations:
        scheduler.submit(each)
    for _ in range(10_000):
        if not scheduler.has_work:
            return
        step(scheduler, backend)
    pytest.fail("The scheduler does not finish.")


@both_backends
@settings(max_examples=150)
@given(st.randoms(use_true_random=True))
def test_any_traffic_gets_what_each_request_would_get_alone(kind, chance):
    backend = kind(
        chaotic, context=96, capacity=chance.choice([96, 160, 800]), max_rows=chance.choice([4, 32])
    )
    scheduler, submitted, cancelled = Scheduler(backend), [], set()
    for seed in range(14):
        base = list(chance.choice(submitted).tokens) if submitted and chance.random() < 0.7 else []
        base = base if chance.random() < 0.5 else base[: chance.randint(0, len(base))]
        prompt = (base + tokens(chance.randint(1, 30), seed))[:95]
        submitted.append(generation(prompt, chance.randint(1, 40), chance.choice("ab"), seed))
        scheduler.submit(submitted[-1])
        for _ in range(chance.choice([0, 1, 8, 60])):
            step(scheduler, backend)
        if chance.random() < 0.2:
            cancelled.add(victim := chance.choice(submitted))
            scheduler.cancel(victim)
    run(scheduler, backend)
    for each in submitted:
        assert list(each.tokens) == alone(each)
        if each not in cancelled:
            assert each.num_output_tokens == min(each.max_output_tokens, 96 - each.num_prompt_tokens)
            assert each.outcome in (Finish.REASON_MAX_OUTPUT_TOKENS, Finish.REASON_CONTEXT_FULL)
    assert not scheduler.cache.busy
    for entry in scheduler.cache.idle:
        backend.free(entry.slot)
    assert backend.is_empty


@both_backends
def test_streams_share_each_pass_and_a_new_one_joins_at_once(kind):
    backend = kind(chaotic)
    scheduler = Scheduler(backend)
    for seed in range(4):
        scheduler.submit(generation(tokens(2, seed), max_output=50, tenant=str(seed)))
        step(scheduler, backend)
        assert len(backend.passes[-1]) == seed + 1


@both_backends
def test_a_long_prompt_stalls_no_running_stream(kind):
    backend = kind(chaotic, max_rows=1024, row_seconds=0.002)
    scheduler, stream, long = (
        Scheduler(backend),
        generation([1], max_output=1000),
        generation(tokens(3000), 1),
    )
    scheduler.submit(stream)
    step(scheduler, backend)
    scheduler.submit(long)
    while long.outcome is None:
        before = stream.num_output_tokens
        step(scheduler, backend)
        assert stream.num_output_tokens > before
        assert backend.cost(sum(len(span.tokens) for span in backend.passes[-1])) <= 0.1


def test_alone_a_prompt_is_read_in_the_largest_chunks():
    backend = PagedBackend(chaotic, max_rows=1024, row_seconds=0.002)
    run(Scheduler(backend), backend, generation(tokens(3000), 1))
    assert len(backend.passes) == 3


def test_a_short_prompt_does_not_wait_for_a_long_one():
    backend = PagedBackend(chaotic)
    scheduler, long, short = Scheduler(backend), generation(tokens(3000)), generation(tokens(20, 1))
    scheduler.submit(long)
    scheduler.submit(short)
    step(scheduler, backend)
    assert (long.num_output_tokens, short.num_output_tokens) == (0, 1)


def test_a_cancelled_prefill_stops_and_its_retry_goes_on_from_there():
    backend = PagedBackend(chaotic, max_rows=64)
    scheduler, first, retry = Scheduler(backend), generation(tokens(1000)), generation(tokens(1000))
    scheduler.submit(first)
    step(scheduler, backend)
    scheduler.cancel(first)
    assert not scheduler.has_work
    run(scheduler, backend, retry)
    assert retry.num_cached_tokens == 64


def test_the_least_recently_used_conversation_makes_room():
    backend = PagedBackend(chaotic, context=128, capacity=256)
    scheduler = Scheduler(backend)
    cached = []
    for tenant in "abacab":
        run(scheduler, backend, turn := generation(tokens(100), 1, tenant))
        cached.append(turn.num_cached_tokens)
    assert cached == [0, 0, 99, 0, 99, 0]


def test_a_grammar_that_fails_ends_its_own_turn_only():
    class Failing(Endless):
        def mask(self):
            raise InvalidRequest("too complex")

    backend = PagedBackend(chaotic)
    failing, other = generation([1], writing=Failing()), generation([2])
    run(Scheduler(backend), backend, failing, other)
    assert isinstance(failing.outcome, InvalidRequest) and failing.num_output_tokens == 0
    assert other.num_output_tokens == 5
