"""Whether this machine can run the prebuilt llama.cpp. Quick, so it can precede any download."""

import ctypes
import importlib.util
import os
import platform
from pathlib import Path

# What the x86-64 build uses without asking the processor first.
_X86_FEATURES = ("avx2", "fma", "f16c", "bmi2")
_CPU_INFO = Path("/proc/cpuinfo")
# How long an OpenMP thread spins for the others before it sleeps: some 25 microseconds. With
# libgomp's 300,000, one busy program beside us can make a step a hundred times slower.
_SPIN_COUNT = "1000"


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
    os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)  # read once, as the library loads
    try:
        ctypes.CDLL(str(path))
    except OSError as error:
        if "libgomp" in str(error):
            return [
                "llama.cpp needs the OpenMP library, libgomp.so.1. Install it with "
                "`sudo apt-get install libgomp1` or `sudo dnf install libgomp`."
            ]
        return [f"llama.cpp's library does not load: {error}."]
    return []


def _missing_cpu_features() -> list[str]:
    if platform.machine() != "x86_64" or not _CPU_INFO.exists():
        return []
    present = set(_CPU_INFO.read_text().split())
    return [feature for feature in _X86_FEATURES if feature not in present]
