"""`trunkline.toml`: every key is optional, and an unknown one is an error that suggests the right one."""

import ipaddress
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec

from trunkline_runtime.allowed_urls import is_plain_url
from trunkline_runtime.config.mcp_servers import McpServerConfig, complete_servers
from trunkline_runtime.config.models import MIN_CONTEXT, ModelConfig, complete_models
from trunkline_runtime.config.prices import Price
from trunkline_runtime.config.routes import RouteConfig, complete_routes
from trunkline_runtime.config.services import ServicesConfig
from trunkline_runtime.config.store import StoreConfig
from trunkline_runtime.config.tables import TableReader
from trunkline_runtime.config.upstreams import UpstreamConfig
from trunkline_runtime.config.web_search import WebSearchConfig
from trunkline_runtime.errors import StartupError
from trunkline_runtime.files import read_text

__all__ = ["MIN_CONTEXT", "Config", "McpServerConfig", "ModelConfig", "UpstreamConfig", "load_config"]

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8750

_WILDCARD_HOSTS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_QUOTING_ADVICE = '. Quote a name that has a colon, a slash or a star, as in [models."qwen3:8b"].'
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class Config(msgspec.Struct, frozen=True):
    state_dir: str = "~/.local/state/trunkline"
    # Where the edge listens, and where the commands look for it.
    host: Annotated[str, msgspec.Meta(min_length=1)] = DEFAULT_HOST
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = DEFAULT_PORT
    # Besides loopback: the names that the edge answers to, and the web pages that may call it.
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    # Limits on swapped-out KV cache: in each worker's host memory, and on the disk that workers share.
    parked_gb: _Amount | None = None
    disk_cache_gb: _Amount | None = None
    # The most host memory that the loaded models take together.
    memory_gb: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = None
    # A model that has had no request for this long is unloaded.
    idle_minutes: _Amount | None = None
    # Workers prefill the start of the next prompt during pauses. That takes power, as on a laptop's battery.
    idle_prefill: bool = True
    # Clients may name the models that the hub's cache, Ollama and LM Studio hold.
    find_models: bool = True
    models: dict[str, ModelConfig] = {}
    upstreams: dict[str, UpstreamConfig] = {}
    # By a model's name or a pattern.
    prices: dict[str, Price] = {}
    routes: dict[str, RouteConfig] = {}
    mcp_servers: dict[str, McpServerConfig] = {}
    # More servers: a Codex config.toml, or a JSON file with `mcpServers`.
    mcp_server_files: tuple[str, ...] = ()
    # The URLs that a request may give as `server_url`.
    allowed_mcp_urls: tuple[str, ...] = ()
    web_search: WebSearchConfig | None = None
    store: StoreConfig = StoreConfig()
    services: ServicesConfig = ServicesConfig()

    @property
    def state_path(self) -> Path:
        return Path(self.state_dir).expanduser()

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory_gb is None else max(int(self.memory_gb * 1e9), 1)

    @property
    def url(self) -> str:
        """The edge's address, for a client on this machine."""
        host = _WILDCARD_HOSTS.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def listening_at(self, host: str | None, port: int | None) -> "Config":
        """This configuration with --host and --port, which win over its keys."""
        return msgspec.structs.replace(self, host=host or self.host, port=port or self.port)


def xdg_folder(variable: str, default: str) -> Path:
    """One of the user's XDG base folders. By that specification, a relative path counts as unset."""
    folder = Path(os.environ.get(variable, ""))
    return folder if folder.is_absolute() else Path.home() / default


def default_config_file() -> Path:
    return xdg_folder("XDG_CONFIG_HOME", ".config") / "trunkline" / "trunkline.toml"


def find_config_file(named: Path | None) -> Path | None:
    """The named file, or else the user's if it exists.

    The working directory's is never taken: it may be anyone's project, and a configuration runs commands.
    """
    return named or (default_config_file() if os.path.lexists(default_config_file()) else None)


def unread_file_advice() -> str | None:
    """What to tell a user who may expect the working directory's file to be read."""
    here = Path("trunkline.toml")
    if not here.exists() or here.resolve() == default_config_file().resolve():
        return None
    return f"./{here} is not read. Put its settings in {default_config_file()}, or pass --config {here}."


def load_config(path: Path | None) -> Config:
    """Reads the file, or for None the user's. A relative path in it starts at the file's folder."""
    if (path := find_config_file(path)) is None:
        return Config()
    try:
        table = tomllib.loads(read_text(path))
    except ValueError as error:
        advice = _QUOTING_ADVICE if "end of a table declaration" in str(error) else ""
        raise StartupError(f"{path}: {error}{advice}") from error
    reader = TableReader(Config.__struct_fields__)
    config = _complete(reader.read(table, Config) or Config(), path.resolve().parent, reader)
    if len(reader.errors) > 1:
        raise StartupError("\n  ".join([f"{path}: {len(reader.errors)} errors.", *reader.errors]))
    if reader.errors:
        raise StartupError(f"{path}: {reader.errors[0]}")
    return config


def _complete(config: Config, folder: Path, reader: TableReader) -> Config:
    """Anchors paths and checks what tables say of each other. A table that was left out is not missed."""
    done: dict[str, Any] = {"services": config.services.anchored(folder)}
    try:
        done["state_dir"] = str(folder / config.state_path)
    except RuntimeError:
        reader.errors.append("`state_dir` starts with a home folder that is unknown.")
    if not _is_host(config.host):
        reader.errors.append(
            f'`host` is {config.host!r}. Write only a name or an address, such as "0.0.0.0" or "::1". '
            "The port goes in `port`."
        )
    reader.errors += [
        f"`allowed_mcp_urls` has {url!r}. Write each as http(s)://HOST[:PORT][/PATH], "
        "with no wildcard or password."
        for url in config.allowed_mcp_urls
        if not is_plain_url(url)
    ]
    with reader.collecting():
        done["models"] = complete_models(config.models, folder)
    with reader.collecting():
        if reader.incomplete.isdisjoint({"models", "upstreams", "routes"}):
            done["routes"] = complete_routes(config.routes, config.models, config.upstreams)
    with reader.collecting():
        done["mcp_servers"] = complete_servers(config.mcp_servers, config.mcp_server_files, folder)
        if config.web_search and "mcp_servers" not in reader.incomplete:
            config.web_search.check_server(done["mcp_servers"])
    return msgspec.structs.replace(config, **done)


def _is_host(text: str) -> bool:
    try:
        return bool(re.fullmatch(r"[\w.-]+", text) or ipaddress.ip_address(text))
    except ValueError:
        return False
