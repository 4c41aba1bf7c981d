"""Starts a response from a request body. The HTTP and WebSocket routes share it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from trunkline_edge.apis.authorship import mark_if_automatic
from trunkline_edge.apis.responses import wire
from trunkline_edge.apis.responses.decoder import DecodedResponsesRequest, decode_parsed
from trunkline_edge.apis.responses.encoder import ResponseEncoder
from trunkline_edge.apis.responses.memory import LoadedHistory, ResponseHistory
from trunkline_edge.apis.responses.saving import ResponseSaver
from trunkline_edge.core.events import TurnBatches
from trunkline_edge.core.thread_offload import HEAVY_BYTES, off_loop_if
from trunkline_edge.dispatch import ClientWatch, dispatch
from trunkline_edge.http.bodies import admit_body
from trunkline_edge.services import Services
from trunkline_protos.conversation_pb2 import Conversation

_OTHER_THAN_A_TURN = re.compile(r'"request_kind"\s*:\s*"(?!turn")')
_SHOWN_AS_A_USER_MESSAGE = ("agent_message", "compaction")


@dataclass(frozen=True)
class Creation:
    """A response that has started: its events, and the encoder for them."""

    events: TurnBatches
    encoder: ResponseEncoder
    stream: bool
    left_out: set[str]


async def read_request(
    body: bytes, headers: Mapping[str, str], history: ResponseHistory
) -> tuple[DecodedResponsesRequest, LoadedHistory]:
    """Decodes a request, after loading the earlier responses and items that it refers to."""
    given = parsed = await history.parse(body)
    loaded = await history.load(given)
    if loaded.body is not body:
        await admit_body(loaded.body)
        parsed = await history.parse(loaded.body)
    request = await off_loop_if(len(parsed.body) > HEAVY_BYTES, decode_parsed, parsed)
    request.turn.thread_id = headers.get("thread-id")
    _mark_if_automatic(request.turn.conversation, headers, given.request)
    return request, loaded


def _mark_if_automatic(conversation: Conversation, headers: Mapping[str, str], request: wire.Request) -> None:
    """Reads Codex's marks, in the headers or the body, for sub-agent and housekeeping requests."""
    said = {**headers, **request.client_metadata} if isinstance(request.client_metadata, dict) else headers
    last = request.input[-1].type if isinstance(request.input, list) and request.input else None
    is_no_turn = _OTHER_THAN_A_TURN.search(str(said.get("x-codex-turn-metadata")))
    conversation.hints.is_automatic = bool(is_no_turn) or last in _SHOWN_AS_A_USER_MESSAGE
    mark_if_automatic(conversation, said)


async def create(
    services: Services,
    body: bytes,
    headers: Mapping[str, str],
    history: ResponseHistory,
    client: ClientWatch | None = None,
) -> Creation:
    request, loaded = await read_request(body, headers, history)
    turn = await dispatch(services, request.turn, history.tenant, client)
    if request.echo["store"]:
        # The turn has not started, so no upstream is paid for an answer that would be lost.
        await services.store.check(len(loaded.own or body))
    encoder, events = ResponseEncoder(request.echo), turn.events
    if request.echo["store"] or history.holds_latest:
        events = ResponseSaver(encoder, history, loaded, services.stopping).passing(events)
    return Creation(events, encoder, request.stream, turn.left_out)
