"""The CPU time of each API, and of the store, as a ratio to that of plain Responses with `store` off.

One `trunkline serve` stands before a mock Chat upstream, so no model's work dilutes a ratio, and all its
processes count. Its SQLite store is filled first. Each side sends one conversation and a new turn:

- `chat`, `messages`, `websocket`: all of it, in that API.
- `stored`: all of it with `store` on, as an agent does that leaves the default.
- `stored_unseen`: the same, but the store has seen none of that history, so it writes all of it.
- `continued`: the new turn, with the `previous_response_id` of a stored chain that was built turn by turn.

The sides take turns, in rounds. A figure is the median of the rounds, and a ratio the median of their ratios.
A request's cost is that of an answer of 4 tokens. A token's is that of long answers less that of short ones,
over many streams at 50 tokens a second.
"""

import contextlib
import functools
import json
import secrets
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.gateway.callers import Call, caller
from bench.gateway.gateways import Gateway, MockUpstream
from bench.gateway.measures import idle_cpu_seconds
from bench.gateway.requests import FEW_TOKENS, Json, Requests
from bench.gateway.upstream_cpu import MANY_STREAMS_STEP_SECONDS
from trunkline_edge.store.database import database_of
from trunkline_edge.store.rows import Record, insert
from trunkline_edge.store.schema import migrate
from trunkline_runtime.config.store import StoreConfig

_API_OF_SIDE = {
    **{api: api for api in ("responses", "chat", "messages", "websocket")},
    **dict.fromkeys(("stored", "stored_unseen", "continued"), "responses"),
}
_CHAIN_LENGTH = 20


def fill_store(state_dir: Path, count: int) -> int:
    """Fills the store with chains of short responses, and returns how many it then holds."""
    text = Requests().text(300)
    asked = json.dumps([{"role": "user", "content": text}]).encode()
    with contextlib.closing(database_of(StoreConfig(), state_dir).connect()) as connection:
        migrate(connection)
        with connection.transaction():
            latest = None
            for number in range(count):
                parent = latest if number % _CHAIN_LENGTH else None
                latest, item = f"resp_{secrets.token_hex(16)}", f"msg_{secrets.token_hex(16)}"
                said = json.dumps([{"id": item, "role": "assistant", "content": text}]).encode()
                record = Record(latest, "", int(time.time()), b"{}", b"{}", said, [item], [asked], parent)
                insert(connection, record)
        return int(connection.run("SELECT COUNT(*) FROM responses")[0][0])


class _Conversation:
    def __init__(self, num_bytes: int, call: Call) -> None:
        self._requests = Requests()
        self._base = self._requests.opening()
        self._chain_end = None
        items, self._history = self._base["input"], []
        size = len(json.dumps(self._base))
        while not self._history or size <= num_bytes:
            response = call(self._continued(items), 1)
            self._chain_end = response["id"]
            self._history += items + response["output"]
            items = self._requests.turn()
            size += len(json.dumps(items + response["output"]))

    def _continued(self, items: list[Json]) -> Json:
        return self._base | {"input": items, "store": True, "previous_response_id": self._chain_end}

    def request(self, side: str) -> Json:
        if side == "continued":
            return self._continued(self._requests.turn())
        opening, *rest = self._history
        if side == "stored_unseen":
            opening = self._requests.user_message()
        items = [opening, *rest, *self._requests.turn()]
        return self._base | {"input": items, "store": side.startswith("stored")}


@dataclass(frozen=True)
class ApiCpu:
    upstream: MockUpstream
    gateway: Gateway

    def _seconds(self, work: Callable[[], object]) -> float:
        before = sum(idle_cpu_seconds(self.gateway).values())
        work()
        return sum(idle_cpu_seconds(self.gateway).values()) - before

    def _conversation(self, num_bytes: int) -> _Conversation:
        self.upstream.set_pace(0)
        with caller("responses", self.gateway.port) as call:
            return _Conversation(num_bytes, call)

    def per_request(self, num_bytes: int, num_requests: int, num_rounds: int) -> dict[str, Any]:
        conversation = self._conversation(num_bytes)

        def milliseconds(side: str) -> float:
            requests = [conversation.request(side) for _ in range(num_requests)]
            with caller(_API_OF_SIDE[side], self.gateway.port) as call:
                call(conversation.request(side), FEW_TOKENS)
                return (
                    1e3 * self._seconds(lambda: [call(each, FEW_TOKENS) for each in requests]) / num_requests
                )

        return _compared(
            "ms", [{side: milliseconds(side) for side in _API_OF_SIDE} for _ in range(num_rounds)]
        )

    def per_token(self, num_streams: int, num_tokens: int, num_rounds: int) -> dict[str, Any]:
        conversation = self._conversation(0)
        self.upstream.set_pace(MANY_STREAMS_STEP_SECONDS)

        def microseconds(side: str) -> float:
            with contextlib.ExitStack() as stack, ThreadPoolExecutor(num_streams) as pool:
                api, port = _API_OF_SIDE[side], self.gateway.port
                calls = [stack.enter_context(caller(api, port)) for _ in range(num_streams)]

                def run(length: int) -> None:
                    for answer in [pool.submit(call, conversation.request(side), length) for call in calls]:
                        answer.result()

                run(FEW_TOKENS)
                short, long = (self._seconds(functools.partial(run, FEW_TOKENS + n)) for n in (0, num_tokens))
            return 1e6 * (long - short) / num_streams / num_tokens

        sides = [side for side in _API_OF_SIDE if side != "stored_unseen"]
        return _compared("us", [{side: microseconds(side) for side in sides} for _ in range(num_rounds)])


def _compared(unit: str, rounds: list[Mapping[str, float]]) -> dict[str, Any]:
    return {
        side: {
            unit: round(statistics.median(each[side] for each in rounds), 2),
            "ratio": round(statistics.median(each[side] / each["responses"] for each in rounds), 2),
        }
        for side in rounds[0]
    }
