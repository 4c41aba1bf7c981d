"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from trunkline_runtime.config import DEFAULT_HOST, DEFAULT_PORT, MIN_CONTEXT, Config, load_config

ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="By default ~/.config/trunkline/trunkline.toml."),
]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="SOURCE",
        help="org/repo, org/repo:Q4_K_M, org/repo@branch, a path, or a name that `trunkline models` lists. "
        "By default the configuration's, or else one that suits the hardware.",
    ),
]
Context = Annotated[
    int | None, typer.Option(min=MIN_CONTEXT, metavar="TOKENS", help="The most that one conversation holds.")
]
Host = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help=f"By default the configuration's, or {DEFAULT_HOST}. Off loopback, clients need the API key.",
    ),
]
Port = Annotated[
    int | None,
    typer.Option(
        min=1, max=65535, metavar="NUMBER", help=f"By default the configuration's, or {DEFAULT_PORT}."
    ),
]
Url = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="The edge. By default the configuration's host and port."),
]


def applied_config(command: typer.Context, config_file: Path | None) -> Config:
    """The configuration of the `serve` that runs this command, or else the file's."""
    return command.obj.config if command.obj else load_config(config_file)


def chosen_url(url: str | None, config_file: Path | None = None) -> str:
    """The value of --url, or else the address in the configuration."""
    return load_config(config_file).url if url is None else url
