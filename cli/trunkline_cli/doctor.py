"""`trunkline doctor`: checks all that `serve` will need, goes on after a fault, and downloads no weights."""

import asyncio
import contextlib
import json
import os
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path

import msgspec

from trunkline_cli.models import preparation
from trunkline_cli.models.engine_choice import default_model
from trunkline_cli.models.wanted import WantedModel, wanted_models
from trunkline_inference.models import engines, plans
from trunkline_inference.models.engines import Engine
from trunkline_inference.models.hardware import Hardware, detect_hardware
from trunkline_inference.models.sizes import format_size
from trunkline_protos.toolbroker_pb2 import ServerStatus
from trunkline_runtime.config import (
    Config,
    default_config_file,
    find_config_file,
    load_config,
    unread_file_advice,
)
from trunkline_runtime.config.web_search import WebSearchConfig
from trunkline_runtime.errors import StartupError, TrunklineError

_WORKER_SECONDS = 3


class _Findings:
    def __init__(self) -> None:
        self.num_faults = 0

    def fine(self, subject: str, text: str) -> None:
        self._print("ok", subject, text)

    def note(self, subject: str, text: str) -> None:
        self._print("note", subject, text)

    def fault(self, subject: str, text: str) -> None:
        self.num_faults += 1
        self._print("FAULT", subject, text)

    @contextlib.contextmanager
    def checking(self, subject: str) -> Iterator[None]:
        try:
            yield
        except TrunklineError as error:
            self.fault(subject, str(error))

    @staticmethod
    def _print(mark: str, subject: str, text: str) -> None:
        print(f"{mark:<6}{textwrap.indent(f'{subject}: {text}', ' ' * 6).lstrip()}", flush=True)


def examine(config_file: Path | None, model: str | None) -> None:
    """Runs every check, and raises StartupError at the end if any found a fault."""
    findings = _Findings()
    config = _check_config(findings, config_file)
    hardware = _check_hardware(findings)
    if hardware:
        needed = _check_models(findings, config, model, hardware) if config else set()
        _check_engines(findings, hardware, needed)
    if config:
        asyncio.run(_check_peers(findings, config))
    if not shutil.which("codex"):
        findings.note("Codex", "not on the PATH. To use it, run `npm install -g @openai/codex`.")
    if count := findings.num_faults:
        raise StartupError(f"Found {count} {'fault' if count == 1 else 'faults'}.")
    print("No faults.")


