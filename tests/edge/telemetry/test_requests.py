"""Ids, log lines and the edge's own figures."""

import asyncio
import json
import logging

import anthropic
import openai
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.edge.client import body, function, namespace, running_edge
from tests.edge.scripted_worker import ACCEPTED, MODEL, call, finish, text
from tests.edge.telemetry.figures import scraped
from tests.edge.upstreams.mock_upstream import KEY, MockUpstream
from tests.edge.upstreams.replies import Turn, error
from tests.toolbroker.servers.brokers import eventually
from trunkline_edge.telemetry import request_log
from trunkline_edge.upstreams import model as upstream_model
from trunkline_runtime.config import load_config
from trunkline_runtime.errors import Overloaded, Unavailable
from trunkline_runtime.key_file import Grant, KeyFile
from trunkline_runtime.request_ids import CURRENT_TAG

HELLO = {"model": MODEL, "messages": [{"role": "user", "content": "Hi."}], "max_tokens": 9}


@pytest.fixture
def lines(caplog):
    """The fields of each request's line, with the id that the formatter would add."""
    found = []

    def keep(record):
        found.append(record.fields | {"id": CURRENT_TAG.get().id})
        return True

    caplog.set_level(logging.INFO, request_log.logger.name)
    request_log.logger.addFilter(keep)
    yield found
    request_log.logger.removeFilter(keep)


async def test_each_sdk_reads_the_id_of_an_answer_and_of_an_error(edge, lines):
    options = {"api_key": "none", "max_retries": 0}
    url = f"http://127.0.0.1:{edge.port}"
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", **options) as gpt,
        anthropic.AsyncAnthropic(base_url=url, **options) as claude,
    ):
        ids = [(await gpt.chat.completions.create(**HELLO))._request_id]
        ids.append((await claude.messages.create(**HELLO))._request_id)
        with pytest.raises(anthropic.BadRequestError) as refusal:
            await claude.messages.create(**HELLO | {"model": "unknown"})
    assert [line["id"] for line in lines] == [*ids, refusal.value.request_id]
    assert len({line["id"] for line in lines}) == 3
    assert [(line["api"], line["outcome"]) for line in lines] == [
        ("chat", "complete"),
        ("messages", "complete"),
        ("messages", "refused"),
    ]


async def test_only_a_valid_id_is_taken_from_the_client(edge, stream):
    async def returned(given):
        return (await edge.post({"x-request-id": given}, stream=stream)).headers["x-request-id"]

    for valid in ("5f0c8c1e-7a39-4c57-9d0b-0a4f5a1e2b33", "Root=1-67891233:a/b+c", "x" * 128):
        assert await returned(valid) == valid
    for invalid in (b"", b"a b", b'a"b', b"a] [b", "é".encode(), b"x" * 129):
        assert (await returned(invalid)).startswith("req_")


async def test_each_frame_is_a_request_with_an_id_of_its_own(edge, lines):
    async with connect(f"ws://127.0.0.1:{edge.port}/v1/responses", proxy=None) as socket:
        await socket.send(json.dumps(body(type="response.create")))
        await socket.send("{")
        await eventually(lambda: len(lines) == 2)
    socket_id = socket.response.headers["x-request-id"]
    assert [(line["id"], line["api"], line["outcome"]) for line in lines] == [
        (f"{socket_id}.1", "websocket", "complete"),
        (f"{socket_id}.2", "websocket", "refused"),
    ]


async def test_a_refused_handshake_has_an_id_and_a_line(edge, lines):
    with pytest.raises(InvalidStatus) as refusal:
        await connect(f"ws://127.0.0.1:{edge.port}/v1/responses", proxy=None, origin="http://page.test")
    [line] = lines
    assert (line["id"], line["error"]) == (refusal.value.response.headers["x-request-id"], "forbidden")


async def test_polling_writes_no_line(edge, lines):
    for path in ("/health", "/metrics", "/mcp", "/v1/models", "/", "/favicon.ico"):
        assert "x-request-id" in (await edge.http.get(path)).headers
    await edge.http.options("/v1/responses")
    assert lines == []


async def test_the_line_of_a_request_to_an_unknown_path_has_that_path(edge, lines, caplog):
    await edge.http.post("/v1/v1/responses?key=secret")
    await edge.http.get(f"/{KEY * 2}/api/tags/%0A%1B")
    assert [line["path"] for line in lines] == ["POST /v1/v1/responses", "GET /.../api/tags/..."]
    assert "POST /v1/v1/responses refused not_found in " in caplog.text


async def test_a_turn_counts_its_tokens_calls_repairs_and_what_was_left_out(edge, worker, stream):
    tools = [namespace("docs", function("find", n="integer")), {"type": "web_search_preview"}]
    calls = [call("docs.find"), call("docs__find", '{"n": "7"}'), call("docs__find"), call("nothing")]
    worker.say(*calls, input_tokens=100, cached_tokens=60, output_tokens=7)
    await edge.respond(stream, tools=tools)
    figures = await scraped(edge)
    assert figures.total("trunkline_requests_total", api="responses", model=MODEL, outcome="complete") == 1
    counts = {"input_tokens": 100, "cached_tokens": 60, "output_tokens": 7, "tool_calls": 4}
    assert {name: figures.total(f"trunkline_{name}_total", model=MODEL) for name in counts} == counts
    assert [figures.total("trunkline_repairs_total", part=part) for part in ("name", "arguments")] == [1, 1]
    assert figures.total("trunkline_left_out_total", type="web_search") == 1
    assert figures.total("trunkline_unresolved_calls_total") == 1
    assert figures.total("trunkline_first_token_seconds_count", model=MODEL) == 1
    assert figures.total("trunkline_running_requests") == 0


