import mmap
import re
from pathlib import Path

import numpy as np
import pytest

from tests.inference.backends.llama_cpp.driving import uncached_logits
from tests.inference.backends.llama_cpp.tiny_gguf import write_tiny_gguf
from trunkline_inference.backends.llama_cpp import huge_pages

pytestmark = pytest.mark.skipif(not huge_pages.are_enabled(), reason="no transparent huge pages")


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


def test_copied_weights_give_the_same_logits(load_model, tmp_path, monkeypatch):
    path, advised = write_tiny_gguf(tmp_path / "m.gguf"), []
    monkeypatch.setattr(huge_pages, "_advise_large_buffers", lambda: advised.append(True))
    with monkeypatch.context() as patch:
        patch.setattr(huge_pages, "_MIN_BUFFER_BYTES", 0)
        copied = load_model(path)
    assert advised and not is_mapped(path)
    mapped = load_model(path)
    assert is_mapped(path)
    assert np.array_equal(*(uncached_logits(each.backend, [1, 2, 3]) for each in (copied, mapped)))


def test_a_large_buffer_is_advised():
    with mmap.mmap(-1, 2**26, mmap.MAP_PRIVATE) as buffer:
        address = np.frombuffer(buffer, np.uint8).ctypes.data
        assert "hg" not in flags_at(address)
        huge_pages._advise_large_buffers()
        assert "hg" in flags_at(address)


def flags_at(address):
    mappings = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    return next(flags.split() for start, end, flags in mappings if int(start, 16) <= address < int(end, 16))


def test_a_large_model_stays_mapped_and_so_does_any_without_huge_pages(tmp_path, monkeypatch):
    assert huge_pages.is_worth_copying(2**29) and not huge_pages.is_worth_copying(2**31)
    monkeypatch.setattr(huge_pages, "_MODE", mode := tmp_path / "enabled")
    assert not huge_pages.is_worth_copying(2**29)
    mode.write_text("always madvise [never]\n")
    assert not huge_pages.is_worth_copying(2**29)
