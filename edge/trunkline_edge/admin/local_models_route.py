"""`/local-models`: which models are loaded, and loading and unloading them, which only the owner may."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from trunkline_edge.core.json_body import decode_body
from trunkline_edge.http.bodies import caller_of, json_response, read_decoded
from trunkline_edge.workers.pool import WorkerPool
from trunkline_protos.switchboard_pb2 import LocalModel


class Load(msgspec.Struct, forbid_unknown_fields=True):
    model: str


class Unload(msgspec.Struct, forbid_unknown_fields=True):
    model: str | None = None  # None for all


def local_models_router(pool: WorkerPool) -> APIRouter:
    router = APIRouter(prefix="/local-models")

    @router.get("")
    async def list_models(http: Request) -> Response:
        caller = caller_of(http)
        await pool.look_for_models()
        rows = [_row(model, pool) for model in pool.states() if caller.may_use(model.description.model)]
        return json_response({"models": rows, "may_manage": caller.is_owner and bool(pool.switchboard)})

    @router.post("/load")
    async def load(http: Request) -> Response:
        caller_of(http).check_owner("load models")
        request = await read_decoded(http, lambda body: decode_body(body, Load))
        return json_response({"loaded": await pool.load(request.model)})

    @router.post("/unload")
    async def unload(http: Request) -> Response:
        caller_of(http).check_owner("unload models")
        request = await read_decoded(http, lambda body: decode_body(body, Unload))
        return json_response({"unloaded": list(await pool.unload(request.model))})

    return router


def _row(model: LocalModel, pool: WorkerPool) -> dict[str, Any]:
    described = model.description
    return {
        "name": described.model,
        "aliases": pool.aliases(described.model),
        "state": LocalModel.State.Name(model.state).removeprefix("STATE_").lower(),
        "context": described.context,
        "engine": described.engine,
        "device": described.device,
        "failure": model.failure,
        "on_demand": pool.loads_on_demand(described.model),
        "store": model.store,
        "weight_bytes": model.weight_bytes,
        "host_bytes": model.host_bytes,
    }
