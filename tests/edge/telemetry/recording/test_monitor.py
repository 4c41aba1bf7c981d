"""The monitor's rows: who sees them, why a request failed, and which cache miss cost time."""

import asyncio
import json

import pytest
from websockets.asyncio.client import connect

from tests.edge.client import body, function
from tests.edge.scripted_worker import ACCEPTED, MODEL, call, finish, progress, text
from tests.edge.telemetry.figures import newest_row, rows
from tests.edge.upstreams.replies import HANG, Raw, Turn, error
from tests.support.conversations import assistant, request, user
from tests.toolbroker.servers.brokers import eventually
from trunkline_edge.telemetry.cache_misses import costly_miss
from trunkline_edge.telemetry.request_context import MAX_NAME_LENGTH, MAX_NAMES
from trunkline_protos.conversation_pb2 import Conversation, Finish, Usage
from trunkline_runtime.errors import InvalidRequest


async def test_a_request_that_reaches_no_model_has_a_failed_row(edge, key):
    ada = key("ada", requests_per_minute=1)
    refused = [
        await edge.post(ada, temperature="hot"),
        await edge.post(ada, model="nope"),
        await edge.post(ada),
        await edge.http.post("/v1/v1/responses", headers=ada),
    ]
    shown = (await rows(edge, ada))[::-1]
    assert [(row["outcome"], row["status"], row["id"]) for row in shown] == [
        ("failed", answer.status_code, answer.headers["x-request-id"]) for answer in refused
    ]
    assert [row["model"] for row in shown] == ["", "nope", MODEL, ""]
    causes = ["temperature", "'nope'", "1 requests a minute", "POST /v1/v1/responses"]
    assert all(cause in row["reason"] for cause, row in zip(causes, shown, strict=True)), shown


async def test_a_refused_frame_has_a_row_under_its_key(edge, key):
    ada = key("ada")
    async with connect(f"ws://127.0.0.1:{edge.port}/v1/responses", additional_headers=ada, proxy=None) as ws:
        await ws.send(json.dumps(body(type="response.create", model="nope")))
        await ws.recv()
    row = await newest_row(edge, ada)
    assert (row["key"], row["api"], row["error"]) == ("ada", "websocket", "model_not_found")


async def test_no_error_brings_a_word_of_the_prompt_into_the_monitor(edge, worker, mock):
    secret = "it's a secret"
    worker.play(InvalidRequest(f"The template says: {secret}"))
    mock.will(error(400, f"Bad input: {secret}"))
    for fields in ({}, {"model": "chat-1"}, {"previous_response_id": secret}):
        assert secret in (await edge.refusal(400, **{"input": secret} | fields))["message"]
    assert "secret" not in json.dumps(shown := await rows(edge))
    assert shown[1]["reason"] == "The upstream `lab` answered 400."


async def test_the_owner_sees_every_key_and_another_key_only_itself(edge, mock, key, owner):
    ada, bob = key("ada"), key("bob")
    mock.will(*[Turn("Hello.")] * 2)
    for headers in (ada, bob, {"x-api-key": "wrong"}):
        await edge.post(headers, model="chat-1")
    own, whole = [(await edge.http.get("/monitor", headers=each)).json() for each in (ada, owner())]
    assert (own["key"], own["is_owner"], [row["key"] for row in own["requests"]]) == ("ada", False, ["ada"])
    assert [(row["key"], row["status"]) for row in whole["requests"]] == [
        ("", 401),
        ("bob", None),
        ("ada", None),
    ]
    assert whole["upstreams"][0]["input_tokens"] == 2 * own["upstreams"][0]["input_tokens"] > 0


async def test_totals_failures_and_waiting_requests_outlast_the_latest_rows(edge, mock, monkeypatch):
    monkeypatch.setattr("trunkline_edge.telemetry.recent_turns.MAX_RECORDS", 2)
    await edge.post(model="nope")
    mock.will(*[Raw([HANG])] * 3, *[Turn("Hello.")] * 5)
    waiting = [asyncio.create_task(edge.post(model="chat-1")) for _ in range(3)]
    await eventually(lambda: len(mock.requests) == 3)
    used = [(await edge.respond(model="chat-1"))["usage"]["output_tokens"] for _ in range(5)]
    figures = (await edge.http.get("/monitor")).json()
    for task in waiting:
        task.cancel()
    [totals] = figures["upstreams"]
    assert [totals[name] for name in ("model", "upstream", "running")] == ["chat-1", "lab", 3]
    assert totals["output_tokens"] == sum(used) > 0
    assert [row["outcome"] for row in figures["requests"]] == [*["complete"] * 2, *["running"] * 3, "failed"]


