"""A detached server's log. `python -m trunkline_cli.serve.log_file PATH` writes its standard input there.

It is a process of its own, so that it also gets the last words of a server that crashes.
"""

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# The log and its one older part each hold this much.
MAX_BYTES = 5_000_000
_MAX_LINE_BYTES = 64 * 1024
_POLL_SECONDS = 0.2


def _older(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


def append(path: Path, line: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):
        if path.stat().st_size + len(line) > MAX_BYTES:
            path.replace(_older(path))
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(line)


def read(path: Path, num_lines: int, *, follows: bool) -> Iterator[bytes]:
    """Yields the last lines, and with `follows` all that is written later."""
    last: deque[bytes] = deque(maxlen=num_lines)
    with contextlib.suppress(FileNotFoundError), _older(path).open("rb") as older:
        last.extend(older)
    with path.open("rb") as file:
        last.extend(file)
        yield b"".join(last)
        if follows:
            yield from _until_rotated(path, file)
    while follows:
        with path.open("rb") as file:
            yield from _until_rotated(path, file)


def _until_rotated(path: Path, file: BinaryIO) -> Iterator[bytes]:
    is_current = True
    while is_current:
        time.sleep(_POLL_SECONDS)
        with contextlib.suppress(FileNotFoundError):
            is_current = os.path.samestat(path.stat(), os.fstat(file.fileno()))
        yield file.read()


def _main(path: Path) -> None:
    while line := sys.stdin.buffer.readline(_MAX_LINE_BYTES):
        with contextlib.suppress(OSError):  # a full disk must not stop the server
            append(path, line)
        with contextlib.suppress(BrokenPipeError):  # `serve --detach` reads along until the server is ready
            os.write(sys.stdout.fileno(), line)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
