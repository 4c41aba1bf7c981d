"""Drafting pauses on quick passes while it gains nothing, and soon finds a copy again."""

import pytest

from tests.inference.scheduler.scheduling import Endless, alone, chaotic, run, sequence, step, tokens
from tests.support.fake_backends import PagedBackend
from trunkline_inference.scheduler.scheduler import Scheduler

LENGTH, COPY_START = 100, 60


def drafted_from(start, probability=0.99):
    """A sequence whose drafts are right from that output token on, and the tokens at which it was asked."""
    truth, asked = alone(sequence(tokens(8)), LENGTH)[8:], []

    def propose(written):
        asked.append(written)
        return [(token, probability) for token in truth[written:]] if written >= start else []

    return sequence(tokens(8), LENGTH, output_state=Endless(propose)), asked


@pytest.mark.parametrize("start", range(COPY_START, COPY_START + 5))
def test_prose_is_seldom_drafted_and_a_copy_is_found_within_four_tokens(start):
    turn, asked = drafted_from(start)
    run(Scheduler(backend := PagedBackend(chaotic)), backend, turn)
    assert list(turn.tokens) == alone(turn)
    assert sum(written < start for written in asked) < start / 2
    assert len(backend.passes) <= start + 4 + 3  # a pass verifies up to 16 tokens


def test_drafts_that_are_too_dear_to_use_pause_it_too():
    turn, asked = drafted_from(0, probability=0.1)
    run(Scheduler(backend := PagedBackend(chaotic, row_seconds=0.004)), backend, turn)
    assert len(backend.passes) == LENGTH and len(asked) < LENGTH / 2


def test_a_slow_pass_is_always_planned():
    turn, asked = drafted_from(LENGTH)
    run(Scheduler(backend := PagedBackend(chaotic, row_seconds=0.05)), backend, turn)
    assert asked == list(range(LENGTH))


@pytest.mark.parametrize("num_steps", range(30, 35))
def test_a_new_prompt_ends_the_pause(num_steps):
    scheduler = Scheduler(backend := PagedBackend(chaotic))
    scheduler.submit(sequence(tokens(8, seed=1), LENGTH))
    for _ in range(num_steps):
        step(scheduler, backend)
    turn, asked = drafted_from(LENGTH)
    run(scheduler, backend, turn)
    assert asked[0] == 0
