"""The toolbroker over gRPC."""

from pathlib import Path

from trunkline_edge.link import Link
from trunkline_protos.toolbroker_pb2 import OfferRequest, OfferResponse, ResolveRequest, ResolveResponse
from trunkline_protos.toolbroker_pb2_grpc import ToolbrokerStub
from trunkline_runtime.rpc import errors_from_statuses


class RemoteBroker:
    def __init__(self, address: str, state_dir: Path) -> None:
        self.link = Link("toolbroker", address, state_dir)
        self._stub = ToolbrokerStub(self.link.channel)

    async def watch(self) -> None:
        # Not the health service, which would answer a caller with the wrong secret too.
        await self.link.watch(lambda: self.offer(OfferRequest()))

    async def offer(self, request: OfferRequest) -> OfferResponse:
        with errors_from_statuses(self.link.service):
            return await self._stub.Offer(request, metadata=self.link.metadata)

    async def resolve(self, request: ResolveRequest) -> ResolveResponse:
        with errors_from_statuses(self.link.service):
            return await self._stub.Resolve(request, metadata=self.link.metadata)
