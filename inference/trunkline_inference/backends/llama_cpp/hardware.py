"""The cores and memory that this process may really use, also inside a container."""

import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from trunkline_inference.backends.llama_cpp.library import library

_CGROUP = Path("/sys/fs/cgroup")
_DEVICE_CPU, _DEVICE_GPU, _DEVICE_INTEGRATED_GPU = range(3)


@dataclass(frozen=True)
class Hardware:
    description: str
    num_threads: int
    free_bytes: int
    is_gpu: bool
    # Whether the GPUs have memory of their own, so that the host's can take what they cannot.
    is_discrete: bool = False


def find_hardware(may_use_gpu: bool = True) -> Hardware:
    """The GPUs that llama.cpp would use, where the build has any. On a Mac that is Metal's."""
    ffi, c = library().ffi, library().c
    num_threads = usable_cores()
    devices = [c.ggml_backend_dev_get(index) for index in range(c.ggml_backend_dev_count())]
    discrete, integrated = (
        [device for device in devices if c.ggml_backend_dev_type(device) == kind]
        for kind in (_DEVICE_GPU, _DEVICE_INTEGRATED_GPU)
    )
    if not (may_use_gpu and (gpus := discrete or integrated[:1])):
        threads = f"{num_threads} threads" if num_threads > 1 else "1 thread"
        return Hardware(f"CPU, {threads}", num_threads, free_host_bytes(), is_gpu=False)
    free, total = ffi.new("size_t[]", len(gpus)), ffi.new("size_t *")
    for index, gpu in enumerate(gpus):
        c.ggml_backend_dev_memory(gpu, free + index, total)
    names = ", ".join(library().text(c.ggml_backend_dev_description(gpu)) for gpu in gpus)
    return Hardware(names, num_threads, sum(free), True, bool(discrete) and sys.platform != "darwin")


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores only: threads meet after every operation, so the slowest sets the pace."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    match _words(cgroup / "cpu.max"):
        case [quota, period] if quota.isdigit():
            limits.append(math.floor(int(quota) / int(period)))
    return max(min(limits), 1)


def free_host_bytes(cgroup: Path = _CGROUP) -> int:
    available: int = psutil.virtual_memory().available
    match _words(cgroup / "memory.max"), _words(cgroup / "memory.stat"):
        case [limit], ["anon", taken, *_] if limit.isdigit():
            return min(available, int(limit) - int(taken))
    return available


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
