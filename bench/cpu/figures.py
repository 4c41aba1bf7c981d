"""Computes the figures from the timed answers. A speedup above 1 means that Trunkline is faster."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from bench.cpu.client import Answer

OURS, DEFAULT = "trunkline", "default"
# Each side's answers to the same requests, in the same order.
Answers = Mapping[str, Sequence[Answer]]

_REPEAT_WORDS = 4


def tool_figures(answers: Answers) -> dict[str, Any]:
    """A speedup counts only turns in which both sides wrote the same, so brevity cannot pass for speed."""
    sides = {name: _totals(side) for name, side in answers.items()}
    peers = [name for name in answers if name != OURS]
    for name in peers:
        pairs = list(zip(answers[OURS], answers[name], strict=True))
        same = [(ours, theirs) for ours, theirs in pairs if ours.output == theirs.output]
        sides[name] |= {
            "identical_outputs": len(same),
            "speedup": _speedup(same),
            "speedup_on_all_turns": _speedup(pairs),
        }
    return {"turns": len(answers[OURS]), **_headline(sides), "sides": sides}


def prose_figures(answers: Answers) -> dict[str, Any]:
    """Decoding alone, from the first delta to the end. A speedup is the median of the requests' own."""
    sides = {name: _decoding(side) for name, side in answers.items()}
    for name in answers.keys() - {OURS}:
        pairs = list(zip(answers[OURS], answers[name], strict=True))
        speedups = sorted(_pace(theirs) / _pace(ours) for ours, theirs in pairs)
        sides[name] |= {
            "identical_outputs": sum(ours.output == theirs.output for ours, theirs in pairs),
            "speedup": round(statistics.median(speedups), 3),
            "speedup_interval": _median_interval(speedups),
        }
    return {**_headline(sides), "sides": sides}


def prefill_figures(answers: Answers) -> dict[str, Any]:
    """Prefill figures come from the first request, which finds the KV cache empty."""
    first = {name: side[0] for name, side in answers.items()}
    seconds = {name: round(answer.first_delta_seconds, 2) for name, answer in first.items()}
    return {"prompt_tokens": first[OURS].prompt_tokens, "first_token_seconds": seconds}


def _headline(sides: Mapping[str, Mapping[str, Any]]) -> dict[str, float | None]:
    speedups = [side["speedup"] for side in sides.values() if side.get("speedup")]
    return {"speedup_vs_default": sides[DEFAULT]["speedup"], "speedup_vs_best": min(speedups, default=None)}


def _median_interval(rising: Sequence[float]) -> list[float] | None:
    """The median's 95% confidence interval, by the sign test. Fewer than six values give none."""
    count = len(rising)
    tails = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    rank = sum(tail <= 0.025 for tail in tails)
    return [round(rising[rank - 1], 3), round(rising[-rank], 3)] if rank else None


def _speedup(pairs: Sequence[tuple[Answer, Answer]]) -> float | None:
    if not pairs:
        return None
    return round(sum(theirs.seconds for _, theirs in pairs) / sum(ours.seconds for ours, _ in pairs), 3)


def _totals(answers: Sequence[Answer]) -> dict[str, Any]:
    totals = {
        "seconds": round(sum(answer.seconds for answer in answers), 2),
        "prompt_tokens": sum(answer.prompt_tokens for answer in answers),
        "prompt_tokens_read": sum(answer.prompt_tokens - answer.cached_tokens for answer in answers),
        "output_tokens": sum(answer.output_tokens for answer in answers),
    }
    if prefill_seconds := sum(answer.prefill_seconds or 0 for answer in answers):
        totals["prefill_seconds"] = round(prefill_seconds, 2)
    return totals


def _decoding(answers: Sequence[Answer]) -> dict[str, Any]:
    return {
        "ms_per_token": round(1000 * statistics.median(map(_pace, answers)), 2),
        "output_tokens": sum(answer.output_tokens for answer in answers),
        "repeated_share": round(statistics.mean(_repeated_share(answer.output) for answer in answers), 3),
    }


def _pace(answer: Answer) -> float:
    return (answer.seconds - answer.first_delta_seconds) / max(answer.output_tokens - 1, 1)


def _repeated_share(text: str) -> float:
    """How many of the text's runs of a few words occur earlier in it."""
    words = text.split()
    runs = list(zip(*(words[start:] for start in range(_REPEAT_WORDS)), strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0
