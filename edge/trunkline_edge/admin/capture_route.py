"""`/capture`: starts, reads and erases the capture of the caller's own requests."""

import time

import msgspec
from fastapi import APIRouter, Request, Response

from trunkline_edge.core.errors import NotFound, quoted
from trunkline_edge.core.json_body import decode_body
from trunkline_edge.http.bodies import NOT_CACHED, caller_of, json_response, read_body, tenant_of
from trunkline_edge.telemetry.captures import READING_SECONDS, CapturedRequest, CaptureLimits, Captures


class CallText(msgspec.Struct):
    name: str
    arguments: str


class GenerationText(msgspec.Struct):
    model: str
    # Empty for a local model.
    upstream: str
    prompt: str
    reply: str


class RequestSummary(msgspec.Struct):
    number: int
    id: str
    api: str
    started: float
    model: str
    outcome: str


class RequestText(RequestSummary, tag="trunkline.capture", tag_field="object"):
    """A captured request, whole. `trunkline explain` takes a file of it."""

    body: str
    # The body with the stored items that it refers to, if it refers to any.
    expanded_body: str | None
    generations: list[GenerationText]
    calls: list[CallText]
    error: str
    # The capture ran out of room, so some text is missing.
    is_cut: bool


class CaptureState(msgspec.Struct):
    now: float
    key: str
    is_on: bool = False
    # These three are None if there is no capture.
    max_requests: int | None = None
    ends: float | None = None
    erased: float | None = None
    requests: list[RequestSummary] = []


def capture_router(captures: Captures) -> APIRouter:
    router = APIRouter(prefix="/capture")

    @router.get("")
    async def state(http: Request) -> Response:
        answer = CaptureState(time.time(), caller_of(http).name)
        if capture := captures.of(tenant_of(http)):
            answer.is_on, answer.max_requests = capture.is_on, capture.max_requests
            answer.ends, answer.erased = capture.ends, capture.ends + READING_SECONDS
            answer.requests = [_summary(request) for request in capture.requests]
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
                return json_response(_whole(request), headers=NOT_CACHED)
        raise NotFound(f"This API key's capture has no request {quoted(number)}.")

    return router


def _summary(request: CapturedRequest) -> RequestSummary:
    model = request.generations[-1].model if request.generations else ""
    return RequestSummary(request.number, request.id, request.api, request.started, model, request.outcome)


def _whole(request: CapturedRequest) -> RequestText:
    bodies = [_text(body) for body in request.bodies]
    return RequestText(
        **msgspec.structs.asdict(_summary(request)),
        body=bodies[0] if bodies else "",
        expanded_body=bodies[-1] if len(bodies) > 1 else None,
        generations=[
            GenerationText(each.model, each.upstream, _text(each.prompt), _text(each.reply))
            for each in request.generations
        ],
        calls=[CallText(_text(name), _text(arguments)) for name, arguments in request.calls],
        error=_text(request.error),
        is_cut=request.is_cut,
    )


def _text(kept: bytes | bytearray) -> str:
    """A reply may end within a character, and so may a text that was cut."""
    return kept.decode(errors="replace")
