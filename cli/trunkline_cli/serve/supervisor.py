"""Runs services as processes: fails if one cannot start, replaces one that dies or is stuck."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from trunkline_cli.serve import lifecycle
from trunkline_cli.serve.config_link import ConfigLink
from trunkline_runtime.config import Config
from trunkline_runtime.config.services import DEFAULT_SERVICES, ServicesConfig
from trunkline_runtime.errors import StartupError
from trunkline_runtime.watchdog import heartbeats
from trunkline_runtime.watchdog.watcher import TICK_SECONDS, Watcher

FIRST_RESTART_SECONDS = 0.25
LONGEST_RESTART_SECONDS = 30
# A service that ran this long was healthy, so its back-off starts over.
STEADY_SECONDS = 60
POLL_SECONDS = 0.05
# A process that is stuck in a driver can outlast SIGKILL. It is left behind after this long.
KILL_SECONDS = 20

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    socket: Path | None = None  # exists once the service has started
    stop_seconds: float = lifecycle.STOP_SECONDS
    settings: ServicesConfig = DEFAULT_SERVICES  # for its watchdog
    # A worker's command without its default drafter, for when it dies as it loads.
    fallback: Sequence[str] | None = None
    link: ConfigLink = field(default_factory=lambda: ConfigLink(Config))


@dataclass
class Commands:
    """Builds the command lines of one `serve`'s services, whose sockets are in `folder`."""

    folder: Path
    config: Config  # the one that was applied last

    def trunkline(self, *args: str) -> list[str]:
        # -P keeps the working directory, which may be anyone's project, off the import path.
        return [sys.executable, "-P", "-m", "trunkline_cli.supervised", str(self.folder), *args]

    def link(self) -> ConfigLink:
        return ConfigLink(lambda: self.config)


@dataclass(frozen=True)
class Exit:
    """How a service's process ended."""

    service: str
    status: int
    reason: str  # the service's own error message, if it gave one
    was_stuck: bool = False

    def __str__(self) -> str:
        return f"The {self.service} {self._how}. {self.reason}".strip()

    def as_failure_to_start(self) -> StartupError:
        hint = " The system does that when memory runs out." if self.status == -signal.SIGKILL else ""
        return StartupError(self.reason or f"The {self.service} {self._how} while starting.{hint}")

    @property
    def _how(self) -> str:
        if self.was_stuck:
            return "was killed"
        return (
            f"was ended by signal {-self.status}" if self.status < 0 else f"exited with status {self.status}"
        )


class Backoff:
    """Exponential back-off between one service's restarts."""

    def __init__(self) -> None:
        self._delay = FIRST_RESTART_SECONDS
        self._started = time.monotonic()

    async def pause_after(self, ended: Exit) -> None:
        if time.monotonic() - self._started > STEADY_SECONDS:
            self._delay = FIRST_RESTART_SECONDS
        logger.warning("%s Restarting it in %g s.", ended, self._delay)
        await asyncio.sleep(self._delay)
        self._delay, self._started = min(2 * self._delay, LONGEST_RESTART_SECONDS), time.monotonic()


@contextlib.asynccontextmanager
async def first_failure() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that raises its first error itself, and not an ExceptionGroup."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


async def supervise(services: Sequence[Service], wait_until_ready: Callable[[], Awaitable[None]]) -> None:
    """Runs until cancelled. Until `wait_until_ready` returns, any exit is a failure to start.

    The last service stops first, so that it still has the others while it drains.
    """
    ready = asyncio.Event()
    async with contextlib.AsyncExitStack() as groups:
        for service in services:
            group = await groups.enter_async_context(first_failure())
            group.create_task(_keep_running(service, ready))
            await until_listening(service)
        await wait_until_ready()
        ready.set()
        await asyncio.Future()


async def until_listening(service: Service) -> None:
    while service.socket and not service.socket.exists():
        await asyncio.sleep(POLL_SECONDS)


async def _keep_running(service: Service, ready: asyncio.Event) -> None:
    backoff = Backoff()
    while True:
        ended = await run(service)
        if not ready.is_set():
            raise ended.as_failure_to_start()
        await backoff.pause_after(ended)


async def run(service: Service) -> Exit:
    """Runs a service until it exits or is stuck. Cancelling stops it, and cancelling again kills it."""
    async with service.link.opened() as config_fd:
        return await _run_linked(service, config_fd)


async def _run_linked(service: Service, config_fd: int) -> Exit:
    lifeline, held_end = os.pipe()
    with (
        os.fdopen(lifeline),
        os.fdopen(held_end, "w"),
        tempfile.TemporaryFile() as reason,
        heartbeats.new_file() as beats,
    ):
        files = {
            lifecycle.REASON_VARIABLE: reason.fileno(),
            heartbeats.FILE_VARIABLE: beats.fileno(),
            lifecycle.CONFIG_VARIABLE: config_fd,
        }
        environment = {**os.environ, **service.environment, **{name: str(fd) for name, fd in files.items()}}
        try:
            # A new session shields it from the terminal's signals, and puts its descendants in one group.
            process = await asyncio.create_subprocess_exec(
                *service.command,
                stdin=lifeline,
                pass_fds=list(files.values()),
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            return Exit(service.name, 1, f"The {service.name} cannot be started: {error.strerror}.")
        hang = None
        try:
            hang = await _watch(process, service, beats.fileno())
        finally:
            await _stop(process, 0 if hang else service.stop_seconds)
        if hang:
            return Exit(service.name, -signal.SIGKILL, f"It was stuck: {hang}.", was_stuck=True)
        reason.seek(0)
        return Exit(service.name, await process.wait(), reason.read().decode())


async def _watch(process: asyncio.subprocess.Process, service: Service, beats: int) -> str | None:
    """Returns None once the process has exited. If it gets stuck, kills it and returns why."""
    with contextlib.suppress(psutil.NoSuchProcess):
        watcher = Watcher(service.name, process.pid, beats, service.settings)
        while not await _exits(process, TICK_SECONDS):
            if hang := watcher.tick():
                await asyncio.to_thread(watcher.end, hang)
                return hang
    return None


async def _exits(process: asyncio.subprocess.Process, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await process.wait()
    return process.returncode is not None


async def _stop(process: asyncio.subprocess.Process, seconds: float) -> None:
    _signal_group(process.pid, signal.SIGTERM)
    _signal_group(process.pid, signal.SIGCONT)  # a suspended process would not handle SIGTERM
    try:
        await _exits(process, seconds)
    finally:
        _signal_group(process.pid, signal.SIGKILL)
        if not await _exits(process, KILL_SECONDS):
            logger.error("Process %d outlasts SIGKILL, so it is stuck in a driver or a disk.", process.pid)


def stop_by_force() -> None:
    """Kills every service at once, even one that is draining or saving its KV cache."""
    for task in asyncio.all_tasks():
        task.cancel()
    for child in psutil.Process().children():
        _signal_group(child.pid, signal.SIGKILL)


def _signal_group(leader: int, number: signal.Signals) -> None:
    # macOS refuses to signal a group that holds only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)
