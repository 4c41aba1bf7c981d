"""Each vendor's known demands, against a mock that makes them."""

import json

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.edge.client import function, namespace
from tests.edge.upstreams.asking import call, calls_in, events_from, result, text_in, user
from tests.edge.upstreams.mock_upstream import CHAT, RESPONSES
from tests.edge.upstreams.replies import HANG, Raw, Turn, error, event, whole
from trunkline_edge.upstreams.pool import ASSUMED_CONTEXT, connected_upstreams
from trunkline_edge.upstreams.stop_sequences import until_stop
from trunkline_edge.upstreams.vendors import vendor_of
from trunkline_protos.conversation_pb2 import Event, Finish, Sampling
from trunkline_runtime.config import UpstreamConfig

READ = function("read", path="string")
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {}}


@pytest.fixture
def config(config):
    plan = replace(config.upstreams["plan"], models=("co-*", "gpt-*", "gemini-*", "claude-*"))
    return replace(config, upstreams=config.upstreams | {"plan": plan})


def tools_of(server, count):
    return namespace(f"mcp__{server}__", *(function(f"tool{n}") for n in range(count)))


async def catalog(config, field="context"):
    async with connected_upstreams(config) as upstreams:
        return {each.model: getattr(each, field) for each in await upstreams.descriptions()}


@pytest.mark.parametrize("model", ["co-chat", "co-responses", "claude-opus-5.5"])
async def test_copilot_gets_a_tool_with_any_history_that_has_calls(edge, mock, model):
    mock.will(Turn("So far."), Turn("Hello."))
    await edge.respond(model=model, input=[user("Go."), call("c"), result("c"), user("Summarize.")])
    assert len(mock.last["tools"]) == 1 and mock.last["tool_choice"] in ("none", {"type": "none"})
    await edge.respond(model=model)
    assert "tools" not in mock.last


def test_rows_apply_by_host_and_model_and_add_up():
    def vendor(host, model):
        return vendor_of(UpstreamConfig("chat", f"https://{host}/v1", models=("*",)), "", model)

    newer = vendor("api.openai.com", "GPT-5.5")
    assert (newer.tools_endpoint, newer.completion_tokens, newer.max_tools) == ("responses", True, 128)
    assert vendor("api.openai.com", "gpt-5").tools_endpoint is None
    assert vendor("api.openai.com.example", "gpt-5.5").max_tools is None
    assert vendor("api.deepseek.com", "any").needs_reasoning


async def test_deepseek_gets_reasoning_on_every_message_and_keeps_the_real_one(edge, mock):
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Plan."}]}
    history = [user("Go."), thought, call("a"), result("a"), call("b"), result("b")]
    for _ in range(2):
        mock.will(Turn("Done."))
        await edge.respond(model="chat-deepseek", input=history)
        turns = [each for each in mock.last["messages"] if each["role"] == "assistant"]
        assert [each["reasoning_content"] for each in turns] == ["Plan.", ""]
    assert "must be passed back" in mock.refusals.pop()


async def test_tools_with_reasoning_move_to_responses_and_other_requests_stay(edge, mock):
    mock.will(*[Turn("Hello.")] * 3)
    for _ in range(2):
        await edge.respond(model="chat-gpt-6", tools=[READ], reasoning={"effort": "high"})
        assert mock.last["reasoning"] == {"effort": "high"}
    await edge.respond(model="chat-gpt-6")
    assert [seen.path for seen in mock.requests] == [CHAT, RESPONSES, RESPONSES, CHAT]
    assert "use /v1/responses" in mock.refusals.pop()


@pytest.mark.parametrize("settings", ["", 'extra_body = { reasoning_effort = "none" }'])
async def test_a_gateway_without_responses_is_named_with_a_cure_that_works(edge, mock, settings):
    mock.overrides["/v1/responses"] = error(404, "Not Found")
    mock.will(Turn("Hello."))
    answer = await edge.post(model="chat-gpt-6", tools=[READ], reasoning={"effort": "high"})
    assert answer.status_code == (200 if settings else 400)
    if not settings:
        assert "only at /responses" in answer.text and "extra_body = { reasoning_effort" in answer.text
        assert "use /v1/responses" in mock.refusals.pop()


