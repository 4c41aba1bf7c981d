"""Starts Trunkline and its peers, each over a model that takes no time, on loopback."""

import contextlib
import http.client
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
from bench.gateway.requests import MODEL, RELAYED_MODEL
from bench.ports import come_up, free_port
from trunkline_runtime.errors import StartupError

LITELLM_VERSION = "1.108.22"
SMG_VERSION = "1.13.0"

_ROOT = Path(__file__).resolve().parents[2]
_START_SECONDS = 120
_STOP_SECONDS = 2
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
    model: str = MODEL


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
    with _started({"upstream": _module("bench.gateway.mock_upstream", port)}, {}, {port: "/health"}):
        yield MockUpstream(port)


@contextlib.contextmanager
def trunkline_before(upstream: MockUpstream, state_dir: Path = Path("state")) -> Iterator[Gateway]:
    """`trunkline serve` with an upstream of each wire, and every process that it starts."""
    tables = [
        f'[upstreams.{kind}]\nkind = "{kind}"\nbase_url = "{upstream.url}/v1"\nmodels = ["{model}"]\n'
        for kind, model in (("chat", MODEL), ("responses", RELAYED_MODEL))
    ]
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        port, config = free_port(), Path(folder, "trunkline.toml")
        config.write_text("".join([f"state_dir = {json.dumps(str(state_dir))}\n", *tables]))
        command = _module("trunkline_cli", "serve", "--config", config, "--port", port)
        with _started({"serve": command}, {}, {port: "/health"}) as processes:
            yield Gateway(port, _with_children(processes))


@contextlib.contextmanager
def litellm(upstream: MockUpstream) -> Iterator[Gateway]:
    port = free_port()
    bridge = {
        "model": "openai/mock",
        "api_key": "none",
        "api_base": f"{upstream.url}/v1",
        "use_chat_completions_api": True,
    }
    config = {
        "model_list": [{"model_name": MODEL, "litellm_params": bridge}],
        "litellm_settings": {"telemetry": False},
        "general_settings": {"master_key": API_KEY},
    }
    program = _peer_program("litellm", LITELLM_VERSION, "[proxy]", megabytes=600)
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        print(json.dumps(config), file=file, flush=True)
        command = [program, "--config", file.name, "--host", "127.0.0.1", "--port", str(port)]
        with _started({"edge": command}, _LITELLM_ENVIRONMENT, {port: "/health/liveliness"}) as processes:
            yield Gateway(port, _with_children(processes))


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
    with _started({"edge": command}, {"HF_HUB_OFFLINE": "1"}, {port: "/readiness"}) as processes:
        yield Gateway(port, _with_children(processes))


def _with_children(processes: Mapping[str, psutil.Process]) -> dict[str, psutil.Process]:
    children = [child for process in processes.values() for child in process.children(recursive=True)]
    return {**processes, **{f"child_{number}": child for number, child in enumerate(children)}}


def _peer_program(name: str, version: str, extras: str, megabytes: int) -> str:
    """In a virtual environment of its own, since it pins other versions of our libraries."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / f"trunkline/{name}-{version}"
    if not (installed := folder / "installed").exists():
        print(f"Installing {name} {version}, about {megabytes} MB, in {folder}.", file=sys.stderr)
        pip = [str(folder / "bin/pip"), "install", "--quiet", "--disable-pip-version-check"]
        for command in (_module("venv", folder), [*pip, f"{name}{extras}=={version}"]):
            if subprocess.run(command, stdout=sys.stderr).returncode:
                raise StartupError(f"{name} could not be installed. --no-peers measures Trunkline alone.")
        installed.touch()
    return str(folder / "bin" / name)


def _module(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", name, *map(str, arguments)]


def _stop(process: subprocess.Popen[bytes]) -> None:
    """`trunkline serve` needs a moment to stop its services and remove their sockets."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    process.kill()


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
            stack.callback(_stop, process)
        if not come_up(processes.values(), probes, _START_SECONDS):
            log.seek(0)
            raise StartupError(f"A server did not start:\n{log.read()[-2000:]}")
        yield {name: psutil.Process(process.pid) for name, process in processes.items()}
