"""Starts Trunkline and its peers, each over a model that takes no time, on loopback."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench.gateway.client import API_KEY
from bench.gateway.requests import MODEL, MODEL_OF_KIND
from bench.ports import free_port
from bench.servers import bare_environment, module, running, trunkline_serve
from trunkline_runtime.errors import StartupError

LITELLM_VERSION = "1.108.22"
SMG_VERSION = "1.13.0"

# Without these, LiteLLM fetches each of those lists when it starts.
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
    # The process that serves HTTP is named "edge".
    processes: Mapping[str, psutil.Process]
    model: str = MODEL


@dataclass(frozen=True)
class ModelFiles:
    tokenizer: Path
    template: Path


@contextlib.contextmanager
def trunkline(
    files: ModelFiles, context: int, step_seconds: float = 0, wrapper: Sequence[str] = ()
) -> Iterator[Gateway]:
    """`wrapper` is a module, with its arguments, that runs each service's module."""
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        port, broker, worker = free_port(), f"unix:{folder}/broker", f"unix:{folder}/worker"
        model = [worker, folder, files.tokenizer.resolve(), files.template.resolve(), context, step_seconds]
        commands = {
            "edge": module(
                *wrapper, "trunkline_cli", "edge", "--port", port, "--toolbroker", broker, "--worker", worker
            ),
            "toolbroker": module(*wrapper, "trunkline_cli", "toolbroker", "--listen", broker),
            "worker": module(*wrapper, "bench.gateway.instant_model", *model),
        }
        with running(commands, port, environment=bare_environment()) as servers:
            yield Gateway(port, servers.processes)


@dataclass(frozen=True)
class MockUpstream:
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def set_pace(self, step_seconds: float) -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", f"/pace/{step_seconds:f}")
            if connection.getresponse().status != 200:
                raise StartupError("The mock upstream did not take its pace.")


@contextlib.contextmanager
def mock_upstream() -> Iterator[MockUpstream]:
    port = free_port()
    with running(
        {"upstream": module("bench.gateway.mock_upstream", port)}, port, environment=bare_environment()
    ):
        yield MockUpstream(port)


@contextlib.contextmanager
def trunkline_before(upstream: MockUpstream, state_dir: Path = Path("state")) -> Iterator[Gateway]:
    """Runs `trunkline serve` with an upstream of each kind. Its children are measured too."""
    tables = [
        f'[upstreams.{kind}]\nkind = "{kind}"\nbase_url = "{upstream.url}/v1"\nmodels = ["{model}"]\n'
        'api_key_env = "MOCK_KEY"\n'
        for kind, model in MODEL_OF_KIND.items()
    ]
    config = "".join([f"state_dir = {json.dumps(str(state_dir))}\n", *tables])
    with trunkline_serve(config, environment=bare_environment(MOCK_KEY=API_KEY)) as (port, servers):
        yield Gateway(port, _with_children(servers.processes))


@contextlib.contextmanager
def litellm(upstream: MockUpstream) -> Iterator[Gateway]:
    port = free_port()
    providers: dict[str, dict[str, object]] = {
        "chat": {"model": "openai/mock", "api_base": f"{upstream.url}/v1", "use_chat_completions_api": True},
        # It streams Responses only from a model that it knows.
        "responses": {"model": "openai/gpt-5.1", "api_base": f"{upstream.url}/v1"},
        "messages": {"model": "anthropic/claude-sonnet-4-6", "api_base": upstream.url},
    }
    config = {
        "model_list": [
            {"model_name": MODEL_OF_KIND[kind], "litellm_params": provider | {"api_key": "none"}}
            for kind, provider in providers.items()
        ],
        "litellm_settings": {"telemetry": False},
        "general_settings": {"master_key": API_KEY},
    }
    program = _peer_program("litellm", LITELLM_VERSION, "[proxy]", megabytes=600)
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        print(json.dumps(config), file=file, flush=True)
        command = [program, "--config", file.name, "--host", "127.0.0.1", "--port", str(port)]
        environment = bare_environment(**_LITELLM_ENVIRONMENT)
        with running(
            {"edge": command}, port, health_path="/health/liveliness", environment=environment
        ) as servers:
            yield Gateway(port, _with_children(servers.processes))


@contextlib.contextmanager
def smg(upstream: MockUpstream) -> Iterator[Gateway]:
    port = free_port()
    command = [
        *(_peer_program("smg", SMG_VERSION, "", megabytes=125), "launch", "--log-level", "warn"),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())),
        *("--backend", "openai", "--worker-urls", upstream.url, "--policy", "round_robin"),
        *("--history-backend", "none", "--disable-tokenizer-autoload"),
    ]
    environment = bare_environment(HF_HUB_OFFLINE="1")
    with running({"edge": command}, port, health_path="/readiness", environment=environment) as servers:
        yield Gateway(port, _with_children(servers.processes))


def _with_children(processes: Mapping[str, psutil.Process]) -> dict[str, psutil.Process]:
    children = [child for process in processes.values() for child in process.children(recursive=True)]
    return {**processes, **{f"child_{number}": child for number, child in enumerate(children)}}


def _peer_program(name: str, version: str, extras: str, megabytes: int) -> str:
    """Installs the peer in its own virtual environment, since it pins other versions of our libraries."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / f"trunkline/{name}-{version}"
    if not (installed := folder / "installed").exists():
        print(f"Installing {name} {version}, about {megabytes} MB, in {folder}.", file=sys.stderr)
        pip = [str(folder / "bin/pip"), "install", "--quiet", "--disable-pip-version-check"]
        for command in (module("venv", folder), [*pip, f"{name}{extras}=={version}"]):
            if subprocess.run(command, stdout=sys.stderr).returncode:
                raise StartupError(f"{name} could not be installed. --no-peers measures Trunkline alone.")
        installed.touch()
    return str(folder / "bin" / name)
