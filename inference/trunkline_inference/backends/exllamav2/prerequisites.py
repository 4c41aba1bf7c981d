"""What this engine needs of a machine, checked before any model is downloaded."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

from trunkline_inference.backends.exllamav2 import extension

# Triton's oldest.
MIN_CAPABILITY = (8, 0)


def missing() -> list[str]:
    """One sentence for each thing that is lacking, with how to mend it."""
    absent = [name for name in ("torch", "exllamav2", "triton") if importlib.util.find_spec(name) is None]
    if absent:
        return [f"Python lacks {', '.join(absent)}: in the checkout, run `pip install '.[exllamav2]'`."]
    return [*_for_the_gpu(), *_for_triton()]


def _for_the_gpu() -> list[str]:
    import torch

    if torch.version.cuda is None:
        return [f"torch {torch.__version__} has no CUDA: run `pip install --force-reinstall torch`."]
    if (capability := extension.gpu_capability()) is None:
        return [f"torch finds no GPU: install an NVIDIA driver for CUDA {torch.version.cuda} or later."]
    if capability < MIN_CAPABILITY:
        name = torch.cuda.get_device_name(0)
        return [f"The {name} is too old: use a GPU from the RTX 30 series or A100 on, or a GGUF model."]
    if extension.is_installed() or extension.find([capability]):
        return []
    return _for_compiling(int(torch.version.cuda.partition(".")[0]))


def _for_compiling(cuda_major: int) -> list[str]:
    problems = []
    nvcc = extension.nvcc_version()
    if nvcc is None or nvcc[0] != cuda_major:
        found = "nvcc is missing" if nvcc is None else f"nvcc is of CUDA {nvcc[0]}, unlike torch"
        problems.append(f"{found}: install the CUDA {cuda_major} toolkit, and set CUDA_HOME to its folder.")
    if not shutil.which(os.environ.get("CXX", "c++")):
        problems.append("A C++ compiler is missing: install g++.")
    if not shutil.which("ninja", path=extension.tool_path()):
        problems.append("ninja is missing: run `pip install ninja`.")
    return problems


def _for_triton() -> list[str]:
    """Triton compiles a small C module when it first runs, also where the extension is built."""
    problems = []
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        problems.append("A C compiler is missing: install gcc.")
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        problems.append(f"Python's headers are missing: install python{sysconfig.get_python_version()}-dev.")
    return problems
