"""The edge's gRPC client for the toolbroker."""

import asyncio
from typing import TypeVar

import grpc

from trunkline_edge.core.errors import BrokerUnavailable
from trunkline_edge.core.grpc_channel import PROBE_INTERVAL_SECONDS, ServiceChannel
from trunkline_protos.toolbroker_pb2 import (
    AskApprovalRequest,
    CallRequest,
    CallResponse,
    ListToolsRequest,
    ListToolsResponse,
    OfferRequest,
    OfferResponse,
    ReconnectRequest,
    ResolveRequest,
    ResolveResponse,
    ServerChoice,
    ServersRequest,
    ServersResponse,
    SettleApprovalsRequest,
)
from trunkline_protos.toolbroker_pb2_grpc import ToolbrokerStub
from trunkline_runtime.config import Config
from trunkline_runtime.errors import Unavailable
from trunkline_runtime.rpc import errors_from_statuses

# A request that crashes the toolbroker must not do so again and again.
MAX_TRIES = 3

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class RemoteBroker:
    def __init__(self, address: str, config: Config) -> None:
        self.connection = ServiceChannel("toolbroker", address, config)
        self._stub = ToolbrokerStub(self.connection.channel)

    async def watch(self) -> None:
        # The probe is a real call, since the health service answers even if the secret is wrong.
        await self.connection.watch(lambda: self._once(self._stub.Offer, OfferRequest()))

    async def offer(self, request: OfferRequest) -> OfferResponse:
        return await self._across_restarts(self._stub.Offer, request)

    async def resolve(self, request: ResolveRequest) -> ResolveResponse:
        return await self._across_restarts(self._stub.Resolve, request)

    async def list_tools(self, server: ServerChoice) -> ListToolsResponse:
        return await self._across_restarts(self._stub.ListTools, ListToolsRequest(server=server))

    async def call(self, request: CallRequest) -> CallResponse:
        """Runs an MCP tool. The call is never retried, since the tool may have side effects."""
        await self.connection.until_restarted()
        return await self._once(self._stub.Call, request)

    async def ask_approval(self, request: CallRequest) -> str:
        # A retry may leave a second record, which cannot be approved, since nobody learns its id.
        answer = await self._across_restarts(self._stub.AskApproval, AskApprovalRequest(call=request))
        return answer.approval_id

    async def settle_approvals(self, request: SettleApprovalsRequest) -> list[str]:
        """Spends the declined approvals. Returns the ids whose calls an earlier request may have run."""
        return list((await self._across_restarts(self._stub.SettleApprovals, request)).may_have_run)

    async def servers(self) -> ServersResponse:
        return await self._once(self._stub.Servers, ServersRequest())

    async def reconnect(self, label: str) -> ServersResponse:
        return await self._once(self._stub.Reconnect, ReconnectRequest(label=label))

    async def _across_restarts(
        self, method: "grpc.aio.UnaryUnaryMultiCallable[_Request, _Response]", request: _Request
    ) -> _Response:
        """Makes a call that is safe to repeat. It waits for a toolbroker that is restarting."""
        for _ in range(MAX_TRIES - 1):
            await self.connection.until_restarted()
            try:
                return await self._once(method, request)
            except Unavailable:
                await asyncio.sleep(PROBE_INTERVAL_SECONDS)  # so that the channel notices the failure too
                if not self.connection.is_restarting:
                    raise
        await self.connection.until_restarted()
        return await self._once(method, request)

    async def _once(
        self, method: "grpc.aio.UnaryUnaryMultiCallable[_Request, _Response]", request: _Request
    ) -> _Response:
        try:
            with errors_from_statuses(self.connection.service):
                return await method(request, metadata=self.connection.metadata)
        except Unavailable as error:
            raise BrokerUnavailable(str(error)) from error.__cause__
