"""From what the user named to weights on disk, checking all that can be checked before a download."""

import contextlib
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trunkline_inference.models import engines, plans
from trunkline_inference.models.engines import Engine
from trunkline_inference.models.hardware import Device, Hardware, detect_hardware
from trunkline_inference.models.placement import Placement
from trunkline_inference.models.recommended import recommend
from trunkline_inference.models.sizes import format_size
from trunkline_inference.models.sources import Source, default_name, parse_source
from trunkline_runtime.config import Config
from trunkline_runtime.errors import StartupError

Say = Callable[[str], None]


@dataclass(frozen=True)
class WantedModel:
    name: str
    source: Source
    context: int | None


@dataclass(frozen=True)
class PreparedModel:
    name: str
    path: Path
    context: int | None
    engine: Engine
    devices: Sequence[Device]  # one for each worker


def wanted_models(config: Config, model: str | None, context: int | None, say: Say) -> list[WantedModel]:
    """The models to run here: the one named, else the configuration's, else a recommended one."""
    if not model and not config.models and not config.upstreams:
        model = _recommended_source(say)
    if model and model not in config.models:
        source = parse_source(model)
        return [WantedModel(default_name(source), source, context)]
    if model and config.models[model].source is None:
        raise StartupError(f"[models.{model}] runs on workers elsewhere, so it has no source to run here.")
    return [
        WantedModel(name, parse_source(entry.source), context or entry.context)
        for name, entry in config.models.items()
        if entry.source is not None and (not model or name == model)
    ]


def prepare(wanted: Sequence[WantedModel], workers: int, state_dir: Path, say: Say) -> list[PreparedModel]:
    if not wanted:
        return []
    hardware = detect_hardware()
    placement = Placement(hardware)
    checked = []
    for model in wanted:
        with naming_failures(model.name):
            plan = plans.make_plan(model.source, hardware)
            devices = placement.assign(plan.engine, workers)
            say(_describe(model.name, plan, devices, hardware))
            plans.check_plan(plan, devices)
            placement.reserve(devices, plan.loaded_size)
        checked.append((model, plan, devices))
    prepared = []
    for model, plan, devices in checked:
        if size := plan.download_size:
            say(f"Downloading {format_size(size)} of {model.source}.")
        with naming_failures(model.name), _unwinding_on_signals():
            path = plans.fetch(plan, state_dir)
        prepared.append(PreparedModel(model.name, path, model.context, plan.engine, devices))
    return prepared


@contextlib.contextmanager
def naming_failures(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"Cannot run {name}. {error}") from error


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP act as Ctrl-C does, so that gigabytes of half-written files are removed."""
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _recommended_source(say: Say) -> str:
    device = detect_hardware().best
    choice = recommend(device)
    say(
        f"No model is named. For this machine: {choice.source} "
        f"(about {choice.download_gb} GB; engine: {choice.engine.value}; device: {device.name})."
    )
    with naming_failures(choice.source):
        engines.check_prerequisites(choice.engine, device)
    return choice.source


def _describe(name: str, plan: plans.Plan, devices: Sequence[Device], hardware: Hardware) -> str:
    text = (
        f"Model: {name} ({format_size(plan.size)}, {plan.format.value}); engine: {plan.engine.value}; "
        f"device: {', '.join(device.name for device in dict.fromkeys(devices))}."
    )
    if plan.needs_quantizing:
        text += " It is quantized to 8 bits on first use."
    if hardware.gpus and hardware.host in devices:
        text += (
            f"\nThis model will not use the {hardware.best.name}: a GGUF runs on the CPU, far more slowly. "
            "For the GPU, name an EXL2, GPTQ or safetensors model."
        )
    return text
