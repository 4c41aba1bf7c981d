"""Routes, over a scripted local model and a mock upstream's models."""

import asyncio
import json
import logging
import random
import time

import pytest
from websockets.asyncio.client import connect

from tests.edge.client import TERMINAL, body, error_of, function, outline, running_edge
from tests.edge.scripted_worker import ACCEPTED, MODEL, call, text
from tests.edge.upstreams.conftest import mock  # noqa: F401
from tests.edge.upstreams.mock_upstream import KEY
from tests.edge.upstreams.replies import Turn, error
from trunkline_edge import model_routes
from trunkline_edge.core.grpc_channel import ServiceChannel
from trunkline_edge.http import streaming
from trunkline_edge.upstreams import model
from trunkline_edge.workers import failover
from trunkline_runtime.config import ModelConfig, load_config
from trunkline_runtime.config.routes import RouteConfig, complete_routes
from trunkline_runtime.errors import ContextOverflow, InvalidRequest, Overloaded, StartupError, Unavailable
from trunkline_runtime.key_file import Grant, KeyFile
from trunkline_toolbroker import service

HEADER = "x-trunkline-model"
TOO_LONG = ContextOverflow("The prompt is too long.", prompt_tokens=9000, context=8192)
FULL = Overloaded("The queue is full.")
NO_QUOTA = error(402, "No credit is left.")


@pytest.fixture
def config(state, mock, worker, monkeypatch):  # noqa: F811
    monkeypatch.setenv("MOCK_KEY", KEY)
    monkeypatch.setattr(model, "RETRY_DELAYS", ())
    upstream = f'base_url = "{mock.url}/v1"\napi_key_env = "MOCK_KEY"'
    (path := state / "trunkline.toml").write_text(f"""
        state_dir = "."
        services.restart_seconds = 0
        models.{MODEL}.workers = "{worker.address}"
        routes.auto.models = ["{MODEL}", "chat-1"]
        routes.cloud.models = ["resp-1", "resp-unlisted"]
        routes.chat-short.models = ["{MODEL}"]
        routes.mixed.models = ["resp-1", "{MODEL}"]
        [upstreams.lab]
        kind = "chat"
        models = ["chat-*"]
        {upstream}
        [upstreams.cloud]
        kind = "responses"
        models = ["resp-*"]
        tool_types = ["function", "web_search_preview"]
        {upstream}
    """)
    return load_config(path)


@pytest.fixture
async def edge(config, broker):
    async with running_edge(config, broker, []) as client:
        await client.until_health(200)
        yield client


@pytest.fixture
def upstream(mock):  # noqa: F811
    return mock


@pytest.fixture
def skip_time(monkeypatch):
    class Clock:
        skipped = 0

        def monotonic(self):
            return time.monotonic() + self.skipped

    monkeypatch.setattr(model_routes, "time", clock := Clock())
    return lambda seconds: setattr(clock, "skipped", clock.skipped + seconds)


async def who(edge, **fields):
    answer = await edge.post(**{"model": "auto"} | fields)
    assert answer.status_code == 200, answer.text
    return answer.headers[HEADER]


async def test_the_first_model_answers_and_any_request_says_who_did(edge, upstream, stream):
    assert {await who(edge, model=name, stream=stream) for name in ("auto", "chat-short", MODEL)} == {MODEL}
    assert not upstream.requests


@pytest.mark.parametrize("failure", [[TOO_LONG], [FULL], [ACCEPTED, FULL]])
@pytest.mark.parametrize("path", ["responses", "chat/completions", "messages"])
async def test_every_api_moves_on_before_any_output(edge, worker, upstream, stream, failure, path):
    worker.play(*failure)
    upstream.will(Turn("Upstairs."))
    asked = {"input": "Hi."} if path == "responses" else {"messages": [{"role": "user", "content": "Hi."}]}
    answer = await edge.http.post(f"/v1/{path}", json={"model": "auto", "stream": stream, **asked})
    assert (answer.status_code, answer.headers[HEADER]) == (200, "chat-1") and "airs." in answer.text
    assert upstream.last["model"] == "chat-1"


@pytest.mark.parametrize(
    "failure",
    [
        NO_QUOTA,
        error(429, "Slow down."),
        error(503, "Down."),
        error(401, "The login is over."),
        error(400, "Your credit balance is too low to access the Anthropic API."),
        error(400, "The requested model is not supported.", "model_not_supported"),
        error(404, "model: resp-1"),
    ],
)
async def test_a_failed_model_rests_and_is_then_first_again(edge, upstream, skip_time, failure):
    upstream.will(failure, Turn("a"), Turn("b"), Turn("c"))
    assert [await who(edge, model="cloud") for _ in range(2)] == ["resp-unlisted"] * 2
    skip_time(model_routes.LONG_REST_SECONDS)
    assert await who(edge, model="cloud") == "resp-1"
    assert len(upstream.requests) == 4


