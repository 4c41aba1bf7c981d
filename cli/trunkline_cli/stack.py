"""`trunkline serve`: the three services on one machine, over Unix sockets in a private folder."""

import asyncio
import contextlib
import errno
import functools
import os
import re
import shlex
import signal
import socket
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from trunkline_cli import edge_client, preparation, supervised
from trunkline_cli.preparation import PreparedModel
from trunkline_cli.supervisor import POLL_SECONDS, ExplainedFailure, Service, supervise
from trunkline_runtime.config import DEFAULT_HOST, DEFAULT_PORT, load_config
from trunkline_runtime.credentials import API_KEY
from trunkline_runtime.errors import StartupError
from trunkline_runtime.logs import configure_logging

# A socket's path may have 103 bytes on macOS, and gRPC reads it as part of a URI.
_USABLE_TEMPORARY_FOLDER = re.compile(r"[\w./-]{1,64}", re.ASCII)
_WILDCARD_HOSTS = {"0.0.0.0": "127.0.0.1", "::": "::1"}

say = functools.partial(print, flush=True)


def serve(
    config_file: Path | None, model: str | None, host: str, port: int, workers: int, context: int | None
) -> None:
    configure_logging("serve")
    config = load_config(config_file)
    _check_port(host, port)
    if config_file is None and Path("trunkline.toml").exists():
        say("./trunkline.toml is not read unless you pass --config trunkline.toml.")
    wanted = preparation.wanted_models(config, model, context, say)
    models = preparation.prepare(wanted, workers, config.state_path, say)

    url = _url(host, port)
    instructions = _instructions(url, [model.name for model in models], _key_advice(host, config.state_path))
    folder = _make_socket_folder()
    try:
        services = _services(folder, config_file, models, host, port)
        asyncio.run(_run(services, url, instructions, waits_for_remote=not (models or config.upstreams)))
    except ExplainedFailure:
        sys.exit(1)
    finally:
        supervised.remove_socket_folder(folder)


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


def _services(
    folder: Path, config_file: Path | None, models: Sequence[PreparedModel], host: str, port: int
) -> list[Service]:
    def command(*args: str) -> list[str]:
        # -P keeps the working directory, which may be anyone's project, off the import path.
        launcher = [sys.executable, "-P", "-m", supervised.__name__, str(folder)]
        return [*launcher, *args, *([f"--config={config_file.absolute()}"] if config_file else [])]

    workers: list[Service] = []
    for model in models:
        options = [f"--model={model.path}", f"--name={model.name}"]
        options += [f"--context={model.context}"] if model.context else []
        for device in model.devices:
            path = folder / f"worker-{len(workers) + 1}.sock"
            inference = command("inference", f"--listen=unix:{path}", *options)
            workers.append(Service(f"worker for {model.name}", inference, device.environment, path))
    broker = folder / "toolbroker.sock"
    peers = [f"--toolbroker=unix:{broker}", *(f"--worker=unix:{worker.socket}" for worker in workers)]
    return [
        Service("toolbroker", command("toolbroker", f"--listen=unix:{broker}"), socket=broker),
        Service("edge", command("edge", f"--host={host}", f"--port={port}", *peers)),
        *workers,
    ]


async def _run(services: Sequence[Service], url: str, instructions: str, waits_for_remote: bool) -> None:
    async def announce_when_healthy() -> None:
        if waits_for_remote:
            say("Waiting for the workers that run elsewhere.")
        while not await asyncio.to_thread(_is_healthy, url):
            await asyncio.sleep(POLL_SECONDS)
        say(instructions)

    supervisor = asyncio.create_task(supervise(services, announce_when_healthy))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
        if not is_under_nohup:
            asyncio.get_running_loop().add_signal_handler(number, supervisor.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await supervisor


def _is_healthy(url: str) -> bool:
    try:
        edge_client.get(f"{url}/health", None, use_proxy=False)
    except OSError:
        return False
    return True


def _url(host: str, port: int) -> str:
    host = _WILDCARD_HOSTS.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _key_advice(host: str, state_dir: Path) -> str | None:
    if os.environ.get(API_KEY.variable):
        return f"clients need {API_KEY.variable}, as it is set here"
    if edge_client.is_loopback(host):
        return None
    return f"clients need {API_KEY.variable}, set to what {state_dir / API_KEY.filename} holds"


def _instructions(url: str, names: Sequence[str], key_advice: str | None) -> str:
    # scripts/run says how it was called, since `trunkline` is not on its users' PATH.
    program = shlex.quote(os.environ.get("TRUNKLINE_COMMAND", "trunkline"))
    url_option = "" if url == _url(DEFAULT_HOST, DEFAULT_PORT) else f" --url {shlex.quote(url)}"
    lines = [f"\nTrunkline is ready at {url}", f"  Codex:          {program} codex{url_option}"]
    lines += [f"  Other clients:  {url}/v1 (Responses API)", *(f"  Model:          {name}" for name in names)]
    if key_advice:
        lines.append(f"  API key:        {key_advice}")
    return "\n".join([*lines, "Ctrl-C stops it."])
