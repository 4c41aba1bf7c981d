"""The `/v1/models` routes, which list local and upstream models."""

import time

from fastapi import APIRouter, Request, Response

from trunkline_edge.core.errors import NotFound, quoted
from trunkline_edge.core.model_catalog import CatalogQuery, model_entry, model_list
from trunkline_edge.http.bodies import caller_of, json_response, read_query
from trunkline_edge.model_routes import describe_route
from trunkline_edge.services import Services
from trunkline_edge.workers.pool import renamed
from trunkline_protos.inference_pb2 import DescribeResponse
from trunkline_runtime.errors import Unavailable

# A list does not wait for the first check of many models on disk. Codex gives up on a slow catalog.
_FINDING_SECONDS = 1


def models_router(services: Services) -> APIRouter:
    router = APIRouter()
    started = int(time.time())

    async def unlisted(name: str) -> DescribeResponse | None:
        """Describes a model that matches an upstream's pattern, but is missing from its list."""
        remote = [] if services.workers.serves(name) else await services.upstreams.descriptions(name)
        return next((model for model in remote if model.model == name), None)

    async def found_models(http: Request, wanted: str) -> list[DescribeResponse]:
        """Describes the models on disk that no upstream hides, and `wanted` if it is short for one."""
        workers, may_use = services.workers, caller_of(http).may_use
        await workers.look_for_models(_FINDING_SECONDS)
        is_claimed = wanted in services.routes.models or services.upstreams.serves(wanted)
        full_name = wanted if is_claimed else await workers.full_name(wanted, may_use)
        found = [m for m in workers.found() if may_use(m.model) and not services.upstreams.serves(m.model)]
        # Codex looks a model up under the very name that it was given.
        return found + [renamed(m, wanted) for m in found if m.model == full_name != wanted]

    async def allowed_models(http: Request, wanted: str) -> list[DescribeResponse]:
        remote = await services.upstreams.descriptions(wanted)
        described = services.workers.descriptions()
        described += [model for model in remote if not services.workers.serves(model.model)]
        if not described and services.needs_workers and (problem := services.workers.problem()):
            raise Unavailable(problem)
        may_use, routes = caller_of(http).may_use, services.routes.models
        allowed = {m.model: m for m in described if may_use(m.model) and m.model not in routes}
        listed = list(allowed.values())
        # Routes come last. The launchers take the first model, and a route may leave the machine.
        for route, names in routes.items():
            models = [allowed.get(name) or await unlisted(name) for name in filter(may_use, names)]
            if known := [model for model in models if model]:
                listed.append(describe_route(route, known))
        return listed

    @router.get("/v1/models")
    async def list_models(http: Request) -> Response:
        query = read_query(http, CatalogQuery)
        found = await found_models(http, query.model)
        listed = model_list([*await allowed_models(http, query.model), *found], started, query)
        if found:
            listed["found"] = [model.model for model in found]
        if services.search_for(caller_of(http)):
            listed["web_search"] = True
        # A key that is limited to some models is not told about other upstreams.
        warnings = services.upstreams.absences() if caller_of(http).grant.models is None else []
        return json_response(listed | {"warnings": warnings} if warnings else listed)

    @router.get("/v1/models/{name:path}")
    async def get_model(http: Request, name: str) -> Response:
        models = [*await allowed_models(http, name), *await found_models(http, name)]
        if name not in (model.model for model in models):
            raise NotFound(f"There is no model {quoted(name)}.")
        return json_response(model_entry(name, started))

    return router