def _check_config(findings: _Findings, named: Path | None) -> Config | None:
    path = find_config_file(named)
    try:
        config = load_config(path)
    except StartupError as error:
        findings.fault("Configuration", f"{error}\nModels, MCP servers and upstreams are not checked.")
        return None
    if not named and (advice := unread_file_advice()):
        findings.note("Configuration", advice)
    findings.fine("Configuration", str(path or f"no {default_config_file()}, so the defaults apply"))
    nearest = next(each for each in (config.state_path, *config.state_path.parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        findings.fault("State folder", f"{nearest} is no folder that you can write to. Set `state_dir`.")
    return config


def _check_hardware(findings: _Findings) -> Hardware | None:
    with findings.checking("GPU"):
        hardware = detect_hardware()
        for gpu in hardware.gpus:
            findings.fine("GPU", f"{gpu.name}, {format_size(gpu.memory)} free" if gpu.memory else gpu.name)
        if not hardware.gpus:
            findings.note("GPU", f"no NVIDIA GPU is visible, so models run on the {hardware.host.name}.")
        return hardware
    return None


def _check_models(findings: _Findings, config: Config, named: str | None, hardware: Hardware) -> set[Engine]:
    """Checks each model, and returns the needed engines that those checks did not cover."""
    if not (named or config.models or config.upstreams):
        choice = default_model(hardware.best, lambda remark: findings.note("Model", remark))
        findings.note("Model", f"none is named, so `serve` takes {choice.source} ({choice.download_gb} GB).")
        return {choice.engine}
    for name in [named] if named else [name for name, model in config.models.items() if model.source]:
        with findings.checking(f"Model {name}"):
            [model] = wanted_models(config, name, None, print)
            _check_model(findings, model, config, hardware)
    return set()


def _check_model(findings: _Findings, model: WantedModel, config: Config, hardware: Hardware) -> None:
    subject, doubts = f"Model {model.name}", list[str]()
    checked = preparation.check(model, hardware, 1, config, lambda _summary: None)
    plan = checked.plan
    facts = f"{format_size(plan.size)} of {plan.format.value}, on {plan.engine.value}"
    drafter = checked.drafter.plan if checked.drafter else None
    if plan.download_size or (drafter and drafter.download_size):
        findings.note(subject, f"{facts}. `trunkline pull` or `serve` downloads it.")
        return
    paths = preparation.Fetched(plans.download(plan), plans.download(drafter) if drafter else None)
    expected = preparation.assess(checked, paths, 1, config, doubts.append).expected_description
    if doubts:
        findings.fault(subject, "\n".join(doubts))
    else:
        findings.fine(subject, f"{facts} ({expected.device}), with a context of {expected.context:,} tokens")


def _check_engines(findings: _Findings, hardware: Hardware, needed: set[Engine]) -> None:
    for engine in Engine if hardware.gpus else [Engine.LLAMA_CPP]:
        subject = f"Engine {engine.value}"
        if absent := engines.missing(engine, hardware.host if engine is Engine.LLAMA_CPP else hardware.best):
            (findings.fault if engine in needed else findings.note)(subject, "\n".join(absent))
        else:
            findings.fine(subject, _readiness(engine, hardware))
            if (
                engine is Engine.LLAMA_CPP
                and hardware.gpus
                and (absent := engines.missing(engine, hardware.best))
            ):
                findings.note(f"{subject} on the GPU", "\n".join(["GGUF models run on the CPU.", *absent]))


def _readiness(engine: Engine, hardware: Hardware) -> str:
    if engine is Engine.LLAMA_CPP:
        return "ready"
    extension, capabilities = engines.extension(engine), engines.capabilities([hardware.best])
    if extension.is_installed() or extension.find(capabilities):
        return "ready"
    return extension.last_failure(capabilities) or "can run; `serve` sets it up when a model needs it"


async def _check_peers(findings: _Findings, config: Config) -> None:
    for name, model in config.models.items():
        if model.workers:
            with findings.checking(f"Model {name}"):
                await _check_workers(findings, f"Model {name}", model.workers, config)
    await _check_store(findings, config)
    if config.mcp_servers:
        await _check_mcp_servers(findings, config)
    for name in config.upstreams:
        await _check_upstream(findings, config, name)


async def _check_workers(findings: _Findings, subject: str, address: str, config: Config) -> None:
    from trunkline_protos.inference_pb2 import DescribeRequest
    from trunkline_protos.inference_pb2_grpc import InferenceStub
    from trunkline_runtime import rpc, versions

    metadata = rpc.call_metadata(address, config.state_path)
    try:
        async with rpc.connect(address, config.services) as channel:
            with rpc.errors_from_statuses(f"worker at {address}"):
                version = await versions.ask_version(channel, metadata, _WORKER_SECONDS)
                worker = await InferenceStub(channel).Describe(
                    DescribeRequest(), metadata=metadata, timeout=_WORKER_SECONDS
                )
    except TrunklineError as error:
        advice = "Start `trunkline inference` there, with the same service secret."
        raise StartupError(f"{error}\n{advice}") from error
    context = f"a context of {worker.context:,} tokens"
    findings.fine(subject, f"{worker.model} at {address}, on {worker.engine}, with {context}")
    if warning := versions.mismatch("that worker", version, "this command"):
        findings.note(subject, warning)


async def _check_store(findings: _Findings, config: Config) -> None:
    from trunkline_edge.store.database import SQLITE_FILE
    from trunkline_edge.store.responses import examine_store

    # The check must not make the file, which may be meant for another user.
    if config.store.url or config.store.url_env or os.path.lexists(config.state_path / SQLITE_FILE):
        with findings.checking("Response store"):
            findings.fine("Response store", await examine_store(config.store, config.state_path))


async def _check_mcp_servers(findings: _Findings, config: Config) -> None:
    from trunkline_toolbroker.servers import isolation
    from trunkline_toolbroker.servers.registry import check_servers

    if any(server.command for server in config.mcp_servers.values()) and not isolation.is_available():
        findings.note(
            "MCP servers", "this system lacks Landlock, so one server can read another's variables."
        )
    with findings.checking("MCP servers"):
        for server in await check_servers(config):
            subject = f"MCP server {server.label}"
            if server.state == ServerStatus.STATE_READY:
                findings.fine(subject, f"{len(server.tools)} tools over {server.transport}")
                if config.web_search and config.web_search.server == server.label:
                    with findings.checking("Web search"):
                        _check_search_tool(config.web_search, server)
            else:
                findings.fault(subject, f"{server.reason}\nMend or remove [mcp_servers.{server.label}].")


def _check_search_tool(search: WebSearchConfig, server: ServerStatus) -> None:
    schemas = {tool.name: json.loads(tool.input_schema_json or "{}") for tool in server.tools}
    if search.tool not in schemas:
        raise StartupError(f"{server.label} has no tool {search.tool!r}. It has: {', '.join(schemas)}.")
    given = {search.query_argument, *search.arguments}
    if missing := [name for name in schemas[search.tool].get("required", ()) if name not in given]:
        raise StartupError(f"{search.tool} needs {missing[0]!r}. Set `query_argument` or `arguments`.")


async def _check_upstream(findings: _Findings, config: Config, name: str) -> None:
    """Checks one upstream by itself, since one that lacks its key would keep the others from starting."""
    from trunkline_edge.upstreams.pool import connected_upstreams
    from trunkline_edge.upstreams.trial import try_upstream

    subject = f"Upstream {name}"
    with findings.checking(subject):
        alone = msgspec.structs.replace(config, upstreams={name: config.upstreams[name]})
        async with connected_upstreams(alone) as upstreams:
            async for verdict, text in try_upstream(upstreams.upstreams[0]):
                cure = f"\nMend or remove [upstreams.{name}]." if verdict == "fault" else ""
                getattr(findings, verdict)(subject, text + cure)
