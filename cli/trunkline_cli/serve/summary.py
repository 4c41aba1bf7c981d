"""What `serve` says of itself, when it is ready and for `trunkline status`."""

import os
import shlex
import urllib.error
from collections.abc import Iterator, Sequence

import msgspec

from trunkline_cli import edge_client
from trunkline_cli.serve import lifecycle
from trunkline_protos.switchboard_pb2 import LocalModel
from trunkline_runtime.allowed_urls import is_loopback
from trunkline_runtime.config import Config, load_config
from trunkline_runtime.credentials import API_KEY
from trunkline_runtime.errors import StartupError
from trunkline_runtime.key_file import KeyFile

HEALTHY = "ok"


class _Health(msgspec.Struct):
    warnings: list[str] = []


def health(url: str) -> str:
    """HEALTHY and any warnings, or why the edge cannot answer."""
    try:
        answer = msgspec.json.decode(edge_client.get(f"{url}/health", None, use_proxy=False), type=_Health)
    except urllib.error.HTTPError as error:
        return edge_client.reason(error)
    except (OSError, msgspec.DecodeError) as error:
        return f"The edge does not answer ({getattr(error, 'reason', error)})."
    return f"{HEALTHY}. {' '.join(answer.warnings)}" if answer.warnings else HEALTHY


def row(title: str, text: str) -> str:
    return f"  {title + ':':<16}{text}"


def served(models: Sequence[LocalModel], config: Config) -> Iterator[str]:
    for model in models:
        if model.store and model.state == LocalModel.STATE_UNLOADED:
            continue
        state = LocalModel.State.Name(model.state).removeprefix("STATE_").lower()
        when = "loaded on first use" if model.state == LocalModel.STATE_UNLOADED else state
        described = model.description
        yield row("Model", f"{described.model} (a context of {described.context:,} tokens, {when})")
    for name, upstream in config.upstreams.items():
        yield row("Upstream", f"{name} ({', '.join(upstream.models) or upstream.kind})")
    if key_advice := _key_advice(config):
        yield row("API key", key_advice)


def _key_advice(config: Config) -> str | None:
    if os.environ.get(API_KEY.variable):
        return f"clients need {API_KEY.variable}, as it is set for the server"
    if is_loopback(config.host) and not os.path.lexists(KeyFile(config.state_path).path):
        return None
    return f"clients need {API_KEY.variable}, set to what {config.state_path / API_KEY.filename} holds"


def instructions(models: Sequence[LocalModel], config: Config, *, is_detached: bool) -> str:
    program = shlex.quote(os.environ.get(lifecycle.COMMAND_VARIABLE, "trunkline"))
    url_option = "" if config.url == _launchers_url() else f" --url {shlex.quote(config.url)}"
    lines = [
        f"\nTrunkline is ready at {config.url}",
        row("Codex", f"{program} codex{url_option}"),
        row("Other clients", f"{config.url}/v1"),
        *served(models, config),
        f"{lifecycle.DETACHED_READY} `{program} stop` stops it." if is_detached else "Ctrl-C stops it.",
    ]
    return "\n".join(lines)


def _launchers_url() -> str | None:
    try:
        return load_config(None).url
    except StartupError:
        return None
