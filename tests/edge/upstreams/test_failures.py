"""Refusals, limits and secrets."""

import email.utils
import logging
import socket
import time

import msgspec
import pytest

from tests.edge.upstreams.asking import events_from, text_in
from tests.edge.upstreams.mock_upstream import KEY, MockUpstream
from tests.edge.upstreams.replies import Raw, Turn, chunk, ended, error, whole
from trunkline_edge.upstreams import transport
from trunkline_runtime.errors import TrunklineError

OVERFLOWS = [
    error(400, "Your input exceeds the context window of this model.", "context_length_exceeded"),
    error(400, "prompt token count of 91000 exceeds the limit of 90000", "model_max_prompt_tokens_exceeded"),
    error(400, "request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it"),
    whole({"object": "error", "message": "This model's maximum context length is 6048 tokens."}, 400),
    error(400, "The input (9000 tokens) is longer than the model's context length (8192 tokens)."),
    error(400, "prompt is too long: 210000 tokens > 200000 maximum"),
    error(400, "This model's maximum prompt length is 131072 but the request contains 537812 tokens."),
    error(400, "The number of tokens to keep from the initial prompt is greater than the context length"),
    error(400, "Your request exceeded model token limit: 262144 (requested: 291351)"),
    error(400, "invalid params, context window exceeds limit"),
    error(400, "Prompt too long", "1261"),
    error(400, "Prompt exceeds max length", "1261"),
    error(400, "Range of input length should be [1, 98304]", "invalid_parameter_error"),
    error(400, "Please reduce the length of the messages or completion."),
    Raw([chunk("model_context_window_exceeded")]),
    Raw([b"Request Entity Too Large"], 413, {}),
    Raw([{"error": {"code": 500, "message": "Context size has been exceeded."}}]),
    Raw(
        [chunk(content="So"), chunk("length") | {"usage": {"prompt_tokens": 32_760, "completion_tokens": 8}}]
    ),
]


async def test_each_servers_overflow_makes_the_agent_compact(edge, mock):
    for reply in OVERFLOWS:
        mock.will(reply, reply)
        assert (await edge.respond(True, model="chat-1"))["error"]["code"] == "context_length_exceeded"
        assert (await edge.refusal(400, model="chat-1"))["code"] == "context_length_exceeded"
    mock.will(Raw([ended("failed", error={"code": "context_length_exceeded", "message": "Too long."})]))
    assert (await edge.respond(True, model="resp-1"))["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "cause",
    [
        "The prompt has 9000 tokens, and the model's context holds 8192, the answer included.",
        "This model's maximum prompt length is 8192 but the request contains 9000 tokens.",
        "Your request exceeded model token limit: 8192 (requested: 9000)",
        "prompt token count of 9000 exceeds the limit of 8192.",
        "This model's maximum context length is 8192 tokens. However, your messages resulted in 9000 tokens.",
        "request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it",
    ],
)
async def test_an_upstreams_overflow_gives_its_sizes_to_claude_code(edge, mock, cause):
    mock.will(*[error(400, cause, "context_length_exceeded")] * 2)
    request = {"model": "chat-1", "max_tokens": 16, "messages": [{"role": "user", "content": "Hi."}]}
    answer = await edge.http.post("/v1/messages", json=request)
    assert answer.json()["error"]["message"] == "prompt is too long: 9000 tokens > 8192 maximum"


async def test_an_output_limit_beyond_the_context_is_not_taken_for_overflow(edge, mock):
    words = "'max_tokens' is too large: 32000. This model's maximum context length is 32768 tokens"
    mock.will(error(400, words), Turn("Hello."))
    assert text_in(await edge.respond(model="chat-1", max_output_tokens=32_000)) == "Hello."
    assert [seen.body.get("max_tokens") for seen in mock.requests] == [32_000, None]


async def test_a_lasting_limit_fails_at_once_with_its_reason_and_reset_time(edge, mock):
    date = email.utils.formatdate(time.time() + 50_010, usegmt=True)
    for reply, reason in [
        (error(429, "Weekly limit", "user_weekly_rate_limited:x", retry_after="50010"), "Weekly limit"),
        (error(402, "No premium requests left", "quota_exceeded", retry_after=date), "quota_exceeded"),
    ]:
        mock.will(reply, reply)
        failure = (await edge.respond(True, model="co-chat"))["error"]
        assert failure["code"] == "invalid_prompt" and "try again" not in failure["message"]
        assert reason in failure["message"] and " UTC, in 13 h 5" in failure["message"]
        answer = await edge.post(model="co-chat")
        assert (answer.status_code, answer.headers["x-should-retry"]) == (429, "false")
    assert len(mock.requests) == 4


