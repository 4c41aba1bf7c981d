"""Any history gives a request that a strict server takes, and any answer gives events or a named failure."""

import contextlib
import json

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from tests.edge.upstreams.replies import Turn, call_chunk, chunk
from tests.edge.upstreams.strictness import check_chat, check_responses
from trunkline_edge.upstreams.chat_reader import ChatReader
from trunkline_edge.upstreams.chat_request import chat_request
from trunkline_edge.upstreams.failures import BrokenAnswer, UpstreamError
from trunkline_edge.upstreams.listing import ModelFacts
from trunkline_edge.upstreams.quirks import UpstreamQuirks
from trunkline_edge.upstreams.responses_reader import ResponsesReader
from trunkline_edge.upstreams.responses_request import responses_request
from trunkline_edge.upstreams.vendors import Vendor
from trunkline_edge.upstreams.wire import UpstreamRequestSpec
from trunkline_protos.conversation_pb2 import (
    Conversation,
    Item,
    Message,
    Part,
    ToolCall,
    ToolName,
    ToolResult,
)

IDS = st.sampled_from(["", "a", "b"])
PARTS = st.lists(st.sampled_from([Part(text="t"), Part(text=""), Part(image_url="data:,")]), max_size=2)
ARGUMENTS = st.sampled_from(["{}", "", "[1]", '{"a":'])
ITEMS = st.one_of(
    st.builds(Item, message=st.builds(Message, role=st.integers(0, 2), parts=PARTS)),
    st.builds(
        Item, call=st.builds(ToolCall, call_id=IDS, name=st.just(ToolName(name="f")), arguments=ARGUMENTS)
    ),
    st.builds(Item, result=st.builds(ToolResult, call_id=IDS, parts=PARTS)),
    st.just(Item(reasoning="r")),
)
JUNK = st.sampled_from([None, True, -1, 2**70, 0.5, "", "\ud83d", [], [None], {}, {"type": 1}])


def order(items=()):
    conversation = Conversation(items=items)
    return UpstreamRequestSpec(
        "u",
        "m",
        Vendor(),
        (),
        conversation,
        ModelFacts(),
        UpstreamQuirks("responses"),
        None,
        lambda _item: True,
    )


def as_sent(request):
    return json.loads(msgspec.json.encode(request.body))


@given(st.lists(ITEMS, max_size=10))
def test_any_history_passes_a_strict_server(items):
    check_chat(as_sent(chat_request(order(items))))
    check_responses(as_sent(responses_request(order(items))), ())


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@given(st.booleans(), st.lists(st.tuples(st.integers(0), JUNK), min_size=1, max_size=3))
def test_junk_anywhere_in_an_answer_is_read_or_named(is_chat, damage):
    turn = Turn("Text.", [("f", {"a": 1})], "Plan.", "sealed")
    events = turn.chat().pieces[:-1] if is_chat else turn.responses().pieces
    spots = list(places(events))
    for number, junk in damage:
        owner, key = spots[number % len(spots)]
        owner[key] = junk
    reader = (ChatReader if is_chat else ResponsesReader)(order())
    with contextlib.suppress(BrokenAnswer, UpstreamError):
        reader.read([json.dumps(event).encode() for event in events])
        reader.finish()
        assert all(event.WhichOneof("kind") for event in reader.take())


def test_no_beginning_of_a_calls_arguments_is_delivered_whatever_the_finish_reason():
    arguments = json.dumps({"a": [1.5, True, None, {"b": {}}], "text": 'f() {\n"é"}\\'})
    for length in range(1, len(arguments) + 1):
        for reason in ("tool_calls", "length"):
            reader = ChatReader(order())
            reader.read(
                [json.dumps(c).encode() for c in (call_chunk(0, "c", "f", arguments[:length]), chunk(reason))]
            )
            reader.finish()
            assert bool(reader.take()) == (length == len(arguments)), arguments[:length]
