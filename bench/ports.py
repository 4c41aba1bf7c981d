"""Loopback ports for the servers that a benchmark starts, and waiting until those answer."""

import contextlib
import http.client
import socket
import subprocess
import time
from collections.abc import Collection, Mapping


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def come_up(
    processes: Collection[subprocess.Popen[bytes]], probes: Mapping[int, str], seconds: float
) -> bool:
    """Whether each port answers 200 at its path in time, and before any of the processes exits."""
    deadline = time.monotonic() + seconds
    while not all(_answers(port, path) for port, path in probes.items()):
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
