import random
import zlib
from array import array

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


class Endless:
    """Never ends its turn. It drafts from `guess`, a function of the number of tokens written."""

    def __init__(self, guess=lambda _: ()):
        self._guess = guess
        self._written = 0

    def masks(self, draft):
        return [None] * (len(draft) + 1)

    def accept(self, token):
        self._written += 1
        return True

    def guesses(self):
        return iter(self._guess(self._written))


def generation(prompt, max_output=5, tenant="", seed=0, writing=None):
    stable_length = max(len(prompt) - 2, 0)
    return Generation(
        tenant, array("i", prompt), stable_length, SamplingSettings(), seed, max_output, writing or Endless()
    )


def tokens(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def alone(asked, length=None):
    """What plain sampling gives, with no cache and no batch."""
    text = list(asked.tokens[: asked.num_prompt_tokens])
    for index in range(asked.num_output_tokens if length is None else length):
        text.append(pick_token(chaotic(text), Choice(asked.settings, None, asked.noise(index))))
    return text


def half_right_drafts(asked, chance):
    truth = alone(asked, asked.max_output_tokens)[asked.num_prompt_tokens :]
    guessed = [token if chance.random() < 0.8 else 0 for token in truth] + [0] * 8
    return Endless(lambda written: [(token, 0.9) for token in guessed[written:]])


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
@settings(max_examples=80)
@given(st.randoms(use_true_random=True))
def test_any_traffic_gets_what_each_request_would_get_alone(kind, chance):
    backend = kind(
        chaotic, context=400, capacity=chance.choice([400, 640, 3200]), max_rows=chance.choice([16, 128])
    )
    backend.idle_slots_cost_time = chance.random() < 0.5
    scheduler, submitted, cancelled = Scheduler(backend, chance.choice([0, 500, 5000])), [], set()
    for seed in range(14):
        base = list(chance.choice(submitted).tokens) if submitted and chance.random() < 0.7 else []
        base = base if chance.random() < 0.5 else base[: chance.randint(0, len(base))]
        prompt = (base + tokens(chance.randint(1, 200), seed))[:399]
        submitted.append(generation(prompt, chance.randint(1, 40), chance.choice("ab"), seed))
        submitted[-1].writing = half_right_drafts(submitted[-1], chance)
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
            assert each.num_output_tokens == min(each.max_output_tokens, 400 - each.num_prompt_tokens)
            assert each.outcome in (Finish.REASON_MAX_OUTPUT_TOKENS, Finish.REASON_CONTEXT_FULL)
    assert not scheduler.cache.busy
    scheduler.clear()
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


@both_backends
def test_idle_conversations_are_parked_up_to_the_cap(kind):
    backend = kind(chaotic, context=512, capacity=512)
    scheduler, histories = Scheduler(backend, max_parked_bytes=1000), {}
    cached = []
    for tenant in "abcabcdab":
        turn = generation([*histories.get(tenant, tokens(400)), 1], 1, tenant)
        run(scheduler, backend, turn)
        assert list(turn.tokens) == alone(turn)
        assert sum(scheduler.cache.parked_bytes.values()) <= 1000
        histories[tenant] = turn.tokens
        cached.append(turn.num_cached_tokens)
    assert cached[:2] == [0, 0] and cached[3] == 401
    assert cached[-2:] == [0, 0]


def test_where_idle_slots_cost_time_a_lone_turn_has_the_cache_to_itself():
    backend = PagedBackend(chaotic)
    backend.idle_slots_cost_time = True
    scheduler = Scheduler(backend, max_parked_bytes=1000)
    for tenant in "aba":
        run(scheduler, backend, turn := generation(tokens(400), 1, tenant))
        assert [entry.tenant for entry in scheduler.cache.idle] == [tenant]
    assert turn.num_cached_tokens == 399


@both_backends
def test_a_prefix_that_concurrent_agents_share_is_computed_once(kind):
    backend = kind(chaotic)
    agents = [generation(tokens(1000) + [n] * 10, max_output=1) for n in range(4)]
    run(Scheduler(backend), backend, *agents)
    assert backend.num_rows == 1000 + 4 * 10
    assert [agent.num_cached_tokens for agent in agents] == [0, 1000, 1000, 1000]


def test_a_model_that_cannot_rewind_learns_where_conversations_part():
    backend = CheckpointBackend(chaotic)
    scheduler, agents = Scheduler(backend), [generation(tokens(1000) + [n] * 10) for n in range(3)]
    for agent in agents:
        run(scheduler, backend, agent)
    assert [agent.num_cached_tokens for agent in agents] == [0, 0, 1000]


def seconds(backend):
    return sum(backend.cost(sum(len(span.tokens) for span in spans)) for spans in backend.passes)


def test_right_drafts_save_passes():
    backend, turn = PagedBackend(chaotic), generation([1], max_output=160)
    truth = alone(turn, 160)[1:]
    turn.writing = Endless(lambda written: [(token, 0.99) for token in truth[written:]])
    run(Scheduler(backend), backend, turn)
    assert len(backend.passes) == 160 / backend.max_logits


def test_drafts_that_promise_much_and_fail_soon_stop_costing():
    plain, drafted = PagedBackend(chaotic, row_seconds=0.004), PagedBackend(chaotic, row_seconds=0.004)
    run(Scheduler(plain), plain, generation([1], max_output=1000))
    turn = generation([1], max_output=1000)
    truth = alone(turn, 1000)[1:]
    turn.writing = Endless(lambda written: [((token + 1) % VOCABULARY, 0.9) for token in truth[written:]])
    run(Scheduler(drafted), drafted, turn)
    assert seconds(drafted) < 1.2 * seconds(plain)


def test_a_grammar_that_fails_ends_its_own_turn_only():
    class Failing(Endless):
        def masks(self, draft):
            raise InvalidRequest("too complex")

    backend = PagedBackend(chaotic)
    failing, other = generation([1], writing=Failing()), generation([2])
    run(Scheduler(backend), backend, failing, other)
    assert isinstance(failing.outcome, InvalidRequest) and failing.num_output_tokens == 0
    assert other.num_output_tokens == 5
