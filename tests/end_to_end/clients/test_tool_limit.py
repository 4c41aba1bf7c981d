"""Agents with more MCP tools than the upstream's model takes."""

import asyncio
import json
import sys

import pytest
from msgspec.structs import replace

from tests.edge.upstreams.conftest import broker, config_file, edge, mock, settings, state  # noqa: F401
from tests.edge.upstreams.replies import Turn
from tests.end_to_end.clients.runs import run_claude
from tests.end_to_end.stack import ROOT, run_codex
from trunkline_runtime.config import load_config

SERVER = {
    "command": sys.executable,
    "args": ["-I", str(ROOT / "tests/edge/upstreams/teams_server.py"), "150"],
}
CALL = Turn(calls=[("mcp__teams__ListChats", {"top": 1})])


@pytest.fixture
def config(config_file):  # noqa: F811
    config = load_config(config_file)
    return replace(config, upstreams={"plan": replace(config.upstreams["plan"], models=("gpt-9",))})


async def test_codex_finds_and_calls_one(edge, mock, project):  # noqa: F811
    mock.will(Turn(calls=[("tool_search", {"query": "ListChats"})]), CALL, Turn("Done."))
    lines = [f"{key} = {json.dumps(value)}" for key, value in SERVER.items()]
    text = "\n".join(["[mcp_servers.teams]", 'default_tools_approval_mode = "approve"', *lines])
    items, _ = await asyncio.to_thread(run_codex, f"http://127.0.0.1:{edge.port}", project, "Go.", text)
    assert items[-1]["text"] == "Done." and "1 chat: General" in json.dumps(mock.last)


async def test_claude_code_finds_and_calls_one(edge, mock, project):  # noqa: F811
    search = {"query": "select:mcp__teams__ListChats", "max_results": 1}
    mock.will(Turn(calls=[("ToolSearch", search)]), CALL, Turn("Done."))
    options = ["--mcp-config", json.dumps({"mcpServers": {"teams": SERVER}}), "--allowedTools", "mcp__teams"]
    events = await asyncio.to_thread(run_claude, f"http://127.0.0.1:{edge.port}", project, "Go.", *options)
    assert events[-1]["result"] == "Done." and "1 chat: General" in json.dumps(mock.last)
