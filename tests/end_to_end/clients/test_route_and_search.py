"""Each real agent searches, through a route whose first model fails and a strict Claude takes over."""

import asyncio
import json
import sys

import pytest

from tests.edge.turn.server_tools import journal_server
from tests.edge.turn.server_tools.conftest import broker  # noqa: F401
from tests.edge.turn.server_tools.test_web_search import BLOG, DOCS, PAGES
from tests.edge.upstreams.conftest import edge, mock, state  # noqa: F401
from tests.edge.upstreams.messages.mock_claude import SONNET
from tests.edge.upstreams.mock_upstream import KEY
from tests.edge.upstreams.replies import CUT, Raw, Turn, error
from tests.end_to_end.clients.runs import run_claude
from tests.end_to_end.stack import run_codex
from trunkline_runtime.config import load_config

SEARCHING = Turn(calls=[("web_search", {"query": "python docs"})], reasoning="I should look.")


@pytest.fixture
def search_tables(state):  # noqa: F811
    args = json.dumps([journal_server.__file__, str(state / "journal"), PAGES])
    return f"""
        mcp_servers.search = {{command = "{sys.executable}", args = {args}}}
        web_search = {{server = "search", tool = "find"}}
    """


@pytest.fixture
def config(state, mock, search_tables, monkeypatch):  # noqa: F811
    monkeypatch.setenv("KEY", KEY)
    (path := state / "trunkline.toml").write_text(f"""
        state_dir = "."
        routes.auto.models = ["resp-1", "{SONNET}"]
        {search_tables}
        [upstreams.first]
        kind = "responses"
        base_url = "{mock.url}/v1"
        api_key_env = "KEY"
        models = ["resp-1"]
        [upstreams.second]
        kind = "messages"
        base_url = "{mock.url}/anthropic"
        api_key_env = "KEY"
        models = ["{SONNET}"]
    """)
    return load_config(path)


def models_asked(mock):  # noqa: F811
    return [seen.body["model"] for seen in mock.requests]


async def test_codex(edge, mock, project):  # noqa: F811
    command = Turn(calls=[("exec_command", {"cmd": "expr 20 + 1", "login": False})], sealed="by-the-first")
    broken = Raw([*Turn("Half an answer").responses().pieces[:3], CUT])
    mock.will(SEARCHING, command, broken, SEARCHING, Turn("Done."))
    url, settings = f"http://127.0.0.1:{edge.port}", "model_reasoning_effort = 'high'"
    items, _ = await asyncio.to_thread(run_codex, url, project, "Look.", settings, after=["-m", "auto"])
    assert items[-1]["text"] == "Done."
    assert [item["query"] for item in items if item["type"] == "web_search"] == ["python docs"] * 2
    assert models_asked(mock) == ["resp-1"] * 3 + [SONNET] * 2
    last = json.dumps(mock.last)
    assert last.count(DOCS) == 2 and "21" in last and "by-the-first" not in last
    turns = (await edge.http.get("/monitor")).json()["requests"]
    assert not any(turn["left_out"] for turn in turns)


async def test_claude_code(edge, mock, project):  # noqa: F811
    loading = Turn(
        calls=[("ToolSearch", {"query": "select:WebSearch"})], reasoning="Hm.", sealed="by-the-first"
    )
    asking = Turn(calls=[("WebSearch", {"query": "python docs", "allowed_domains": ["python.org"]})])
    mock.will(loading, error(402, "No credit."), asking, SEARCHING, Turn("The docs say so."), Turn("Done."))
    url, args = f"http://127.0.0.1:{edge.port}", ["--model", "auto", "--allowedTools", "WebSearch"]
    *_, result = await asyncio.to_thread(run_claude, url, project, "Look.", *args)
    assert result["result"] == "Done." and result["modelUsage"]["auto"]["webSearchRequests"] == 1
    assert models_asked(mock) == ["resp-1"] * 2 + [SONNET] * 4
    found = json.dumps(mock.last["messages"])
    assert DOCS in found and "The docs say so." in found and BLOG not in found
