"""The commands that start, watch and stop a server. Each imports its code only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from trunkline_cli.options import ConfigFile, Context, Host, Model, Port
from trunkline_cli.serve.flags import ServeFlags
from trunkline_cli.server_records import Choice
from trunkline_runtime.errors import StartupError

app = typer.Typer()
service = typer.Typer(help="Run the server as a systemd unit of your own.", no_args_is_help=True)

ItsPort = Annotated[
    int | None, typer.Option("--port", min=1, max=65535, metavar="NUMBER", help="The server on this port.")
]
ItsConfig = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="The server that was given this file.")
]
Hidden = Annotated[int | None, typer.Option(hidden=True)]


@app.command()
def serve(
    config: ConfigFile = None,
    model: Model = None,
    host: Host = None,
    port: Port = None,
    workers: Annotated[int, typer.Option(min=1, metavar="COUNT", help="Workers for each model.")] = 1,
    context: Context = None,
    detaches: Annotated[
        bool, typer.Option("--detach", "-d", help="Go on in the background once it is ready.")
    ] = False,
    log_fd: Hidden = None,
) -> None:
    """Start all services on this machine."""
    flags = ServeFlags(config and config.absolute(), model, host, port, workers, context)
    if detaches:
        from trunkline_cli.serve import detach

        detach.start(flags)
    else:
        from trunkline_cli.serve import stack

        stack.serve(flags, log_fd)


@app.command()
def status(port: ItsPort = None, config: ItsConfig = None) -> None:
    """Show the servers that run, with their health and models."""
    from trunkline_cli.serve import management

    management.show_status(Choice(port, config))


@app.command()
def logs(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on showing new lines.")] = False,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=0, max=10**9, metavar="COUNT", help="How many to show.")
    ] = 100,
    prompts: Annotated[
        bool,
        typer.Option("--prompts", help="Show your key's captured requests. With --follow, start a capture."),
    ] = False,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="With --prompts: write each as a file for `explain`."),
    ] = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="With --prompts: another edge.")
    ] = None,
    port: ItsPort = None,
    config: ItsConfig = None,
) -> None:
    """Show a background server's log, or what your agent sent."""
    from trunkline_cli.serve import management

    if prompts:
        management.show_capture(Choice(port, config), url, save, follows=follow)
    elif save or url:
        raise StartupError("--save and --url go with --prompts.")
    else:
        management.show_log(Choice(port, config), lines, follows=follow)


@app.command()
def reload(port: ItsPort = None, config: ItsConfig = None, pid: Hidden = None) -> None:
    """Apply an edited configuration. Running turns go on."""
    from trunkline_cli.serve import management

    management.reload(Choice(port, config, pid))


@app.command()
def stop(port: ItsPort = None, config: ItsConfig = None) -> None:
    """Stop the server, once its running turns have finished."""
    from trunkline_cli.serve import management

    management.stop(Choice(port, config))


@service.command()
def install(config: ConfigFile = None) -> None:
    """Start the server now, and at each login."""
    from trunkline_cli.serve import user_unit

    user_unit.install(config)


@service.command()
def uninstall() -> None:
    """Stop the server, and remove its unit."""
    from trunkline_cli.serve import user_unit

    user_unit.uninstall()
