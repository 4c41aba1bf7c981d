"""The servers that play the workday. Each keeps its caches in a folder, across a restart."""

import contextlib
import json
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from bench.cpu.peer import Flags
from bench.ports import free_port
from bench.servers import module, running, trunkline_serve
from trunkline_inference.models.host import usable_cores

# A side is idle once it has used less than this share of a core for this long.
_IDLE_SHARE, _IDLE_SECONDS = 0.1, 1.0


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process

    def pause(self, seconds: float) -> None:
        """Waits that long, or until the server is idle, after which waiting would change nothing."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            before = self.cpu_seconds()
            time.sleep(min(left, _IDLE_SECONDS))
            if self.cpu_seconds() - before < _IDLE_SHARE * _IDLE_SECONDS:
                return

    def cpu_seconds(self) -> float:
        processes = [self.process, *self.process.children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in processes)


# It takes the model and the side's folder.
Side = Callable[[Path, Path], contextlib.AbstractContextManager[Server]]


@contextlib.contextmanager
def trunkline(gguf: Path, folder: Path) -> Iterator[Server]:
    config = f"state_dir = {json.dumps(str(folder))}\n[models.bench]\nsource = {json.dumps(str(gguf))}\n"
    with trunkline_serve(config) as (port, servers):
        yield Server(port, servers.processes["serve"])


@contextlib.contextmanager
def peer(flags: Flags, gguf: Path, folder: Path) -> Iterator[Server]:
    """llama.cpp's server. Its slots are saved when it stops, and restored when it starts."""
    port, flags = free_port(), flags | {"slot_save_path": f"{folder}/", "endpoint_slots": True}
    command = module("bench.cpu.peer", gguf, port, usable_cores(), json.dumps(flags))
    with running({"llama.cpp": command}, port) as servers:
        for saved in sorted(folder.iterdir()):
            _slots(port, f"/{saved.name}?action=restore", {"filename": saved.name})
        yield Server(port, servers.processes["llama.cpp"])
        for slot in _slots(port):
            name = str(slot["id"])
            if not _slots(port, f"/{name}?action=save", {"filename": name})["n_saved"]:
                (folder / name).unlink()


def _slots(port: int, path: str = "", body: dict[str, str] | None = None) -> Any:
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(f"http://127.0.0.1:{port}/slots{path}", data)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)
