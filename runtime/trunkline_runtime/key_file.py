"""The file of named API keys, which `trunkline keys` writes and every edge reads. It holds only hashes."""

import contextlib
import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from trunkline_runtime.allowed_urls import is_allowed
from trunkline_runtime.errors import StartupError
from trunkline_runtime.files import replace_privately
from trunkline_runtime.locks import locked

VERSION = 1
_NAME = re.compile(r"\w[\w.@-]{0,63}")

Period = Literal["day", "month"]


class Budget(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The most that a key may spend in a calendar day or month, in UTC."""

    dollars: Annotated[float, msgspec.Meta(ge=0)]
    per: Period = "month"

    def __str__(self) -> str:
        return f"${self.dollars:,.2f} a {self.per}"

    def start(self, today: date) -> date:
        return today if self.per == "day" else today.replace(day=1)

    def next_start(self, today: date) -> date:
        return self.start(self.start(today) + timedelta(days=1 if self.per == "day" else 31))


# A mistyped field must not leave a key without its limit.
class Grant(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a key may use. None is no limit."""

    # Patterns for models' own names.
    models: tuple[str, ...] | None = None
    # Patterns for the labels of configured servers, and URLs as in `allowed_mcp_urls`.
    mcp_servers: tuple[str, ...] | None = None
    requests_per_minute: Annotated[int, msgspec.Meta(ge=1)] | None = None
    budget: Budget | None = None

    def allows_model(self, name: str) -> bool:
        return _matches(name, self.models)

    def allows_server(self, label: str, url: str | None = None) -> bool:
        """Whether the key may use the MCP server.

        A URL is checked alone, since the request picks its label.
        """
        if url and self.mcp_servers is not None:
            return is_allowed(self.mcp_servers, url)
        return _matches(label, self.mcp_servers)


def _matches(name: str, patterns: tuple[str, ...] | None) -> bool:
    return patterns is None or name in patterns or any(fnmatchcase(name, pattern) for pattern in patterns)


class Key(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    sha256: str
    created: datetime
    grant: Grant


class _Versioned(msgspec.Struct):
    version: int


class _Content(_Versioned):
    keys: list[Key]


def key_hash(secret: bytes) -> str:
    """Hashes a key, which also gives its tenant. With 256 random bits, it needs no salt or slow hash."""
    return hashlib.sha256(secret).hexdigest()


class KeyFile:
    """Reads and edits keys.json.

    Each method raises StartupError for an unusable file, and leaves it alone.
    """

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "keys.json"

    def content(self) -> bytes | None:
        """Returns the file's bytes, or None if it does not exist. A dangling symlink is an error."""
        try:
            try:
                os.lstat(self.path)
            except (FileNotFoundError, NotADirectoryError):
                return None
            return self.path.read_bytes()
        except OSError as error:
            raise StartupError(f"Cannot read {self.path}: {error.strerror}.") from error

    def keys_in(self, content: bytes | None) -> list[Key]:
        if content is None:
            return []
        try:
            if (version := msgspec.json.decode(content, type=_Versioned).version) != VERSION:
                raise StartupError(
                    f"{self.path} has format {version}, and this Trunkline reads {VERSION}. Upgrade it."
                )
            return msgspec.json.decode(content, type=_Content).keys
        except (ValueError, RecursionError) as error:
            raise StartupError(
                f"{self.path} is damaged ({error}). Restore it, or delete it and add the keys again."
            ) from error

    def read(self) -> list[Key]:
        return self.keys_in(self.content())

    def add(self, name: str, grant: Grant) -> str:
        """Creates a key and returns its secret. Only the hash is stored."""
        if not _NAME.fullmatch(name):
            raise StartupError(
                f"{name!r} cannot name a key. Use up to 64 letters, digits and `._@-`, as in `ada.laptop`."
            )
        secret = f"tl-{secrets.token_urlsafe(32)}"
        with self._changing() as keys:
            if any(key.name == name for key in keys):
                raise StartupError(f"There is a key named {name!r}. Revoke it first, or choose another name.")
            keys.append(Key(name, key_hash(secret.encode()), datetime.now(UTC).replace(microsecond=0), grant))
        return secret

    def revoke(self, name: str) -> None:
        """Removes a key. The file stays even if empty, since its presence makes the edge require keys."""
        with self._changing() as keys:
            del keys[self._index(keys, name)]

    def set_budget(self, name: str, budget: Budget | None) -> None:
        with self._changing() as keys:
            key = keys[index := self._index(keys, name)]
            keys[index] = replace(key, grant=replace(key.grant, budget=budget))

    def _index(self, keys: list[Key], name: str) -> int:
        if name not in (names := [key.name for key in keys]):
            listed = ", ".join(names) or "none"
            raise StartupError(f"{self.path} has no key named {name!r}. Its keys are: {listed}.")
        return names.index(name)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[list[Key]]:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with locked(self.path.with_suffix(".lock")):
                yield (keys := self.read())
                content = msgspec.json.format(msgspec.json.encode(_Content(VERSION, keys)))
                replace_privately(self.path.resolve(), content + b"\n")
        except OSError as error:
            raise StartupError(f"Cannot write {self.path}: {error.strerror}.") from error
