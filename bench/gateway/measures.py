"""The measures. Each checks that the gateway did the work that it is timed for."""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bench.gateway.client import Answer, Refused, ask
from bench.gateway.gateways import Gateway
from bench.gateway.requests import FEW_TOKENS, Json, Requests

_WARM_UPS = 2
_IDLE_CPU_SECONDS = 0.002
_TURNS_PER_CONVERSATION = 5
_CONVERSATIONS_AT_ONCE = 4
_LARGE_OUTPUT_CHARACTERS = 20_000


def prose(gateway: Gateway, request: Json, num_tokens: int) -> Answer:
    fields = {"model": gateway.model, "max_output_tokens": num_tokens}
    answer = ask(gateway.port, json.dumps(request | fields).encode())
    if not answer.delta_times or answer.response["usage"]["output_tokens"] != num_tokens:
        raise Refused(f"The answer does not hold the {num_tokens} tokens of text that were asked for.")
    return answer


def first_token(gateways: Mapping[str, Gateway], num_bytes: int, num_samples: int) -> dict[str, Any]:
    """The median time to first token, with all but the last turn cached. The gateways alternate."""
    requests = Requests()
    base = requests.conversation(num_bytes)
    answers: dict[str, list[Answer]] = {name: [] for name in gateways}
    for _ in range(_WARM_UPS + num_samples):
        request = base | {"input": base["input"] + requests.turn()}
        for name, gateway in gateways.items():
            answers[name].append(prose(gateway, request, FEW_TOKENS))
            # What a gateway does after its answer must not slow the next one.
            idle_cpu_seconds(gateway)
    usage = answers["trunkline"][-1].response["usage"]
    return {
        "input_tokens": usage["input_tokens"],
        "cached_tokens": usage["input_tokens_details"]["cached_tokens"],
        **{
            f"{name}_ms": round(1000 * statistics.median(each.delta_times[0] for each in got[_WARM_UPS:]), 1)
            for name, got in answers.items()
        },
    }


def _cpu_seconds(gateway: Gateway) -> dict[str, float]:
    if sys.platform == "linux":
        # The id of a process's CPU clock. /proc counts in steps of 10 ms, which is several of our requests.
        return {name: time.clock_gettime(~each.pid << 3 | 2) for name, each in gateway.processes.items()}
    return {name: sum(process.cpu_times()[:2]) for name, process in gateway.processes.items()}


def idle_cpu_seconds(gateway: Gateway) -> dict[str, float]:
    """Each process's CPU time so far, once the gateway has done what it does after its answers."""
    seconds = _cpu_seconds(gateway)
    while True:
        time.sleep(0.03)
        before, seconds = seconds, _cpu_seconds(gateway)
        if sum(seconds.values()) - sum(before.values()) < _IDLE_CPU_SECONDS:
            return seconds


def cpu_per_token(gateway: Gateway, num_streams: int, num_tokens: int) -> dict[str, Any]:
    """The CPU time that long streams take beyond short ones, so what a request costs is left out."""
    requests = Requests()

    def run(length: int) -> tuple[dict[str, float], list[Answer]]:
        openings = [requests.opening() for _ in range(num_streams)]
        before = _cpu_seconds(gateway)
        with ThreadPoolExecutor(num_streams) as pool:
            answers = list(pool.map(lambda request: prose(gateway, request, length), openings))
        return {name: seconds - before[name] for name, seconds in idle_cpu_seconds(gateway).items()}, answers

    run(FEW_TOKENS)
    (short, _), (long, answers) = run(FEW_TOKENS), run(FEW_TOKENS + num_tokens)
    num_deltas = sum(len(answer.delta_times) for answer in answers)
    return {
        **{
            f"{name}_us": round(1e6 * (long[name] - short[name]) / num_streams / num_tokens, 1)
            for name in long
        },
        # Above 1, tokens were merged on their way, which makes them cheaper.
        "tokens_per_delta": round(num_streams * (FEW_TOKENS + num_tokens) / num_deltas, 2),
    }


def longest_pause(gateway: Gateway, num_bytes: int, num_tokens: int) -> dict[str, Any]:
    """The longest gap in a paced stream, while a request comes that is too large for the model."""
    requests = Requests()
    large = json.dumps(requests.conversation(num_bytes)).encode()
    prose(gateway, requests.opening(), FEW_TOKENS)
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(prose, gateway, requests.opening(), num_tokens)
        time.sleep(0.2)
        started = time.perf_counter()
        try:
            ask(gateway.port, large)
        except Refused as refusal:
            if "context_length_exceeded" not in str(refusal):
                raise
        seconds, outlasted = time.perf_counter() - started, not stream.done()
        gaps = [later - earlier for earlier, later in itertools.pairwise(stream.result().delta_times)]
    return {
        "longest_gap_ms": round(1000 * max(gaps)),
        "median_gap_ms": round(1000 * statistics.median(gaps)),
        "large_request_ms": round(1000 * seconds),
        "stream_outlasted_it": outlasted,
    }


def resident_memory(gateway: Gateway, num_turns: int) -> dict[str, Any]:
    """Megabytes after each tenth of the turns. Each conversation has a tool, so a grammar, of its own."""
    requests = Requests()
    conversations: dict[int, Json] = {}
    readings: dict[str, list[int]] = {name: [] for name in gateway.processes}
    for turn in range(num_turns):
        place = turn % _CONVERSATIONS_AT_ONCE
        if turn // _CONVERSATIONS_AT_ONCE % _TURNS_PER_CONVERSATION == 0:
            opening = requests.opening()
            conversations[place] = opening | {"tools": [*opening["tools"], requests.function(f"own_{turn}")]}
        request = conversations[place]
        [call] = ask(gateway.port, json.dumps(request | {"tool_choice": "required"}).encode()).response[
            "output"
        ]
        request["input"] += [call, requests.output_of(call, _LARGE_OUTPUT_CHARACTERS)]
        if (turn + 1) % max(num_turns // 10, 1) == 0:
            for name, process in gateway.processes.items():
                readings[name].append(process.memory_info().rss >> 20)
    totals = [sum(reading) for reading in zip(*readings.values(), strict=True)]
    return {
        "turns": num_turns,
        **{f"{name}_mb": values for name, values in readings.items()},
        "second_half_growth_mb": totals[-1] - totals[(len(totals) - 1) // 2],
    }
