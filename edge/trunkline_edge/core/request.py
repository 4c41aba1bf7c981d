"""TurnRequest, the common type that every API decodes a request to."""

from dataclasses import dataclass, field
from enum import Enum, auto

from trunkline_edge.core.mcp_request import ServerToolsRequest
from trunkline_protos.conversation_pb2 import Conversation


class Purpose(Enum):
    ANSWER = auto()
    # Warm the KV cache: prefill the prompt, and decode nothing.
    PREWARM = auto()
    COMPACT = auto()
    # A plain completion, or embeddings.
    PLAIN = auto()


@dataclass
class TurnRequest:
    model: str
    conversation: Conversation
    server_tools: ServerToolsRequest = field(default_factory=ServerToolsRequest)
    # The fields, and the types of tools, items and parts, that the decoder dropped.
    left_out: set[str] = field(default_factory=set)
    # A Chat client's fields that the decoder does not know, as JSON. A Chat upstream may know them.
    extra_fields: dict[str, bytes] = field(default_factory=dict)
    # The API's name for a part that holds a file, if the conversation has one.
    file_part_type: str | None = None
    # It spares most requests a pass over their history.
    has_hosted_items: bool = False
    purpose: Purpose = Purpose.ANSWER
    # Identifies the conversation, so that the router keeps it on one worker.
    thread_id: str | None = None
