"""Reads the user's own Codex settings, where an override would go against their wish."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trunkline_cli.agents.launcher import option_values

_SYSTEM_FOLDER = Path("/etc/codex")
# The mode, and the older switches under [tools] and [features].
_SEARCH_KEYS = ("web_search", "web_search_request", "web_search_cached")


def chooses_search(options: Sequence[str]) -> bool:
    """Whether any file that Codex may read sets its web search mode. Codex then decides which counts."""
    home = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
    project = Path(*option_values(options, "--cd", "-C")[-1:]).resolve()
    folders = [_SYSTEM_FOLDER, home, *(folder / ".codex" for folder in (project, *project.parents))]
    profiles = [home / f"{name}.config.toml" for name in option_values(options, "--profile", "-p")]
    return any(map(_file_sets_search, [*(folder / "config.toml" for folder in folders), *profiles]))


def _file_sets_search(path: Path) -> bool:
    try:
        return _sets_search(tomllib.loads(path.read_text()))
    except OSError:
        return False
    except ValueError:
        return True  # Codex may read what this parser cannot.


def _sets_search(table: dict[str, Any]) -> bool:
    own = any(isinstance(table.get(key), str | bool) for key in _SEARCH_KEYS)
    return own or any(_sets_search(inner) for inner in table.values() if isinstance(inner, dict))
