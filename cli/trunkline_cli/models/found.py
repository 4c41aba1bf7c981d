"""Checks the models that the stores hold, as `serve` would, from their files alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trunkline_cli.models.launches import PreparedModel
from trunkline_cli.models.wanted import WantedModel
from trunkline_inference.models import engines, stores
from trunkline_inference.models.engines import Engine
from trunkline_inference.models.gguf_header import read_metadata
from trunkline_inference.models.hardware import Hardware
from trunkline_inference.models.shapes import read_shape
from trunkline_inference.models.stores import StoredModel
from trunkline_runtime.config import Config
from trunkline_runtime.errors import StartupError

# Only Ollama's own engine knows these architectures.
_OLLAMA_ARCHITECTURES = ("gptoss", "mllama")


@dataclass(frozen=True)
class Inspection:
    models: Sequence[StoredModel]
    workers: int
    config: Config
    # These two describe the machine as it is with no model loaded.
    hardware: Hardware
    reclaimable_bytes: int = 0
    # Clients will choose among them, and no request may install anything or reach outside the stores.
    is_for_clients: bool = False

    def run(self) -> Mapping[StoredModel, PreparedModel | str]:
        """Returns each model's launch, or why it cannot run."""
        outcomes: dict[StoredModel, PreparedModel | str] = {}
        for model in self.models:
            try:
                outcomes[model] = replace(self._prepared(model), store=model.store)
            except StartupError as error:
                outcomes[model] = str(error)
            except Exception as error:  # the stores hold anybody's files, and one must not hide the others
                outcomes[model] = f"Cannot run {model.name}. Its files are of an unknown kind: {error!r}"
        return outcomes

    def _prepared(self, model: StoredModel) -> PreparedModel:
        from trunkline_cli.models import preparation

        # A source that is a path is never downloaded, and has no recommended drafter.
        wanted, remarks = WantedModel(model.name, model.path, model.settings), list[str]()
        checked = preparation.check(wanted, self.hardware, self.workers, self.config, remarks.append)
        with preparation.naming_failures(model.name):
            read_shape(model.path)  # a model that the user names is tried without one
            if model.store == stores.OLLAMA:
                _check_ollama_weights(model)
            if self.is_for_clients:
                _check_within_stores(model, checked.plan.files)
                if preparation.needs_kernels(checked.plan) and not _has_kernels(
                    checked.plan.engine, self.hardware
                ):
                    raise StartupError(
                        f"Its engine is not set up. `trunkline serve --model {model.name}` does that."
                    )
        paths = preparation.Fetched(model.path, None)
        return preparation.assess(
            checked, paths, self.workers, self.config, remarks.append, self.reclaimable_bytes
        )


def _check_ollama_weights(model: StoredModel) -> None:
    metadata = read_metadata(model.path)
    architecture = metadata.get("general.architecture")
    # llama.cpp refuses a file that has a vision tower among the text model's tensors.
    if architecture in _OLLAMA_ARCHITECTURES or f"{architecture}.vision.block_count" in metadata:
        raise StartupError(
            "Its GGUF is laid out for Ollama's own engine. Pull one from the hub, or make Ollama an upstream."
        )


def _check_within_stores(model: StoredModel, names: Mapping[str, int]) -> None:
    folder = model.path if model.path.is_dir() else model.path.parent
    projector = model.settings.projector
    files = [folder / name for name in (*names, projector) if isinstance(name, str)]
    if not all(map(stores.is_within_stores, files)):
        raise StartupError("One of its files is a link to outside the stores. Name it in the configuration.")


def _has_kernels(engine: Engine, hardware: Hardware) -> bool:
    extension = engines.extension(engine)
    return extension.is_installed() or bool(extension.find(engines.capabilities(hardware.gpus)))
