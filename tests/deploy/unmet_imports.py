"""Run in an install: prints each import of its code that cannot be met, also those inside functions."""

import ast
import importlib.metadata
import importlib.util
import re

# These run only with an extra.
GPU_ENGINES = re.compile(r"/backends/(cuda|exllamav\d)/")


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def is_met(module):
    # Another's submodule is looked up by its package alone, which spares importing that.
    name = module if module.startswith(("trunkline_", "google.", "opentelemetry.")) else module.split(".")[0]
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


for file in importlib.metadata.files("trunkline"):
    if file.suffix == ".py" and not GPU_ENGINES.search(str(file)):
        for module in imported(file.read_text("utf-8")):
            if not is_met(module):
                print(f"{file}: {module}")