@pytest.mark.parametrize(("model", "num_refusals"), [("gpt-9", 1), ("chat-gpt-4", 2)])
async def test_too_many_tools_are_answered_with_what_to_switch_off(edge, mock, model, num_refusals):
    refusal = await edge.refusal(400, model=model, tools=[READ, tools_of("fs", 30), tools_of("jira", 100)])
    assert "takes 128 tools, and the request has 131" in refusal["message"]
    assert "(jira has 100, fs has 30)" in refusal["message"] and "--tool-search" in refusal["message"]
    assert len(mock.refusals) == num_refusals
    mock.refusals.clear()


async def test_found_tools_past_the_limit_give_way_to_newer_ones_and_can_still_be_called(edge, mock):
    def search(call_id, tools):
        fields = {"call_id": call_id, "execution": "client"}
        asked = {"type": "tool_search_call", "arguments": {}, **fields}
        return [asked, {"type": "tool_search_output", "tools": [tools], **fields}]

    used = [call("c", "tool0", namespace="mcp__old__"), result("c")]
    history = [user("Go."), *search("a", tools_of("old", 100)), *used, *search("b", tools_of("new", 100))]
    mock.will(Turn(calls=[("mcp__old__tool1", {})]))
    [made] = calls_in(await edge.respond(model="gpt-9", input=history, tools=[READ, SEARCH]))
    sent = {tool["name"] for tool in mock.last["tools"]}
    assert len(sent) == 128 and "mcp__old__tool1" not in sent
    assert sent > {"read", "tool_search", "mcp__old__tool0", *(f"mcp__new__tool{n}" for n in range(100))}
    assert (made["namespace"], made["name"]) == ("mcp__old__", "tool1")


async def test_gemini_gets_no_list_of_types_and_others_get_the_schema_as_it_is(edge, mock):
    row = {"type": ["object", "null"], "properties": {"type": {"type": "string"}}}
    either = {"type": ["string", "array"], "items": row, "default": {"type": ["a"]}}
    schema = {"type": "object", "properties": {"rows": either}}
    mock.will(Turn("One."), Turn("Two."))
    for name in ("co-chat", "gemini-9"):
        await edge.respond(model=name, tools=[READ | {"parameters": schema}])
    plain, single = (seen.body["tools"][0]["function"]["parameters"] for seen in mock.requests)
    branches = [{"type": "string"}, {"type": "array", "items": row | {"type": "object", "nullable": True}}]
    assert plain == schema
    assert single["properties"]["rows"] == {"anyOf": branches, "default": {"type": ["a"]}}


async def test_a_refused_temperature_is_left_out_and_named_but_a_bad_value_is_an_error(edge, mock):
    mock.will(error(400, "Invalid 'temperature': decimal above maximum value."))
    assert "above maximum" in (await edge.refusal(400, model="resp-1", temperature=2))["message"]
    mock.will(error(400, "Unsupported parameter: 'temperature' is not supported with this model."))
    for _ in range(2):
        mock.will(Turn("Hello."))
        answer = await edge.post(model="resp-1", temperature=0, top_p=0.5)
        assert answer.headers["x-trunkline-left-out"] == "temperature"
        assert "temperature" not in mock.last and mock.last["top_p"] == 0.5


async def test_the_edge_stops_an_answer_for_an_upstream_that_takes_no_stop_sequence(config, mock):
    deltas = [event("output_text.delta", delta=text) for text in ("One. EN", "D Two.")]
    mock.will(Raw([event("output_item.added", item={"type": "message"}), *deltas, HANG]))
    mock.will(error(400, "Unsupported parameter: 'stop' is not supported."), Turn("One. END Two."))
    for model in ("resp-1", "chat-1"):
        events = await events_from(config, model, sampling=Sampling(stop=["END"]))
        assert ("".join(each.text for each in events), events[-1].finish.stop_sequence) == ("One. ", "END")
    await mock.client_left.wait()


@hypothesis_settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.text("ab.", min_size=1, max_size=4)), st.text("ab.", min_size=1, max_size=4))
async def test_where_an_answer_stops_does_not_depend_on_its_deltas(deltas, stop):
    async def batches():
        for delta in deltas:
            yield [Event(text=delta)]
        yield [Event(finish=Finish())]

    events = [each async for batch in until_stop(batches(), [stop]) for each in batch]
    before, matched, _ = "".join(deltas).partition(stop)
    assert ("".join(each.text for each in events), events[-1].finish.stop_sequence) == (before, matched)


