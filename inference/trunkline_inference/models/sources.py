"""Where a model comes from: a file or folder, or `org/repo[:QUANTIZATION][@branch]` on the hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from trunkline_runtime.errors import StartupError

_HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quantization>[\w./-]+))?(?:@(?P<revision>\w[\w./+-]*))?", re.ASCII
)
# A repository's page, a branch's, or a file's page or download. Ollama's `hf.co/org/repo:Q8_0` fits too.
_HUB_URL = re.compile(
    r"(?:https?://)?(?:(?:www\.)?huggingface|hf)\.co/(?!datasets/|spaces/)(?P<name>[^/?#]+/[^/?#]+)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/?#]+)(?:/(?P<file>[^?#]*))?)?/?(?P<query>[?#].*)?"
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
    name = _HUB_NAME.fullmatch(_named_by(url) if (url := _HUB_URL.fullmatch(text)) else text)
    if name and not name["repo"].endswith((".gguf", ".safetensors")):
        return HubSource(name["repo"], name["quantization"], name["revision"])
    raise StartupError(
        f"There is no file or folder {text!r}, and that is no hub name "
        "(org/repo, org/repo:Q4_K_M or org/repo@branch) or address on huggingface.co. "
        "`trunkline models` lists those on disk."
    )


def _named_by(url: re.Match[str]) -> str:
    """The hub name for an address. One of a GGUF, or of a quantization's folder, picks that."""
    shown = re.search(r"show_file_info=([^&#]+)", url["query"] or "")
    file = unquote(shown[1] if shown else url["file"] or "").rstrip("/")
    is_choice = file.lower().endswith(".gguf") or (file and "/tree/" in url[0])
    revision = unquote(url["revision"] or "main")
    return url["name"] + (f":{file}" if is_choice else "") + ("" if revision == "main" else f"@{revision}")


def default_name(source: Source) -> str:
    """What clients call a model that the configuration does not name."""
    return source.name if isinstance(source, Path) else str(source)
