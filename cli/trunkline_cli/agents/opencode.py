"""`trunkline opencode`: opencode against the edge, through a configuration that it lays over the user's."""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from trunkline_cli.agents.launcher import (
    Edge,
    ServedModel,
    exec_agent,
    find_program,
    option_values,
    options_in,
    private_file,
)
from trunkline_runtime.credentials import API_KEY
from trunkline_runtime.errors import StartupError

_PROVIDER = "trunkline"
_PREFIX = f"{_PROVIDER}/"
_OVERLAY = "OPENCODE_CONFIG_CONTENT"
_NO_PHONING_HOME = {"OPENCODE_DISABLE_AUTOUPDATE": "1", "OPENCODE_DISABLE_MODELS_FETCH": "1"}
_FLAGS_THAT_NEED_NO_MODEL = {"-h", "--help", "-v", "--version"}


def print_config(url: str, args: Sequence[str], small_model: str | None) -> None:
    """Prints the configuration as a file of its own. The key is named, not shown."""
    settings = _settings(Edge.at(url), options_in(args), small_model, f"{{env:{API_KEY.variable}}}")
    print(json.dumps(settings, indent=2, ensure_ascii=False))


def run(url: str, args: Sequence[str], small_model: str | None) -> NoReturn:
    program = find_program("opencode", "opencode", "opencode-ai")
    edge, options = Edge.at(url), options_in(args)
    environment = _NO_PHONING_HOME | {name: v for name, v in os.environ.items() if name != API_KEY.variable}
    if _FLAGS_THAT_NEED_NO_MODEL.isdisjoint(options):
        # The model's commands inherit opencode's environment, so the key is in a file.
        key = f"{{file:{private_file(edge.key)}}}" if edge.key else "none"
        settings = _settings(edge, options, small_model, key)
        settings |= _moved_models(_users_config(program, options, environment), settings)
        environment[_OVERLAY] = json.dumps(_merged(_users_overlay(), settings))
        args = [*_naming(settings["model"], options), *args[len(options) :]]
    exec_agent(program, args, environment, edge)


def _settings(edge: Edge, options: Sequence[str], small_model: str | None, key: str) -> dict[str, Any]:
    names = [name.removeprefix(_PREFIX) for name in option_values(options, "--model", "-m")]
    catalog = edge.catalog(named := names[-1] if names else None)
    main = edge.required(catalog, named)
    small = edge.required(catalog, small_model) if small_model else main
    # opencode would replace `{file:...}` in a name by that file's text.
    models = {each.slug: _described(each) for each in (*catalog.models, small) if "{" not in each.slug}
    if absent := {main.slug, small.slug} - models.keys():
        raise StartupError(f"opencode cannot name the model {absent.pop()!r}. Choose another with --model.")
    provider = {
        "name": "Trunkline",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{edge.url}/v1", "apiKey": key},
        "models": models,
    }
    return {
        "model": _PREFIX + main.slug,
        "small_model": _PREFIX + small.slug,
        # Otherwise a title, a sub-agent or an older conversation could go to another provider unasked.
        "enabled_providers": [_PROVIDER],
        "provider": {_PROVIDER: provider},
    }


def _described(model: ServedModel) -> dict[str, Any]:
    return {
        "limit": {"context": model.context_window, "output": model.max_output_tokens},
        "modalities": {"input": model.input_modalities, "output": ["text"]},
        "attachment": "image" in model.input_modalities,
    }


def _naming(model: str, options: Sequence[str]) -> list[str]:
    """The options with the model's name as opencode wants it, after its provider's."""
    return [
        model if before in ("--model", "-m") else f"--model={model}" if word.startswith("--model=") else word
        for before, word in zip(["", *options], options, strict=False)
    ]


def _users_config(program: str, options: Sequence[str], environment: Mapping[str, str]) -> dict[str, Any]:
    """Asks opencode, which gathers it from many files. It names any fault in them when it starts."""
    folders = [*option_values(options, "--dir"), *options[:1]]
    folder = next((each for each in folders if each != "run" and os.path.isdir(each)), ".")  # noqa: PTH112
    command = [program, "debug", "config", *(["--pure"] if "--pure" in options else [])]
    # It may exit before a pipe has taken all that it prints.
    with tempfile.TemporaryFile() as output:
        subprocess.run(
            command,
            cwd=folder,
            env={**environment, "PWD": str(Path(folder).resolve())},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,
        )
        output.seek(0)
        try:
            return dict(json.load(output))
        except (ValueError, TypeError):
            return {}


def _moved_models(own: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the main model to each of the user's agents and commands that names one which is not served."""
    served = {None, *(_PREFIX + name for name in settings["provider"][_PROVIDER]["models"])}
    moved: dict[str, Any] = {"agent": {}, "command": {}}
    for kind, entries in moved.items():
        for name, entry in own.get(kind, {}).items():
            if entry.get("model") not in served:
                # opencode checks each layer alone, and a command needs its template.
                template = {"template": entry["template"]} if "template" in entry else {}
                entries[name] = {"model": settings["model"], **template}
    return moved


def _users_overlay() -> Any:
    try:
        return json.loads(os.environ.get(_OVERLAY) or "{}")
    except ValueError as error:
        raise StartupError(f"{_OVERLAY} must be plain JSON: {error}") from error


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}
