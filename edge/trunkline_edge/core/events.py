"""The events that the turn loop yields to an API's encoder. A turn ends with Finished, or raises."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from enum import Enum

from trunkline_edge.core.mcp_result import Outcome
from trunkline_edge.core.web_search import Source
from trunkline_protos.conversation_pb2 import ItemEnd, Logprobs, SummaryDelta, ToolCall, Usage
from trunkline_protos.toolbroker_pb2 import ServerTool


@dataclass(slots=True)
class Accepted:
    """The model has accepted the request. It is sent again for each round, and closes any open item."""

    # The display name of the worker or upstream.
    worker: str


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class TextDelta:
    text: str


@dataclass(slots=True)
class Vector:
    """An input's embedding, as little-endian 32-bit floats."""

    floats: bytes


@dataclass(slots=True)
class Annotation:
    """A citation in the open message, as the Responses API writes it."""

    json: str


@dataclass(slots=True)
class HostedItem:
    """An item from a hosted tool, such as the upstream's web search, in the Responses API's format."""

    json: str


@dataclass(slots=True)
class Repaired:
    """The toolbroker repaired the next call's name or arguments. Only the monitor and metrics show this."""

    written_name: str
    # The tool's name as it was offered to the model.
    name: str
    has_new_arguments: bool


@dataclass(slots=True)
class ListingTools:
    server: str


@dataclass(slots=True)
class ToolsListed:
    server: str
    tools: Sequence[ServerTool]
    error: str


@dataclass(slots=True)
class ServerCall:
    """A server-side tool call has begun. Results follow in the calls' order, unless the turn fails."""

    # The namespace is the MCP server's label, or empty if the name matched no tool.
    call: ToolCall
    approval_id: str = ""
    # Set if the call is refused: the reason, which becomes its error result.
    problem: str = ""
    # The model made it together with the next server-side call.
    is_parallel_with_next: bool = False


@dataclass(slots=True)
class ServerResult:
    call_id: str
    outcome: Outcome


@dataclass(slots=True)
class SearchCall(ServerCall):
    """A web search has begun. Unlike any other server-side call, it leaves a failed turn safe to retry."""


@dataclass(slots=True)
class SearchResult(ServerResult):
    sources: Sequence[Source] = ()
    # Anthropic's word for the error, if the outcome is one.
    error_code: str = "unavailable"


@dataclass(slots=True)
class ApprovalRequest:
    """A call that runs once a later request approves it. Its `call_id` is the approval's id."""

    call: ToolCall


class Ending(Enum):
    COMPLETE = "complete"
    MAX_OUTPUT_TOKENS = "max_output_tokens"
    CONTENT_FILTER = "content_filter"


@dataclass(slots=True)
class Finished:
    usage: Usage
    ending: Ending
    # See Finish in conversation.proto for these two.
    stop_sequence: str = ""
    cache_break: str = ""


# A ToolCall is run by the client. It is complete, and has the declared name and a call id.
TurnEvent = (
    Accepted
    | ReasoningDelta
    | SummaryDelta
    | TextDelta
    | Vector
    | Logprobs
    | Annotation
    | ItemEnd
    | HostedItem
    | Repaired
    | ToolCall
    | ListingTools
    | ToolsListed
    | ServerCall
    | ServerResult
    | ApprovalRequest
    | Finished
)
# A running turn: each batch holds the events that were ready together.
TurnBatches = AsyncGenerator[list[TurnEvent], None]
