"""Replaces PyPI's llama.cpp, which has no CUDA, with its makers' build. Set-up runs it beside a GPU."""

import subprocess
import sys

from trunkline_inference.backends.llama_cpp import prerequisites


def install() -> bool:
    """Whatever fails, the build that is left runs on the CPU. Says whether it has CUDA."""
    if _passes("missing_for_gpu"):
        return True
    reinstall = prerequisites.reinstall_arguments()
    if not (
        _pip(*prerequisites.CUDA_LIBRARIES) and _pip(*reinstall, "--index-url", prerequisites.CUDA_INDEX)
    ):
        return False
    if _passes("missing"):
        return True
    _pip(*reinstall)
    return False


def _passes(check: str) -> bool:
    """In a process of its own, since a library is never unloaded."""
    code = f"from {prerequisites.__name__} import {check}; raise SystemExit(bool({check}()))"
    return not subprocess.run([sys.executable, "-I", "-c", code], capture_output=True).returncode


def _pip(*arguments: str) -> bool:
    command = [sys.executable, "-I", "-m", "pip", "install", "--disable-pip-version-check", *arguments]
    return not subprocess.run(command).returncode


if __name__ == "__main__" and not install():
    print("llama.cpp's CUDA build cannot be installed or loaded here, so GGUF models will run on the CPU.")
