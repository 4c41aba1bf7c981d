"""The decoder and the turn loop with no server, as `trunkline explain` runs them."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.edge.client import PATCH_TOOL, body, function, namespace, outline
from tests.edge.scripted_worker import ACCEPTED, finish, text
from tests.support import openai_schema
from trunkline_edge.apis.responses.decoder import decode_request
from trunkline_edge.apis.responses.encoder import ResponseEncoder
from trunkline_edge.core import limits
from trunkline_edge.core.errors import TooLarge
from trunkline_edge.core.hosted_tools import hosted_types, leave_out
from trunkline_edge.turn import tool_offers
from trunkline_edge.turn.loop import run_turn
from trunkline_protos.conversation_pb2 import ROLE_ASSISTANT, ROLE_SYSTEM, ROLE_USER, Part, Sampling
from trunkline_runtime.errors import InvalidRequest, TrunklineError
from trunkline_toolbroker.broker import NameBroker


class LocalBroker:
    def __init__(self):
        self.num_offers = 0
        self._broker = NameBroker()

    async def offer(self, request):
        self.num_offers += 1
        return self._broker.offer(request)

    async def resolve(self, request):
        return self._broker.resolve(request)


class Replying:
    def __init__(self, event):
        self._event = event

    async def generate(self, request):
        yield [ACCEPTED, self._event, finish()]


def decode(**fields):
    return decode_request(json.dumps(body(**fields)).encode())


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


async def respond(request_body, broker, model):
    request = decode_request(request_body)
    encoder = ResponseEncoder(request.echo)
    leave_out(request.turn.conversation, hosted_types(request.turn.conversation))
    async for events in run_turn(request.turn.conversation, tool_offers.Offers(broker), model):
        encoder.encode(events)
    return json.loads(msgspec.json.encode(encoder.result()))


def test_messages_keep_their_places_and_need_no_output_fields():
    history = [
        {"role": "developer", "content": "B"},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "C"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "D"}]},
        {"type": "message", "role": "assistant", "content": []},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "E"}], "novel": 1},
        {"role": "system", "content": "F"},
    ]
    messages = [item.message for item in decode(instructions="A", input=history).turn.conversation.items]
    assert "".join(message.parts[0].text for message in messages) == "ABCDEF"
    roles = [ROLE_SYSTEM, ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_ASSISTANT, ROLE_SYSTEM]
    assert [message.role for message in messages] == roles


def test_reasoning_is_replayed_from_its_content_or_else_its_summary():
    summary = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Short."}]}
    full = summary | {"content": [{"type": "reasoning_text", "text": "Long."}]}
    sealed = {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"}
    items = decode(input=[full, sealed, summary]).turn.conversation.items
    assert [item.reasoning for item in items] == ["Long.", "", "Short."]
    assert [item.reasoning_state.encrypted_content for item in items] == ["", "x", ""]
    assert [item.reasoning_state.is_summary_only for item in items] == [False, True, True]


def test_a_result_may_be_a_list_of_parts_and_no_base64_becomes_text():
    url = "data:image/png;base64,AAAA"
    parts = [
        {"type": "input_text", "text": "shot"},
        {"type": "input_image", "image_url": url},
        {"type": "input_audio", "data": "AAAA"},
    ]
    request = decode(input=[{"type": "function_call_output", "call_id": "1", "output": parts}])
    shot, image, note = request.turn.conversation.items[0].result.parts
    assert (shot, image) == (Part(text="shot"), Part(image_url=url))
    assert note.text == "[A part of type 'input_audio' cannot be shown.]"
    assert request.turn.left_out == {"input_audio"}


def test_sampling_settings_are_set_only_when_given():
    assert decode(temperature=None).turn.conversation.sampling == Sampling()
    given_settings = {
        "temperature": 0,
        "top_p": 0.5,
        "top_k": 3,
        "min_p": 0.1,
        "seed": 7,
        "max_output_tokens": 9,
    }
    conversation = decode(reasoning={"effort": "ultra"}, **given_settings).turn.conversation
    assert (conversation.sampling, conversation.reasoning_effort) == (Sampling(**given_settings), "ultra")


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "ude00", "😀", "a"])).map("".join))
def test_only_lone_surrogates_are_replaced(content):
    expected = content.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    conversation = decode(
        input=content, tools=[function("f") | {"parameters": {content: 1}}]
    ).turn.conversation
    assert conversation.items[0].message.parts[0].text == expected
    assert json.loads(conversation.tools[0].parameters_json) == {expected: 1}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"background": True}, "`background`"),
        ({"conversation": {"id": "c"}}, "`conversation`"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, r"input\[0\].*`compaction`"),
        ({"input": [{"role": "tool", "content": "x"}]}, "`role`"),
        ({"input": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "'input_audio'"),
        ({"input": []}, "no `input`"),
        ({"tools": [{"type": "mcp", "server_label": "fs", "command": "sh"}]}, "`command`"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "no `name`"),
        ({"tools": [namespace("a", namespace("b"))]}, "inside another namespace"),
        ({"tools": [PATCH_TOOL | {"format": {"type": "grammar"}}]}, "`definition`"),
        ({"tools": [function("f")] * (limits.MAX_TOOLS + 1)}, "the limit is 2048"),
        ({"tools": [function("f") | {"parameters": nested(limits.MAX_NESTING + 1)}]}, "nested more than 100"),
        ({"tools": [namespace("a", *[function("f")] * 2000) | {"description": "x" * 10_000}]}, "16 MB"),
        ({"text": {"format": {"type": "json_schema"}}}, "`schema`"),
        ({"temperature": 3}, "temperature"),
        ({"max_output_tokens": 2**40}, "max_output_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, cause):
    with pytest.raises(InvalidRequest, match=cause):
        decode(**fields)


def test_a_request_at_the_limits_passes():
    tools = [function("f") | {"parameters": nested(limits.MAX_NESTING) | {"a": {}}}] * limits.MAX_TOOLS
    assert len(decode(tools=tools).turn.conversation.tools) == limits.MAX_TOOLS


async def test_an_agents_turns_share_one_offer_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(tool_offers, "MAX_CACHED_OFFERS", 2)
    broker = LocalBroker()
    cache = tool_offers.Offers(broker)
    history = [{"type": "function_call", "call_id": "1", "name": "a", "arguments": "{}"}]
    await cache.tools_for(decode(tools=[function("a")]).turn.conversation)
    await cache.tools_for(decode(tools=[function("a")], input=history).turn.conversation)
    assert broker.num_offers == 1
    for name in "bca":
        await cache.tools_for(decode(tools=[function(name)]).turn.conversation)
    assert broker.num_offers == 4


async def test_tools_past_their_size_limit_never_reach_the_broker():
    tool = function("f") | {"description": "x" * limits.MAX_TOOL_BYTES}
    with pytest.raises(TooLarge, match="16 MB"):
        await tool_offers.Offers(None).tools_for(decode(tools=[tool]).turn.conversation)


def full_request():
    tools = [function("f", a="string"), namespace("n", function("g")), PATCH_TOOL, {"type": "web_search"}]
    history = [
        {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]},
        {"type": "reasoning", "summary": [{"text": "a"}], "content": [{"text": "b"}]},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "g", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "apply_patch", "input": "x"},
        {"type": "function_call_output", "call_id": "1", "output": [{"text": "c"}]},
    ]
    request = body(
        input=history,
        tools=tools,
        tool_choice={"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
        text={"format": {"type": "json_schema", "name": "a", "schema": {}, "strict": True}},
        reasoning={"effort": "low"},
        metadata={"a": "b"},
        **dict.fromkeys(["seed", "top_k", "top_p", "temperature", "max_output_tokens"], 1),
    )
    return json.loads(json.dumps(request))


def slots(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from slots(value[key])


ODD_VALUES = [None, True, -1, 2**70, 0.5, "", "a", "\ud83d", "custom", "namespace", [], [{}], {}, {"a": None}]


@settings(max_examples=400)
@given(slot=st.integers(0, len(list(slots(full_request()))) - 1), value=st.sampled_from(ODD_VALUES))
async def test_any_odd_field_gives_a_valid_answer_or_a_clear_error(slot, value):
    request = full_request()
    parent, key = list(slots(request))[slot]
    parent[key] = value
    try:
        response = await respond(json.dumps(request).encode(), LocalBroker(), Replying(text("Hi.")))
    except TrunklineError as error:
        assert isinstance(error, InvalidRequest)
        return
    assert outline(response) == [("message", "Hi.")]
    if openai_schema.has_schema():
        openai_schema.assert_valid_response(response)
