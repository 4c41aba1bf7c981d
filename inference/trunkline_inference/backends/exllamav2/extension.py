"""Builds ExLlamaV2's CUDA extension once, and finds it again.

Run as a module, it builds for TORCH_CUDA_ARCH_LIST, which needs no GPU, and prints the file's path.
Builds lie under TORCH_EXTENSIONS_DIR.
"""

import fcntl
import importlib.metadata
import importlib.util
import logging
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil

from trunkline_runtime.errors import StartupError
from trunkline_runtime.logs import configure_logging

NAME = "exllamav2_ext"
_BYTES_PER_COMPILER = 3 << 30

Capability = tuple[int, int]

log = logging.getLogger(__spec__.name)


def gpu_capability() -> Capability | None:
    """That of the first visible GPU, if torch can use one."""
    import torch

    return torch.cuda.get_device_capability(0) if torch.cuda.is_available() else None


def location(capabilities: Sequence[Capability]) -> Path:
    """Where the build for exactly those GPU architectures belongs."""
    import torch

    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or "~/.cache/torch_extensions").expanduser()
    version = importlib.metadata.version("exllamav2")
    key = f"exllamav2-{version}-torch-{torch.__version__}-{sysconfig.get_config_var('SOABI')}"
    return root / "trunkline" / key / _arch_list(capabilities, "_") / f"{NAME}.so"


def find(capabilities: Sequence[Capability]) -> Path | None:
    """A build that runs on all of those. Code runs on later minor versions of its own major one."""
    for path in sorted(location(capabilities).parent.parent.glob(f"*/{NAME}.so")):
        built = _parse(path.parent.name)
        if all(any(own[0] == wanted[0] and own <= wanted for own in built) for wanted in capabilities):
            return path
    return None


def is_installed() -> bool:
    """Whether it can be imported as it is, as from one of ExLlamaV2's own binary wheels."""
    return NAME in sys.modules or importlib.util.find_spec(NAME) is not None


def activate() -> None:
    """Makes it importable for the first GPU. Otherwise importing ExLlamaV2 starts a build of its own."""
    if not is_installed():
        sys.path.append(str(ensure(_own_gpu()).parent))


def ensure(capabilities: Sequence[Capability]) -> Path:
    if path := find(capabilities):
        return path
    path = location(capabilities)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Workers that start together build once. The lock ends with its process, and a half-made build is
    # never found.
    with (path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as directory:
                _compile(capabilities, Path(directory), log_path=path.with_name("build.log"))
                Path(directory, path.name).rename(path)
    return path


def tool_path() -> str:
    """PATH, and this environment's own programs, where pip puts ninja."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])


def nvcc_version() -> tuple[int, int] | None:
    """The version of the nvcc that torch would use, if there is one."""
    from torch.utils.cpp_extension import CUDA_HOME

    if CUDA_HOME is None or not (nvcc := Path(CUDA_HOME, "bin", "nvcc")).exists():
        return None
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    release = re.search(r"release (\d+)\.(\d+)", banner)
    return (int(release[1]), int(release[2])) if release else None


def _own_gpu() -> list[Capability]:
    if capability := gpu_capability():
        return [capability]
    raise StartupError('There is no GPU here. Name those to build for, as in TORCH_CUDA_ARCH_LIST="8.6;9.0".')


def _parse(arch_list: str) -> list[Capability]:
    return [(int(major), int(minor)) for major, minor in re.findall(r"(\d+)\.(\d)", arch_list)]


def _arch_list(capabilities: Sequence[Capability], separator: str) -> str:
    return separator.join(f"{major}.{minor}" for major, minor in sorted(set(capabilities)))


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or []] if spec else []


def _compile(capabilities: Sequence[Capability], directory: Path, log_path: Path) -> None:
    from torch.utils import cpp_extension

    sources = _package_folders("exllamav2")[0] / NAME
    # A small toolkit lacks the headers of cuBLAS and its kin, which torch's own wheels carry.
    headers = [str(path) for folder in _package_folders("nvidia") for path in folder.glob("*/include")]
    jobs = min(os.cpu_count() or 1, max(1, psutil.virtual_memory().available // _BYTES_PER_COMPILER))
    os.environ.setdefault("MAX_JOBS", str(jobs))
    os.environ.setdefault("CPLUS_INCLUDE_PATH", os.pathsep.join(headers))
    os.environ.update(PATH=tool_path(), TORCH_CUDA_ARCH_LIST=_arch_list(capabilities, ";"))
    # From 13.3, nvcc rejects torch's headers as C++17.
    standard = ["-std=c++20"] if (nvcc_version() or (0, 0)) >= (13, 3) else []
    log.info("Compiling ExLlamaV2's kernels on %s cores. This is done once.", os.environ["MAX_JOBS"])
    try:
        cpp_extension.load(
            NAME,
            sorted(str(path) for path in sources.rglob("*") if path.suffix in (".cpp", ".cu")),
            extra_cflags=["-Ofast"],
            extra_cuda_cflags=["-O3", *standard],
            extra_include_paths=[str(sources)],
            build_directory=str(directory),
            is_python_module=False,
        )
    except (RuntimeError, OSError) as error:
        log_path.write_text(f"{error}\n{error.__cause__ or ''}")
        raise StartupError(f"ExLlamaV2's kernels did not compile. The output is in {log_path}.") from error


def main() -> None:
    configure_logging("extension")
    try:
        print(ensure(_parse(os.environ.get("TORCH_CUDA_ARCH_LIST", "")) or _own_gpu()))
    except StartupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
