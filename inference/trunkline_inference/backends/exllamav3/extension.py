"""ExLlamaV3's CUDA extension. Run as a module, this builds it for TORCH_CUDA_ARCH_LIST."""

import os
import subprocess
import sys
from pathlib import Path

from trunkline_inference.backends.cuda.extension import Extension


def _compile(directory: Path) -> None:
    """Importing the library builds it, with the flags that its makers chose."""
    environment = {**os.environ, "TORCH_EXTENSIONS_DIR": str(directory)}
    command = [sys.executable, "-P", "-c", "import exllamav3"]
    build = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if build.returncode:
        raise RuntimeError(build.stdout + build.stderr)


EXTENSION = Extension("ExLlamaV3", _compile)

if __name__ == "__main__":
    EXTENSION.main()
