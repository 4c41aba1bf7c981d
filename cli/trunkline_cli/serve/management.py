"""`trunkline status`, `logs`, `reload` and `stop`."""

import contextlib
import sys
import time
from pathlib import Path

import psutil

from trunkline_cli import server_records
from trunkline_cli.printing import say
from trunkline_cli.serve import control, log_file, user_unit
from trunkline_cli.server_records import Choice, ServerRecord
from trunkline_runtime.config import load_config
from trunkline_runtime.errors import StartupError

# As `systemctl status` has it.
NOT_RUNNING_STATUS = 3
_NOT_RUNNING = "No server runs."
_STATUS_SECONDS = 15
_POLL_SECONDS = 0.05


def show_status(choice: Choice) -> None:
    servers = server_records.running(choice)
    for server in servers:
        since = time.strftime("%Y-%m-%d %H:%M", time.localtime(server.started))
        say(f"Trunkline runs at {server.url}, as process {server.pid}, since {since}")
        say(f"  Log:            {_log_place(server)}")
        try:
            say("\n".join(control.ask(server, "status", _STATUS_SECONDS)))
        except StartupError as error:
            say(f"  Health:         {error}")
    if not servers:
        start = f"systemctl --user start {user_unit.NAME}" if user_unit.is_installed() else None
        say(f"{_NOT_RUNNING} Start one with `{start or 'trunkline serve --detach'}`.")
        sys.exit(NOT_RUNNING_STATUS)


def _log_place(server: ServerRecord) -> str:
    if server.is_detached:
        return str(server_records.log_path(server.port))
    return f"the journal of {server.unit}" if server.unit else "the output of `serve`"


def show_log(choice: Choice, num_lines: int, *, follows: bool) -> None:
    """Shows the log of the server that runs, or else of the one that was started last."""
    server = server_records.only(server_records.running(choice))
    # A unit that fails on its configuration leaves no record.
    if server.unit if server else user_unit.is_installed() and choice == Choice():
        user_unit.show_journal(num_lines, follows=follows)
    server = server or next(
        (each for each in reversed(server_records.known(choice)) if each.is_detached), None
    )
    if server is None:
        raise StartupError("There is no log. `trunkline serve --detach` keeps one.")
    if not server.is_detached:
        raise StartupError(
            f"Process {server.pid} was started without --detach, so its log is its own output."
        )
    path = server_records.log_path(server.port)
    try:
        for text in log_file.read(path, num_lines, follows=follows):
            sys.stdout.buffer.write(text)
            sys.stdout.buffer.flush()
    except FileNotFoundError as error:
        raise StartupError(f"Nothing has been logged to {path}.") from error


def show_capture(choice: Choice, url: str | None, folder: Path | None, *, follows: bool) -> None:
    """Asks the edge at the URL, or else the server that runs here, or else the configured address."""
    from trunkline_cli.prompts import show_prompts  # it imports the edge, which the other commands do without

    server = None if url else server_records.only(server_records.running(choice))
    config = load_config(Path(server.config_file) if server and server.config_file else choice.config_file)
    url = url or (server.url if server else config.listening_at(None, choice.port).url)
    show_prompts(url, config, folder, follows=follows)


def reload(choice: Choice) -> None:
    if not (server := server_records.only(server_records.running(choice))):
        raise StartupError(f"{_NOT_RUNNING} Start one with `trunkline serve --detach`.")
    for line in control.ask(server, "reload", None):
        say(line)


def stop(choice: Choice) -> None:
    if not (server := server_records.only(server_records.running(choice))):
        say(_NOT_RUNNING)
        return
    say(f"Stopping the server at {server.url}, once its running turns have finished.")
    deadline = time.monotonic() + server.stop_seconds
    try:
        with contextlib.suppress(psutil.NoSuchProcess):
            # psutil refuses to signal a later process that has the same id.
            process = psutil.Process(server.pid)
            process.terminate()
            process.resume()  # a suspended process would not handle SIGTERM
            while server in server_records.running(choice):
                if time.monotonic() > deadline:
                    say(f"It has not stopped in {server.stop_seconds:g} s, so it is killed.")
                    process.kill()
                    break
                time.sleep(_POLL_SECONDS)
    except psutil.AccessDenied as error:
        raise StartupError(f"Process {server.pid} belongs to another user.") from error
    say("Stopped.")
