import dataclasses
import functools
import itertools
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.inference.scheduler.scheduling import (
    VOCABULARY,
    Endless,
    alone,
    cached,
    chaotic,
    half_right_drafts,
    run,
    seconds,
    sequence,
    step,
    tokens,
)
from tests.support.fake_backends import CheckpointBackend, FakeHead, PagedBackend
from trunkline_inference.core.backend import Padding, Rollback, SamplingSettings
from trunkline_inference.core.sequence import Outlook
from trunkline_inference.kv_cache.disk_cache import DiskCache
from trunkline_inference.scheduler.scheduler import Scheduler
from trunkline_protos.conversation_pb2 import Finish
from trunkline_runtime.errors import InvalidRequest

both_backends = pytest.mark.parametrize("kind", [PagedBackend, CheckpointBackend])
GREEDY = SamplingSettings(temperature=0)
PENALIZED = SamplingSettings(presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=2)
ROLLBACKS = [None, Rollback(15, 0), Rollback(15, 3), Rollback(7, 7), Rollback(15, 3, shared=Rollback(9, 0))]


def likeliest(text):
    return int(chaotic(text).argmax())


def some_backend(kind, rng):
    options = {"capacity": rng.choice([400, 640, 3200]), "max_batch_tokens": rng.choice([16, 128])}
    if kind is CheckpointBackend:
        options["max_slots"], options["max_checkpoints"] = rng.choice([1, 2, 6]), rng.choice([1, 4])
        options["rollback"] = rng.choice(ROLLBACKS)
    backend = kind(chaotic, context=400, row_seconds=rng.choice([0.001, 0.00001]), **options)
    backend.idle_slots_cost_time = rng.random() < 0.5
    if rng.random() < 0.5:
        FakeHead(backend, likeliest)
    if rng.random() < 0.3:
        FakeHead(backend, lambda text: likeliest(text) if len(text) % 5 else 0, ability="drafter")
    padding = rng.choice([None, Padding((1, 2, 8), lambda count, width: backend.cost(count * width))])
    # A clock that jumps about, so that prices take any value.
    clock = rng.choice([None, itertools.accumulate(iter(lambda: rng.random() ** 8, None)).__next__])
    backend.abilities = dataclasses.replace(backend.abilities, padding=padding, clock=clock)
    return backend


def some_turn(rng, earlier):
    base = list(rng.choice(earlier).tokens) if earlier and rng.random() < 0.7 else []
    base = base if rng.random() < 0.5 else base[: rng.randint(0, len(base))]
    prompt = (base + tokens(rng.randint(1, 200), len(earlier)))[:399]
    turn = sequence(
        prompt,
        rng.randint(1, 40),
        rng.choice("ab"),
        len(earlier),
        settings=rng.choice([None, PENALIZED]),
        checkpoint_positions=[rng.randrange(len(prompt)) for _ in range(rng.choice([0, 6]))],
        prefill_only=rng.random() < 0.15,
    )
    if rng.random() < 0.7:
        turn.output_state = half_right_drafts(turn, rng)
    return turn


@both_backends
@settings(max_examples=80)
@given(st.randoms(use_true_random=True))
def test_any_traffic_gets_what_each_request_would_get_alone(kind, rng):
    backend, submitted, cancelled = some_backend(kind, rng), [], set()
    with tempfile.TemporaryDirectory() as folder:
        has_disk = backend.abilities.storage and rng.random() < 0.6
        disk = DiskCache(Path(folder), "fake", rng.choice([8000, 10**6])) if has_disk else None
        scheduler = Scheduler(backend, rng.choice([0, 500, 5000]), disk)
        for _ in range(14):
            submitted.append(some_turn(rng, submitted))
            scheduler.submit(submitted[-1])
            for _ in range(rng.choice([0, 1, 8, 60])):
                step(scheduler, backend)
            if rng.random() < 0.2:
                cancelled.add(victim := rng.choice(submitted))
                scheduler.cancel(victim)
            if rng.random() < 0.05:
                cancelled.update(each for each in submitted if each.outcome is None)
                scheduler.clear()
        run(scheduler, backend)
        assert not scheduler.cache.busy
        scheduler.clear()
        if disk:
            disk.close()
    assert backend.is_empty
    assert scheduler.totals.output_tokens == sum(each.num_output_tokens for each in submitted)
    for each in submitted:
        assert list(each.tokens) == alone(each)
        if each in cancelled:
            continue
        if each.prefill_only:
            assert (each.num_output_tokens, each.outcome) == (0, Finish.REASON_STOP)
        else:
            assert each.num_output_tokens == min(each.max_output_tokens, 400 - each.num_prompt_tokens)
            assert each.outcome in (Finish.REASON_MAX_OUTPUT_TOKENS, Finish.REASON_CONTEXT_FULL)


