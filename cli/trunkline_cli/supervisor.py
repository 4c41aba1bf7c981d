"""Runs services as processes: fails if one cannot start, restarts one that dies, and stops them all."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trunkline_cli.supervised import EXPLAINED_FAILURE, STOP_SECONDS
from trunkline_runtime.errors import StartupError

FIRST_RESTART_SECONDS = 0.25
LONGEST_RESTART_SECONDS = 30
# A service that ran this long was healthy, so its back-off starts over.
STEADY_SECONDS = 60
POLL_SECONDS = 0.05

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    socket: Path | None = None  # exists once the service has started


async def supervise(services: Sequence[Service], wait_until_ready: Callable[[], Awaitable[None]]) -> None:
    """Runs until cancelled. Until `wait_until_ready` returns, any exit is a failure to start."""
    lifeline, held_end = os.pipe()
    ready = asyncio.Event()
    try:
        async with asyncio.TaskGroup() as group:
            # In turn, so that a fault which all workers share is reported once.
            for service in services:
                group.create_task(_keep_running(service, lifeline, ready))
                while service.socket and not service.socket.exists():
                    await asyncio.sleep(POLL_SECONDS)
            await wait_until_ready()
            ready.set()
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
    finally:
        os.close(held_end)
        os.close(lifeline)


class ExplainedFailure(Exception):
    """A service could not start, and has printed why."""


async def _keep_running(service: Service, lifeline: int, ready: asyncio.Event) -> None:
    delay = FIRST_RESTART_SECONDS
    while True:
        started = time.monotonic()
        status = await _run(service, lifeline)
        if not ready.is_set():
            if status == EXPLAINED_FAILURE:
                raise ExplainedFailure
            hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
            raise StartupError(f"The {service.name} {_describe(status)} while starting.{hint}")
        if time.monotonic() - started > STEADY_SECONDS:
            delay = FIRST_RESTART_SECONDS
        logger.warning("The %s %s. Restarting it in %g s.", service.name, _describe(status), delay)
        await asyncio.sleep(delay)
        delay = min(2 * delay, LONGEST_RESTART_SECONDS)


async def _run(service: Service, lifeline: int) -> int:
    # Its own session keeps the terminal's signals from it, and gathers its descendants in one group.
    process = await asyncio.create_subprocess_exec(
        *service.command, stdin=lifeline, env={**os.environ, **service.environment}, start_new_session=True
    )
    try:
        return await process.wait()
    finally:
        _signal_group(process.pid, signal.SIGTERM)
        try:
            await asyncio.wait([asyncio.ensure_future(process.wait())], timeout=STOP_SECONDS)
        finally:
            _signal_group(process.pid, signal.SIGKILL)
            await process.wait()


def _signal_group(leader: int, number: signal.Signals) -> None:
    # macOS refuses to signal a group that holds only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def _describe(status: int) -> str:
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
