"""Starts Trunkline and LiteLLM, each over a model that takes no time, on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench.gateway.client import API_KEY
from bench.gateway.requests import MODEL
from bench.ports import come_up, free_port
from trunkline_runtime.errors import StartupError

LITELLM_VERSION = "1.108.22"

_ROOT = Path(__file__).resolve().parents[2]
_START_SECONDS = 120
# Without these it fetches each of those lists when it starts.
_LOCAL_LISTS = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)
_LITELLM_ENVIRONMENT = {
    **{f"LITELLM_LOCAL_{name}": "True" for name in _LOCAL_LISTS},
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "ERROR",
    "HF_HUB_OFFLINE": "1",
}


@dataclass(frozen=True)
class Gateway:
    port: int
    # The one that speaks HTTP is "edge".
    processes: Mapping[str, psutil.Process]


@dataclass(frozen=True)
class ModelFiles:
    tokenizer: Path
    template: Path


@contextlib.contextmanager
def trunkline(files: ModelFiles, context: int, step_seconds: float = 0) -> Iterator[Gateway]:
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        port, broker, worker = free_port(), f"unix:{folder}/broker", f"unix:{folder}/worker"
        model = [worker, folder, files.tokenizer.resolve(), files.template.resolve(), context, step_seconds]
        commands = {
            "edge": _module(
                "trunkline_cli", "edge", "--port", port, "--toolbroker", broker, "--worker", worker
            ),
            "toolbroker": _module("trunkline_cli", "toolbroker", "--listen", broker),
            "worker": _module("bench.gateway.instant_model", *model),
        }
        with _started(commands, {}, {port: "/health"}) as processes:
            yield Gateway(port, processes)


@contextlib.contextmanager
def litellm(step_seconds: float = 0) -> Iterator[Gateway]:
    port, upstream = free_port(), free_port()
    bridge = {
        "model": "openai/mock",
        "api_key": "none",
        "api_base": f"http://127.0.0.1:{upstream}/v1",
        "use_chat_completions_api": True,
    }
    config = {
        "model_list": [{"model_name": MODEL, "litellm_params": bridge}],
        "litellm_settings": {"telemetry": False},
        "general_settings": {"master_key": API_KEY},
    }
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        print(json.dumps(config), file=file, flush=True)
        commands = {
            "edge": [_litellm_program(), "--config", file.name, "--host", "127.0.0.1", "--port", str(port)],
            "upstream": _module("bench.gateway.mock_upstream", upstream, step_seconds),
        }
        probes = {port: "/health/liveliness", upstream: "/health"}
        with _started(commands, _LITELLM_ENVIRONMENT, probes) as processes:
            yield Gateway(port, {"edge": processes["edge"]})


def _litellm_program() -> str:
    """In a virtual environment of its own, since it pins other versions of our libraries."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / f"trunkline/litellm-{LITELLM_VERSION}"
    if not (installed := folder / "installed").exists():
        print(f"Installing LiteLLM {LITELLM_VERSION}, about 600 MB, in {folder}.", file=sys.stderr)
        pip = [str(folder / "bin/pip"), "install", "--quiet", "--disable-pip-version-check"]
        for command in (_module("venv", folder), [*pip, f"litellm[proxy]=={LITELLM_VERSION}"]):
            if subprocess.run(command, stdout=sys.stderr).returncode:
                raise StartupError("LiteLLM could not be installed. --no-litellm measures Trunkline alone.")
        installed.touch()
    return str(folder / "bin/litellm")


def _module(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", name, *map(str, arguments)]


@contextlib.contextmanager
def _started(
    commands: Mapping[str, list[str]], variables: Mapping[str, str], probes: Mapping[int, str]
) -> Iterator[dict[str, psutil.Process]]:
    # Nothing of the user's is passed on: no key, no proxy, and no database for LiteLLM to find.
    environment = {"PATH": os.environ["PATH"], **variables}
    with tempfile.TemporaryFile("w+") as log, contextlib.ExitStack() as stack:
        processes = {}
        for name, command in commands.items():
            process = subprocess.Popen(command, cwd=_ROOT, env=environment, stdout=log, stderr=log)
            processes[name] = stack.enter_context(process)
            stack.callback(process.kill)
        if not come_up(processes.values(), probes, _START_SECONDS):
            log.seek(0)
            raise StartupError(f"A server did not start:\n{log.read()[-2000:]}")
        yield {name: psutil.Process(process.pid) for name, process in processes.items()}
