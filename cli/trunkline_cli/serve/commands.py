"""The commands that start, watch and stop a server. Each imports its code only when it runs."""

from typing import Annotated

import typer

from trunkline_cli.options import ConfigFile, Context, Host, Model, Port

app = typer.Typer()


@app.command()
def serve(
    config: ConfigFile = None,
    model: Model = None,
    host: Host = None,
    port: Port = None,
    workers: Annotated[int, typer.Option(min=1, metavar="COUNT", help="Workers for each model.")] = 1,
    context: Context = None,
) -> None:
    """Start all services on this machine."""
    from trunkline_cli.serve import stack

    stack.serve(config, model, host, port, workers, context)
