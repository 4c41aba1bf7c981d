"""The command line. Each command imports its code only when it runs, so that all of them start fast."""

import io
import logging
import sys
from pathlib import Path
from typing import Annotated, Literal, cast

import typer

from trunkline_cli import keys
from trunkline_cli.options import ConfigFile, Context, Host, Model, Port, Url, applied_config, chosen_url
from trunkline_cli.serve import commands as serve_commands
from trunkline_cli.serve.offer import with_server
from trunkline_runtime.config import load_config
from trunkline_runtime.errors import TrunklineError

app = typer.Typer(
    help="Runs coding agents on your own GPUs, and delivers every tool call.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

FromServe = Annotated[str | None, typer.Option(hidden=True)]
Listen = Annotated[str, typer.Option(metavar="ADDRESS", help="HOST:PORT or unix:PATH.")]
MetricsPort = Annotated[
    int | None,
    typer.Option(min=1, max=65535, metavar="NUMBER", help="Serve Prometheus metrics on this port."),
]
MetricsHost = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="For --metrics-port. By default the host of --listen.")
]


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"trunkline {version('trunkline')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


# `add_typer` would list them after all others in the help.
app.registered_commands += serve_commands.app.registered_commands
app.add_typer(serve_commands.service, name="service")

PrintConfig = Annotated[bool, typer.Option("--print-config", help="Show the settings, and run nothing.")]
SmallModel = Annotated[
    str | None, typer.Option(metavar="NAME", help="A second model, for titles and other small jobs.")
]
_PASSES_ARGUMENTS_ON = {"ignore_unknown_options": True, "allow_interspersed_args": False}


@app.command(context_settings=_PASSES_ARGUMENTS_ON)
def codex(
    args: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Passed to Codex.")] = None,
    url: Url = None,
    tool_search: Annotated[
        bool, typer.Option("--tool-search", help="Keep MCP tools out of the prompt until the model looks.")
    ] = False,
    print_config: PrintConfig = False,
) -> None:
    """Run Codex against the edge. Its own configuration stays untouched."""
    from trunkline_cli.agents import codex

    if print_config:
        codex.print_config(chosen_url(url), tool_search, args or [])
    else:
        with_server(url, lambda at: codex.run(at, args or [], tool_search))


@app.command(context_settings=_PASSES_ARGUMENTS_ON)
def claude(
    args: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Passed to Claude Code.")] = None,
    url: Url = None,
    small_model: SmallModel = None,
    print_config: PrintConfig = False,
) -> None:
    """Run Claude Code against the edge. Its own configuration stays untouched."""
    from trunkline_cli.agents import claude

    if print_config:
        claude.print_config(chosen_url(url), args or [], small_model)
    else:
        with_server(url, lambda at: claude.run(at, args or [], small_model))


@app.command(context_settings=_PASSES_ARGUMENTS_ON)
def opencode(
    args: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Passed to opencode.")] = None,
    url: Url = None,
    small_model: SmallModel = None,
    print_config: PrintConfig = False,
) -> None:
    """Run opencode against the edge. Its own configuration stays untouched."""
    from trunkline_cli.agents import opencode

    if print_config:
        opencode.print_config(chosen_url(url), args or [], small_model)
    else:
        with_server(url, lambda at: opencode.run(at, args or [], small_model))


