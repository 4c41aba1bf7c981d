"""Starts each side as a user would, in processes of its own."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from bench.cpu.peer import Flags
from trunkline_inference.backends.llama_cpp.hardware import usable_cores
from trunkline_runtime.errors import StartupError

_START_SECONDS = 300


def trunkline(gguf: Path, folder: Path) -> contextlib.AbstractContextManager[int]:
    """Gives the port."""
    port, config = _free_port(), folder / "trunkline.toml"
    config.write_text(f'state_dir = "state"\n[models.bench]\nsource = {json.dumps(str(gguf))}\n')
    return _serving(["trunkline_cli", "serve", "--config", str(config), "--port", str(port)], port, folder)


def peer(gguf: Path, folder: Path, flags: Flags) -> contextlib.AbstractContextManager[int]:
    port = _free_port()
    command = ["bench.cpu.peer", str(gguf), str(port), str(usable_cores()), json.dumps(flags)]
    return _serving(command, port, folder)


@contextlib.contextmanager
def _serving(command: list[str], port: int, folder: Path) -> Iterator[int]:
    log = folder / f"{port}.log"
    with log.open("w") as output:
        process = subprocess.Popen([sys.executable, "-m", *command], stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_healthy(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise StartupError(f"{command[0]} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)
        yield port
    finally:
        process.terminate()
        process.wait()


def _is_healthy(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    with contextlib.closing(connection), contextlib.suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
