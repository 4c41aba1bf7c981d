"""Gets the models that the user named onto disk, after every check that can be made before a download."""

import contextlib
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from trunkline_cli.models.drafter_choice import CheckedDrafter, check_drafter, fetch_drafter
from trunkline_cli.models.engine_choice import NO_FAILURES, Failures, may_move, settle_engine
from trunkline_cli.models.engine_setup import EngineFailed, getting_kernels, install_engine
from trunkline_cli.models.launches import Launch, PreparedModel
from trunkline_cli.models.wanted import WantedModel, wanted_by_default
from trunkline_cli.printing import Say
from trunkline_inference.models import engines, placement, plans
from trunkline_inference.models.engines import Engine
from trunkline_inference.models.formats import Format
from trunkline_inference.models.hardware import Device, Hardware, detect_hardware
from trunkline_inference.models.host import free_host_bytes
from trunkline_inference.models.memory_estimate import LEAST_CONTEXT, MemoryEstimate
from trunkline_inference.models.placement import Demand, DeviceSet
from trunkline_inference.models.settings import configured_instructions, configured_template
from trunkline_inference.models.shapes import ModelShape, read_shape, shows_images
from trunkline_inference.models.sizes import format_size
from trunkline_inference.prompt.template import ChatTemplate
from trunkline_protos.inference_pb2 import TASK_CHAT, TASK_EMBEDDING, DescribeResponse
from trunkline_runtime.config import Config, ModelConfig
from trunkline_runtime.errors import StartupError, map_naming_all_errors
from trunkline_runtime.model_tasks import NO_CHAT, text_tasks


@dataclass(frozen=True)
class CheckedModel:
    wanted: WantedModel
    plan: plans.ModelPlan
    devices: DeviceSet  # every device that the model could use
    drafter: CheckedDrafter | None
    # The host, if llama.cpp could run the model there and the GPUs are too few for every model to have one.
    refuge: Device | None = None


@dataclass(frozen=True)
class Fetched:
    """The paths that the engine loads."""

    model: Path
    drafter: Path | None


def prepare(
    wanted: Sequence[WantedModel],
    workers: int,
    config: Config,
    say: Say,
    hardware: Hardware | None = None,
    reclaimable_bytes: int = 0,
) -> list[PreparedModel]:
    """Checks and downloads the models, and installs their engines. It falls back if an engine fails.

    `reclaimable_bytes` is the host memory that loaded models hold, and would give up for these.
    """
    hardware = hardware or detect_hardware()
    failures: dict[Engine, str] = {}
    while True:
        checked = map_naming_all_errors(
            lambda model: check(model, hardware, workers, config, say, failures, installs=True), wanted
        )
        try:
            paths = _set_up_and_fetch(checked, config, say)
            return [
                assess(*each, workers, config, say, reclaimable_bytes)
                for each in zip(checked, paths, strict=True)
            ]
        except EngineFailed as error:
            for model in checked:
                if model.plan.engine is error.engine and not (
                    model.wanted.is_default or may_move(model.plan)
                ):
                    obstacles = engines.describe_obstacles(error.engine, [str(error)])
                    raise StartupError(f"Cannot run {model.wanted.name}. {obstacles}") from error
            failures[error.engine] = str(error)
            wanted = [_reconsidered(model, hardware.best, say, failures) for model in wanted]


def _reconsidered(model: WantedModel, device: Device, say: Say, failures: Failures) -> WantedModel:
    """Chooses the default model again after an engine has failed. A model that the user named stays."""
    if not model.is_default:
        return model
    other = wanted_by_default(device, model.settings, say, failures)
    # A worker that was started alone may have been given a name, which its edge expects.
    return other if model.name == str(model.source) else replace(other, name=model.name)


def _set_up_and_fetch(models: Sequence[CheckedModel], config: Config, say: Say) -> list[Fetched]:
    kernels: dict[Engine, list[Device]] = {}
    for model in models:
        if (engine := model.plan.engine) is not Engine.LLAMA_CPP:
            install_engine(engine, model.devices)
        if needs_kernels(model.plan):
            kernels.setdefault(engine, []).extend(model.devices)
    with _unwinding_on_signals(), getting_kernels(kernels):
        return [fetch(model.wanted, model.plan, model.drafter, config, say) for model in models]


