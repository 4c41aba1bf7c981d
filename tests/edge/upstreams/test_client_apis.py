"""The Chat Completions and Messages APIs in front of upstreams, through the official SDKs."""

import json

import anthropic
import openai
import pytest

from tests.edge.upstreams.asking import user
from tests.edge.upstreams.replies import Raw, Turn, call_chunk, chunk, error

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
CHAT_TOOLS = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]


@pytest.fixture
async def chat(edge):
    url = f"http://127.0.0.1:{edge.port}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key="clients-own", max_retries=0) as client:
        yield client.chat.completions


@pytest.fixture
async def messages(edge):
    url = f"http://127.0.0.1:{edge.port}"
    async with anthropic.AsyncAnthropic(base_url=url, api_key="clients-own", max_retries=0) as client:
        yield client.messages


async def test_a_chat_client_reaches_a_model_that_has_only_responses(chat, mock):
    mock.will(Turn("Reading.", [("read", {"path": "a"})], "A plan.", "sealed"))
    [choice] = (await chat.create(model="co-responses", messages=[user("Go.")], tools=CHAT_TOOLS)).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Reading.")
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"path": "a"}


async def test_calls_that_came_under_one_index_reach_a_chat_client_under_two(chat, mock):
    mock.will(Raw([call_chunk(0, "x", "read", "{}"), call_chunk(0, "y", "read", "{}"), chunk("stop")]))
    stream = await chat.create(model="chat-1", messages=[user("Go.")], tools=CHAT_TOOLS, stream=True)
    choices = [choice async for piece in stream for choice in piece.choices]
    calls = [(call.index, call.id) for choice in choices for call in choice.delta.tool_calls or () if call.id]
    assert (calls, choices[-1].finish_reason) == ([(0, "x"), (1, "y")], "tool_calls")


@pytest.mark.parametrize("model", ["co-chat", "co-responses"])
async def test_a_messages_client_keeps_the_sealed_reasoning_and_pays_once(messages, mock, model):
    mock.will(Turn("Reading.", [("read", {"path": "a"})], "A plan.", "sealed"), Turn("Done."))
    request = {"model": model, "max_tokens": 2000, "tools": [{"name": "read", "input_schema": SCHEMA}]}
    request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    async with messages.stream(**request, messages=[user("Go.")]) as stream:
        first = await stream.get_final_message()
    outcome = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "ok"}
    reminder = {"type": "text", "text": "<system-reminder>Plan mode is on.</system-reminder>"}
    history = [user("Go."), {"role": "assistant", "content": first.content}, user([outcome, reminder])]
    await messages.create(**request, messages=history)
    assert '"sealed"' in json.dumps(mock.last) and "A plan." in json.dumps(mock.last)
    assert [seen.headers["x-initiator"] for seen in mock.requests] == ["user", "agent"]


async def test_overflow_comes_in_each_apis_own_form(chat, messages, mock):
    words = "prompt token count of 91000 exceeds the limit of 90000"
    mock.will(*[error(400, words, "model_max_prompt_tokens_exceeded")] * 2)
    with pytest.raises(openai.BadRequestError) as raised:
        await chat.create(model="co-responses", messages=[user("Go.")], stream=True)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 91000 tokens > 90000 maximum"):
        await messages.create(model="co-chat", max_tokens=9, messages=[user("Go.")], stream=True)


async def test_a_limit_that_lasts_has_its_status_in_a_stream_too(chat, messages, mock):
    mock.will(error(429, "Slow down", **{"retry-after": "50000"}), error(402, "Spent", "quota_exceeded"))
    with pytest.raises(openai.RateLimitError, match="resets at") as raised:
        await chat.create(model="co-chat", messages=[user("Go.")], stream=True)
    assert raised.value.response.headers["x-should-retry"] == "false"
    with pytest.raises(anthropic.RateLimitError, match="Spent"):
        await messages.create(model="co-chat", max_tokens=9, messages=[user("Go.")], stream=True)


async def test_an_output_limit_below_the_upstreams_least_becomes_that(messages, mock):
    words = (
        "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16, but got 1 instead."
    )
    mock.will(error(400, words, "integer_below_min_value"), Turn("Hi."))
    assert (await messages.create(model="resp-1", max_tokens=1, messages=[user("Go.")])).content[
        0
    ].text == "Hi."
    assert [seen.body["max_output_tokens"] for seen in mock.requests] == [1, 16]


async def test_what_an_agent_writes_as_a_user_costs_no_quota(edge, chat, messages, mock):
    def parts(*texts):
        return [user([{"type": "text", "text": each} for each in texts])]

    summary = "This session is being continued from a previous conversation that ran out of context."
    mock.will(*[Turn("Done.")] * 7)
    handover = "Another language model started to solve this problem and wrote this."
    await edge.respond(model="co-chat", input=[user("Go."), user(handover)])
    await messages.create(model="co-chat", max_tokens=9, messages=parts(summary, "<system-reminder>A file."))
    await chat.create(
        model="co-chat", messages=[user("Generate a title for this conversation:\n"), user("Go.")]
    )
    await chat.create(model="co-chat", messages=[user("Go.")], extra_headers={"x-parent-session-id": "s"})
    await edge.respond(model="co-chat", input=[user(handover), user("Go on.")])
    await messages.create(model="co-chat", max_tokens=9, messages=parts(summary, "Go on."))
    await chat.create(model="co-chat", messages=[user("Go.")])
    assert [seen.headers["x-initiator"] for seen in mock.requests] == ["agent"] * 4 + ["user"] * 3


async def test_a_model_that_only_a_pattern_admits_is_described_on_request(edge):
    async def listed(name):
        catalog = (await edge.http.get("/v1/models", params={"model": name})).json()
        return name in [entry["slug"] for entry in catalog["models"]]

    assert [await listed(name) for name in ("chat-a/b", "other", "co-socket")] == [True, False, False]
    assert (await edge.http.get("/v1/models/chat-a/b")).json()["id"] == "chat-a/b"
    assert (await edge.http.get("/v1/models/other")).status_code == 404
    assert "Upstreams serve: chat-*, gpt-5" in (await edge.refusal(400, model="other"))["message"]
