"""Starts the servers that a benchmark measures, waits until they answer, and stops them."""

import contextlib
import http.client
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench.ports import free_port
from trunkline_runtime.errors import StartupError

_ROOT = Path(__file__).resolve().parents[1]
_START_SECONDS = 300
_STOP_SECONDS = 30
_LOG_TAIL_CHARACTERS = 3000


@dataclass(frozen=True)
class Servers:
    """Processes that were started together, by name, and the file that holds their output."""

    processes: Mapping[str, psutil.Process]
    log: Path


def module(name: str, *arguments: object) -> list[str]:
    """The command `python -m NAME ARGUMENTS`."""
    return [sys.executable, "-m", name, *map(str, arguments)]


def bare_environment(**variables: str) -> dict[str, str]:
    """An environment with only PATH and these variables, so that no key or proxy of the user's applies."""
    return {"PATH": os.environ["PATH"], **variables}


@contextlib.contextmanager
def running(
    commands: Mapping[str, Sequence[str]],
    port: int | None,
    *,
    health_path: str = "/health",
    environment: Mapping[str, str] | None = None,
    start_seconds: float = _START_SECONDS,
) -> Iterator[Servers]:
    """Runs the commands in the checkout's root, and waits until `port`, if there is one, answers 200.

    An exception from the block gets the end of the servers' output as a note.
    """
    with tempfile.NamedTemporaryFile(suffix=".log") as output, contextlib.ExitStack() as stack:
        log, processes = Path(output.name), {}
        for name, command in commands.items():
            processes[name] = subprocess.Popen(
                command, cwd=_ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            stack.callback(_stop, processes[name])
        if port is not None and not _becomes_healthy(processes.values(), port, health_path, start_seconds):
            raise StartupError(f"The servers ({', '.join(commands)}) did not start:\n{_tail(log)}")
        try:
            yield Servers({name: psutil.Process(process.pid) for name, process in processes.items()}, log)
        except Exception as error:
            error.add_note(_tail(log))
            raise


@contextlib.contextmanager
def trunkline_serve(
    config: str, *, environment: Mapping[str, str] | None = None, start_seconds: float = _START_SECONDS
) -> Iterator[tuple[int, Servers]]:
    """Runs `trunkline serve` on this TOML text, and yields its port. A relative `state_dir` is temporary."""
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        port, file = free_port(), Path(folder, "trunkline.toml")
        file.write_text(f"find_models = false\n{config}")  # checking them would take CPU time
        commands = {"serve": module("trunkline_cli", "serve", "--config", file, "--port", port)}
        with running(commands, port, environment=environment, start_seconds=start_seconds) as servers:
            yield port, servers


def _becomes_healthy(
    processes: Collection[subprocess.Popen[bytes]], port: int, path: str, seconds: float
) -> bool:
    deadline = time.monotonic() + seconds
    while not _answers(port, path):
        if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
            return False
        time.sleep(0.1)
    return True


def _answers(port: int, path: str) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    with contextlib.closing(connection), contextlib.suppress(OSError):
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Sends SIGTERM first, because `trunkline serve` has its own services to stop."""
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _tail(log: Path) -> str:
    return log.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]