def needs_kernels(plan: plans.ModelPlan) -> bool:
    """ExLlamaV2's extension only multiplies by quantized weights."""
    is_quantized = plan.format is not Format.PLAIN
    return plan.engine is Engine.EXLLAMAV3 or (plan.engine is Engine.EXLLAMAV2 and is_quantized)


def check(
    model: WantedModel,
    hardware: Hardware,
    workers: int,
    config: Config,
    say: Say,
    failures: Failures = NO_FAILURES,
    *,
    installs: bool = False,
) -> CheckedModel:
    """Checks that a model can run here, without downloading its weights.

    With `installs`, it may install llama.cpp's CUDA build, since that can only be checked by trying it.
    """
    with naming_failures(model.name):
        configured_instructions(model.settings)
        if template := configured_template(model.settings):
            ChatTemplate(template, variables=model.settings.template_variables)
        plan = plans.make_plan(model.source, hardware, model.settings.projector)
        plan = settle_engine(plan, hardware, say, failures)
        plans.check_plan(plan, devices=())
        if installs and plan.engine is Engine.LLAMA_CPP and model.settings.gpu_layers != 0:
            engines.install(plan.engine, hardware.best)
        hardware, remark = _hardware_for(plan.engine, model.settings, hardware)
        devices = placement.usable_devices(plan.engine, hardware, model.settings.gpus, workers)
        say(_summary(model.name, plan, devices) + remark)
        needed = devices if model.settings.gpus else devices[:workers]
        plans.check_plan(plan, needed)
        # A spare GPU that the engine cannot use, such as an old one for the screen, is left out.
        devices = (*needed, *engines.supported(plan.engine, devices[len(needed) :]))
        if hardware.host in devices:
            placement.check_weights(devices, plan.loaded_size, 1, config.memory_bytes)
        elif plan.engine is Engine.LLAMA_CPP:
            placement.check_weights((*devices, hardware.host), plan.loaded_size, 1, None)
        else:
            placement.check_weights(devices, plan.loaded_size, workers, None)
        drafter = check_drafter(model, plan, devices, workers, say)
    # An agent's model need not be configured, so one other model is always expected.
    others = [name for name, each in config.models.items() if each.source and name != model.name]
    num_workers = workers * (1 + max(len(others), 1))
    needs_refuge = plan.engine is Engine.LLAMA_CPP and 0 < len(hardware.gpus) < num_workers
    return CheckedModel(model, plan, devices, drafter, hardware.host if needs_refuge else None)


def _hardware_for(engine: Engine, settings: ModelConfig, hardware: Hardware) -> tuple[Hardware, str]:
    """Returns the hardware without the GPUs that llama.cpp cannot or may not use, and any warning."""
    if engine is not Engine.LLAMA_CPP:
        if settings.places_weights:
            raise StartupError(
                f"{engine.value} leaves no weights in RAM. Remove `gpu_layers` and `expert_layers_in_ram`, "
                "or use a GGUF of the model."
            )
        return hardware, ""
    if settings.gpu_layers == 0 or not hardware.gpus:
        return replace(hardware, gpus=()), ""
    if usable := engines.supported(engine, hardware.gpus):
        return hardware if settings.gpus else replace(hardware, gpus=tuple(usable)), ""
    reasons = " ".join(engines.missing(engine, hardware.best))
    remark = f"\nThis model will not use the {hardware.best.name}: a GGUF runs on the CPU, far more slowly."
    return replace(hardware, gpus=()), f"{remark} {reasons}"


def fetch(
    model: WantedModel, plan: plans.ModelPlan, drafter: CheckedDrafter | None, config: Config, say: Say
) -> Fetched:
    if size := plan.download_size:
        say(f"Downloading {format_size(size)} of {model.source}.")
    with naming_failures(model.name), _unwinding_on_signals():
        return Fetched(
            plans.fetch(plan, config.state_path), fetch_drafter(model, drafter, say) if drafter else None
        )


