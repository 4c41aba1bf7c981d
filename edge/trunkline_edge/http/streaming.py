"""Streams a turn through an API's encoder on any transport, with keep-alives, errors and cancellation."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import aclosing
from typing import Any, Protocol

from trunkline_edge.core.errors import not_retryable, report_for
from trunkline_edge.core.events import ServerCall, TurnBatches, TurnEvent
from trunkline_edge.http.shutdown import SHUTTING_DOWN
from trunkline_edge.telemetry.request_context import current_context, note_error
from trunkline_runtime.errors import TrunklineError, Unavailable

# The first keep-alive starts the stream, so only an error before it gets its own HTTP status.
KEEP_ALIVE_SECONDS = 1.0
# A stream starts this late while its route has not chosen, so that a header can name the model.
ROUTE_WAIT_SECONDS = 15.0

logger = logging.getLogger(__name__)

Events = list[dict[str, Any]]


class Encoder(Protocol):
    """Encodes one turn in an API's format, as stream events and as a complete result."""

    def start(self) -> Events: ...

    def keep_alive(self) -> Events: ...

    def encode(self, events: Iterable[TurnEvent]) -> Events: ...

    def fail(self, error: TrunklineError) -> Events: ...

    def result(self) -> dict[str, Any]: ...


class TurnStream:
    """Sends one turn's events. Without `send`, nothing is streamed and the caller uses `Encoder.result`."""

    def __init__(self, encoder: Encoder, send: Callable[[Events], Awaitable[None]] | None) -> None:
        self.has_begun = False
        self.has_called_tools = False
        self._encoder = encoder
        self._send = send
        self._last_write = time.monotonic()
        # Keep-alives come from another task. Events must leave in the order in which they were numbered.
        self._lock = asyncio.Lock()

    async def run(
        self,
        turn: TurnBatches,
        client_left: Coroutine[Any, Any, object],
        stopping: asyncio.Future[None],
    ) -> TrunklineError | None:
        """Runs the turn until it ends, the client leaves or the server stops. Returns what went wrong."""
        running = asyncio.create_task(self._run(turn))
        tasks: list[asyncio.Future[Any]] = [running, asyncio.create_task(client_left)]
        if self._send:
            tasks.append(asyncio.create_task(self._keep_alive()))
        try:
            await asyncio.wait([*tasks, stopping], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        await asyncio.wait(tasks)
        error = Unavailable(SHUTTING_DOWN) if running.cancelled() else running.result()
        return not_retryable(error) if error and self.has_called_tools else error

    async def fail(self, error: TrunklineError) -> None:
        report = report_for(error)
        note_error(report.status, report.code, str(error))
        await self._write(self._opening() + self._encoder.fail(error))

    async def _run(self, turn: TurnBatches) -> TrunklineError | None:
        try:
            async with aclosing(turn):
                async for events in turn:
                    self.has_called_tools |= ServerCall in map(type, events)
                    await self._write(self._opening() + self._encoder.encode(events))
        except TrunklineError as error:
            return error
        except Exception:
            logger.exception("A turn failed.")
            return Unavailable("The edge failed. Its log has the cause.")
        return None

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(min(self._until_keep_alive(), KEEP_ALIVE_SECONDS))
            if self._until_keep_alive() <= 0:
                await self._write(self._opening() or self._encoder.keep_alive())

    def _until_keep_alive(self) -> float:
        context = current_context()
        is_choosing = context.route and not (context.answered_by or self.has_begun)
        pause = ROUTE_WAIT_SECONDS if is_choosing else KEEP_ALIVE_SECONDS
        return self._last_write + pause - time.monotonic()

    def _opening(self) -> Events:
        """The stream's opening events, or none if they have been sent."""
        return self._encoder.start() if self._send and not self.has_begun else []

    async def _write(self, events: Events) -> None:
        if events and self._send:
            self._last_write, self.has_begun = time.monotonic(), True
            async with self._lock:
                await self._send(events)
