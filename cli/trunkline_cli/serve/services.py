"""Runs one service in this process. Imports are lazy, so that each service loads only its own code."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import uvloop

from trunkline_runtime.config import Config, ModelConfig
from trunkline_runtime.credentials import SERVICE_SECRET, hide_from_children
from trunkline_runtime.errors import StartupError
from trunkline_runtime.logs import configure_logging
from trunkline_runtime.reloading import never_reload
from trunkline_runtime.watchdog import heartbeats

if TYPE_CHECKING:
    from trunkline_cli.models.launches import Launch
    from trunkline_cli.models.wanted import WantedModel
    from trunkline_cli.serve.config_link import Supervisor
    from trunkline_inference.core.embedder import Embedder
    from trunkline_inference.core.loaded_model import LoadedModel
    from trunkline_inference.models.hardware import Hardware
    from trunkline_runtime.telemetry import Telemetry

logger = logging.getLogger(__name__)


def run_inference(
    config: Config,
    source: str | None,
    name: str | None,
    context: int | None,
    address: str,
    metrics_host: str | None = None,
    metrics_port: int | None = None,
) -> None:
    from trunkline_cli.models import preparation
    from trunkline_inference.models.gpu_claims import GpuClaims
    from trunkline_inference.models.hardware import detect_hardware, environment_for
    from trunkline_runtime.telemetry import service_telemetry

    configure_logging("inference")
    heartbeats.start("worker", config.services)
    telemetry = service_telemetry("inference", address, metrics_host, metrics_port)
    claims = GpuClaims(config.state_path)
    hardware = claims.before_any(detect_hardware())
    wanted = _only_model(config, source, name, context, hardware)
    [model] = preparation.prepare([wanted], 1, config, logger.info, hardware)
    with preparation.naming_failures(wanted.name), claims.holding(model.demand.device_sets) as devices:
        os.environ.update(environment_for(devices))
        _run_worker(config, model.launch, address, telemetry)


def _only_model(
    config: Config, source: str | None, name: str | None, context: int | None, hardware: "Hardware"
) -> "WantedModel":
    """Returns the one model that a standalone worker is to run."""
    from trunkline_cli.models.wanted import wanted_by_default, wanted_models

    if source or any(model.source for model in config.models.values()):
        wanted = wanted_models(config, source, context, logger.info)
    else:
        wanted = [wanted_by_default(hardware.best, ModelConfig(context=context), logger.info)]
    if len(wanted) != 1:
        raise StartupError(f"A worker runs one model, and the configuration has {len(wanted)}. Pass --model.")
    named = dataclasses.replace(wanted[0], name=name or wanted[0].name)
    if named.settings.source is None and (settings := config.models.get(named.name)):
        return dataclasses.replace(named, settings=msgspec.structs.replace(settings, context=context))
    return named


def run_launch(config: Config, launch: str, address: str) -> None:
    """Runs the worker that `serve` has prepared."""
    from trunkline_cli.models.launches import Launch

    configure_logging("inference")
    heartbeats.start("worker", config.services)
    _run_worker(config, msgspec.json.decode(launch, type=Launch), address)


def _run_worker(config: Config, launch: "Launch", address: str, telemetry: "Telemetry | None" = None) -> None:
    with heartbeats.loading(config.services):
        model, context = _load(launch, config.state_path)
    where = f"{model.engine} on {model.device}"
    logger.info("%s is loaded: %s, with a context of %s.", launch.name, where, f"{context:,}")

    from trunkline_inference.server.grpc_service import serve
    from trunkline_inference.server.scheduler_thread import WorkerLimits

    sizes = {"max_swapped_bytes": config.parked_gb, "max_disk_bytes": config.disk_cache_gb}
    limits = WorkerLimits(**{key: int(gb * 1e9) for key, gb in sizes.items() if gb is not None})
    uvloop.run(serve(model, launch.name, address, config.state_path, limits, config.services, telemetry))


def _load(launch: "Launch", state_dir: Path) -> tuple["LoadedModel | Embedder", int]:
    """Returns the model and its context."""
    from trunkline_inference.core.loaded_model import DrafterOptions
    from trunkline_inference.models import engines
    from trunkline_inference.models.settings import configured, gguf_options

    settings, path = launch.settings, Path(launch.path)
    if launch.engine is engines.Engine.LLAMA_CPP and path.is_dir():
        path = engines.quantize(path, state_dir)
    if launch.embeds:
        embedder = engines.load_embedder(path, settings.context, settings.gpu_layers)
        return embedder, embedder.context
    options = gguf_options(settings, launch.projector)
    drafter = DrafterOptions(Path(launch.drafter), bool(settings.draft)) if launch.drafter else None
    model = engines.load(
        launch.engine, path, settings.context, settings.cache_bits, options, drafter, settings.projector
    )
    return configured(model, settings), model.backend.context


def run_toolbroker(
    config: Config,
    address: str,
    metrics_host: str | None,
    metrics_port: int | None,
    supervisor: "Supervisor | None",
) -> None:
    from trunkline_runtime.telemetry import service_telemetry
    from trunkline_toolbroker.service import serve

    configure_logging("toolbroker")
    if SERVICE_SECRET.variable in os.environ:
        hide_from_children()
    telemetry = service_telemetry("toolbroker", address, metrics_host, metrics_port)
    uvloop.run(serve(config, address, telemetry, supervisor.follow_reloads if supervisor else never_reload))


def run_edge(
    config: Config,
    toolbroker: str,
    workers: Sequence[str],
    switchboard: str | None,
    supervisor: "Supervisor | None",
) -> None:
    from trunkline_edge.server import serve

    configure_logging("edge")
    follow = supervisor.follow_reloads if supervisor else never_reload
    uvloop.run(serve(config, config.host, config.port, toolbroker, workers, switchboard, follow))
