"""Which engine runs a format, and the way into each. An engine is imported only once it is chosen."""

import enum
import functools
import importlib
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trunkline_inference.models import installer
from trunkline_inference.models.formats import Format
from trunkline_inference.models.hardware import Device, Hardware, Kind, environment_for
from trunkline_runtime.errors import StartupError

if TYPE_CHECKING:
    from trunkline_inference.backends.cuda.extension import Capability, Extension
    from trunkline_inference.core.embedder import Embedder
    from trunkline_inference.core.loaded_model import DrafterOptions, GgufOptions, LoadedModel

# The first driver that runs CUDA 12, which llama.cpp's CUDA build needs.
_LLAMA_CPP_DRIVER = 525
_QUANTIZED_FOLDER = "quantized"


class Engine(enum.Enum):
    EXLLAMAV2 = "ExLlamaV2"
    EXLLAMAV3 = "ExLlamaV3"
    LLAMA_CPP = "llama.cpp"

    @property
    def package(self) -> str:
        """The backend's package, with `loading.load(path, context, cache_bits)` and `prerequisites`."""
        return f"trunkline_inference.backends.{self.name.lower()}"


def choose_engine(weights: Format, config: dict[str, Any], hardware: Hardware) -> Engine:
    """Chooses by the weights' format and the hardware. On a GPU, plain weights prefer ExLlamaV2."""
    if weights is not Format.GGUF and hardware.gpus:
        is_newer = weights is Format.PLAIN and not runs(Engine.EXLLAMAV2, config)
        if weights is Format.EXL3 or (is_newer and runs(Engine.EXLLAMAV3, config)):
            return Engine.EXLLAMAV3
        return Engine.EXLLAMAV2
    if weights in (Format.GGUF, Format.PLAIN):
        return Engine.LLAMA_CPP
    raise StartupError(
        f"{weights.value} weights run only on an NVIDIA GPU, and none is visible. Use a GGUF of the model."
    )


def runs(engine: Engine, config: dict[str, Any]) -> bool:
    try:
        check_config(engine, config)
    except StartupError:
        return False
    return True


def check_prerequisites(engine: Engine, device: Device) -> None:
    if absent := missing(engine, device):
        raise StartupError(describe_obstacles(engine, absent))


def describe_obstacles(engine: Engine, obstacles: Sequence[str]) -> str:
    text = "\n  - ".join([f"{engine.value} cannot run on this machine:", *obstacles])
    return text if engine is Engine.LLAMA_CPP else f"{text}\nA GGUF of the model needs none of that."


def install(engine: Engine, device: Device) -> None:
    """Installs what the engine needs for that GPU, where the checkout's set-up manages this Python."""
    if engine is not Engine.LLAMA_CPP:
        installer.install("--extra", engine.name.lower())
    elif (device.driver or 0) >= _LLAMA_CPP_DRIVER:
        installer.install("--llama-cpp-cuda")
    if installer.can_install():
        missing.cache_clear()


def extension(engine: Engine) -> "Extension":
    """An ExLlama's CUDA extension."""
    found: Extension = importlib.import_module(f"{engine.package}.extension").EXTENSION
    return found


def capabilities(devices: Sequence[Device]) -> list["Capability"]:
    return [device.capability for device in devices if device.capability]


def supported(engine: Engine, devices: Sequence[Device]) -> list[Device]:
    """The devices on which the engine can run."""
    with ThreadPoolExecutor() as threads:
        answers = threads.map(functools.partial(missing, engine), devices)
        return [device for device, absent in zip(devices, answers, strict=True) if not absent]


@functools.cache
def missing(engine: Engine, device: Device) -> list[str]:
    """Lists what keeps the engine from running on that device.

    A child process checks, since CUDA fixes its devices on first use and a library is never unloaded.
    """
    check = "missing_for_gpu" if engine is Engine.LLAMA_CPP and device.kind is Kind.NVIDIA else "missing"
    code = f"from {engine.package}.prerequisites import {check}; print(*{check}(), sep='\\n', end='')"
    environment = {**os.environ, **environment_for([device])}
    answer = subprocess.run(
        [sys.executable, "-P", "-c", code], env=environment, capture_output=True, text=True
    )
    if answer.returncode:
        last_line = answer.stderr.strip().rpartition("\n")[2]
        return [f"It does not start (status {answer.returncode}): {last_line}"]
    return answer.stdout.splitlines()


def check_config(engine: Engine, config: dict[str, Any]) -> None:
    """Refuses a safetensors model that the engine would not run correctly."""
    module = "convert" if engine is Engine.LLAMA_CPP else "support"
    importlib.import_module(f"{engine.package}.{module}").check_config(config)


def takes_images(engine: Engine, config: dict[str, Any]) -> bool:
    """Whether the engine runs the vision tower among a model's safetensors."""
    support = f"{engine.package}.support"
    return engine is Engine.EXLLAMAV3 and bool(importlib.import_module(support).takes_images(config))


def quantize(folder: Path, state_dir: Path) -> Path:
    """Gives the GGUF that llama.cpp runs in place of plain safetensors, made on first use."""
    from trunkline_inference.backends.llama_cpp import convert

    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"Cannot make the state folder {state_dir}: {error.strerror}.") from error
    return convert.quantized(folder, state_dir / _QUANTIZED_FOLDER)


def forget_quantized(folder: Path, state_dir: Path) -> int:
    """Deletes the GGUF that was made of those safetensors, if there is one, and returns its size."""
    from trunkline_inference.backends.llama_cpp import convert

    return convert.forget(folder, state_dir / _QUANTIZED_FOLDER)


def quantizes_to_embedder(config: dict[str, Any]) -> bool:
    from trunkline_inference.backends.llama_cpp.bert import is_bert

    return is_bert(config)


def load_embedder(gguf: Path, context: int | None, gpu_layers: int | None) -> "Embedder":
    from trunkline_inference.backends.llama_cpp.embedder import GgufEmbedder

    return GgufEmbedder(gguf, context, gpu_layers)


def load(
    engine: Engine,
    path: Path,
    context: int | None,
    cache_bits: int,
    options: "GgufOptions | None" = None,
    drafter: "DrafterOptions | None" = None,
    projector: str | bool | None = None,
) -> "LoadedModel":
    """`projector` is the model's setting. On ExLlamaV3 it insists on the vision tower, or leaves it out."""
    loading = importlib.import_module(f"{engine.package}.loading")
    own: dict[str, object] = {"options": options} if engine is Engine.LLAMA_CPP else {}
    own |= {"drafter": drafter} if drafter else {}
    own |= {"images": projector} if engine is Engine.EXLLAMAV3 and projector is not None else {}
    model: LoadedModel = loading.load(path, context, cache_bits, **own)
    return model
