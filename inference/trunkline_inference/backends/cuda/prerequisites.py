"""What an ExLlama engine needs of a machine, checked before any model is downloaded."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from trunkline_inference.backends.cuda import extension

# Triton's oldest.
MIN_CAPABILITY = (8, 0)


def missing(built: extension.Extension, also: Sequence[str] = ()) -> list[str]:
    """For the engine with that extension, which `also` imports those modules."""
    needed = ("torch", built.package, "triton", *also)
    if absent := [name for name in needed if importlib.util.find_spec(name) is None]:
        return [f"Python lacks {', '.join(absent)}: in the checkout, run `pip install '.[{built.package}]'`."]
    return [*_for_the_gpus(built), *_for_triton()]


def _for_the_gpus(built: extension.Extension) -> list[str]:
    import torch

    if torch.version.cuda is None:
        return [f"torch {torch.__version__} has no CUDA: run `pip install --force-reinstall torch`."]
    if not (capabilities := extension.gpu_capabilities()):
        return [f"torch finds no GPU: install an NVIDIA driver for CUDA {torch.version.cuda} or later."]
    if min(capabilities) < MIN_CAPABILITY:
        name = torch.cuda.get_device_name(capabilities.index(min(capabilities)))
        return [f"The {name} is too old: use a GPU from the RTX 30 series or A100 on, or a GGUF model."]
    if built.is_installed() or built.find(capabilities):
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
