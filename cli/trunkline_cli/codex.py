"""`trunkline codex`: Codex against the edge, set up through `-c` overrides alone."""

import json
import os
import shutil
import urllib.error
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NoReturn
from urllib.parse import urlsplit

import msgspec

from trunkline_cli import edge_client
from trunkline_runtime.config import Config
from trunkline_runtime.credentials import API_KEY
from trunkline_runtime.errors import StartupError

Settings = Mapping[str, str | bool]

_PROVIDER = "model_providers.trunkline"
_NO_PHONING_HOME: Settings = {"analytics.enabled": False, "check_for_update_on_startup": False}
# A local model reads every instruction and tool on its first turn, and has little context to spare.
_LEAN: Settings = {
    "web_search": "disabled",
    "features.apps": False,
    "features.plugins": False,
    "features.goals": False,
    "agents.enabled": False,
    "skills.include_instructions": False,
    "include_permissions_instructions": False,
    "tools.experimental_request_user_input.enabled": False,
}
_FLAGS_THAT_NEED_NO_MODEL = {"-h", "--help", "-V", "--version"}


class _Model(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Model]


class _Error(msgspec.Struct):
    message: str


class _Failure(msgspec.Struct):
    error: _Error


def print_config(url: str) -> None:
    """Prints the overrides, which are valid in Codex's config.toml too."""
    url = _edge_url(url)
    print("\n".join(_assignments(_settings(url, _find_key(url)), " = ")))


def run(url: str, args: Sequence[str]) -> NoReturn:
    program = shutil.which("codex")
    if program is None:
        raise StartupError("Codex is not on the PATH. Install it with `npm install -g @openai/codex`.")
    url = _edge_url(url)
    key = _find_key(url)
    options = takewhile(lambda arg: arg != "--", args)
    needs_model = args[:1] != ["help"] and _FLAGS_THAT_NEED_NO_MODEL.isdisjoint(options)
    settings = _settings(url, key) if needs_model else _NO_PHONING_HOME
    # Codex joins the overrides before and after a subcommand, and the last one wins, as does --model.
    overrides = [word for assignment in _assignments(settings, "=") for word in ("-c", assignment)]
    try:
        os.execve(program, [program, *overrides, *args], _environment(url, key))
    except OSError as error:
        raise StartupError(f"Cannot run {program}: {error.strerror}.") from error


def _edge_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isascii()
    except ValueError:
        is_valid = False
    if not is_valid:
        raise StartupError(f"--url needs the form http://HOST:PORT, not {url!r}.")
    return url.rstrip("/").removesuffix("/v1")


def _find_key(url: str) -> str | None:
    """This machine's own key goes only to this machine."""
    if edge_client.is_local(url):
        return API_KEY.find(Config().state_path)
    return os.environ.get(API_KEY.variable)


def _settings(url: str, key: str | None) -> Settings:
    provider: dict[str, str | bool] = {
        "model": _first_model(url, key),
        "model_provider": "trunkline",
        f"{_PROVIDER}.name": "Trunkline",
        f"{_PROVIDER}.base_url": f"{url}/v1",
        f"{_PROVIDER}.model_catalog_url": f"{url}/v1/models",
        # A local model writes no summaries, so Codex would show nothing while it reasons.
        "show_raw_agent_reasoning": True,
    }
    if key:
        provider[f"{_PROVIDER}.env_key"] = API_KEY.variable
        # The model's commands inherit Codex's environment.
        provider[f"shell_environment_policy.set.{API_KEY.variable}"] = ""
    return {**provider, **_LEAN, **_NO_PHONING_HOME}


def _first_model(url: str, key: str | None) -> str:
    try:
        body = edge_client.get(f"{url}/v1/models", key, use_proxy=not edge_client.is_local(url))
        models = msgspec.json.decode(body, type=_ModelList).data
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise StartupError(f"The edge at {url} needs its API key in {API_KEY.variable}.") from error
        raise StartupError(f"{url}/v1/models answered {error.code}: {_reason(error)!r}") from error
    except OSError as error:
        raise StartupError(
            f"No edge answers at {url} ({getattr(error, 'reason', error)}). "
            "Start one with `trunkline serve`, or name another with --url."
        ) from error
    except msgspec.DecodeError as error:
        raise StartupError(f"What answers at {url} is no Trunkline edge: it sent no model list.") from error
    if not models:
        raise StartupError(f"The edge at {url} has no model yet. Try again once its worker has loaded.")
    return models[0].id


def _reason(error: urllib.error.HTTPError) -> str:
    try:
        return msgspec.json.decode(error.read(), type=_Failure).error.message
    except (msgspec.DecodeError, OSError):
        return error.reason


def _assignments(settings: Settings, separator: str) -> list[str]:
    # JSON's strings and booleans are TOML's too.
    return [f"{key}{separator}{json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


def _environment(url: str, key: str | None) -> dict[str, str]:
    environment = dict(os.environ)
    if key:
        environment[API_KEY.variable] = key
    is_proxied = any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environment)
    if is_proxied and edge_client.is_local(url):
        # Codex would send even loopback traffic, prompts and all, to the proxy.
        exempt = environment.get("NO_PROXY") or environment.get("no_proxy")
        hosts = ",".join(filter(None, [exempt, urlsplit(url).hostname]))
        environment.update(NO_PROXY=hosts, no_proxy=hosts)
    return environment
