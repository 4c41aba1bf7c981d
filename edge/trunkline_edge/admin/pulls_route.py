"""`/local-models/pulls`: the downloads that the owner has `trunkline serve` make."""

from collections.abc import Awaitable
from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response

from trunkline_edge.core.grpc_channel import ServiceChannel
from trunkline_edge.core.json_body import decode_body
from trunkline_edge.http.bodies import caller_of, json_response, read_decoded
from trunkline_edge.workers.pool import WorkerPool
from trunkline_protos.pulls_pb2 import ListPullsRequest, Pull, PullRequest, PullsResponse
from trunkline_protos.pulls_pb2_grpc import PullerStub
from trunkline_runtime.errors import InvalidRequest
from trunkline_runtime.rpc import errors_from_statuses


class PullSource(msgspec.Struct, forbid_unknown_fields=True):
    source: Annotated[str, msgspec.Meta(max_length=500)]


def pulls_router(pool: WorkerPool) -> APIRouter:
    router = APIRouter(prefix="/local-models/pulls")

    def owners_channel(http: Request) -> ServiceChannel:
        caller_of(http).check_owner("pull models")
        if not pool.switchboard:
            raise InvalidRequest(
                "This edge runs no models itself. Run `trunkline pull` where the workers are."
            )
        return pool.switchboard.connection

    @router.get("")
    async def list_pulls(http: Request) -> Response:
        serve = owners_channel(http)
        return await _listed(PullerStub(serve.channel).ListPulls(ListPullsRequest(), metadata=serve.metadata))

    @router.post("")
    async def start(http: Request) -> Response:
        serve, request = owners_channel(http), await _read(http)
        return await _listed(PullerStub(serve.channel).StartPull(request, metadata=serve.metadata))

    @router.post("/cancel")
    async def cancel(http: Request) -> Response:
        serve, request = owners_channel(http), await _read(http)
        return await _listed(PullerStub(serve.channel).CancelPull(request, metadata=serve.metadata))

    return router


async def _read(http: Request) -> PullRequest:
    return PullRequest(source=(await read_decoded(http, lambda body: decode_body(body, PullSource))).source)


async def _listed(call: Awaitable[PullsResponse]) -> Response:
    with errors_from_statuses("switchboard"):
        answer = await call
    pulls = [
        {
            "source": pull.source,
            "state": Pull.State.Name(pull.state).removeprefix("STATE_").lower(),
            "message": pull.message,
            "received_bytes": pull.received_bytes,
            "total_bytes": pull.total_bytes,
        }
        for pull in answer.pulls
    ]
    return json_response({"pulls": pulls})
