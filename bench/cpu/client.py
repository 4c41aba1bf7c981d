"""Times one streamed Responses request."""

import http.client
import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from trunkline_runtime.errors import Unavailable

_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Answer:
    seconds: float
    first_delta_seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    # The text, then each call with its arguments in one layout.
    output: str
    prefill_seconds: float | None = None  # only llama.cpp's server tells


def ask(port: int, request: dict[str, Any]) -> Answer:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT_SECONDS)
    body = json.dumps(request | {"model": "bench", "stream": True})
    started = time.perf_counter()
    try:
        connection.request("POST", "/v1/responses", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise Unavailable(f"A server answered {response.status}: {response.read().decode()}")
        return read_answer((time.perf_counter() - started, line) for line in response)
    finally:
        connection.close()


def read_answer(lines: Iterable[tuple[float, bytes]]) -> Answer:
    """Takes the stream's lines, each with the seconds since the request."""
    first_delta_seconds, event = None, None
    for seconds, line in lines:
        if not line.startswith(b"data: {"):
            continue
        event = json.loads(line.removeprefix(b"data: "))
        if first_delta_seconds is None and event.get("delta"):
            first_delta_seconds = seconds
        if event.get("type") in ("response.completed", "response.incomplete"):
            usage = event["response"]["usage"]
            return Answer(
                seconds,
                first_delta_seconds or seconds,
                usage["input_tokens"],
                usage["input_tokens_details"]["cached_tokens"],
                usage["output_tokens"],
                "".join(map(_text, event["response"]["output"])),
                event["timings"]["prompt_ms"] / 1000 if "timings" in event else None,
            )
    raise Unavailable(f"A server's stream ended with {event}.")


def _text(item: dict[str, Any]) -> str:
    if item["type"] != "function_call":
        return "".join(part["text"] for part in item["content"])
    try:
        return f"{item['name']}({json.dumps(json.loads(item['arguments']))})"
    except json.JSONDecodeError:
        return f"{item['name']}({item['arguments']}"
