"""A request whose history is partly decoded already means just what it does when it is decoded whole."""

import base64
import dataclasses
import itertools
import json
import random

import pytest

from tests.edge.client import function
from trunkline_edge.apis.responses import history, input_cache
from trunkline_edge.apis.responses.decoder import decode_parsed, decode_request
from trunkline_edge.apis.responses.input_cache import InputCache
from trunkline_edge.apis.sealed_text import sealed
from trunkline_edge.turn import compaction
from trunkline_runtime.errors import InvalidRequest


@pytest.fixture(autouse=True)
def small_bodies_are_cached(monkeypatch):
    monkeypatch.setattr(input_cache, "MIN_BYTES", 0)
    monkeypatch.setattr(input_cache, "_OPENING_BYTES", 8)


def said(text, role="user"):
    return {"role": role, "content": text}


def exchange(name):
    return [
        {"type": "function_call", "call_id": name, "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": name, "output": "ok"},
    ]


def some_items(rng, name, history):
    """Every kind of item, including those that change what an earlier one means."""
    mcp = {"name": "get", "server_label": "files", "arguments": "{}"}
    asked = [item["id"] for item in history if item.get("type") == "mcp_approval_request"] or [name]
    answer = {"approval_request_id": rng.choice(asked)}
    waits = {"parallel_with_next": rng.random() < 0.5}
    search = sealed(json.dumps({"id": name, "arguments": "{}", "result": "found"} | waits))
    summary = compaction._PREFIX + base64.urlsafe_b64encode(b"So far.").decode()
    common = [
        exchange(name),
        [said(rng.choice(["Same.", 'A "}, {" \\ é', "cut \ud83d"]), rng.choice(["user", "assistant"]))],
        [{"type": "mcp_call", "id": name, "output": "ok", **mcp, **waits}],
        [{"type": "reasoning", "summary": [], "encrypted_content": search}],
    ]
    rare = [
        [{"type": "mcp_call", "output": "no id", **mcp}],
        [{"type": "mcp_approval_request", "id": name, **mcp}],
        [{"type": "mcp_approval_response", "approve": rng.random() < 0.5, **answer}],
        [{"type": "mcp_call", "id": name, "output": "approved", **mcp, **answer}],
        [{"type": "compaction_trigger"}, {"type": "compaction", "encrypted_content": summary}],
        [{"type": "compaction_trigger"}],
        [{"type": "web_search_call", "id": name, "own": {"b": 1, "a": 2}}],
        [{"type": "configuration_update", "reasoning": {"effort": rng.choice(["low", "high"])}}],
        [{"type": "additional_tools", "tools": [function(name)]}],
        [{"type": "tool_search_output", "call_id": name, "tools": [function(name)]}],
        [{"type": "tool_search_call", "execution": "server"}],
        [said([{"type": "input_file", "filename": "a.txt", "file_data": "aGk="}])],
        [said("no such role", "judge")],
        [said(7)],
    ]
    return rng.choice(rare if rng.random() < 0.3 else common)


def outcome(decode):
    try:
        decoded = decode()
    except InvalidRequest as error:
        return str(error)
    turn = dataclasses.replace(decoded.turn, server_tools=None)
    return turn, vars(decoded.turn.server_tools.answers), decoded.echo


def test_any_history_is_decoded_as_it_is_without_the_cache():
    cache, names, num_hits = InputCache(), (f"n{number}" for number in itertools.count()), 0
    for seed in range(80):
        rng, items = random.Random(seed), []
        layout = rng.choice([{}, {"indent": 1}, {"separators": (",", ":")}])
        for _ in range(12):
            earlier = items[: rng.choice([None, None, None, -1, rng.randrange(20)])]
            items = earlier + some_items(rng, next(names), earlier) + some_items(rng, next(names), earlier)
            fields = {"instructions": rng.choice([None, "Be brief."]), "reasoning": {"effort": "medium"}}
            body = json.dumps({"model": "m", "input": items, "unknown": 1, **fields}, **layout).encode()
            expected = outcome(lambda body=body: decode_request(body))
            assert outcome(lambda body=body: decode_parsed(cache.parse("", body))) == expected, seed
            if isinstance(expected, str):
                items = earlier
            else:
                num_hits += cache.parse("", body).start.num_items > 0
    assert num_hits > 400


def test_any_json_around_a_known_history_means_what_it_does_without_the_cache():
    """The history may stand in the wrong place, twice, cut short, or beside values that do not decode."""
    items = [*exchange("a"), {"type": "web_search_call"}, said("cut \ud83d \\"), *exchange("b"), said("Go.")]
    known, cache, rng, num_hits = json.dumps(items), InputCache(), random.Random(0), 0
    start, last = (
        known[: known.index('{"type": "function_call_output", "call_id": "b"')],
        json.dumps(items[-1]),
    )
    cut = known[: known.index('{"type": "function_call", "call_id": "b"')]
    odd = '{"role": "user", "content": "Odd.", "unknown": 1e999}'
    arrays = [known] * 6 + [f"{cut}]", f"{start}]", f"{cut}{last}]", f"{cut}{odd}]", f"[{last}]", "7", cut]
    places = ['"input": %s'] * 4 + [
        '"input"\n:%s',
        '"\\u0069nput": %s',
        '"x": {"input": %s}',
        '"\\"input": %s',
    ]
    others = [
        '"model": "m"',
        '"model": 5',
        '"x": 1',
        '"instructions": "\\"input\\": [\\ude00"',
        '"grammar": "a"',
    ]
    for _ in range(1000):
        fields = [rng.choice(places) % rng.choice(arrays) for _ in range(rng.choice([1, 1, 2]))]
        fields += rng.sample(others, rng.randrange(3))
        body = f"{{{','.join(rng.sample(fields, len(fields)))}}}".encode()
        expected = outcome(lambda body=body: decode_request(body))
        assert outcome(lambda body=body: decode_parsed(cache.parse("", body))) == expected, body
        num_hits += not isinstance(expected, str) and cache.parse("", body).start.num_items > 0
    assert num_hits > 100


@pytest.fixture
def decoded_items(monkeypatch):
    add, items = history._add_item, []
    monkeypatch.setattr(history, "_add_item", lambda turn, item: items.append(item) or add(turn, item))
    return items


def test_a_tenant_decodes_its_own_history_once(decoded_items):
    cache, items = InputCache(), [item for number in range(50) for item in exchange(f"c{number}")]

    def num_decoded(tenant, count):
        decoded_items.clear()
        turn = decode_parsed(cache.parse(tenant, json.dumps({"input": items[:count]}).encode())).turn
        assert len(turn.conversation.items) == count
        return len(decoded_items)

    assert [num_decoded("one", 98), num_decoded("one", 100), num_decoded("two", 100)] == [98, 4, 100]


async def test_a_stored_chain_is_decoded_once_and_references_keep_their_place(edge, worker, decoded_items):
    items = [item for number in range(50) for item in exchange(f"c{number}")]
    first = await edge.respond(False, input=items, store=True)
    second = await edge.respond(False, input=[said("More.")], previous_response_id=first["id"], store=True)
    decoded_items.clear()
    await edge.respond(False, input=[said("And more.")], previous_response_id=second["id"])
    assert len(decoded_items) <= 5 and len(worker.requests[-1].conversation.items) == 104
    await edge.respond(False, input=items)
    await edge.respond(False, input=[*items, {"type": "item_reference", "id": first["output"][0]["id"]}])
    assert worker.requests[-1].conversation.items[:] == worker.requests[1].conversation.items[:101]
