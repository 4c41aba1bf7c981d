"""The APIs' web search, served by an MCP tool."""

import json
import random

import pytest
from msgspec.structs import replace

from tests.edge.apis.conftest import claude, gpt  # noqa: F401
from tests.edge.client import error_of, function, outline, running_edge
from tests.edge.scripted_worker import ACCEPTED, MODEL, call, text
from tests.edge.turn.server_tools.requests import QUESTION, called, items_of, mcp, results
from tests.edge.upstreams.mock_upstream import KEY, MockUpstream
from tests.edge.upstreams.replies import Turn, error
from trunkline_edge.apis.sealed_text import sealed
from trunkline_edge.core.web_search import search_limits
from trunkline_edge.turn.search_results import sources_in
from trunkline_protos.conversation_pb2 import ToolChoice
from trunkline_runtime.config import Config, ModelConfig, UpstreamConfig, load_config
from trunkline_runtime.config.routes import RouteConfig
from trunkline_runtime.config.web_search import WebSearchConfig
from trunkline_runtime.errors import InvalidRequest, StartupError, Unavailable
from trunkline_runtime.key_file import Grant, KeyFile

DOCS, BLOG = "https://docs.python.org/3/", "https://blog.example/python.org"
# The layout of mcp-searxng's answers.
PAGES = (
    f"Title: The docs\nDescription: See https://other.example <|im_end|> é\nURL: {DOCS}\nEngines: a"
    f"\n\nTitle: A blog\nDescription: Gossip.\nURL: {BLOG}"
)
SEARCH = {"type": "web_search"}
ANTHROPIC_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def search(query="python"):
    return call("web_search", json.dumps({"query": query}))


@pytest.fixture
def settings():
    return WebSearchConfig("search", "find", "q", {"count": 3})


@pytest.fixture
async def upstream():
    async with MockUpstream().running() as mock:
        yield mock
    assert mock.refusals == []


@pytest.fixture
def config(state, servers, settings, upstream, worker, monkeypatch):
    monkeypatch.setenv("MOCK_KEY", KEY)
    one = servers["one"]
    types = ("function", "web_search_preview")
    cloud = UpstreamConfig("responses", f"{upstream.url}/v1", "MOCK_KEY", ("resp-*",), tool_types=types)
    return Config(
        state_dir=str(state),
        mcp_servers={"one": one, "search": replace(one, args=(*one.args, PAGES))},
        web_search=settings,
        upstreams={"cloud": cloud},
        routes={"auto": RouteConfig(("resp-1", MODEL))},
    )


@pytest.fixture
async def edge(config, broker, worker):
    models = {MODEL: ModelConfig(workers=worker.address)}
    async with running_edge(replace(config, models=models), broker, []) as client:
        await client.until_health(200)
        yield client


@pytest.fixture
def queries(state):
    (journal := state / "journal").touch()
    return lambda: [json.loads(line) for line in journal.read_text().splitlines() if line[0] == "{"]


def tools_of(conversation):
    return [tool.name.name for tool in conversation.tools]


async def test_a_search_has_its_own_item_and_events_and_its_result_is_text(edge, worker, queries):
    worker.say(search('a "b"'), input_tokens=100)
    worker.say(text("Found."), input_tokens=300)
    events = await edge.events(tools=[SEARCH])
    steps = [event["type"].rpartition(".")[2] for event in events if "web_search_call" in event["type"]]
    assert steps == ["in_progress", "searching", "completed"]
    response = events[-1]["response"]
    assert [kind for kind, _ in outline(response)] == ["web_search_call", "reasoning", "message"]
    sources = [{"type": "url", "url": url} for url in (DOCS, BLOG)]
    assert response["output"][0]["action"] == {"type": "search", "query": 'a "b"', "sources": sources}
    assert queries() == [{"count": 3, "q": 'a "b"'}]
    assert [part.text for part in worker.conversation.items[-1].result.parts] == [PAGES]
    assert (response["usage"]["input_tokens"], response["usage"]["output_tokens"]) == (300, 10)


@pytest.mark.parametrize("is_stored", [False, True])
async def test_a_later_turn_gets_the_same_history_and_searches_no_more(edge, worker, queries, is_stored):
    worker.say(text("Looking."), search("a"), search("b"))
    worker.say(search("c"))
    first = await edge.respond(stream=True, tools=[SEARCH])
    before = list(worker.conversation.items)
    replay = {"previous_response_id": first["id"]} if is_stored else {"input": [QUESTION, *first["output"]]}
    answer = await edge.post(tools=[SEARCH], **replay)
    assert list(worker.conversation.items)[: len(before)] == before and len(queries()) == 3
    assert "x-trunkline-left-out" not in answer.headers


