"""Limits idle connections, and a request's header size and arrival time, before it is authenticated."""

import asyncio
import contextlib
import logging
import math
import resource
import time
from collections import OrderedDict
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from trunkline_edge.core.limits import MAX_ARRIVAL_SECONDS, MAX_HEAD_BYTES
from trunkline_edge.http.error_responses import openai_error

_WANTED_DESCRIPTORS = 65_536
_WARNING_SECONDS = 60

logger = logging.getLogger(__name__)


def raise_descriptor_limit() -> int:
    """Raises the soft limit on open files as far as the hard one allows, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS has a further limit of its own
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_DESCRIPTORS)), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class IdleConnections:
    """The connections with no request in hand, oldest first. They are closed before descriptors run out."""

    def __init__(self, num_descriptors: int) -> None:
        self._num_descriptors = num_descriptors
        self._idle: OrderedDict[asyncio.Transport, None] = OrderedDict()
        self._warned_at = -math.inf

    def add(self, transport: asyncio.Transport) -> None:
        if not transport.is_closing():
            self._idle[transport] = None

    def discard(self, transport: asyncio.Transport) -> None:
        self._idle.pop(transport, None)

    def make_room(self, num_connections: int) -> None:
        # The other half is for upstreams, the services, the store, and connections that arrive together.
        if num_connections <= self._num_descriptors // 2:
            return
        if self._idle:
            self._idle.popitem(last=False)[0].close()
        if time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning(
                "%d connections are open, and the limit on open files is %d. Each new one closes the oldest "
                "idle one.",
                num_connections,
                self._num_descriptors,
            )


class BoundedHttp(HttpToolsProtocol):
    # Bytes of headers or trailers received so far; reset by body data and at the end of the headers.
    _head_bytes = 0
    _deadline: asyncio.TimerHandle | None = None

    def __init__(self, idle: IdleConnections, **options: Any) -> None:
        super().__init__(**options)
        self._idle = idle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle.make_room(len(self.connections))
        self._idle.add(transport)
        self._deadline = self.loop.call_later(self.timeout_keep_alive, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        self._idle.discard(self.transport)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # Slices of bytes would copy a large body several times over.
        self._parse(memoryview(data))

    def _parse(self, data: memoryview) -> None:
        room = MAX_HEAD_BYTES - self._head_bytes
        self._head_bytes += min(len(data), room)
        super().data_received(data[:room])  # type: ignore[arg-type]
        if self._head_bytes >= MAX_HEAD_BYTES:
            message = f"The request's headers are larger than {MAX_HEAD_BYTES // 1024} KB."
            self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)
        elif len(data) > room and not self.transport.is_closing():
            if (protocol := self.transport.get_protocol()) is self:
                self._parse(data[room:])
            else:  # After an upgrade, it is the WebSocket's.
                protocol.data_received(bytes(data[room:]))  # type: ignore[attr-defined]

    def on_message_begin(self) -> None:
        self._cancel_deadline()
        message = f"The request did not arrive within {MAX_ARRIVAL_SECONDS} s."
        self._deadline = self.loop.call_later(
            MAX_ARRIVAL_SECONDS, self._refuse, HTTPStatus.REQUEST_TIMEOUT, message
        )
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._idle.discard(self.transport)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        self._cancel_deadline()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._idle.add(self.transport)
        super().on_response_complete()

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        is_answering = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if not (is_answering or self.transport.is_closing()):
            body = msgspec.json.encode(openai_error(status, status.name.lower(), message))
            head = (
                f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