@both_backends
def test_streams_share_each_pass_and_a_new_one_joins_at_once(kind):
    backend = kind(chaotic)
    scheduler = Scheduler(backend)
    for seed in range(4):
        scheduler.submit(sequence(tokens(2, seed), max_output=50, tenant=str(seed)))
        step(scheduler, backend)
        assert len(backend.passes[-1]) == seed + 1


@both_backends
def test_a_long_prompt_stalls_no_running_stream(kind):
    backend = kind(chaotic, max_batch_tokens=1024, row_seconds=0.002)
    scheduler, stream, long = (
        Scheduler(backend),
        sequence([1], max_output=1000),
        sequence(tokens(3000), 1),
    )
    scheduler.submit(stream)
    step(scheduler, backend)
    scheduler.submit(long)
    while long.outcome is None:
        before = stream.num_output_tokens
        step(scheduler, backend)
        assert stream.num_output_tokens > before
        assert backend.cost(sum(len(span.tokens) for span in backend.passes[-1])) <= 0.1


def test_a_tenant_with_many_turns_waiting_holds_up_no_other():
    scheduler = Scheduler(backend := PagedBackend(chaotic, max_batch_tokens=4))
    many = [sequence(tokens(2, n), 20 + n, "busy") for n in range(8)]
    for turn in [*many, late := sequence(tokens(2), 3, "other")]:
        scheduler.submit(turn)
        step(scheduler, backend)
    while late.outcome is None:
        step(scheduler, backend)
    assert not any(turn.num_output_tokens for turn in many[4:])


def test_alone_a_prompt_is_prefilled_in_the_largest_chunks():
    backend = PagedBackend(chaotic, max_batch_tokens=1024, row_seconds=0.002)
    run(Scheduler(backend), backend, sequence(tokens(3000), 1))
    assert len(backend.passes) == 3


def test_a_short_prompt_does_not_wait_for_a_long_one():
    backend = PagedBackend(chaotic)
    scheduler, long, short = Scheduler(backend), sequence(tokens(3000)), sequence(tokens(20, 1))
    scheduler.submit(long)
    scheduler.submit(short)
    step(scheduler, backend)
    assert (long.num_output_tokens, short.num_output_tokens) == (0, 1)


def test_a_cancelled_prefill_stops_and_its_retry_goes_on_from_there():
    backend = PagedBackend(chaotic, max_batch_tokens=64)
    scheduler, first, retry = Scheduler(backend), sequence(tokens(1000)), sequence(tokens(1000))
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
        run(scheduler, backend, turn := sequence(tokens(100), 1, tenant))
        cached.append(turn.num_cached_tokens)
    assert cached == [0, 0, 99, 0, 99, 0]


@both_backends
def test_idle_conversations_are_swapped_out_up_to_the_cap(kind):
    backend = kind(chaotic, context=512, capacity=512)
    scheduler, histories = Scheduler(backend, max_swapped_bytes=1000), {}
    cached = []
    for tenant in "abcabcdab":
        turn = sequence([*histories.get(tenant, tokens(400)), 1], 1, tenant)
        run(scheduler, backend, turn)
        assert list(turn.tokens) == alone(turn)
        assert sum(scheduler.cache.swapped_bytes.values()) <= 1000
        histories[tenant] = turn.tokens
        cached.append(turn.num_cached_tokens)
    assert cached[:2] == [0, 0] and cached[3] == 401
    assert cached[-2:] == [0, 0]


def test_where_idle_slots_cost_time_a_lone_turn_has_the_cache_to_itself():
    backend = PagedBackend(chaotic)
    backend.idle_slots_cost_time = True
    scheduler = Scheduler(backend, max_swapped_bytes=1000)
    for tenant in "aba":
        run(scheduler, backend, turn := sequence(tokens(400), 1, tenant))
        assert [entry.tenant for entry in scheduler.cache.idle] == [tenant]
    assert turn.num_cached_tokens == 399