async def test_a_request_beyond_the_tokens_a_minute_is_neither_an_overflow_nor_retried(edge, mock):
    words = "Request too large for model `m` on tokens per minute (TPM): Limit 8000, Requested 12328"
    mock.will(error(413, words, "rate_limit_exceeded", retry_after="1"))
    answer = await edge.post(model="chat-1")
    assert (answer.status_code, answer.headers["x-should-retry"], len(mock.requests)) == (429, "false", 1)
    assert "Limit 8000" in answer.text and "resets" not in answer.text


async def test_a_spent_quota_with_no_wait_names_its_reset_date(edge, mock):
    reply = error(402, "Spent.", "quota_exceeded")
    reply.headers["x-quota-snapshot-premium_interactions"] = "ent=300&rem=0&rst=2027-02-01"
    mock.will(reply)
    assert "resets on 2027-02-01" in (await edge.refusal(429, model="co-chat"))["message"]


async def test_a_moderate_wait_is_left_to_the_client(edge, mock):
    mock.will(error(429, "Slow down", retry_after="30"))
    answer = await edge.post(model="chat-1")
    assert (answer.status_code, answer.headers["retry-after"], len(mock.requests)) == (429, "30", 1)


async def test_another_refusal_is_shown_in_the_upstreams_words(edge, mock, stream):
    mock.will(error(400, "No such\nflavour", "unsupported_value"))
    answer = await edge.post(model="co-responses", stream=stream)
    assert "`plan` answered 400 (unsupported_value): No such flavour." in answer.text


@pytest.mark.parametrize("settings", ['headers = { X-Team = "blue", Api-Key = "header-secret" }'])
async def test_only_our_key_goes_upstream_and_it_never_comes_back(edge, mock, caplog):
    caplog.set_level(logging.DEBUG)
    mock.will(error(401, f"Neither {KEY} nor header-secret is right"))
    theirs = {"authorization": "Bearer clients-own", "x-api-key": "clients-own", "cookie": "a=clients-own"}
    answer = await edge.post(theirs, model="chat-1")
    [seen] = mock.requests
    assert "clients-own" not in str(seen) and seen.headers["x-team"] == "blue"
    assert "Neither [hidden] nor [hidden]" in answer.text and "was refused with" in caplog.text
    assert KEY not in caplog.text and "header-secret" not in caplog.text


async def test_a_redirect_is_not_followed(edge, mock):
    mock.will(Raw([], 307, {"location": f"{mock.url}/v1/chat/completions"}))
    assert "Redirects" in (await edge.refusal(400, model="chat-1"))["message"]
    assert len(mock.requests) == 1


async def test_a_missing_key_names_its_variable(edge, mock, monkeypatch):
    monkeypatch.delenv("MOCK_KEY")
    assert "MOCK_KEY, which is not set" in (await edge.refusal(400, model="chat-1"))["message"]


def moved(config, base_url):
    lab = msgspec.structs.replace(config.upstreams["lab"], base_url=base_url)
    return msgspec.structs.replace(config, upstreams={"lab": lab})


async def test_an_upstream_that_is_down_is_named(config):
    with socket.socket() as deaf, pytest.raises(TrunklineError, match="`lab` cannot be reached"):
        deaf.bind(("127.0.0.1", 0))
        await events_from(moved(config, f"http://127.0.0.1:{deaf.getsockname()[1]}"), "chat-1")


async def test_the_environments_proxy_is_used_but_not_for_loopback_or_an_exception(config, mock, monkeypatch):
    async def answer():
        return "".join(event.text for event in await events_from(config, "chat-1"))

    async with MockUpstream().running() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "other.invalid")
        proxy.will(Turn("By proxy."))
        mock.will(Turn("Direct."), Turn("Direct."))
        assert await answer() == "Direct."
        monkeypatch.setattr(transport, "is_loopback", lambda _host: False)
        assert await answer() == "By proxy."
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert await answer() == "Direct."
