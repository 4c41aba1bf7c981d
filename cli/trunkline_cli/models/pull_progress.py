"""How far a `trunkline pull` has come. One that `serve` started writes this to a file, for the web page."""

import contextlib
import os
from pathlib import Path

import msgspec

from trunkline_cli.printing import say
from trunkline_runtime.files import replace_privately

FILE_VARIABLE = "TRUNKLINE_PULL_PROGRESS"


class Progress(msgspec.Struct):
    message: str = ""
    # The folder that the download fills, what that held before, and what it lacked.
    folder: str = ""
    bytes_before: int = 0
    total_bytes: int = 0

    @classmethod
    def read(cls, file: Path) -> "Progress":
        return msgspec.json.decode(file.read_bytes(), type=cls) if file.exists() else cls()

    def say(self, line: str) -> None:
        say(line)
        self.message = line
        if file := os.environ.get(FILE_VARIABLE):
            replace_privately(Path(file), msgspec.json.encode(self))

    def expect(self, folder: Path, total_bytes: int) -> None:
        self.folder, self.bytes_before, self.total_bytes = str(folder), _size_of(folder), total_bytes

    def received_bytes(self) -> int:
        growth = _size_of(Path(self.folder)) - self.bytes_before if self.folder else 0
        return min(max(growth, 0), self.total_bytes)


def _size_of(folder: Path) -> int:
    size = 0
    for file in folder.glob("*"):
        with contextlib.suppress(OSError):  # a file is renamed once it is whole
            size += file.stat().st_size
    return size
