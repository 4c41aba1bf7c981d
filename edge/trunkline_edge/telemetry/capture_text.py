"""A capture as its readers get it: the page, `logs --prompts`, and a file for `explain`."""

import msgspec

from trunkline_edge.telemetry.captures import CapturedRequest

CAPTURE_OBJECT = "trunkline.capture"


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


class RequestText(RequestSummary, tag=CAPTURE_OBJECT, tag_field="object"):
    """A captured request, whole."""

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


def summary_of(request: CapturedRequest) -> RequestSummary:
    model = request.generations[-1].model if request.generations else ""
    return RequestSummary(request.number, request.id, request.api, request.started, model, request.outcome)


def text_of(request: CapturedRequest) -> RequestText:
    bodies = [_text(body) for body in request.bodies]
    return RequestText(
        **msgspec.structs.asdict(summary_of(request)),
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
