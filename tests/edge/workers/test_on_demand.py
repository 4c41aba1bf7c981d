"""The edge with models that load on demand, and the names that are kept from upstreams."""

import asyncio
import contextlib
import json

import httpx2
import pytest
from msgspec.structs import replace

from tests.cli.serve.fake_workers import Machine
from tests.edge.client import DEADLINE, Client, body, error_of, running_edge
from tests.edge.scripted_worker import ACCEPTED, ScriptedWorker, text
from tests.inference.models.fakes import FakeHub, running
from trunkline_cli.serve.supervisor import Commands
from trunkline_edge import server
from trunkline_edge.http import streaming
from trunkline_edge.workers.pool import connected_workers
from trunkline_protos.inference_pb2 import CountTokensResponse, DescribeResponse, GenerateRequest
from trunkline_runtime.config import ModelConfig, UpstreamConfig
from trunkline_runtime.config.routes import RouteConfig
from trunkline_runtime.errors import Unavailable

pytestmark = pytest.mark.timeout(3 * DEADLINE)


class CountingWorker(ScriptedWorker):
    async def CountTokens(self, request, context):
        return CountTokensResponse(input_tokens=7)


@pytest.fixture
async def machine(state, config):
    """It has room for a or b, and one scripted worker answers for both."""
    machine = Machine(1, a=1, b=1)
    machine.address, machine.worker = f"unix:{state}/board", CountingWorker(f"unix:{state}/counter", state)
    machine.addresses = dict.fromkeys("ab", machine.worker.address)
    async with machine.worker.running(), machine.listening(Commands(state, config)):
        yield machine


@contextlib.asynccontextmanager
async def edge_of(machine, config, broker):
    async with (
        server.running(config, "127.0.0.1", 0, broker, [], machine.address) as port,
        httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=DEADLINE, trust_env=False) as http,
    ):
        yield Client(http, port)


async def test_a_stream_gets_keep_alives_until_the_running_turn_has_ended(
    machine, config, broker, monkeypatch
):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.02)
    async with edge_of(machine, config, broker) as edge:
        machine.worker.say(text("Slow"), go_on := asyncio.Event(), text("ly."))
        first = asyncio.create_task(edge.respond(model="a"))
        await machine.worker.is_waiting.wait()
        async with edge.http.stream("POST", "/v1/responses", json=body(model="b", stream=True)) as answer:
            kinds = (
                line.removeprefix("event: ")
                async for line in answer.aiter_lines()
                if line.startswith("event")
            )
            assert [await anext(kinds) for _ in range(4)][1:] == ["response.in_progress"] * 3
            await machine.until("a", "draining")
            go_on.set()
            assert [kind async for kind in kinds][-1] == "response.completed"
        assert (await first)["output"][0]["content"][0]["text"] == "Slowly."
    assert machine.log == ["+a", "-a", "+b"]


async def test_a_load_that_fails_after_the_stream_began_ends_it_with_the_reason(machine, config, broker):
    machine.broken.add("b")
    machine.may_load["b"].clear()
    async with (
        edge_of(machine, config, broker) as edge,
        edge.http.stream("POST", "/v1/responses", json=body(model="b", stream=True)) as answer,
    ):
        machine.may_load["b"].set()
        last = json.loads((await answer.aread()).rpartition(b"data: ")[2])
    assert last["response"]["error"] == {
        "code": "invalid_prompt",
        "message": "Cannot run b. Its file is damaged.",
    }


async def test_a_turn_waits_for_its_model_to_load_again_and_health_tells_of_it(machine, config, broker):
    async with edge_of(machine, config, broker) as edge:
        machine.worker.play(ACCEPTED, crash := asyncio.Event(), Unavailable("Dead."))
        waiting = asyncio.create_task(edge.respond(model="a"))
        await machine.worker.is_waiting.wait()
        machine.reports["a"]({})
        while (await edge.until_health(200)).get("warnings") != ["An inference worker is down."]:
            pass
        crash.set()
        assert not (await asyncio.wait([waiting], timeout=0.3))[0]
        async with (new := ScriptedWorker(f"{machine.worker.address}2", config.state_path)).running():
            machine.reports["a"]({new.address: DescribeResponse(model="a")})
            assert (await waiting)["status"] == "completed"


