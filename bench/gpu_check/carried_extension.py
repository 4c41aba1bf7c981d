"""Carries a built extension from one bare machine to the next, as one xz file."""

import lzma
import re
from collections.abc import Sequence
from pathlib import Path

from trunkline_inference.backends.cuda.extension import Capability, Extension


def prepare(extension: Extension, capabilities: Sequence[Capability], carried: Path, out: Path | None) -> str:
    """Unpacks a matching file from `carried` or else builds, writes it to `out`, and says which it did."""
    if extension.is_installed():
        return "installed already"
    path, origin = extension.find(capabilities), "reused"
    target = extension.location(capabilities)
    name = re.sub(r"[^\w.-]", "_", f"{target.parent.parent.name}-{target.parent.name}.so.xz")
    if path is None and (carried / name).exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(".partial")
        partial.write_bytes(lzma.decompress((carried / name).read_bytes()))
        path, origin = partial.rename(target), "unpacked"
    if path is None:
        path, origin = extension.ensure(capabilities), "built"
    if out is None or (carried / name).exists():
        return origin
    out.mkdir(parents=True, exist_ok=True)
    size = (out / name).write_bytes(lzma.compress(path.read_bytes()))
    return f"{origin}; copy {out / name} ({size / 2**20:.1f} MiB) into {carried.name}/ to skip the build"
