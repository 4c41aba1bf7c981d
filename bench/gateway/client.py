"""A Responses client that costs little, and fails on anything but a whole answer."""

import http.client
import json
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from trunkline_runtime.errors import Unavailable

API_KEY = "sk-bench-local-mock"
_HEADERS = {"content-type": "application/json", "authorization": f"Bearer {API_KEY}"}
TIMEOUT_SECONDS = 120
ENDS = ("response.completed", "response.incomplete", "response.failed", "error")
_END = re.compile("|".join(f'"type": ?"{end}"' for end in ENDS).encode())


class Refused(Unavailable):
    pass


@dataclass(frozen=True)
class Answer:
    # The seconds from the start of sending to each delta of text.
    delta_times: list[float]
    response: dict[str, Any]


def ask(port: int, body: bytes) -> Answer:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
    try:
        connection.connect()
        started = time.perf_counter()
        connection.request("POST", "/v1/responses", body, _HEADERS)
        stream = connection.getresponse()
        if stream.status != 200:
            raise Refused(f"The answer has status {stream.status}: {stream.read()[:500]!r}")
        events = (line.removeprefix(b"data: ") for line in stream if line.startswith(b"data: {"))
        answer = read_answer(events, started)
        stream.read()  # a gateway would take an early close for a client that left
        return answer
    finally:
        connection.close()


def read_answer(events: Iterable[bytes], started: float) -> Answer:
    """Reads events up to the answer's last. It decodes no delta, since there may be many."""
    delta_times, last = [], {}
    for event in events:
        if b'"response.output_text.delta"' in event:
            delta_times.append(time.perf_counter() - started)
        elif _END.search(event) and (last := json.loads(event))["type"] in ENDS:
            break
    if last.get("type") not in ("response.completed", "response.incomplete"):
        raise Refused(f"The answer failed: {last.get('response', last).get('error')}")
    return Answer(delta_times, last["response"])
