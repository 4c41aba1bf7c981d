"""Reads a GGUF's settings. The gguf package's reader takes many seconds over a large vocabulary."""

import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

from trunkline_runtime.errors import StartupError

_MAGIC = b"GGUF"
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
# Room for any template, and for a value for each layer.
_MAX_STRING_BYTES = 2**24
_MAX_ARRAY_LENGTH = 4096


def starts_as_gguf(path: Path) -> bool:
    """Whether the file is a GGUF by its first bytes. Ollama's have no such ending."""
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def read_metadata(path: Path) -> dict[str, Any]:
    """Reads the metadata. Arrays of text and long arrays, which make up the vocabulary, become ranges."""
    try:
        with path.open("rb") as file:
            magic, _version, _num_tensors, num_keys = unpack(file, "4sIQQ")
            if magic != _MAGIC:
                raise StartupError(f"{path} is not a GGUF file.")
            return {read_string(file): read_value(file) for _ in range(num_keys)}
    except (struct.error, KeyError, ValueError, OverflowError) as error:
        raise StartupError(f"{path} is damaged or cut short. Download it again.") from error
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error


def unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))


def read_string(file: BinaryIO) -> str:
    [length] = unpack(file, "Q")
    if length > _MAX_STRING_BYTES:
        raise ValueError
    return file.read(length).decode(errors="replace")


def read_value(file: BinaryIO) -> Any:
    [kind] = unpack(file, "I")
    if kind == _STRING:
        return read_string(file)
    if kind != _ARRAY:
        return unpack(file, _NUMBERS[kind])[0]
    kind, length = unpack(file, "IQ")
    if kind == _STRING:
        for _ in range(length):
            read_string(file)
    elif length <= _MAX_ARRAY_LENGTH:
        return list(unpack(file, f"{length}{_NUMBERS[kind]}"))
    else:
        file.seek(length * struct.calcsize(_NUMBERS[kind]), os.SEEK_CUR)
    return range(length)
