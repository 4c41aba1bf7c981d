"""`scripts/bench limits`: what the costliest requests within the limits cost, and how long others wait.

It starts `trunkline serve` with a small model, and sends each shape of `shapes.py` once. Meanwhile a second
client counts the tokens of a short prompt ten times a second, which takes the edge and the worker. For each
shape it gives the status, the time to the answer, that client's longest wait, and the most that the resident
memory of all processes together grew, sampled between its requests. Compare `--scale 0.1` with the default.
"""

import argparse
import contextlib
import http.client
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil

from bench.limits.shapes import RESPONSES, SHAPES, encoded
from bench.ports import free_port
from trunkline_runtime.errors import StartupError

_MODEL = "small"
_PROBE = encoded({"input": "Hi."}, _MODEL)
_PAUSE_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model's source")
    parser.add_argument("--scale", type=float, default=1.0, help="1 is just under each limit")
    parser.add_argument("--shape", action="append", choices=SHAPES, help="only this shape; repeatable")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    figures = {}
    with _serving(arguments.model) as (port, process):
        for name in arguments.shape or SHAPES:
            route, fields = SHAPES[name](arguments.scale)
            brief = {"max_output_tokens": 1, "store": False} if route == RESPONSES else {"max_tokens": 1}
            figures[name] = _measure(port, process, route, encoded(fields | brief, _MODEL))
    return figures


def _measure(port: int, process: psutil.Process, route: str, body: bytes) -> dict[str, float]:
    before, start = _resident_bytes(process), time.monotonic()
    peak, longest_wait = before, 0.0
    with ThreadPoolExecutor(1) as thread:
        status = thread.submit(_post, port, route, body)
        while not status.done():
            asked = time.monotonic()
            if _post(port, f"{RESPONSES}/input_tokens", _PROBE) != 200:
                raise StartupError("The second client's request failed.")
            longest_wait = max(longest_wait, time.monotonic() - asked)
            peak = max(peak, _resident_bytes(process))
            wait([status], _PAUSE_SECONDS)
    return {
        "body_mb": round(len(body) / 2**20, 1),
        "status": status.result(),
        "seconds": round(time.monotonic() - start, 2),
        "longest_other_wait_seconds": round(longest_wait, 2),
        "memory_growth_mb": (peak - before) // 2**20,
    }


def _resident_bytes(process: psutil.Process) -> int:
    return sum(child.memory_info().rss for child in process.children(recursive=True))


def _post(port: int, route: str, body: bytes) -> int:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", route, body)
        return connection.getresponse().status


@contextlib.contextmanager
def _serving(source: str) -> Iterator[tuple[int, psutil.Process]]:
    with tempfile.TemporaryDirectory() as folder:
        config, port = Path(folder, "trunkline.toml"), free_port()
        config.write_text(f'state_dir = "."\ndisk_cache_gb = 0\n[models.{_MODEL}]\nsource = "{source}"\n')
        command = [sys.executable, "-m", "trunkline_cli", "serve", f"--config={config}", f"--port={port}"]
        env = {name: value for name, value in os.environ.items() if not name.startswith("TRUNKLINE_")}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
            try:
                if not any("is ready at" in line for line in server.stdout or ()):
                    raise StartupError("`trunkline serve` did not start.")
                yield port, psutil.Process(server.pid)
            finally:
                server.terminate()