async def test_repairs_and_retries_are_counted_by_kind_even_if_the_turn_fails(edge, worker, lines):
    ending = finish()
    ending.finish.repairs.extend(["stray_marker"] * 2)
    worker.play(ACCEPTED, call("find</tool_call>", "{'n': 1}"), call("find", "{n}"), ending)
    worker.say(text("Done."))
    worker.say(call("find", "{n}"))
    await edge.refusal(502, tools=[function("find", n="integer")])
    repairs = {"python_syntax": 1, "name_marker": 1, "stray_marker": 2}
    retries = {"malformed_arguments": 1, "missing_call": 1}
    [record] = (await edge.http.get("/monitor")).json()["requests"]
    assert (record["repair_counts"], record["retry_counts"]) == (repairs, retries)
    assert lines[0]["repairs"] == "python_syntax=1 name_marker=1 stray_marker=2"
    assert lines[0]["retries"] == "malformed_arguments=1 missing_call=1"
    figures = await scraped(edge)
    for name, counts in (("output_repairs", repairs), ("turn_retries", retries)):
        assert {kind: figures.total(f"trunkline_{name}_total", kind=kind) for kind in counts} == counts


async def test_a_turn_that_does_not_finish_counts_by_how_it_ended(edge, worker, stream, lines):
    worker.play(Overloaded("Full."))
    worker.play(ACCEPTED, text("So"), Unavailable("Gone."))
    for _ in range(2):
        await edge.post(stream=stream)
    worker.play(ACCEPTED, text("So"), asyncio.Event(), finish())
    leaving = asyncio.create_task(edge.post(stream=stream))
    await worker.is_waiting.wait()
    assert (await scraped(edge)).total("trunkline_running_requests") == 1
    leaving.cancel()
    await eventually(lambda: len(lines) == 3)
    figures = await scraped(edge)
    endings = {"refused": "rate_limit_exceeded", "failed": "service_unavailable", "cancelled": ""}
    for outcome, code in endings.items():
        assert figures.total("trunkline_requests_total", outcome=outcome, error=code) == 1


async def test_a_key_that_is_limited_to_some_models_gets_no_metrics(config, broker, worker, state):
    grants = {"all": Grant(), "few": Grant(models=(MODEL,)), "no-tools": Grant(mcp_servers=())}
    keys = [KeyFile(state).add(name, grant) for name, grant in grants.items()]
    async with running_edge(config, broker, [worker.address]) as edge:
        answers = [await edge.http.get("/metrics", headers={"x-api-key": key}) for key in keys]
    assert [answer.status_code for answer in answers] == [200, 403, 403]


class TestWithAnUpstream:
    @pytest.fixture
    async def mock(self):
        async with MockUpstream().running() as upstream:
            yield upstream

    @pytest.fixture
    def config(self, mock, state, monkeypatch):
        monkeypatch.setenv("MOCK_KEY", KEY)
        monkeypatch.setattr(upstream_model, "RETRY_DELAYS", (0, 0))
        (path := state / "trunkline.toml").write_text(f"""
            state_dir = "."
            [upstreams.lab]
            kind = "chat"
            base_url = "{mock.url}/v1"
            api_key_env = "MOCK_KEY"
            models = ["chat-*"]
        """)
        return load_config(path)

    async def test_nothing_that_a_client_chooses_makes_a_series(self, edge, worker):
        async def series_after(word):
            await edge.post(model=word)
            await edge.post(model=f"chat-{word}")
            await edge.http.post(f"/v1/{word}")
            await edge.http.get(f"/v1/responses/{word}")
            await edge.post(tools=[{"type": "mcp", "server_label": word}])
            worker.say(call(word))
            await edge.post({"x-request-id": word}, tools=[{"type": word}, function(f"{word}_tool")])
            figures = await scraped(edge)
            assert word not in figures.text
            return figures.series()

        assert await series_after("aardvark") == await series_after("zebra")
        assert (await scraped(edge)).total("trunkline_requests_total", model="lab/*") == 2

    async def test_each_failed_try_counts_even_if_the_next_succeeds(self, edge, mock):
        await edge.http.get("/v1/models")
        mock.will(error(503, "Busy."), error(429, "Slow down."), Turn("Hello."))
        await edge.respond(model="chat-1")
        figures = await scraped(edge)
        assert figures.total("trunkline_requests_total", model="chat-1", outcome="complete") == 1
        for reason in ("server_error", "rate_limited"):
            assert figures.total("trunkline_upstream_failures_total", upstream="lab", reason=reason) == 1
