"""Delivers a turn over HTTP, streamed or whole: keep-alives, errors, and stopping when the client leaves."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trunkline_edge.errors import final
from trunkline_edge.http_io import error_response, json_response
from trunkline_edge.turn_events import ServerCall, TurnEvent
from trunkline_runtime.errors import ContextOverflow, TrunklineError, Unavailable

# Also the longest wait for a model to accept a request, during which an error still gets its own status.
KEEP_ALIVE_SECONDS = 1.0
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}

logger = logging.getLogger(__name__)

_Events = list[dict[str, Any]]


class Encoder(Protocol):
    """An API's side of one answer: the stream events for each happening, and the whole result."""

    def start(self) -> _Events: ...

    def keep_alive(self) -> _Events: ...

    def encode(self, events: Iterable[TurnEvent]) -> _Events: ...

    def fail(self, error: TrunklineError) -> _Events: ...

    def result(self) -> dict[str, Any]: ...


def _named_event(event: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))


@dataclass(frozen=True)
class Delivery:
    """How the APIs differ in what they put on the wire."""

    frame: Callable[[dict[str, Any]], bytes] = _named_event
    # Ends a stream that did not fail.
    trailer: bytes = b""
    # Whether a result can itself say that it failed, beside the output that it has.
    has_failed_results: bool = False


class _EventStream:
    """Server-sent events. The status line goes out with the first of them."""

    def __init__(
        self, send: Send, headers: list[tuple[bytes, bytes]], encoder: Encoder, delivery: Delivery
    ) -> None:
        self._frame = delivery.frame
        self.has_begun = False
        self._send = send
        self._headers = headers
        self._encoder = encoder
        self._last_write = time.monotonic()
        # Keep-alives come from another task. Events must leave in the order in which they were numbered.
        self._lock = asyncio.Lock()

    def until_keep_alive(self) -> float:
        return self._last_write + KEEP_ALIVE_SECONDS - time.monotonic()

    async def write(self, events: _Events) -> None:
        if not events:
            return
        self._last_write = time.monotonic()
        body = b"".join(map(self._frame, events))
        is_first, self.has_begun = not self.has_begun, True
        async with self._lock:
            if is_first:
                await self._send({"type": "http.response.start", "status": 200, "headers": self._headers})
            await self._send({"type": "http.response.body", "body": body, "more_body": True})

    def opening(self) -> _Events:
        """The events that must come before any other, unless they have been written."""
        return [] if self.has_begun else self._encoder.start()

    async def end(self, trailer: bytes) -> None:
        await self._send({"type": "http.response.body", "body": trailer})


class TurnReply(Response):
    """The answer to one turn. The turn runs while the answer is sent, and stops when it cannot be."""

    def __init__(
        self,
        turn: AsyncGenerator[list[TurnEvent], None],
        encoder: Encoder,
        delivery: Delivery,
        *,
        stream: bool,
        headers: Mapping[str, str],
        stopping: asyncio.Future[None],
    ) -> None:
        super().__init__()
        self._turn = turn
        self._encoder = encoder
        self._delivery = delivery
        self._is_streamed = stream
        self._headers_to_add = headers
        self._stopping = stopping
        self._has_called_tools = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(k.encode(), v.encode()) for k, v in {**_STREAM_HEADERS, **self._headers_to_add}.items()]
        stream = _EventStream(send, headers, self._encoder, self._delivery)
        error = await self._supervise(stream, receive)
        if error and self._has_called_tools:
            error = final(error)
        can_fail = self._delivery.has_failed_results
        # Codex compacts after an overflow only if it comes as an event.
        if stream.has_begun or (can_fail and self._is_streamed and isinstance(error, ContextOverflow)):
            if error:
                await stream.write(stream.opening() + self._encoder.fail(error))
            await stream.end(b"" if error else self._delivery.trailer)
        elif error and not (can_fail and self._has_called_tools):
            await error_response(error)(scope, receive, send)
        else:
            # A failed response still shows the calls that were made.
            if error:
                self._encoder.fail(error)
            await json_response(self._encoder.result(), headers=self._headers_to_add)(scope, receive, send)

    async def _supervise(self, stream: _EventStream, receive: Receive) -> TrunklineError | None:
        """Runs the turn until it ends, the client leaves or the server stops. Returns what went wrong."""
        running = asyncio.create_task(self._run(stream))
        tasks: list[asyncio.Future[Any]] = [running, asyncio.create_task(_client_left(receive))]
        if self._is_streamed:
            tasks.append(asyncio.create_task(self._keep_alive(stream)))
        try:
            await asyncio.wait([*tasks, self._stopping], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        await asyncio.wait(tasks)
        return Unavailable("The server is shutting down.") if running.cancelled() else running.result()

    async def _run(self, stream: _EventStream) -> TrunklineError | None:
        try:
            async with aclosing(self._turn) as turn:
                async for events in turn:
                    self._has_called_tools |= ServerCall in map(type, events)
                    if self._is_streamed:
                        await stream.write(stream.opening() + self._encoder.encode(events))
                    else:
                        self._encoder.encode(events)
        except TrunklineError as error:
            return error
        except Exception:
            logger.exception("A turn failed.")
            return Unavailable("The edge failed. Its log has the cause.")
        return None

    async def _keep_alive(self, stream: _EventStream) -> None:
        while True:
            await asyncio.sleep(stream.until_keep_alive())
            if stream.until_keep_alive() <= 0:
                await stream.write(stream.opening() or self._encoder.keep_alive())


async def _client_left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
