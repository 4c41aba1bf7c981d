"""Idle prefill on each kind of cache."""

import pytest

from tests.inference.backends.llama_cpp.test_cache import KINDS, some_tokens
from tests.inference.backends.llama_cpp.test_head import assert_as_uncached, turn_on
from tests.inference.backends.llama_cpp.tiny_gguf import write_tiny_gguf
from tests.inference.scheduler.scheduling import Endless, forecast
from trunkline_inference.scheduler.scheduler import Scheduler


@pytest.mark.parametrize("kind", KINDS)
def test_a_follow_up_and_a_retry_get_the_logits_that_they_would_uncached(load_model, tmp_path, kind):
    architecture, _, head = kind.partition("+")
    backend = load_model(write_tiny_gguf(tmp_path / "m", architecture, head=bool(head))).backend
    scheduler, history = Scheduler(backend, 2**30), some_tokens(200)
    first, _ = turn_on(scheduler, history, Endless(), 4)
    scheduler.prefill_while_idle([forecast(rewritten := history[:50] + history[80:])])
    while scheduler.has_work:
        scheduler.step()
    turns = [turn_on(scheduler, prompt, Endless(), 4) for prompt in ([*rewritten, 1, 2, 3], history)]
    assert turns[0][0].num_cached_tokens == len(rewritten)
    assert turns[1][0].num_cached_tokens >= first.stable_length
    scheduler.clear()
    for turn, seen in turns:
        assert_as_uncached(backend, turn, seen)
