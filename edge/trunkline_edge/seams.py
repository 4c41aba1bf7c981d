"""What the turn loop needs (a broker and a model), and the events that it gives to an API's encoder."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Protocol

from trunkline_protos.conversation_pb2 import Event, ToolCall, Usage
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_protos.toolbroker_pb2 import OfferRequest, OfferResponse, ResolveRequest, ResolveResponse


class Broker(Protocol):
    """The calls of toolbroker.proto. Failures are TrunklineErrors."""

    async def offer(self, request: OfferRequest) -> OfferResponse: ...

    async def resolve(self, request: ResolveRequest) -> ResolveResponse: ...


class Model(Protocol):
    def generate(self, request: GenerateRequest) -> AsyncGenerator[Sequence[Event], None]:
        """Yields the events that are ready together. Closing it stops the work."""


@dataclass(slots=True)
class Accepted:
    """The model has taken the request. It comes again when a turn is continued, and ends any open item."""


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class TextDelta:
    text: str


@dataclass(slots=True)
class Finished:
    usage: Usage
    # The turn was stopped by the request's limit on output tokens.
    cut_off: bool


# A ToolCall is whole, and has the declared name and a call id. A turn that fails raises in place of Finished.
TurnEvent = Accepted | ReasoningDelta | TextDelta | ToolCall | Finished