def assess(
    model: CheckedModel, paths: Fetched, workers: int, config: Config, say: Say, reclaimable_bytes: int = 0
) -> PreparedModel:
    """Estimates a downloaded model's memory, context and features, without loading it."""
    name, plan, settings, path = model.wanted.name, model.plan, model.wanted.settings, paths.model
    try:
        shape = read_shape(path)
        if plan.needs_quantizing:  # a found model is still a folder
            shape = replace(shape, embeds=engines.quantizes_to_embedder(plan.config or {}))
        source = configured_template(settings) or shape.chat_template
        template = ChatTemplate(source, variables=settings.template_variables) if source else None
    except StartupError as error:
        # The engine may still load it, and a damaged file must not keep the other models from serving.
        say(f"{name} may not load. {error}")
        shape, template, tasks = ModelShape(LEAST_CONTEXT, 0), None, text_tasks(has_template=True)
    else:
        tasks = [TASK_EMBEDDING] if shape.embeds else text_tasks(has_template=bool(template))
        if not (template or shape.embeds):
            say(f"{name} {NO_CHAT}")
        # A config.json may stretch its context in ways that only its engine reads.
        if path.is_file() and (settings.context or 0) > (trained := shape.trained_context):
            say(f"{name} will not load. Lower `context` to the {trained:,} tokens that it was trained for.")
    devices = model.devices
    if model.refuge and not (TASK_CHAT in tasks or settings.gpus or settings.places_weights):
        say(f"{name} runs on the CPU, so that it evicts no model from a GPU. Set `gpus` to give it one.")
        devices, settings = (model.refuge,), msgspec.structs.replace(settings, gpu_layers=0)
    with naming_failures(name):
        needs = MemoryEstimate(
            plan.engine, plan.loaded_size, shape, settings.cache_bits, settings.context, plan.projector_size
        )
        if model.drafter and paths.drafter:
            needs = replace(needs, drafter=model.drafter.checked_shape(paths.drafter, path))
        demand = _demand(needs, devices, settings, workers, config, reclaimable_bytes)
    if config.memory_bytes and not devices[0].cuda_id:  # the engine knows nothing of that cap
        settings = msgspec.structs.replace(settings, context=demand.context)
    projector = plan.projector_path(path)
    has_tower = shape.tensors.has_tower and engines.takes_images(plan.engine, plan.config or {})
    expected_description = DescribeResponse(
        model=name,
        context=demand.context,
        reasons=bool(template and template.reasons),
        sees=_sees(name, projector, say) if projector else has_tower and settings.projector is not False,
        efforts=template.efforts if template else (),
        engine=plan.engine.value,
        device=", ".join(device.name for device in demand.device_sets[0]),
        instructions=configured_instructions(settings),
        tasks=tasks,
    )
    projector_name, drafter_name = (str(each) if each else None for each in (projector, paths.drafter))
    launch = Launch(name, str(path), plan.engine, settings, projector_name, drafter_name, shape.embeds)
    return PreparedModel(launch, demand, plan.loaded_size, expected_description)


def _sees(name: str, projector: Path, say: Say) -> bool:
    try:
        return shows_images(projector)
    except StartupError as error:
        say(f"{name} cannot take images. {error}")
        return False


def _demand(
    needs: MemoryEstimate,
    devices: DeviceSet,
    settings: ModelConfig,
    workers: int,
    config: Config,
    reclaimable_bytes: int,
) -> Demand:
    if needs.engine is Engine.LLAMA_CPP and devices[0].cuda_id:
        return placement.offloading_demand(
            needs, devices, workers, bool(settings.gpus), settings.places_weights
        )
    if needs.engine is Engine.LLAMA_CPP:
        return placement.host_demand(
            needs, devices[0], workers, free_host_bytes() + reclaimable_bytes, config.memory_bytes
        )
    return placement.gpu_demand(needs, devices, workers, uses_all=bool(settings.gpus))


@contextlib.contextmanager
def naming_failures(name: str) -> Iterator[None]:
    """Puts the model's name in front of any StartupError from the block."""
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


def _summary(name: str, plan: plans.ModelPlan, devices: DeviceSet) -> str:
    names = ", ".join(device.name for device in devices)
    text = (
        f"Model: {name} ({format_size(plan.size)}, {plan.format.value}); engine: {plan.engine.value}; "
        f"{'device' if len(devices) == 1 else 'devices to choose from'}: {names}."
    )
    if plan.needs_quantizing:
        text += " It is quantized to 8 bits on first use."
    if plan.projector:
        text += f" Its projector for images is {Path(plan.projector).name}."
    return text
