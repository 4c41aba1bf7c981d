"""`/monitor` and `/usage`: the figures of the caller's requests. The owner gets those of every key."""

import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response

from trunkline_edge.admin.usage_report import BudgetUse, UsageReport
from trunkline_edge.auth.caller import Caller
from trunkline_edge.http.bodies import NOT_CACHED, caller_of, json_response, read_query
from trunkline_edge.services import Services
from trunkline_edge.telemetry.ledger import today
from trunkline_protos.inference_pb2 import StatsResponse


class UsageQuery(msgspec.Struct):
    days: Annotated[int, msgspec.Meta(ge=1, le=3660)] = 30


def monitor_router(services: Services) -> APIRouter:
    router = APIRouter()
    monitor = services.monitor

    @router.get("/monitor")
    async def recent(http: Request) -> Response:
        caller, stats = caller_of(http), await services.workers.stats()
        # A label is "MODEL on PLACE".
        workers = {
            label: _totals(totals)
            for label, totals in stats.items()
            if caller.may_use(label.rpartition(" on ")[0])
        }
        figures = {
            "now": time.time(),
            "key": caller.name,
            "is_owner": caller.is_owner,
            "workers": workers,
            "upstreams": monitor.upstream_totals(_seen_tenant(caller)),
            "requests": monitor.recent(_seen_tenant(caller)),
        }
        return json_response(figures, headers=NOT_CACHED)

    @router.get("/usage")
    async def usage(http: Request) -> Response:
        caller = caller_of(http)
        rows = await monitor.ledger.report(read_query(http, UsageQuery).days, _seen_tenant(caller))
        budgets = [
            BudgetUse(key.name, budget.dollars, budget.per, await monitor.ledger.spent(key.tenant, budget))
            for key in (services.keys.named() if caller.is_owner else [caller])
            if (budget := key.grant.budget)
        ]
        report = UsageReport(today(), caller.name, caller.is_owner, rows, budgets)
        return json_response(report, headers=NOT_CACHED)

    return router


def _seen_tenant(caller: Caller) -> str | None:
    return None if caller.is_owner else caller.tenant


def _totals(stats: StatsResponse) -> dict[str, int]:
    """Returns a worker's integer counters only, since they reveal nothing about any one API key."""
    values = {field.name: getattr(stats, field.name) for field in stats.DESCRIPTOR.fields}
    return {name: value for name, value in values.items() if isinstance(value, int)}
