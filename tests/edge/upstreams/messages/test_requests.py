"""What a Messages upstream is sent. The mock fails any test in which it refuses a request unexpectedly."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.edge.client import PATCH, PATCH_TOOL, function
from tests.edge.upstreams.asking import call, calls_in, result, text_in, user
from tests.edge.upstreams.messages.mock_claude import HAIKU, OPUS, SONNET, claude_error
from tests.edge.upstreams.messages.rules import MIDDLE, check_messages
from tests.edge.upstreams.mock_upstream import KEY
from tests.edge.upstreams.replies import Turn
from tests.edge.upstreams.test_properties import ITEMS, as_sent, order
from tests.support.pdfs import pdf
from trunkline_edge.upstreams.messages_request import messages_request

READ = function("read", path="string")
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()
ADAPTIVE = {"type": "adaptive", "display": "summarized"}


def refusals_of(mock):
    refusals, mock.refusals = mock.refusals, []
    return len(refusals)


@given(st.lists(ITEMS, max_size=10))
def test_any_history_passes_anthropics_rules(items):
    request = messages_request(order(items))
    check_messages(as_sent(request), request.headers, MIDDLE)


async def test_the_list_gives_each_models_context_and_efforts_beyond_its_first_page(edge):
    listed = (await edge.http.get("/v1/models?client_version=1")).json()["models"]
    found = {
        each["slug"]: (
            each["context_window"],
            [level["effort"] for level in each["supported_reasoning_levels"]],
        )
        for each in listed
        if "." not in each["slug"]
    }
    assert found[SONNET] == (1_000_000, ["low", "medium", "high", "max"])
    assert found[HAIKU][0] == 200_000 and "high" in found[HAIKU][1]
    assert "claude-old-1" not in found


@pytest.mark.parametrize(
    ("model", "effort", "thinking", "sent_effort"),
    [
        (OPUS, None, None, None),
        (OPUS, "xhigh", ADAPTIVE, "xhigh"),
        (OPUS, "none", None, "low"),
        (SONNET, "none", {"type": "disabled"}, None),
        (SONNET, "minimal", ADAPTIVE, "low"),
        (SONNET, "xhigh", ADAPTIVE, "max"),
        ("claude-haiku-4-5", "low", {"type": "enabled", "budget_tokens": 2048}, None),
        (HAIKU, "max", {"type": "enabled", "budget_tokens": 8000}, None),
        ("claude-opus-5.5", "high", ADAPTIVE, "high"),
        ("claude-haiku-4.5", "low", {"type": "enabled", "budget_tokens": 2048}, None),
    ],
)
async def test_an_effort_becomes_the_thinking_that_the_model_has(
    edge, mock, model, effort, thinking, sent_effort
):
    mock.will(Turn("Hi."))
    await edge.respond(model=model, reasoning={"effort": effort})
    seen = mock.requests[-1]
    assert (seen.path, seen.body.get("thinking")) == ("/v1/messages", thinking)
    assert seen.body.get("output_config", {}).get("effort") == sent_effort
    assert ("anthropic-beta" in seen.headers) == ("budget_tokens" in (thinking or ()))
    assert seen.headers.get("x-api-key") == (None if "." in model else KEY)


@pytest.mark.parametrize(
    ("model", "fields", "num_refusals"),
    [
        ("unlisted-haiku", {"reasoning": {"effort": "high"}}, 3),
        ("unlisted-sonnet", {"reasoning": {"effort": "xhigh"}}, 1),
        ("unlisted-opus", {"reasoning": {"effort": "none"}}, 1),
        (OPUS, {"temperature": 0.2}, 1),
        (SONNET, {"tools": [READ | {"strict": True}]}, 1),
    ],
)
async def test_what_no_list_tells_is_refused_only_once(edge, mock, model, fields, num_refusals):
    mock.will(Turn("One."), Turn("Two."))
    for expected in ("One.", "Two."):
        assert text_in(await edge.respond(model=model, **fields)) == expected
    assert refusals_of(mock) == num_refusals


@pytest.mark.parametrize(
    ("model", "fields", "left_out"),
    [
        (
            SONNET,
            {"temperature": 0.2, "top_k": 5, "thinking": {"type": "adaptive"}},
            {"temperature", "top_k"},
        ),
        (SONNET, {"temperature": 0.2, "top_p": 0.5}, {"top_p"}),
        (OPUS, {"top_k": 5}, {"top_k"}),
    ],
)
async def test_sampling_that_claude_refuses_is_left_out_and_named(
    edge, mock, stream, model, fields, left_out
):
    for _ in range(2):
        mock.will(Turn("Hi."))
        request = {"model": model, "messages": [user("Go.")], "stream": stream, **fields}
        answer = await edge.http.post("/v1/messages", json=request)
        assert set(answer.headers["x-trunkline-left-out"].replace(",", " ").split()) == left_out
        assert fields.keys() - mock.last.keys() == left_out
    assert refusals_of(mock) == 1


async def test_a_temperature_is_left_out_only_while_the_model_thinks(edge, mock):
    mock.will(Turn("One."), Turn("Two."))
    await edge.respond(model=SONNET, temperature=0.2, reasoning={"effort": "low"})
    assert "temperature" not in mock.last and refusals_of(mock) == 1
    answer = await edge.post(model=SONNET, temperature=0.2)
    assert mock.last["temperature"] == 0.2 and "x-trunkline-left-out" not in answer.headers


@pytest.mark.parametrize(("asked", "sent"), [(None, 16_000), (300, 300), (99_000, 16_000)])
async def test_there_is_always_an_output_limit_that_the_model_takes(edge, mock, asked, sent):
    mock.will(Turn("Hi."))
    await edge.respond(model=HAIKU, max_output_tokens=asked, reasoning={"effort": "high"})
    assert mock.last["max_tokens"] == sent


async def test_an_output_limit_beyond_the_context_is_halved(edge, mock):
    words = "input length and `max_tokens` exceed context limit: 195000 + 16000 > 200000"
    mock.will(*[claude_error(400, "invalid_request_error", words)] * 2, Turn("Hi."))
    await edge.respond(model=HAIKU)
    assert [seen.body["max_tokens"] for seen in mock.requests] == [16_000, 8000, 4000]


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({"tool_choice": "required"}, {"type": "any"}),
        ({"tool_choice": {"type": "function", "name": "read"}}, {"type": "tool", "name": "read"}),
        ({"parallel_tool_calls": False}, {"type": "auto", "disable_parallel_tool_use": True}),
    ],
)
async def test_a_tool_choice_is_sent_and_wins_over_a_thinking_budget(edge, mock, fields, sent):
    mock.will(Turn(calls=[("read", {"path": "a"})]))
    await edge.respond(model=HAIKU, tools=[READ, PATCH_TOOL], reasoning={"effort": "low"}, **fields)
    assert mock.last["tool_choice"].items() >= sent.items()
    assert ("thinking" in mock.last) == (sent["type"] == "auto")


async def test_a_model_that_cannot_be_forced_is_asked_until_it_calls(edge, mock):
    mock.will(Turn("No need."), Turn(calls=[("read", {"path": "a"})]))
    choice = {"type": "function", "name": "read"}
    response = await edge.respond(model=OPUS, tools=[READ, PATCH_TOOL], tool_choice=choice)
    assert len(calls_in(response)) == refusals_of(mock) == 1
    assert [tool["name"] for tool in mock.last["tools"]] == ["read"]


async def test_a_custom_tools_text_makes_the_round_trip(edge, mock):
    mock.will(Turn(calls=[("apply_patch", {"input": PATCH})]), Turn("Done."))
    [made] = calls_in(await edge.respond(model=OPUS, tools=[PATCH_TOOL]))
    assert (made["type"], made["input"]) == ("custom_tool_call", PATCH)
    outcome = {"type": "custom_tool_call_output", "call_id": made["call_id"], "output": ""}
    await edge.respond(model=OPUS, tools=[PATCH_TOOL], input=[user("Hi."), made, outcome])
    assert mock.last["messages"][1]["content"][0]["input"] == {"input": PATCH}


async def test_another_models_tool_loop_goes_on(edge, mock):
    reasoning = {"type": "reasoning", "summary": [], "encrypted_content": "another vendor's"}
    history = [user("Hi."), reasoning, call("functions.read:0"), result("functions.read:0")]
    mock.will(Turn("Done."))
    await edge.respond(model=HAIKU, tools=[READ], input=history, reasoning={"effort": "high"})
    assert "thinking" not in json.dumps(mock.last)


async def test_images_and_pdfs_are_sent_in_messages_and_in_results(edge, mock):
    data = base64.b64encode(pdf("Pin 7.")).decode()
    parts = [
        {"type": "input_image", "image_url": f"data:image/jpeg;base64,{PNG}"},
        {"type": "input_image", "image_url": "https://example.com/a.png"},
        {"type": "input_image", "image_url": "data:image/bmp;base64,Qk0A"},
        {"type": "input_file", "filename": "a.pdf", "file_data": f"data:application/pdf;base64,{data}"},
    ]
    mock.will(Turn("Seen."))
    await edge.respond(model=OPUS, tools=[READ], input=[user(parts), call("c"), result("c", parts)])
    first, _, last = mock.last["messages"]
    for blocks in (first["content"], last["content"][0]["content"]):
        assert [block["type"] for block in blocks] == ["image", "image", "text", "document"]
        assert (blocks[0]["source"]["media_type"], blocks[3]["source"]["data"]) == ("image/png", data)


async def test_a_schema_is_enforced_as_far_as_it_can_be_unless_it_is_strict(edge, mock):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
    output = {"type": "json_schema", "name": "count", "schema": schema | {"additionalProperties": False}}
    mock.will(Turn('{"n":2}'))
    assert text_in(await edge.respond(model=OPUS, text={"format": output | {"schema": schema}})) == '{"n":2}'
    assert '"minimum":1' in mock.last["output_config"]["format"]["schema"]["properties"]["n"]["description"]
    refusal = await edge.refusal(400, model=OPUS, text={"format": output | {"strict": True}})
    assert "'minimum' is not supported" in refusal["message"] and refusals_of(mock) == 1


async def test_any_json_object_is_asked_for_in_words_and_comes_without_a_fence(edge, mock, stream):
    mock.will(Turn('```json\n{"a": "```"}\n```'))
    response = await edge.respond(stream, model=OPUS, text={"format": {"type": "json_object"}})
    assert text_in(response) == '{"a": "```"}' and "JSON alone" in mock.last["system"][-1]["text"]


async def test_a_blank_stop_sequence_is_applied_by_the_edge(chat, mock):
    mock.will(Turn("One.\nTwo."))
    [choice] = (await chat.create(model=OPUS, messages=[user("Go.")], stop=["\n"])).choices
    assert choice.message.content == "One."
