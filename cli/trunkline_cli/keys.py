"""`trunkline keys`: named API keys. Running edges follow the file, so nothing is restarted."""

import contextlib
import math
import sys
from typing import Annotated

import typer

from trunkline_cli.options import ConfigFile
from trunkline_cli.printing import print_table
from trunkline_runtime.allowed_urls import is_plain_url
from trunkline_runtime.config import Config, load_config
from trunkline_runtime.credentials import API_KEY
from trunkline_runtime.errors import StartupError
from trunkline_runtime.key_file import Budget, Grant, KeyFile, Period

app = typer.Typer(help="Add, list and revoke API keys. A running edge follows at once.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="Whose key it is.")]
Per = Annotated[Period, typer.Option(help="The budget's calendar period, in UTC.")]


@app.command()
def add(
    name: Name,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="PATTERN", help="Only these models, such as 'qwen*'. Repeatable."),
    ] = None,
    servers: Annotated[
        list[str] | None,
        typer.Option("--mcp", metavar="PATTERN|URL", help="Only these MCP servers. Repeatable."),
    ] = None,
    no_servers: Annotated[bool, typer.Option("--no-mcp", help="No MCP server.")] = False,
    rate: Annotated[
        int | None, typer.Option(min=1, max=1_000_000, metavar="COUNT", help="The most requests a minute.")
    ] = None,
    budget: Annotated[
        str, typer.Option(metavar="DOLLARS", help="The most that it may spend, by the configured prices.")
    ] = "none",
    per: Per = "month",
    config: ConfigFile = None,
) -> None:
    """Make a key and print it, this once. From then on every caller needs a key, on loopback too."""
    if servers and no_servers:
        raise StartupError("Give either --mcp or --no-mcp.")
    loaded = load_config(config)
    grant = Grant(
        tuple(models) if models else None,
        tuple(servers or ()) if servers or no_servers else None,
        rate,
        _budget(budget, per),
    )
    _check(grant, loaded)
    file = KeyFile(loaded.state_path)
    is_first = file.content() is None
    if is_first:
        API_KEY.ensure(loaded.state_path)
    print(file.add(name, grant))
    _tell(f"This key is not shown again: {file.path} holds only its hash.")
    _tell(f"Its user sets {API_KEY.variable} to it.")
    if is_first:
        _tell(
            f"Every caller now needs a key, on loopback too. Yours is the edge's {API_KEY.variable}, "
            f"or else in {loaded.state_path / API_KEY.filename}."
        )


def _budget(dollars: str, per: Period) -> Budget | None:
    if dollars == "none":
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (amount := float(dollars)) < math.inf:
            return Budget(amount, per)
    raise StartupError(f"{dollars!r} is no budget. Give an amount in dollars, such as 20 or 0.5, or `none`.")


@app.command("budget")
def set_budget(
    name: Name,
    dollars: Annotated[str, typer.Argument(metavar="DOLLARS", help="An amount, or `none`.")],
    per: Per = "month",
    config: ConfigFile = None,
) -> None:
    """Change a key's budget. What it has spent in this period still counts."""
    KeyFile(load_config(config).state_path).set_budget(name, budget := _budget(dollars, per))
    print(f"{name} may spend {budget or 'any amount'}.")


def _check(grant: Grant, config: Config) -> None:
    """Rejects a key's limits if they are malformed, or could never match."""
    for entry in (*(grant.models or ()), *(grant.mcp_servers or ())):
        if not (entry and entry.isprintable()):
            raise StartupError(f"{entry!r} is no name or pattern.")
    for name, model in config.models.items():
        for alias in set(model.aliases).intersection(grant.models or ()):
            raise StartupError(f"{alias!r} is an alias. Name its model: --model {name}")
    for url in grant.mcp_servers or ():
        if "://" in url and not is_plain_url(url):
            raise StartupError("Write a URL as http(s)://HOST[:PORT][/PATH], with no wildcard or password.")


@app.command("list")
def list_keys(config: ConfigFile = None) -> None:
    """Show the keys' names and limits."""
    file = KeyFile(load_config(config).state_path)
    rows = [
        (
            key.name,
            key.created.date().isoformat(),
            _listed(key.grant.models),
            _listed(key.grant.mcp_servers),
            str(key.grant.requests_per_minute or "any"),
            str(key.grant.budget or "none"),
        )
        for key in file.read()
    ]
    if rows:
        print_table(("NAME", "ADDED", "MODELS", "MCP SERVERS", "REQUESTS A MINUTE", "BUDGET"), rows)
    else:
        print(f"{file.path} has no key. Make one with `trunkline keys add NAME`.")


def _listed(entries: tuple[str, ...] | None) -> str:
    return "all" if entries is None else ", ".join(entries) or "none"


@app.command()
def revoke(name: Name, config: ConfigFile = None) -> None:
    """End a key, with its running requests and open WebSockets."""
    KeyFile(load_config(config).state_path).revoke(name)
    print(f"Revoked {name}.")


def _tell(note: str) -> None:
    """Prints to standard error, so that scripts get only the key on standard output."""
    print(note, file=sys.stderr)
