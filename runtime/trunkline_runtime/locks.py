"""Locks on files. They hold across containers that share the folder, and end with their process."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO


def open_lock(path: Path) -> TextIO:
    """Closing the file releases its lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("a+")


def try_lock(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def wait_for_lock(file: TextIO) -> None:
    fcntl.flock(file, fcntl.LOCK_EX)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for the lock, and holds it for the block."""
    with open_lock(path) as file:
        wait_for_lock(file)
        yield
