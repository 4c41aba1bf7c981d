"""Reads what a model's maker put beside the weights: the chat template and the sampling defaults."""

import json
from pathlib import Path
from typing import Any

from trunkline_inference.backend import SamplingSettings
from trunkline_runtime.errors import StartupError


def read_json(path: Path) -> dict[str, Any]:
    """The object in that file, which is empty where there is no file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"Cannot read {path}: it holds no JSON object.")
    return content


def find_chat_template(folder: Path) -> str | None:
    """Of named templates, `tool_use` serves requests with tools and `default` the rest."""
    templates = _template_files(folder) or _templates_in_json(folder)
    default, tool_use = templates.get("default"), templates.get("tool_use")
    if not (default and tool_use):
        return default or tool_use
    # Jinja drops a template's last newline, and `+` keeps it from trimming any more around our tags.
    tool_use, default = tool_use.removesuffix("\n"), default.removesuffix("\n")
    return "{% if tools +%}" + tool_use + "{%+ else +%}" + default + "{%+ endif %}"


def read_chat_template(folder: Path) -> str:
    if template := find_chat_template(folder):
        return template
    raise StartupError(f"The model in {folder} has no chat template. Choose an instruction-tuned model.")


def read_sampling(folder: Path) -> SamplingSettings:
    config = read_json(folder / "generation_config.json")
    given = {key: value for key, value in config.items() if value is not None}
    top_k = int(given.get("top_k", 0))
    return SamplingSettings(
        temperature=float(given.get("temperature", 1.0)) if given.get("do_sample", True) else 0.0,
        top_k=top_k if top_k > 0 else None,
        top_p=float(given.get("top_p", 1.0)),
        min_p=float(given.get("min_p", 0.0)),
    )


def _template_files(folder: Path) -> dict[str, str]:
    paths = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    return {name: path.read_text(encoding="utf-8") for name, path in paths.items() if path.exists()}


def _templates_in_json(folder: Path) -> dict[str, str]:
    for name in ("tokenizer_config.json", "chat_template.json"):
        match read_json(folder / name).get("chat_template"):
            case str(template):
                return {"default": template}
            case list(entries):
                return {entry["name"]: entry["template"] for entry in entries}
            case dict(templates):
                return templates
    return {}
