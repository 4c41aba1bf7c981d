"""What each client API gets from a Messages upstream: thinking that comes back whole, endings and errors."""

import contextlib
import json

import anthropic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.edge.client import function, outline
from tests.edge.upstreams.asking import calls_in, result, text_in, user
from tests.edge.upstreams.messages.mock_claude import (
    HAIKU,
    OPUS,
    SONNET,
    block_events,
    call_events,
    claude_error,
    sse,
    started,
    stopped,
    text_events,
)
from tests.edge.upstreams.replies import CUT, Raw, Turn, whole
from tests.edge.upstreams.test_client_apis import CHAT_TOOLS, SCHEMA
from tests.edge.upstreams.test_properties import JUNK, order, places
from trunkline_edge.upstreams.failures import BrokenAnswer, UpstreamError
from trunkline_edge.upstreams.messages_reader import MessagesReader

READ = function("read", path="string")
PLAN = "\n A plan. \n"
THOUGHTFUL = Turn("Reading.", [("read", {"path": "é"})], PLAN, "redacted")
OVERLOADED = sse("error", error={"type": "overloaded_error", "message": "Overloaded"})


def replayed(mock):
    return [block["type"] for block in mock.last["messages"][1]["content"]]


def assert_all_came_back(mock):
    """The mock has checked the signatures."""
    assert replayed(mock) == ["thinking", "redacted_thinking", "text", "tool_use"]
    assert mock.last["thinking"] == mock.requests[0].body["thinking"]


@pytest.mark.parametrize("model", [OPUS, HAIKU, "claude-opus-5.5", "unlisted-sonnet"])
async def test_thinking_comes_back_from_a_responses_client(edge, mock, model):
    mock.will(THOUGHTFUL, Turn("Done."))
    request = {"model": model, "tools": [READ], "reasoning": {"effort": "low"}, "store": False}
    first = await edge.respond(stream=True, **request)
    thought = first["output"][0]
    assert [part["text"] for part in thought["summary" if "claude" in model else "content"]] == [PLAN]
    await edge.respond(
        **request, input=[user("Hi."), *first["output"], result(calls_in(first)[0]["call_id"])]
    )
    assert_all_came_back(mock)


async def test_thinking_comes_back_from_the_store(edge, mock):
    mock.will(THOUGHTFUL, Turn("Done."))
    request = {"model": OPUS, "tools": [READ], "reasoning": {"effort": "low"}}
    first = await edge.respond(**request)
    await edge.respond(
        **request, previous_response_id=first["id"], input=[result(calls_in(first)[0]["call_id"])]
    )
    assert_all_came_back(mock)


async def test_thinking_comes_back_from_a_chat_client(chat, mock):
    mock.will(THOUGHTFUL, Turn("Done."))
    request = {"model": OPUS, "tools": CHAT_TOOLS, "reasoning_effort": "low"}
    message = (await chat.create(**request, messages=[user("Go.")])).choices[0].message
    assert message.reasoning_content == PLAN
    outcome = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}
    await chat.create(**request, messages=[user("Go."), message, outcome])
    assert_all_came_back(mock)


async def test_thinking_comes_back_from_a_messages_client(messages, mock):
    mock.will(THOUGHTFUL, Turn("Done."))
    request = {"model": OPUS, "max_tokens": 2000, "tools": [{"name": "read", "input_schema": SCHEMA}]}
    request["thinking"] = {"type": "adaptive"}
    async with messages.stream(**request, messages=[user("Go.")]) as stream:
        first = await stream.get_final_message()
    assert (first.content[0].thinking, first.stop_reason) == (PLAN, "tool_use")
    outcome = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "ok"}
    history = [user("Go."), {"role": "assistant", "content": first.content}, user([outcome])]
    await messages.create(**request, messages=history)
    assert_all_came_back(mock)


async def test_hidden_thinking_comes_back_only_to_the_model_that_wrote_it(edge, mock):
    mock.will(Turn("One.", reasoning=PLAN), Turn("Two."), Turn("Three."))
    history = [user("Hi."), *(await edge.respond(model=OPUS))["output"], user("More.")]
    await edge.respond(model=OPUS, input=history)
    assert replayed(mock) == ["thinking", "text"]
    await edge.respond(model=SONNET, input=history)
    assert replayed(mock) == ["text"]


async def test_thinking_that_is_bound_to_other_instructions_costs_one_refusal(edge, mock):
    mock.will(*[Turn("Yes.", reasoning=f"Plan {n}.") for n in range(3)])
    history = [user("Hi.")]
    for instructions in ("Old.", "New.", "New."):
        response = await edge.respond(model=OPUS, instructions=instructions, input=history)
        history += [*response["output"], user("More.")]
    assert [each["content"][0]["type"] for each in mock.last["messages"][1::2]] == ["text", "thinking"]
    assert "signature" in mock.refusals.pop()


