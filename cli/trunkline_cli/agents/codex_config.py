"""Reads the user's own Codex settings, where an override would go against their wish."""

import contextlib
import os
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trunkline_cli.agents.launcher import option_values

_SYSTEM_FOLDER = Path("/etc/codex")
# The values that allow live search, for the mode and for the older switches under [tools] and [features].
_LIVE = {"web_search": ("live", True), "web_search_request": (True,), "web_search_cached": (False,)}


def own_settings(options: Sequence[str]) -> dict[str, Any]:
    """The settings of the system's, the user's and the profile's file, by their dotted keys."""
    return _read([_SYSTEM_FOLDER / "config.toml", _home() / "config.toml", *_profiles(options)])


def profiles_model(options: Sequence[str]) -> str | None:
    return name if isinstance(name := _read(_profiles(options)).get("model"), str) else None


def limits_search(options: Sequence[str]) -> bool:
    """Whether any file that Codex may read asks for less than live web search, in any profile."""
    project = Path(*option_values(options, "--cd", "-C")[-1:]).resolve()
    folders = [_SYSTEM_FOLDER, _home(), *(folder / ".codex" for folder in (project, *project.parents))]
    return any(
        map(_file_limits_search, [*(folder / "config.toml" for folder in folders), *_profiles(options)])
    )


def _home() -> Path:
    return Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")


def _profiles(options: Sequence[str]) -> list[Path]:
    return [_home() / f"{name}.config.toml" for name in option_values(options, "--profile", "-p")]


def _read(files: Sequence[Path]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # Codex names the fault
            settings.update(_dotted(tomllib.loads(file.read_text())))
    return settings


def _dotted(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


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
