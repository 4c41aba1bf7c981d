"""Reads request bodies within their limits, and builds JSON and error responses."""

import asyncio
import contextlib
import heapq
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Set
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
import zstandard
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import Receive

from trunkline_edge.auth.caller import Caller
from trunkline_edge.core.errors import TooLarge, UnsupportedEncoding, quoted, report_for
from trunkline_edge.core.json_body import has_too_many_values
from trunkline_edge.core.limits import MAX_BODY_BYTES, MAX_VALUES, megabytes
from trunkline_edge.core.thread_offload import HEAVY_BYTES, charge_body, off_loop_if
from trunkline_edge.http.error_responses import ErrorResponse
from trunkline_edge.telemetry.request_context import current_context, note_body, note_error
from trunkline_runtime.errors import InvalidRequest, TrunklineError

LEFT_OUT_HEADER = "x-trunkline-left-out"
MODEL_HEADER = "x-trunkline-model"
CALLER_KEY = "trunkline.caller"
NOT_CACHED = {"cache-control": "no-store"}
_CHUNK_BYTES = 1024 * 1024
_MAX_NAMES = 32
_MAX_NAME_LENGTH = 64

_Decoded = TypeVar("_Decoded")

logger = logging.getLogger(__name__)


async def read_decoded(request: Request, decode: Callable[[bytes], _Decoded]) -> _Decoded:
    body = await read_body(request)
    return await off_loop_if(len(body) > HEAVY_BYTES, decode, body)


async def read_body(request: Request) -> bytes:
    encoding = request.headers.get("content-encoding", "").lower()
    if encoding not in ("", "identity", "zstd"):
        raise UnsupportedEncoding(f"Content-Encoding {quoted(encoding)} is not supported. Use zstd or none.")
    _check_size(int(request.headers.get("content-length", 0)))
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        _check_size(size := size + len(chunk))
        charge_body(size)
    body = b"".join(chunks)
    if encoding == "zstd":
        body = await off_loop_if(True, _decompressed, body)
    await admit_body(body)
    return body


async def admit_body(body: bytes) -> None:
    """Checks the key's quota and the JSON value limit. Call it before decoding a body or WebSocket frame."""
    charge_body(len(body))
    if len(body) > MAX_VALUES and await off_loop_if(True, has_too_many_values, body):
        raise TooLarge(f"The request has more than {MAX_VALUES:,} JSON values.")
    await note_body(body)


def _decompressed(compressed: bytes) -> bytes:
    body = bytearray()
    try:
        with zstandard.ZstdDecompressor().stream_reader(compressed, read_across_frames=True) as reader:
            while chunk := reader.read(_CHUNK_BYTES):
                body += chunk
                _check_size(len(body))
    except zstandard.ZstdError as error:
        raise InvalidRequest(f"The body is not valid zstd: {error}.") from error
    return bytes(body)


async def client_left(receive: Receive) -> None:
    """Returns once the client has hung up. Call it after the body has been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


@contextlib.asynccontextmanager
async def while_connected(request: Request) -> AsyncIterator[None]:
    """Cancels the block if the client hangs up, so that the work behind it stops too."""

    async def watch() -> None:
        await client_left(request.receive)
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise


def read_query(request: Request, shape: type[_Decoded]) -> _Decoded:
    try:
        return msgspec.convert(dict(request.query_params), shape, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"The query is not valid: {error}") from error


def caller_of(connection: HTTPConnection) -> Caller:
    """The caller that KeyGuard authenticated."""
    caller: Caller = connection.scope[CALLER_KEY]
    return caller


def tenant_of(connection: HTTPConnection) -> str:
    """The caller's tenant, which is the hash of its API key. Without keys, all callers are one tenant."""
    return caller_of(connection).tenant


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLarge(f"The body is larger than {megabytes(MAX_BODY_BYTES)}.")


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def error_response(error: TrunklineError) -> Response:
    report = report_for(error)
    note_error(report.status, report.code, str(error))
    return ErrorResponse(report, str(error))


def model_header() -> dict[str, str]:
    """The header that names the model that answers, or nothing while a route may still move on."""
    name = current_context().answered_by
    return {MODEL_HEADER: quote(name, safe="/:@[]+")} if name else {}


class LeftOutNotice:
    """Reports the fields and types that the model did not get: in a response header, and once in the log."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def headers(self, left_out: Set[str]) -> dict[str, str]:
        """The names are a client's text, so they are shortened and percent-encoded."""
        shown = heapq.nsmallest(_MAX_NAMES, left_out)
        names = [quote(name[:_MAX_NAME_LENGTH], safe="")[:_MAX_NAME_LENGTH] for name in shown]
        for name in names:
            if name not in self._logged and len(self._logged) < _MAX_NAMES:
                self._logged.add(name)
                logger.info("Requests hold %r, which is not served. The model does not get it.", name)
        if len(left_out) > _MAX_NAMES:
            names.append(f"+{len(left_out) - _MAX_NAMES}")
        return {LEFT_OUT_HEADER: ", ".join(names)} if names else {}
