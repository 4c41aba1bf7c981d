"""Finds a chat template from a file, a GGUF, a model's folder or a model's name, and downloads no weights."""

from pathlib import Path

from trunkline_cli.models.wanted import wanted_models
from trunkline_cli.printing import say
from trunkline_inference.models import formats, hub
from trunkline_inference.models.folder import find_chat_template, joined_templates
from trunkline_inference.models.gguf_header import read_metadata, starts_as_gguf
from trunkline_inference.models.plans import local_files
from trunkline_inference.models.settings import configured_template
from trunkline_inference.models.sources import HubSource
from trunkline_inference.prompt.template import ChatTemplate
from trunkline_runtime.config import Config
from trunkline_runtime.errors import StartupError
from trunkline_runtime.files import read_text

# The files of a folder that may hold its template, or variables that the template reads.
_TEMPLATE_FILES = ("chat_template", "tokenizer_config.json", "special_tokens_map.json")


def find_template(name: str, config: Config) -> ChatTemplate:
    """Returns the template with which that model would be served. A configured model's settings apply."""
    # A pipe, such as a shell's process substitution, can be read only once.
    if Path(name).is_fifo() or Path(name).is_char_device():
        return ChatTemplate(read_text(Path(name)))
    if not name:
        raise StartupError("Name a template's file, a GGUF or a model with --template.")
    [model] = wanted_models(config, name, None, say)
    source = configured_template(model.settings)
    if source is None:
        source = _read(model.source if isinstance(model.source, Path) else _download(model.source))
    if not source:
        raise StartupError(f"{name} has no chat template.")
    return ChatTemplate(source, "", "", model.settings.template_variables)


def _download(source: HubSource) -> Path:
    files = hub.list_files(source)
    if formats.is_gguf(first := next(iter(files))):
        if hub.missing_bytes(source, {first: files[first]}):
            raise StartupError(f"The template is inside the weights. Run `trunkline pull {source}` first.")
        return hub.download_small(source, first)
    for name in files:
        if any(part in name for part in _TEMPLATE_FILES):
            hub.download_small(source, name)
    return hub.download_small(source, formats.CONFIG_FILE).parent


def _read(path: Path) -> str | None:
    if path.is_dir():
        return find_chat_template(path) or _read_gguf_in(path)
    try:
        is_gguf = starts_as_gguf(path)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    if not (is_gguf or formats.is_gguf(path.name)):
        return read_text(path)
    metadata = read_metadata(path)
    return joined_templates(
        metadata.get("tokenizer.chat_template"), metadata.get("tokenizer.chat_template.tool_use")
    )


def _read_gguf_in(folder: Path) -> str | None:
    first = next(iter(local_files(folder)))
    return _read(folder / first) if formats.is_gguf(first) else None