@pytest.mark.parametrize("settings", ["extra_body = { seed = 7, chat_template_kwargs = { a = 1, b = 1 } }"])
async def test_extra_body_is_merged_into_the_request_and_wins(edge, mock):
    mock.known_fields = {"chat_template_kwargs"}
    mock.will(Turn("Hello."))
    fields = {"seed": 1, "chat_template_kwargs": {"b": 2, "c": 2}}
    await edge.http.post(
        "/v1/chat/completions", json={"model": "chat-1", "messages": [user("Hi.")], **fields}
    )
    assert (mock.last["seed"], mock.last["chat_template_kwargs"]) == (7, {"a": 1, "b": 1, "c": 2})


async def test_codexs_newer_items_set_the_effort_and_stand_for_a_summary(edge, mock):
    mock.will(Turn("We met."), Turn("Hello."))
    compacted = await edge.respond(model="chat-1", input=[user("Hi."), {"type": "compaction_trigger"}])
    updates = [{"type": "configuration_update", "reasoning": {"effort": each}} for each in ("none", "high")]
    marks = [compacted["output"][0] | {"type": "context_compaction"}, {"type": "context_compaction"}]
    history = [*marks, *updates, user("Go on.")]
    assert text_in(await edge.respond(model="chat-1", input=history, reasoning={"effort": "low"})) == "Hello."
    assert mock.last["reasoning_effort"] == "high" and "We met." in json.dumps(mock.last)


async def test_geminis_prefix_does_not_hide_its_models(config, mock):
    mock.models = [{"id": f"models/{name}", "context_length": 5000} for name in ("chat-a", "chat-b")]
    lab = replace(config.upstreams["lab"], models=("chat-*", "models/chat-b"))
    assert await catalog(replace(config, upstreams={"lab": lab})) == {"chat-a": 5000, "models/chat-b": 5000}


async def test_copilots_catalog_heeds_its_picker_if_it_has_one(config, mock):
    config = replace(config, upstreams={"plan": config.upstreams["plan"]})
    for is_picked, expected in ((True, {"co-a"}), (False, {"co-a", "co-b"})):
        entries = [
            {"id": "co-a", "model_picker_enabled": is_picked},
            {"id": "co-b", "model_picker_enabled": False},
            {"id": "co-c", "model_picker_enabled": is_picked, "policy": {"state": "unconfigured"}},
        ]
        mock.overrides["/copilot/models"] = whole({"data": entries})
        assert (await catalog(config)).keys() == expected


async def test_lm_studio_tells_the_context_that_a_model_was_loaded_with(config, mock):
    mock.models = [{"id": f"chat-{name}", "owned_by": "organization_owner"} for name in "abc"]
    told = [
        {"id": "chat-a", "type": "llm", "max_context_length": 262_144, "loaded_context_length": 4096},
        {"id": "chat-b", "type": "vlm", "max_context_length": 262_144},
        {"id": "chat-c", "type": "embeddings"},
    ]
    mock.overrides["/api/v0/models"] = whole({"data": told})
    contexts = await catalog(config)
    assert [contexts.get(f"chat-{name}") for name in "abc"] == [4096, ASSUMED_CONTEXT, None]


async def test_llama_cpps_router_is_asked_about_its_loaded_models_alone(config, mock):
    states = {"chat-a": "loaded", "chat-b": "unloaded"}
    mock.models = [{"id": name, "owned_by": "llamacpp", "status": {"value": states[name]}} for name in states]
    for name in states:
        told = whole({"default_generation_settings": {"n_ctx": 8192}})
        mock.overrides[f"/props?model={name}&autoload=false"] = told
    contexts = await catalog(config)
    assert [contexts[name] for name in states] == [8192, ASSUMED_CONTEXT]


async def test_vllms_adapter_has_its_base_models_context(config, mock):
    mock.models.append({"id": "chat-lora", "parent": "chat-1", "max_model_len": None})
    assert (await catalog(config))["chat-lora"] == 32_768
