"""Where a model comes from: a file or folder, or `org/repo[:QUANTIZATION][@branch]` on the hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from trunkline_runtime.errors import StartupError

_HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quantization>[\w./-]+))?(?:@(?P<revision>\w[\w./+-]*))?", re.ASCII
)


@dataclass(frozen=True)
class HubSource:
    repo: str
    quantization: str | None = None
    revision: str | None = None
    projector: str | bool | None = None  # as the model's settings have it

    def __str__(self) -> str:
        quantization = f":{self.quantization}" if self.quantization else ""
        revision = f"@{self.revision}" if self.revision else ""
        return f"{self.repo}{quantization}{revision}"


Source = HubSource | Path


def parse_source(text: str) -> Source:
    """A path that exists beats a hub name of the same spelling."""
    # Links stay unresolved: in the hub's cache only the link has the file's name and its neighbours.
    path = Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111
    if text and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return path
    name = _HUB_NAME.fullmatch(text)
    if name and not name["repo"].endswith((".gguf", ".safetensors")):
        return HubSource(name["repo"], name["quantization"], name["revision"])
    raise StartupError(
        f"There is no file or folder {text!r}, and that is no hub name "
        "(org/repo, org/repo:Q4_K_M or org/repo@branch)."
    )


def default_name(source: Source) -> str:
    """What clients call a model that the configuration does not name."""
    return source.name if isinstance(source, Path) else str(source)
