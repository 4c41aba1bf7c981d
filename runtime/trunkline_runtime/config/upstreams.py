"""`[upstreams.NAME]`."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec

from trunkline_runtime.config.models import MIN_CONTEXT
from trunkline_runtime.config.tables import raise_all
from trunkline_runtime.credentials import is_plain_header

_Seconds = Annotated[float, msgspec.Meta(gt=0, le=86_400)]

_COPILOT_KEYS = ("github_url", "github_api_url", "client_id")
_REFUSED_BY_COPILOT = frozenset(
    {"image_generation", "code_interpreter", "file_search", "mcp", "computer_use_preview", "local_shell"}
)
# The fields that carry the turn itself.
_OWN_FIELDS = frozenset({"model", "stream", "messages", "input", "system", "instructions", "tools"})
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class UpstreamConfig(msgspec.Struct, frozen=True):
    kind: Literal["chat", "responses", "messages", "copilot"]
    base_url: str | None = None
    api_key_env: str | None = None
    # Names, in which `*` stands for any text and `?` for one character.
    models: tuple[str, ...] = ()
    # The context length of the models for which the upstream reports none.
    context: Annotated[int, msgspec.Meta(ge=MIN_CONTEXT, lt=2**32)] | None = None
    tool_types: tuple[str, ...] | None = None
    headers: dict[str, str] = {}
    # Fields for the body of every chat request. Tables are merged, and any other value wins.
    extra_body: dict[str, Any] = {}
    connect_seconds: _Seconds = 10
    # The longest wait for an answer to begin, and then for each of its events.
    stall_seconds: _Seconds = 300
    github_url: str | None = None
    github_api_url: str | None = None
    client_id: str | None = None

    def __post_init__(self) -> None:
        raise_all(self._errors())

    def _errors(self) -> Iterator[str]:
        for key in ("base_url", "github_url", "github_api_url"):
            if (url := getattr(self, key)) is not None and not is_plain_url(url):
                yield f"`{key}` must be an http:// or https:// address with no user or password."
        if self.api_key_env is not None and not _VARIABLE_NAME.fullmatch(self.api_key_env):
            yield "`api_key_env` must be the name of an environment variable, not the key itself."
        for name, value in self.headers.items():
            if not is_plain_header(name, value):
                yield f"the header {name!r} needs a plain name and one line of printable ASCII."
        for key in sorted(_OWN_FIELDS.intersection(self.extra_body)):
            yield f"`extra_body` cannot set `{key}`, which Trunkline writes itself."
        yield from self._kind_errors()
        if not self.models:
            yield '`models` must list the names that go to this upstream, such as ["gpt-*"].'

    def _kind_errors(self) -> Iterator[str]:
        if self.kind == "copilot":
            if refused := _REFUSED_BY_COPILOT.intersection(self.accepted_tool_types):
                yield f"Copilot refuses `{min(refused)}`. Take it out of `tool_types`."
            return
        if self.base_url is None:
            yield '`base_url` is missing. It usually ends in /v1: "http://127.0.0.1:8080/v1".'
        for key in _COPILOT_KEYS:
            if getattr(self, key) is not None:
                yield f'`{key}` is only for kind = "copilot".'

    def serves(self, model: str) -> bool:
        return any(fits(model, pattern) for pattern in self.models)

    @property
    def ollama_context(self) -> int | None:
        options = self.extra_body.get("options")
        context = options.get("num_ctx") if isinstance(options, dict) else None
        return context if isinstance(context, int) and 0 < context < 2**32 else None

    @property
    def accepted_tool_types(self) -> tuple[str, ...]:
        if self.tool_types is not None:
            return self.tool_types
        return ("function", "web_search_preview") if self.kind == "copilot" else ("function",)


def fits(model: str, pattern: str) -> bool:
    # Brackets are plain text, as in "claude-sonnet[1m]".
    return fnmatchcase(model, pattern.replace("[", "[[]"))


def is_plain_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_address and parts.scheme in ("http", "https") and "@" not in parts.netloc
