"""What counts as usage, what it costs, who sees it, and budgets."""

import asyncio
from datetime import date

import pytest

from tests.edge.client import error_of, function
from tests.edge.scripted_worker import ACCEPTED, MODEL, call, progress, text
from tests.edge.telemetry.figures import usage_rows
from tests.edge.upstreams.replies import CUT, HANG, Raw, error, whole
from trunkline_edge.telemetry import ledger
from trunkline_runtime.config.prices import Price, price_of
from trunkline_runtime.errors import Unavailable
from trunkline_runtime.key_file import Budget, KeyFile

TOKENS = ("input_tokens", "cached_tokens", "output_tokens")


def counts(row, *names):
    return tuple(row[name] for name in names or TOKENS)


def chunk(content="Hello.", **usage):
    choice = {"index": 0, "delta": {"content": content}, "finish_reason": "stop" if usage else None}
    return {"choices": [choice], "usage": usage or None}


def billed(prompt_tokens, completion_tokens=1, **details):
    usage = {"completion_tokens": completion_tokens, "prompt_tokens_details": details}
    return Raw([chunk(prompt_tokens=prompt_tokens, **usage), b"data: [DONE]\n\n"])


async def test_each_kind_of_token_has_its_price_and_a_model_without_one_has_no_cost(edge, mock):
    mock.will(billed(1000, 100, cached_tokens=600, cache_write_tokens=300))
    await edge.respond(model="chat-1")
    await edge.respond()
    paid, local = await usage_rows(edge)
    assert counts(paid, "model", "requests", "cache_write_tokens", *TOKENS) == (
        "chat-1",
        1,
        300,
        1000,
        600,
        100,
    )
    assert paid["cost"] == pytest.approx((100 * 2 + 600 * 0.5 + 300 * 3 + 100 * 10) / 1e6)
    assert counts(local, "day", "key", "model", "cost") == (str(ledger.today()), "(owner)", MODEL, None)


def test_a_models_own_price_wins_over_a_pattern_and_cached_input_defaults_to_input():
    prices = {"gpt-*": Price(1, 2), "gpt-5[1m]": Price(3, 4)}
    assert price_of("gpt-5[1m]", prices).cost(1_000_000, 300_000, 200_000, 500_000) == 5
    assert (price_of("gpt-4", prices), price_of("qwen", prices)) == (Price(1, 2), None)


async def test_each_retry_and_round_counts_in_full_even_if_the_turn_then_fails(edge, worker):
    for _ in range(3):
        worker.say(call("find", "{n}"), input_tokens=100, cached_tokens=40, output_tokens=7)
    await edge.refusal(502, tools=[function("find", n="integer")])
    worker.say(call("journal__read"), input_tokens=1000, output_tokens=10)
    worker.say(text("Done."), input_tokens=2000, cached_tokens=1000, output_tokens=20)
    await edge.respond(tools=[{"type": "mcp", "server_label": "journal", "require_approval": "never"}])
    [row] = await usage_rows(edge)
    assert counts(row, "requests", "failed", "estimated", *TOKENS) == (2, 1, 0, 3300, 1120, 51)


@pytest.mark.parametrize("is_cancelled", [True, False])
async def test_a_local_turn_that_never_finishes_counts_its_last_report(edge, worker, is_cancelled):
    reports = [progress(input_tokens=500, cached_tokens=400, output_tokens=count) for count in (1, 17)]
    worker.play(ACCEPTED, [*reports, text("So")], asyncio.Event() if is_cancelled else Unavailable("Dead."))
    await read_until(edge, '"So"' if is_cancelled else "never")
    [row] = await usage_rows(edge)
    assert counts(row, "failed", "estimated", *TOKENS) == (not is_cancelled, 0, 500, 400, 17)


@pytest.mark.parametrize("end", [HANG, CUT])
async def test_an_upstreams_cut_stream_is_estimated_and_a_refusal_costs_nothing(edge, mock, end):
    mock.will(error(400, "No."), Raw([chunk("word " * 80), end]))
    await edge.refusal(400, model="chat-1", input="a" * 4000)
    await read_until(edge, "word" if end is HANG else "never", model="chat-1", input="a" * 4000)
    [row] = await usage_rows(edge, num_requests=2)
    assert row["estimated"] == 1 and counts(row) == pytest.approx((1000, 0, 100), rel=0.05)


async def read_until(edge, word, **fields):
    request = {"model": MODEL, "input": "Hi.", "stream": True} | fields
    async with edge.http.stream("POST", "/v1/responses", json=request) as answer:
        async for line in answer.aiter_lines():
            if word in line:
                break


async def test_names_that_no_model_answered_to_share_a_row(edge, mock):
    for name in ("chat-made-up", "chat-\0"):
        mock.will(error(404, "No such model."))
        await edge.refusal(400, model=name)
    assert [counts(row, "model", "failed") for row in await usage_rows(edge)] == [("lab/*", 2)]


async def test_the_owner_sees_all_keys_and_another_key_only_itself(edge, key, owner):
    ada, bob = key("ada", budget=Budget(5)), key("bob", budget=Budget(1, "day"))
    for headers in (ada, bob, bob):
        await edge.post(headers)
    for headers, requests in ((ada, {"ada": 1}), (owner(), {"ada": 1, "bob": 2})):
        usage = (await edge.http.get("/usage", headers=headers)).json()
        assert {row["key"]: row["requests"] for row in usage["rows"]} == requests
        assert [budget["key"] for budget in usage["budgets"]] == list(requests)


async def test_a_spent_budget_stops_what_costs_money_until_it_is_raised_or_starts_again(
    edge, mock, key, state, monkeypatch
):
    ada = key("ada", budget=Budget(1))
    monkeypatch.setattr(ledger, "today", lambda: date(2027, 1, 31))
    mock.will(billed(500_000), *[billed(1)] * 3)
    assert (await edge.post(ada, model="chat-1")).status_code == 200
    refusal = error_of(await edge.post(ada, model="chat-1"), 429)
    assert (
        refusal["code"] == "insufficient_quota"
        and "$1.00 a month. It starts again on 2027-02-01" in refusal["message"]
    )
    assert len(mock.requests) == 1
    assert (await edge.post(ada, model="auto")).headers["x-trunkline-model"] == MODEL
    assert (await edge.post(key("bob"), model="auto")).headers["x-trunkline-model"] == "chat-1"
    for budget, today, status in (
        (2, date(2027, 1, 31), 200),
        (1, date(2027, 1, 31), 429),
        (1, date(2027, 2, 1), 200),
    ):
        KeyFile(state).set_budget("ada", Budget(budget))
        monkeypatch.setattr(ledger, "today", lambda today=today: today)
        assert (await edge.post(ada, model="chat-1")).status_code == status


async def test_a_budget_cannot_be_dodged_with_a_model_that_has_no_price(edge, mock, key):
    assert (
        "has no price"
        in error_of(await edge.post(key("ada", budget=Budget(1)), model="chat-2"), 403)["message"]
    )
    assert not mock.requests


async def test_embeddings_count_and_are_estimated_where_the_upstream_gives_no_count(edge, mock):
    vectors = {"data": [{"index": 0, "embedding": [1.0]}]}
    for answer in (vectors | {"usage": {"prompt_tokens": 7}}, vectors):
        mock.overrides["/v1/embeddings"] = whole(answer)
        sent = await edge.http.post("/v1/embeddings", json={"model": "chat-1", "input": "a" * 4000})
        assert sent.status_code == 200, sent.text
    [row] = await usage_rows(edge, num_requests=2)
    assert row["estimated"] == 1 and row["input_tokens"] == pytest.approx(1007, abs=30)
