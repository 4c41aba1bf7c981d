"""Idle prefill takes only time and room that no request needs."""

import random
import tempfile
from pathlib import Path

import pytest

from tests.inference.scheduler.scheduling import alone, cached, chaotic, forecast, run, sequence, step, tokens
from tests.inference.scheduler.test_scheduler import both_backends, some_backend, some_turn
from tests.support.fake_backends import CheckpointBackend, PagedBackend
from trunkline_inference.core.sequence import Outlook
from trunkline_inference.kv_cache.disk_cache import DiskCache
from trunkline_inference.kv_cache.prefix import MIN_WORTHWHILE_TOKENS
from trunkline_inference.kv_cache.retention import EXPECTED_SECONDS, Worth
from trunkline_inference.scheduler.scheduler import Scheduler


def pause(scheduler, backend, *forecasts):
    scheduler.prefill_while_idle(forecasts)
    run(scheduler, backend)


def needed(cache):
    """The entries that idle prefill must leave whole, and those that it must also leave on the device."""
    entries = [
        entry
        for entry in (*cache.idle, *cache.swapped_bytes)
        if entry.worth is Worth.NEEDED and entry.length > MIN_WORTHWHILE_TOKENS
    ]
    whole = {(entry, entry.length, str(entry.checkpoints)) for entry in entries}
    return whole | {entry for entry in entries if entry.outlook.awaits_result and entry in cache.idle}


def checked_step(scheduler, backend, requests):
    before, num_passes = needed(scheduler.cache), len(backend.passes)
    idle_tokens, is_idle = (
        scheduler.totals.idle_prefill_tokens,
        all(each.outcome is not None for each in requests),
    )
    step(scheduler, backend)
    if is_idle:
        assert before <= needed(scheduler.cache)
        assert (scheduler.num_running, scheduler.num_waiting) == (0, 0)
        assert not any(span.num_logits for spans in backend.passes[num_passes:] for span in spans)
    else:
        assert scheduler.totals.idle_prefill_tokens == idle_tokens
        assert not any(entry.outlook.is_forecast for entry in scheduler.cache.busy)


@both_backends
@pytest.mark.parametrize("seed", range(40))
def test_any_forecasts_yield_at_once_lose_nothing_needed_and_change_no_output(kind, seed):
    rng = random.Random(seed)
    backend, requests, earlier = some_backend(kind, rng), [], []
    with tempfile.TemporaryDirectory() as folder:
        disk = DiskCache(Path(folder), "fake", 10**6) if backend.abilities.storage and seed % 2 else None
        scheduler = Scheduler(backend, rng.choice([0, 500, 5000]), disk)
        for _ in range(16):
            turn = some_turn(rng, earlier)
            conversation, awaits_result = f"{turn.tenant}{rng.randrange(3)}", rng.random() < 0.3
            if rng.random() < 0.5:
                turn = forecast(turn.tokens, turn.tenant, conversation, awaits_result=awaits_result)
                scheduler.prefill_while_idle([turn])
            else:
                turn.outlook = Outlook(conversation, awaits_result=awaits_result)
                requests.append(turn)
                scheduler.submit(turn)
            earlier.append(turn)
            for _ in range(rng.choice([1, 3, 80, 80])):
                checked_step(scheduler, backend, requests)
            if scheduler.cache.idle and rng.random() < 0.2:
                rng.choice(scheduler.cache.idle).used_at -= 2 * EXPECTED_SECONDS
        run(scheduler, backend)
        assert not scheduler.cache.busy
        scheduler.clear()
        if disk:
            disk.close()
    assert backend.is_empty
    totals = scheduler.totals
    assert totals.input_tokens == sum(each.num_input_tokens for each in requests)
    assert totals.idle_prefill_used_tokens <= min(totals.idle_prefill_tokens, totals.cached_tokens)
    assert all(list(each.tokens) == alone(each) and each.outcome is not None for each in requests)


def cached_after_a_pause(kind, seed, has_forecasts):
    """Plays a few conversations and a pause. Gives the cached tokens of a retry or a tool turn in one."""
    rng = random.Random(seed)
    backend = some_backend(kind, rng)
    scheduler, opening = Scheduler(backend, rng.choice([0, 500, 5000])), tokens(rng.choice([0, 20, 150]))
    turns = []
    for number in range(rng.randint(1, 3)):
        outlook = Outlook(number, awaits_result=rng.random() < 0.5)
        turns.append(sequence(opening + tokens(rng.randint(10, 200), number + 1), outlook=outlook))
        run(scheduler, backend, turns[-1])
    for turn in rng.choices(turns, k=3):
        kept = turn.tokens[: max(len(turn.tokens) - rng.choice([3, 30, 100, 200]), 0)]
        rewritten = [*kept, *tokens(rng.randint(5, 200), 9)][:398]
        num_steps = rng.choice([1, 3, 80])
        if has_forecasts:
            scheduler.prefill_while_idle([forecast(rewritten, conversation=turn.outlook.conversation_id)])
            for _ in range(num_steps):
                step(scheduler, backend)
    turn = rng.choice(turns)
    prompt = rng.choice([turn.tokens[: turn.num_prompt_tokens], [*turn.tokens, *tokens(20)]])
    return cached(scheduler, backend, prompt, outlook=Outlook(turn.outlook.conversation_id))


