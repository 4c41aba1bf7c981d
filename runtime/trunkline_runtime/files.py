"""Reading a text file that a user named."""

from pathlib import Path

from trunkline_runtime.errors import StartupError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
