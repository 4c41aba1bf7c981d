"""What each API decodes a request to."""

from dataclasses import dataclass, field

from trunkline_edge.server_tools.entries import ServerToolsRequest
from trunkline_protos.conversation_pb2 import Conversation


@dataclass(frozen=True)
class TurnRequest:
    model: str
    conversation: Conversation
    server_tools: ServerToolsRequest = field(default_factory=ServerToolsRequest)
    # The types of the tools, items and parts that no model gets.
    left_out: set[str] = field(default_factory=set)
