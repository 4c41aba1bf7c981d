"""`trunkline claude`: Claude Code against the edge, set up through its environment and arguments alone."""

import contextlib
import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from trunkline_cli.agents.launcher import (
    Catalog,
    Edge,
    ServedModel,
    exec_agent,
    explain_missing_search,
    find_program,
    option_values,
    options_in,
    private_file,
)
from trunkline_runtime.credentials import API_KEY
from trunkline_runtime.errors import StartupError

_TOKEN = "ANTHROPIC_AUTH_TOKEN"
# Without a token, Claude Code would send the user's login.
_NO_KEY = "none"
# These are Claude Code's own defaults.
_MAX_TOOL_OUTPUT_TOKENS = 25_000
_MAX_RESERVED_OUTPUT_TOKENS = 20_000
_COMPACTION_BUFFER_TOKENS = 13_000
_BUNDLED_SKILLS_CHARACTERS = 8_000

_MODEL_ALIASES = ("fable", "opus", "sonnet", "haiku")
_ALIAS_VARIABLES = {alias: f"ANTHROPIC_DEFAULT_{alias.upper()}_MODEL" for alias in _MODEL_ALIASES}
_MAIN, _SMALL, _SUBAGENT = "ANTHROPIC_MODEL", _ALIAS_VARIABLES["haiku"], "CLAUDE_CODE_SUBAGENT_MODEL"
_OLDER_SMALL = "ANTHROPIC_SMALL_FAST_MODEL"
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
# Each of these adds about 1,500 tokens to the prompt.
_FOR_A_SHORT_CONTEXT = {"CLAUDE_CODE_DISABLE_WORKFLOWS": "1", "CLAUDE_CODE_DISABLE_BUNDLED_SKILLS": "1"}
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


def print_config(url: str, args: Sequence[str], small_model: str | None = None) -> None:
    """Prints the variables for a shell. The key is named, not shown."""
    edge = Edge.at(url)
    connection, preferences, settings = _chosen(edge, options_in(args), small_model)
    for name, value in (connection | preferences).items():
        print(f"export {name}={shlex.quote(value)}")
    print(f'export {_TOKEN}="${{{API_KEY.variable}:-{_NO_KEY}}}"')
    print(f"# claude --settings {shlex.quote(json.dumps(settings))}")


def run(url: str, args: Sequence[str], small_model: str | None = None) -> NoReturn:
    program = find_program("claude", "Claude Code", "@anthropic-ai/claude-code")
    edge, options = Edge.at(url), options_in(args)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
    environment, settings = inherited | _NO_PHONING_HOME, _SETTINGS
    if _FLAGS_THAT_NEED_NO_MODEL.isdisjoint(options):
        connection, preferences, settings = _chosen(edge, options, small_model)
        environment = preferences | inherited | connection | {_TOKEN: edge.key or _NO_KEY}
    # Claude Code reads only the last `--settings`, so the user's own are merged with Trunkline's.
    if own := option_values(options, "--settings"):
        merged = private_file(_merged_settings(settings, own[-1]))
        args = [*options, "--settings", merged, *args[len(options) :]]
    exec_agent(program, ["--settings", json.dumps(settings), *args], environment, edge)


def _read_settings(given: str) -> Any:
    return json.loads(given if given.lstrip().startswith("{") else Path(given).read_bytes())


def _merged_settings(settings: dict[str, Any], given: str) -> str:
    """Adds Trunkline's settings to the user's, which are JSON or a file's name. The user's keys win."""
    try:
        own = _read_settings(given)
        permissions = own.get("permissions", {})
        denied = [*settings.get("permissions", {}).get("deny", []), *permissions.get("deny", [])]
        return json.dumps(settings | own | {"permissions": permissions | {"deny": denied}})
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise StartupError(f"`--settings` must be a JSON object or a file that holds one: {error}") from error


def _chosen(
    edge: Edge, options: Sequence[str], small_model: str | None
) -> tuple[dict[str, str], dict[str, str], dict[str, Any]]:
    """Returns the variables that must hold, those that the user's override, and the settings."""
    name = next(reversed(option_values(options, "--model")), None)
    catalog = edge.catalog(None if name in _MODEL_ALIASES else name)
    own = _own_models(edge, catalog, options)
    if small_model:
        own[_SMALL] = edge.required(catalog, small_model).slug
    main = edge.required(catalog, own.get(_ALIAS_VARIABLES[name]) if name in _ALIAS_VARIABLES else name)
    models = dict.fromkeys([_MAIN, *_ALIAS_VARIABLES.values(), _SUBAGENT], main.slug) | own
    wanted_tools = (option_values(options, flag) for flag in ("--tools", "--allowedTools", "--allowed-tools"))
    if not catalog.web_search and any("WebSearch" in tools for each in wanted_tools for tools in each):
        explain_missing_search(edge)
    connection = {
        "ANTHROPIC_BASE_URL": edge.url,
        # Otherwise the addresses, keys and models in its settings files would win over these.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        **models,
        **_NO_PHONING_HOME,
    }
    preferences = _limits(main) | _savings(main, has_small_model=models[_SMALL] != main.slug)
    return connection, preferences, _SETTINGS if catalog.web_search else _SETTINGS | _NO_SEARCH


def _own_models(edge: Edge, catalog: Catalog, options: Sequence[str]) -> dict[str, str]:
    """The models that the user has given to an alias or to sub-agents, as far as the edge serves them."""
    variables: dict[str, Any] = dict(os.environ)
    home = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
    for given in (str(home / "settings.json"), *option_values(options, "--settings")[-1:]):
        with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
            variables |= _read_settings(given).get("env", {})
    variables.setdefault(_SMALL, variables.get(_OLDER_SMALL))
    named = {
        key: str(variables[key]) for key in (*_ALIAS_VARIABLES.values(), _SUBAGENT) if variables.get(key)
    }
    return {
        key: name
        for key, name in named.items()
        if (key == _SUBAGENT and name in (*_MODEL_ALIASES, "inherit")) or edge.served(catalog, name)
    }


def _savings(model: ServedModel, has_small_model: bool) -> dict[str, str]:
    """Leaves out what the context cannot hold, and the side requests that would hold up the main model."""
    return {
        "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
        **({} if has_small_model else {"CLAUDE_CODE_DISABLE_TERMINAL_TITLE": "1"}),
        **({} if model.is_roomy else _FOR_A_SHORT_CONTEXT),
    }


def _limits(model: ServedModel) -> dict[str, str]:
    """Returns token limits that suit the model's context."""
    context = model.context_window
    output = model.max_output_tokens
    # Claude Code's reserve is meant for 200,000 tokens. In a small context it would compact on every turn.
    reserve = min(output, _MAX_RESERVED_OUTPUT_TOKENS) + _COMPACTION_BUFFER_TOKENS
    tool_output = min(_MAX_TOOL_OUTPUT_TOKENS, context // 8)
    return {
        # By default the bundled skills fill the list, and the user's own lose their descriptions.
        "SLASH_COMMAND_TOOL_CHAR_BUDGET": str(_BUNDLED_SKILLS_CHARACTERS + context // 25),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(max(context, context * 2 // 3 + reserve)),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(output),
        "CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS": str(tool_output),
        "MAX_MCP_OUTPUT_TOKENS": str(tool_output),
    }
