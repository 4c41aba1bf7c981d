"""`[mcp_servers.NAME]`, under Codex's own keys."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec

from trunkline_runtime.config import mcp_files
from trunkline_runtime.config.tables import raise_all, read_table
from trunkline_runtime.errors import StartupError

DEFAULT_STARTUP_SECONDS = 30.0

_Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
_ApprovalMode = Literal["auto", "prompt", "writes", "approve"]
_COMMAND_KEYS = ("args", "env", "env_vars", "cwd")
_URL_KEYS = (
    "transport",
    "bearer_token_env_var",
    "http_headers",
    "env_http_headers",
    "oauth",
    "oauth_resource",
)


class ForwardedVariable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    source: Literal["local", "remote"] = "local"


class ToolConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    approval_mode: _ApprovalMode | None = None
    output_token_limit: int | None = None  # only Codex uses it


class IdentityProviderConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    token_endpoint: str
    client_id: str
    id_token_env_var: str


class OAuthConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    client_id: str | None = None
    client_secret: str | None = None
    authorization_server_issuer: str | None = None
    token_endpoint_auth_method: str | None = None
    callback_port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0
    callback_url: str | None = None
    # The rest are not Codex's.
    client_secret_env_var: str | None = None
    client_metadata_url: str | None = None
    private_key_file: str | None = None
    signing_algorithm: str = "RS256"
    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"
    skip_issuer_check: bool = False
    identity_provider: IdentityProviderConfig | None = None


class McpServerConfig(msgspec.Struct, frozen=True):
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    env_vars: tuple[str | ForwardedVariable, ...] = ()
    cwd: str | None = None

    url: str | None = None
    bearer_token_env_var: str | None = None
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}
    scopes: tuple[str, ...] | None = None
    oauth: OAuthConfig | None = None
    oauth_resource: str | None = None

    enabled: bool = True
    required: bool = False
    startup_timeout_sec: _Seconds | None = None
    startup_timeout_ms: Annotated[int, msgspec.Meta(gt=0, le=10**9)] | None = None
    tool_timeout_sec: _Seconds = 60.0
    enabled_tools: tuple[str, ...] | None = None
    disabled_tools: tuple[str, ...] = ()
    default_tools_approval_mode: _ApprovalMode = "auto"
    tools: dict[str, ToolConfig] = {}

    # These three are not Codex's.
    transport: Literal["http", "sse"] | None = None
    accept_form_defaults: bool = False
    isolate: bool = True

    # These need Codex itself: see `obstacle`.
    auth: str = "oauth"
    environment_id: str = "local"
    experimental_environment: str = "local"
    http_headers_helper: Any = None
    http_headers_helper_env_vars: Any = None

    # These say how Codex presents a server, and change nothing here.
    name: Any = None
    omit_tools_from: Any = None
    startup_readiness: Any = None
    supports_parallel_tool_calls: Any = None
    tool_input_schema_max_bytes: Any = None

    @property
    def startup_seconds(self) -> float:
        from_ms = self.startup_timeout_ms and self.startup_timeout_ms / 1000
        return self.startup_timeout_sec or from_ms or DEFAULT_STARTUP_SECONDS

    @property
    def obstacle(self) -> str | None:
        """Why this server can never start, or None if it may."""
        needs_codex = {
            "auth": self.auth != "oauth",
            "environment_id": self.environment_id != "local",
            "experimental_environment": self.experimental_environment != "local",
            "http_headers_helper": self.http_headers_helper is not None,
        }
        key = next((key for key, is_set in needs_codex.items() if is_set), None)
        return key and f"Its `{key}` setting works only in Codex."


class ImportedServerConfig(McpServerConfig, frozen=True):
    """A server from another program's file. An unusable entry sets `problem`, and spares the others."""

    problem: str | None = None
    # The values that `${VAR}` placeholders expanded to.
    expansions: tuple[str, ...] = ()

    @property
    def obstacle(self) -> str | None:
        return self.problem or super().obstacle


def complete_servers(
    servers: Mapping[str, McpServerConfig], files: Sequence[str], folder: Path
) -> dict[str, McpServerConfig]:
    """The enabled servers of the configuration and of the files that it names. Raises ValueError."""
    found: dict[str, McpServerConfig] = {}
    errors = []
    for name, server in servers.items():
        try:
            if server.enabled:
                found[name] = _complete(server, folder)
        except ValueError as error:
            errors.append(f"[mcp_servers.{name}]: {error}")
    sources = dict.fromkeys(found, "[mcp_servers]")
    for path in (_anchored(file, folder) for file in files):
        try:
            entries = mcp_files.read_entries(path)
        except (ValueError, StartupError) as error:
            errors.append(str(error))
            continue
        for name, entry in entries.items():
            switched_off = name in servers and not servers[name].enabled
            if switched_off or not (server := _imported(entry, path)).enabled:
                continue
            if name in found and not _same(found[name], server):
                errors.append(
                    f"the MCP server `{name}` is in both {sources[name]} and {path}, with different "
                    "settings. Rename or remove one."
                )
            found.setdefault(name, server)
            sources.setdefault(name, str(path))
    raise_all(errors)
    return found


def _same(one: McpServerConfig, other: McpServerConfig) -> bool:
    return all(getattr(one, key) == getattr(other, key) for key in McpServerConfig.__struct_fields__)


def _imported(entry: Any, path: Path) -> McpServerConfig:
    try:
        table, expansions = mcp_files.under_codex_keys(entry, path)
        if table.get("enabled") is False:
            return McpServerConfig(enabled=False)
        table = _known(table, McpServerConfig)
        if isinstance(table.get("oauth"), dict):
            table["oauth"] = _known(table["oauth"], OAuthConfig)
        if isinstance(table.get("tools"), dict):
            table["tools"] = {name: _known(tool, ToolConfig) for name, tool in table["tools"].items()}
        return _complete(
            read_table(table | {"expansions": expansions}, ImportedServerConfig), mcp_files.workspace_of(path)
        )
    except (ValueError, RecursionError) as error:
        return ImportedServerConfig(problem=f"Its entry in {path.name} cannot be used: {error}")


def _known(table: Any, section: type[msgspec.Struct]) -> dict[str, Any]:
    entries = msgspec.convert(table, dict[str, Any]).items()
    return {key: value for key, value in entries if key in section.__struct_fields__ and value is not None}


def _complete(server: McpServerConfig, folder: Path) -> McpServerConfig:
    if bool(server.command) == bool(server.url):
        raise ValueError("it needs either `command` or `url`.")
    kind, foreign = ("command", _URL_KEYS) if server.command else ("url", _COMMAND_KEYS)
    if key := next((key for key in foreign if getattr(server, key)), None):
        raise ValueError(f"`{key}` does not go with `{kind}`.")
    url = urlsplit(server.url or "")
    if server.url and not (url.scheme in ("http", "https") and url.hostname and url.port != 0):
        raise ValueError("`url` must start with http:// or https:// and a host.")
    command, oauth = server.command, server.oauth
    cwd = server.cwd and str(_anchored(server.cwd, folder))
    if command and "/" in command:
        command = str(_anchored(command, Path(cwd or folder)))
    if oauth and oauth.private_key_file:
        oauth = msgspec.structs.replace(
            oauth, private_key_file=str(_anchored(oauth.private_key_file, folder))
        )
    return msgspec.structs.replace(server, command=command, cwd=cwd, oauth=oauth)


def _anchored(path: str, folder: Path) -> Path:
    return folder / os.path.expanduser(path)  # noqa: PTH111 - Path's raises for an unknown user
