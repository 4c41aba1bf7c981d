"""The real Codex CLI in front of the strict mocks, and llama.cpp's real server behind the edge."""

import asyncio
import json
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from bench.cpu import servers
from tests.edge.client import function, namespace, running_edge
from tests.edge.upstreams.asking import call, calls_in, result, text_in, user
from tests.edge.upstreams.replies import Turn, error
from tests.end_to_end.stack import run_codex
from tests.support.real_model import real_model_gguf
from tests.support.scripted_model import template_source
from trunkline_runtime.config import Config, UpstreamConfig

PATCH = "*** Begin Patch\n*** Add File: chats.txt\n+Général\n*** End Patch\n"
TEAMS = f"""
    [mcp_servers.teams]
    command = {json.dumps(sys.executable)}
    args = ["-I", {json.dumps(str(Path(__file__).with_name("teams_server.py")))}]
    default_tools_approval_mode = "approve"
"""


@pytest.fixture
def config(config, any_model):
    """With one model, which `trunkline codex` then chooses."""
    name = {"chat": "lab", "resp": "cloud", "co": "plan"}[any_model.split("-")[0]]
    return replace(config, upstreams={name: replace(config.upstreams[name], models=(any_model,))})


async def codex(edge, folder, config=""):
    (project := folder / "project").mkdir()
    url, task = f"http://127.0.0.1:{edge.port}", "Save my chats."
    return await asyncio.to_thread(run_codex, url, project, task, config)


async def test_codex_completes_an_mcp_call_and_a_patch(edge, mock, any_model, tmp_path):
    mock.will(
        Turn("Looking.", [("mcp__teams__ListChats", {"top": 1})], "A plan.", "sealed-1"),
        Turn("", [("apply_patch", {"input": PATCH})]),
        Turn("Saved."),
    )
    items, end = await codex(edge, tmp_path, TEAMS)
    assert end["type"] == "turn.completed" and items[-1]["text"] == "Saved."
    assert [item for item in items if item["type"] == "error"] == []
    [ran] = [item for item in items if item["type"] == "mcp_tool_call"]
    assert (ran["server"], ran["tool"], ran["status"]) == ("teams", "ListChats", "completed")
    assert (tmp_path / "project/chats.txt").read_text() == "Général\n"
    assert {seen.body["model"] for seen in mock.requests} == {any_model}
    assert all(text in json.dumps(mock.last) for text in ("1 chat: General", "sealed-1", "A plan."))
    assert end["usage"]["cached_input_tokens"] == 180
    if any_model.startswith("co-"):
        assert [seen.headers["x-initiator"] for seen in mock.requests] == ["user", "agent", "agent"]


@pytest.mark.parametrize("any_model", ["co-responses"])
async def test_codex_shows_a_lasting_limit_and_does_not_retry(edge, mock, tmp_path):
    mock.will(error(429, "Weekly limit", "user_weekly_rate_limited", retry_after="50000"))
    _, end = await codex(edge, tmp_path)
    assert "Weekly limit" in end["error"]["message"] and "resets at" in end["error"]["message"]
    assert len(mock.requests) == 1


@pytest.fixture
def llama_cpp_port():
    threads = {"cpuparams.n_threads": 1, "cpuparams_batch.n_threads": 1}
    flags = {"n_ctx": 2048, "n_parallel": 1, "warmup": False, "chat_template": template_source("json_calls")}
    with servers.peer(real_model_gguf(), flags | threads) as (port, _):
        yield port


@pytest.mark.parametrize("kind", ["chat", "messages"])
async def test_a_kind_works_with_llama_cpps_server(llama_cpp_port, broker, state, kind):
    upstream = UpstreamConfig(kind, f"http://127.0.0.1:{llama_cpp_port}/v1", models=("smol",))
    async with running_edge(Config(state_dir=str(state), upstreams={"llama": upstream}), broker, []) as edge:
        await edge.until_health(200)
        edge.http.timeout = 120
        [entry] = (await edge.http.get("/v1/models")).json()["models"]
        assert (entry["context_window"], entry["input_modalities"]) == (2048, ["text"])

        request = {"model": "smol", "temperature": 0, "max_output_tokens": 12}
        question = [user("What is the capital of France?")]
        assert "Paris" in text_in(await edge.respond(True, **request, input=question))

        request["tools"] = [namespace("mcp__clock", function("now")), function("rest")]
        example = [
            user("Time?"),
            call("c", "now", namespace="mcp__clock"),
            result("c", "noon"),
            user("Time?"),
        ]
        choice = {"type": "function", "namespace": "mcp__clock", "name": "now"}
        response = await edge.respond(
            True, **request | {"max_output_tokens": 60}, input=example, tool_choice=choice
        )
        [made] = calls_in(response)
        assert (made["namespace"], made["name"]) == ("mcp__clock", "now")

        image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
        history = [*example, made, result(made["call_id"], [image]), call("d", "rest", '{"cut')]
        usage = (await edge.respond(**request, input=history))["usage"]
        assert 0 < usage["input_tokens_details"]["cached_tokens"] < usage["input_tokens"]

        overflow = await edge.respond(True, **request, input="word " * 3000)
        assert overflow["error"]["code"] == "context_length_exceeded"
