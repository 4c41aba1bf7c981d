"""Claude's cache marks on each route that takes them, as the mock bills them."""

import itertools
import json
import re

import pytest

from tests.edge.client import function, namespace
from tests.edge.upstreams.asking import calls_in, result, user
from tests.edge.upstreams.messages.billing import PromptCache, as_messages, billed_positions
from tests.edge.upstreams.messages.mock_claude import OPUS, claude_error
from tests.edge.upstreams.replies import Turn, error
from tests.edge.upstreams.strictness import Refused

# Anthropic, Copilot's Messages, Copilot's chat and OpenRouter's chat.
ROUTES = [OPUS, "claude-opus-5.5", "claude-sonnet-4.6", "anthropic/claude-sonnet-4.6"]
RULES = "Follow the rules. " * 300


def assert_each_reads_all_of_the_last(bills):
    assert [bill.read for bill in bills[1:]] == [bill.whole for bill in bills[:-1]] != []


@pytest.mark.parametrize("model", ROUTES)
async def test_neither_a_new_system_message_nor_many_calls_cap_the_cached_part(edge, mock, model):
    history = [user("Go.")]
    for number, num_calls in enumerate([1, 15, 1, 1]):
        mock.will(Turn("Reading.", [("read", {"path": str(n)}) for n in range(num_calls)]))
        tools = [function("read", path="string")]
        response = await edge.respond(model=model, instructions=RULES, tools=tools, input=history)
        history += [*response["output"], *(result(call["call_id"]) for call in calls_in(response))]
        history += [{"role": "developer", "content": f"Turn {number} is over."}] * (number % 2)
    assert_each_reads_all_of_the_last(mock.claude.cache.bills)
    assert "<system-reminder>\\nTurn 1 is over." in str(mock.last["messages"])


@pytest.mark.parametrize(
    ("model", "is_deferred"), [(OPUS, True), ("claude-opus-5.5", True), ("unlisted-1", False)]
)
async def test_a_found_tool_leaves_claudes_cache_and_thinking_alone(edge, mock, model, is_deferred):
    search = {
        "type": "tool_search",
        "execution": "client",
        "parameters": function("f", query="string")["parameters"],
    }
    request = {"model": model, "instructions": RULES, "tools": [search]}
    mock.will(Turn(calls=[("tool_search", {"query": "chats"})], reasoning="Plan."), Turn("Found."))
    output = (await edge.respond(**request))["output"]
    found = {"type": "tool_search_output", "execution": "client", "call_id": output[-1]["call_id"]}
    found["tools"] = [namespace("mcp__teams__", function("list_chats"))]
    await edge.respond(**request, input=[user("Hi."), *output, found])
    assert mock.last["tools"][-1].get("defer_loading", False) == is_deferred
    assert ("'tool_name': 'mcp__teams__list_chats'" in str(mock.last["messages"])) == is_deferred
    first, second = mock.claude.cache.bills
    assert second.read == (first.whole if is_deferred else 0)


@pytest.mark.parametrize("model", ROUTES)
async def test_a_new_conversation_reads_the_instructions(edge, mock, model):
    mock.will(Turn("One."), Turn("Two."))
    for question in ("First?", "Second?"):
        await edge.respond(model=model, instructions=RULES, input=question)
    assert mock.claude.cache.bills[-1].read > len(RULES) // 4


@pytest.mark.parametrize("model", ["unlisted-1", "anthropic/claude-sonnet-4.6"])
async def test_a_server_that_refuses_marks_gets_none(edge, mock, model):
    words = "messages.0.content.0.cache_control: Extra inputs are not permitted"
    mock.will(
        claude_error(400, "invalid_request_error", words) if "/" not in model else error(400, words),
        Turn("Hi."),
    )
    await edge.respond(model=model, instructions=RULES)
    assert "cache_control" not in str(mock.last)


HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def lifetimes(body):
    return [ttl or "5m" for ttl in re.findall(r'"ephemeral"(?:, "ttl": "(\w+)")?', json.dumps(body))]


@pytest.mark.parametrize("model", [OPUS, "anthropic/claude-sonnet-4.6"])
@pytest.mark.parametrize(
    ("place", "expected"),
    [(None, ["5m", "5m"]), ("system", ["1h", "5m"]), ("history", ["1h", "1h"]), ("request", ["1h", "1h"])],
)
async def test_a_clients_hour_holds_as_far_as_it_asked(edge, mock, model, place, expected):
    def blocks(name):
        return [{"type": "text", "text": "1h"} | (HOUR if name == place else {})]

    mock.will(Turn("Hi."))
    request = {"model": model, "system": blocks("system"), "messages": [user(blocks("history"))]}
    await edge.http.post("/v1/messages", json=request | (HOUR if place == "request" else {}))
    assert lifetimes([mock.last.get("system"), mock.last["messages"]]) == expected


async def test_a_server_that_refuses_the_hour_still_gets_marks(edge, mock):
    words = "messages.0.content.0.text.cache_control.ephemeral.ttl: Extra inputs are not permitted"
    mock.will(claude_error(400, "invalid_request_error", words), Turn("Hi."))
    await edge.http.post("/v1/messages", json={"model": OPUS, "messages": [user("Go.")], **HOUR})
    assert [lifetimes(seen.body) for seen in mock.requests] == [["1h"], ["5m"]]


async def test_another_chat_model_gets_no_marks_and_keeps_its_system_messages(edge, mock):
    mock.will(Turn("Hi."))
    await edge.respond(model="chat-1", input=[user("Go."), {"role": "developer", "content": "Be brief."}])
    assert mock.last["messages"] == [user("Go."), {"role": "system", "content": "Be brief."}]


def _prompt(num_blocks, marks, **fields):
    blocks = [{"type": "text", "text": f"{n} {RULES}"} for n in range(num_blocks)]
    for mark in marks:
        blocks[mark]["cache_control"] = {"type": "ephemeral"}
    return billed_positions({"model": OPUS, "messages": [user(blocks)], **fields})


@pytest.mark.parametrize(
    ("first", "second", "least_tokens", "is_read"),
    [
        (_prompt(1, [0]), _prompt(20, [19]), 512, True),
        (_prompt(1, [0]), _prompt(21, [20]), 512, False),
        (_prompt(1, []), _prompt(2, [1]), 512, False),
        (_prompt(1, [0]), _prompt(2, []), 512, False),
        (_prompt(1, [0]), _prompt(2, [1]), 4096, False),
        (_prompt(1, [0]), _prompt(2, [1], tools=[{"name": "new"}]), 512, False),
        (_prompt(1, [0]), _prompt(2, [1], thinking={"type": "adaptive"}), 512, False),
    ],
)
def test_the_mock_reads_only_what_anthropic_would(first, second, least_tokens, is_read):
    cache = PromptCache()
    cache.bill(first, least_tokens)
    assert bool(cache.bill(second, least_tokens).read) == is_read


def test_the_mock_refuses_a_fifth_mark():
    with pytest.raises(Refused, match="maximum of 4"):
        PromptCache().bill(_prompt(5, range(5)), 512)


def test_on_the_mocks_chat_route_a_system_message_does_cap_the_cached_part():
    cache, marked = PromptCache(), {"copilot_cache_control": {"type": "ephemeral"}}
    turns = [[user(RULES) | marked], [{"role": "system", "content": "Be brief."}, user("More.") | marked]]
    for messages in itertools.accumulate(turns):
        chat = as_messages({"model": OPUS, "messages": messages}, "copilot_cache_control")
        assert cache.bill(billed_positions(chat), 512).read == 0
