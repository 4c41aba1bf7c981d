"""What every HTTP route needs: a bounded body in; JSON, an error or a notice out."""

import logging
from collections.abc import Callable, Mapping, Set
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from trunkline_edge.errors import TooLarge, UnsupportedEncoding, quoted, report_for
from trunkline_edge.heavy_work import HEAVY_BYTES, off_loop_if
from trunkline_edge.limits import MAX_BODY_BYTES, megabytes
from trunkline_edge.refusals import Refusal
from trunkline_runtime.errors import TrunklineError

LEFT_OUT_HEADER = "x-trunkline-left-out"
_MAX_NAMES = 32
_MAX_NAME_LENGTH = 64

_Decoded = TypeVar("_Decoded")

logger = logging.getLogger(__name__)


async def read_decoded(request: Request, decode: Callable[[bytes], _Decoded]) -> _Decoded:
    body = await read_body(request)
    return await off_loop_if(len(body) > HEAVY_BYTES, decode, body)


async def read_body(request: Request) -> bytes:
    encoding = request.headers.get("content-encoding", "")
    if encoding.lower() not in ("", "identity"):
        raise UnsupportedEncoding(f"Content-Encoding {quoted(encoding)} is not supported. Send plain JSON.")
    _check_size(int(request.headers.get("content-length", 0)))
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        _check_size(size := size + len(chunk))
    return b"".join(chunks)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLarge(f"The body is larger than {megabytes(MAX_BODY_BYTES)}.")


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def error_response(error: TrunklineError) -> Response:
    report = report_for(error)
    return Refusal(report.status, report.code, str(error), report.headers)


class LeftOutNotice:
    """Names what the model does not get: in a header of each answer, and in the log the first time."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def headers(self, left_out: Set[str]) -> dict[str, str]:
        names = [quote(name, safe="")[:_MAX_NAME_LENGTH] for name in sorted(left_out)[:_MAX_NAMES]]
        for name in names:
            if name not in self._logged and len(self._logged) < _MAX_NAMES:
                self._logged.add(name)
                logger.warning("Requests hold %r, which is not served. The model does not get it.", name)
        return {LEFT_OUT_HEADER: ", ".join(names)} if names else {}
