"""Puts weights in Linux's transparent huge pages. A pass reads them all, and so misses the TLB far less."""

import ctypes
import functools
import mmap
from pathlib import Path

from trunkline_inference.backends.llama_cpp.library import Pointer, library

_MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MAPPINGS = Path("/proc/self/maps")
# Threads' stacks and malloc's arenas are smaller.
_MIN_BUFFER_BYTES = 2**26
# Copying more would delay the load by over a second, and the page cache would hold it all a second time.
_MAX_COPIED_BYTES = 2**30


def is_worth_copying(weight_bytes: int) -> bool:
    """Whether to read the weights into a buffer, since a mapped file seldom gets huge pages."""
    return _MIN_BUFFER_BYTES <= weight_bytes <= _MAX_COPIED_BYTES and are_enabled()


def are_enabled() -> bool:
    return _MODE.exists() and "[never]" not in _MODE.read_text()


@functools.cache
def progress_callback() -> Pointer:
    """For a model's load. It is first called when the weights' buffers are allocated and still untouched."""

    def on_progress(share: float, _user_data: Pointer) -> bool:
        if share == 0 and are_enabled():
            _advise_large_buffers()
        return True

    return library().ffi.callback("bool(float, void *)", on_progress, error=True)


def _advise_large_buffers() -> None:
    """llama.cpp does not say where its buffers are. The advice does no harm to any other."""
    for line in _MAPPINGS.read_bytes().splitlines():
        addresses, permissions, _offset, _device, _inode, *name = line.split()
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        if permissions == b"rw-p" and not name and end - start >= _MIN_BUFFER_BYTES:
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE
            )
