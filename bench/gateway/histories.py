"""What a turn costs as its history grows: when all of it is sent again, and when only the new items are.

Each way sends a conversation of the given size and shape once, and then adds turns to it: the last answer,
a call and a result of 2 KB. Each figure is the median of those turns.

- `whole`: the whole history over HTTP, with `store` off.
- `websocket`: the new items and `previous_response_id` on one WebSocket, with `store` off.
- `stored`: the same over HTTP, with `store` on.

The CPU time is that of the whole request with its answer of 4 tokens, and includes saving it.
"""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

from websockets.sync.client import ClientConnection, connect

from bench.gateway.client import TIMEOUT_SECONDS, Answer, Refused, ask, read_answer
from bench.gateway.gateways import Gateway
from bench.gateway.measures import idle_cpu_seconds
from bench.gateway.requests import FEW_TOKENS, OUTPUT_CHARACTERS, Json, Requests

# The characters of each result in the history.
SHAPES = {"small items": 100, "2 KB items": OUTPUT_CHARACTERS, "large items": 50_000}
_WARM_UPS = 3
_LEAST_CACHED_SHARE = 0.8


class _Agent:
    """Sends one conversation's turns in one way."""

    def __init__(self, request: Json, send: Callable[[Json], Answer], sends_whole: bool) -> None:
        self._request = request | {"max_output_tokens": FEW_TOKENS}
        self._send = send
        self._sends_whole = sends_whole

    def take_turn(self, following: list[Json]) -> Answer:
        answer = self._send(self._request)
        if self._sends_whole:
            self._request["input"] = [*self._request["input"], *answer.response["output"], *following]
        else:
            self._request |= {"input": following, "previous_response_id": answer.response["id"]}
        return answer


def _over_socket(socket: ClientConnection, request: Json) -> Answer:
    frame, started = json.dumps({"type": "response.create", **request}), time.perf_counter()
    socket.send(frame)
    return read_answer(iter(lambda: socket.recv(TIMEOUT_SECONDS, decode=False), None), started)


def turn_cost(gateway: Gateway, num_bytes: int, result_characters: int, num_samples: int) -> dict[str, Any]:
    requests = Requests()

    def agent(send: Callable[[Json], Answer], sends_whole: bool = False, store: bool = False) -> _Agent:
        return _Agent(
            requests.conversation(num_bytes, result_characters) | {"store": store}, send, sends_whole
        )

    def over_http(request: Json) -> Answer:
        return ask(gateway.port, json.dumps(request).encode())

    url = f"ws://127.0.0.1:{gateway.port}/v1/responses"
    with connect(url, proxy=None, max_size=None) as socket:
        agents = {
            "whole": agent(over_http, sends_whole=True),
            "websocket": agent(lambda request: _over_socket(socket, request)),
            "stored": agent(over_http, store=True),
        }
        figures = {}
        for way, each in agents.items():
            samples = [_sample(gateway, each, requests.turn()) for _ in range(_WARM_UPS + num_samples)]
            figures[way] = _medians(samples[_WARM_UPS:])
    return figures


def _sample(gateway: Gateway, agent: _Agent, following: list[Json]) -> dict[str, float]:
    before = idle_cpu_seconds(gateway)
    answer = agent.take_turn(following)
    after, usage = idle_cpu_seconds(gateway), answer.response["usage"]
    return {
        "first_token_ms": 1000 * answer.delta_times[0],
        **{f"{name}_cpu_ms": 1000 * (after[name] - before[name]) for name in ("edge", "worker")},
        "input_tokens": usage["input_tokens"],
        "cached_tokens": usage["input_tokens_details"]["cached_tokens"],
    }


def _medians(samples: list[dict[str, float]]) -> dict[str, float]:
    if any(each["cached_tokens"] < _LEAST_CACHED_SHARE * each["input_tokens"] for each in samples):
        raise Refused("A turn did not find its history in the cache.")
    return {name: round(statistics.median(each[name] for each in samples), 1) for name in samples[0]}
