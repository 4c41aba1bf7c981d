"""`trunkline.toml`: every key is optional, and an unknown one is an error that suggests the right one."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from trunkline_runtime.errors import StartupError
from trunkline_runtime.files import read_text

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8750
MIN_CONTEXT = 256


class ModelConfig(msgspec.Struct, frozen=True):
    """A model that runs here (`source`), or on workers started elsewhere (`workers`)."""

    source: str | None = None
    workers: str | None = None
    context: Annotated[int, msgspec.Meta(ge=MIN_CONTEXT)] | None = None
    cache_bits: Literal[16, 8, 4] = 16


class Config(msgspec.Struct, frozen=True):
    state_dir: str = "~/.local/state/trunkline"
    # Besides loopback: the names that the edge answers to, and the web pages that may call it.
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    # The host memory in which each worker parks idle conversations.
    parked_gb: Annotated[float, msgspec.Meta(ge=0, le=1e6)] | None = None
    models: dict[str, ModelConfig] = {}

    @property
    def state_path(self) -> Path:
        return Path(self.state_dir).expanduser()


def load_config(path: Path | None) -> Config:
    """Reads the file, or gives the defaults for None. A relative path in it starts at the file's folder."""
    if path is None:
        return Config()
    try:
        table = tomllib.loads(read_text(path))
        return _anchor_paths(_convert(table), path.resolve().parent)
    except ValueError as error:
        raise StartupError(f"{path}: {error}") from error


def _convert(table: dict[str, Any]) -> Config:
    _check_keys(table, Config, "")
    models = table.get("models")
    for name, model in models.items() if isinstance(models, dict) else ():
        if not isinstance(model, dict):
            raise ValueError(f"`{name}` stands under [models]; a model needs its own [models.NAME] table.")
        _check_keys(model, ModelConfig, f" in [models.{name}]")
        _check_model(name, model)
    return msgspec.convert(table, Config)


def _check_model(name: str, table: dict[str, Any]) -> None:
    try:
        model = msgspec.convert(table, ModelConfig)
    except msgspec.ValidationError as error:
        # In the whole file msgspec would say `models[...]`, and not which.
        raise ValueError(f"[models.{name}]: {error}") from error
    if bool(model.source) == bool(model.workers):
        raise ValueError(f"[models.{name}] needs either `source` or `workers`.")


def _check_keys(table: dict[str, Any], section: type[msgspec.Struct], where: str) -> None:
    known = section.__struct_fields__
    for key, value in table.items():
        if key in known:
            continue
        if close := difflib.get_close_matches(key.lower(), known, n=1):
            advice = f"Did you mean `{close[0]}`?"
        elif where and isinstance(value, dict):
            advice = 'Quote a name that has a dot, as in [models."qwen3.5"].'
        else:
            advice = f"The keys are {', '.join(known)}."
        raise ValueError(f"unknown key `{key}`{where}. {advice}")


def _anchor_paths(config: Config, folder: Path) -> Config:
    models = {
        name: msgspec.structs.replace(model, source=str(folder / model.source))
        if model.source and (folder / model.source).exists()
        else model
        for name, model in config.models.items()
    }
    try:
        state_dir = folder / config.state_path
    except RuntimeError as error:
        raise ValueError("`state_dir` starts with a home folder that is unknown.") from error
    return msgspec.structs.replace(config, state_dir=str(state_dir), models=models)
