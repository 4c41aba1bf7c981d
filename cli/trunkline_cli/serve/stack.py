"""`trunkline serve`: the three services on one machine, over Unix sockets in a private folder."""

import asyncio
import contextlib
import errno
import logging
import os
import re
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Coroutine, Iterator
from pathlib import Path
from secrets import token_hex
from typing import Any

from trunkline_cli import server_records
from trunkline_cli.printing import Say, say
from trunkline_cli.serve import control_server, lifecycle, summary, systemd
from trunkline_cli.serve.flags import ServeFlags
from trunkline_cli.serve.reload import LocalModels, Reloader
from trunkline_cli.serve.supervisor import POLL_SECONDS, Commands, Service, stop_by_force, supervise
from trunkline_cli.serve.switching import service as switchboard
from trunkline_cli.serve.switching.finder import ModelFinder
from trunkline_cli.serve.switching.pulls import Puller
from trunkline_inference.kv_cache import disk_folder
from trunkline_runtime.config import Config, find_config_file, unread_file_advice
from trunkline_runtime.errors import StartupError
from trunkline_runtime.logs import configure_logging
from trunkline_runtime.tasks import in_background

# A socket's path may have 103 bytes on macOS, and gRPC reads it as part of a URI.
_USABLE_TEMPORARY_FOLDER = re.compile(r"[\w./-]{1,64}", re.ASCII)

logger = logging.getLogger(__name__)


def serve(flags: ServeFlags, log_fd: int | None) -> None:
    """With `log_fd` it is detached, and writes there once its models are on disk."""
    configure_logging("serve")
    config, folder = flags.load_config(), _name_socket_folder()
    record = server_records.ServerRecord(
        pid=os.getpid(),
        port=config.port,
        url=config.url,
        started=time.time(),
        config_file=str(file) if (file := find_config_file(flags.config)) else None,
        control_socket=str(folder / "control.sock"),
        stop_seconds=_edge_stop_seconds(config) + 2 * lifecycle.WORKER_STOP_SECONDS,
        is_detached=log_fd is not None,
        unit=os.environ.pop(lifecycle.UNIT_VARIABLE, None),
    )
    if log_fd is not None:
        os.set_inheritable(log_fd, False)
    with server_records.registered(record):
        _check_port(config.host, config.port)
        if not flags.config and (advice := unread_file_advice()):
            say(advice)
        models = LocalModels.at_start(config, flags, say)
        with _made(folder):
            if log_fd is not None:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(log_fd, stream.fileno())
            asyncio.run(_until_signalled(_Stack(flags, record, Commands(folder, config), models).run()))


def _check_port(host: str, port: int) -> None:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"Port {port} on {host} is taken. Set `port` in the configuration, or pass --port."
            ) from error
        raise StartupError(f"Cannot listen on {host!r}, port {port}: {error}.") from error


def _name_socket_folder() -> Path:
    """The record names the folder from the start, but it is made only after the downloads."""
    parent = tempfile.gettempdir()
    return Path(parent if _USABLE_TEMPORARY_FOLDER.fullmatch(parent) else "/tmp", f"trunkline-{token_hex(4)}")


@contextlib.contextmanager
def _made(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700)
    except OSError as error:
        raise StartupError(
            f"Cannot make a folder for sockets in {folder.parent}: {error.strerror}."
        ) from error
    try:
        yield
    finally:
        lifecycle.remove_socket_folder(folder)


def _edge_stop_seconds(config: Config) -> float:
    return config.services.drain_seconds + lifecycle.STOP_SECONDS


class _Stack:
    """The running server: its services, its switchboard and its control socket."""

    def __init__(
        self, flags: ServeFlags, record: server_records.ServerRecord, commands: Commands, models: LocalModels
    ) -> None:
        self._flags = flags
        self._record = record
        self._commands = commands
        self._first_models = list(models.prepared.values())
        self._switcher = switchboard.build_switcher(self._first_models, commands)
        self._switchboard_address = f"unix:{commands.folder}/switchboard.sock"
        self._links = {"toolbroker": commands.link(), "edge": commands.link()}
        self._reloader = Reloader(flags, commands, models, self._switcher, self._links)
        self._finder = ModelFinder(self._switcher, commands, flags.workers, lambda: self._reloader.hardware)
        self._is_ready = False

    async def run(self) -> None:
        state_dir = self._commands.config.state_path
        # A worker does this too, but none may ever be loaded.
        disk_folder.expire_in_background(state_dir / disk_folder.FOLDER_NAME)
        handlers = {"status": self._status, "reload": self._reload}
        async with (
            in_background(systemd.send_heartbeats()),
            switchboard.listening(
                self._switcher, self._finder, Puller(self._commands), self._switchboard_address, state_dir
            ),
            control_server.listening(Path(self._record.control_socket), handlers),
        ):
            await supervise(self._services(), self._announce_when_healthy)

    def _services(self) -> list[Service]:
        commands, config = self._commands, self._commands.config
        broker = commands.folder / "toolbroker.sock"
        edge = ["edge", f"--toolbroker=unix:{broker}", f"--switchboard={self._switchboard_address}"]
        return [
            Service(
                "toolbroker",
                commands.trunkline("toolbroker", f"--listen=unix:{broker}"),
                socket=broker,
                settings=config.services,
                link=self._links["toolbroker"],
            ),
            Service(
                "edge",
                commands.trunkline(*edge),
                stop_seconds=_edge_stop_seconds(config),
                settings=config.services,
                link=self._links["edge"],
            ),
        ]

    async def _announce_when_healthy(self) -> None:
        config, models, switcher = self._commands.config, self._first_models, self._switcher
        if not (models or config.upstreams):
            say("Waiting for the workers that run elsewhere.")
        async with switcher.hold(models[0].launch.name) if models else contextlib.nullcontext():
            while not (await asyncio.to_thread(summary.health, config.url)).startswith(summary.HEALTHY):
                await asyncio.sleep(POLL_SECONDS)
            self._is_ready = True
            say(summary.instructions(switcher.status().models, config, is_detached=self._record.is_detached))

    async def _status(self, _tell: Say) -> list[str]:
        config, waiting = self._commands.config, self._reloader.awaiting_restart
        return [
            summary.row("Configuration", str(find_config_file(self._flags.config) or "none")),
            summary.row("Health", await asyncio.to_thread(summary.health, config.url)),
            *summary.served(self._switcher.status().models, config),
            *([summary.row("On restart", ", ".join(waiting))] if waiting else []),
        ]

    async def _reload(self, tell: Say) -> list[str]:
        if not self._is_ready:
            raise StartupError("The server is still starting. Reload once it is ready.")
        try:
            changes = await self._reloader.reload(tell)
        except StartupError as error:
            raise StartupError(f"{error}\nThe server goes on with the configuration that it had.") from error
        self._finder.offer()
        logger.info("Reloaded the configuration. %s", " ".join(changes))
        return changes


async def _until_signalled(work: Coroutine[Any, Any, None]) -> None:
    running = asyncio.create_task(work)

    def stop(number: signal.Signals) -> None:
        if not running.cancelling():
            running.cancel()
        elif number == signal.SIGINT:  # a second Ctrl-C skips draining and saving the KV cache
            stop_by_force()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
        if not is_under_nohup:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    with contextlib.suppress(asyncio.CancelledError):
        await running
