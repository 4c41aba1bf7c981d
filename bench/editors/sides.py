"""Runs Trunkline and llama.cpp's server on one GGUF, and times the same requests on each."""

import contextlib
import http.client
import itertools
import json
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from bench.cpu import servers
from bench.cpu.peer import Flags
from trunkline_runtime.errors import Unavailable

Json = dict[str, Any]
OURS = "trunkline"
# Servers close a connection that has been idle for five seconds.
_KEEP_ALIVE_SECONDS = 3
# OpenMP's threads spin for some milliseconds after a request, and would take a core from the next side.
_SETTLE_SECONDS = 0.03


@dataclass(frozen=True)
class Timed:
    answer: Json
    seconds: float
    # Of the server's processes together.
    cpu_seconds: float

    @property
    def computed_tokens(self) -> int:
        usage = self.answer["usage"]
        return int(usage["prompt_tokens"] - usage.get("prompt_tokens_details", {}).get("cached_tokens", 0))

    @property
    def output_tokens(self) -> int:
        return int(self.answer["usage"].get("completion_tokens", 0))


class Side:
    """One server, with a connection that stays open as an editor's does."""

    def __init__(self, port: int, process: psutil.Process) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
        self._processes = [process, *process.children(recursive=True)]
        self._last_used = time.monotonic()

    def ask(self, path: str, body: Json) -> Timed:
        if time.monotonic() - self._last_used > _KEEP_ALIVE_SECONDS:
            self.hang_up()
        cpu_before, started = self._cpu_seconds(), time.perf_counter()
        self.send(path, body)
        response = self._connection.getresponse()
        answer, seconds = response.read(), time.perf_counter() - started
        self._last_used = time.monotonic()
        if response.status != 200:
            raise Unavailable(f"{path} answered {response.status}: {answer[:300]!r}")
        return Timed(json.loads(answer), seconds, self._cpu_seconds() - cpu_before)

    def send(self, path: str, body: Json) -> None:
        encoded = json.dumps({"model": "bench"} | body).encode()
        self._connection.request("POST", path, encoded, {"content-type": "application/json"})

    def hang_up(self) -> None:
        """The next request opens a new connection."""
        self._connection.close()

    def _cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._processes)


@contextlib.contextmanager
def started(gguf: Path, peers: Mapping[str, Flags]) -> Iterator[dict[str, Side]]:
    with contextlib.ExitStack() as stack:
        starts = {OURS: servers.trunkline(gguf)} | {name: servers.peer(gguf, peers[name]) for name in peers}
        sides = {name: Side(*stack.enter_context(start)) for name, start in starts.items()}
        for side in sides.values():
            stack.callback(side.hang_up)
        yield sides


def interleaved(sides: Mapping[str, Side], path: str, bodies: Sequence[Json]) -> dict[str, list[Timed]]:
    """Each request goes to every side in turn, and the sides take turns to be first."""
    names, results = list(sides), {name: list[Timed]() for name in sides}
    for number, body in enumerate(bodies):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(_SETTLE_SECONDS)
            results[name].append(sides[name].ask(path, body))
    return results


def with_equal_output(results: Mapping[str, Sequence[Timed]]) -> dict[str, list[Timed]]:
    """Keeps the requests where every side wrote as many tokens. Rounding can end a greedy answer early."""
    is_equal = [len({each.output_tokens for each in row}) == 1 for row in zip(*results.values(), strict=True)]
    return {name: list(itertools.compress(timed, is_equal)) for name, timed in results.items()}


def timings(results: Mapping[str, Sequence[Timed]]) -> Json:
    """The median wall time and the mean CPU time of a request, and the work of all."""
    return {
        name: {
            "ms": round(1000 * statistics.median(each.seconds for each in timed), 2),
            "cpu_ms": round(1000 * statistics.mean(each.cpu_seconds for each in timed), 2),
            "requests": len(timed),
            "computed_tokens": sum(each.computed_tokens for each in timed),
            "output_tokens": sum(each.output_tokens for each in timed),
        }
        for name, timed in results.items()
        if timed
    }
