"""The protocols that the turn loop depends on: the toolbroker, its MCP servers, and a model."""

from collections.abc import AsyncGenerator, Sequence, Set
from typing import Protocol, TypeGuard

from trunkline_protos.conversation_pb2 import Conversation, Event
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_protos.toolbroker_pb2 import (
    CallRequest,
    CallResponse,
    ListToolsResponse,
    OfferRequest,
    OfferResponse,
    ResolveRequest,
    ResolveResponse,
    ServerChoice,
    SettleApprovalsRequest,
)


class Broker(Protocol):
    """The calls of toolbroker.proto that deal with names. Failures are TrunklineErrors."""

    async def offer(self, request: OfferRequest) -> OfferResponse: ...

    async def resolve(self, request: ResolveRequest) -> ResolveResponse: ...


class ToolServers(Protocol):
    """The calls of toolbroker.proto that reach MCP servers."""

    async def list_tools(self, server: ServerChoice) -> ListToolsResponse: ...

    async def call(self, request: CallRequest) -> CallResponse: ...

    async def ask_approval(self, request: CallRequest) -> str: ...

    async def settle_approvals(self, request: SettleApprovalsRequest) -> Sequence[str]: ...


class Model(Protocol):
    """A model that can run a turn, on local workers or on an upstream."""

    def left_out(self, conversation: Conversation) -> Set[str]:
        """The types of the hosted tools and items that this model will not get."""

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Sequence[Event], None]:
        """Yields the events that are ready together. Closing it stops the work."""


class LocalModel(Model, Protocol):
    """A model on our workers, which also take `prefill_only`."""

    async def count_tokens(self, request: GenerateRequest) -> int: ...


def is_local(model: Model) -> TypeGuard[LocalModel]:
    """`isinstance` would gather the protocol's members anew on each call."""
    return hasattr(model, "count_tokens")
