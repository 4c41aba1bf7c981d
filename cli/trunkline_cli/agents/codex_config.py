"""Reads the user's own Codex settings, where an override would go against their wish."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trunkline_cli.agents.launcher import option_values

_SYSTEM_FOLDER = Path("/etc/codex")
# The values that allow live search, for the mode and for the older switches under [tools] and [features].
_LIVE = {"web_search": ("live", True), "web_search_request": (True,), "web_search_cached": (False,)}


def limits_search(options: Sequence[str]) -> bool:
    """Whether any file that Codex may read asks for less than live web search, in any profile."""
    home = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
    project = Path(*option_values(options, "--cd", "-C")[-1:]).resolve()
    folders = [_SYSTEM_FOLDER, home, *(folder / ".codex" for folder in (project, *project.parents))]
    profiles = [home / f"{name}.config.toml" for name in option_values(options, "--profile", "-p")]
    return any(map(_file_limits_search, [*(folder / "config.toml" for folder in folders), *profiles]))


def _file_limits_search(path: Path) -> bool:
    try:
        return _table_limits_search(tomllib.loads(path.read_text()))
    except OSError:
        return False
    except ValueError:
        return True  # Codex may read what this parser cannot.


def _table_limits_search(table: dict[str, Any]) -> bool:
    return any(
        _table_limits_search(value) if isinstance(value, dict) else value not in _LIVE.get(key, [value])
        for key, value in table.items()
    )