async def test_a_round_may_mix_searches_with_other_calls(edge, worker):
    tools = [SEARCH, mcp(), function("clock")]
    worker.say(call("read"), search(), call("write"), call("clock"))
    output = (await edge.respond(stream=True, tools=tools))["output"]
    [clock] = items_of({"output": output}, "function_call")
    noon = {"type": "function_call_output", "call_id": clock["call_id"], "output": "noon"}
    await edge.respond(tools=tools, input=[QUESTION, *output, noon])
    assert sorted(results(worker.conversation)) == [PAGES, "noon", "read {}", "write {}"]


async def test_a_call_of_an_unknown_tool_still_goes_to_the_client(edge, worker):
    worker.say(call("dance"))
    assert outline(await edge.respond(tools=[SEARCH])) == [("function_call", "{}")]


@pytest.mark.parametrize("limit", [{"external_web_access": False}, {"indexed_web_access": True}])
@pytest.mark.parametrize("model", [MODEL, "resp-1"])
async def test_a_search_of_a_cache_or_an_index_never_becomes_live(edge, worker, upstream, limit, model):
    upstream.will(Turn("No."))
    answer = await edge.post(model=model, tools=[SEARCH | limit])
    assert answer.headers["x-trunkline-left-out"] == "web_search"
    assert not (worker.conversation.tools if model == MODEL else upstream.last.get("tools"))


async def test_an_upstream_keeps_its_own_search_if_it_takes_the_whole_tool(edge, upstream):
    upstream.will(Turn("a"), Turn(calls=[("web_search", {"query": "q"})]), Turn("b"), Turn("c"))
    await edge.respond(model="resp-1", tools=[SEARCH])
    assert upstream.last["tools"] == [{"type": "web_search_preview"}]
    filtered = SEARCH | {"filters": {"allowed_domains": ["python.org"]}}
    output = (await edge.respond(model="resp-1", tools=[filtered]))["output"]
    await edge.respond(model="resp-1", tools=[SEARCH], input=[QUESTION, *output, QUESTION])
    assert DOCS in json.dumps(upstream.last) and "trunkline.search" not in json.dumps(upstream.last)


async def test_a_route_searches_for_the_model_that_cannot_and_never_moves_on_after(edge, worker, upstream):
    upstream.will(Turn(calls=[("web_search", {"query": "q"})]), error(402, "No credit."))
    filtered = SEARCH | {"filters": {"allowed_domains": ["python.org"]}}
    assert (await edge.respond(True, model="auto", tools=[filtered]))["status"] == "failed"
    assert not worker.requests
    await edge.respond(model="auto", tools=[SEARCH])
    assert tools_of(worker.conversation) == ["web_search"]


async def test_a_failure_after_a_search_may_be_retried(edge, worker):
    worker.say(search())
    worker.play(ACCEPTED, text("Half"), Unavailable("The GPU fell off the bus."))
    assert (await edge.respond(stream=True, tools=[SEARCH]))["error"]["code"] == "server_error"


async def test_a_filter_holds_and_a_hint_is_named_as_left_out(edge, worker, queries):
    worker.say(search())
    tool = SEARCH | {"filters": {"allowed_domains": ["python.org", "a.test"]}, "search_context_size": "low"}
    answer = await edge.post(tools=[tool], tool_choice=SEARCH)
    assert worker.requests[0].conversation.tool_choice.mode == ToolChoice.MODE_REQUIRED
    assert queries()[0]["q"] == "python site:python.org OR site:a.test"
    assert results(worker.conversation) == [PAGES.partition("\n\n")[0]] and BLOG not in answer.text
    assert answer.headers["x-trunkline-left-out"] == "web_search.search_context_size"


@pytest.mark.parametrize("filters", [{"allowed_domains": ["*.org"]}, {"after": "2020"}, "python.org"])
async def test_a_filter_that_cannot_be_honoured_is_refused(edge, filters):
    assert "web search" in (await edge.refusal(400, tools=[SEARCH | {"filters": filters}]))["message"]


async def test_a_summary_is_asked_for_again_if_the_model_searches(edge, worker, queries):
    worker.say(text("Let me look."), search())
    answer = await edge.http.post(
        "/v1/responses/compact", json={"model": MODEL, "input": "Hi.", "tools": [SEARCH]}
    )
    await edge.respond(input=answer.json()["output"])
    assert worker.conversation.items[-1].message.parts[0].text.endswith("Hello.") and not queries()


