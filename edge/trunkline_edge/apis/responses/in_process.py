"""Answers a request with no server, by the decoder, turn loop and encoder that serve."""

from typing import Any

from trunkline_edge.apis.responses.decoder import decode_request
from trunkline_edge.apis.responses.encoder import ResponseEncoder
from trunkline_edge.offers import Offers
from trunkline_edge.seams import Broker, Model
from trunkline_edge.turn import run_turn


async def respond(body: bytes, broker: Broker, model: Model) -> dict[str, Any]:
    """The response object for that request body. Raises a TrunklineError where the server reports one."""
    request = decode_request(body)
    encoder = ResponseEncoder(request.echo)
    async for events in run_turn(request.conversation, Offers(broker), model):
        encoder.encode(events)
    return encoder.result()
