"""Sends a turn over HTTP, as server-sent events or as one JSON body."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trunkline_edge.core.errors import needs_an_event
from trunkline_edge.core.events import TurnBatches
from trunkline_edge.http.bodies import MODEL_HEADER, client_left, error_response, json_response, model_header
from trunkline_edge.http.streaming import Encoder, Events, TurnStream

# Headers are made as late as possible, since an upstream's refusal can add to what was left out.
_LateHeaders = Callable[[], Mapping[str, str]]
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


def _named_event(event: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))


@dataclass(frozen=True)
class Dialect:
    """How the APIs differ in what they put on the wire."""

    frame: Callable[[dict[str, Any]], bytes] = _named_event
    # The bytes that end a successful stream.
    trailer: bytes = b""
    # Whether the API's result can report a failure along with its partial output.
    has_failed_results: bool = False


class _EventStream:
    """Writes server-sent events. The HTTP status and headers are held back until the first ones."""

    def __init__(self, send: Send, headers: _LateHeaders, dialect: Dialect) -> None:
        self._send = send
        self._frame = dialect.frame
        self._unsent_headers: _LateHeaders | None = headers
        self._has_named_model = False

    async def write(self, events: Events) -> None:
        body = b"".join(map(self._frame, events))
        model = {} if self._has_named_model else model_header()
        self._has_named_model |= bool(model)
        if self._unsent_headers:
            named = {**_STREAM_HEADERS, **self._unsent_headers(), **model}
            headers = [(name.encode(), value.encode()) for name, value in named.items()]
            self._unsent_headers = None
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        elif model:
            # A route chose its model after the headers had left, so a comment names it.
            body = f": {MODEL_HEADER}: {model[MODEL_HEADER]}\n".encode() + body
        await self._send({"type": "http.response.body", "body": body, "more_body": True})


class TurnResponse(Response):
    """The HTTP response for one turn. The turn runs while it is sent, and stops if the client leaves."""

    def __init__(
        self,
        turn: TurnBatches,
        encoder: Encoder,
        dialect: Dialect,
        *,
        stream: bool,
        headers: _LateHeaders,
        stopping: asyncio.Future[None],
    ) -> None:
        super().__init__()
        self._turn = turn
        self._encoder = encoder
        self._dialect = dialect
        self._is_streamed = stream
        self._headers_to_add = headers
        self._stopping = stopping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        write = _EventStream(send, self._headers_to_add, self._dialect).write if self._is_streamed else None
        turn_stream = TurnStream(self._encoder, write)
        error = await turn_stream.run(self._turn, client_left(receive), self._stopping)
        # The client must see every server-side call that was made, even if the turn then failed.
        must_show = turn_stream.has_called_tools or (self._is_streamed and error and needs_an_event(error))
        if error and not (turn_stream.has_begun or (self._dialect.has_failed_results and must_show)):
            await error_response(error)(scope, receive, send)
            return
        if error:
            await turn_stream.fail(error)
        if self._is_streamed:
            await send({"type": "http.response.body", "body": b"" if error else self._dialect.trailer})
        else:
            headers = {**self._headers_to_add(), **model_header()}
            await json_response(self._encoder.result(), headers=headers)(scope, receive, send)
