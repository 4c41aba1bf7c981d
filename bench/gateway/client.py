"""A Responses client that costs little, and fails on anything but a whole answer."""

import http.client
import json
import time
from dataclasses import dataclass
from typing import Any

from trunkline_runtime.errors import Unavailable

API_KEY = "sk-bench-local-mock"
_HEADERS = {"content-type": "application/json", "authorization": f"Bearer {API_KEY}"}
_TIMEOUT_SECONDS = 120


class Refused(Unavailable):
    pass


@dataclass(frozen=True)
class Answer:
    # The seconds from the start of sending to each delta of text.
    delta_times: list[float]
    response: dict[str, Any]


def ask(port: int, body: bytes) -> Answer:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT_SECONDS)
    try:
        connection.connect()
        started = time.perf_counter()
        connection.request("POST", "/v1/responses", body, _HEADERS)
        stream = connection.getresponse()
        if stream.status != 200:
            raise Refused(f"The answer has status {stream.status}: {stream.read()[:500]!r}")
        delta_times, last = [], b"{}"
        for line in stream:
            if line.startswith(b"data: {"):
                last = line.removeprefix(b"data: ")
                if b'"response.output_text.delta"' in line:
                    delta_times.append(time.perf_counter() - started)
    finally:
        connection.close()
    event = json.loads(last)
    if event.get("type") not in ("response.completed", "response.incomplete"):
        raise Refused(f"The answer failed: {event.get('response', event).get('error')}")
    return Answer(delta_times, event["response"])
