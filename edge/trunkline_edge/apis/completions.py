"""The `/v1/completions` route: plain text, and fill-in-the-middle."""

import time
from collections.abc import Iterable
from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response

from trunkline_edge.apis import fields
from trunkline_edge.apis.chat.decoder import DecodedChatRequest
from trunkline_edge.apis.chat.encoder import FINISH_REASONS, error_chunk, usage_fields
from trunkline_edge.apis.chat.routes import DIALECT
from trunkline_edge.apis.chat.wire import StreamOptions
from trunkline_edge.apis.fields import Json
from trunkline_edge.apis.inputs import Inputs, decode_inputs, plain_turn
from trunkline_edge.core.events import Finished, TextDelta, TurnEvent
from trunkline_edge.core.ids import new_id
from trunkline_edge.core.json_body import decode_body
from trunkline_edge.dispatch import dispatch
from trunkline_edge.http.bodies import LeftOutNotice, read_decoded, tenant_of
from trunkline_edge.http.direct_route import DirectRoute
from trunkline_edge.http.streaming import Events
from trunkline_edge.http.turn_response import TurnResponse
from trunkline_edge.services import Services
from trunkline_protos.conversation_pb2 import Completion, Conversation
from trunkline_runtime.errors import InvalidRequest, TrunklineError

REFUSED = {"logprobs": "Chat Completions has them."}
# This is OpenAI's default.
_MAX_TOKENS = 16


class CompletionRequest(fields.OpenAiSampling):
    prompt: Inputs
    model: str = ""
    suffix: str | None = None
    max_tokens: fields.TokenLimit | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # Clients of other servers write -1 for no limit.
    top_k: Annotated[int, msgspec.Meta(ge=-1, lt=2**32)] | None = None
    # These unsupported fields are decoded only so that setting one gives an error.
    n: int | None = None
    best_of: int | None = None
    logprobs: int | bool | None = None


def decode_request(body: bytes) -> DecodedChatRequest:
    request = decode_body(body, CompletionRequest)
    fields.refuse_if_set(request, REFUSED)
    if not {request.n, request.best_of} <= {None, 1}:
        raise InvalidRequest(
            "`n` and `best_of` other than 1 are not supported. Send a request for each answer."
        )
    [prompt] = decode_inputs(request.prompt, "prompt", limit=1)
    if prompt.tokens and request.suffix is not None:
        raise InvalidRequest("With a `suffix`, the `prompt` must be text.")
    top_k = request.top_k and max(request.top_k, 0)
    conversation = Conversation(
        completion=Completion(prompt=prompt, suffix=request.suffix),
        sampling=request.sampling(top_k, request.max_tokens or _MAX_TOKENS, None),
    )
    streams_usage = bool(request.stream_options and request.stream_options.include_usage)
    turn = plain_turn(request.model, conversation, body, request)
    return DecodedChatRequest(turn, bool(request.stream), streams_usage)


class CompletionEncoder:
    def __init__(self, model: str, streams_usage: bool) -> None:
        name = new_id("cmpl").replace("_", "-")
        self._head: Json = {
            "id": name,
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._streams_usage = streams_usage
        self._deltas: list[str] = []
        self._finish_reason = "stop"
        self._usage: Json = {}

    def start(self) -> Events:
        return []

    def keep_alive(self) -> Events:
        return [self._completion("")]

    def encode(self, events: Iterable[TurnEvent]) -> Events:
        chunks = []
        for event in events:
            if isinstance(event, TextDelta):
                self._deltas.append(event.text)
                chunks.append(self._completion(event.text))
            elif isinstance(event, Finished):
                self._finish_reason = FINISH_REASONS.get(event.ending, "stop")
                self._usage = {"usage": usage_fields(event.usage)}
                chunks.append(self._completion("", self._finish_reason))
                if self._streams_usage:
                    chunks.append(self._head | {"choices": []} | self._usage)
        return chunks

    def fail(self, error: TrunklineError) -> Events:
        return [error_chunk(error)]

    def result(self) -> Json:
        return self._completion("".join(self._deltas), self._finish_reason) | self._usage

    def _completion(self, text: str, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish_reason}
        return self._head | {"choices": [choice]}


def completions_router(services: Services) -> APIRouter:
    router = APIRouter(route_class=DirectRoute)
    notice = LeftOutNotice()

    @router.post("/v1/completions")
    async def create_completion(http: Request) -> Response:
        request = await read_decoded(http, decode_request)
        turn = await dispatch(services, request.turn, tenant_of(http))
        return TurnResponse(
            turn.events,
            CompletionEncoder(request.turn.model, request.streams_usage),
            DIALECT,
            stream=request.stream,
            headers=lambda: notice.headers(turn.left_out),
            stopping=services.stopping,
        )

    return router
