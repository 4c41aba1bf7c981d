import json

import pytest

from bench.cpu import conversations
from bench.cpu.client import Answer, read_answer
from bench.cpu.figures import DEFAULT, OURS, prose_figures, tool_figures
from trunkline_runtime.errors import Unavailable


def answer(seconds, output, first=0.0, output_tokens=11):
    return Answer(seconds, first, 100, 60, output_tokens, output)


def stream(*events):
    return [(float(second), f"data: {json.dumps(event)}\n".encode()) for second, event in enumerate(events)]


def completed(arguments):
    usage = {"input_tokens": 9, "input_tokens_details": {"cached_tokens": 4}, "output_tokens": 3}
    call = {"type": "function_call", "name": "f", "arguments": arguments}
    return {"type": "response.completed", "response": {"usage": usage, "output": [call]}}


def test_a_shorter_output_does_not_pass_for_speed():
    figures = tool_figures(
        {
            OURS: [answer(2, "same"), answer(1, "brief")],
            DEFAULT: [answer(3, "same"), answer(30, "endless")],
            "tuned": [answer(1, "same"), answer(2, "brief")],
        }
    )
    assert (figures["speedup_vs_default"], figures["speedup_vs_best"]) == (1.5, 1.0)
    default = figures["sides"][DEFAULT]
    assert (default["identical_outputs"], default["speedup_on_all_turns"]) == (1, 11)
    assert (default["prompt_tokens"], default["prompt_tokens_read"]) == (200, 80)


def test_without_an_identical_output_there_is_no_speedup():
    figures = tool_figures({OURS: [answer(1, "a")], DEFAULT: [answer(2, "b")]})
    assert (figures["speedup_vs_default"], figures["speedup_vs_best"]) == (None, None)


def test_prose_is_timed_by_the_token_and_without_its_prefill():
    ours, theirs = answer(6, "a b c d " * 2, first=5), answer(5, "e", first=1, output_tokens=21)
    figures = prose_figures({OURS: [ours], DEFAULT: [theirs]})
    assert figures["speedup_vs_default"] == 2
    assert figures["sides"][OURS] == {"ms_per_token": 100, "output_tokens": 11, "repeated_share": 0.2}


@pytest.mark.parametrize(("count", "expected"), [(5, None), (6, [1, 6]), (10, [2, 9]), (24, [7, 18])])
def test_a_prose_speedup_has_the_sign_tests_interval(count, expected):
    theirs = [answer(seconds, "") for seconds in range(count, 0, -1)]
    figures = prose_figures({OURS: [answer(1, "")] * count, DEFAULT: theirs})
    assert figures["sides"][DEFAULT]["speedup_interval"] == expected


def test_calls_are_compared_whatever_their_layout():
    spaced = read_answer(stream({"type": "response.created"}, {"delta": "{"}, completed('{ "a" : 1 }')))
    assert spaced == Answer(2, 1, 9, 4, 3, read_answer(stream(completed('{"a":1}'))).output)
    assert spaced.output != read_answer(stream(completed('{"a":2}'))).output


def test_a_failed_stream_is_not_timed():
    with pytest.raises(Unavailable, match="failed"):
        read_answer(stream({"type": "response.failed"}))


def test_each_turn_extends_the_last_and_holds_no_answer_of_its_own():
    for steps in conversations.TUNING + conversations.HELD_OUT:
        history = []
        for step, request in zip(steps, conversations.requests(steps), strict=True):
            assert request["input"][: len(history)] == history
            history = request["input"]
            assert history[-1]["content"] == step.request
