"""The `/v1/embeddings` route."""

import base64
import math
from array import array
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Request, Response

from trunkline_edge.apis.fields import Json
from trunkline_edge.apis.inputs import Inputs, decode_inputs, plain_turn
from trunkline_edge.core.events import Finished, TurnEvent, Vector
from trunkline_edge.core.json_body import decode_body
from trunkline_edge.core.limits import MAX_EMBEDDING_INPUTS
from trunkline_edge.core.request import TurnRequest
from trunkline_edge.dispatch import dispatch
from trunkline_edge.http.bodies import LeftOutNotice, read_decoded, tenant_of
from trunkline_edge.http.direct_route import DirectRoute
from trunkline_edge.http.streaming import Events
from trunkline_edge.http.turn_response import Dialect, TurnResponse
from trunkline_edge.services import Services
from trunkline_protos.conversation_pb2 import Conversation, Embedding
from trunkline_runtime.errors import InvalidRequest, TrunklineError


class EmbeddingRequest(msgspec.Struct):
    input: Inputs
    model: str = ""
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None


def decode_request(body: bytes) -> TurnRequest:
    request = decode_body(body, EmbeddingRequest)
    inputs = decode_inputs(request.input, "input", MAX_EMBEDDING_INPUTS)
    for index, each in enumerate(inputs):
        if not each.ByteSize():
            raise InvalidRequest(f"Input {index} is empty.")
    as_base64 = request.encoding_format == "base64"
    embedding = Embedding(inputs=inputs, dimensions=request.dimensions or 0, as_base64=as_base64)
    return plain_turn(request.model, Conversation(embedding=embedding), body, request)


class EmbeddingEncoder:
    """Encodes each vector as it comes, so a large answer never stalls the event loop. It has no stream."""

    def __init__(self, model: str, wanted: Embedding) -> None:
        self._model = model
        self._dimensions = wanted.dimensions
        self._as_base64 = wanted.as_base64
        self._data: list[Json] = []
        self._num_tokens = 0

    def encode(self, events: Iterable[TurnEvent]) -> Events:
        for event in events:
            if isinstance(event, Vector):
                vector = self._shortened(array("f", event.floats))
                value = base64.b64encode(vector).decode() if self._as_base64 else vector.tolist()
                encoded = msgspec.Raw(msgspec.json.encode(value))
                self._data.append({"object": "embedding", "index": len(self._data), "embedding": encoded})
            elif isinstance(event, Finished):
                self._num_tokens = event.usage.input_tokens
        return []

    def result(self) -> Json:
        usage = {"prompt_tokens": self._num_tokens, "total_tokens": self._num_tokens}
        return {"object": "list", "data": self._data, "model": self._model, "usage": usage}

    def start(self) -> Events:
        return []

    def keep_alive(self) -> Events:
        return []

    def fail(self, error: TrunklineError) -> Events:
        return []

    def _shortened(self, vector: "array[float]") -> "array[float]":
        """Keeps the first `dimensions` numbers, scaled to length 1, as OpenAI does."""
        if self._dimensions in (0, len(vector)):
            return vector
        if self._dimensions > len(vector):
            raise InvalidRequest(f"`dimensions` is {self._dimensions}, and the model has only {len(vector)}.")
        kept = vector[: self._dimensions]
        length = math.hypot(*kept) or 1
        return array("f", [number / length for number in kept])


def embeddings_router(services: Services) -> APIRouter:
    router = APIRouter(route_class=DirectRoute)
    notice = LeftOutNotice()

    @router.post("/v1/embeddings")
    async def create_embeddings(http: Request) -> Response:
        request = await read_decoded(http, decode_request)
        turn = await dispatch(services, request, tenant_of(http))
        return TurnResponse(
            turn.events,
            EmbeddingEncoder(request.model, request.conversation.embedding),
            Dialect(),
            stream=False,
            headers=lambda: notice.headers(turn.left_out),
            stopping=services.stopping,
        )

    return router