@both_backends
@pytest.mark.parametrize("seed", range(60))
def test_no_forecast_costs_a_retry_or_a_tool_turn_a_token(kind, seed):
    assert cached_after_a_pause(kind, seed, True) >= cached_after_a_pause(kind, seed, False)


@both_backends
@pytest.mark.parametrize("length", [100, 400])
def test_a_turn_that_made_way_for_a_similar_forecast_is_taken_back_whole(kind, length):
    backend = kind(chaotic, context=512, capacity=length + 50)
    backend.idle_slots_cost_time = True
    scheduler = Scheduler(backend, 5000)
    cached(scheduler, backend, prompt := tokens(length), checkpoint_positions=[length - 90])
    pause(scheduler, backend, forecast(prompt[:-90] + tokens(90, 1)))
    assert scheduler.totals.idle_prefill_tokens >= 80
    assert cached(scheduler, backend, prompt) >= length - 2


@both_backends
def test_a_request_takes_the_next_step_and_the_forecast_then_goes_on_from_where_it_was(kind):
    backend = kind(chaotic, max_batch_tokens=1024, row_seconds=0.002)
    scheduler = Scheduler(backend)
    scheduler.prefill_while_idle([forecast(prefix := tokens(1000))])
    while not backend.passes:
        step(scheduler, backend)
    assert backend.cost(len(backend.passes[0][0].tokens)) <= 0.25
    scheduler.submit(other := sequence(tokens(20, 1), 1, "other"))
    step(scheduler, backend)
    assert [span.tokens[:9] for span in backend.passes[-1]] == [other.tokens[:9].tolist()]
    run(scheduler, backend)
    assert cached(scheduler, backend, [*prefix, 1, 2], tenant="other") < 20
    assert cached(scheduler, backend, [*prefix, 1, 2]) == 1000
    assert scheduler.totals.idle_prefill_tokens == scheduler.totals.idle_prefill_used_tokens == 1000


def test_a_conversation_that_goes_on_drops_its_forecast():
    scheduler = Scheduler(backend := PagedBackend(chaotic))
    scheduler.prefill_while_idle([forecast(tokens(500), conversation=1)])
    cached(scheduler, backend, tokens(20, 1), outlook=Outlook(1))
    assert scheduler.totals.idle_prefill_tokens == 0


@both_backends
@pytest.mark.parametrize(
    ("awaits_result", "host_bytes", "is_prefilled"),
    [(False, 1000, True), (False, 0, False), (True, 1000, False)],
)
def test_in_a_full_cache_only_an_answered_turn_makes_way_and_only_to_host_memory(
    kind, awaits_result, host_bytes, is_prefilled
):
    scheduler = Scheduler(backend := kind(chaotic, context=512, capacity=512), host_bytes)
    cached(scheduler, backend, prompt := tokens(400), outlook=Outlook(1, awaits_result=awaits_result))
    pause(scheduler, backend, forecast(tokens(400, 1), conversation=1))
    assert scheduler.totals.idle_prefill_tokens >= 390 if is_prefilled else not scheduler.cache.swapped_bytes
    assert cached(scheduler, backend, prompt) >= 398


def test_a_parent_that_awaits_its_forked_sub_agent_keeps_its_kv_cache():
    scheduler = Scheduler(backend := PagedBackend(chaotic, context=512, capacity=640))
    history = tokens(100)
    cached(scheduler, backend, child := history + tokens(50, 1), outlook=Outlook(1))
    cached(scheduler, backend, parent := history + tokens(200, 2), outlook=Outlook(1, awaits_result=True))
    cached(scheduler, backend, child + tokens(20), outlook=Outlook(1))
    pause(scheduler, backend, forecast(tokens(400, 3), conversation=1))
    assert cached(scheduler, backend, parent) == 299


def test_a_request_evicts_a_forecast_before_an_older_turn():
    scheduler = Scheduler(backend := PagedBackend(chaotic, context=512, capacity=1024))
    cached(scheduler, backend, prompt := tokens(400))
    pause(scheduler, backend, forecast(tokens(400, 1)))
    cached(scheduler, backend, tokens(400, 2))
    assert cached(scheduler, backend, prompt) == 399


def test_where_idle_slots_cost_time_a_tool_turn_finds_only_its_own():
    backend = CheckpointBackend(chaotic)
    backend.idle_slots_cost_time = True
    scheduler = Scheduler(backend, 5000)
    cached(scheduler, backend, tokens(400), outlook=(waiting := Outlook(1, awaits_result=True)))
    pause(scheduler, backend, forecast(tokens(400, 1), conversation=1))
    assert [entry.outlook for entry in scheduler.cache.idle] == [waiting]
    assert [entry.length for entry in scheduler.cache.swapped_bytes] == [400]


def test_where_idle_slots_cost_time_a_forecast_that_host_memory_cannot_hold_slows_no_turn():
    backend = CheckpointBackend(chaotic)
    backend.idle_slots_cost_time = True
    scheduler = Scheduler(backend, 0)
    pause(scheduler, backend, forecast(tokens(400, 1)))
    cached(scheduler, backend, tokens(400))
    assert [entry.outlook.is_forecast for entry in scheduler.cache.idle] == [False]
