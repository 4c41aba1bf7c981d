"""`/v1/responses` over HTTP."""

from fastapi import APIRouter, Request, Response

from trunkline_edge.apis.responses.decoder import DecodedRequest, decode_request
from trunkline_edge.apis.responses.encoder import ResponseEncoder
from trunkline_edge.heavy_work import HEAVY_BYTES, off_loop_if
from trunkline_edge.http_io import LeftOutNotice, read_body, refusal
from trunkline_edge.reply import TurnReply
from trunkline_edge.services import Services
from trunkline_edge.turn import run_turn


async def _decoded(body: bytes) -> DecodedRequest:
    return await off_loop_if(len(body) > HEAVY_BYTES, decode_request, body)


def responses_router(services: Services) -> APIRouter:
    router = APIRouter()
    notice = LeftOutNotice()

    @router.post("/v1/responses")
    async def create_response(http: Request) -> Response:
        request = await _decoded(await read_body(http))
        model = services.workers.model(
            request.model, http.headers.get("thread-id") or request.prompt_cache_key
        )
        return TurnReply(
            run_turn(request.conversation, services.offers, model),
            ResponseEncoder(request.echo),
            stream=request.stream,
            headers=notice.headers(request.left_out),
            stopping=services.stopping,
        )

    @router.get("/v1/responses")
    async def decline_websocket(http: Request) -> Response:
        if "upgrade" not in http.headers:
            return refusal(405, "method_not_allowed", "Send a POST.", {"allow": "POST"})
        # Codex turns to HTTP at once on a 426. Other statuses cost it seven attempts.
        message = "WebSocket is not supported. Send a POST."
        return refusal(426, "websocket_not_supported", message, {"connection": "close"})

    return router