async def test_a_rest_lasts_as_long_as_the_upstream_asks(edge, upstream, skip_time):
    upstream.will(error(429, "Later.", retry_after="900"), *[Turn("a")] * 3)
    for seconds, expected in ((0, "resp-unlisted"), (800, "resp-unlisted"), (100, "resp-1")):
        skip_time(seconds)
        assert await who(edge, model="cloud") == expected


@pytest.mark.parametrize(
    ("failure", "num_tries"), [(error(503, "Down."), 2), (error(429, "Soon.", retry_after="4"), 1)]
)
async def test_a_model_is_tried_in_full_only_if_no_other_is_left(
    edge, upstream, monkeypatch, failure, num_tries
):
    monkeypatch.setattr(model, "RETRY_DELAYS", (0, 0.02))
    monkeypatch.setattr(model, "MAX_WAIT_BEFORE_FALLBACK_SECONDS", 0.01)
    down = error(503, "Down.")
    upstream.will(*[failure] * num_tries, *[down, down, Turn("a")] * 2)
    assert [await who(edge, model="cloud") for _ in range(2)] == ["resp-unlisted"] * 2
    assert [seen.body["model"] for seen in upstream.requests] == ["resp-1"] * num_tries + [
        "resp-unlisted"
    ] * 6


async def test_a_restart_is_not_waited_for_while_another_model_is_left(edge, worker, upstream, monkeypatch):
    monkeypatch.setattr(ServiceChannel, "is_restarting", True)
    monkeypatch.setattr(failover, "MAX_WAIT_BEFORE_FALLBACK_SECONDS", 0)
    for _ in range(2):
        worker.play(Unavailable("The worker is gone."))
    upstream.will(Turn("a"))
    assert await who(edge) == "chat-1" and len(worker.requests) == 1
    assert await who(edge, model=MODEL) == MODEL and len(worker.requests) == 3


async def test_a_long_prompt_rests_no_model(edge, worker, upstream):
    worker.play(TOO_LONG)
    upstream.will(Turn("a"))
    assert [await who(edge) for _ in range(2)] == ["chat-1", MODEL]


async def test_nothing_moves_on_without_a_route_or_for_a_bad_request(edge, worker, upstream):
    for name in (MODEL, "chat-short"):
        worker.play(FULL)
        assert (await edge.refusal(429, model=name))["message"] == str(FULL)
    worker.play(InvalidRequest("The schema is wrong."))
    assert (await edge.refusal(400, model="auto"))["message"] == "The schema is wrong."
    for _ in range(3):
        worker.say()
    assert (await edge.refusal(502, model="auto"))["code"] == "fruitless_turn"
    assert not upstream.requests


async def test_a_toolbroker_that_is_down_is_no_models_fault(config, state, upstream):
    address = f"unix:{state}/other"
    async with running_edge(config, address, []) as edge:
        async with service.running(address, state):
            await edge.until_health(200)
        await edge.until_health(503)
        message = (await edge.refusal(503, model="auto"))["message"]
    assert message.startswith("The toolbroker failed") and not upstream.requests


@pytest.mark.parametrize("output", [text("Half"), call("clock")])
async def test_after_output_the_turn_fails_and_the_clients_retry_moves_on(edge, worker, upstream, output):
    worker.play(ACCEPTED, output, Unavailable("The GPU fell off the bus."))
    failed = await edge.respond(stream=True, model="auto", tools=[function("clock")])
    assert failed["error"]["code"] == "server_error" and not upstream.requests
    upstream.will(Turn("a"))
    assert await who(edge) == "chat-1" and len(worker.requests) == 1


async def test_a_conversation_stays_with_its_cache_until_it_is_compacted(edge, worker, upstream):
    history = [{"role": role, "content": "Hi."} for role in ("user", "assistant", "user")]
    worker.play(TOO_LONG)
    upstream.will(Turn("a"), Turn("b"))
    ours, other = {"thread-id": "1"}, {"thread-id": "2"}
    assert [await who(edge, input=history, headers=each) for each in (ours, other, ours)] == [
        *("chat-1", MODEL, "chat-1")
    ]
    assert await who(edge, input="A summary.", headers=ours) == MODEL
    assert await who(edge, input=history, headers=ours) == MODEL


