"""The `/v1/responses` routes."""

from fastapi import APIRouter, Request, Response, WebSocket

from trunkline_edge.apis.fields import Json
from trunkline_edge.apis.responses.creation import create, read_request
from trunkline_edge.apis.responses.encoder import ResponseEncoder
from trunkline_edge.apis.responses.input_cache import InputCache
from trunkline_edge.apis.responses.item_arrays import input_array
from trunkline_edge.apis.responses.memory import ResponseHistory
from trunkline_edge.apis.responses.stored import listed_items, stored_router
from trunkline_edge.apis.responses.websocket import ResponsesSocket
from trunkline_edge.core.request import Purpose
from trunkline_edge.dispatch import count_tokens, dispatch
from trunkline_edge.http.bodies import LeftOutNotice, json_response, read_body, tenant_of, while_connected
from trunkline_edge.http.direct_route import DirectRoute
from trunkline_edge.http.turn_response import Dialect, TurnResponse
from trunkline_edge.services import Services


class _CompactionEncoder(ResponseEncoder):
    """Encodes a compaction: the user's and system's messages, then a summary of the rest."""

    def __init__(self, items: list[Json]) -> None:
        super().__init__({})
        self._kept = [
            item
            for item in items
            if item["type"] == "message" and item.get("role") not in (None, "assistant")
        ]

    def result(self) -> Json:
        response = super().result()
        shared = {key: response.get(key) for key in ("id", "created_at", "usage")}
        return shared | {"object": "response.compaction", "output": self._kept + response["output"]}


def responses_router(services: Services) -> APIRouter:
    router = APIRouter(route_class=DirectRoute)
    notice, inputs = LeftOutNotice(), InputCache()

    def history_of(http: Request) -> ResponseHistory:
        return ResponseHistory(services.store, inputs, tenant_of(http))

    @router.post("/v1/responses")
    async def create_response(http: Request) -> Response:
        body = await read_body(http)
        creation = await create(services, body, http.headers, history_of(http), while_connected(http))
        return TurnResponse(
            creation.events,
            creation.encoder,
            Dialect(has_failed_results=True),
            stream=creation.stream,
            headers=lambda: notice.headers(creation.left_out),
            stopping=services.stopping,
        )

    @router.websocket("/v1/responses")
    async def create_responses(socket: WebSocket) -> None:
        await ResponsesSocket(socket, services, notice, inputs).serve()

    @router.post("/v1/responses/input_tokens")
    async def count_input_tokens(http: Request) -> Response:
        request, _ = await read_request(await read_body(http), http.headers, history_of(http))
        async with while_connected(http):
            count = await count_tokens(services, request.turn, tenant_of(http))
        answer = {"object": "response.input_tokens", "input_tokens": count.input_tokens}
        return json_response(answer, headers=count.headers | notice.headers(count.left_out))

    @router.post("/v1/responses/compact")
    async def compact_conversation(http: Request) -> Response:
        request, loaded = await read_request(await read_body(http), http.headers, history_of(http))
        request.turn.purpose = Purpose.COMPACT
        turn = await dispatch(services, request.turn, tenant_of(http), while_connected(http))
        return TurnResponse(
            turn.events,
            _CompactionEncoder(listed_items(input_array(loaded.body))),
            Dialect(),
            stream=False,
            headers=lambda: notice.headers(turn.left_out),
            stopping=services.stopping,
        )

    router.include_router(stored_router(services.store))
    return router
