"""The Chat Completions and Messages APIs in front of upstreams, through the official SDKs."""

import json

import anthropic
import openai
import pytest

from tests.upstreams.asking import user
from tests.upstreams.replies import Raw, Turn, call_chunk, chunk, error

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