@pytest.mark.parametrize(
    ("local", "remote", "status", "code"),
    [
        (FULL, NO_QUOTA, 429, "rate_limit_exceeded"),
        (TOO_LONG, NO_QUOTA, 400, "context_length_exceeded"),
        (TOO_LONG, error(503, "No credit is left."), 400, "context_length_exceeded"),
        (TOO_LONG, error(429, "No credit is left."), 429, "rate_limit_exceeded"),
        (FULL, error(400, "No credit is left."), 400, "upstream_refused"),
    ],
)
async def test_one_error_says_what_each_model_said(edge, worker, upstream, local, remote, status, code):
    worker.play(local)
    upstream.will(remote)
    refusal = await edge.refusal(status, model="auto")
    assert refusal["code"] == code
    assert all(words in refusal["message"] for words in (f"'{MODEL}': {local}", "'chat-1': ", "No credit"))


async def test_an_overflow_of_all_reaches_codex_as_an_event(edge, worker, upstream):
    worker.play(TOO_LONG)
    upstream.will(error(400, "Too long.", "context_length_exceeded"))
    assert (await edge.respond(stream=True, model="auto"))["error"]["code"] == "context_length_exceeded"


async def test_models_that_all_rest_are_still_asked(edge, upstream):
    upstream.will(NO_QUOTA, NO_QUOTA, NO_QUOTA, Turn("a"), Turn("b"))
    await edge.refusal(429, model="cloud")
    assert [await who(edge, model="cloud") for _ in range(2)] == ["resp-unlisted"] * 2
    assert len(upstream.requests) == 5


async def test_each_model_gets_the_request_as_it_came(edge, worker, upstream, config):
    upstream.will(NO_QUOTA, Turn("a"))
    answer = await edge.post(model="cloud", tools=[{"type": "web_search"}, {"type": "file_search"}])
    assert [seen.body["tools"] for seen in upstream.requests] == [[{"type": "web_search_preview"}]] * 2
    assert answer.headers["x-trunkline-left-out"] == "file_search"


async def test_reasoning_that_another_model_sealed_does_not_stop_the_one_that_takes_over(edge, upstream):
    upstream.will(Turn("One.", reasoning="Hm.", sealed="by-resp-1"))
    question = {"role": "user", "content": "Hi."}
    history = [question, *(await edge.respond(model="cloud"))["output"], question]
    refusal = error(400, "The encrypted content could not be verified.", "invalid_encrypted_content")

    async def strict(sent):
        return refusal if "by-resp-1" in json.dumps(sent) else Turn("Two.")

    upstream.will(NO_QUOTA, strict, strict)
    assert outline(await edge.respond(model="cloud", input=history)) == [("message", "Two.")]


async def test_a_key_gets_only_its_own_models_of_a_route(edge, state, worker, upstream):
    def key(name, **grant):
        return {"authorization": f"Bearer {KeyFile(state).add(name, Grant(**grant))}"}

    local, named = key("local", models=(MODEL,), requests_per_minute=2), key("named", models=("auto",))
    worker.play(TOO_LONG)
    assert "chat-1" not in error_of(await edge.post(local, model="auto"), 400)["message"]
    for headers, route in ((named, "auto"), (local, "cloud")):
        assert "none of the models" in error_of(await edge.post(headers, model=route), 403)["message"]
    assert await who(edge, headers=local) == MODEL and not upstream.requests
    listed = (await edge.http.get("/v1/models", headers=local)).json()["models"]
    assert {each["slug"]: each["context_window"] for each in listed} == dict.fromkeys(
        (MODEL, "auto", "chat-short", "mixed"), 8192
    )
    assert (await edge.http.get("/v1/models", headers=named)).json()["data"] == []


async def test_the_catalog_has_a_route_as_its_first_model_with_the_largest_context(edge):
    models = {each["slug"]: each for each in (await edge.http.get("/v1/models")).json()["models"]}
    assert list(models)[-4:] == ["auto", "cloud", "chat-short", "mixed"]
    assert (models["auto"]["context_window"], models["auto"]["input_modalities"]) == (32_768, ["text"])
    assert models["cloud"]["description"] == "Route on resp-1, then resp-unlisted"
    assert (await edge.http.get("/v1/models/auto")).json()["id"] == "auto"
    assert "The routes are: auto, cloud" in (await edge.refusal(400, model="atuo"))["message"]


