"""Decodes the texts or token ids that /v1/completions and /v1/embeddings take, and their unknown fields."""

from typing import Annotated

import msgspec

from trunkline_edge.core.extra_fields import extra_fields, leave_out_fields
from trunkline_edge.core.request import Purpose, TurnRequest
from trunkline_protos.conversation_pb2 import Conversation, Input
from trunkline_runtime.errors import InvalidRequest

_Token = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
# One text, one text's tokens, or a list of either.
Inputs = str | list[str | _Token | list[_Token]]


def decode_inputs(given: Inputs, field: str, limit: int) -> list[Input]:
    entries = [given] if isinstance(given, str) else given
    if len(set(map(type, entries))) != 1:
        raise InvalidRequest(f"`{field}` must be a text, a list of tokens, or a list of one of those kinds.")
    if tokens := [entry for entry in entries if isinstance(entry, int)]:
        return [Input(tokens=tokens)]
    if len(entries) > limit:
        raise InvalidRequest(f"`{field}` has {len(entries)} entries; the limit is {limit}.")
    return [Input(tokens=each) if isinstance(each, list) else Input(text=str(each)) for each in entries]


def plain_turn(model: str, conversation: Conversation, body: bytes, request: msgspec.Struct) -> TurnRequest:
    turn = TurnRequest(model, conversation, purpose=Purpose.PLAIN)
    leave_out_fields(extra_fields(body, request, turn.left_out), turn.left_out)
    return turn
