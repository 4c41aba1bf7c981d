"""`/capture`: starts, reads and erases the capture of the caller's own requests."""

import time

from fastapi import APIRouter, Request, Response

from trunkline_edge.core.errors import NotFound, quoted
from trunkline_edge.core.json_body import decode_body
from trunkline_edge.http.bodies import NOT_CACHED, caller_of, json_response, read_body, tenant_of
from trunkline_edge.telemetry.capture_text import CaptureState, summary_of, text_of
from trunkline_edge.telemetry.captures import READING_SECONDS, CaptureLimits, Captures


def capture_router(captures: Captures) -> APIRouter:
    router = APIRouter(prefix="/capture")

    @router.get("")
    async def state(http: Request) -> Response:
        answer = CaptureState(time.time(), caller_of(http).name)
        if capture := captures.of(tenant_of(http)):
            answer.is_on, answer.max_requests = capture.is_on, capture.max_requests
            answer.ends, answer.erased = capture.ends, capture.ends + READING_SECONDS
            answer.requests = [summary_of(request) for request in capture.requests]
        return json_response(answer, headers=NOT_CACHED)

    @router.post("")
    async def start(http: Request) -> Response:
        captures.start(tenant_of(http), decode_body(await read_body(http), CaptureLimits))
        return await state(http)

    @router.delete("")
    async def erase(http: Request) -> Response:
        captures.erase(tenant_of(http))
        return await state(http)

    @router.get("/{number}")
    async def read(number: str, http: Request) -> Response:
        capture = captures.of(tenant_of(http))
        for request in capture.requests if capture else ():
            if str(request.number) == number:
                return json_response(text_of(request), headers=NOT_CACHED)
        raise NotFound(f"This API key's capture has no request {quoted(number)}.")

    return router