def test_where_idle_slots_cost_time_a_conversation_is_swapped_into_an_empty_cache():
    backend = PagedBackend(chaotic)
    backend.idle_slots_cost_time = True
    scheduler, swap_in, free_pages = Scheduler(backend, max_swapped_bytes=1000), backend.swap_in, []

    def watched_swap_in(slot):
        free_pages.append(backend.table.num_free_pages)
        swap_in(slot)

    backend.swap_in = watched_swap_in
    for tenant in "aba":
        run(scheduler, backend, sequence(tokens(400), 1, tenant))
    assert free_pages == [backend.num_pages]


@pytest.mark.parametrize(
    ("conversation", "num_answered", "num_copies"), [(1, 60, 0), (1, 200, 1), (2, 60, 1)]
)
def test_where_idle_slots_cost_time_a_short_answer_that_was_dropped_costs_no_copy(
    conversation, num_answered, num_copies
):
    backend = PagedBackend(chaotic)
    backend.idle_slots_cost_time = True
    scheduler = Scheduler(backend, max_swapped_bytes=5000)
    cached(scheduler, backend, tokens(400) + tokens(num_answered, 1), outlook=Outlook(1))
    assert cached(scheduler, backend, tokens(400) + tokens(50, 2), outlook=Outlook(conversation)) >= 400
    assert len(scheduler.cache.swapped_bytes) == num_copies


@both_backends
def test_a_prefix_that_concurrent_agents_share_is_computed_once(kind):
    backend = kind(chaotic)
    agents = [sequence(tokens(1000) + [n] * 10, max_output=1) for n in range(4)]
    run(Scheduler(backend), backend, *agents)
    assert backend.num_computed_tokens == 1000 + 4 * 10
    assert [agent.num_cached_tokens for agent in agents] == [0, 1000, 1000, 1000]


def test_a_model_that_cannot_rewind_learns_where_conversations_part():
    backend = CheckpointBackend(chaotic)
    scheduler, agents = Scheduler(backend), [sequence(tokens(1000) + [n] * 10) for n in range(3)]
    for agent in agents:
        run(scheduler, backend, agent)
    assert [agent.num_cached_tokens for agent in agents] == [0, 0, 1000]


def test_a_model_that_cannot_rewind_returns_to_user_messages_and_to_the_ends_of_prompt_and_output():
    backend = CheckpointBackend(chaotic, max_checkpoints=5, max_slots=20, capacity=10**5)
    scheduler, history = Scheduler(backend), tokens(600)
    for number in range(12):
        output_end = len(history) - 1
        run(
            scheduler,
            backend,
            turn := sequence(history + tokens(30, number), checkpoint_positions=[100, 300, 500]),
        )
        history = list(turn.tokens)

    def parting_at(length):
        return cached(scheduler, backend, [*history[:length], (history[length] + 1) % VOCABULARY, 0])

    expected = [100, 300, 500, output_end, turn.stable_length]
    assert [parting_at(length + 3) for length in expected] == expected


def test_a_long_history_is_not_stopped_for_checkpoints_that_would_be_dropped():
    backend = CheckpointBackend(chaotic, max_batch_tokens=4096)
    run(Scheduler(backend), backend, sequence(tokens(2000), 1, checkpoint_positions=range(10, 1990, 10)))
    assert len(backend.passes) == backend.max_checkpoints + 1


@pytest.mark.parametrize(
    "kind", [PagedBackend, CheckpointBackend, functools.partial(CheckpointBackend, max_slots=1)]
)
def test_a_long_conversation_is_not_prefilled_again_after_sub_agents_have_run(kind):
    backend = kind(chaotic, context=1024, capacity=1024)
    scheduler, opening = Scheduler(backend, max_swapped_bytes=4000), tokens(203)
    run(scheduler, backend, long := sequence(opening + tokens(815, 1), checkpoint_positions=[203]))
    for number in range(3):
        cached(scheduler, backend, [*opening, number, *tokens(400, 2 + number)], checkpoint_positions=[203])
    assert cached(scheduler, backend, list(long.tokens), max_output=1) == len(long.tokens) - 1


