"""`trunkline claude`: Claude Code against the edge, set up through its environment and arguments alone."""

import json
import os
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from trunkline_cli.agents.launcher import (
    Edge,
    ServedModel,
    exec_agent,
    explain_missing_search,
    find_program,
    option_values,
    options_in,
)
from trunkline_runtime.credentials import API_KEY
from trunkline_runtime.errors import StartupError

_TOKEN = "ANTHROPIC_AUTH_TOKEN"
# Without a token, Claude Code would send the user's login.
_NO_KEY = "none"
# These are Claude Code's own defaults.
_MAX_OUTPUT_TOKENS = 32_000
_MAX_TOOL_OUTPUT_TOKENS = 25_000
_MAX_RESERVED_OUTPUT_TOKENS = 20_000
_COMPACTION_BUFFER_TOKENS = 13_000

_MODEL_ALIASES = ("fable", "opus", "sonnet", "haiku")
_NO_PHONING_HOME = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
}
# The user's own credentials, headers, models and providers, which are not meant for the edge.
_WITHHELD = (
    "ANTHROPIC_",
    "CLAUDE_CODE_OAUTH_",
    "CLAUDE_CODE_API_",
    *(
        f"CLAUDE_CODE_USE_{provider}"
        for provider in ("ANTHROPIC_", "BEDROCK", "FOUNDRY", "GATEWAY", "MANTLE", "VERTEX")
    ),
    API_KEY.variable,
)
# A local model must prefill every instruction on its first turn, and each side request costs it time.
_LEAN = {
    "CLAUDE_CODE_DISABLE_WORKFLOWS": "1",
    "CLAUDE_CODE_DISABLE_BUNDLED_SKILLS": "1",
    "CLAUDE_CODE_DISABLE_TERMINAL_TITLE": "1",
    "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
}
# These settings have no environment variable.
_SETTINGS: dict[str, Any] = {
    # In auto mode, which is the default, the served model would approve its own commands.
    "disableAutoMode": "disable",
    # The preflight tells Anthropic of each host that is fetched.
    "skipWebFetchPreflight": True,
}
# An edge with no search refuses WebSearch's requests, so the model should not see the tool.
_NO_SEARCH = {"permissions": {"deny": ["WebSearch"]}}
_FLAGS_THAT_NEED_NO_MODEL = {"-h", "--help", "-v", "--version"}


def print_config(url: str, args: Sequence[str]) -> None:
    """Prints the variables for a shell. The key is named, not shown."""
    edge = Edge.at(url)
    model, settings = _chosen(edge, options_in(args))
    for name, value in (_connection(edge, model) | _preferences(model)).items():
        print(f"export {name}={shlex.quote(value)}")
    print(f'export {_TOKEN}="${{{API_KEY.variable}:-{_NO_KEY}}}"')
    print(f"# claude --settings {shlex.quote(json.dumps(settings))}")


def run(url: str, args: Sequence[str]) -> NoReturn:
    program = find_program("claude", "Claude Code", "@anthropic-ai/claude-code")
    edge, options = Edge.at(url), options_in(args)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
    environment, settings = inherited | _NO_PHONING_HOME, _SETTINGS
    if _FLAGS_THAT_NEED_NO_MODEL.isdisjoint(options):
        model, settings = _chosen(edge, options)
        environment = _preferences(model) | inherited | _connection(edge, model)
        environment[_TOKEN] = edge.key or _NO_KEY
    # Claude Code reads only the last `--settings`, so the user's own are merged with Trunkline's.
    if own := option_values(options, "--settings"):
        merged = _private_file(_merged_settings(settings, own[-1]))
        args = [*options, "--settings", merged, *args[len(options) :]]
    exec_agent(program, ["--settings", json.dumps(settings), *args], environment, edge)


def _merged_settings(settings: dict[str, Any], given: str) -> str:
    """Adds Trunkline's settings to the user's, which are JSON or a file's name. The user's keys win."""
    try:
        own = json.loads(given if given.lstrip().startswith("{") else Path(given).read_bytes())
        permissions = own.get("permissions", {})
        denied = [*settings.get("permissions", {}).get("deny", []), *permissions.get("deny", [])]
        return json.dumps(settings | own | {"permissions": permissions | {"deny": denied}})
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise StartupError(f"`--settings` must be a JSON object or a file that holds one: {error}") from error


def _private_file(text: str) -> str:
    """Returns a path for the agent alone. Settings may hold secrets, and anyone can read its arguments."""
    with tempfile.TemporaryFile() as file:
        file.write(text.encode())
        file.seek(0)
        descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)
    return f"/dev/fd/{descriptor}"


def _chosen(edge: Edge, options: Sequence[str]) -> tuple[ServedModel, dict[str, Any]]:
    """Returns the model, and the settings that suit the edge."""
    names = option_values(options, "--model")
    catalog = edge.catalog(names[-1] if names and names[-1] not in _MODEL_ALIASES else None)
    models = catalog.models
    by_name = dict.fromkeys(_MODEL_ALIASES, models[0]) | {model.slug: model for model in models}
    if names and names[-1] not in by_name:
        served = ", ".join(model.slug for model in models)
        raise StartupError(f"The edge has no model {names[-1]!r}. It has: {served}.")
    wanted_tools = (option_values(options, flag) for flag in ("--tools", "--allowedTools", "--allowed-tools"))
    if not catalog.web_search and any("WebSearch" in tools for each in wanted_tools for tools in each):
        explain_missing_search(edge)
    model = by_name[names[-1]] if names else models[0]
    return model, _SETTINGS if catalog.web_search else _SETTINGS | _NO_SEARCH


def _connection(edge: Edge, model: ServedModel) -> dict[str, str]:
    alias_variables = [f"ANTHROPIC_DEFAULT_{slot.upper()}_MODEL" for slot in _MODEL_ALIASES]
    return {
        "ANTHROPIC_BASE_URL": edge.url,
        # Otherwise the addresses, keys and models in its settings files would win over these.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        **dict.fromkeys(["ANTHROPIC_MODEL", *alias_variables, "CLAUDE_CODE_SUBAGENT_MODEL"], model.slug),
        **_NO_PHONING_HOME,
    }


def _preferences(model: ServedModel) -> dict[str, str]:
    """Returns token limits that suit the model's context. The user's own variables override them."""
    context = model.context_window
    output = min(_MAX_OUTPUT_TOKENS, context // 4)
    # Claude Code's reserve is meant for 200,000 tokens. In a small context it would compact on every turn.
    reserve = min(output, _MAX_RESERVED_OUTPUT_TOKENS) + _COMPACTION_BUFFER_TOKENS
    tool_output = min(_MAX_TOOL_OUTPUT_TOKENS, context // 8)
    return {
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(max(context, context * 2 // 3 + reserve)),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(output),
        "CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS": str(tool_output),
        "MAX_MCP_OUTPUT_TOKENS": str(tool_output),
        **_LEAN,
    }
