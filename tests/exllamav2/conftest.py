import dataclasses
import importlib.util
import os
import sys

import pytest

if not all(importlib.util.find_spec(name) for name in ("torch", "triton", "exllamav2")):
    collect_ignore_glob = ["test_*.py"]

# Read when a kernel is defined.
os.environ["TRITON_INTERPRET"] = "1"


def patch_each_module_once():
    """The interpreter patches all of Triton again on each call inside a kernel, which is slow."""
    from triton.runtime import interpreter

    call, seen = interpreter.InterpretedFunction.__call__, set()

    def call_directly(self, *args, **kwargs):
        if self.fn.__module__ in seen:
            return self.rewrite()(*args, **kwargs)
        seen.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_directly


@pytest.fixture(scope="package", autouse=True)
def extension():
    import torch
    from triton.runtime.interpreter import interpreter_builder as builder

    from tests.exllamav2.inline_ptx import interpret
    from tests.exllamav2.stock_stand_in import StockExtension

    torch.set_num_threads(1)
    # A third of the interpreter's time goes into overflow checks that it then ignores.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    builder.create_inline_asm = interpret
    patch_each_module_once()
    # It stays, as ExLlamaV2's modules keep what they first imported.
    return sys.modules.setdefault("exllamav2_ext", StockExtension())