async def test_usage_has_the_caches_reads_and_writes_in_each_api(edge, chat, messages, mock):
    begun = started(input_tokens=3, cache_read_input_tokens=500, cache_creation_input_tokens=40)
    mock.will(*[Raw([begun, *text_events(0, "Hi."), stopped("end_turn")])] * 3)
    details = {"cached_tokens": 500, "cache_write_tokens": 40}
    usage = (await edge.respond(model=OPUS))["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]) == (543, details)
    assert (usage["output_tokens"], usage["output_tokens_details"]["reasoning_tokens"]) == (20, 5)
    usage = (await chat.create(model=OPUS, messages=[user("Go.")])).usage
    assert (usage.prompt_tokens, usage.prompt_tokens_details.to_dict()) == (543, details)
    usage = (await messages.create(model=OPUS, max_tokens=99, messages=[user("Go.")])).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (
        3,
        500,
        40,
    )


@pytest.mark.parametrize(
    ("reason", "sequence"), [("stop_sequence", "END"), ("max_tokens", None), ("refusal", None)]
)
async def test_the_reason_to_stop_is_kept(messages, mock, reason, sequence):
    mock.will(Raw([started(), *text_events(0, "Hi."), stopped(reason, sequence)]))
    answer = await messages.create(model=OPUS, max_tokens=99, messages=[user("Go.")], stop_sequences=["END"])
    assert (answer.stop_reason, answer.stop_sequence, mock.last["stop_sequences"]) == (
        reason,
        sequence,
        ["END"],
    )


@pytest.mark.parametrize("cut_off", ["", '{"path": "b'])
async def test_a_call_that_the_limit_cut_off_is_not_delivered(edge, mock, cut_off):
    calls = [*call_events(0, "list", ""), *call_events(1, "read", cut_off)]
    mock.will(Raw([started(), *calls, stopped("max_tokens")]))
    response = await edge.respond(model=OPUS, tools=[READ, function("list")])
    assert (response["status"], outline(response)) == ("incomplete", [("function_call", "{}")])


async def test_a_whole_answer_is_read_too(edge, mock):
    made = {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {"path": "a"}}
    content = [{"type": "thinking", "thinking": "Plan."}, {"type": "text", "text": "Reading."}, made]
    mock.will(whole({"type": "message", "content": content, "stop_reason": "tool_use"}))
    response = await edge.respond(model="unlisted-1", tools=[READ])
    assert outline(response) == [
        ("reasoning", "Plan."),
        ("message", "Reading."),
        ("function_call", '{"path":"a"}'),
    ]


async def test_an_overload_before_any_output_is_tried_again(edge, mock):
    mock.will(claude_error(529, "overloaded_error", "Overloaded"), Raw([started(), OVERLOADED]), Turn("Hi."))
    assert text_in(await edge.respond(model=OPUS)) == "Hi."


@pytest.mark.parametrize(
    ("ending", "words"), [([OVERLOADED], "Overloaded"), ([CUT], "closed"), ([], "ended")]
)
async def test_a_stream_that_breaks_fails_the_turn_and_delivers_no_call(edge, mock, ending, words):
    mock.will(Raw([started(), *text_events(0, "Reading."), *call_events(1, "read", "{}"), *ending]))
    response = await edge.respond(stream=True, model=OPUS, tools=[READ])
    assert (response["status"], calls_in(response), len(mock.requests)) == ("failed", [], 1)
    assert words in response["error"]["message"]


async def test_an_overflow_has_the_agent_compact(edge, messages, mock):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 2\d+ tokens > 200000 maximum"):
        await messages.create(model=HAIKU, max_tokens=99, messages=[user("word " * 170_000)])
    assert "too long" in mock.refusals.pop()
    mock.will(Raw([started(), stopped("model_context_window_exceeded")]))
    assert (await edge.refusal(400, model=OPUS))["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "words",
    [
        "Your credit balance is too low to access the Anthropic API.",
        "You have reached your specified API usage limits.",
    ],
)
async def test_spent_credit_is_a_spent_quota(edge, mock, words):
    mock.will(claude_error(400, "invalid_request_error", words))
    assert (await edge.refusal(429, model=OPUS))["code"] == "insufficient_quota"


@given(st.lists(st.tuples(st.integers(0), JUNK), min_size=1, max_size=3))
def test_junk_anywhere_in_an_answer_is_read_or_named(damage):
    thinking = block_events(0, {"type": "thinking"}, {"thinking": "Plan."}, {"signature": "s"})
    stream = b"".join(
        [started(), *thinking, *text_events(1, "Hi."), *call_events(2, "f", "{}"), stopped("tool_use")]
    )
    events = [json.loads(line[5:]) for line in stream.splitlines() if line.startswith(b"data:")]
    spots = list(places(events))
    for number, junk in damage:
        owner, key = spots[number % len(spots)]
        owner[key] = junk
    reader = MessagesReader(order())
    with contextlib.suppress(BrokenAnswer, UpstreamError):
        reader.read([json.dumps(event).encode() for event in events])
        reader.finish()
        assert all(event.WhichOneof("kind") for event in reader.take())