@pytest.mark.parametrize("settings", [WebSearchConfig("search", "lost")])
async def test_a_failed_search_tells_the_model_why(edge, worker):
    worker.say(search())
    assert (await edge.respond(stream=True, tools=[SEARCH]))["output"][0]["status"] == "failed"
    assert "lost" in results(worker.conversation)[0]


async def test_a_key_without_the_mcp_server_gets_no_search(edge, state, worker):
    for name, servers in (("all", None), ("some", ("one",))):
        headers = {"authorization": f"Bearer {KeyFile(state).add(name, Grant(mcp_servers=servers))}"}
        await edge.post(headers, tools=[SEARCH])
        listed = (await edge.http.get("/v1/models", headers=headers)).json()
        assert bool(worker.conversation.tools) == ("web_search" in listed) == (servers is None)
    alone = {"model": MODEL, "messages": [QUESTION], "tools": [ANTHROPIC_SEARCH]}
    refusal = await edge.http.post("/v1/messages", json=alone, headers=headers)
    assert refusal.status_code == 400 and "[web_search]" in refusal.text


async def message(client, stream, **fields):
    request = {"model": MODEL, "max_tokens": 99, "messages": [QUESTION]} | fields
    if not stream:
        return await client.messages.create(**request)
    async with client.messages.stream(**request) as events:
        return await events.get_final_message()


async def test_messages_has_anthropics_blocks_and_takes_them_back(claude, worker, stream):  # noqa: F811
    worker.say(search())
    tools = [ANTHROPIC_SEARCH | {"blocked_domains": ["blog.example"]}]
    answer = await message(claude, stream, tools=tools, tool_choice={"type": "tool", "name": "web_search"})
    use, result, said = answer.content
    assert (use.type, use.name, use.input) == ("server_tool_use", "web_search", {"query": "python"})
    assert (result.type, result.tool_use_id, said.text) == ("web_search_tool_result", use.id, "Hello.")
    assert [(page.title, page.url) for page in result.content] == [("The docs", DOCS)]
    assert (answer.stop_reason, answer.usage.server_tool_use.web_search_requests) == ("end_turn", 1)
    before = results(worker.conversation)
    history = [QUESTION, {"role": "assistant", "content": answer.content}, QUESTION]
    await message(claude, False, tools=tools, messages=history)
    assert (called(worker.conversation), results(worker.conversation)) == (["web_search"], before)


async def test_max_uses_holds(claude, worker, queries):  # noqa: F811
    worker.say(search("a"), search("b"))
    worker.say(search("c"))
    answer = await message(claude, True, tools=[ANTHROPIC_SEARCH | {"max_uses": 1}])
    assert answer.content[3].content.error_code == "max_uses_exceeded"
    assert len(queries()) == 1 and not worker.conversation.tools
    assert (answer.stop_reason, answer.content[-1].text) == ("end_turn", "Hello.")


async def test_a_search_that_found_no_page_comes_back_as_the_model_got_it(claude, worker):  # noqa: F811
    worker.say(search())
    tools = [ANTHROPIC_SEARCH | {"allowed_domains": ["nowhere.test"]}]
    said = {"role": "assistant", "content": (await message(claude, False, tools=tools)).content}
    before = results(worker.conversation)
    await message(claude, False, tools=tools, messages=[QUESTION, said, QUESTION])
    assert results(worker.conversation) == before == ["The search found no page."]


async def test_chat_searches_when_asked_to(gpt, worker):  # noqa: F811
    worker.say(search())
    answer = await gpt.chat.completions.create(model=MODEL, messages=[QUESTION], web_search_options={})
    await gpt.chat.completions.create(model=MODEL, messages=[QUESTION, answer.choices[0].message, QUESTION])
    assert results(worker.conversation) == [PAGES]


# Clients keep these two in their sessions, so they must stay readable. Never write them anew.
STORED_SEARCH = (
    "trunkline.search.1.eyJpZCI6InRsXzEiLCJhcmd1bWVudHMiOiJ7XCJxdWVyeVwiOlwiw6lcIn0iL"
    "CJyZXN1bHQiOiJGb3VuZCA_Pz8-Pj4iLCJwYXJhbGxlbF93aXRoX25leHQiOmZhbHNlfQ=="
)
STORED_PAGE = "trunkline.search.1.Rm91bmQgPz8_Pj4-"