async def test_a_turn_that_ends_well_still_warns_of_a_dead_server_a_failed_call_or_an_unknown_tool(
    edge, worker
):
    worker.say(call("nothing"))
    await edge.respond(tools=[function("find")])
    assert (await newest_row(edge))["warnings"] == [
        "The model called `nothing`, which is no tool of the request."
    ]
    worker.say(call("journal__fail"))
    servers = [
        {"type": "mcp", "server_label": name, "require_approval": "never"} for name in ("journal", "gone")
    ]
    await edge.respond(tools=servers)
    row = await newest_row(edge)
    assert row["outcome"] == "complete"
    assert row["warnings"] == [
        "The MCP server `gone` gave no tools.",
        "A call of `journal.fail` failed.",
    ]


async def test_names_that_a_client_or_a_model_chose_are_bounded(edge, worker):
    names = [f"{number}{'x' * 1000}" for number in range(40)]
    worker.say(*map(call, names))
    await edge.respond(tools=[function("find"), *({"type": name} for name in names)])
    row = await newest_row(edge)
    assert [len(name) for name in row["left_out"]] == [MAX_NAME_LENGTH] * MAX_NAMES
    assert len(row["warnings"]) == MAX_NAMES and len(row["warnings"][0]) < 2 * MAX_NAME_LENGTH


async def test_a_requests_speed_leaves_out_its_prefill_and_its_first_tokens(edge, worker, monkeypatch):
    monkeypatch.setattr("trunkline_edge.telemetry.generations._MIN_DECODE_SECONDS", 0)
    worker.play(
        ACCEPTED,
        progress(3, input_tokens=900, output_tokens=2),
        text("Hi."),
        finish(input_tokens=900, output_tokens=85),
    )
    await edge.respond()
    row = await newest_row(edge)
    assert row["decoded_tokens"] == 83 and 0 < row["decode_seconds"] < row["seconds"]
    assert row["cache_miss"] == {"tokens": 900, "seconds": 3, "cause": "This is a new conversation."}


HISTORY = [user("a" * 4000), assistant("b" * 4000)]


@pytest.mark.parametrize(
    ("items", "cached", "seconds", "cache_break", "cause"),
    [
        ([*HISTORY, user("Go on.")], 0, 4, "", "evicted"),
        ([*HISTORY, user("Go on.")], 500, 3, "message 1 (user)", "differs from the cached one at message 1"),
        # A miss that cost no time, a hit of 96%, and a long message that no cache could have held.
        ([*HISTORY, user("Go on.")], 0, 0.1, "message 1 (user)", None),
        ([*HISTORY, user("Go on.")], 1920, 0.4, "message 2 (assistant)", None),
        ([*HISTORY, user("c" * 8000)], 1000, 9, "", None),
    ],
)
def test_only_a_miss_that_cost_time_is_noted(items, cached, seconds, cache_break, cause):
    ending = Finish(usage=Usage(input_tokens=2000, cached_tokens=cached), cache_break=cache_break)
    miss = costly_miss(request(items).conversation, ending, seconds, is_upstream=False)
    assert (cause in miss.cause and miss.seconds == pytest.approx(seconds, 0.02)) if cause else miss is None


def test_an_upstreams_latency_and_a_slow_embedding_are_no_misses():
    short, long = (Finish(usage=Usage(input_tokens=count)) for count in (500, 5000))
    conversation = request([*HISTORY, user("Go on.")]).conversation
    assert costly_miss(conversation, short, 1, is_upstream=True) is None
    assert "upstream" in costly_miss(conversation, long, 1, is_upstream=True).cause
    assert costly_miss(Conversation(embedding={}), long, 9, is_upstream=False) is None
