"""Runs one service in this process. Each imports only its own code."""

import dataclasses
import logging
import os
from collections.abc import Sequence

import uvloop

from trunkline_runtime.config import Config, ModelConfig
from trunkline_runtime.errors import StartupError
from trunkline_runtime.logs import configure_logging

logger = logging.getLogger(__name__)


def run_inference(
    config: Config, source: str | None, name: str | None, context: int | None, address: str
) -> None:
    from trunkline_cli import preparation
    from trunkline_inference.models import engines

    configure_logging("inference")
    wanted = preparation.wanted_models(config, source, context, logger.info)
    if len(wanted) != 1:
        raise StartupError(f"A worker runs one model, and the configuration has {len(wanted)}. Pass --model.")
    named = dataclasses.replace(wanted[0], name=name or wanted[0].name)
    [model] = preparation.prepare([named], 1, config.state_path, logger.info)
    os.environ.update(model.devices[0].environment)
    # `serve` passes a configured model as its path and its name.
    settings = config.models.get(source or wanted[0].name) or config.models.get(name or "", ModelConfig())
    with preparation.naming_failures(model.name):
        loaded = engines.load(model.engine, model.path, model.context, settings.cache_bits)

    from trunkline_inference.runner import Limits
    from trunkline_inference.service import serve

    limits = Limits() if config.parked_gb is None else Limits(max_parked_bytes=int(config.parked_gb * 1e9))
    uvloop.run(serve(loaded, model.name, address, config.state_path, limits))


def run_toolbroker(config: Config, address: str) -> None:
    from trunkline_toolbroker.service import serve

    configure_logging("toolbroker")
    uvloop.run(serve(config, address))


def run_edge(config: Config, host: str, port: int, toolbroker: str, workers: Sequence[str]) -> None:
    from trunkline_edge.server import serve

    configure_logging("edge")
    uvloop.run(serve(config, host, port, toolbroker, workers))
