"""Adds up the waits. A ratio is Trunkline's wait over the peer's, so the target is 0.5."""

from collections.abc import Mapping, Sequence
from typing import Any

from bench.cpu.client import Answer
from bench.cpu.figures import OURS

# One side's answers, each with the cause of its turn.
Day = Sequence[tuple[str, Answer]]


def workday_figures(days: Mapping[str, Day]) -> dict[str, Any]:
    sides = {name: _totals(day) for name, day in days.items()}
    ours = days.get(OURS)
    for name in days.keys() - {OURS} if ours else ():
        own, theirs = sides[OURS], sides[name]
        theirs |= {
            "same_work": [_work(answer) for _, answer in ours or ()] == [_work(a) for _, a in days[name]],
            "wait_ratio": round(own["wait_seconds"] / theirs["wait_seconds"], 3),
            "first_token_ratio": round(own["first_token_seconds"] / theirs["first_token_seconds"], 3),
            "tool_turn_ratio": round(own["tool_turn_seconds"] / theirs["tool_turn_seconds"], 3),
        }
    return sides


def _work(answer: Answer) -> tuple[int, int]:
    return answer.prompt_tokens, answer.output_tokens


def _totals(day: Day) -> dict[str, Any]:
    by_cause = {cause: [answer for other, answer in day if other == cause] for cause, _ in day}
    answers, tool_turns = [answer for _, answer in day], by_cause["tool_result"]
    wait, first_token = sum(a.seconds for a in answers), sum(a.first_delta_seconds for a in answers)
    output = {"seconds": round(wait - first_token, 2), "tokens": sum(a.output_tokens for a in answers)}
    return {
        "wait_seconds": round(wait, 2),
        "first_token_seconds": round(first_token, 2),
        "tool_turn_seconds": round(sum(answer.seconds for answer in tool_turns) / len(tool_turns), 3),
        "prompt_tokens": sum(answer.prompt_tokens for answer in answers),
        "by_cause": {cause: _prefill(each) for cause, each in by_cause.items()} | {"output": output},
    }


def _prefill(answers: Sequence[Answer]) -> dict[str, float]:
    return {
        "seconds": round(sum(answer.first_delta_seconds for answer in answers), 2),
        "tokens": sum(answer.prompt_tokens - answer.cached_tokens for answer in answers),
    }
