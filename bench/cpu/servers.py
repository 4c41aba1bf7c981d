"""Starts each side as a user would, in processes of its own."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.cpu.peer import Flags
from bench.ports import come_up, free_port
from trunkline_inference.models.host import usable_cores
from trunkline_runtime.errors import StartupError

_START_SECONDS = 300


def trunkline(gguf: Path, folder: Path) -> contextlib.AbstractContextManager[int]:
    """Gives the port."""
    port, config = free_port(), folder / "trunkline.toml"
    # With a disk cache, one part of the benchmark would start with the prompts of the part before.
    config.write_text(
        f'state_dir = "state"\ndisk_cache_gb = 0\n[models.bench]\nsource = {json.dumps(str(gguf))}\n'
    )
    return _serving(["trunkline_cli", "serve", "--config", str(config), "--port", str(port)], port, folder)


def peer(gguf: Path, folder: Path, flags: Flags) -> contextlib.AbstractContextManager[int]:
    port = free_port()
    command = ["bench.cpu.peer", str(gguf), str(port), str(usable_cores()), json.dumps(flags)]
    return _serving(command, port, folder)


@contextlib.contextmanager
def _serving(command: list[str], port: int, folder: Path) -> Iterator[int]:
    log = folder / f"{port}.log"
    with log.open("w") as output:
        process = subprocess.Popen([sys.executable, "-m", *command], stdout=output, stderr=output)
    try:
        if not come_up([process], {port: "/health"}, _START_SECONDS):
            raise StartupError(f"{command[0]} did not start:\n{log.read_text()[-2000:]}")
        yield port
    finally:
        process.terminate()
        process.wait()