def test_right_drafts_save_passes():
    backend, turn = PagedBackend(chaotic), sequence([1], max_output=160)
    truth = alone(turn, 160)[1:]
    turn.output_state = Endless(lambda written: [(token, 0.99) for token in truth[written:]])
    run(Scheduler(backend), backend, turn)
    assert len(backend.passes) == 160 / backend.max_logits


def test_drafts_that_promise_much_and_fail_soon_stop_costing():
    plain, drafted = PagedBackend(chaotic, row_seconds=0.004), PagedBackend(chaotic, row_seconds=0.004)
    run(Scheduler(plain), plain, sequence([1], max_output=1000))
    turn = sequence([1], max_output=1000)
    truth = alone(turn, 1000)[1:]
    turn.output_state = Endless(
        lambda written: [((token + 1) % VOCABULARY, 0.9) for token in truth[written:]]
    )
    run(Scheduler(drafted), drafted, turn)
    assert seconds(drafted) < 1.03 * seconds(plain)


def test_a_grammar_that_fails_ends_its_own_turn_only():
    class Failing(Endless):
        def masks(self, draft):
            raise InvalidRequest("too complex")

    backend = PagedBackend(chaotic)
    failing, other = sequence([1], output_state=Failing()), sequence([2])
    run(Scheduler(backend), backend, failing, other)
    assert isinstance(failing.outcome, InvalidRequest) and failing.num_output_tokens == 0
    assert other.num_output_tokens == 5


def drafted_seconds(rollback, wrong_every, row_seconds):
    backend = CheckpointBackend(chaotic, rollback=rollback, row_seconds=row_seconds)
    turn, scheduler = sequence([1], max_output=600), Scheduler(backend)
    drafted_tokens = [
        (token + (n % wrong_every == 0)) % VOCABULARY for n, token in enumerate(alone(turn, 600)[1:], 1)
    ]
    turn.output_state = Endless(
        lambda written: [(token, 1 - 1 / wrong_every) for token in drafted_tokens[written:]]
    )
    run(scheduler, backend, turn)
    assert list(turn.tokens) == alone(turn)
    num_drafts = sum(spans[0].num_logits > 1 for spans in backend.passes)
    return seconds(backend) + (num_drafts * rollback.snapshot_seconds if rollback else 0)


@pytest.mark.parametrize("row_seconds", [0.0001, 0.003])
@pytest.mark.parametrize("snapshot_seconds", [0.001, 0.01])
def test_drafts_that_must_be_recomputed_are_used_only_where_they_pay(row_seconds, snapshot_seconds):
    plain, rollback = drafted_seconds(None, 2, row_seconds), Rollback(15, 0, snapshot_seconds)
    assert drafted_seconds(rollback, 100, row_seconds) < 0.65 * plain
    for wrong_every in (2, 3, 6):
        assert drafted_seconds(rollback, wrong_every, row_seconds) <= 1.02 * plain


def test_a_draft_head_drafts_only_where_suffix_matching_is_weak():
    backend, turn = (
        CheckpointBackend(chaotic, rollback=Rollback(15, 3)),
        sequence([1], 200, settings=GREEDY),
    )
    head, truth = FakeHead(backend, likeliest), alone(turn, 200)[1:]
    turn.output_state = Endless(
        lambda written: [(token, 0.999) for token in truth[written:160]] or [(0, 0.3)]
    )
    run(Scheduler(backend), backend, turn)
    assert list(turn.tokens) == alone(turn)
    assert (len(backend.passes), head.num_steps) == (160 / 16 + 40 / 4, 30)


@pytest.mark.parametrize(("shift", "head_seconds"), [(1, 0.001), (0, 0.02)], ids=["wrong", "slow"])
def test_a_draft_head_that_does_not_pay_is_seldom_asked(shift, head_seconds):
    backend = PagedBackend(chaotic)
    head = FakeHead(backend, lambda text: (likeliest(text) + shift) % VOCABULARY, head_seconds)
    run(Scheduler(backend), backend, sequence([1], 1000, settings=GREEDY))
    assert seconds(backend) + head.num_steps * head_seconds < 1.05 * 1000 * backend.cost(1)
