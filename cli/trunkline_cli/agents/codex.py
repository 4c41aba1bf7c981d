"""`trunkline codex`: Codex against the edge, set up through `-c` overrides alone."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from trunkline_cli.agents.codex_config import limits_search, own_settings, profiles_model
from trunkline_cli.agents.codex_resume import is_resuming, resume_or_fork
from trunkline_cli.agents.launcher import (
    Catalog,
    Edge,
    ServedModel,
    bypassing_proxy,
    catalog_path,
    exec_agent,
    explain_missing_search,
    find_program,
    option_values,
    options_in,
)
from trunkline_runtime.credentials import API_KEY

Settings = Mapping[str, str | int]

_PROVIDER = "model_providers.trunkline"
_NO_PHONING_HOME: Settings = {"analytics.enabled": False, "check_for_update_on_startup": False}
_FAST: Settings = {
    # Over a WebSocket, Codex has its prompt's start prefilled while the user types, and sends only what is
    # new.
    f"{_PROVIDER}.supports_websockets": True,
    # Codex's own compaction drops the tools from the prompt, so the whole history would be prefilled again.
    f"{_PROVIDER}.capabilities.remote_compaction": "v2",
}
# By default a turn starts after a second, without the tools of any MCP server that is still starting. With 0,
# Codex waits for each server up to its `startup_timeout_sec`, and reports one that fails.
_ALL_MCP_TOOLS: Settings = {"mcp_optional_startup_grace_ms": 0}
# By default Codex lists only the names of skills, from which a model cannot tell when to use one.
_SKILLS: Settings = {"features.omit_skill_descriptions": False}
# These two ask OpenAI's and GitHub's servers, so they are on only for a user who has set up their table.
_ONLINE_FEATURES = ("apps", "plugins")
# Together these take about 5,000 tokens, and more in the interactive Codex.
_FOR_A_SHORT_CONTEXT: Settings = {
    "features.goals": False,
    "agents.enabled": False,
    "skills.bundled.enabled": False,
    "include_permissions_instructions": False,
    "tools.experimental_request_user_input.enabled": False,
    # The interactive Codex adds a server of this name, with tools for threads, unless one is configured.
    "mcp_servers.codex_tui.command": "true",
    "mcp_servers.codex_tui.enabled": False,
}
_SIDE_MODELS = (
    "review_model",
    "agents.default_subagent_model",
    "memories.extract_model",
    "memories.consolidation_model",
)
_FLAGS_THAT_NEED_NO_MODEL = {"-h", "--help", "-V", "--version"}


def print_config(url: str, tool_search: bool, args: Sequence[str] = ()) -> None:
    """Prints the overrides as a profile. In config.toml they would clash with its keys and tables."""
    settings = _settings(Edge.at(url), tool_search, options_in(args))
    print("# Save this as ~/.codex/trunkline.config.toml, and run `codex --profile trunkline`.")
    print("\n".join(_assignments(settings, " = ")))


def run(url: str, args: Sequence[str], tool_search: bool) -> NoReturn:
    program = find_program("codex", "Codex", "@openai/codex")
    edge = Edge.at(url)
    needs_model = args[:1] != ["help"] and _FLAGS_THAT_NEED_NO_MODEL.isdisjoint(options_in(args))
    settings = _settings(edge, tool_search, options_in(args)) if needs_model else _NO_PHONING_HOME
    # Codex joins the overrides before and after a subcommand, and the last one wins, as does --model.
    overrides = [word for assignment in _assignments(settings, "=") for word in ("-c", assignment)]
    environment = {**os.environ, **({API_KEY.variable: edge.key} if edge.key else {})}
    if is_resuming(args):
        args = resume_or_fork([program, *overrides], args, bypassing_proxy(environment, edge))
    exec_agent(program, [*overrides, *args], environment, edge)


def _overrides(options: Sequence[str], name: str) -> list[str]:
    overrides = (value.partition("=") for value in option_values(options, "--config", "-c"))
    return [value.strip().strip("\"'") for key, _, value in overrides if key.strip() == name]


def _named_model(options: Sequence[str]) -> str | None:
    names = [*_overrides(options, "model"), *option_values(options, "--model", "-m")]
    return names[-1] if names else None


def _search_settings(edge: Edge, is_served: bool, options: Sequence[str]) -> Settings:
    """Search is live if the user asks, or if the edge serves it and the user's files do not limit it.

    Otherwise it is off, not cached, which Codex makes live when it has full access.
    """
    is_asked = "--search" in options or _overrides(options, "web_search")[-1:] == ["live"]
    if is_asked and not is_served:
        explain_missing_search(edge)  # An upstream may still search by itself.
    is_live = is_asked or (is_served and not limits_search(options))
    return {"web_search": "live" if is_live else "disabled"}


def _settings(edge: Edge, tool_search: bool, options: Sequence[str]) -> Settings:
    """Returns Codex's overrides. They name the catalog, since a model outside it gets no `apply_patch`."""
    catalog = edge.catalog(model := _named_model(options) or profiles_model(options))
    main = catalog.named(model) or catalog.models[0]
    provider: dict[str, str | bool] = {
        "model": main.slug,
        "model_provider": "trunkline",
        f"{_PROVIDER}.name": "Trunkline",
        f"{_PROVIDER}.base_url": f"{edge.url}/v1",
        f"{_PROVIDER}.model_catalog_url": edge.url + catalog_path(model, tool_search),
        # A local model writes no summaries, so Codex would show nothing while it reasons.
        "show_raw_agent_reasoning": True,
    }
    if edge.key:
        provider[f"{_PROVIDER}.env_key"] = API_KEY.variable
        # The model's commands inherit Codex's environment.
        provider[f"shell_environment_policy.set.{API_KEY.variable}"] = ""
    search = _search_settings(edge, catalog.web_search, options)
    own = own_settings(options)
    fitted = {**_defaults(main, own), **_corrections(edge, catalog, main, own)}
    return {**provider, **_FAST, **search, **fitted, **_NO_PHONING_HOME}


def _defaults(model: ServedModel, own: Mapping[str, Any]) -> Settings:
    """The settings that hold unless the user's files have them."""
    tables = {key.partition(".")[0] for key in own}
    offline = {f"features.{name}": False for name in _ONLINE_FEATURES if name not in tables}
    defaults = {**_ALL_MCP_TOOLS, **_SKILLS, **offline, **({} if model.is_roomy else _FOR_A_SHORT_CONTEXT)}
    return {key: value for key, value in defaults.items() if key not in own}


def _corrections(edge: Edge, catalog: Catalog, main: ServedModel, own: Mapping[str, Any]) -> Settings:
    """Replaces what the user's files say for another provider: models, and limits past this context."""
    models = {
        key: main.slug for key in _SIDE_MODELS if key in own and not edge.served(catalog, str(own[key]))
    }
    context = main.context_window
    limits = {"model_context_window": context, "model_auto_compact_token_limit": context * 3 // 4}
    return {
        **models,
        **{
            key: most for key, most in limits.items() if isinstance(own.get(key), int) and own[key] >= context
        },
    }


def _assignments(settings: Settings, separator: str) -> list[str]:
    # JSON's strings, integers and booleans are TOML's too.
    return [f"{key}{separator}{json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