@app.command()
def explain(
    request: Annotated[
        Path, typer.Argument(metavar="REQUEST.json", help="A Responses request, or a saved capture.")
    ],
    template: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="A chat template's file, a GGUF, or a model's name. By default a capture's model.",
        ),
    ] = None,
    reply: Annotated[Path | None, typer.Option(metavar="FILE", help="A model's raw reply.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    config: ConfigFile = None,
) -> None:
    """Show the prompt for a request, and what a reply becomes. Needs no model or server."""
    from trunkline_cli.explain import explain

    explain(request, template, reply, as_json, load_config(config))


@app.command()
def usage(
    days: Annotated[int, typer.Option(min=1, max=3660, metavar="COUNT", help="Today included.")] = 30,
    by: Annotated[
        Literal["day", "key", "model"] | None, typer.Option(help="Sum the table by only this.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every row, as one JSON object.")] = False,
    url: Url = None,
    config: ConfigFile = None,
) -> None:
    """Show requests, tokens and cost, by day, key and model."""
    from trunkline_cli.usage import show_usage

    show_usage(chosen_url(url, config), load_config(config), days, by, as_json=as_json)


@app.command()
def pull(
    command: typer.Context,
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE", help="Or a hub URL, or a configured name. By default what serve runs."
        ),
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Download models without running them."""
    from trunkline_cli.models import model_commands

    model_commands.pull(applied_config(command, config), sources or [])


@app.command()
def rm(
    names: Annotated[list[str], typer.Argument(metavar="MODEL", help="A source, or a configured name.")],
    config: ConfigFile = None,
) -> None:
    """Delete models that Trunkline has downloaded. Those of other programs stay."""
    from trunkline_cli.models.removal import remove

    remove(load_config(config), names)


@app.command()
def models(url: Url = None, config: ConfigFile = None) -> None:
    """Show what can run, and what is loaded. That includes the models of Ollama and LM Studio."""
    from trunkline_cli.models import model_commands

    model_commands.show_models(load_config(config), chosen_url(url, config))


@app.command()
def unload(
    name: Annotated[str | None, typer.Argument(metavar="MODEL", help="By default all.")] = None,
    url: Url = None,
    config: ConfigFile = None,
) -> None:
    """Free a model's memory, once its running turns have finished."""
    from trunkline_cli.models import model_commands

    model_commands.unload(load_config(config), chosen_url(url, config), name)


@app.command()
def doctor(config: ConfigFile = None, model: Model = None) -> None:
    """Check the set-up. That is the GPU, engines, configuration, models, MCP servers and upstreams."""
    from trunkline_cli.doctor import examine

    logging.disable(logging.WARNING)  # the report says it all
    examine(config, model)


app.add_typer(keys.app, name="keys")
login = typer.Typer(help="Sign in to GitHub Copilot or an MCP server.", no_args_is_help=True)
app.add_typer(login, name="login")
Upstream = Annotated[
    str | None, typer.Argument(metavar="UPSTREAM", help="Which one, if the configuration has several.")
]


@login.command("copilot")
def login_copilot(
    upstream: Upstream = None,
    with_token: Annotated[bool, typer.Option("--with-token", help="Read the token from stdin.")] = False,
    config: ConfigFile = None,
) -> None:
    """Sign in to Copilot with the token of the GitHub CLI."""
    from trunkline_cli import copilot

    copilot.login(load_config(config), upstream, with_token)


@login.command("mcp")
def login_mcp(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A server from the configuration.")],
    config: ConfigFile = None,
) -> None:
    """Sign in to an MCP server that uses OAuth."""
    from trunkline_cli import mcp_login

    mcp_login.login(load_config(config), name)


@app.command()
def quota(upstream: Upstream = None, config: ConfigFile = None) -> None:
    """Show what is left of the Copilot plan."""
    from trunkline_cli import copilot

    copilot.show_quota(load_config(config), upstream)


@app.command()
def inference(
    command: typer.Context,
    listen: Listen,
    model: Model = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="What clients call the model.")
    ] = None,
    context: Context = None,
    config: ConfigFile = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = None,
    launch: FromServe = None,
) -> None:
    """Run one worker alone."""
    from trunkline_cli.serve import services

    if launch:
        services.run_launch(applied_config(command, config), launch, listen)
    else:
        services.run_inference(load_config(config), model, name, context, listen, metrics_host, metrics_port)


@app.command()
def toolbroker(
    command: typer.Context,
    listen: Listen,
    config: ConfigFile = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = None,
) -> None:
    """Run the toolbroker alone."""
    from trunkline_cli.serve import services

    services.run_toolbroker(applied_config(command, config), listen, metrics_host, metrics_port, command.obj)


@app.command()
def edge(
    command: typer.Context,
    toolbroker: Annotated[str, typer.Option(metavar="ADDRESS", help="Where the toolbroker listens.")],
    worker: Annotated[
        list[str] | None, typer.Option(metavar="ADDRESS", help="Where a worker listens. Repeatable.")
    ] = None,
    host: Host = None,
    port: Port = None,
    config: ConfigFile = None,
    switchboard: FromServe = None,
) -> None:
    """Run the HTTP edge alone."""
    from trunkline_cli.serve import services

    services.run_edge(
        applied_config(command, config).listening_at(host, port),
        toolbroker,
        worker or [],
        switchboard,
        command.obj,
    )


def main(args: list[str] | None = None) -> None:
    cast(io.TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        app(args, prog_name="trunkline")
    except TrunklineError as error:
        print(f"trunkline: {error}", file=sys.stderr)
        sys.exit(1)
