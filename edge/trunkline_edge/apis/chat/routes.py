"""The `/v1/chat/completions` route."""

import msgspec
from fastapi import APIRouter, Request, Response

from trunkline_edge.apis.authorship import mark_if_automatic
from trunkline_edge.apis.chat.decoder import decode_request
from trunkline_edge.apis.chat.encoder import ChatEncoder
from trunkline_edge.apis.fields import Json
from trunkline_edge.apis.mcp_steps import keep_answer_parsable
from trunkline_edge.dispatch import dispatch
from trunkline_edge.http.bodies import LeftOutNotice, read_decoded, tenant_of, while_connected
from trunkline_edge.http.direct_route import DirectRoute
from trunkline_edge.http.turn_response import Dialect, TurnResponse
from trunkline_edge.services import Services


def _frame(chunk: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(chunk)


DIALECT = Dialect(frame=_frame, trailer=b"data: [DONE]\n\n")


def chat_router(services: Services) -> APIRouter:
    router = APIRouter(route_class=DirectRoute)
    notice = LeftOutNotice()

    @router.post("/v1/chat/completions")
    async def create_chat_completion(http: Request) -> Response:
        request = await read_decoded(http, decode_request)
        mark_if_automatic(request.turn.conversation, http.headers)
        turn = await dispatch(services, request.turn, tenant_of(http), while_connected(http))
        has_logprobs = request.turn.conversation.sampling.HasField("top_logprobs")
        return TurnResponse(
            keep_answer_parsable(request.turn, turn.events),
            ChatEncoder(request.turn.model, request.streams_usage, has_logprobs),
            DIALECT,
            stream=request.stream,
            headers=lambda: notice.headers(turn.left_out),
            stopping=services.stopping,
        )

    return router
