"""`trunkline serve`: the three services on one machine, over Unix sockets in a private folder."""

import asyncio
import contextlib
import errno
import os
import re
import shlex
import signal
import socket
import tempfile
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any

from trunkline_cli import edge_client
from trunkline_cli.models.launches import PreparedModel
from trunkline_cli.models.wanted import wanted_models
from trunkline_cli.printing import say
from trunkline_cli.serve import lifecycle, systemd
from trunkline_cli.serve.supervisor import POLL_SECONDS, Commands, Service, stop_by_force, supervise
from trunkline_cli.serve.switching import service as switchboard
from trunkline_cli.serve.switching.pulls import Puller
from trunkline_inference.kv_cache import disk_folder
from trunkline_protos.switchboard_pb2 import LocalModel
from trunkline_runtime.allowed_urls import is_loopback
from trunkline_runtime.config import Config, find_config_file, load_config
from trunkline_runtime.credentials import API_KEY
from trunkline_runtime.errors import StartupError
from trunkline_runtime.key_file import KeyFile
from trunkline_runtime.logs import configure_logging
from trunkline_runtime.tasks import in_background

# A socket's path may have 103 bytes on macOS, and gRPC reads it as part of a URI.
_USABLE_TEMPORARY_FOLDER = re.compile(r"[\w./-]{1,64}", re.ASCII)


def serve(
    config_file: Path | None,
    model: str | None,
    host: str | None,
    port: int | None,
    workers: int,
    context: int | None,
) -> None:
    configure_logging("serve")
    config_file = find_config_file(config_file)
    config = load_config(config_file).listening_at(host, port)
    host, port = config.host, config.port
    _check_port(host, port)
    if config_file is None and Path("trunkline.toml").exists():
        say("./trunkline.toml is not read unless you pass --config trunkline.toml.")
    models = []
    if wanted := wanted_models(config, model, context, say):
        from trunkline_cli.models.preparation import prepare

        models = prepare(wanted, workers, config, say)
    folder = _make_socket_folder()
    try:
        commands = Commands(folder, config_file, config.services)
        asyncio.run(_until_signalled(_run(config, commands, models, host, port)))
    finally:
        lifecycle.remove_socket_folder(folder)


def _check_port(host: str, port: int) -> None:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} on {host} is taken. Choose another with --port.") from error
        raise StartupError(f"Cannot listen on {host!r}, port {port}: {error}.") from error


def _make_socket_folder() -> Path:
    parent = tempfile.gettempdir()
    if not _USABLE_TEMPORARY_FOLDER.fullmatch(parent):
        parent = "/tmp"
    try:
        return Path(tempfile.mkdtemp(prefix="trunkline-", dir=parent))
    except OSError as error:
        raise StartupError(f"Cannot make a folder for sockets in {parent}: {error.strerror}.") from error


async def _run(
    config: Config, commands: Commands, models: Sequence[PreparedModel], host: str, port: int
) -> None:
    url, switcher = config.url, switchboard.build_switcher(models, commands, config)
    broker, switcher_address = commands.folder / "toolbroker.sock", f"unix:{commands.folder}/switchboard.sock"
    edge = ["edge", f"--host={host}", f"--port={port}", f"--toolbroker=unix:{broker}"]
    edge += [f"--switchboard={switcher_address}"] if models else []
    toolbroker, settings = ["toolbroker", f"--listen=unix:{broker}"], config.services
    edge_stop_seconds = settings.drain_seconds + lifecycle.STOP_SECONDS
    services = [
        Service("toolbroker", commands.trunkline(*toolbroker), socket=broker, settings=settings),
        Service("edge", commands.trunkline(*edge), stop_seconds=edge_stop_seconds, settings=settings),
    ]

    async def announce_when_healthy() -> None:
        if not (models or config.upstreams):
            say("Waiting for the workers that run elsewhere.")
        async with switcher.hold(models[0].launch.name) if models else contextlib.nullcontext():
            while not await asyncio.to_thread(_is_healthy, url):
                await asyncio.sleep(POLL_SECONDS)
            say(_instructions(url, switcher.status().models, config, host))

    # A worker does this too, but none may ever be loaded.
    disk_folder.expire_in_background(config.state_path / disk_folder.FOLDER_NAME)
    async with (
        in_background(systemd.send_heartbeats()),
        switchboard.listening(switcher, Puller(commands), switcher_address, config.state_path),
    ):
        await supervise(services, announce_when_healthy)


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


def _is_healthy(url: str) -> bool:
    try:
        edge_client.get(f"{url}/health", None, use_proxy=False)
    except OSError:
        return False
    return True


def _key_advice(host: str, state_dir: Path) -> str | None:
    if os.environ.get(API_KEY.variable):
        return f"clients need {API_KEY.variable}, as it is set here"
    if is_loopback(host) and not os.path.lexists(KeyFile(state_dir).path):
        return None
    return f"clients need {API_KEY.variable}, set to what {state_dir / API_KEY.filename} holds"


def _instructions(url: str, models: Sequence[LocalModel], config: Config, host: str) -> str:
    # scripts/run says how it was called, since `trunkline` is not on its users' PATH.
    program = shlex.quote(os.environ.get("TRUNKLINE_COMMAND", "trunkline"))
    url_option = "" if url == Config().url else f" --url {shlex.quote(url)}"
    lines = [f"\nTrunkline is ready at {url}", f"  Codex:          {program} codex{url_option}"]
    lines.append(f"  Other clients:  {url}/v1")
    for model in models:
        when = "" if model.workers else ", loaded on first use"
        described = model.description
        lines.append(f"  Model:          {described.model} (a context of {described.context:,} tokens{when})")
    for name, upstream in config.upstreams.items():
        lines.append(f"  Upstream:       {name} ({', '.join(upstream.models) or upstream.kind})")
    if key_advice := _key_advice(host, config.state_path):
        lines.append(f"  API key:        {key_advice}")
    return "\n".join([*lines, "Ctrl-C stops it."])
