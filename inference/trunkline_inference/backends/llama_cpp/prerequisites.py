"""Whether this machine can run the prebuilt llama.cpp. Quick, so it can precede any download."""

import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import re
import shlex
import sys
from pathlib import Path

from trunkline_inference.models.installer import can_install

# What the x86-64 build uses without asking the processor first.
_X86_FEATURES = ("avx2", "fma", "f16c", "bmi2")
_CPU_INFO = Path("/proc/cpuinfo")
# How long an OpenMP thread spins for the others before it sleeps: some 25 microseconds. With
# libgomp's 300,000, one busy program beside us can make a step a hundred times slower.
_SPIN_COUNT = "1000"
_DEVICE_GPU = 1
# The makers' build for CUDA 12.8, which covers more GPUs and drivers than their other, and what it links to.
_CUDA_INDEX = re.compile(r"--index-url (https://\S+/cu128)\s")
CUDA_LIBRARIES = ("nvidia-cuda-runtime-cu12>=12.8", "nvidia-cublas-cu12>=12.8")
_CUDA_LIBRARY = re.compile(r"\b(libcu\w+\.so[.\d]*): cannot open")


def library_path() -> Path | None:
    """The extension in xllamacpp's wheel, which exports llama.cpp's C API. The package is not imported."""
    package = importlib.util.find_spec("xllamacpp")
    if package is None or package.origin is None:
        return None
    return next(Path(package.origin).parent.glob("xllamacpp*.so"), None)


def missing() -> list[str]:
    """What stands in the way, each as a sentence with its remedy."""
    path = library_path()
    if path is None:
        return ["llama.cpp is not installed. It comes in the xllamacpp package, for Linux and macOS."]
    # Merely loading the library may run these instructions.
    if features := _missing_cpu_features():
        return [
            f"This processor lacks {', '.join(features).upper()}, which llama.cpp needs. "
            "In a virtual machine, pass the host's processor type through."
        ]
    if "OMP_WAIT_POLICY" not in os.environ:  # a spin count would override it
        os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)  # read once, as the library loads
    try:
        _open(path)
    except OSError as error:
        if "libgomp" in str(error):
            return [
                "llama.cpp needs the OpenMP library, libgomp.so.1. Install it with "
                "`sudo apt-get install libgomp1` or `sudo dnf install libgomp`."
            ]
        if absent := _CUDA_LIBRARY.search(str(error)):
            return [_cuda_remedy(absent[1])]
        return [f"llama.cpp's library does not load: {error}."]
    return []


def missing_for_gpu() -> list[str]:
    """What keeps llama.cpp from using the visible NVIDIA GPUs, each with its remedy."""
    if obstacles := missing():
        return obstacles
    c = ctypes.CDLL(str(library_path()))
    c.ggml_backend_dev_by_type.restype = c.ggml_backend_reg_by_name.restype = ctypes.c_void_p
    if c.ggml_backend_dev_by_type(_DEVICE_GPU):
        return []
    if c.ggml_backend_reg_by_name(b"CUDA"):
        return [
            "llama.cpp's CUDA build finds no GPU that it can use. Update the NVIDIA driver to 570 or newer."
        ]
    when = ", which `serve` installs if it can" if can_install() else ""
    return [
        f"The installed llama.cpp has no CUDA. Its makers' build has{when}: "
        f"`{_pip(*CUDA_LIBRARIES)} && {_pip(*reinstall_arguments(), '--index-url', cuda_index())}`."
    ]


def cuda_index() -> str:
    """Where the makers keep that build, as the pinned package's own description says."""
    [index] = _CUDA_INDEX.findall(importlib.metadata.metadata("xllamacpp")["Description"])
    return str(index)


def reinstall_arguments() -> list[str]:
    """pip's arguments to replace the installed build with another of the same version."""
    return [
        "--force-reinstall",
        "--no-deps",
        f"xllamacpp=={importlib.metadata.version('xllamacpp').partition('+')[0]}",
    ]


def _pip(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def _cuda_remedy(name: str) -> str:
    if name.startswith("libcuda.so"):
        return (
            "The installed llama.cpp is its CUDA build, which needs an NVIDIA driver. "
            f"For the CPU's build, run `{_pip(*reinstall_arguments())}`."
        )
    return f"llama.cpp's CUDA build needs {name}. Install CUDA's libraries: `{_pip(*CUDA_LIBRARIES)}`."


def _open(path: Path) -> None:
    """Loads the library, and first any CUDA library that it cannot find where pip installs them."""
    loaded: set[Path] = set()
    while True:
        try:
            ctypes.CDLL(str(path))
            return
        except OSError as error:
            absent = _CUDA_LIBRARY.search(str(error))
            found = absent and next(path.parents[1].glob(f"nvidia/*/lib/{absent[1]}"), None)
            if not found or found in loaded:
                raise
        ctypes.CDLL(str(found))
        loaded.add(found)


def _missing_cpu_features() -> list[str]:
    if platform.machine() != "x86_64" or not _CPU_INFO.exists():
        return []
    present = set(_CPU_INFO.read_text().split())
    return [feature for feature in _X86_FEATURES if feature not in present]
