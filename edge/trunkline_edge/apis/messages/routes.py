"""The `/v1/messages` routes."""

from fastapi import APIRouter, Request, Response

from trunkline_edge.apis.authorship import mark_if_automatic
from trunkline_edge.apis.mcp_steps import keep_answer_parsable
from trunkline_edge.apis.messages.decoder import decode_request
from trunkline_edge.apis.messages.encoder import MessageEncoder
from trunkline_edge.dispatch import count_tokens, dispatch
from trunkline_edge.http.bodies import LeftOutNotice, json_response, read_decoded, tenant_of, while_connected
from trunkline_edge.http.direct_route import DirectRoute
from trunkline_edge.http.turn_response import Dialect, TurnResponse
from trunkline_edge.services import Services
from trunkline_runtime.errors import InvalidRequest


def messages_router(services: Services) -> APIRouter:
    router = APIRouter(route_class=DirectRoute)
    notice = LeftOutNotice()

    @router.post("/v1/messages")
    async def create_message(http: Request) -> Response:
        request = await read_decoded(http, decode_request)
        if request.ends_with_assistant:
            raise InvalidRequest(
                "Prefilling the answer is not supported. End `messages` with a user's message."
            )
        mark_if_automatic(request.turn.conversation, http.headers)
        turn = await dispatch(services, request.turn, tenant_of(http), while_connected(http))
        return TurnResponse(
            keep_answer_parsable(request.turn, turn.events),
            MessageEncoder(request.turn.model),
            Dialect(),
            stream=request.stream,
            headers=lambda: notice.headers(turn.left_out),
            stopping=services.stopping,
        )

    @router.post("/v1/messages/count_tokens")
    async def count_message_tokens(http: Request) -> Response:
        request = await read_decoded(http, decode_request)
        async with while_connected(http):
            count = await count_tokens(services, request.turn, tenant_of(http))
        return json_response(
            {"input_tokens": count.input_tokens}, headers=count.headers | notice.headers(count.left_out)
        )

    return router
