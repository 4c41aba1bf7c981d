"""Build hook: compiles the contracts into the wheel as the package `trunkline_protos`.

The stubs never touch the source tree, where they could go stale or be cleaned away.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "trunkline_protos"


class StubsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._output = tempfile.TemporaryDirectory()
        protos = Path(self.root, "protos")
        generators = ("python", "grpc_python", "mypy", "mypy_grpc")
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{protos}"]
        command += [f"--{generator}_out={self._output.name}" for generator in generators]
        subprocess.run([*command, *sorted(protos.glob(f"{PACKAGE}/*.proto"))], check=True)
        package = Path(self._output.name, PACKAGE)
        (package / "__init__.py").touch()
        (package / "py.typed").touch()
        build_data["force_include"][str(package)] = PACKAGE

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._output.cleanup()
