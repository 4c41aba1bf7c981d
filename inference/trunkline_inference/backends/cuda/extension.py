"""Builds an engine's CUDA extension once, and finds it again. Builds lie under TORCH_EXTENSIONS_DIR."""

import importlib.metadata
import importlib.util
import logging
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trunkline_inference.models.host import free_host_bytes
from trunkline_runtime.errors import StartupError
from trunkline_runtime.locks import locked
from trunkline_runtime.logs import configure_logging

_BYTES_PER_COMPILER = 3 << 30

Capability = tuple[int, int]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extension:
    engine: str
    # Builds somewhere inside the folder, or raises RuntimeError or OSError with the compiler's output.
    compile: Callable[[Path], None]

    @property
    def package(self) -> str:
        return self.engine.lower()

    @property
    def name(self) -> str:
        return f"{self.package}_ext"

    def location(self, capabilities: Sequence[Capability]) -> Path:
        """Where the build for exactly those GPU architectures belongs."""
        import torch

        root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or "~/.cache/torch_extensions").expanduser()
        version = importlib.metadata.version(self.package)
        key = f"{self.package}-{version}-torch-{torch.__version__}-{sysconfig.get_config_var('SOABI')}"
        return root / "trunkline" / key / _arch_list(capabilities, "_") / f"{self.name}.so"

    def find(self, capabilities: Sequence[Capability]) -> Path | None:
        """A build that runs on all of those. Code runs on later minor versions of its own major one."""
        for path in sorted(self.location(capabilities).parent.parent.glob(f"*/{self.name}.so")):
            built = _parse(path.parent.name)
            if all(any(own[0] == wanted[0] and own <= wanted for own in built) for wanted in capabilities):
                return path
        return None

    def is_installed(self) -> bool:
        """Whether it can be imported as it is, as from one of the engine's own binary wheels."""
        return self.name in sys.modules or importlib.util.find_spec(self.name) is not None

    def activate(self) -> None:
        """Makes it importable for the visible GPUs. Otherwise importing the engine starts its own build."""
        if not self.is_installed():
            sys.path.append(str(self.ensure(_own_gpus()).parent))

    def ensure(self, capabilities: Sequence[Capability]) -> Path:
        if path := self.find(capabilities):
            return path
        path = self.location(capabilities)
        # Workers that start together build once, and a half-made build is never found.
        with locked(path.parent / "lock"):
            if not path.exists():
                self._build(capabilities, path)
        return path

    def main(self) -> None:
        """Builds for TORCH_CUDA_ARCH_LIST, which needs no GPU, and prints the file's path."""
        configure_logging("extension")
        try:
            print(self.ensure(_parse(os.environ.get("TORCH_CUDA_ARCH_LIST", "")) or _own_gpus()))
        except StartupError as error:
            sys.exit(str(error))

    def _build(self, capabilities: Sequence[Capability], path: Path) -> None:
        # A small toolkit lacks the headers of cuBLAS and its kin, which torch's own wheels carry.
        headers = [str(each) for folder in package_folders("nvidia") for each in folder.glob("*/include")]
        jobs = min(os.cpu_count() or 1, max(1, free_host_bytes() // _BYTES_PER_COMPILER))
        os.environ.setdefault("MAX_JOBS", str(jobs))
        os.environ.setdefault("CPLUS_INCLUDE_PATH", os.pathsep.join(headers))
        os.environ.update(PATH=tool_path(), TORCH_CUDA_ARCH_LIST=_arch_list(capabilities, ";"))
        log.info(
            "Compiling %s's kernels on %s cores. This is done once.", self.engine, os.environ["MAX_JOBS"]
        )
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            try:
                self.compile(Path(directory))
            except (RuntimeError, OSError) as error:
                (output := path.with_name("build.log")).write_text(f"{error}\n{error.__cause__ or ''}")
                raise StartupError(
                    f"{self.engine}'s kernels did not compile. The output is in {output}."
                ) from error
            next(Path(directory).rglob(path.name)).rename(path)


def gpu_capabilities() -> list[Capability]:
    """Those of the visible GPUs that torch can use, in order."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.cuda.get_device_capability(index) for index in range(count)]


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


def package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or []] if spec else []


def _own_gpus() -> list[Capability]:
    if capabilities := gpu_capabilities():
        return capabilities
    raise StartupError('There is no GPU here. Name those to build for, as in TORCH_CUDA_ARCH_LIST="8.6;9.0".')


def _parse(arch_list: str) -> list[Capability]:
    return [(int(major), int(minor)) for major, minor in re.findall(r"(\d+)\.(\d)", arch_list)]


def _arch_list(capabilities: Sequence[Capability], separator: str) -> str:
    return separator.join(f"{major}.{minor}" for major, minor in sorted(set(capabilities)))
