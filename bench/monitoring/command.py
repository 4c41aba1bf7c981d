"""The edge's CPU time with its request reports, as a ratio to that of an edge without them.

Each edge is a process before one mock Chat upstream, so no model's work dilutes a ratio. `bare` lacks the
middleware that gives ids, logs, counts and traces. `default` has it, and logs to a file. `quiet` logs no
request, `json` logs as JSON, and `traced` also exports every span to a collector on loopback. A figure is the
median of the rounds, and a ratio the median of their ratios.

- `smallest`: a streamed request of one short message, with 4 tokens of output. The sides take turns with each
  request, in a shuffled order.
- `agent`: the same for an agent's first request, with its instructions and tools.
- `token`: for each token of an answer of 1,000, which all sides stream at once at 500 tokens a second.
"""

import argparse
import contextlib
import functools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import psutil

from bench.gateway.callers import caller
from bench.gateway.gateways import Gateway, MockUpstream, mock_upstream
from bench.gateway.measures import FEW_TOKENS, idle_cpu_seconds
from bench.gateway.requests import MODEL, Json, Requests
from bench.ports import come_up, free_port
from trunkline_runtime.errors import StartupError

_REQUESTS_PER_ROUND = 64
_LONG_ANSWER_TOKENS = 1000
_STEP_SECONDS = 0.002
_START_SECONDS = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=11)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    smallest = {"model": MODEL, "input": "Hi.", "stream": True, "store": False}
    with mock_upstream() as upstream, _edges(upstream) as edges, contextlib.ExitStack() as stack:
        calls = [stack.enter_context(caller("responses", edge.port)) for edge in edges.values()]
        threads, order = stack.enter_context(ThreadPoolExecutor(len(calls))), random.Random(0)

        def in_turns(request: Json) -> None:
            for call in order.sample(each := calls * _REQUESTS_PER_ROUND, len(each)):
                call(request, FEW_TOKENS)

        def all_at_once() -> None:
            list(threads.map(lambda call: call(smallest, _LONG_ANSWER_TOKENS), calls))

        figures = {
            name: _compared(
                edges, functools.partial(in_turns, request), _REQUESTS_PER_ROUND, arguments.rounds
            )
            for name, request in (("smallest", smallest), ("agent", Requests().opening()))
        }
        upstream.set_pace(_STEP_SECONDS)
        return figures | {"token": _compared(edges, all_at_once, _LONG_ANSWER_TOKENS, arguments.rounds)}


def _compared(
    edges: Mapping[str, Gateway], work: Callable[[], None], count: int, num_rounds: int
) -> dict[str, Any]:
    """`work` has each side do `count` of something. Its first round is a warm-up."""
    everyone = Gateway(0, {side: edge.processes["edge"] for side, edge in edges.items()})
    rounds = []
    for _ in range(1 + num_rounds):
        before = idle_cpu_seconds(everyone)
        work()
        rounds.append({side: used - before[side] for side, used in idle_cpu_seconds(everyone).items()})
    del rounds[0]
    return {
        side: {
            "us": round(1e6 * statistics.median(each[side] for each in rounds) / count, 1),
            "ratio": round(statistics.median(each[side] / each["bare"] for each in rounds), 3),
        }
        for side in edges
    }


class _Collector(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(200)
        self.end_headers()


@contextlib.contextmanager
def _edges(upstream: MockUpstream) -> Iterator[dict[str, Gateway]]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench")))
        config, broker = folder / "trunkline.toml", f"unix:{folder}/broker"
        config.write_text(
            f'[upstreams.a]\nkind = "chat"\nbase_url = "{upstream.url}/v1"\nmodels = ["{MODEL}"]'
        )
        log = stack.enter_context((folder / "log").open("w"))
        collector = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Collector))
        threading.Thread(target=collector.serve_forever).start()
        stack.callback(collector.shutdown)

        def start(module: str, *args: str, **variables: str) -> subprocess.Popen[bytes]:
            environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **variables}
            command = [sys.executable, "-m", module, *args, f"--config={config}"]
            process = stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            stack.callback(process.terminate)
            return process

        start("trunkline_cli", "toolbroker", f"--listen={broker}")
        sides = {
            "bare": {},
            "default": {},
            "quiet": {"TRUNKLINE_LOG_LEVEL": "warning"},
            "json": {"TRUNKLINE_LOG_FORMAT": "json"},
            "traced": {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"},
        }
        edges = {}
        for side, variables in sides.items():
            module, port = "bench.monitoring.bare_edge" if side == "bare" else "trunkline_cli", free_port()
            process = start(module, "edge", f"--port={port}", f"--toolbroker={broker}", **variables)
            if not come_up([process], {port: "/health"}, _START_SECONDS):
                raise StartupError(f"An edge did not start:\n{(folder / 'log').read_text()[-2000:]}")
            edges[side] = Gateway(port, {"edge": psutil.Process(process.pid)})
        yield edges
