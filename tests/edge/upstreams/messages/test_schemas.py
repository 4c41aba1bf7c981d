"""Tools whose schemas Anthropic would refuse."""

import json
import random

import pytest

from tests.edge.upstreams.asking import calls_in, result, user
from tests.edge.upstreams.messages.mock_claude import OPUS
from tests.edge.upstreams.messages.rules import MIDDLE, check_tools
from tests.edge.upstreams.messages.test_cache import ROUTES
from tests.edge.upstreams.replies import Turn
from trunkline_edge.upstreams.claude_tools import fitted_schema, with_keys_renamed

ARGUMENTS = {"$filter": 'a "$filter": b', "filter": "plain", "ids[]": "1", "名前": "x", "n" * 65: "y"}


def tool(parameters):
    return {"type": "function", "name": "get", "parameters": parameters}


def sent_schema(body):
    [sent] = body["tools"]
    return sent.get("input_schema") or sent["function"]["parameters"]


@pytest.mark.parametrize("model", ROUTES)
async def test_a_call_has_the_declared_names_and_claude_sees_only_simple_ones(edge, mock, model):
    properties = {name: {"type": "string"} for name in ARGUMENTS}
    tools = [tool({"type": "object", "properties": properties, "required": [*properties]})]
    written = {}

    async def call_it(body):
        check_tools({"tools": [{"name": "get", "input_schema": sent_schema(body)}]}, MIDDLE)
        written.update(zip(sent_schema(body)["required"], ARGUMENTS.values(), strict=True))
        return Turn(calls=[("get", written)])

    mock.will(call_it, Turn("Done."))
    [made] = calls_in(await edge.respond(model=model, tools=tools))
    assert json.loads(made["arguments"]) == ARGUMENTS
    await edge.respond(model=model, tools=tools, input=[user("Hi."), made, result(made["call_id"])])
    turn = mock.last["messages"][1]
    calls = turn.get("tool_calls")
    assert written == (
        json.loads(calls[0]["function"]["arguments"]) if calls else turn["content"][0]["input"]
    )
    assert sent_schema(mock.last)["properties"].keys() == written.keys()
    assert "名前" in str(sent_schema(mock.last))


@pytest.mark.parametrize("model", ROUTES)
async def test_a_union_at_the_root_becomes_optional_properties(edge, mock, model):
    branches = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in ("id", "url")]
    mock.will(Turn("Hi."))
    await edge.respond(model=model, tools=[tool({"oneOf": branches})])
    schema = sent_schema(mock.last)
    assert list(schema["properties"]) == ["id", "url"] and '"oneOf"' in schema["description"]


async def test_an_older_drafts_keywords_become_notes_and_another_model_gets_them_as_they_are(edge, mock):
    pair = {"type": "array", "items": [{"type": "number"}] * 2, "required": True}
    schema = {"type": "object", "properties": {"$at": pair}}
    mock.will(Turn("Hi."), Turn("Hi."))
    await edge.respond(model=OPUS, tools=[tool(schema)])
    [sent] = sent_schema(mock.last)["properties"].values()
    assert sent["type"] == "array" and '"items":[{"type":"number"}' in sent["description"]
    await edge.respond(model="chat-1", tools=[tool(schema)])
    assert sent_schema(mock.last) == schema


def test_any_schema_is_taken_once_it_is_fitted():
    rng = random.Random(0)
    keys = (
        "type properties items anyOf allOf not required enum description minimum exclusiveMinimum maxLength"
    )
    keys = [*keys.split(), "$defs", "$id", "$ref", "multipleOf", "dependencies", "prefixItems", "$top", "a"]
    leaves = [None, True, 0, -1, 1.5, "", "object", "string", "any", "#a", ["a", "a"], ["string"] * 2, [], {}]

    def value(depth):
        if not depth or (kind := rng.random()) < 0.3:
            return rng.choice(leaves)
        return [value(depth - 1), value(depth - 1)] if kind < 0.45 else table(depth - 1)

    def table(depth):
        return {key: value(depth) for key in rng.sample(keys, 4)}

    for _ in range(400):
        fitted = fitted_schema(text := json.dumps(table(3)))
        text = fitted.text if fitted else text
        check_tools({"tools": [{"name": "get", "input_schema": json.loads(text)}]}, MIDDLE)
        assert fitted_schema(text) is None


@pytest.mark.parametrize(
    ("written", "renamed"),
    [
        ('{"a" : 1.10, "b": "a", "c": "\\"a\\": 1"}', '{"$a" : 1.10, "b": "a", "c": "\\"a\\": 1"}'),
        ('{"\\u0061": 1, "\\x": 2, "a": "cut', '{"$a": 1, "\\x": 2, "$a": "cut'),
    ],
)
def test_renaming_changes_nothing_but_keys(written, renamed):
    assert with_keys_renamed(written, {"a": "$a"}) == renamed