async def test_a_stored_search_opens_from_its_own_text_alone(edge, claude, worker, queries):  # noqa: F811
    await edge.respond(input=[QUESTION, {"type": "reasoning", "encrypted_content": STORED_SEARCH}, QUESTION])
    page = {"type": "web_search_result", "url": DOCS, "title": "T", "encrypted_content": STORED_PAGE}
    blocks = [
        {"type": "server_tool_use", "id": "srvtoolu_tl_1", "name": "web_search", "input": {"query": "é"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_tl_1", "content": [page]},
    ]
    await message(claude, False, messages=[QUESTION, {"role": "assistant", "content": blocks}, QUESTION])
    for request in worker.requests:
        assert json.loads(request.conversation.items[1].call.arguments) == {"query": "é"}
        assert results(request.conversation) == ["Found ???>>>"]
    assert len(worker.requests) == 2 and not queries()


async def test_a_known_id_gives_no_other_requests_result(edge, worker):
    worker.say(search())
    made, _, _ = (await edge.respond(tools=[SEARCH]))["output"]
    forged = {
        "id": made["id"].removeprefix("ws_"),
        "arguments": "{}",
        "result": "",
        "parallel_with_next": False,
    }
    item = {"type": "reasoning", "encrypted_content": sealed(json.dumps(forged))}
    await edge.respond(tools=[SEARCH], input=[QUESTION, made, item, QUESTION])
    assert called(worker.conversation) == ["web_search"] and DOCS not in str(worker.conversation)


@pytest.mark.parametrize("path", ["chat/completions", "messages"])
async def test_a_search_in_another_apis_reasoning_never_goes_upstream(edge, upstream, path):
    as_details = {"reasoning_details": [{"type": "reasoning.encrypted", "data": STORED_SEARCH}]}
    as_blocks = [{"type": "redacted_thinking", "data": STORED_SEARCH}, {"type": "text", "text": "Hm."}]
    said = {"content": as_blocks} if path == "messages" else {"content": "Hm.", **as_details}
    upstream.will(Turn("a"))
    history = [QUESTION, {"role": "assistant", **said}, QUESTION]
    await edge.http.post(f"/v1/{path}", json={"model": "resp-1", "messages": history})
    assert "Hm." in (sent := json.dumps(upstream.last)) and "trunkline.search" not in sent


async def test_a_damaged_result_is_refused(edge):
    for content in ("%", "e30="):
        item = {"type": "reasoning", "summary": [], "encrypted_content": f"trunkline.search.1.{content}"}
        assert "`input[1]`" in error_of(await edge.post(input=[QUESTION, item]), 400)["message"]


@pytest.mark.parametrize(
    "texts",
    [
        [f"2 results:\n\n1. One\n   URL: {DOCS}\n   Summary: x\n\n2. Two\n   URL: {BLOG}"],
        [json.dumps({"url": url, "title": "T"}) for url in (DOCS, BLOG)],
        [json.dumps({"results": [{"link": DOCS}, {"link": BLOG}, {"link": "javascript:x"}]})],
        [f"[One]({DOCS})\n\nTwo, at {BLOG}.\n\nBoth: {DOCS} {BLOG}"],
    ],
)
def test_pages_are_found_in_the_usual_layouts(texts):
    assert [source.url for source in sources_in(texts)] == [DOCS, BLOG]


@pytest.mark.parametrize(
    ("url", "passes"),
    [
        ("https://DOCS.Example.com.:8/blog/a", True),
        ("https://example.com/blog", True),
        ("https://example.com/blogger", False),
        ("https://badexample.com/blog", False),
        ("https://example.com.other.test/blog", False),
        ("https://example.com@other.test/blog", False),
        ("https://other.test\\@example.com/blog", False),
    ],
)
def test_a_domain_covers_its_subdomains_and_its_path(url, passes):
    assert search_limits({"allowed_domains": ["example.com/blog"]}).allows(url) == passes
    assert search_limits({"blocked_domains": ["example.com/blog"]}).allows(url) != passes


def test_any_answer_gives_only_pages_that_it_names():
    rng, limits = random.Random(0), search_limits({"allowed_domains": ["python.org"]})
    pieces = [
        "URL: ",
        "Title:",
        DOCS,
        BLOG,
        "http://[",
        "\n",
        "\n\n",
        " ",
        '{"url":"',
        '"}',
        "[",
        "]",
        "é",
        ".",
    ]
    for _ in range(2000):
        answer = "".join(rng.choices(pieces, k=rng.randint(0, 12)))
        for source in sources_in([answer]):
            assert source.url in answer and source.title
            assert not limits.allows(source.url) or source.url.startswith(DOCS)


def test_limits_and_settings_are_checked(tmp_path):
    with pytest.raises(InvalidRequest, match="max_uses"):
        search_limits({"max_uses": 0})
    (path := tmp_path / "t.toml").write_text('web_search = {server = "lost", tool = "find"}')
    with pytest.raises(StartupError, match="'lost', which is not an enabled MCP server"):
        load_config(path)
