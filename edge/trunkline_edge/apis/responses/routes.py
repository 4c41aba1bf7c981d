"""`/v1/responses` over HTTP."""

import re
from collections.abc import Mapping

from fastapi import APIRouter, Request, Response

from trunkline_edge.apis.responses.decoder import decode_request
from trunkline_edge.apis.responses.encoder import ResponseEncoder
from trunkline_edge.dispatch import dispatch
from trunkline_edge.http_io import LeftOutNotice, read_decoded
from trunkline_edge.refusals import Refusal
from trunkline_edge.reply import Delivery, TurnReply
from trunkline_edge.services import Services

_OTHER_THAN_A_TURN = re.compile(r'"request_kind"\s*:\s*"(?!turn")')


def _is_automatic(headers: Mapping[str, str]) -> bool:
    """Codex says in headers that a request is a sub-agent's, or its own, such as a compaction."""
    is_sub_agent = "x-codex-parent-thread-id" in headers or "x-openai-subagent" in headers
    return is_sub_agent or bool(_OTHER_THAN_A_TURN.search(headers.get("x-codex-turn-metadata", "")))


def responses_router(services: Services) -> APIRouter:
    router = APIRouter()
    notice = LeftOutNotice()

    @router.post("/v1/responses")
    async def create_response(http: Request) -> Response:
        request = await read_decoded(http, decode_request)
        request.turn.conversation.hints.is_automatic = _is_automatic(http.headers)
        turn = await dispatch(services, request.turn, http.headers.get("thread-id"))
        return TurnReply(
            turn.events,
            ResponseEncoder(request.echo),
            Delivery(has_failed_results=True),
            stream=request.stream,
            headers=notice.headers(turn.left_out),
            stopping=services.stopping,
        )

    @router.get("/v1/responses")
    async def decline_websocket(http: Request) -> Response:
        if "upgrade" not in http.headers:
            return Refusal(405, "method_not_allowed", "Send a POST.", {"allow": "POST"})
        # Codex turns to HTTP at once on a 426. Other statuses cost it seven attempts.
        message = "WebSocket is not supported. Send a POST."
        return Refusal(426, "websocket_not_supported", message, {"connection": "close"})

    return router
