"""The official SDK against the three processes."""

import json

import openai
import pydantic
import pytest

from tests.support.openai_schema import assert_valid_event

FIND = {
    "type": "function",
    "name": "find",
    "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}},
}
TOOLS = [{"type": "namespace", "name": "mcp__docs", "description": "The docs.", "tools": [FIND]}]


@pytest.fixture
def client(stack):
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_a_tool_loop_with_parallel_calls_reuses_its_first_turn(stack, dialect, client):
    calls = "\n".join(dialect.call("mcp__docs__find", {"n": n}) for n in (1, 2))
    stack.will_say(f"<think>\nBoth.\n</think>\n\nLooking.\n{calls}", dialect.answer("Done."))
    history = [{"role": "user", "content": "Find both."}]
    with client.responses.stream(model="scripted", input=history, tools=TOOLS) as stream:
        first = stream.get_final_response()
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert [(call.namespace, call.name, json.loads(call.arguments)) for call in first.output[2:]] == [
        ("mcp__docs", "find", {"n": n}) for n in (1, 2)
    ]
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "x"} for c in first.output[2:]
    ]
    second = client.responses.create(model="scripted", input=[*history, *first.output, *results], tools=TOOLS)
    assert second.output_text == "Done."
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_a_structured_answer_parses(stack, dialect, client):
    class City(pydantic.BaseModel):
        name: str
        size: int

    stack.will_say([dialect.answer(text) for text in ("It is Oslo.", '{"name": "Oslo", "size": 7}')])
    response = client.responses.parse(model="scripted", input="Which city?", text_format=City)
    assert response.output_parsed == City(name="Oslo", size=7)


def test_a_call_cut_by_the_output_limit_is_incomplete_and_every_event_is_valid(stack, dialect, client):
    stack.will_say(dialect.answer("Looking.\n" + dialect.call("find", {"text": "x" * 500})))
    stream = client.responses.create(
        model="scripted", input="Cut.", tools=TOOLS, max_output_tokens=99, stream=True
    )
    events = [event.to_dict() for event in stream]
    assert events[-1]["type"] == "response.incomplete"
    assert "function_call" not in [item["type"] for item in events[-1]["response"]["output"]]
    for event in events:
        assert_valid_event(event)