async def test_embeddings_never_move_on(edge, upstream):
    upstream.overrides["/v1/embeddings"] = NO_QUOTA
    refusal = error_of(await edge.http.post("/v1/embeddings", json=body(model="cloud")), 429)
    assert refusal["message"].count("No credit") == 1


async def test_a_model_that_serves_no_completions_stays_first_for_chats(edge, upstream):
    upstream.overrides["/v1/completions"] = error(404, "This is a chat model.")
    completion = await edge.http.post("/v1/completions", json={"model": "mixed", "prompt": "a"})
    assert completion.headers[HEADER] == MODEL
    upstream.will(Turn("a"))
    assert await who(edge, model="mixed") == "resp-1"


async def test_a_count_or_a_prewarm_ends_no_rest(edge, upstream):
    upstream.will(NO_QUOTA, NO_QUOTA)
    await edge.refusal(429, model="cloud")
    assert (await edge.http.post("/v1/responses/input_tokens", json=body(model="auto"))).status_code == 200
    upstream.will(NO_QUOTA, Turn("a"), Turn("b"))
    assert await who(edge, model="cloud") == "resp-unlisted"
    await edge.respond(model="cloud", generate=False)
    assert await who(edge, model="cloud") == "resp-unlisted"


@pytest.mark.parametrize("is_late", [False, True])
async def test_a_slow_choice_holds_the_headers_back_for_a_while(edge, worker, upstream, monkeypatch, is_late):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(streaming, "ROUTE_WAIT_SECONDS", 0.01 if is_late else 60)
    worker.play(ACCEPTED, fails := asyncio.Event(), FULL)
    upstream.will(Turn("a"))
    if not is_late:
        asyncio.get_running_loop().call_later(0.1, fails.set)
    async with edge.http.stream("POST", "/v1/responses", json=body(model="auto", stream=True)) as answer:
        fails.set()
        has_comment = f"\n: {HEADER}: chat-1\n" in (await answer.aread()).decode()
    assert (answer.headers.get(HEADER), has_comment) == ((None, True) if is_late else ("chat-1", False))


async def test_a_websocket_the_log_and_the_monitor_say_who_answered(edge, worker, upstream, caplog):
    caplog.set_level(logging.INFO)
    worker.play(FULL)
    upstream.will(Turn("a"))
    async with connect(f"ws://127.0.0.1:{edge.port}/v1/responses", proxy=None) as socket:
        await socket.send(json.dumps(body(type="response.create", model="auto")))
        while (frame := json.loads(await socket.recv()))["type"] not in TERMINAL:
            pass
    assert (frame["response"]["model"], frame["headers"]) == ("auto", {HEADER: "chat-1"})
    turns = (await edge.http.get("/monitor")).json()["requests"]
    assert [(turn["route"], turn["model"], turn["outcome"]) for turn in turns] == [
        *(("auto", "chat-1", "complete"), ("auto", MODEL, "failed"))
    ]
    assert "websocket chat-1 complete" in caplog.text
    assert f"route: auto; fallbacks: {MODEL}=rate_limit_exceeded" in caplog.text


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ('routes.a.models = ["codr"]', r"\[routes.a\] names 'codr'.*Did you mean 'coder'"),
        ('routes.a.models = ["b"]\nroutes.b.models = ["coder", "a"]', "a -> b -> a"),
        ('routes.a.models = ["a"]', "a -> a"),
        ('routes.c.models = ["coder"]', "a name of its own"),
        ("routes.a.models = []", "must list"),
        ('routes.a.model = ["coder"]', "Did you mean `models`"),
    ],
)
def test_a_wrong_route_is_named_at_the_start(tmp_path, lines, words):
    (path := tmp_path / "t.toml").write_text(f'models.coder = {{source = "a/b", aliases = ["c"]}}\n{lines}')
    with pytest.raises(StartupError, match=words):
        load_config(path)


@pytest.mark.parametrize("seed", range(20))
def test_routes_in_routes_give_each_model_once_in_the_order_of_a_walk(seed):
    rng, models = random.Random(seed), {name: ModelConfig(aliases=(name.upper(),)) for name in "abcd"}
    lists = {}
    for number in range(6):
        lists[f"r{number}"] = tuple(rng.choices([*"abcdABCD", *lists], k=rng.randint(1, 4)))

    def walk(name):
        return [found for each in lists[name] for found in walk(each)] if name in lists else [name.lower()]

    routes = complete_routes({name: RouteConfig(lists[name]) for name in rng.sample([*lists], 6)}, models, {})
    assert all(list(routes[name].models) == list(dict.fromkeys(walk(name))) for name in lists)
