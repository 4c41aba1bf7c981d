"""Which engine runs a format, and the way into each. An engine is imported only once it is chosen."""

import enum
import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trunkline_inference.backends.llama_cpp import prerequisites as llama_cpp_prerequisites
from trunkline_inference.models.formats import Format
from trunkline_inference.models.hardware import Device, Hardware
from trunkline_runtime.errors import StartupError

if TYPE_CHECKING:
    from trunkline_inference.loaded_model import LoadedModel


class Engine(enum.Enum):
    EXLLAMAV2 = "ExLlamaV2"
    LLAMA_CPP = "llama.cpp"


def choose_engine(weights: Format, hardware: Hardware) -> Engine:
    if weights is not Format.GGUF and hardware.gpus:
        return Engine.EXLLAMAV2
    if weights in (Format.GGUF, Format.PLAIN):
        return Engine.LLAMA_CPP
    raise StartupError(
        f"{weights.value} weights run only on an NVIDIA GPU, and none is visible. Use a GGUF of the model."
    )


@functools.cache
def check_prerequisites(engine: Engine, device: Device) -> None:
    absent = (
        _missing_for_exllamav2(device) if engine is Engine.EXLLAMAV2 else llama_cpp_prerequisites.missing()
    )
    if absent:
        raise StartupError("\n  - ".join([f"{engine.value} lacks what it needs on this machine:", *absent]))


def _missing_for_exllamav2(device: Device) -> list[str]:
    """Asks in a process of its own: CUDA fixes its devices on first use, and torch never frees its memory."""
    code = (
        "from trunkline_inference.backends.exllamav2.prerequisites import missing; "
        "print(*missing(), sep='\\n', end='')"
    )
    environment = {**os.environ, **device.environment}
    answer = subprocess.run(
        [sys.executable, "-P", "-c", code], env=environment, capture_output=True, text=True
    )
    if answer.returncode:
        last_line = answer.stderr.strip().rpartition("\n")[2]
        return [f"torch does not start (status {answer.returncode}): {last_line}"]
    return answer.stdout.splitlines()


def check_config(engine: Engine, config: dict[str, Any]) -> None:
    """Refuses a safetensors model that the engine would not run correctly."""
    if engine is Engine.EXLLAMAV2:
        from trunkline_inference.backends.exllamav2 import support

        support.check_config(config)
    else:
        from trunkline_inference.backends.llama_cpp import convert

        convert.check_config(config)


def quantize(folder: Path, state_dir: Path) -> Path:
    """Gives the GGUF that llama.cpp runs in place of plain safetensors, made on first use."""
    from trunkline_inference.backends.llama_cpp import convert

    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"Cannot make the state folder {state_dir}: {error.strerror}.") from error
    return convert.quantized(folder, state_dir / "quantized")


def load(engine: Engine, path: Path, context: int | None, cache_bits: int) -> "LoadedModel":
    if engine is Engine.EXLLAMAV2:
        from trunkline_inference.backends.exllamav2.loading import load as load_folder

        return load_folder(path, context, cache_bits)
    from trunkline_inference.backends.llama_cpp.loading import load as load_gguf

    return load_gguf(path, context, cache_bits)
