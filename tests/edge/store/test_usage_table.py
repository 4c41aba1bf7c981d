"""Usage in SQLite and PostgreSQL: restarts, several edges, outages and the migration."""

import asyncio
import contextlib

from msgspec.structs import replace

from tests.edge.client import DEADLINE, running_edge
from tests.edge.scripted_worker import MODEL, text
from tests.edge.telemetry.figures import usage_rows
from trunkline_edge.store import schema
from trunkline_edge.store.pool import Pool
from trunkline_edge.store.responses import opened_store
from trunkline_edge.telemetry import ledger
from trunkline_runtime.config.prices import Price
from trunkline_runtime.errors import Unavailable
from trunkline_runtime.key_file import Budget, Grant, KeyFile


@contextlib.asynccontextmanager
async def priced_edge(config, broker, worker):
    async with running_edge(replace(config, prices={MODEL: Price(1, 1)}), broker, [worker.address]) as edge:
        await edge.until_health(200)
        yield edge


async def test_edges_share_usage_and_budgets_and_a_restart_keeps_both(config, broker, worker, monkeypatch):
    monkeypatch.setattr(ledger, "SAVE_SECONDS", 0.01)
    ada = {"x-api-key": KeyFile(config.state_path).add("ada", Grant(budget=Budget(5000)))}
    async with priced_edge(config, broker, worker) as one, priced_edge(config, broker, worker) as other:
        for edge in (one, other):
            worker.say(text("Hi."), input_tokens=3_000_000_000, output_tokens=0)
            assert (await edge.post(ada)).status_code == 200
        async with asyncio.timeout(DEADLINE):
            while (await one.http.get("/usage", headers=ada)).json()["budgets"][0]["spent"] < 6000:
                await asyncio.sleep(0.01)
        assert (await one.post(ada)).status_code == 429
    async with priced_edge(config, broker, worker) as restarted:
        assert (await restarted.post(ada)).status_code == 429
        [row] = await usage_rows(restarted, ada, num_requests=4)
    assert [row[name] for name in ("failed", "input_tokens", "cost")] == [2, 6_000_000_000, 6000]


async def test_an_outage_fails_no_turn_and_loses_and_doubles_no_usage(edge, monkeypatch):
    run = Pool.run

    async def answer_is_lost(pool, work, seconds=None):
        await run(pool, work)
        raise Unavailable("The store is down.")

    with monkeypatch.context() as outage:
        outage.setattr(Pool, "run", answer_is_lost)
        for _ in range(2):
            await edge.respond(store=False)
            assert (await edge.http.get("/usage")).status_code == 503
    [row] = await usage_rows(edge)
    assert (row["requests"], row["input_tokens"]) == (2, 18)


async def test_a_write_that_arrives_late_does_not_undo_a_later_one(config):
    row = ledger.UsageRow("2027-01-04", "ada", "coder", requests=2)
    async with opened_store(config.store, config.state_path) as store:
        await store.usage.save("edge", 2, [("tenant", row)])
        await store.usage.save("edge", 1, [("tenant", replace(row, requests=1))])
        assert await store.usage.rows("2027-01-04", None) == [row]
        assert await store.usage.rows("2027-01-05", None) == []


async def test_a_store_of_schema_1_keeps_its_responses_and_gains_usage(config, broker, worker, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        async with priced_edge(config, broker, worker) as edge:
            response = await edge.respond()
    async with priced_edge(config, broker, worker) as edge:
        await edge.respond(previous_response_id=response["id"])
        assert [row["requests"] for row in await usage_rows(edge)] == [1]
