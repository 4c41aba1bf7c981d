"""Ollama is recognised, and asked through its own API, which can be told not to cut a prompt."""

import json

import pytest
from msgspec.structs import replace

from bench.ports import free_port
from tests.edge.upstreams.asking import call, calls_in, request_for, result, text_in, user
from tests.edge.upstreams.mock_upstream import CHAT, MockUpstream
from tests.edge.upstreams.replies import Raw, Turn, whole
from trunkline_edge.upstreams.pool import ASSUMED_CONTEXT, connected_upstreams

MODELS = [{"id": "chat-o:latest", "owned_by": "library"}, {"id": "chat-hub/org/o:Q4", "owned_by": "org"}]
READ = {"type": "function", "name": "read", "parameters": {"type": "object"}}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def lines(*messages, reason="stop"):
    end = {"done": True, "done_reason": reason, "prompt_eval_count": 30, "eval_count": 7}
    data = "".join(f"{json.dumps(line)}\n" for line in [*({"message": each} for each in messages), end])
    return Raw([data[:20].encode(), data[20:].encode()], headers={"content-type": "application/x-ndjson"})


def as_ollama(mock):
    mock.models = MODELS
    mock.overrides["/api/ps"] = whole({"models": [{"name": "chat-o:latest", "context_length": 4096}]})
    return mock


@pytest.fixture
def mock(mock):
    return as_ollama(mock)


async def test_the_catalog_has_a_loaded_models_context_also_once_it_is_unloaded(config, mock):
    async with connected_upstreams(config) as upstreams:
        for _ in range(2):
            await upstreams.upstreams[0].list.fetch()
            contexts = {each.model: each.context for each in await upstreams.descriptions("chat-o")}
            assert (contexts["chat-o:latest"], contexts["chat-o"]) == (4096, 4096)
            assert contexts["chat-hub/org/o:Q4"] == ASSUMED_CONTEXT
            mock.overrides["/api/ps"] = whole({"models": []})


@pytest.mark.parametrize("settings", ["extra_body = { options = { num_ctx = 65536 } }"])
async def test_a_context_in_extra_body_is_asked_for_and_is_in_the_catalog(edge, mock):
    mock.will(lines({"content": "Hello."}))
    await edge.respond(model="chat-o", top_k=5)
    assert mock.last["options"] == {"top_k": 5, "num_ctx": 65_536}
    catalog = (await edge.http.get("/v1/models")).json()["models"]
    assert {each["slug"]: each["context_window"] for each in catalog}["chat-o:latest"] == 65_536


async def test_a_turn_forbids_cutting_and_keeps_its_reasoning_calls_and_images(edge, mock):
    made = {"tool_calls": [{"id": "call_1", "function": {"name": "read", "arguments": {"path": "<b>"}}}]}
    mock.will(lines({"thinking": "Plan."}, {"content": "Look"}, {"content": "ing."}, made), lines(made))
    question = user([{"type": "input_text", "text": "See."}, IMAGE])
    history = [question, call("c", arguments='{"path": "a"}'), result("c")]
    fields = {"model": "chat-o", "tools": [READ], "top_k": 5, "reasoning": {"effort": "minimal"}}
    response = await edge.respond(True, input=history, **fields)
    [read] = calls_in(response)
    assert (text_in(response), json.loads(read["arguments"])) == ("Looking.", {"path": "<b>"})
    assert (response["usage"]["input_tokens"], response["usage"]["output_tokens"]) == (30, 7)
    sent = mock.last
    assert (mock.requests[0].path, sent["truncate"], sent["shift"]) == ("/api/chat", False, False)
    assert (sent["options"], sent["think"]) == ({"top_k": 5}, "low")
    earlier_call = {"id": "c", "function": {"name": "read", "arguments": {"path": "a"}}}
    assert sent["messages"] == [
        {"role": "user", "content": "See.", "images": ["AAAA"]},
        {"role": "assistant", "content": "", "tool_calls": [earlier_call]},
        {"role": "tool", "content": "ok", "tool_call_id": "c", "tool_name": "read"},
    ]
    await edge.respond(input=[*history, *response["output"], result(read["call_id"])], **fields)
    assert mock.last["messages"][3]["thinking"] == "Plan."


@pytest.mark.parametrize(
    "reply",
    [
        whole({"error": "the input length exceeds the context length"}, 400),
        whole({"error": "the prompt is longer than the context length currently available"}, 400),
        lines({"content": "Once upon"}, reason="length"),
    ],
)
async def test_a_full_context_is_an_overflow_though_its_size_is_unknown(edge, mock, reply):
    mock.will(reply)
    assert (await edge.refusal(400, model="chat-hub/org/o:Q4"))["code"] == "context_length_exceeded"


async def test_the_requests_own_limit_is_no_overflow(edge, mock):
    mock.will(lines({"content": "Once upon"}, reason="length"))
    assert (await edge.respond(model="chat-o", max_output_tokens=7))["status"] == "incomplete"
    assert mock.last["options"] == {"num_predict": 7}


@pytest.mark.parametrize(("given", "form"), [("", {"raw": True}), ("b", {"suffix": "b"})])
async def test_a_completion_gets_no_chat_template_and_is_not_cut(edge, mock, given, form):
    mock.will(Raw([b'{"response": "<think>x"}\n', *lines(reason="length").pieces]))
    asked = {"model": "chat-o", "prompt": "a", "suffix": given, "max_tokens": 7, "seed": -1}
    [choice] = (await edge.http.post("/v1/completions", json=asked)).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("<think>x", "length")
    assert mock.requests[0].path == "/api/generate"
    sent = {"model": "chat-o", "prompt": "a", "stream": True, "truncate": False, "shift": False}
    assert mock.last == sent | form | {"options": {"num_predict": 7, "seed": -1}}


async def test_a_server_that_only_names_its_models_alike_keeps_its_api(config, mock):
    mock.overrides["/api/ps"] = whole({}, 404)
    mock.will(Turn("Hello."))
    async with connected_upstreams(config) as upstreams:
        model = await upstreams.model("chat-o")
        assert [batch async for batch in model.generate(request_for())]
    assert mock.requests[0].path == CHAT


async def test_an_ollama_that_starts_late_is_known_at_its_first_turn(config):
    port = free_port()
    late = replace(config.upstreams["cloud"], base_url=f"http://127.0.0.1:{port}/v1", models=("resp-*",))
    async with connected_upstreams(replace(config, upstreams={"late": late})) as upstreams:
        await upstreams.descriptions()
        assert "cannot be reached" in upstreams.absences()[0]
        async with as_ollama(MockUpstream()).running(port):
            assert (await upstreams.model("resp-1")).endpoint(False) == "api/chat"
