"""`trunkline rm`: deletes what Trunkline has downloaded or converted, and nothing else."""

from collections.abc import Sequence
from pathlib import Path

from trunkline_cli.models.wanted import WantedModel, wanted_models
from trunkline_cli.printing import say
from trunkline_inference.models import engines, formats, hub, hub_cache, own_downloads
from trunkline_inference.models.sizes import format_size
from trunkline_inference.models.sources import HubSource
from trunkline_runtime.config import Config
from trunkline_runtime.errors import StartupError


def remove(config: Config, names: Sequence[str]) -> None:
    if not all(names):  # an empty name would mean every configured model
        raise StartupError("Name a model. `trunkline models` lists them.")
    for model in [model for name in names for model in wanted_models(config, name, None, say)]:
        try:
            _remove(config, model)
        except OSError as error:
            raise StartupError(f"Cannot delete {error.filename}: {error.strerror}.") from error


def _remove(config: Config, model: WantedModel) -> None:
    source = model.source
    path = source if isinstance(source, Path) else hub_cache.snapshot_folder(source)
    files = [] if isinstance(source, Path) else _files_of(source)
    own = [] if isinstance(source, Path) else own_downloads.own_files(source, files)
    # Somebody else's weights would be useless without the small files that Trunkline has added to them.
    if any(formats.main_weights([name]) or formats.is_gguf(name) for name in set(files) - set(own)):
        own = [name for name in own if formats.is_gguf(name)]
    if converted := engines.forget_quantized(path, config.state_path):
        say(f"Removed the quantized copy of {model.name}, which frees {format_size(converted)}.")
    if own and isinstance(source, HubSource):
        say(f"Removed {model.name}, which frees {format_size(own_downloads.delete(source, own))}.")
        if model.name in config.models:
            say(f"[models.{model.name}] is still configured, so `serve` would download it again.")
        if others := sorted(set(files) - set(own)):
            say(f"Trunkline did not download these, so they stay: {', '.join(others)}.")
    elif not converted:
        if isinstance(source, HubSource) and not files:
            raise StartupError(f"{model.name} is not downloaded. `trunkline models` lists what is.")
        raise StartupError(f"Trunkline did not download {model.name}, so it stays in {path}.")


def _files_of(source: HubSource) -> list[str]:
    """The files of the model that no other one needs. They may be what an interrupted download has left."""
    folder = hub_cache.snapshot_folder(source)
    files = hub.downloaded_files(source) or {}
    neighbours = [each for other, each in hub.cached_models() if hub_cache.snapshot_folder(other) == folder]
    # Two names may lead to the same files, and quantizations share their projector.
    needed = {name for each in neighbours if next(iter(each)) not in files for name in each}
    names = files or [
        name
        for name in formats.file_sizes(folder)
        if not source.quantization or source.quantization.lower() in name.lower()
    ]
    return [name for name in names if name not in needed]