async def test_a_route_waits_for_a_load_but_not_for_a_restart(machine, config, broker):
    machine.may_load["a"].clear()
    async with edge_of(machine, replace(config, routes={"auto": RouteConfig(("a", "b"))}), broker) as edge:
        first = asyncio.create_task(edge.post(model="auto"))
        await machine.until("a", "loading")
        assert not (await asyncio.wait([first], timeout=0.3))[0]
        machine.may_load["a"].set()
        assert (await first).headers["x-trunkline-model"] == "a"
        machine.reports["a"]({})
        assert (await edge.post(model="auto")).headers["x-trunkline-model"] == "b"


async def test_neither_a_client_that_stops_reading_nor_one_that_leaves_keeps_its_model(machine, config):
    async with connected_workers(config, [], machine.address) as pool:
        async with contextlib.aclosing(pool.model("a", None).generate(GenerateRequest())) as unread:
            await anext(unread)
            assert await pool.model("b", None).count_tokens(GenerateRequest()) == 7
            assert [batch async for batch in unread][-1][-1].HasField("finish")
        machine.worker.play(ACCEPTED, asyncio.Event())
        async with contextlib.aclosing(pool.model("b", None).generate(GenerateRequest())) as endless:
            await anext(endless)
        assert await pool.unload(None) == ["b"]


@pytest.fixture
def upstream():
    """Any HTTP server that notes what it is asked will do."""
    with running(FakeHub()) as listener:
        yield listener


def beside(upstream, config, **models):
    return replace(
        config, models=models, upstreams={"all": UpstreamConfig("chat", upstream.url, models=("*",))}
    )


async def test_a_local_name_or_alias_never_goes_to_an_upstream(machine, config, broker, upstream):
    models = {"b": ModelConfig(source="b", aliases=("bee",)), "left-out": ModelConfig(source="c")}
    async with edge_of(machine, beside(upstream, config, **models), broker) as edge:
        for name in ("a", "bee"):
            assert (await edge.respond(model=name))["model"] == name
        assert (await edge.refusal(400, model="left-out"))["code"] == "model_not_found"
    assert (machine.log, upstream.requests) == (["+a", "-a", "+b"], [])


async def test_while_a_worker_has_not_said_its_name_no_name_goes_to_an_upstream(
    state, config, broker, upstream
):
    async with running_edge(beside(upstream, config), broker, [f"unix:{state}/late"]) as edge:
        assert "still starting" in (await edge.refusal(503))["message"]
    assert upstream.requests == []


async def test_workers_of_their_own_get_aliases_and_instructions_and_are_not_unloaded(
    state, config, broker, worker
):
    (state / "prompt.md").write_text("Be brief.")
    model = ModelConfig(
        workers=worker.address, aliases=("alias",), instructions_file=str(state / "prompt.md")
    )
    async with running_edge(replace(config, models={"far": model}), broker, []) as edge:
        await edge.until_health(200)
        await edge.respond(model="alias")
        catalog = (await edge.http.get("/v1/models")).json()["models"]
        assert {entry["slug"]: entry["base_instructions"] for entry in catalog} == dict.fromkeys(
            ["far", "alias"], "Be brief."
        )
        [listed] = (await edge.http.get("/local-models")).json()["models"]
        assert (listed["name"], listed["state"], listed["aliases"]) == ("far", "loaded", ["alias"])
        for content, said in [(b'{"model": "alias"}', "on their own"), (b'{"name": "far"}', "unknown field")]:
            assert (
                said
                in error_of(await edge.http.post("/local-models/unload", content=content), 400)["message"]
            )
