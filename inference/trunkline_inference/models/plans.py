"""A plan says how a model would run. It is made, and checked, before any weights are downloaded."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trunkline_inference.models import engines, formats, hub
from trunkline_inference.models.advice import advising
from trunkline_inference.models.engines import Engine
from trunkline_inference.models.folder import read_json
from trunkline_inference.models.formats import Format
from trunkline_inference.models.gguf_header import starts_as_gguf
from trunkline_inference.models.hardware import Device, Hardware
from trunkline_inference.models.sources import Source
from trunkline_runtime.errors import StartupError

_Q8_BITS_PER_WEIGHT = 8.5


@dataclass(frozen=True)
class ModelPlan:
    """A model's files and format, and the engine that will run it."""

    source: Source
    files: Mapping[str, int]  # sizes by name; a GGUF's first part comes first
    format: Format
    engine: Engine
    config: dict[str, Any] | None  # a GGUF has none
    # The projector's name among the files, or its path elsewhere.
    projector: str | None = None
    projector_size: int = 0
    gpus: tuple[Device, ...] = ()  # the machine's, which decide what a refusal advises

    @property
    def size(self) -> int:
        return sum(self.files.values()) + (0 if self.projector in self.files else self.projector_size)

    def projector_path(self, model: Path) -> Path | None:
        """The projector's path, given the path of the model that the engine loads."""
        if not self.projector:
            return None
        return model.parents[next(iter(self.files)).count("/")] / self.projector

    @property
    def download_size(self) -> int:
        return 0 if isinstance(self.source, Path) else hub.missing_bytes(self.source, self.files)

    @property
    def needs_quantizing(self) -> bool:
        return self.format is Format.PLAIN and self.engine is Engine.LLAMA_CPP

    @property
    def loaded_size(self) -> int:
        """The memory that the weights take, without any cache, or a table that stays on the disk."""
        size = self.size - self.files.get(formats.NGRAM_FILE, 0)
        if self.format is not Format.PLAIN or self.config is None:
            return size
        stored_bits = 32 if self.config.get("dtype", self.config.get("torch_dtype")) == "float32" else 16
        return int(size * (_Q8_BITS_PER_WEIGHT if self.needs_quantizing else 16) / stored_bits)


def make_plan(source: Source, hardware: Hardware, projector: str | bool | None = None) -> ModelPlan:
    """Plans from the file list and config.json alone. `projector` is the model's setting."""
    outside = projector if isinstance(projector, str) and Path(projector).is_absolute() else None
    choice = False if outside else projector
    if not isinstance(source, Path):
        source = replace(source, projector=choice)
    try:
        files = local_files(source, choice) if isinstance(source, Path) else hub.list_files(source)
        inside = next((name for name in files if name == choice or formats.is_projector(name)), None)
        projector_size = Path(outside).stat().st_size if outside else files.get(inside or "", 0)
        config = _read_config(source) if formats.CONFIG_FILE in files else None
    except OSError as error:
        raise StartupError(f"Reading {error.filename} failed: {error.strerror}.") from error
    with advising(config or {}, hardware.gpus):
        weights = Format.GGUF if config is None else formats.safetensors_format(config, files)
    if isinstance(projector, str) and config is not None:
        raise StartupError("Only a GGUF takes a `projector` file. Remove it, or use a GGUF of the model.")
    engine = engines.choose_engine(weights, config or {}, hardware)
    if projector and config is not None and not engines.takes_images(engine, config):
        raise StartupError(
            f"It takes no images on {engine.value}. Remove `projector`, or use a GGUF of the model."
        )
    return ModelPlan(source, files, weights, engine, config, outside or inside, projector_size, hardware.gpus)


def check_plan(plan: ModelPlan, devices: Iterable[Device]) -> None:
    """Raises StartupError if the engine refuses the model, or cannot run on those devices."""
    # The model comes first: nobody should mend a machine for an engine that then refuses it.
    if plan.config is not None and plan.engine is Engine.LLAMA_CPP:
        engines.check_config(plan.engine, plan.config)  # its converter gives its own advice
    elif plan.config is not None:
        with advising(plan.config, plan.gpus):
            engines.check_config(plan.engine, plan.config)
    for device in devices:
        engines.check_prerequisites(plan.engine, device)


def download(plan: ModelPlan) -> Path:
    """Gets what is not there yet, and gives the model's folder, or a GGUF's first part."""
    if isinstance(plan.source, Path):
        folder = plan.source if plan.source.is_dir() else plan.source.parent
    else:
        folder = hub.download(plan.source, plan.files)
    return folder / next(iter(plan.files)) if plan.format is Format.GGUF else folder


def fetch(plan: ModelPlan, state_dir: Path) -> Path:
    """Downloads and quantizes what is not there yet, and gives the path that the engine loads."""
    path = download(plan)
    return engines.quantize(path, state_dir) if plan.needs_quantizing else path


def local_files(path: Path, projector: str | bool | None = None) -> dict[str, int]:
    """The files that loading a local model needs, with their sizes in bytes."""
    folder = path if path.is_dir() else path.parent
    names = {entry.name for entry in folder.iterdir()}
    if path.is_dir():
        needed = formats.select_files(names, None)
    elif formats.is_gguf(path.name) or (path.is_file() and starts_as_gguf(path)):
        needed = formats.gguf_parts(path.name, names)
    else:
        raise StartupError("A model file must be a GGUF. For safetensors, name their folder.")
    needed = formats.with_projector(needed, names, projector, is_repository=False)
    return {name: (folder / name).stat().st_size for name in needed}


def _read_config(source: Source) -> dict[str, Any]:
    name = formats.CONFIG_FILE
    return read_json(source / name if isinstance(source, Path) else hub.download_small(source, name))
